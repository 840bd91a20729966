//! The traces that CRI leaves while it creates and starts a container.

use std::ffi::{OsStr, OsString};
use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use nix::sys::statfs::{TMPFS_MAGIC, statfs};
use runtime_spec::hostpath::CRI_DIRECTORY;
use runtime_spec::hostpath::birth::{Inode, Stage, Window};

use crate::cleanup::record::RecordFile;

pub struct Cri {
    pub(super) bundles: PathBuf,
    /// The directories in which each container has one of its own: volatile, and on disk.
    state: PathBuf,
    root: PathBuf,
}

impl Cri {
    /// A bundle, and its link `work`, lie three levels below containerd's state and root.
    pub fn around(bundle: &Path) -> Option<Self> {
        let containers =
            |path: &Path| Some(path.ancestors().nth(3)?.join(CRI_DIRECTORY).join("containers"));
        Some(Self {
            bundles: bundle.parent()?.to_owned(),
            state: containers(bundle)?,
            root: containers(&fs::read_link(bundle.join("work")).ok()?)?,
        })
    }

    /// When containerd made the missing sources of a container that it has finished creating.
    pub fn window(&self, id: &OsStr) -> Option<Window> {
        self.window_until(id, self.closed(id)?)
    }

    /// Every container's. That of one which is still being created lasts until now.
    pub(super) fn windows(&self) -> impl Iterator<Item = (OsString, Window)> {
        fs::read_dir(&self.state).into_iter().flatten().flatten().filter_map(|entry| {
            let id = entry.file_name();
            let is_open = || !self.root.join(&id).join("status").exists();
            let closed = self.closed(&id).or_else(|| is_open().then(SystemTime::now))?;
            self.window_until(&id, closed).map(|window| (id, window))
        })
    }

    pub(super) fn stage(&self, id: &OsStr) -> Stage {
        // The bundle first: by the time that a failed start loses it, its shim has had its say.
        let bundle = self.bundles.join(id);
        let has_bundle = bundle.exists();
        // The record is written just after the check. The other file is there under runc too.
        let is_accepted = RecordFile::of(&bundle, &id.to_string_lossy()).exists()
            || bundle.join("init.pid").exists();
        let status = fs::read(self.root.join(id).join("status")).unwrap_or_default();
        let status: serde_json::Value = serde_json::from_slice(&status).unwrap_or_default();
        match ["StartedAt", "FinishedAt"].map(|time| status[time].as_i64().unwrap_or(0) != 0) {
            _ if is_accepted => Stage::Running,
            [true, _] => Stage::Exited,
            [_, true] => Stage::Failed,
            _ if has_bundle => Stage::Starting,
            _ => Stage::Created,
        }
    }

    /// containerd's, as its own directories show it.
    pub(super) fn umask(&self) -> u32 {
        fs::metadata(&self.state).map_or(0, |directory| 0o755 & !directory.mode())
    }

    fn window_until(&self, id: &OsStr, closed: SystemTime) -> Option<Window> {
        let is_tmpfs = statfs(&self.state).is_ok_and(|fs| fs.filesystem_type() == TMPFS_MAGIC);
        let first = fs::metadata(self.state.join(id)).ok().filter(|_| is_tmpfs);
        Some(Window { opened: self.opened(id)?, closed, first: first.as_ref().map(inode) })
    }

    /// Before Linux 5.18 a tmpfs keeps no birth times. The directory on disk is made just before.
    fn opened(&self, id: &OsStr) -> Option<SystemTime> {
        [&self.state, &self.root]
            .iter()
            .find_map(|top| fs::metadata(top.join(id)).ok()?.created().ok())
    }

    fn closed(&self, id: &OsStr) -> Option<SystemTime> {
        let fifos = fs::metadata(self.state.join(id).join("io")).ok()?;
        // Without a birth time its last change will do, until a failed start removes the fifos.
        fifos
            .created()
            .ok()
            .or_else(|| fifos.modified().ok().filter(|_| self.stage(id) != Stage::Failed))
    }
}

pub(super) fn inode(file: &Metadata) -> Inode {
    Inode { device: file.dev(), number: file.ino() }
}
