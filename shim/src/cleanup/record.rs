//! What a teardown needs to know, on disk before the things it names exist.
//!
//! Later releases must read this format: add only optional fields, and never change a meaning.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::{self, DirBuilder, File, TryLockError};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use nix::errno::Errno;
use nix::unistd::Pid;
use runtime_spec::hooks::{Hook, State};
use serde::{Deserialize, Serialize};

use crate::base::error::{Context, Result, Tolerate, fail};
use crate::base::logger::{self, Subject};
use crate::base::names;
use crate::cgroup::Cgroup;
use crate::linux::files;
use crate::linux::identity::Identity;

pub const FORMAT: u32 = 1;
const EXIT_FILE: &str = "exit.json";
const SPARE_FILE: &str = "record.json";

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Record {
    pub format: u32,
    pub shim_version: String,
    pub namespace: String,
    pub id: String,
    pub bundle: PathBuf,
    /// The process that began the shim's process group. The shim lives as long as that group.
    pub shim: Identity,
    /// Absent under 0.1.0, whose shim is one process.
    pub server: Option<Identity>,
    /// How often a process of the shim has died, and been replaced.
    #[serde(default)]
    pub recoveries: u32,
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
    /// Its cgroup has been seen empty since its exit. Whatever is there now is another task's.
    #[serde(default)]
    pub has_left_cgroup: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Poststop {
    pub hooks: Vec<Hook>,
    pub state: State,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exit {
    pub status: u32,
    pub at: SystemTime,
}

impl Record {
    /// Has the log name its pod and container.
    pub fn introduce(&self) {
        logger::introduce(
            &self.id,
            Subject { pod: self.pod.clone(), container: self.container.clone() },
        );
    }

    /// The process of its shim that answers calls, if one does just now.
    pub fn live_server(&self) -> Option<Identity> {
        Some(self.server.unwrap_or(self.shim)).filter(|server| server.is_alive())
    }

    /// The task's own processes.
    pub fn pids(&self) -> Result<BTreeSet<Pid>> {
        if self.has_left_cgroup || self.has_successor() {
            Ok(BTreeSet::new())
        } else {
            self.cgroup.pids()
        }
    }

    /// Whether a live task of ours has taken its cgroup since its exit.
    pub fn has_successor(&self) -> bool {
        let is_successor = |other: Record| {
            other.cgroup == self.cgroup && other.bundle != self.bundle && other.exit.is_none()
        };
        let others = || RecordFile::all().unwrap_or_default().into_iter();
        self.exit.is_some()
            && self.cgroup.pids().is_ok_and(|pids| !pids.is_empty())
            && others().filter_map(|file| file.load().ok()?).any(is_successor)
    }

    /// Whether its shim is dead. From another PID namespace, such as a debug pod's, all would seem so.
    pub fn is_orphan(&self) -> bool {
        self.pid_namespace == own_pid_namespace() && !self.shim.has_live_group()
    }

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

#[derive(Debug, Clone)]
pub struct RecordFile {
    path: PathBuf,
    /// A second copy in the task's bundle, in case the first is damaged or removed.
    spare: Option<PathBuf>,
}

impl RecordFile {
    pub fn of(bundle: &Path, id: &str) -> Self {
        let name = format!("{id}.{}.json", &names::task_key(bundle, id)[..16]);
        Self { path: Path::new(names::RECORDS).join(name), spare: Some(bundle.join(SPARE_FILE)) }
    }

    pub fn all() -> Result<Vec<Self>> {
        Self::all_in(names::RECORDS, "json")
    }

    pub fn leftovers() -> Result<Vec<Self>> {
        Self::all_in(names::LEFTOVERS, "json")
    }

    /// Those that their marks show should exist, and do not.
    pub fn missing() -> Result<Vec<PathBuf>> {
        let files = Self::all_in(names::RECORDS, "mark")?.into_iter();
        Ok(files
            .filter(|file| !file.exists() && file.mark_path().exists())
            .map(|file| file.path)
            .collect())
    }

    fn all_in(directory: &str, extension: &str) -> Result<Vec<Self>> {
        let paths = files::list(directory)?.into_iter();
        let paths = paths.filter(|path| path.extension().is_some_and(|end| end == extension));
        Ok(paths.map(|path| Self { path: path.with_extension("json"), spare: None }).collect())
    }

    /// The task's, as the file's name has it.
    pub fn id(&self) -> &OsStr {
        Path::new(self.path.file_stem().unwrap_or_default()).file_stem().unwrap_or_default()
    }

    pub fn is(&self, other: &Self) -> bool {
        self.path == other.path
    }

    /// Leaves an empty file beside the record, by which its loss can be told.
    pub fn mark(&self) -> Result<()> {
        fs::write(self.mark_path(), "").context("mark the record")
    }

    fn mark_path(&self) -> PathBuf {
        self.path.with_extension("mark")
    }

    pub fn exists(&self) -> bool {
        !matches!(self.path.try_exists(), Ok(false))
    }

    /// Fails if it is damaged.
    pub fn load(&self) -> Result<Option<Record>> {
        read(&self.path)?.transpose()
    }

    /// Falls back on the spare. `None` if neither copy is whole.
    pub fn recover(&self) -> Result<Option<Record>> {
        for path in [&self.path].into_iter().chain(&self.spare) {
            if let Some(record) =
                read(path)?.and_then(|read| read.or_warn("pass over a damaged file"))
            {
                return Ok(Some(record));
            }
        }
        Ok(None)
    }

    /// The shim that wrote it.
    pub fn owner(&self) -> Option<Identity> {
        Some(self.recover().ok()??.shim)
    }

    /// By rename, so that a reader sees the old record or the new one. `/run` needs no fsync.
    pub fn save(&self, record: &Record) -> Result<()> {
        let bytes = serde_json::to_vec(record)?;
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(names::RECORDS)
            .and_then(|()| fs::write(self.draft(), &bytes))
            .and_then(|()| fs::rename(self.draft(), &self.path))
            .inspect_err(|_| drop(fs::remove_file(self.draft())))
            .context(format_args!("write the record {:?}", self.path))?;
        // The bundle may be gone. An outdated spare would be worse than none.
        if let Some(spare) = self.spare.as_ref().filter(|spare| fs::write(spare, &bytes).is_err()) {
            let _ = fs::remove_file(spare);
        }
        Ok(())
    }

    pub fn remove(&self) -> Result<()> {
        // The spare first, or it would stand in for the record.
        let files = [self.draft(), self.path.clone(), self.path.with_extension("lock")];
        self.spare.iter().chain(&files).try_for_each(|path| remove(path))?;
        remove(&self.mark_path())
    }

    /// Makes it a leftover, under a name that no other has had, and returns that with its lock.
    /// `None` if another has been quicker.
    pub fn set_aside(&self, record: &Record) -> Result<Option<(Self, File)>> {
        let spare = record.bundle.join(SPARE_FILE);
        if !matches!(self.load(), Ok(Some(_))) {
            // Of two that have read the spare, only one can remove it.
            if fs::remove_file(&spare).tolerate(Errno::ENOENT)?.is_none() {
                return Ok(None);
            }
            Self { path: self.path.clone(), spare: None }.save(record)?;
        }
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
        let name = self.path.with_extension(format!("{now}.json"));
        let aside = Self {
            path: Path::new(names::LEFTOVERS).join(name.file_name().unwrap_or_default()),
            spare: None,
        };
        // The last sweeper removes the directory, perhaps just now.
        let lock = loop {
            fs::create_dir_all(names::LEFTOVERS).tolerate(Errno::EEXIST)?;
            if let Some(lock) = aside.lock()? {
                break lock;
            }
        };
        remove(&spare).and(remove(&self.draft()))?;
        match fs::rename(&self.path, &aside.path) {
            Ok(()) => remove(&self.mark_path()).map(|()| Some((aside, lock))),
            Err(error) => {
                aside.remove()?;
                Err(error).tolerate(Errno::ENOENT).context(format_args!("move {:?}", self.path))
            }
        }
    }

    /// Claims a leftover. `None` if it is taken, or gone. The record itself is replaced at each
    /// update, so the lock is on a file beside it.
    pub fn lock(&self) -> Result<Option<File>> {
        let lock = File::create(self.path.with_extension("lock"));
        let Some(file) = lock.tolerate(Errno::ENOENT)? else { return Ok(None) };
        match file.try_lock() {
            Ok(()) => Ok(Some(file)),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error.into()),
        }
    }

    fn draft(&self) -> PathBuf {
        self.path.with_extension("new")
    }
}

/// The inner error is damage. The outer is a failure to read, or a format that is too new.
fn read(path: &Path) -> Result<Option<Result<Record>>> {
    #[derive(Deserialize)]
    struct Head {
        format: u32,
        shim_version: String,
    }
    let doing = format_args!("read the record {path:?}");
    let Some(bytes) = fs::read(path).tolerate(Errno::ENOENT).context(doing)? else {
        return Ok(None);
    };
    if let Ok(Head { format, shim_version }) = serde_json::from_slice(&bytes)
        && format > FORMAT
    {
        fail!("{doing}: version {shim_version} of the shim wrote it in a newer format");
    }
    Ok(Some(serde_json::from_slice(&bytes).context(doing)))
}

fn remove(path: &Path) -> Result<()> {
    fs::remove_file(path).tolerate(Errno::ENOENT).map(drop).context(format_args!("remove {path:?}"))
}
