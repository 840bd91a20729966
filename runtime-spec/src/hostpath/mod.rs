//! Whether a bind source may be mounted: a pure function of policy and evidence.
//!
//! The shim gathers the evidence and acts on the verdict. `docs/hostpath.md` explains why.

pub mod annotation;
pub mod birth;
pub mod manifest;
mod pattern;
mod types;
pub mod usual;

use std::cell::LazyCell;
use std::collections::BTreeMap;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use self::pattern::Pattern;
pub use self::types::{Found, Type};
use crate::durations;

/// The `[hostpath]` table of the node's settings.
#[derive(Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Policy {
    pub missing: Missing,
    #[serde(deserialize_with = "durations::wait")]
    pub wait: Duration,
    /// Whether an admission policy writes every pod's annotation, so that no author can.
    pub trust_annotation: bool,
    #[serde(deserialize_with = "absolute_path")]
    pub kubelet_config: Option<PathBuf>,
    #[serde(rename = "rule")]
    pub rules: Vec<Rule>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub enum Missing {
    Refuse,
    Static,
    Warn,
    Allow,
}

#[derive(Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rule {
    pub path: Pattern,
    #[serde(rename = "type")]
    pub expected: Type,
}

/// A hostPath that a pod mounts, as its manifest or its annotation gives it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Volume {
    pub path: PathBuf,
    pub expected: Type,
    /// An earlier container of the pod can write where it lies, and so may be the one to make it.
    pub is_late: bool,
}

/// What a spec's annotations say about the container's pod.
#[derive(Debug, Clone, Copy)]
pub struct Pod<'a>(pub &'a BTreeMap<String, String>);

/// As much of a `config.json` as the undo needs, so that it works for one that is refused.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct ConfigOutline {
    pub annotations: BTreeMap<String, String>,
    pub mounts: Vec<OutlinedMount>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct OutlinedMount {
    pub source: PathBuf,
}

/// Who made what was found.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    /// As far as anyone can tell, it is meant to be there.
    Host,
    /// containerd made it because this container's source was missing, at this attempt or an earlier.
    MadeForThis,
    /// The same for another container, which runs with it.
    MadeForAnother,
    /// Perhaps for another container, whose shim has yet to decide whether to remove it.
    Undecided,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    Mount,
    /// Mount it, and log that containerd has made it.
    Warn,
    /// Remove the directory, and judge again.
    Undo,
    /// Create it, and judge again.
    Create,
    /// Refuse, unless it appears in time.
    Absent,
    WrongType,
}

impl Policy {
    /// The type that `source` must have, if anything says. `resolve` follows a path's symlinks.
    pub fn expected(
        &self,
        pod: Pod,
        source: &Path,
        volumes: &[Volume],
        resolve: impl Fn(&Path) -> PathBuf,
    ) -> Option<Type> {
        let resolved = LazyCell::new(|| resolve(source));
        let ruled = self.rules.iter().find(|rule| {
            rule.path.matches(source) || rule.path.resolved(&resolve).matches(&resolved)
        });
        if let Some(rule) = ruled {
            return Some(rule.expected);
        }
        let mut same: Vec<_> = volumes.iter().filter(|volume| volume.path == source).collect();
        if same.is_empty() {
            same.extend(volumes.iter().filter(|volume| resolve(&volume.path) == *resolved));
        }
        let named = same.iter().map(|volume| volume.expected).find(|it| *it != Type::Any);
        let is_directory =
            source.as_os_str().as_bytes().ends_with(b"/") || usual::is_listed(source);
        let is_from_cri = pod.is_member() || pod.is_sandbox();
        named
            .or((is_directory && is_from_cri).then_some(Type::AnyOrCreate))
            .or(same.first().map(|_| Type::Any))
    }

    pub fn judge(&self, pod: Pod, expected: Option<Type>, found: Found, origin: Origin) -> Verdict {
        let wanted = expected.unwrap_or(Type::Any);
        let refuses_missing = match self.missing {
            Missing::Refuse => true,
            Missing::Static => pod.is_static() || expected.is_some(),
            Missing::Warn | Missing::Allow => false,
        };
        match (found, origin) {
            (Found::Nothing, _) if wanted.creates() => Verdict::Create,
            // containerd has made one, and it has gone with another container's.
            (Found::Nothing, _) if pod.is_member() && wanted == Type::Any && !refuses_missing => {
                Verdict::Create
            }
            (Found::Nothing | Found::DanglingSymlink, _) => Verdict::Absent,
            (_, Origin::Host) if wanted.admits(found) => Verdict::Mount,
            (_, Origin::Host) => Verdict::WrongType,
            (_, Origin::Undecided) if self.undoes() => Verdict::Absent,
            _ if wanted.creates() && wanted.admits(found) => Verdict::Mount,
            _ if wanted.admits(found) && self.missing == Missing::Allow => Verdict::Mount,
            _ if wanted.admits(found) && !refuses_missing => Verdict::Warn,
            (_, Origin::MadeForThis) => Verdict::Undo,
            (_, Origin::MadeForAnother | Origin::Undecided) => Verdict::Absent,
        }
    }

