//! Descriptors, pipes and terminals.

use std::io::IoSliceMut;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::signal::Signal;
use nix::sys::socket::{ControlMessageOwned, MsgFlags, recvmsg};
use nix::unistd::Pid;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::{check, new_fd};

/// Has tokio watch `fd` for as long as it is open.
pub fn watch(fd: OwnedFd, interest: Interest) -> std::io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: the AsyncFd owns the descriptor, and nothing here replaces it or takes it out, so it
    // stays open, and the same, until tokio has let go of it.
    Ok(unsafe { AsyncFd::register_with_interest(fd, interest) }?)
}

/// The same without a descriptor of its own. It fails if `fd` is being watched already.
pub fn watch_borrowed(fd: BorrowedFd, interest: Interest) -> std::io::Result<AsyncFd<BorrowedFd>> {
    // SAFETY: the borrow keeps the descriptor open, and the same, for as long as the AsyncFd exists.
    Ok(unsafe { AsyncFd::register_with_interest(fd, interest) }?)
}

/// A copy of `fd` whose number is `lowest` or more.
pub fn duplicate_from(fd: BorrowedFd, lowest: RawFd) -> nix::Result<OwnedFd> {
    let copy = fcntl(fd, FcntlArg::F_DUPFD_CLOEXEC(lowest))?;
    // SAFETY: F_DUPFD_CLOEXEC has just made it.
    unsafe { new_fd(copy) }
}

/// Receives one message into `buffer`, and returns the descriptors that came with it.
pub fn receive_with_fds(socket: BorrowedFd, buffer: &mut [u8]) -> nix::Result<Vec<OwnedFd>> {
    let (mut control, mut parts) = (nix::cmsg_space!([RawFd; 4]), [IoSliceMut::new(buffer)]);
    let flags = MsgFlags::MSG_CMSG_CLOEXEC;
    let message = recvmsg::<()>(socket.as_raw_fd(), &mut parts, Some(&mut control), flags)?;
    let mut fds = Vec::new();
    for control in message.cmsgs()? {
        if let ControlMessageOwned::ScmRights(received) = control {
            for fd in received {
                // SAFETY: the kernel has just installed it for this message.
                fds.push(unsafe { new_fd(fd) }?);
            }
        }
    }
    Ok(fds)
}

/// How many bytes a pipe holds.
pub fn bytes_waiting(pipe: impl AsFd) -> nix::Result<usize> {
    let mut count: libc::c_int = 0;
    // SAFETY: FIONREAD writes one int.
    check(unsafe { libc::ioctl(pipe.as_fd().as_raw_fd(), libc::FIONREAD, &mut count) })?;
    count.try_into().map_err(|_| Errno::EINVAL)
}

/// Unlocks a new terminal and opens its other end, without looking up any path.
pub fn open_terminal_peer(master: impl AsFd) -> nix::Result<OwnedFd> {
    let master = master.as_fd().as_raw_fd();
    // SAFETY: TIOCSPTLCK reads one int.
    check(unsafe { libc::ioctl(master, libc::TIOCSPTLCK, &0) })?;
    let flags = libc::O_RDWR | libc::O_NOCTTY | libc::O_CLOEXEC;
    // SAFETY: TIOCGPTPEER takes the flags by value and returns a new descriptor.
    unsafe { new_fd(libc::ioctl(master, libc::TIOCGPTPEER, flags)) }
}

pub fn take_controlling_terminal(terminal: impl AsFd) -> nix::Result<()> {
    // SAFETY: TIOCSCTTY takes an integer by value.
    check(unsafe { libc::ioctl(terminal.as_fd().as_raw_fd(), libc::TIOCSCTTY, 0) })
}

pub fn set_terminal_size(terminal: impl AsFd, rows: u16, columns: u16) -> nix::Result<()> {
    let size = libc::winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 };
    // SAFETY: TIOCSWINSZ reads one winsize.
    check(unsafe { libc::ioctl(terminal.as_fd().as_raw_fd(), libc::TIOCSWINSZ, &size) })
}

/// Has the kernel send `signal` to `process` when the last writer of `reader`'s pipe has gone.
pub fn signal_at_hang_up(reader: impl AsFd, process: Pid, signal: Signal) -> nix::Result<()> {
    const F_SETSIG: i32 = 10;
    let fd = reader.as_fd().as_raw_fd();
    // SAFETY: F_SETOWN takes an integer by value.
    check(unsafe { libc::fcntl(fd, libc::F_SETOWN, process.as_raw()) })?;
    // SAFETY: so does F_SETSIG.
    check(unsafe { libc::fcntl(fd, F_SETSIG, signal as i32) })?;
    fcntl(reader, FcntlArg::F_SETFL(OFlag::O_ASYNC)).map(drop)
}
