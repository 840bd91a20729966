//! The nodes and links in `/dev`, all made relative to descriptors inside the root: `/dev` may be
//! a link of the image's (CVE-2026-41579).

use std::path::Path;

use nix::errno::Errno;
use nix::fcntl::AtFlags;
use nix::sys::stat::{self, Mode, SFlag};
use nix::unistd::{self, Gid, Uid, UnlinkatFlags};
use runtime_spec::Plan;
use runtime_spec::devices::DeviceNode;
use runtime_spec::mount_options::Depth;
use runtime_spec::namespaces::Kind;

use crate::base::error::{Context, Result, Tolerate};
use crate::child::Channel;
use crate::engine::root::{Make, Root, file_type};
use crate::engine::{Request, ask_for_fd};
use crate::sys::mount::Mount;

const LINKS: &[(&str, &str)] = &[
    ("fd", "/proc/self/fd"),
    ("stdin", "/proc/self/fd/0"),
    ("stdout", "/proc/self/fd/1"),
    ("stderr", "/proc/self/fd/2"),
    ("ptmx", "pts/ptmx"),
];

pub(super) fn populate(root: &Root, plan: &Plan, builder: &Channel) -> Result<()> {
    // Privileged containers list the host's ptmx, which would give terminals of another devpts.
    let nodes = plan.device_nodes.iter().enumerate();
    for (index, node) in nodes.filter(|(_, node)| node.path != Path::new("/dev/ptmx")) {
        let can_make = !plan.namespaces.has(Kind::User) || node.file_type == libc::S_IFIFO;
        let made =
            if can_make { make_node(root, node) } else { bind_node(root, node, index, builder) };
        made.context(format_args!("create device {:?}", node.path))?;
    }
    make_links(root).context("create the links in /dev")
}

fn make_node(root: &Root, node: &DeviceNode) -> Result<()> {
    let (directory, name) = node.path.parent().zip(node.path.file_name()).ok_or(Errno::EINVAL)?;
    let directory = root.make(directory, Make::Directory)?;
    let (kind, mode) =
        (SFlag::from_bits_retain(node.file_type), Mode::from_bits_truncate(node.mode));
    let made = stat::mknodat(&directory, name, kind, mode, number(node));
    // What is there already is a mount of the spec's, or the image's own.
    if made.tolerate(Errno::EEXIST)?.is_some() {
        let (uid, gid) = (Uid::from_raw(node.uid), Gid::from_raw(node.gid));
        unistd::fchownat(&directory, name, Some(uid), Some(gid), AtFlags::AT_SYMLINK_NOFOLLOW)?;
    }
    Ok(())
}

/// A user namespace may not make devices. It borrows the host's, if that is at the same path.
fn bind_node(root: &Root, node: &DeviceNode, index: usize, builder: &Channel) -> Result<()> {
    let is_it = |hosts: &Mount| {
        let is_same =
            |found| file_type(&found).bits() == node.file_type && found.st_rdev == number(node);
        stat::fstat(hosts).is_ok_and(is_same)
    };
    let source = match Mount::bind(&node.path, Depth::Top).ok().filter(is_it) {
        Some(hosts) => hosts,
        None => Mount(ask_for_fd(builder, Request::MakeDevice(index))?),
    };
    // Never through a symlink, which could aim it at a file in /proc.
    let (directory, name) = node.path.parent().zip(node.path.file_name()).ok_or(Errno::EINVAL)?;
    let directory = Root::new(root.make(directory, Make::Directory)?);
    stat::mknodat(&directory, name, SFlag::S_IFREG, Mode::empty(), 0).tolerate(Errno::EEXIST)?;
    Ok(source.attach(directory.find_literally(name.as_ref())?)?)
}

fn make_links(root: &Root) -> nix::Result<()> {
    let dev = root.make(Path::new("/dev"), Make::Directory)?;
    unistd::unlinkat(&dev, "ptmx", UnlinkatFlags::NoRemoveDir).tolerate(Errno::ENOENT)?;
    let core = Path::new("/proc/kcore").exists().then_some(&("core", "/proc/kcore"));
    for (name, target) in LINKS.iter().chain(core) {
        unistd::symlinkat(*target, &dev, *name).tolerate(Errno::EEXIST)?;
    }
    Ok(())
}

fn number(node: &DeviceNode) -> u64 {
    stat::makedev(node.major.into(), node.minor.into())
}
