//! Who made a directory, going by the traces that CRI leaves while it creates a container.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Metadata};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use nix::errno::Errno;
use nix::sys::stat::{Mode, umask};
use nix::sys::statfs::{TMPFS_MAGIC, statfs};
use runtime_spec::hostpath::birth::{Directory, Inode, Window};
use runtime_spec::hostpath::{CRI_DIRECTORY, Origin};

use crate::bundle;
use crate::error::Tolerate;

pub(super) struct Cri {
    bundles: PathBuf,
    /// The directories in which each container has one of its own: volatile, and on disk.
    state: PathBuf,
    root: PathBuf,
    /// Ours is containerd's.
    umask: u32,
}

impl Cri {
    /// A bundle, and its link `work`, lie three levels below containerd's state and root.
    pub fn around(bundle: &Path) -> Option<Self> {
        let containers =
            |path: &Path| Some(path.ancestors().nth(3)?.join(CRI_DIRECTORY).join("containers"));
        let mask = umask(Mode::empty());
        umask(mask);
        Some(Self {
            bundles: bundle.parent()?.to_owned(),
            state: containers(bundle)?,
            root: containers(&fs::read_link(bundle.join("work")).ok()?)?,
            umask: mask.bits(),
        })
    }

    pub fn origin(&self, id: &str, path: &Path, handle: &OwnedFd) -> Origin {
        let by_handle = through(handle);
        let made = fs::metadata(&by_handle).ok().and_then(|file| self.as_made(&file));
        let Some(directory) = made.filter(|directory| directory.born.is_some()) else {
            return Origin::Host;
        };
        let is_empty =
            || fs::read_dir(&by_handle).is_ok_and(|mut entries| entries.next().is_none());
        if self.window(id.as_ref()).is_some_and(|w| w.saw_birth_of(&directory)) && is_empty() {
            return Origin::MadeForThis;
        }
        let mut origin = Origin::Host;
        // Only now, as an old directory may well have a dead mount below it.
        for other in
            self.witnesses(id, &directory).filter(|_| holds_only_directories(&by_handle, &mut 64))
        {
            let mounts_it = self.mounts(&other, path, &by_handle);
            if mounts_it != Some(false) && self.is_waiting(&other) {
                return Origin::Undecided;
            }
            if mounts_it == Some(true) && is_empty() && directory.is_untouched() {
                origin = Origin::MadeForAnother;
            }
        }
        origin
    }

    /// Removes `path` and the parents that were made with it. `rmdir` spares whatever has content.
    pub fn remove_made(&self, id: &str, path: &Path) -> io::Result<()> {
        let Some(window) = self.window(id.as_ref()) else { return Ok(()) };
        for path in path.ancestors() {
            let Some((parent, name)) = path.parent().zip(path.file_name()) else { break };
            // Through the parent's handle, so that what is judged is what is removed.
            let flags = libc::O_PATH | libc::O_DIRECTORY;
            let parent = File::options().read(true).custom_flags(flags).open(parent);
            let Some(parent) = parent.tolerate(Errno::ENOENT)? else { continue };
            let entry = through(&parent).join(name);
            let Some(file) = fs::symlink_metadata(&entry).tolerate(Errno::ENOENT)? else {
                continue;
            };
            let Some(directory) = self.as_made(&file).filter(|made| window.saw_birth_of(made))
            else {
                break;
            };
            if fs::remove_dir(&entry).tolerate(Errno::ENOTEMPTY)?.is_none() {
                break;
            }
            let [born, opened, closed] =
                [directory.born.unwrap_or(window.opened), window.opened, window.closed].map(
                    |time| {
                        time.duration_since(SystemTime::UNIX_EPOCH)
                            .unwrap_or_default()
                            .as_secs_f64()
                    },
                );
            log::warn!(
                "{id}: removed {path:?}, an empty directory of root's with mode {:o}, born at {born:.3} \
                 while containerd created this container ({opened:.3} to {closed:.3})",
                directory.mode & 0o7777
            );
        }
        Ok(())
    }

