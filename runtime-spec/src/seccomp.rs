//! A seccomp profile, reduced to what a compiler needs.

use std::path::PathBuf;

pub use oci_spec::runtime::LinuxSeccompOperator as Operator;
use serde::Deserialize;
use serde_json::value::RawValue;

use crate::error::{Result, invalid, look_up, look_up_flags, unsupported};
use crate::json;

/// A profile's JSON. It is most of a config, and the same for most containers, so it is read only
/// when its program is not at hand.
#[derive(Debug)]
pub struct Profile(pub String);

#[derive(Debug)]
pub struct Seccomp {
    pub filter: Filter,
    /// For `seccomp(2)`.
    pub flags: u32,
    /// Present when a rule notifies.
    pub listener: Option<Listener>,
}

#[derive(Debug)]
pub struct Filter {
    pub default_action: Action,
    pub architectures: Vec<String>,
    pub rules: Vec<Rule>,
}

#[derive(Debug)]
pub struct Listener {
    pub socket: PathBuf,
    pub metadata: String,
}

#[derive(Debug)]
pub struct Rule {
    pub names: Vec<String>,
    pub action: Action,
    /// All of them must hold.
    pub conditions: Vec<Condition>,
}

#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Condition {
    pub index: u8,
    pub op: Operator,
    #[serde(default)]
    pub value: u64,
    #[serde(default)]
    pub value_two: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Action {
    Allow,
    Errno(u16),
    KillProcess,
    KillThread,
    Log,
    Notify,
    Trace(u16),
    Trap,
}

#[derive(Deserialize, Default)]
#[serde(default, rename_all = "camelCase")]
struct Config {
    default_action: String,
    default_errno_ret: Option<u16>,
    architectures: Vec<String>,
    flags: Option<Vec<String>>,
    listener_path: PathBuf,
    listener_metadata: String,
    syscalls: Vec<RuleConfig>,
}

#[derive(Deserialize, Default)]
#[serde(default, rename_all = "camelCase")]
struct RuleConfig {
    names: Vec<String>,
    action: String,
    errno_ret: Option<u16>,
    args: Vec<Condition>,
}

const EPERM: u16 = libc::EPERM as u16;
const ENOSYS: u16 = libc::ENOSYS as u16;
const SPEC_ALLOW: u32 = 1 << 2;
const NEW_LISTENER: u32 = 1 << 3;
const WAIT_KILLABLE_RECV: u32 = 1 << 5;

pub(crate) const ACTIONS: &[(&str, Action)] = &[
    ("SCMP_ACT_ALLOW", Action::Allow),
    ("SCMP_ACT_ERRNO", Action::Errno(EPERM)),
    ("SCMP_ACT_KILL", Action::KillThread),
    ("SCMP_ACT_KILL_PROCESS", Action::KillProcess),
    ("SCMP_ACT_KILL_THREAD", Action::KillThread),
    ("SCMP_ACT_LOG", Action::Log),
    ("SCMP_ACT_NOTIFY", Action::Notify),
    ("SCMP_ACT_TRACE", Action::Trace(EPERM)),
    ("SCMP_ACT_TRAP", Action::Trap),
];

pub(crate) const FLAGS: &[(&str, u32)] = &[
    // The process has one thread when the filter is loaded, so there is nothing to synchronise.
    ("SECCOMP_FILTER_FLAG_TSYNC", 0),
    ("SECCOMP_FILTER_FLAG_LOG", 1 << 1),
    ("SECCOMP_FILTER_FLAG_SPEC_ALLOW", SPEC_ALLOW),
    ("SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV", WAIT_KILLABLE_RECV),
];

/// The ABIs that an x86-64 or arm64 kernel can run.
pub(crate) const ARCHITECTURES: &[&str] =
    &["SCMP_ARCH_AARCH64", "SCMP_ARCH_ARM", "SCMP_ARCH_X32", "SCMP_ARCH_X86", "SCMP_ARCH_X86_64"];

/// The way to `linux.seccomp` in a config.
#[derive(Deserialize)]
struct Around<T> {
    linux: Linux<T>,
}

#[derive(Deserialize)]
struct Linux<T> {
    seccomp: T,
}

