//! Capabilities, keyrings, labels, seccomp and device programs.

use std::ffi::CStr;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::Path;
use std::ptr;

use nix::NixPath;
use nix::errno::Errno;

use super::{check, new_fd};

/// Fails with EINVAL past the last capability that the kernel knows.
pub fn drop_from_bounding_set(capability: u32) -> nix::Result<()> {
    capability_prctl(libc::PR_CAPBSET_DROP, capability.into(), 0)
}

pub fn clear_ambient() -> nix::Result<()> {
    capability_prctl(libc::PR_CAP_AMBIENT, libc::PR_CAP_AMBIENT_CLEAR_ALL as u64, 0)
}

pub fn raise_ambient(capability: u32) -> nix::Result<()> {
    capability_prctl(libc::PR_CAP_AMBIENT, libc::PR_CAP_AMBIENT_RAISE as u64, capability.into())
}

fn capability_prctl(option: i32, first: u64, second: u64) -> nix::Result<()> {
    // SAFETY: neither option used above reads an argument as a pointer.
    check(unsafe { libc::prctl(option, first, second, 0_u64, 0_u64) })
}

/// All three sets in one call. One at a time, no order works for every config.
pub fn set_capabilities(effective: u64, permitted: u64, inheritable: u64) -> nix::Result<()> {
    const VERSION_3: u32 = 0x2008_0522;
    let mut header = [VERSION_3, 0];
    let half = |shift: u32| [effective, permitted, inheritable].map(|set| (set >> shift) as u32);
    // SAFETY: version 3 takes a header of two words and two groups of three words, as given.
    check(unsafe { libc::syscall(libc::SYS_capset, &mut header, &[half(0), half(32)]) })
}

/// Joins the session keyring of that name, making it if need be, and returns its serial number.
pub fn join_session_keyring(name: &CStr) -> nix::Result<i64> {
    // SAFETY: `name` ends in NUL.
    Errno::result(unsafe {
        libc::syscall(libc::SYS_keyctl, libc::KEYCTL_JOIN_SESSION_KEYRING, name.as_ptr())
    })
}

pub fn set_key_permissions(key: i64, permissions: u32) -> nix::Result<()> {
    // SAFETY: this operation takes no pointer.
    check(unsafe { libc::syscall(libc::SYS_keyctl, libc::KEYCTL_SETPERM, key, permissions) })
}

pub fn set_selinux_label(file: impl AsFd, label: &str) -> nix::Result<()> {
    let (fd, name) = (file.as_fd().as_raw_fd(), c"security.selinux");
    // SAFETY: the name ends in NUL, and the value is given with its length.
    check(unsafe { libc::fsetxattr(fd, name.as_ptr(), label.as_ptr().cast(), label.len(), 0) })
}

pub fn has_default_acl(directory: &Path) -> bool {
    let name = c"system.posix_acl_default";
    // SAFETY: both strings end in NUL, and with a size of zero nothing is written.
    let ask =
        |path: &CStr| unsafe { libc::getxattr(path.as_ptr(), name.as_ptr(), ptr::null_mut(), 0) };
    directory.with_nix_path(ask).is_ok_and(|size| size > 0)
}

/// Returns the listener, if `flags` ask for one.
pub fn load_seccomp(program: &[[u8; 8]], flags: u32) -> nix::Result<Option<OwnedFd>> {
    let len = program.len().try_into().map_err(|_| Errno::E2BIG)?;
    let program = libc::sock_fprog { len, filter: program.as_ptr().cast_mut().cast() };
    // SAFETY: the kernel copies `len` instructions of 8 bytes, at any alignment, and writes none.
    let result =
        unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &program) };
    if u64::from(flags) & libc::SECCOMP_FILTER_FLAG_NEW_LISTENER == 0 {
        return check(result).map(|()| None);
    }
    // SAFETY: with that flag, the result is a new descriptor.
    unsafe { new_fd(result) }.map(Some)
}

/// Has the kernel ask `program` before a process in the cgroup uses a device. It stays attached
/// for the cgroup's life, and programs attached further down can only deny more.
pub fn attach_device_program(cgroup: impl AsFd, program: &[[u8; 8]]) -> nix::Result<()> {
    const PROG_LOAD: i32 = 5;
    const PROG_ATTACH: i32 = 8;
    const TYPE_CGROUP_DEVICE: u32 = 15;
    const ATTACH_CGROUP_DEVICE: u32 = 6;
    const ALLOW_MULTI: u32 = 2;
    #[repr(C)]
    struct Load {
        kind: u32,
        count: u32,
        instructions: *const [u8; 8],
        license: *const libc::c_char,
    }
    let load = Load {
        kind: TYPE_CGROUP_DEVICE,
        count: program.len().try_into().map_err(|_| Errno::E2BIG)?,
        instructions: program.as_ptr(),
        license: c"Apache-2.0".as_ptr(),
    };
    // SAFETY: `Load` is the start of bpf_attr, whose rest the kernel takes as zero. It points to
    // `count` instructions and a NUL-terminated string, and the call returns a new descriptor.
    let loaded =
        unsafe { new_fd(libc::syscall(libc::SYS_bpf, PROG_LOAD, &load, size_of::<Load>())) }?;
    let [cgroup, loaded] = [cgroup.as_fd(), loaded.as_fd()].map(|fd| fd.as_raw_fd() as u32);
    let attach = [cgroup, loaded, ATTACH_CGROUP_DEVICE, ALLOW_MULTI];
    // SAFETY: these four words are the start of bpf_attr for this command, and hold no pointer.
    check(unsafe { libc::syscall(libc::SYS_bpf, PROG_ATTACH, &attach, size_of_val(&attach)) })
}
