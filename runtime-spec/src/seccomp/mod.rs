//! A seccomp profile, from its JSON to the program that the kernel runs.

mod bpf;
mod compile;
pub mod syscalls;

use std::collections::BTreeSet;
use std::path::PathBuf;

pub use oci_spec::runtime::LinuxSeccompOperator as Operator;
use serde::{Deserialize, Serialize};

pub use self::bpf::Instruction;
use self::syscalls::Abi;
use crate::error::{Result, invalid, look_up, look_up_flags, unsupported};

#[derive(Debug)]
pub struct Seccomp {
    pub filter: Filter,
    /// For `seccomp(2)`.
    pub flags: u32,
    /// Present when a rule notifies.
    pub listener: Option<Listener>,
}

/// A profile as the kernel takes it.
#[derive(Debug, Serialize, Deserialize)]
pub struct Program {
    pub code: Vec<Instruction>,
    pub flags: u32,
    pub listener: Option<Listener>,
}

#[derive(Debug)]
pub struct Filter {
    pub default_action: Action,
    /// A call through any other kills its thread.
    pub abis: BTreeSet<Abi>,
    pub rules: Vec<Rule>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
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

#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Condition {
    #[serde(default)]
    pub index: u8,
    pub op: Operator,
    #[serde(default)]
    pub value: u64,
    #[serde(default)]
    pub value_two: u64,
}

/// From the strictest to the mildest, as the kernel ranks them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Action {
    KillProcess,
    KillThread,
    Trap,
    Errno(u16),
    Notify,
    Trace(u16),
    Log,
    Allow,
}

#[derive(Deserialize, Default)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Config {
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

impl Seccomp {
    /// `None` if the profile asks for nothing.
    pub(crate) fn new(config: Config) -> Result<Option<Self>> {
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
        let mut abis = BTreeSet::from([Abi::NATIVE]);
        for name in &config.architectures {
            if !name.starts_with("SCMP_ARCH_") {
                return Err(unsupported(format_args!("linux.seccomp.architectures {name:?}")));
            }
            // No call can arrive through any other, so its rules would only lengthen the filter.
            abis.extend(Abi::NAMED.iter().filter(|(known, _)| known == name).map(|(_, abi)| abi));
        }
        let mut rules = Vec::new();
        for rule in config.syscalls {
            rules.extend(Rule::expand(rule)?);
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
        Ok(Some(Self { filter: Filter { default_action, abis, rules }, flags, listener }))
    }

    pub(crate) fn compile(&self) -> Result<Program> {
        let code = self.filter.compile()?;
        Ok(Program { code, flags: self.flags, listener: self.listener.clone() })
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
        if args.len() > 256 || args.iter().any(|condition| condition.index > 5) {
            return Err(invalid(FIELD, "a rule takes up to 256 args, each with an index up to 5"));
        }
        let repeats = (0..6).any(|index| args.iter().filter(|arg| arg.index == index).count() > 1);
        if !repeats {
            return Ok(vec![Self { names, action, conditions: args }]);
        }
        let rule = |arg| Self { names: names.clone(), action, conditions: vec![arg] };
        Ok(args.into_iter().map(rule).collect())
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
    /// The names that are no system call of any architecture, as far as this release knows.
    pub fn unknown_names(&self) -> BTreeSet<&str> {
        let names = self.rules.iter().flat_map(|rule| &rule.names);
        names.map(String::as_str).filter(|name| !syscalls::is_known(name)).collect()
    }
}
