//! The table of descriptors that a keeper and its server share, and that outlives them both.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd, RawFd};

use nix::dir::Dir;
use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::sys::stat::Mode;
use serde::{Deserialize, Serialize};

use super::check;
use super::fork::Forked;

/// A descriptor that stays open, under its number, for as long as the shim lives.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Fixed(RawFd);

impl Fixed {
    pub fn new(fd: impl Into<OwnedFd>) -> Self {
        Self(fd.into().into_raw_fd())
    }

    /// In one step, so that the number always stands for one of the two files.
    pub fn replace(self, with: impl AsFd) -> nix::Result<()> {
        // SAFETY: the number stays open, and no OwnedFd has it.
        check(unsafe { libc::dup3(with.as_fd().as_raw_fd(), self.0, libc::O_CLOEXEC) })
    }
}

impl AsFd for Fixed {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: `new` has leaked it, in this program or in the one that executed this one, and
        // `inherit` passes over it. So nothing closes it.
        unsafe { BorrowedFd::borrow_raw(self.0) }
    }
}

impl Forked {
    /// Takes ownership of what earlier servers have left open. It must be a new server's first use
    /// of a descriptor.
    pub fn inherit(&self, fixed: &[Fixed]) -> nix::Result<BTreeMap<RawFd, OwnedFd>> {
        // SAFETY: the call takes no pointer, and with this flag it closes nothing.
        check(unsafe {
            libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC)
        })?;
        let left = open_numbers()?.into_iter().filter(|number| !fixed.contains(&Fixed(*number)));
        // SAFETY: each is open, and its owner is dead. A keeper owns none while it has a server.
        Ok(left.map(|number| (number, unsafe { OwnedFd::from_raw_fd(number) })).collect())
    }
}

/// Whether the whole table is to last through an `execve`.
pub fn keep_across_exec(keep: bool) -> nix::Result<()> {
    let flags = if keep { 0 } else { libc::FD_CLOEXEC };
    // SAFETY: F_SETFD takes an integer, and changes only that flag.
    let set = |number| check(unsafe { libc::fcntl(number, libc::F_SETFD, flags) });
    open_numbers()?.into_iter().try_for_each(set)
}

/// All but the standard streams.
fn open_numbers() -> Result<Vec<RawFd>, Errno> {
    let mut listing = Dir::open("/proc/self/fd", OFlag::O_CLOEXEC, Mode::empty())?;
    let (own, mut numbers) = (listing.as_raw_fd(), Vec::new());
    for entry in listing.iter() {
        let number = entry?.file_name().to_string_lossy().parse::<RawFd>().ok();
        numbers.extend(number.filter(|number| *number > 2 && *number != own));
    }
    Ok(numbers)
}
