//! Paths inside a container's root, which the image and the running container control.
//!
//! A path is resolved once, by the kernel, without ever leaving the root. Everything after that
//! goes through the descriptor, so a link that is swapped in meanwhile redirects neither a mount
//! (CVE-2021-30465) nor a mkdir (CVE-2024-45310).

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use nix::errno::Errno;
use nix::fcntl::{self, OFlag, OpenHow, ResolveFlag};
use nix::sys::stat::{self, FileStat, Mode, SFlag};

use crate::base::error::{Context, Result, Tolerate, fail};

pub(super) struct Root(OwnedFd);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Make {
    Directory,
    File,
}

impl Root {
    pub fn new(directory: OwnedFd) -> Self {
        Self(directory)
    }

    pub fn at(path: &Path) -> Result<Self> {
        let flags = OFlag::O_PATH | OFlag::O_DIRECTORY | OFlag::O_CLOEXEC;
        fcntl::open(path, flags, Mode::empty()).map(Self).context(format_args!("open {path:?}"))
    }

    /// For a process that is already inside.
    pub fn current() -> Result<Self> {
        Self::at(Path::new("/"))
    }

    pub fn open(&self, path: &Path, flags: OFlag) -> nix::Result<OwnedFd> {
        self.resolve(path, flags, ResolveFlag::RESOLVE_NO_MAGICLINKS)
    }

    /// A handle that names the file without opening it.
    pub fn find(&self, path: &Path) -> nix::Result<OwnedFd> {
        self.open(path, OFlag::O_PATH)
    }

    /// The same, but fails with ELOOP if there is a symlink on the way.
    pub fn find_literally(&self, path: &Path) -> nix::Result<OwnedFd> {
        self.resolve(path, OFlag::O_PATH, ResolveFlag::RESOLVE_NO_SYMLINKS)
    }

    /// Opens a character device, and makes sure that it is the one it should be.
    pub fn open_device(
        &self,
        path: &str,
        flags: OFlag,
        (major, minor): (u64, u64),
    ) -> Result<OwnedFd> {
        // Should it be a fifo instead, the open must not wait.
        let no_waiting =
            if flags.contains(OFlag::O_PATH) { flags } else { flags | OFlag::O_NONBLOCK };
        let device = self.open(Path::new(path), no_waiting).context(format_args!("open {path}"))?;
        let file = stat::fstat(&device)?;
        if file_type(&file) != SFlag::S_IFCHR || file.st_rdev != stat::makedev(major, minor) {
            fail!("the container's {path} is not the character device {major}:{minor}");
        }
        if no_waiting != flags {
            fcntl::fcntl(&device, fcntl::FcntlArg::F_SETFL(OFlag::empty()))?;
        }
        Ok(device)
    }

    /// Finds `path`, creating it and its parents as needed. A dangling symlink gets its target.
    pub fn make(&self, path: &Path, kind: Make) -> nix::Result<OwnedFd> {
        // As many as the kernel follows. It also ends a race that a container could keep up.
        self.make_within(path, kind, &mut 40)
    }

    fn make_within(&self, path: &Path, kind: Make, links_left: &mut u32) -> nix::Result<OwnedFd> {
        if let Some(found) = self.find(path).tolerate(Errno::ENOENT)? {
            return Ok(found);
        }
        let parent_path = path.parent().ok_or(Errno::ENOENT)?;
        let parent = self.make_within(parent_path, Make::Directory, links_left)?;
        if let Some(name) = path.file_name() {
            let made = match kind {
                Make::Directory => stat::mkdirat(&parent, name, Mode::from_bits_truncate(0o755)),
                Make::File => {
                    stat::mknodat(&parent, name, SFlag::S_IFREG, Mode::from_bits_truncate(0o644), 0)
                }
            };
            if made.tolerate(Errno::EEXIST)?.is_none()
                && let Ok(target) = fcntl::readlinkat(&parent, name)
            {
                *links_left = links_left.checked_sub(1).ok_or(Errno::ELOOP)?;
                self.make_within(&parent_path.join(target), kind, links_left)?;
            }
        }
        self.find(path)
    }

    fn resolve(&self, path: &Path, flags: OFlag, resolve: ResolveFlag) -> nix::Result<OwnedFd> {
        let no_terminal =
            if flags.contains(OFlag::O_PATH) { OFlag::empty() } else { OFlag::O_NOCTTY };
        let how = OpenHow::new()
            .flags(flags | no_terminal | OFlag::O_CLOEXEC)
            .resolve(resolve | ResolveFlag::RESOLVE_IN_ROOT);
        // Any rename or mount on the whole host makes a walk through ".." start again.
        for _ in 0..1000 {
            match fcntl::openat2(&self.0, path, how) {
                Err(Errno::EAGAIN) => {}
                opened => return opened,
            }
        }
        Err(Errno::EAGAIN)
    }
}

impl AsFd for Root {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Make {
    /// What `source` can be mounted on.
    pub fn like(source: impl AsFd) -> nix::Result<Self> {
        Ok(if file_type(&stat::fstat(source)?) == SFlag::S_IFDIR {
            Self::Directory
        } else {
            Self::File
        })
    }
}

pub(super) fn file_type(file: &FileStat) -> SFlag {
    SFlag::from_bits_retain(file.st_mode & libc::S_IFMT)
}
