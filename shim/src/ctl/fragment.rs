//! Where the handler goes if a distribution generates containerd's config, and that imports no
//! drop-in of ours. containerd sees a fragment only once the distribution has taken it in.

use std::path::{Path, PathBuf};

use super::config_file::{ConfigFile, MAX_BYTES, read_text};
use super::containerd::Containerd;
use super::distribution::Kind;
use super::dump::HANDLER;
use super::receipt::Change;
use crate::base::error::Result;

pub(super) const K0S_DROP_IN: &str = "/etc/k0s/containerd.d/rust.toml";
const K0S_MARKER: &str = "# k0s_managed=true";
/// In the order in which k3s looks for them.
const TEMPLATES: [&str; 2] = ["config-v3.toml.tmpl", "config.toml.tmpl"];
const BASE: &str = "{{ template \"base\" . }}\n";
const BEGIN: &str = "\n# Begin of what rust-shimctl has added.\n";
const END: &str = "# End of what rust-shimctl has added.\n";

pub(super) struct Fragment {
    path: PathBuf,
    original: Option<String>,
    /// What comes before and after it in a template. A drop-in of k0s's has nothing else.
    around: Option<[String; 2]>,
    pub content: ConfigFile,
}

impl Fragment {
    /// `None` if the handler can go in `main`, or in a drop-in that it imports.
    pub fn if_needed(containerd: &Containerd, main: &ConfigFile) -> Result<Option<Self>> {
        let fragment = Self::for_generated(containerd.distribution.kind, main)?;
        let has_drop_in = containerd.merges_by_key() && !main.imported_drop_ins().is_empty();
        // One from before the distribution had drop-ins stays where it is.
        Ok(fragment.filter(|it| !has_drop_in || it.is_template() && it.content.original.is_some()))
    }

    /// `None` if `main` is the operator's own file.
    pub fn for_generated(kind: Kind, main: &ConfigFile) -> Result<Option<Self>> {
        let is_managed =
            main.original.as_ref().is_none_or(|text| text.trim_start().starts_with(K0S_MARKER));
        match kind {
            Kind::K0s if is_managed => Self::read(K0S_DROP_IN.into()).map(Some),
            Kind::Rancher => {
                let [newer, older] = TEMPLATES.map(|name| main.path.with_file_name(name));
                let takes_newer = newer.exists() || !older.exists() && main.version() >= 3;
                Self::read(if takes_newer { newer } else { older }).map(Some)
            }
            _ => Ok(None),
        }
    }

    /// Those that hold something of ours.
    pub fn all_beside(config: &Path) -> Result<Vec<Self>> {
        let mut all = TEMPLATES
            .map(|name| Self::read(config.with_file_name(name)))
            .into_iter()
            .collect::<Result<Vec<_>>>()?;
        all.retain(|it| it.content.original.is_some());
        Ok(all)
    }

    fn read(path: PathBuf) -> Result<Self> {
        let original = read_text(&path, MAX_BYTES)?;
        if !is_template(&path) {
            let content = ConfigFile::parse(&path, original.clone())?;
            return Ok(Self { path, original, around: None, content });
        }
        let text = original.as_deref().unwrap_or(BASE);
        let mark = |mark: &str| {
            if text.contains("\r\n") { mark.replace('\n', "\r\n") } else { mark.to_owned() }
        };
        let split = |begin: &str, end: &str| {
            let (before, rest) = text.split_once(begin)?;
            rest.split_once(end).map(|(ours, after)| (before, Some(ours.to_owned()), after))
        };
        let (before, ours, after) = split(BEGIN, END)
            .or_else(|| split(&mark(BEGIN), &mark(END)))
            .unwrap_or((text, None, ""));
        let (around, content) =
            (Some([before.into(), after.into()]), ConfigFile::parse(&path, ours)?);
        Ok(Self { path, original, around, content })
    }

    pub fn is_template(&self) -> bool {
        self.around.is_some()
    }

    /// Whether someone has written the handler into the template. A second table would stop containerd.
    pub fn has_handler_by_hand(&self) -> bool {
        let table = format!("runtimes.{HANDLER}]");
        self.around.iter().flatten().any(|text| text.replace(['"', '\'', ' '], "").contains(&table))
    }

    pub fn saving(self) -> Change {
        let after = match (self.around, self.content.text()) {
            (_, text) if text == self.content.original => self.original.clone(),
            (Some([before, after]), Some(ours)) => {
                Some([&before, BEGIN, &ours, END, &after].concat())
            }
            (_, text) => text,
        };
        Change { path: self.path, before: self.original, after }
    }

    /// A template that then adds nothing to the base goes too.
    pub fn removal(self) -> Change {
        let join = |[before, after]: [String; 2]| match before.ends_with('\n') || after.is_empty() {
            true => before + &after,
            false => before + "\n" + &after,
        };
        let after = self.around.map(join).filter(|rest| rest != BASE);
        Change { path: self.path, before: self.original, after }
    }
}

pub(super) fn is_template(path: &Path) -> bool {
    TEMPLATES.iter().any(|name| path.ends_with(name))
}
