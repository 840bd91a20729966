//! Gathering the evidence on whom containerd has made a directory for, and removing it again.

use std::cell::OnceCell;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::SystemTime;

use nix::errno::Errno;
use runtime_spec::hostpath::birth::{Claim, Directory, Evidence, Stage, Window};
use runtime_spec::hostpath::{Found, Origin};

use super::cri::{Cri, inode};
use super::seen::{self, Seen};
use crate::base::error::Tolerate;
use crate::linux::files::{self, through};
use crate::node::bundle;
use crate::sys::security::has_default_acl;

/// A tree with more directories is no work of containerd's.
const MAX_TREE: usize = 64;

/// One moment's view, for the container `id`.
pub(super) struct Tracer<'a> {
    cri: &'a Cri,
    id: &'a str,
    /// When its pod's sandbox was made.
    pod_began: Option<SystemTime>,
    seen: &'a [Seen],
    windows: OnceCell<Vec<(OsString, Window)>>,
    neighbours: OnceCell<Vec<Neighbour>>,
}

/// Another task that has a bundle, under any runtime.
struct Neighbour {
    id: OsString,
    sources: Vec<PathBuf>,
    /// When its start began, and when its mounts were done.
    began: Option<SystemTime>,
    mounted: Option<SystemTime>,
    seen: Vec<Seen>,
}

/// Whether a tree can go. The last here that holds of any part holds of the whole.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Tree {
    Unused,
    /// Another container's shim is about to mount or remove a part.
    Contested,
    InUse,
}

/// A directory that has been judged unused.
struct Removal {
    parent: Rc<File>,
    path: PathBuf,
    directory: Directory,
}

impl<'a> Tracer<'a> {
    pub fn new(cri: &'a Cri, id: &'a str, pod_began: Option<SystemTime>, seen: &'a [Seen]) -> Self {
        Self { cri, id, pod_began, seen, windows: OnceCell::new(), neighbours: OnceCell::new() }
    }

    pub fn origin(&self, path: &Path, handle: &Rc<File>) -> Origin {
        match self.apparent_origin(path, handle) {
            Origin::Host if is_removed(handle) => Origin::Undecided,
            origin => origin,
        }
    }

    fn apparent_origin(&self, path: &Path, handle: &Rc<File>) -> Origin {
        let Some((directory, claim)) = self.judge(path, handle) else { return Origin::Host };
        // Only a claimed one is entered, as an old directory may well have a dead mount below it.
        let content = || self.content(path, handle, &mut Vec::new());
        match claim {
            Claim::Ours => match content() {
                Tree::Unused => Origin::MadeForThis,
                Tree::Contested => Origin::Undecided,
                Tree::InUse => Origin::Host,
            },
            Claim::Unstarted | Claim::Contested if content() != Tree::InUse => Origin::Undecided,
            Claim::Mounted if directory.is_untouched() && is_empty(handle) => {
                Origin::MadeForAnother
            }
            _ => Origin::Host,
        }
    }

    /// Removes what containerd has made of `path` and its parents. Returns what has stopped it.
    pub fn remove_made(&self, path: &Path) -> io::Result<Tree> {
        for path in path.ancestors() {
            let Some(parent) = path.parent() else { break };
            let Some(parent) = open(parent, 0).tolerate(Errno::ENOENT)? else { continue };
            let mut removals = Vec::new();
            match self.tree(path, &Rc::new(parent), &mut removals) {
                Tree::Unused => {}
                other => return Ok(other),
            }
            for removal in removals.iter().rev() {
                if self
                    .remove(removal)
                    .tolerate(Errno::ENOENT)
                    .tolerate(Errno::ENOTEMPTY)?
                    .is_none()
                {
                    return Ok(Tree::Contested);
                }
            }
        }
        Ok(Tree::InUse)
    }

    /// Only with `rmdir`, which spares whatever has content.
    fn remove(&self, Removal { parent, path, directory }: &Removal) -> io::Result<()> {
        let entry = through(parent).join(path.file_name().unwrap_or_default());
        let now = fs::symlink_metadata(&entry)?;
        if (inode(&now), now.created().ok()) != (directory.inode, directory.born) {
            return Ok(());
        }
        fs::remove_dir(entry)?;
        let seconds = |time: SystemTime| {
            time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs_f64()
        };
        let cause = match self.witnesses(directory).next() {
            Some((id, Window { opened, closed, .. })) => {
                format!(
                    "while containerd created {} ({:.3} to {:.3})",
                    id.display(),
                    seconds(*opened),
                    seconds(*closed)
                )
            }
            None => "where the pod had started with something else".to_owned(),
        };
        let (id, mode, born) =
            (self.id, directory.mode & 0o7777, directory.born.map_or(0.0, seconds));
        log::warn!(
            "{id}: removed {path:?}, an empty directory of root's with mode {mode:o}, born at {born:.3} {cause}"
        );
        Ok(())
    }

