//! Making a cgroup, and getting a process into it.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::unistd::Pid;
use runtime_spec::resources::{Version, Write};
use runtime_spec::unit_property;

use super::{Cgroup, Directory, memberships, read, systemd, write};
use crate::base::error::{Context, Error, Kind, Result, Tolerate, fail};
use crate::child::Child;

impl Cgroup {
    /// A teardown kills whatever is in the cgroup, so it must never name someone else's.
    pub fn check_unused(&self) -> Result<()> {
        match self.pids()?.len() {
            0 if self.is_frozen()? => fail!("its cgroup exists already, and is frozen"),
            0 => Ok(()),
            count => {
                let path = self.directories().next().map(|directory| &directory.path);
                let path = path.map_or(Path::new(""), |path| path);
                let message = format_args!("cgroup {path:?} already holds {count} process(es)");
                Err(Error::new(Kind::Exists, message))
            }
        }
    }

    /// systemd keeps no scope without a process. Under it, this returns a placeholder that must
    /// live until the container has entered. `limits` are not applied yet.
    pub fn create(
        &self,
        limits: &[Write],
        annotations: &BTreeMap<String, String>,
    ) -> Result<Option<Child>> {
        let start = |unit| {
            let annotated = unit_property::from_annotations(annotations)?;
            systemd::start(unit, self.version(), limits, &annotated)
        };
        let placeholder = self.unit.as_ref().map(start).transpose()?;
        for directory in self.directories() {
            let path = &directory.path;
            fs::create_dir_all(path).context(format_args!("create cgroup {path:?}"))?;
            if directory.has("cpuset") {
                inherit_cpuset(path).context(format_args!("set up cgroup {path:?}"))?;
            } else if self.version() == Version::V2 {
                directory.enable_controllers()?;
            }
        }
        Ok(placeholder)
    }

    /// Lets `owner` make cgroups below this one. As in runc, only under systemd, on v2.
    pub fn delegate(&self, owner: u32) -> Result<()> {
        if self.unit.is_none() || self.version() == Version::V1 {
            return Ok(());
        }
        let files = fs::read_to_string("/sys/kernel/cgroup/delegate")?;
        for file in files.lines().chain(["."]) {
            let path = self.directory("cgroup")?.join(file);
            std::os::unix::fs::chown(path, Some(owner), None).tolerate(Errno::ENOENT)?;
        }
        Ok(())
    }

    /// For `CLONE_INTO_CGROUP`.
    pub fn open_unified(&self) -> Result<Option<OwnedFd>> {
        self.unified.as_ref().map(|directory| open(&directory.path)).transpose()
    }

    pub fn open_unified_of(&self, init: Pid) -> Result<OwnedFd> {
        open(&self.unified_of(init)?)
    }

    /// Where `init` has moved to. A workload that enables controllers in its cgroup, as systemd
    /// does, makes that cgroup unfit for processes.
    fn unified_of(&self, init: Pid) -> Result<PathBuf> {
        let own = memberships(&init.to_string())?.into_iter().find(|(names, _)| names.is_empty());
        if let Some((top, (_, own))) = self.unified.as_ref().zip(own) {
            let path = top.mount.join(own.strip_prefix("/").unwrap_or(&own));
            if path.starts_with(&top.path) {
                return Ok(path);
            }
        }
        fail!("the container's init has left its cgroup")
    }

    /// Moves the calling thread. Through `tasks` that takes no global lock, and so no RCU grace
    /// period, which `cgroup.procs` does.
    pub fn enter_v1(&self) -> Result<()> {
        for Directory { path, .. } in &self.v1 {
            write(&path.join("tasks"), "0").context(format_args!("enter cgroup {path:?}"))?;
        }
        Ok(())
    }

    /// Moves a child in, beside `init`. Unlike a fork, that may exceed the limit on processes.
    pub fn take_in(&self, child: Pid, init: Pid) -> Result<()> {
        let move_to = |path: &Path| write(&path.join("cgroup.procs"), &child.to_string());
        for Directory { path, .. } in self.directories() {
            let doing = format_args!("enter cgroup {path:?}");
            if move_to(path).tolerate(Errno::EBUSY).context(doing)?.is_none() {
                move_to(&self.unified_of(init)?).context(doing)?;
            }
        }
        Ok(())
    }

    /// Moves the calling process into a cgroup that someone else has made.
    pub fn enter_existing(&self) -> Result<()> {
        let mut entered = false;
        for Directory { path, .. } in self.directories() {
            let moved = write(&path.join("cgroup.procs"), "0").tolerate(Errno::ENOENT);
            entered |= moved.context(format_args!("enter cgroup {path:?}"))?.is_some();
        }
        if entered { Ok(()) } else { fail!("no such cgroup") }
    }
}

impl Directory {
    /// Hands every controller down from the root. One that cannot be had is not an error here:
    /// a limit that needs it fails by name.
    fn enable_controllers(&self) -> Result<()> {
        let available = |path: &Path| read(&path.join("cgroup.controllers"));
        let (all, own) = (available(&self.mount)?, available(&self.path)?);
        let ancestors = self.path.ancestors().skip(1).take_while(|a| a.starts_with(&self.mount));
        let ancestors: Vec<_> = ancestors.collect();
        for missing in all.split_whitespace().filter(|c| !own.split_whitespace().any(|o| o == *c)) {
            for ancestor in ancestors.iter().rev() {
                let _ = write(&ancestor.join("cgroup.subtree_control"), &format!("+{missing}"));
            }
        }
        Ok(())
    }
}

/// A new v1 cpuset has no CPUs and no memory, and takes no process until it is given some.
pub(super) fn inherit_cpuset(path: &Path) -> io::Result<()> {
    fn inherit(path: &Path, file: &str) -> io::Result<String> {
        let own = fs::read_to_string(path.join(file))?;
        match path.parent().filter(|_| own.trim().is_empty()) {
            None => Ok(own),
            Some(parent) => {
                let inherited = inherit(parent, file)?;
                write(&path.join(file), &inherited).map(|()| inherited)
            }
        }
    }
    inherit(path, "cpuset.cpus").and(inherit(path, "cpuset.mems")).map(drop)
}

fn open(path: &Path) -> Result<OwnedFd> {
    File::open(path).map(OwnedFd::from).context(format_args!("open cgroup {path:?}"))
}
