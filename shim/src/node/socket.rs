//! The shim's socket.

use std::fs::{self, DirBuilder, Permissions};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, UnixAddr};
use serde::{Deserialize, Serialize};

use crate::base::error::{Context, Error, Result, Tolerate};
use crate::base::names;
use crate::child::readable_within;

#[derive(Serialize, Deserialize)]
pub struct Socket {
    pub path: PathBuf,
    inode: u64,
}

/// Named by containerd's convention, because tools such as `ctr shim` work the name out.
pub fn path_in(directory: Option<&str>, address: &str, namespace: &str, id: &str) -> PathBuf {
    let task = Path::new(address).join(namespace).join(id);
    let task: PathBuf = task.components().collect();
    Path::new(directory.unwrap_or(names::SOCKETS)).join(names::digest(task.as_os_str().as_bytes()))
}

/// The conventional name, unless a shim answers there: that may be a stock one with a group of tasks.
pub fn choose(conventional: PathBuf, bundle: &Path, id: &str) -> PathBuf {
    match connect(&conventional) {
        Ok(_) | Err(Errno::EAGAIN) => conventional.with_file_name(names::task_key(bundle, id)),
        Err(_) => conventional,
    }
}

/// Replaces any socket of that name: its shim is dead, or has no task and ends by itself.
pub fn listen(path: &Path) -> Result<UnixListener> {
    let listen = || {
        DirBuilder::new().recursive(true).mode(0o700).create(path.parent().unwrap_or(path))?;
        fs::remove_file(path).tolerate(Errno::ENOENT)?;
        let listener = UnixListener::bind(path)?;
        fs::set_permissions(path, Permissions::from_mode(0o600)).map(|()| listener)
    };
    listen().context(format_args!("listen on {path:?}"))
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
        fs::remove_file(path).or_warn("remove a dead shim's socket");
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

    /// Unless a later shim for the same task has taken the name.
    pub fn remove(&self) {
        if fs::metadata(&self.path).is_ok_and(|file| file.ino() == self.inode) {
            fs::remove_file(&self.path).or_warn("remove the socket");
        }
    }
}