    /// Adds the tree's directories to `removals`, parents first.
    fn tree(&self, path: &Path, parent: &Rc<File>, removals: &mut Vec<Removal>) -> Tree {
        let entry = through(parent).join(path.file_name().unwrap_or_default());
        let handle = match open(&entry, libc::O_NOFOLLOW) {
            Ok(handle) if removals.len() < MAX_TREE => Rc::new(handle),
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Tree::Unused,
            _ => return Tree::InUse,
        };
        let (directory, itself) = match self.judge(path, &handle) {
            Some((directory, Claim::Ours | Claim::Unstarted)) => (directory, Tree::Unused),
            Some((directory, Claim::Contested)) => (directory, Tree::Contested),
            _ if is_removed(&handle) => return Tree::Unused,
            Some((_, Claim::Hosts | Claim::Mounted)) | None => return Tree::InUse,
        };
        removals.push(Removal { parent: parent.clone(), path: path.to_owned(), directory });
        itself.max(self.content(path, &handle, removals))
    }

    fn content(&self, path: &Path, handle: &Rc<File>, removals: &mut Vec<Removal>) -> Tree {
        let mut whole = Tree::Unused;
        for child in fs::read_dir(through(handle)).into_iter().flatten().flatten() {
            whole = whole.max(self.tree(&path.join(child.file_name()), handle, removals));
            if whole == Tree::InUse {
                break;
            }
        }
        whole
    }

    /// `None` unless containerd could have made it.
    fn judge(&self, path: &Path, handle: &File) -> Option<(Directory, Claim)> {
        let file = handle.metadata().ok().filter(fs::Metadata::is_dir)?;
        let (born, modified) = (Some(file.created().ok()?), file.modified().ok()?);
        let directory =
            Directory { born, modified, inode: inode(&file), uid: file.uid(), mode: file.mode() };
        let was_other = |seen: &Seen| {
            seen.volume.path == path && !matches!(seen.found, Found::Directory | Found::Nothing)
        };
        let has_replaced = directory.is_untouched() && self.seen.iter().any(was_other);
        if !directory.looks_made(self.cri.umask(), || has_default_acl(&through(handle)))
            || self.witnesses(&directory).next().is_none() && !has_replaced
        {
            return None;
        }

        // The name comes first, so that a stranger's hung mount is seldom touched.
        let is_it = |other: &Path| {
            other.file_name() == path.file_name()
                && fs::metadata(other).is_ok_and(|it| inode(&it) == directory.inode)
        };
        let mounts_it = |it: &&Neighbour| {
            // One that was running before holds whatever had that name then.
            let is_late_enough = it.mounted.is_none() || it.mounted > born || it.began >= born;
            is_late_enough && it.sources.iter().flat_map(|it| it.ancestors()).any(is_it)
        };
        let neighbours = self.neighbours.get_or_init(|| self.read_neighbours());
        let users: Vec<_> = neighbours.iter().filter(mounts_it).map(|it| &*it.id).collect();
        // On a busy node kubelet's own directories are born in strangers' windows too.
        let is_stranger =
            |id: &OsStr| !users.contains(&id) && neighbours.iter().any(|it| it.id == id);
        let witnesses =
            self.witnesses(&directory).map(|(id, _)| &**id).filter(|id| !is_stranger(id));
        let (own, others): (Vec<_>, Vec<_>) = witnesses.partition(|id| *id == self.id);
        let evidence = Evidence {
            is_ours: !own.is_empty() || has_replaced,
            witnesses: others.into_iter().map(|id| self.cri.stage(id)).collect(),
            is_newer_than_pod: self.pod_began.is_some_and(|began| born >= Some(began)),
            is_mounted: users.iter().any(|id| self.cri.stage(id) == Stage::Running),
            was_seen: neighbours
                .iter()
                .flat_map(|it| &it.seen)
                .any(|it| it.directory == Some((directory.inode, born))),
        };
        Some((directory, evidence.claim()))
    }

    /// The containers that were being created when `directory` was born.
    fn witnesses(&self, directory: &Directory) -> impl Iterator<Item = &(OsString, Window)> {
        let windows = self.windows.get_or_init(|| self.cri.windows().collect());
        windows.iter().filter(|(_, window)| window.saw_birth_of(directory))
    }

    fn read_neighbours(&self) -> Vec<Neighbour> {
        let read = |bundle: PathBuf| {
            let id = bundle.file_name().filter(|id| *id != self.id)?.to_owned();
            let sources =
                bundle::read_outline(&bundle).ok()?.mounts.into_iter().map(|it| it.source);
            let written = |file| bundle.join(file).metadata().ok()?.modified().ok();
            Some(Neighbour {
                began: written("config.json"),
                mounted: written("init.pid"),
                id,
                sources: sources.collect(),
                seen: seen::load(&bundle).unwrap_or_default(),
            })
        };
        files::list(&self.cri.bundles).into_iter().flatten().filter_map(read).collect()
    }
}

/// Another shim's undo may take a directory while it is being judged, and its evidence with it.
fn is_removed(directory: &File) -> bool {
    directory.metadata().is_ok_and(|it| it.is_dir() && it.nlink() == 0)
}

fn is_empty(directory: &File) -> bool {
    fs::read_dir(through(directory)).is_ok_and(|mut entries| entries.next().is_none())
}

fn open(directory: &Path, flags: i32) -> io::Result<File> {
    File::options()
        .read(true)
        .custom_flags(libc::O_PATH | libc::O_DIRECTORY | flags)
        .open(directory)
}