    fn as_made(&self, file: &Metadata) -> Option<Directory> {
        let (born, modified) = (file.created().ok(), file.modified().ok()?);
        let directory =
            Directory { born, modified, inode: inode(file), uid: file.uid(), mode: file.mode() };
        (file.is_dir() && directory.looks_made(self.umask)).then_some(directory)
    }

    fn window(&self, id: &OsStr) -> Option<Window> {
        self.window_until(id, self.closed(id)?)
    }

    fn window_until(&self, id: &OsStr, closed: SystemTime) -> Option<Window> {
        let is_tmpfs = statfs(&self.state).is_ok_and(|fs| fs.filesystem_type() == TMPFS_MAGIC);
        let first = fs::metadata(self.state.join(id)).ok().filter(|_| is_tmpfs);
        Some(Window { opened: self.opened(id)?, closed, first: first.as_ref().map(inode) })
    }

    /// Before Linux 5.18 a tmpfs keeps no birth times, so both ends have a near substitute.
    fn opened(&self, id: &OsStr) -> Option<SystemTime> {
        [&self.state, &self.root]
            .iter()
            .find_map(|top| fs::metadata(top.join(id)).ok()?.created().ok())
    }

    fn closed(&self, id: &OsStr) -> Option<SystemTime> {
        let fifos = fs::metadata(self.state.join(id).join("io")).ok()?;
        fifos.created().or_else(|_| fifos.modified()).ok()
    }

    /// The other containers that were being created when `directory` was born.
    fn witnesses(&self, id: &str, directory: &Directory) -> impl Iterator<Item = OsString> {
        let others = fs::read_dir(&self.state).into_iter().flatten().flatten();
        others.map(|entry| entry.file_name()).filter(move |other| other != id).filter(|other| {
            // The other may be in the middle of its window.
            let closed = self.closed(other).unwrap_or_else(SystemTime::now);
            self.window_until(other, closed).is_some_and(|window| window.saw_birth_of(directory))
        })
    }

    /// On a busy node kubelet's own directories are born in strangers' windows too. The spec tells
    /// whether a container mounts this one or something in it, but only once it is being started.
    fn mounts(&self, id: &OsStr, path: &Path, by_handle: &Path) -> Option<bool> {
        let identity = |path: &Path| fs::metadata(path).ok().as_ref().map(inode);
        // The name comes first, so that a stranger's hung mount is seldom touched.
        let is_it = |other: &Path| {
            other.file_name() == path.file_name() && identity(other) == identity(by_handle)
        };
        let plan = bundle::read_plan(&self.bundles.join(id)).ok()?;
        Some(plan.bind_sources().flat_map(Path::ancestors).any(is_it))
    }

    /// Whether it has neither been started, nor failed to.
    fn is_waiting(&self, id: &OsStr) -> bool {
        let status = fs::read(self.root.join(id).join("status")).unwrap_or_default();
        let status: serde_json::Value = serde_json::from_slice(&status).unwrap_or_default();
        ["StartedAt", "FinishedAt"].iter().all(|time| status[time].as_i64().unwrap_or(0) == 0)
    }
}

/// Whether `rmdir` alone could remove the whole tree. One with more entries than `budget` is no
/// work of containerd's.
fn holds_only_directories(path: &Path, budget: &mut u32) -> bool {
    fs::read_dir(path).into_iter().flatten().flatten().all(|entry| {
        *budget = budget.saturating_sub(1);
        *budget > 0
            && entry.file_type().is_ok_and(|kind| kind.is_dir())
            && holds_only_directories(&entry.path(), budget)
    })
}

fn inode(file: &Metadata) -> Inode {
    Inode { device: file.dev(), number: file.ino() }
}

fn through(handle: &impl AsRawFd) -> PathBuf {
    format!("/proc/self/fd/{}", handle.as_raw_fd()).into()
}
