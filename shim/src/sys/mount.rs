//! The descriptor-based mount calls, and loop devices.

use std::ffi::CStr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::ptr;

use nix::NixPath;
use nix::errno::Errno;
use nix::fcntl::AT_FDCWD;
use nix::mount::MsFlags;
use runtime_spec::mount_options::{Attributes, Depth, Propagation};

use super::{check, new_fd};
use crate::base::error::{Result, fail};

/// The root of a mount. A new one belongs to no namespace until it is attached, and vanishes if it
/// is dropped before that.
#[derive(Debug)]
pub struct Mount(pub OwnedFd);

impl Mount {
    /// A bind mount of `path`, following symlinks.
    pub fn bind(path: &Path, depth: Depth) -> nix::Result<Self> {
        let flags = libc::OPEN_TREE_CLONE | depth_flag(depth);
        path.with_nix_path(|path| open_tree(AT_FDCWD, path, flags))?.map(Self)
    }

    /// A bind mount of exactly what `fd` refers to.
    pub fn bind_fd(fd: impl AsFd, depth: Depth) -> nix::Result<Self> {
        let flags = libc::OPEN_TREE_CLONE | depth_flag(depth) | libc::AT_EMPTY_PATH as u32;
        open_tree(fd.as_fd(), c"", flags).map(Self)
    }

    /// Mounts this on exactly what `target` refers to. No path is looked up.
    pub fn attach(&self, target: impl AsFd) -> nix::Result<()> {
        let flags = libc::MOVE_MOUNT_F_EMPTY_PATH | libc::MOVE_MOUNT_T_EMPTY_PATH;
        let (from, to, empty) = (self.0.as_raw_fd(), target.as_fd().as_raw_fd(), c"".as_ptr());
        // SAFETY: both paths are the same static, NUL-terminated string.
        check(unsafe { libc::syscall(libc::SYS_move_mount, from, empty, to, empty, flags) })
    }

    pub fn set_attributes(&self, attributes: Attributes, depth: Depth) -> nix::Result<()> {
        self.set([attributes.set, attributes.clear, 0, 0], depth)
    }

    pub fn set_propagation(&self, propagation: Propagation) -> nix::Result<()> {
        self.set([0, 0, propagation.kind, 0], propagation.depth)
    }

    /// Shows the files' owners as `user_namespace` maps them. Only before the mount is attached.
    pub fn set_idmap(&self, user_namespace: impl AsFd, depth: Depth) -> nix::Result<()> {
        self.set([libc::MOUNT_ATTR_IDMAP, 0, 0, user_namespace.as_fd().as_raw_fd() as u64], depth)
    }

    /// `attr` is `struct mount_attr`: set, clear, propagation and user namespace.
    fn set(&self, attr: [u64; 4], depth: Depth) -> nix::Result<()> {
        if attr == [0; 4] {
            return Ok(());
        }
        let (fd, flags) = (self.0.as_raw_fd(), depth_flag(depth) | libc::AT_EMPTY_PATH as u32);
        // SAFETY: the path ends in NUL, and the size given is that of `attr`.
        check(unsafe {
            libc::syscall(
                libc::SYS_mount_setattr,
                fd,
                c"".as_ptr(),
                flags,
                &attr,
                size_of_val(&attr),
            )
        })
    }
}

