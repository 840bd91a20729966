//! The system calls that nix lacks, as thin safe wrappers. All `unsafe` in the product is here.

pub mod fork;
pub mod io;
pub mod mount;
pub mod pidfd;
pub mod process;
pub mod security;
pub mod table;

use std::os::fd::{FromRawFd, OwnedFd, RawFd};

use nix::errno::Errno;

/// Takes ownership of the descriptor that a system call returned.
///
/// # Safety
/// `result` must be -1, or a descriptor that the call has just created.
unsafe fn new_fd(result: impl Into<i64>) -> nix::Result<OwnedFd> {
    let fd = Errno::result(result.into())?;
    // SAFETY: the caller vouches that the descriptor is new, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(fd as RawFd) })
}

fn check(result: impl Into<i64>) -> nix::Result<()> {
    Errno::result(result.into()).map(drop)
}