impl Profile {
    /// Returns it with the rest of the config, if it is plain to see.
    pub(crate) fn cut_out(config: &[u8]) -> Option<(Self, Vec<u8>)> {
        let found: Around<&RawValue> = serde_json::from_slice(config).ok()?;
        let text = Some(found.linux.seccomp.get()).filter(|text| text.starts_with('{'))?;
        let (before, rest) = config.split_at(text.as_ptr().addr() - config.as_ptr().addr());
        Some((Self(text.to_owned()), [before, b"null", &rest[text.len()..]].concat()))
    }

    /// `None` if it asks for nothing.
    pub fn plan(&self) -> Result<Option<Seccomp>> {
        // In its place, so that an error names the whole path.
        let document = format!(r#"{{"linux": {{"seccomp": {}}}}}"#, self.0);
        Seccomp::new(json::parse::<Around<Config>>(document.as_bytes())?.linux.seccomp)
    }
}

impl Seccomp {
    fn new(config: Config) -> Result<Option<Self>> {
        if config.default_action.is_empty() && config.syscalls.is_empty() {
            return Ok(None);
        }
        let default_action = action(
            "linux.seccomp.defaultAction",
            &config.default_action,
            config.default_errno_ret,
        )?;
        if default_action == Action::Notify {
            return Err(unsupported("SCMP_ACT_NOTIFY as linux.seccomp.defaultAction"));
        }
        let mut architectures = config.architectures;
        if let Some(name) = architectures.iter().find(|name| !name.starts_with("SCMP_ARCH_")) {
            return Err(unsupported(format_args!("linux.seccomp.architectures {name:?}")));
        }
        // No call can arrive through any other, so rules for them would only lengthen the filter.
        architectures.retain(|name| ARCHITECTURES.contains(&name.as_str()));

        let mut rules = Vec::new();
        for rule in config.syscalls {
            rules.extend(Rule::expand(rule)?.into_iter().filter(|r| r.action != default_action));
        }
        // Without SPEC_ALLOW the kernel slows every filtered process with a speculation barrier.
        let mut flags = match &config.flags {
            Some(names) => look_up_flags("linux.seccomp.flags", FLAGS, names)?,
            None => SPEC_ALLOW,
        };
        let listener = if rules.iter().any(|rule| rule.action == Action::Notify) {
            if config.listener_path.as_os_str().is_empty() {
                return Err(invalid("linux.seccomp.listenerPath", "SCMP_ACT_NOTIFY needs it"));
            }
            flags |= NEW_LISTENER;
            Some(Listener { socket: config.listener_path, metadata: config.listener_metadata })
        } else {
            flags &= !WAIT_KILLABLE_RECV;
            None
        };
        Ok(Some(Self { filter: Filter { default_action, architectures, rules }, flags, listener }))
    }
}

impl Rule {
    /// Conditions are ANDed, unless two test the same argument: then any one of them is enough.
    fn expand(config: RuleConfig) -> Result<Vec<Self>> {
        const FIELD: &str = "linux.seccomp.syscalls";
        let RuleConfig { names, args, .. } = config;
        let action = action("linux.seccomp.syscalls action", &config.action, config.errno_ret)?;
        if action == Action::Notify && names.iter().any(|name| name == "write") {
            // The listener is announced with a write, which nobody could answer yet.
            return Err(invalid(FIELD, "SCMP_ACT_NOTIFY cannot be used for write"));
        }
        if args.len() > 64 || args.iter().any(|condition| condition.index > 5) {
            return Err(invalid(FIELD, "a rule takes up to 64 args, each with an index up to 5"));
        }
        let repeats = (0..6).any(|index| args.iter().filter(|arg| arg.index == index).count() > 1);
        let alternatives =
            if repeats { args.iter().map(|arg| vec![*arg]).collect() } else { vec![args] };
        let rule = |conditions| Self { names: names.clone(), action, conditions };
        Ok(alternatives.into_iter().map(rule).collect())
    }
}

fn action(field: &str, name: &str, errno: Option<u16>) -> Result<Action> {
    Ok(match (look_up(field, ACTIONS, name)?, errno) {
        (Action::Errno(_), Some(errno)) => Action::Errno(errno),
        (Action::Trace(_), Some(errno)) => Action::Trace(errno),
        (action, _) => action,
    })
}

impl Filter {
    /// Whether calls newer than the profile should fail with ENOSYS instead of the default action.
    /// A libc falls back to an older call on ENOSYS, and gives up on EPERM.
    pub fn hides_newer_calls(&self) -> bool {
        !matches!(
            self.default_action,
            Action::Allow | Action::Log | Action::Trace(_) | Action::Errno(ENOSYS)
        )
    }
}
