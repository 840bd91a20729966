//! Device nodes that a container cannot get for itself. This runs in the builder.
//!
//! Each is made on a tmpfs of its own, so that the container holds no inode of the host's.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::time::Duration;

use nix::fcntl::{self, AtFlags, OFlag};
use nix::mount::MsFlags;
use nix::sched::{CloneFlags, unshare};
use nix::sys::stat::{self, FchmodatFlags, Mode, SFlag};
use nix::unistd::{self, Gid, Uid};
use runtime_spec::devices::DeviceNode;
use runtime_spec::id_map::IdMaps;
use runtime_spec::mount_options::Depth;

use super::only_fd;
use crate::base::error::{Result, fail};
use crate::child::Helper;
use crate::sys::mount::{Filesystem, Mount};

const NAME: &str = "null";

/// For a stream of a container that has spoilt its own `/dev/null`.
pub(super) fn open_null() -> Result<OwnedFd> {
    let home = make(libc::S_IFCHR, stat::makedev(1, 3), 0o666)?;
    Ok(fcntl::openat(&home, NAME, OFlag::O_RDWR | OFlag::O_CLOEXEC, Mode::empty())?)
}

/// For a user namespace, which may make no device.
pub(super) fn mount_of(node: &DeviceNode, maps: &IdMaps) -> Result<Mount> {
    let Some((uid, gid)) = maps.uids.to_host(node.uid).zip(maps.gids.to_host(node.gid)) else {
        fail!("its owner {}:{} is not mapped", node.uid, node.gid);
    };
    let home =
        make(node.file_type, stat::makedev(node.major.into(), node.minor.into()), node.mode)?;
    let (uid, gid) = (Uid::from_raw(uid), Gid::from_raw(gid));
    unistd::fchownat(&home, NAME, Some(uid), Some(gid), AtFlags::empty())?;

    // Before Linux 6.15, a file can be bound only from a mount that is attached somewhere.
    let binder = Helper::new(c"shim:source").keep([home.as_fd()]).spawn(|_, channel| {
        unshare(CloneFlags::CLONE_NEWNS)?;
        let private = MsFlags::MS_REC | MsFlags::MS_PRIVATE;
        nix::mount::mount(None::<&str>, "/", None::<&str>, private, None::<&str>)?;
        home.attach(File::open("/dev")?)?;
        channel.send(&(), &[Mount::bind(&Path::new("/dev").join(NAME), Depth::Top)?.as_fd()])
    })?;
    only_fd(binder.receive_blocking::<()>(Duration::MAX)?.1).map(Mount)
}

fn make(file_type: u32, number: u64, mode: u32) -> Result<Mount> {
    let home =
        Filesystem::open("tmpfs")?.mount(libc::MOUNT_ATTR_NOSUID | libc::MOUNT_ATTR_NOEXEC)?;
    stat::mknodat(&home, NAME, SFlag::from_bits_retain(file_type), Mode::empty(), number)?;
    stat::fchmodat(&home, NAME, Mode::from_bits_truncate(mode), FchmodatFlags::FollowSymlink)?;
    Ok(home)
}
