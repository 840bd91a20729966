//! A handle on procfs that no container has had the chance to mount over, and so to divert a write
//! of a label or a sysctl (CVE-2025-52881).

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use nix::fcntl::{self, OFlag, OpenHow, ResolveFlag};
use nix::sys::stat::Mode;
use nix::unistd;

use crate::base::error::{Context, Result};
use crate::sys::mount::Filesystem;

pub(super) struct Procfs(OwnedFd);

impl Procfs {
    /// A new instance that is mounted nowhere. It keeps working after the pivot.
    pub fn private() -> Result<Self> {
        let attributes = libc::MOUNT_ATTR_NOSUID | libc::MOUNT_ATTR_NODEV | libc::MOUNT_ATTR_NOEXEC;
        let mount = Filesystem::open("proc").and_then(|procfs| procfs.mount(attributes));
        Ok(Self(mount.context("mount a private procfs")?.0))
    }

    /// Only for a process that is still in the host's mount namespace.
    pub fn host() -> Result<Self> {
        let flags = OFlag::O_PATH | OFlag::O_CLOEXEC;
        fcntl::open("/proc", flags, Mode::empty()).map(Self).context("open /proc")
    }

    pub fn open(&self, path: &Path, access: OFlag) -> nix::Result<OwnedFd> {
        let resolve = ResolveFlag::RESOLVE_BENEATH
            | ResolveFlag::RESOLVE_NO_XDEV
            | ResolveFlag::RESOLVE_NO_MAGICLINKS;
        fcntl::openat2(
            &self.0,
            path,
            OpenHow::new().flags(access | OFlag::O_CLOEXEC).resolve(resolve),
        )
    }

    pub fn write(&self, path: impl AsRef<Path>, value: &str) -> nix::Result<()> {
        unistd::write(self.open(path.as_ref(), OFlag::O_WRONLY)?, value.as_bytes()).map(drop)
    }

    /// Where `fd` really is.
    pub fn path_of(&self, fd: impl AsFd) -> nix::Result<PathBuf> {
        let link = format!("self/fd/{}", fd.as_fd().as_raw_fd());
        fcntl::readlinkat(&self.0, link.as_str()).map(PathBuf::from)
    }
}

impl AsFd for Procfs {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
