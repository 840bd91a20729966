//! The copying, which runs in a [relay](super::relay)'s helper.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::unistd;
use serde::{Deserialize, Serialize};

use crate::child::{Channel, readable_within};
use crate::error::Result;
use crate::sys;

/// What a pipe holds by default.
const CHUNK: usize = 64 << 10;
/// More than the kernel buffers for a terminal, which tells of only a part.
const TERMINAL_CAPACITY: usize = 128 << 10;

pub(super) struct Pump<'a> {
    pub from: BorrowedFd<'a>,
    /// Without a destination the bytes are dropped.
    pub to: Option<BorrowedFd<'a>>,
    /// A first message says to finish with what the source holds. A second says to do so without
    /// waiting for the destination.
    pub orders: &'a Channel,
    /// How long the source may be silent.
    pub patience: Duration,
}

/// Why a pump has stopped.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) enum Stop {
    Idle,
    Finished,
    SourceEnded,
    DestinationBroke,
}

#[derive(PartialEq)]
enum Woken {
    Ready,
    Ordered,
    TimedOut,
}

impl Pump<'_> {
    /// Through a buffer: a splice could hold the destination's lock while it waits for the source's.
    pub fn run(&self) -> Result<Stop> {
        let mut buffer = vec![0; CHUNK];
        // Once it is to finish: how much more it may read.
        let mut allowance = None;
        let mut is_hurried = false;
        loop {
            if allowance.is_none() {
                match self.wait(self.from, PollFlags::POLLIN, Some(self.patience))? {
                    Woken::Ready => {}
                    Woken::Ordered => allowance = Some(self.make_room()),
                    Woken::TimedOut => return Ok(Stop::Idle),
                }
            }
            if allowance.is_some_and(|left| left == 0 || !self.has_input()) {
                return Ok(Stop::Finished);
            }
            let mut rest = match unistd::read(self.from, &mut buffer) {
                Ok(count @ 1..) => &buffer[..count],
                Err(Errno::EAGAIN) => continue,
                // A terminal ends with EIO.
                Ok(0) | Err(_) => return Ok(Stop::SourceEnded),
            };
            allowance = allowance.map(|left| left.saturating_sub(rest.len()));
            while let Some(to) = self.to.filter(|_| !rest.is_empty()) {
                match unistd::write(to, rest) {
                    Ok(count) => rest = &rest[count..],
                    Err(Errno::EAGAIN) if is_hurried => return Ok(Stop::Finished),
                    Err(Errno::EAGAIN) => {
                        if self.wait(to, PollFlags::POLLOUT, None)? == Woken::Ordered {
                            is_hurried = allowance.replace(self.make_room()).is_some();
                        }
                    }
                    Err(_) => return Ok(Stop::DestinationBroke),
                }
            }
        }
    }

    /// Grows the destination by all that is still to come, so that no reader need be waited for.
    /// Returns how much more may be read from the source.
    fn make_room(&self) -> usize {
        let waiting = self.has_input().then(|| sys::io::bytes_waiting(self.from).unwrap_or(0));
        let most = waiting.map_or(0, |count| count.max(TERMINAL_CAPACITY));
        if let Some(to) = self.to {
            let capacity = fcntl(to, FcntlArg::F_GETPIPE_SZ).unwrap_or(0);
            let size = capacity.saturating_add((CHUNK + most).try_into().unwrap_or(i32::MAX));
            // Without CAP_SYS_RESOURCE this can be refused. The reader then has to make the room.
            let _ = fcntl(to, FcntlArg::F_SETPIPE_SZ(size));
        }
        most
    }

    /// Unlike a read, this does not wait for the pipe's lock.
    fn has_input(&self) -> bool {
        readable_within(self.from, Duration::ZERO).unwrap_or(true)
    }

    fn wait(&self, fd: BorrowedFd, event: PollFlags, limit: Option<Duration>) -> Result<Woken> {
        let limit = limit.and_then(|limit| limit.try_into().ok()).unwrap_or(PollTimeout::NONE);
        let mut fds = [PollFd::new(self.orders.as_fd(), PollFlags::POLLIN), PollFd::new(fd, event)];
        Ok(match poll(&mut fds, limit)? {
            0 => Woken::TimedOut,
            _ if fds[0].any() == Some(true) => {
                self.orders.await_signal().map(|()| Woken::Ordered)?
            }
            _ => Woken::Ready,
        })
    }
}
