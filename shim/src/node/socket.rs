//! The shim's socket.
//!
//! containerd runs no `delete` for a shim that dies before it has connected, and only removes the
//! bundle. So until its first call comes, a socket has a link to the bundle beside it, by which a
//! later `start` finds it.

use std::fs::{self, DirBuilder, Permissions};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, symlink};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, UnixAddr};
use serde::{Deserialize, Serialize};

use crate::base::error::{Context, Error, Result, Tolerate};
use crate::base::names;
use crate::child::readable_within;
use crate::linux::files;

const LINK_EXTENSION: &str = "bundle";

#[derive(Serialize, Deserialize)]
pub struct Socket {
    pub path: PathBuf,
    inode: u64,
}

/// Named by containerd's convention, because tools such as `ctr shim` work the name out.
pub fn path_in(directory: &Path, address: &str, namespace: &str, id: &str) -> PathBuf {
    let task = Path::new(address).join(namespace).join(id);
    let task: PathBuf = task.components().collect();
    directory.join(names::digest(task.as_os_str().as_bytes()))
}

/// The conventional name, unless a shim answers there: that may be a stock one with a group of tasks.
pub fn choose(conventional: PathBuf, bundle: &Path, id: &str) -> PathBuf {
    match connect(&conventional) {
        Ok(_) | Err(Errno::EAGAIN) => conventional.with_file_name(names::task_key(bundle, id)),
        Err(_) => conventional,
    }
}

/// Replaces any socket of that name: its shim is dead, or has no task and ends by itself.
pub fn listen(path: &Path, bundle: &Path) -> Result<UnixListener> {
    let listen = || {
        DirBuilder::new().recursive(true).mode(0o700).create(path.parent().unwrap_or(path))?;
        remove(path)?;
        symlink(bundle, link_of(path))?;
        let listener = UnixListener::bind(path)?;
        fs::set_permissions(path, Permissions::from_mode(0o600)).map(|()| listener)
    };
    listen().inspect_err(|_| drop(remove(path))).context(format_args!("listen on {path:?}"))
}

/// The link goes last, so that a death in between leaves nothing that cannot be found.
pub fn remove(path: &Path) -> io::Result<()> {
    fs::remove_file(path).tolerate(Errno::ENOENT)?;
    fs::remove_file(link_of(path)).tolerate(Errno::ENOENT).map(drop)
}

/// Removes the sockets that containerd has given up before connecting. It probes no other, as a
/// shim with no task ends when its first client leaves.
pub fn sweep(directory: &Path, bundles: &Path) -> Result<()> {
    let is_link = |path: &PathBuf| path.extension().is_some_and(|end| end == LINK_EXTENSION);
    // Another containerd's bundles may be out of sight.
    let is_gone = |bundle: PathBuf| bundle.parent() == Some(bundles) && !bundle.exists();
    for link in files::list(directory)?.into_iter().filter(is_link) {
        if fs::read_link(&link).is_ok_and(is_gone) {
            let socket = link.with_extension("");
            remove_if_abandoned(&socket);
            if !socket.exists() {
                let _ = fs::remove_file(link);
            }
        }
    }
    Ok(())
}

fn link_of(socket: &Path) -> PathBuf {
    socket.with_extension(LINK_EXTENSION)
}

/// Whether the socket is there with no shim behind it. A stopped shim still counts as one.
pub fn is_abandoned(path: &Path) -> bool {
    // A dying shim may have closed containerd's connection and not yet its listener.
    if let Ok(probe) = connect(path) {
        let _ = readable_within(probe.as_fd(), Duration::from_millis(500));
    }
    connect(path).is_err_and(|errno| errno == Errno::ECONNREFUSED)
}

pub fn remove_if_abandoned(path: &Path) {
    if connect(path).is_err_and(|errno| errno == Errno::ECONNREFUSED) {
        remove(path).or_warn("remove a dead shim's socket");
    }
}

fn connect(path: &Path) -> nix::Result<OwnedFd> {
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    let probe = socket::socket(AddressFamily::Unix, SockType::Stream, flags, None)?;
    socket::connect(probe.as_raw_fd(), &UnixAddr::new(path)?).map(|()| probe)
}

impl Socket {
    pub fn of(listener: &UnixListener) -> Result<Self> {
        let address = listener.local_addr()?;
        let path = address.as_pathname().ok_or_else(|| Error::failed("the socket has no path"))?;
        Ok(Self { path: path.to_owned(), inode: fs::metadata(path)?.ino() })
    }

    /// From now on containerd runs `delete` if the shim dies.
    pub fn remove_link(&self) {
        if self.has_its_name() {
            let _ = fs::remove_file(link_of(&self.path));
        }
    }

    pub fn remove(&self) {
        if self.has_its_name() {
            remove(&self.path).or_warn("remove the socket");
        }
    }

    /// A later shim for the same task may have taken it.
    fn has_its_name(&self) -> bool {
        fs::metadata(&self.path).is_ok_and(|file| file.ino() == self.inode)
    }
}
