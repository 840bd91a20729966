//! Cutting the rootfs off from the host's mounts, and making it the root.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::mount::{MntFlags, MsFlags, umount2};
use nix::unistd;
use runtime_spec::Plan;
use runtime_spec::mount_options::{Depth, MountOptions, Propagation};

use super::filesystem;
use crate::base::error::{Context, Result};
use crate::engine::procfs::Procfs;
use crate::engine::root::Root;
use crate::linux::mount_table;
use crate::sys::mount::Mount;

const SLAVE: Propagation = Propagation { kind: libc::MS_SLAVE, depth: Depth::Top };
pub(super) const PRIVATE: Propagation = Propagation { kind: libc::MS_PRIVATE, depth: Depth::Top };

/// Returns the rootfs as a mount of its own, from which nothing propagates to the host, and its path.
pub(super) fn prepare(plan: &Plan) -> Result<(Root, PathBuf)> {
    // Bind sources are cloned from this tree, so this decides whether volumes can propagate.
    set_propagation(Path::new("/"), plan.root_propagation.unwrap_or(Propagation::RSLAVE))?;

    // pivot_root wants a parent that is not shared.
    let rootfs = plan.root.canonicalize()?;
    set_propagation_around(&rootfs, PRIVATE)?;
    let target = Root::at(&rootfs)?;
    let mount = Mount::bind_fd(&target, Depth::Recursive)?;
    mount.attach(target)?;
    Ok((Root::new(mount.0), rootfs))
}

pub(super) fn enter(root: &Root, plan: &Plan, procfs: &Procfs, no_pivot_root: bool) -> Result<()> {
    if no_pivot_root {
        // Were it shared, the move would cover the host's own root.
        set_propagation(Path::new("/"), SLAVE)?;
        hide_host_interfaces(root, procfs).context("hide the host's proc and sysfs")?;
        unistd::fchdir(root)?;
        nix::mount::mount(Some("."), "/", None::<&str>, MsFlags::MS_MOVE, None::<&str>)?;
        unistd::chroot(".")?;
    } else {
        let old_root = Root::current()?;
        unistd::fchdir(root)?;
        // This stacks the old root on the new one, and so needs no directory in the image.
        unistd::pivot_root(".", ".").context("pivot_root")?;
        unistd::fchdir(old_root)?;
        // Or the unmount would reach the host's mounts too.
        set_propagation(Path::new("."), Propagation::RSLAVE)?;
        umount2(".", MntFlags::MNT_DETACH)?;
    }
    unistd::chdir("/")?;
    match plan.root_propagation {
        Some(asked) if [libc::MS_SHARED, libc::MS_UNBINDABLE].contains(&asked.kind) => {
            Ok(set_propagation(Path::new("/"), asked)?)
        }
        _ => Ok(()),
    }
}

/// Without a pivot the host's mounts stay in the namespace, and while an unmasked proc or sysfs is
/// among them the kernel lets a nested user namespace mount its own.
fn hide_host_interfaces(root: &Root, procfs: &Procfs) -> Result<()> {
    let rootfs = procfs.path_of(root)?;
    let mut table = Vec::new();
    File::from(procfs.open(Path::new("self/mountinfo"), OFlag::O_RDONLY)?)
        .read_to_end(&mut table)?;
    for mount in mount_table::parse(&table).iter().rev() {
        let (point, is_whole) = (&mount.point, mount.root == Path::new("/"));
        if !matches!(&*mount.kind, "proc" | "sysfs") || !is_whole || point.starts_with(&rootfs) {
            continue;
        }
        // Covered and not unmounted: an unmount spreads through the parent, which can be hidden and
        // shared with the host. A mount that is out of reach is covered already.
        if set_propagation(point, Propagation::RSLAVE).is_ok() {
            filesystem::tmpfs(&MountOptions::new(&["ro"]), None)?.attach(Root::at(point)?)?;
        }
    }
    Ok(())
}

/// On the mount that holds `path`.
fn set_propagation_around(path: &Path, propagation: Propagation) -> nix::Result<()> {
    for ancestor in path.ancestors() {
        match set_propagation(ancestor, propagation) {
            // It is no mount point.
            Err(Errno::EINVAL) => {}
            set => return set,
        }
    }
    Err(Errno::EINVAL)
}

fn set_propagation(path: &Path, propagation: Propagation) -> nix::Result<()> {
    let recursive = if propagation.depth == Depth::Recursive { libc::MS_REC } else { 0 };
    let flags = MsFlags::from_bits_retain(propagation.kind | recursive);
    nix::mount::mount(None::<&str>, path, None::<&str>, flags, None::<&str>)
}
