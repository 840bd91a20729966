use std::fs::File;
use std::os::fd::FromRawFd;

use nix::errno::Errno;

/// Makes any system call, and returns `ok` or the name of the error.
pub fn try_syscall(number: i64, args: &[i64]) -> String {
    let arg = |index: usize| args.get(index).copied().unwrap_or(0);
    // SAFETY: the arguments are small numbers. As pointers they are unmapped, so the kernel answers
    // EFAULT rather than touch this process's memory.
    let result = unsafe { libc::syscall(number, arg(0), arg(1), arg(2), arg(3), arg(4), arg(5)) };
    Errno::result(result).map_or_else(|errno| format!("{errno:?}"), |_| "ok".to_owned())
}

/// For the calls whose plain result tells something, and which take no pointer.
pub fn query(number: i64, [first, second]: [i64; 2]) -> i64 {
    // SAFETY: as above.
    unsafe { libc::syscall(number, first, second, 0) }
}

/// The session keyring's type, owner, permissions and name.
pub fn session_keyring() -> String {
    let mut text = [0_u8; 256];
    let (describe, session) = (libc::KEYCTL_DESCRIBE, libc::KEY_SPEC_SESSION_KEYRING);
    // SAFETY: the kernel writes at most the length given.
    unsafe { libc::syscall(libc::SYS_keyctl, describe, session, text.as_mut_ptr(), text.len()) };
    String::from_utf8_lossy(&text).trim_end_matches('\0').to_owned()
}

/// The three descriptors that containerd's convention gives a logger.
pub fn inherited_files() -> [File; 3] {
    // SAFETY: it is called once, before anything else is opened, so nothing else owns them.
    [3, 4, 5].map(|fd| unsafe { File::from_raw_fd(fd) })
}
