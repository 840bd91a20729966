//! `readonlyPaths` and `maskedPaths`. Only a missing target is skipped, never a missing cover.

use std::os::fd::OwnedFd;
use std::path::Path;

use nix::errno::Errno;
use nix::fcntl::OFlag;
use runtime_spec::Plan;
use runtime_spec::mount_options::{Depth, Flags, MountOptions};

use super::filesystem;
use crate::engine::root::{Make, Root};
use crate::error::{Context, Result};
use crate::sys::mount::Mount;

pub(super) fn apply(root: &Root, plan: &Plan) -> Result<()> {
    for path in &plan.read_only_paths {
        make_read_only(root, path).context(format_args!("make {path:?} read-only"))?;
    }
    let mut empty_directory = None;
    for path in &plan.masked_paths {
        mask(root, path, plan, &mut empty_directory).context(format_args!("mask {path:?}"))?;
    }
    Ok(())
}

fn make_read_only(root: &Root, path: &Path) -> Result<()> {
    let Some(target) = existing(root, path)? else { return Ok(()) };
    let copy = Mount::bind_fd(&target, Depth::Recursive)?;
    copy.set_attributes(Flags::READ_ONLY.attributes(), Depth::Top)?;
    Ok(copy.attach(target)?)
}

/// All directories share one tmpfs: Kubernetes masks one for each CPU.
fn mask(root: &Root, path: &Path, plan: &Plan, empty_directory: &mut Option<Mount>) -> Result<()> {
    let Some(target) = existing(root, path)? else { return Ok(()) };
    let kind = Make::like(&target)?;
    let cover = match (kind, &*empty_directory) {
        (Make::File, _) => {
            Mount::bind_fd(root.open_device("/dev/null", OFlag::O_PATH, (1, 3))?, Depth::Top)?
        }
        (Make::Directory, Some(shared)) => Mount::bind_fd(shared, Depth::Top)?,
        (Make::Directory, None) => {
            filesystem::tmpfs(&MountOptions::new(&["ro"]), plan.mount_label.as_deref())?
        }
    };
    cover.attach(target)?;
    if kind == Make::Directory {
        empty_directory.get_or_insert(cover);
    }
    Ok(())
}

fn existing(root: &Root, path: &Path) -> nix::Result<Option<OwnedFd>> {
    match root.find(path) {
        Err(Errno::ENOENT | Errno::ENOTDIR) => Ok(None),
        found => found.map(Some),
    }
}
