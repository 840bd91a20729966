//! `readonlyPaths` and `maskedPaths`. Only a missing target is skipped, never a missing cover.

use std::os::fd::OwnedFd;
use std::path::Path;

use nix::errno::Errno;
use nix::fcntl::OFlag;
use runtime_spec::Plan;
use runtime_spec::mount_options::{Depth, Flags, MountOptions};

use super::filesystem;
use crate::base::error::{Context, Result, fail};
use crate::engine::procfs::Procfs;
use crate::engine::root::{Make, Root};
use crate::sys::mount::Mount;

struct Masks<'a> {
    root: &'a Root,
    procfs: &'a Procfs,
    label: Option<&'a str>,
    /// Opened before any mask can cover it.
    null: Result<OwnedFd>,
    /// All directories share one tmpfs: Kubernetes masks one for each CPU.
    empty_directory: Option<Mount>,
}

pub(super) fn apply(root: &Root, procfs: &Procfs, plan: &Plan) -> Result<()> {
    // A link in its place would have the mask expose that link's target (CVE-2025-31133).
    let null = root.open_device("/dev/null", OFlag::O_PATH, (1, 3));
    let label = plan.mount_label.as_deref();
    let mut masks = Masks { root, procfs, label, null, empty_directory: None };
    for path in &plan.read_only_paths {
        masks.make_read_only(path).context(format_args!("make {path:?} read-only"))?;
    }
    for path in &plan.masked_paths {
        masks.mask(path).context(format_args!("mask {path:?}"))?;
    }
    Ok(())
}

impl Masks<'_> {
    fn make_read_only(&self, path: &Path) -> Result<()> {
        let Some(target) = self.existing(path)? else { return Ok(()) };
        let read_only = Flags::READ_ONLY.attributes();
        if self.is_root(&target)? {
            return Ok(Mount(target).set_attributes(read_only, Depth::Top)?);
        }
        let copy = Mount::bind_fd(&target, Depth::Recursive)?;
        copy.set_attributes(read_only, Depth::Top)?;
        Ok(copy.attach(target)?)
    }

    fn mask(&mut self, path: &Path) -> Result<()> {
        let Some(target) = self.existing(path)? else { return Ok(()) };
        if self.is_root(&target)? {
            fail!("it is the container's root");
        }
        let kind = Make::like(&target)?;
        let cover = match (kind, &self.empty_directory) {
            (Make::File, _) => {
                Mount::bind_fd(self.null.as_ref().map_err(Clone::clone)?, Depth::Top)?
            }
            (Make::Directory, Some(shared)) => Mount::bind_fd(shared, Depth::Top)?,
            (Make::Directory, None) => {
                let options = MountOptions::new(&["ro", "nr_blocks=1", "nr_inodes=1"]);
                filesystem::tmpfs(&options, self.label)?
            }
        };
        cover.attach(target)?;
        if kind == Make::Directory {
            self.empty_directory.get_or_insert(cover);
        }
        Ok(())
    }

    /// A process does not see what is mounted on top of its root.
    fn is_root(&self, target: &OwnedFd) -> nix::Result<bool> {
        Ok(self.procfs.path_of(target)? == Path::new("/"))
    }

    fn existing(&self, path: &Path) -> nix::Result<Option<OwnedFd>> {
        match self.root.find(path) {
            Err(Errno::ENOENT | Errno::ENOTDIR) => Ok(None),
            found => found.map(Some),
        }
    }
}
