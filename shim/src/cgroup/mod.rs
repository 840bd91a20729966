//! A container's cgroup: one directory on v2, one in each hierarchy on v1.

mod abandoned;
mod create;
mod dbus;
mod freezer;
mod kill;
mod limits;
pub mod oom;
pub mod systemd;
mod unit_properties;
mod walk;

use std::cell::LazyCell;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::sys::statfs::{CGROUP_SUPER_MAGIC, CGROUP2_SUPER_MAGIC, statfs};
use nix::unistd::Pid;
use procfs::{FromRead, ProcessCGroups};
use runtime_spec::cgroup_path::CgroupPath;
use runtime_spec::resources::Version;
use serde::{Deserialize, Serialize};

use crate::base::error::{Context, Error, Result, Tolerate, fail, unless_gone};
use crate::linux::mount_table;

pub const ROOT: &str = "/sys/fs/cgroup";

/// Only names: it can be made, and written to a record, before anything exists.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Cgroup {
    /// The cgroup v2 directory. On a hybrid host it holds the processes but no limits.
    unified: Option<Directory>,
    v1: Vec<Directory>,
    /// The scope that systemd keeps for it.
    unit: Option<Unit>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Directory {
    /// Such as `cpu,cpuacct`. Empty on v2.
    pub controllers: String,
    /// Where the hierarchy is mounted.
    pub mount: PathBuf,
    pub path: PathBuf,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct Unit {
    name: String,
    slice: String,
}

impl Cgroup {
    pub fn locate(path: &CgroupPath) -> Result<Self> {
        let (below, unit) = match path {
            CgroupPath::Absolute(below) | CgroupPath::Relative(below) => (below.clone(), None),
            CgroupPath::Systemd { slice, unit } => {
                let unit = Unit { name: unit.clone(), slice: slice.clone() };
                (systemd::directory(&unit)?, Some(unit))
            }
        };
        let relative = matches!(path, CgroupPath::Relative(_));
        let mut cgroup = Self { unified: None, v1: Vec::new(), unit };
        let pure_v2 = is_v2(ROOT.as_ref());
        // Reading the table costs a full node several milliseconds, so it is the last resort.
        let v1_mounts =
            LazyCell::new(|| mount_table::read("/proc/self/mountinfo").map_err(Error::from));

        for (controllers, own) in memberships("self")? {
            let directory = |mount: &Path, own: &Path| {
                let start =
                    own.strip_prefix("/").ok().filter(|_| relative).unwrap_or(Path::new(""));
                let path = mount.join(start).join(&below);
                Directory { controllers: controllers.clone(), mount: mount.into(), path }
            };
            let first = controllers.split(',').next().unwrap_or_default();
            if controllers.is_empty() {
                let mount = if pure_v2 { ROOT.into() } else { Path::new(ROOT).join("unified") };
                if is_v2(&mount) {
                    // A cgroup with processes can have no limited children, so use its parent.
                    cgroup.unified = Some(directory(&mount, own.parent().unwrap_or(&own)));
                }
            } else if pure_v2 {
                continue;
            } else if !relative && let Some(mount) = usual_mount(&controllers) {
                cgroup.v1.push(directory(&mount, &own));
            } else if let Some(found) =
                v1_mounts.as_ref().map_err(Error::clone)?.iter().rfind(|mount| {
                    mount.kind == "cgroup"
                        && mount.point.parent() == Some(Path::new(ROOT))
                        && mount.has_option(first)
                })
            {
                let own = own.strip_prefix(&found.root).unwrap_or(&own);
                cgroup.v1.push(directory(&found.point, &Path::new("/").join(own)));
            }
        }
        if !pure_v2 && cgroup.directory("devices").is_err() {
            fail!("{ROOT} holds neither cgroup v2 nor the devices controller of cgroup v1");
        }
        Ok(cgroup)
    }

    /// Wherever a process is now.
    pub fn of(pid: Pid) -> Result<Self> {
        let mut cgroup = Self::locate(&CgroupPath::Absolute(PathBuf::new()))?;
        for (controllers, own) in memberships(&pid.to_string())? {
            let mut all = cgroup.unified.iter_mut().chain(&mut cgroup.v1);
            if let Some(directory) = all.find(|directory| directory.controllers == controllers) {
                directory.path.push(own.strip_prefix("/").unwrap_or(&own));
            }
        }
        Ok(cgroup)
    }

    pub fn has_controller(&self, name: &str) -> Result<bool> {
        Ok(match self.version() {
            Version::V1 => self.directory(name).is_ok(),
            Version::V2 => self.read("cgroup.controllers")?.split_whitespace().any(|it| it == name),
        })
    }

    pub fn memory_usage(&self) -> Result<Option<u64>> {
        let is_v1 = self.version() == Version::V1;
        let file = if is_v1 { "memory.usage_in_bytes" } else { "memory.current" };
        Ok(self.read(file)?.trim().parse().ok())
    }

    pub fn version(&self) -> Version {
        if self.v1.is_empty() { Version::V2 } else { Version::V1 }
    }

    pub fn directories(&self) -> impl Iterator<Item = &Directory> {
        self.unified.iter().chain(&self.v1)
    }

    /// The directory that holds a controller's files.
    pub fn directory(&self, controller: &str) -> Result<&Path> {
        let found = match self.version() {
            Version::V1 => self.v1.iter().find(|directory| directory.has(controller)),
            Version::V2 => self.unified.as_ref(),
        };
        let missing = || Error::failed(format_args!("this host has no {controller} cgroup"));
        found.map(|directory| directory.path.as_path()).ok_or_else(missing)
    }

    /// Reads a file such as `memory.stat`. It is empty if this host lacks it, or the cgroup is gone.
    pub fn read(&self, file: &str) -> Result<String> {
        match self.directory(file.split('.').next().unwrap_or_default()) {
            Ok(directory) => read(&directory.join(file)),
            Err(_) => Ok(String::new()),
        }
    }
}

impl Directory {
    fn has(&self, controller: &str) -> bool {
        self.controllers.split(',').any(|name| name == controller)
    }
}

fn is_v2(mount: &Path) -> bool {
    statfs(mount).is_ok_and(|fs| fs.filesystem_type() == CGROUP2_SUPER_MAGIC)
}

/// Where a v1 hierarchy is by convention, if one is there.
fn usual_mount(controllers: &str) -> Option<PathBuf> {
    let name = controllers.strip_prefix("name=").unwrap_or(controllers);
    let mount = Path::new(ROOT).join(name).canonicalize().ok()?;
    let is_v1 = statfs(&mount).ok()?.filesystem_type() == CGROUP_SUPER_MAGIC;
    (is_v1 && mount.parent() == Some(Path::new(ROOT))).then_some(mount)
}

/// The controllers and path of each cgroup that a process is in.
fn memberships(pid: &str) -> Result<Vec<(String, PathBuf)>> {
    let list = ProcessCGroups::from_file(format!("/proc/{pid}/cgroup"));
    let entries = list.context("read the cgroup list")?.into_iter();
    Ok(entries.map(|entry| (entry.controllers.join(","), entry.pathname.into())).collect())
}

/// The number after `key` in a file of `key value` lines.
pub fn keyed(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' ')?.parse().ok())
}

/// Empty if there is no such file. Any other failure is an error: it says nothing of the content.
fn read(path: &Path) -> Result<String> {
    // So answer the pressure files where that is switched off, and `cgroup.procs` of threads.
    let text = unless_gone(fs::read_to_string(path).tolerate(Errno::EOPNOTSUPP));
    Ok(text.context(format_args!("read {path:?}"))?.flatten().unwrap_or_default())
}

/// Unlike `fs::write` it never creates, so that a missing file is reported as missing.
fn write(path: &Path, value: &str) -> io::Result<()> {
    File::options().write(true).open(path)?.write_all(value.as_bytes())
}
