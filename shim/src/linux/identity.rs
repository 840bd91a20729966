//! Naming a process or a binary, so that another under the same pid or path is not taken for it.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::LazyLock;

use nix::errno::Errno;
use nix::sys::signal::killpg;
use nix::unistd::{Pid, getpgid};
use procfs::FromRead;
use procfs::process::Stat;
use runtime_spec::mount_options::{Depth, Flags as MountFlags};
use serde::{Deserialize, Serialize};

use crate::base::error::{Result, Tolerate, unless_gone};
use crate::linux::files;
use crate::sys::mount::Mount;
use crate::sys::pidfd::Pidfd;

pub const OWN_BINARY: &str = "/proc/self/exe";

/// A pid means nothing without its start time.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub pid: i32,
    /// In clock ticks since boot.
    pub started: u64,
}

impl Identity {
    pub fn of(pid: Pid) -> Result<Self> {
        Ok(Self { pid: pid.as_raw(), started: stat(pid.as_raw())?.starttime })
    }

    /// In doubt it is: what a dead shim has left gets killed.
    pub fn is_alive(self) -> bool {
        // A main thread may leave before the others.
        let runs = |stat: &Stat| !Self::is_exiting(stat) || stat.num_threads > 1;
        match unless_gone(stat(self.pid)) {
            Ok(found) => found.is_some_and(|stat| stat.starttime == self.started && runs(&stat)),
            Err(_) => true,
        }
    }

    /// Whether it, or any process of the group that it began, is alive. In doubt one is.
    pub fn has_live_group(self) -> bool {
        self.is_alive() || self.group().map_or(true, |members| !members.is_empty())
    }

    /// The live processes of the group that it began. Its pid stays taken while there are any.
    pub fn group(self) -> Result<Vec<Self>> {
        let leader = Pid::from_raw(self.pid);
        let is_recycled = unless_gone(Self::of(leader))?.is_some_and(|now| now != self);
        if is_recycled || killpg(leader, None) == Err(Errno::ESRCH) {
            return Ok(Vec::new());
        }
        let mut members = Vec::new();
        for path in files::list("/proc")? {
            let pid = path.file_name().and_then(|name| name.to_str()?.parse().ok());
            if let Some(pid) = pid.map(Pid::from_raw).filter(|it| getpgid(Some(*it)) == Ok(leader))
            {
                members.extend(unless_gone(Self::of(pid))?.filter(|member| member.is_alive()));
            }
        }
        Ok(members)
    }

    pub fn is_exiting(stat: &Stat) -> bool {
        const PF_EXITING: u32 = 4;
        stat.flags & PF_EXITING != 0
    }

    /// A handle on this very process, if it still exists.
    pub fn open(self) -> Result<Option<Pidfd>> {
        let pid = Pid::from_raw(self.pid);
        // EINVAL: the pid is a thread's by now.
        let process = unless_gone(Pidfd::open(pid).tolerate(Errno::EINVAL))?.flatten();
        let is_this = unless_gone(Self::of(pid))? == Some(self);
        Ok(process.filter(|_| is_this))
    }
}

fn stat(pid: i32) -> Result<Stat> {
    Ok(Stat::from_read(&*fs::read(format!("/proc/{pid}/stat"))?)?)
}

/// Tells one build's file from another's, whatever their paths and versions.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct BinaryId(u64, u64);

impl BinaryId {
    pub fn of(path: impl AsRef<Path>) -> Result<Self> {
        Ok(fs::metadata(path).map(|file| Self(file.dev(), file.ino()))?)
    }

    pub fn own() -> Option<Self> {
        static OWN: LazyLock<Option<BinaryId>> = LazyLock::new(|| BinaryId::of(OWN_BINARY).ok());
        *OWN
    }
}

/// Containers are forks of the shim, so its binary is within reach as `/proc/PID/exe`
/// (CVE-2019-5736). Once the descriptor is closed this mount belongs to no namespace, and nobody can
/// make it writable.
pub fn read_only_binary(path: &Path) -> nix::Result<Mount> {
    let binary = Mount::bind(path, Depth::Top)?;
    binary.set_attributes(MountFlags::READ_ONLY.attributes(), Depth::Top).map(|()| binary)
}
