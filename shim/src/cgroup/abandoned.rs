//! The one cgroup on the node for processes that SIGKILL could not end.

use std::fs;

use nix::errno::Errno;
use runtime_spec::cgroup_path::CgroupPath;

use super::create::inherit_cpuset;
use super::{Cgroup, Directory, kill, write};
use crate::error::{Context, Result, Tolerate};
use crate::names::ABANDONED_CGROUP;

impl Cgroup {
    /// Moves every process out, so that this cgroup and its pod's can be removed. For one that is
    /// inside its own exit the kernel does nothing, and reports no error.
    pub fn evict(&self) -> Result<()> {
        self.directories().try_for_each(Directory::evict)
    }

    /// If it is empty. Only an operator asks for this: it could come between a shim's mkdir and move.
    pub fn remove_refuge() {
        let refuge = Self::locate(&CgroupPath::Absolute(ABANDONED_CGROUP.into()));
        refuge.iter().flat_map(Self::directories).for_each(|it| drop(fs::remove_dir(&it.path)));
    }
}

impl Directory {
    fn evict(&self) -> Result<()> {
        let refuge = self.mount.join(ABANDONED_CGROUP);
        let move_in = |pid: &nix::unistd::Pid| {
            fs::create_dir(&refuge).tolerate(Errno::EEXIST)?;
            if self.has("cpuset") {
                inherit_cpuset(&refuge)?;
            }
            write(&refuge.join("cgroup.procs"), &pid.to_string()).tolerate(Errno::ESRCH).map(drop)
        };
        kill::pids(&self.path)?
            .iter()
            .try_for_each(move_in)
            .context(format_args!("move to {refuge:?}"))
    }
}
