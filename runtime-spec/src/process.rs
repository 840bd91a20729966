//! A process to run: the container's init, or an exec.

use std::collections::HashSet;
use std::ffi::CString;
use std::path::PathBuf;

use oci_spec::runtime as oci;
use serde::{Deserialize, Serialize};

use crate::capabilities::{self, Capabilities};
use crate::error::{Result, invalid, look_up};
use crate::hooks::Hook;
use crate::id_map::IdMaps;
use crate::json::non_empty;
use crate::paths;
use crate::tuning::{self, Affinity, AffinityConfig, IoPriorityConfig, Scheduler, SchedulerConfig};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Process {
    /// A path, or a name to look for in `PATH`.
    pub program: PathBuf,
    pub args: Vec<CString>,
    /// `NAME=value` entries, one for each name.
    pub env: Vec<CString>,
    pub cwd: PathBuf,
    /// Rows and columns.
    pub console_size: Option<(u16, u16)>,
    pub user: User,
    /// Without this, the process keeps what its uid gives it.
    pub capabilities: Option<Capabilities>,
    pub rlimits: Vec<Rlimit>,
    pub no_new_privileges: bool,
    pub oom_score_adj: Option<i32>,
    pub apparmor_profile: Option<String>,
    pub selinux_label: Option<String>,
    pub scheduler: Option<Scheduler>,
    pub io_priority: Option<u16>,
    /// Applies to execs only.
    pub affinity: Affinity,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct User {
    pub uid: u32,
    pub gid: u32,
    #[serde(rename = "additionalGids")]
    pub groups: Vec<u32>,
    pub umask: Option<u32>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Rlimit {
    pub name: String,
    pub resource: u32,
    pub soft: u64,
    pub hard: u64,
}

#[derive(Deserialize, Default)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Config {
    args: Vec<String>,
    env: Vec<String>,
    cwd: PathBuf,
    console_size: Option<oci::Box>,
    user: User,
    capabilities: Option<capabilities::Config>,
    rlimits: Vec<RlimitConfig>,
    no_new_privileges: bool,
    oom_score_adj: Option<i32>,
    apparmor_profile: String,
    selinux_label: String,
    scheduler: Option<SchedulerConfig>,
    io_priority: Option<IoPriorityConfig>,
    #[serde(rename = "execCPUAffinity")]
    exec_cpu_affinity: AffinityConfig,
}

#[derive(Deserialize, Default)]
#[serde(default)]
struct RlimitConfig {
    r#type: String,
    soft: u64,
    hard: u64,
}

impl Process {
    pub(crate) fn new(config: Config) -> Result<Self> {
        let Some(program) = config.args.first().map(PathBuf::from) else {
            return Err(invalid("process.args", "must not be empty"));
        };
        if !config.cwd.is_absolute() {
            return Err(invalid("process.cwd", format_args!("{:?} is not absolute", config.cwd)));
        }
        if config.oom_score_adj.is_some_and(|score| !(-1000..=1000).contains(&score)) {
            return Err(invalid("process.oomScoreAdj", "must be between -1000 and 1000"));
        }
        config.user.check()?;
        Ok(Self {
            program,
            args: c_strings("process.args", config.args)?,
            env: c_strings("process.env", last_of_each_variable(config.env)?)?,
            cwd: paths::tidied(&config.cwd),
            console_size: config.console_size.and_then(console_size),
            user: config.user,
            capabilities: config.capabilities.map(Capabilities::new),
            rlimits: config.rlimits.iter().map(Rlimit::new).collect::<Result<_>>()?,
            no_new_privileges: config.no_new_privileges,
            oom_score_adj: config.oom_score_adj,
            apparmor_profile: non_empty(config.apparmor_profile),
            selinux_label: non_empty(config.selinux_label),
            scheduler: config.scheduler.map(Scheduler::new).transpose()?,
            io_priority: config.io_priority.map(tuning::io_priority).transpose()?,
            affinity: Affinity::new(config.exec_cpu_affinity)?,
        })
    }

    /// Fills in what an exec leaves out. As under runc, the umask and the OOM score are always
    /// init's, and `noNewPrivileges` never is: Go leaves out a `false`, so silence switches it off.
    pub(crate) fn inheriting(self, init: &Self) -> Self {
        Self {
            user: User { umask: init.user.umask, ..self.user },
            capabilities: self.capabilities.or_else(|| init.capabilities.clone()),
            rlimits: if self.rlimits.is_empty() { init.rlimits.clone() } else { self.rlimits },
            oom_score_adj: init.oom_score_adj,
            apparmor_profile: self.apparmor_profile.or_else(|| init.apparmor_profile.clone()),
            selinux_label: self.selinux_label.or_else(|| init.selinux_label.clone()),
            scheduler: self.scheduler.or(init.scheduler),
            io_priority: self.io_priority.or(init.io_priority),
            affinity: if self.affinity.is_set() { self.affinity } else { init.affinity.clone() },
            ..self
        }
    }

    /// A `startContainer` hook, which is confined as this process is.
    pub fn for_hook(&self, hook: &Hook) -> Result<Self> {
        let given = |list: &Option<Vec<String>>| list.clone().filter(|list| !list.is_empty());
        let args = given(hook.args()).unwrap_or_else(|| vec![hook.path().display().to_string()]);
        Ok(Self {
            program: self.cwd.join(hook.path()),
            args: c_strings("args", args)?,
            env: given(hook.env()).map_or(Ok(self.env.clone()), |env| c_strings("env", env))?,
            affinity: Affinity::default(),
            ..self.clone()
        })
    }

    pub fn variable(&self, name: &str) -> Option<&[u8]> {
        self.env
            .iter()
            .find_map(|entry| entry.as_bytes().strip_prefix(name.as_bytes())?.strip_prefix(b"="))
    }
}

impl User {
    fn check(&self) -> Result<()> {
        // setresuid and setresgid read this value as "leave unchanged", which would leave root.
        if [self.uid, self.gid].iter().chain(&self.groups).any(|id| *id == u32::MAX) {
            return Err(invalid("process.user", format_args!("{} is not a valid id", u32::MAX)));
        }
        Ok(())
    }

    /// `maps` are those of the container's user namespace, if it has one.
    pub(crate) fn check_mapped(&self, maps: Option<&IdMaps>) -> Result<()> {
        let Some(maps) = maps else { return Ok(()) };
        let gids = self.groups.iter().chain([&self.gid]).map(|gid| ("gid", &maps.gids, *gid));
        for (kind, map, id) in gids.chain([("uid", &maps.uids, self.uid)]) {
            if !map.covers(id) {
                return Err(invalid("process.user", format_args!("{kind} {id} is not mapped")));
            }
        }
        Ok(())
    }
}

impl Rlimit {
    fn new(config: &RlimitConfig) -> Result<Self> {
        macro_rules! table {
            ($($name:ident)*) => { &[$((stringify!($name), libc::$name)),*] };
        }
        let table = table!(
            RLIMIT_AS RLIMIT_CORE RLIMIT_CPU RLIMIT_DATA RLIMIT_FSIZE RLIMIT_LOCKS RLIMIT_MEMLOCK
            RLIMIT_MSGQUEUE RLIMIT_NICE RLIMIT_NOFILE RLIMIT_NPROC RLIMIT_RSS RLIMIT_RTPRIO
            RLIMIT_RTTIME RLIMIT_SIGPENDING RLIMIT_STACK
        );
        let name = config.r#type.clone();
        let resource = look_up("process.rlimits type", table, &name)?;
        if config.soft > config.hard {
            return Err(invalid("process.rlimits", format_args!("{name} has soft above hard")));
        }
        Ok(Self { name, resource, soft: config.soft, hard: config.hard })
    }
}

/// As under runc, a size needs both sides.
fn console_size(size: oci::Box) -> Option<(u16, u16)> {
    let side = |value| Some(u16::try_from(value).unwrap_or(u16::MAX)).filter(|side| *side != 0);
    side(size.height()).zip(side(size.width()))
}

fn last_of_each_variable(env: Vec<String>) -> Result<Vec<String>> {
    let mut seen = HashSet::new();
    let mut kept = Vec::new();
    for (index, entry) in env.iter().enumerate().rev() {
        match entry.split_once('=') {
            Some((name, _)) if !name.is_empty() => {
                kept.extend(seen.insert(name).then(|| entry.clone()));
            }
            // The entry may be a secret, so the message gives only its place.
            _ => return Err(invalid(format_args!("process.env[{index}]"), "is not NAME=value")),
        }
    }
    kept.reverse();
    Ok(kept)
}

fn c_strings(field: &str, strings: Vec<String>) -> Result<Vec<CString>> {
    strings.into_iter().map(|text| CString::new(text).map_err(|e| invalid(field, e))).collect()
}
