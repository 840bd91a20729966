//! The one cgroup on the node for processes that SIGKILL could not end.

use std::fs;

use nix::errno::Errno;
use runtime_spec::cgroup_path::CgroupPath;

use super::create::inherit_cpuset;
use super::{Cgroup, Directory, kill, write};
use crate::base::error::{Context, Result, Tolerate};
use crate::base::names::ABANDONED_CGROUP;

impl Cgroup {
    /// Moves every process out, so that this cgroup and its pod's can be removed. For one that is
    /// inside its own exit the kernel does nothing, and reports no error.
    pub fn evict(&self) -> Result<()> {
        self.directories().try_for_each(Directory::evict)
    }

    /// If it is empty. Only an operator asks for this: it could come between a shim's mkdir and move.
    pub fn remove_abandoned() {
        if let Ok(cgroup) = Self::locate(&CgroupPath::Absolute(ABANDONED_CGROUP.into())) {
            for directory in cgroup.directories() {
                let _ = fs::remove_dir(&directory.path);
            }
        }
    }
}

impl Directory {
    fn evict(&self) -> Result<()> {
        let target = self.mount.join(ABANDONED_CGROUP);
        for pid in kill::pids(&self.path)? {
            let doing = format_args!("move to {target:?}");
            fs::create_dir(&target).tolerate(Errno::EEXIST).context(doing)?;
            if self.has("cpuset") {
                inherit_cpuset(&target).context(doing)?;
            }
            let moved = write(&target.join("cgroup.procs"), &pid.to_string());
            moved.tolerate(Errno::ESRCH).context(doing)?;
        }
        Ok(())
    }
}
