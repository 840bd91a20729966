//! What a teardown needs to know, on disk before the things it names exist.
//!
//! Later releases must read this format: add only optional fields, and never change a meaning.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use nix::errno::Errno;
use nix::unistd::Pid;
use procfs::FromRead;
use procfs::process::Stat;
use runtime_spec::hooks::{Hook, State};
use serde::{Deserialize, Serialize};

use crate::cgroup::Cgroup;
use crate::error::{Context, Result, Tolerate, fail};
use crate::names;
use crate::sys::pidfd::Pidfd;

pub const FORMAT: u32 = 1;
const EXIT_FILE: &str = "exit.json";

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Record {
    pub format: u32,
    pub shim_version: String,
    pub namespace: String,
    pub id: String,
    pub bundle: PathBuf,
    pub shim: Identity,
    /// The inode number of the namespace in which these pids hold.
    pub pid_namespace: Option<u64>,
    pub socket: PathBuf,
    pub cgroup: Cgroup,
    /// Absent when the rootfs came ready, and is not ours to unmount.
    pub rootfs: Option<PathBuf>,
    pub poststop: Option<Poststop>,
    /// How long a process may outlive SIGKILL. Absent for "never".
    pub abandon_after: Option<Duration>,
    /// For people: `NAMESPACE/POD`, and the container's name, under Kubernetes.
    pub pod: Option<String>,
    pub container: Option<String>,
    pub init: Option<Identity>,
    /// Its inode number, if it was made for this task.
    pub mount_namespace: Option<u64>,
    pub exit: Option<Exit>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Poststop {
    pub hooks: Vec<Hook>,
    pub state: State,
}

/// A pid means nothing without its start time.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub pid: i32,
    /// In clock ticks since boot.
    pub started: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exit {
    pub status: u32,
    pub at: SystemTime,
}

impl Record {
    /// For containerd's `delete`, when someone else is about to remove the record.
    pub fn leave_exit_in_bundle(&self) {
        if let Some(exit) = self.exit.and_then(|exit| serde_json::to_vec(&exit).ok()) {
            let _ = fs::write(self.bundle.join(EXIT_FILE), exit);
        }
    }
}

pub fn own_pid_namespace() -> Option<u64> {
    fs::metadata("/proc/self/ns/pid").ok().map(|file| file.ino())
}

impl Identity {
    pub fn of(pid: Pid) -> Result<Self> {
        Ok(Self { pid: pid.as_raw(), started: stat(pid.as_raw())?.starttime })
    }

    pub fn is_alive(self) -> bool {
        stat(self.pid).is_ok_and(|stat| stat.starttime == self.started && !Self::is_exiting(&stat))
    }

    pub fn is_exiting(stat: &Stat) -> bool {
        const PF_EXITING: u32 = 4;
        stat.flags & PF_EXITING != 0
    }

    /// A handle on this very process, if it still exists.
    pub fn open(self) -> Option<Pidfd> {
        let process = Pidfd::open(Pid::from_raw(self.pid)).ok()?;
        Self::of(process.pid).is_ok_and(|found| found == self).then_some(process)
    }
}

fn stat(pid: i32) -> Result<Stat> {
    Ok(Stat::from_file(format!("/proc/{pid}/stat"))?)
}

impl Exit {
    pub const KILLED: u32 = 128 + libc::SIGKILL as u32;

    pub fn now(status: u32) -> Self {
        Self { status, at: SystemTime::now() }
    }

    pub fn left_in(bundle: &Path) -> Option<Self> {
        serde_json::from_slice(&fs::read(bundle.join(EXIT_FILE)).ok()?).ok()
    }

    /// For a process that never ran. It is containerd's own code for "not known".
    pub fn unknown() -> Self {
        Self::now(255)
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RecordFile(PathBuf);

impl RecordFile {
    pub fn of(bundle: &Path, id: &str) -> Self {
        Self(
            Path::new(names::RECORDS)
                .join(format!("{id}.{}.json", &names::task_key(bundle, id)[..16])),
        )
    }

    pub fn all() -> Vec<Self> {
        Self::all_in(names::RECORDS)
    }

    pub fn leftovers() -> Vec<Self> {
        Self::all_in(names::LEFTOVERS)
    }

    fn all_in(directory: &str) -> Vec<Self> {
        let paths =
            fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path());
        paths.filter(|path| path.extension().is_some_and(|end| end == "json")).map(Self).collect()
    }

    pub fn exists(&self) -> bool {
        !matches!(self.0.try_exists(), Ok(false))
    }

    pub fn load(&self) -> Result<Option<Record>> {
        let doing = format_args!("read the record {:?}", self.0);
        let Some(bytes) = fs::read(&self.0).tolerate(Errno::ENOENT).context(doing)? else {
            return Ok(None);
        };
        let record: Record = serde_json::from_slice(&bytes).context(doing)?;
        if record.format > FORMAT {
            fail!(
                "{doing}: version {} of the shim wrote it in a newer format",
                record.shim_version
            );
        }
        Ok(Some(record))
    }

    /// The shim that wrote it.
    pub fn owner(&self) -> Option<Identity> {
        Some(self.load().ok()??.shim)
    }

    /// By rename, so that a reader sees the old record or the new one. `/run` needs no fsync.
    pub fn save(&self, record: &Record) -> Result<()> {
        let bytes = serde_json::to_vec(record)?;
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(names::RECORDS)
            .and_then(|()| fs::write(self.draft(), bytes))
            .and_then(|()| fs::rename(self.draft(), &self.0))
            .inspect_err(|_| drop(fs::remove_file(self.draft())))
            .context(format_args!("write the record {:?}", self.0))
    }

    pub fn update(&self, change: impl FnOnce(&mut Record)) -> Result<()> {
        let Some(mut record) = self.load()? else { return Ok(()) };
        change(&mut record);
        self.save(&record)
    }

    pub fn remove(&self) -> Result<()> {
        for path in [&self.draft(), &self.0, &self.0.with_extension("lock")] {
            fs::remove_file(path)
                .tolerate(Errno::ENOENT)
                .context(format_args!("remove {path:?}"))?;
        }
        Ok(())
    }

    /// Makes it a leftover, under a name that no other has had.
    pub fn set_aside(&self) -> Result<Self> {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
        let name = self.0.with_extension(format!("{now}.json"));
        let aside = Path::new(names::LEFTOVERS).join(name.file_name().unwrap_or_default());
        // The last sweeper removes the directory, perhaps just now.
        let attempt =
            || fs::create_dir_all(names::LEFTOVERS).and_then(|()| fs::rename(&self.0, &aside));
        attempt().or_else(|_| attempt()).context(format_args!("move {:?}", self.0))?;
        Ok(Self(aside))
    }

    /// Claims a leftover. `None` if it is taken, or gone. The record itself is replaced at each
    /// update, so the lock is on a file beside it.
    pub fn lock(&self) -> Result<Option<File>> {
        let lock = File::create(self.0.with_extension("lock"));
        let Some(file) = lock.tolerate(Errno::ENOENT)? else { return Ok(None) };
        match file.try_lock() {
            Ok(()) => Ok(Some(file)),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error.into()),
        }
    }

    fn draft(&self) -> PathBuf {
        self.0.with_extension("new")
    }
}