    /// Whether a directory is ever removed just because containerd has made it.
    pub fn undoes(&self) -> bool {
        matches!(self.missing, Missing::Refuse | Missing::Static)
    }

    /// Before the pod has any container: what would the verdict on one be?
    pub fn judge_in_advance(
        &self,
        pod: Pod,
        expected: Option<Type>,
        found: Found,
        origin: Origin,
    ) -> Verdict {
        if found == Found::Nothing && !expected.is_some_and(Type::creates) {
            return self.judge(pod, expected, Found::Directory, Origin::MadeForAnother);
        }
        self.judge(pod, expected, found, origin)
    }
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            missing: Missing::Refuse,
            wait: Duration::from_secs(10),
            trust_annotation: false,
            kubelet_config: None,
            rules: Vec::new(),
        }
    }
}

impl TryFrom<String> for Missing {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        match name.trim().to_ascii_lowercase().as_str() {
            "refuse" => Ok(Self::Refuse),
            "static" => Ok(Self::Static),
            "warn" => Ok(Self::Warn),
            "allow" => Ok(Self::Allow),
            _ => {
                Err(format!("unknown mode {name:?}; the modes are refuse, static, warn and allow"))
            }
        }
    }
}

/// The name of CRI's own directory under both containerd's root and its state.
pub const CRI_DIRECTORY: &str = "io.containerd.grpc.v1.cri";

/// Where kubelet got the pod from.
pub const SOURCE_ANNOTATION: &str = "kubernetes.io/config.source";

impl<'a> Pod<'a> {
    /// Whether this is one of a pod's own containers, for which containerd makes what is missing.
    pub fn is_member(self) -> bool {
        self.get("io.kubernetes.cri.container-type") == Some("container")
    }

    pub fn is_sandbox(self) -> bool {
        self.get("io.kubernetes.cri.container-type") == Some("sandbox")
    }

    /// kubelet overwrites this key, so a pod's author cannot claim it.
    pub fn is_static(self) -> bool {
        self.is_from_file() || self.get(SOURCE_ANNOTATION) == Some("http")
    }

    pub fn is_from_file(self) -> bool {
        self.get(SOURCE_ANNOTATION) == Some("file")
    }

    /// The `id`, `uid`, `name` or `namespace` of its sandbox.
    pub fn sandbox(self, field: &str) -> Option<&'a str> {
        self.get(&format!("io.kubernetes.cri.sandbox-{field}"))
    }

    /// Whether kubelet or containerd provides `source`. Any pod has such mounts, so nothing that
    /// its author writes may apply to them.
    pub fn is_provided(self, source: &Path) -> bool {
        let names: Vec<_> = source.components().map(Component::as_os_str).collect();
        let uid = self.sandbox("uid");
        let is_pods_own = |pair: &[_]| pair[0] == "pods" && uid.is_some_and(|uid| pair[1] == uid);
        self.is_sandbox()
            || self.is_member()
                && (names.windows(2).any(is_pods_own) || names.iter().any(|n| *n == CRI_DIRECTORY))
    }

    fn get(self, key: &str) -> Option<&'a str> {
        self.0.get(key).map(String::as_str)
    }
}

fn absolute_path<'de, D: serde::Deserializer<'de>>(input: D) -> Result<Option<PathBuf>, D::Error> {
    clean_path(&String::deserialize(input)?).map(Some).map_err(serde::de::Error::custom)
}

/// An absolute path without `.`, doubled slashes or a trailing one.
fn clean_path(text: &str) -> Result<PathBuf, String> {
    const MAX_BYTES: usize = 4095;
    let path = Path::new(text.trim());
    if text.len() > MAX_BYTES {
        Err(format!("a path is longer than the limit of {MAX_BYTES} bytes"))
    } else if !path.is_absolute() {
        Err(format!("the path {path:?} is not absolute"))
    } else if path.components().any(|part| part == Component::ParentDir) || text.contains('\0') {
        Err(format!("the path {path:?} contains \"..\" or NUL"))
    } else {
        Ok(path.components().collect())
    }
}