impl AsFd for Mount {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// A handle on what [`Mount::bind`] would take. Unlike `O_PATH`, this triggers an automount.
pub fn find_source(path: &Path) -> nix::Result<OwnedFd> {
    path.with_nix_path(|path| open_tree(AT_FDCWD, path, 0))?
}

/// mount(2) takes one page of options, and would silently cut off the rest.
pub const MAX_DATA: usize = 4095;

/// mount(2), with `MS_*` flags.
pub fn by_path(
    source: &Path,
    target: &Path,
    kind: &str,
    flags: u64,
    data: &[String],
) -> Result<()> {
    let (flags, data) = (MsFlags::from_bits_retain(flags), data.join(","));
    if data.len() > MAX_DATA {
        fail!("its options are longer than the kernel's limit of {MAX_DATA} bytes");
    }
    Ok(nix::mount::mount(Some(source), target, Some(kind), flags, Some(&*data))?)
}

/// The number of the mount that `fd` lies on.
pub fn id_of(fd: impl AsFd) -> nix::Result<u64> {
    let (fd, flags) = (fd.as_fd().as_raw_fd(), libc::AT_EMPTY_PATH | libc::AT_STATX_DONT_SYNC);
    // SAFETY: statx is plain data, valid when zeroed. The path ends in NUL, and the kernel writes
    // one such structure.
    unsafe {
        let mut found: libc::statx = std::mem::zeroed();
        check(libc::statx(fd, c"".as_ptr(), flags, libc::STATX_MNT_ID, &mut found))?;
        Ok(found.stx_mnt_id)
    }
}

fn open_tree(dir: BorrowedFd, path: &CStr, flags: u32) -> nix::Result<OwnedFd> {
    let flags = flags | libc::OPEN_TREE_CLOEXEC;
    // SAFETY: `path` ends in NUL, and the call returns a new descriptor.
    unsafe { new_fd(libc::syscall(libc::SYS_open_tree, dir.as_raw_fd(), path.as_ptr(), flags)) }
}

fn depth_flag(depth: Depth) -> u32 {
    if depth == Depth::Recursive { libc::AT_RECURSIVE as u32 } else { 0 }
}

/// A filesystem being configured.
pub struct Filesystem(OwnedFd);

impl Filesystem {
    pub fn open(kind: &str) -> nix::Result<Self> {
        const FSOPEN_CLOEXEC: u32 = 1;
        // SAFETY: `kind` ends in NUL, and the call returns a new descriptor.
        let open = |kind: &CStr| unsafe {
            new_fd(libc::syscall(libc::SYS_fsopen, kind.as_ptr(), FSOPEN_CLOEXEC))
        };
        kind.with_nix_path(open)?.map(Self)
    }

    pub fn set(&self, key: &str, value: Option<&str>) -> nix::Result<()> {
        const SET_FLAG: u32 = 0;
        const SET_STRING: u32 = 1;
        key.with_nix_path(|key| match value {
            None => self.configure(SET_FLAG, Some(key), None),
            Some(value) => {
                value.with_nix_path(|v| self.configure(SET_STRING, Some(key), Some(v)))?
            }
        })?
    }

    pub fn mount(&self, attributes: u64) -> nix::Result<Mount> {
        const CREATE: u32 = 6;
        const FSMOUNT_CLOEXEC: u32 = 1;
        self.configure(CREATE, None, None)?;
        let fd = self.0.as_raw_fd();
        // SAFETY: the call takes no pointer and returns a new descriptor.
        unsafe { new_fd(libc::syscall(libc::SYS_fsmount, fd, FSMOUNT_CLOEXEC, attributes)) }
            .map(Mount)
    }

    /// The filesystem's own words for why the last call failed.
    pub fn complaint(&self) -> Option<String> {
        let mut buffer = [0; 512];
        let length = nix::unistd::read(&self.0, &mut buffer).ok()?;
        Some(String::from_utf8_lossy(buffer.get(2..length)?).trim().to_owned())
    }

    fn configure(&self, command: u32, key: Option<&CStr>, value: Option<&CStr>) -> nix::Result<()> {
        let [key, value] = [key, value].map(|text| text.map_or(ptr::null(), CStr::as_ptr));
        // SAFETY: for the three commands used, each pointer is null or a NUL-terminated string.
        check(unsafe {
            libc::syscall(libc::SYS_fsconfig, self.0.as_raw_fd(), command, key, value, 0)
        })
    }
}

/// The number of a loop device that was free a moment ago.
pub fn free_loop_device(control: impl AsFd) -> nix::Result<i32> {
    const LOOP_CTL_GET_FREE: libc::Ioctl = 0x4C82;
    // SAFETY: this request takes no argument.
    Errno::result(unsafe { libc::ioctl(control.as_fd().as_raw_fd(), LOOP_CTL_GET_FREE) })
}

/// Backs `device` with `file` until the device's last user is gone.
pub fn back_loop_device(device: impl AsFd, file: impl AsFd, direct_io: bool) -> nix::Result<()> {
    const LOOP_CONFIGURE: libc::Ioctl = 0x4C0A;
    const AUTOCLEAR: u32 = 4;
    const DIRECT_IO: u32 = 16;
    // `struct loop_config` as 76 words, of which the first is the file and the 16th the flags.
    let mut config = [0_u32; 76];
    config[0] = file.as_fd().as_raw_fd() as u32;
    config[15] = AUTOCLEAR | if direct_io { DIRECT_IO } else { 0 };
    // SAFETY: the kernel reads 304 bytes, the size of `config`, and none of them is a pointer.
    check(unsafe { libc::ioctl(device.as_fd().as_raw_fd(), LOOP_CONFIGURE, &config) })
}
