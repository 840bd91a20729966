//! One stream's way from a descriptor to another. Its methods block, and run in the copier.
//!
//! Bytes move by `splice`, so at every instant each is in a pipe that the shim holds too, and the
//! copier's death loses none. They go by way of a private pipe because a container can hold its own
//! pipe's lock at will: a direct splice could wait for that while it held the lock of the client's.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::thread::sleep;
use std::time::Duration;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, SpliceFFlags, fcntl, splice};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::unistd;
use serde::{Deserialize, Serialize};

use crate::base::error::{Context, Result};
use crate::child::readable_within;
use crate::linux::files::through;
use crate::saved::Kept;
use crate::sys;

/// The kernel counts every pipe's size against its owner, which may be a container's user too. So
/// pipes start small, and grow when they are found full.
const FIRST_BUFFER: usize = 4 << 10;
const FULL_BUFFER: usize = 64 << 10;
/// What a process can write while its reader is away or behind.
const BACKLOG: usize = 256 << 10;
/// Lets a busy writer's bytes gather. Each splice contends with it for the pipe's lock.
const GATHER: Duration = Duration::from_micros(200);
const LARGEST_FIFO: usize = 4 << 20;
/// More than the kernel buffers for a terminal, which tells of only a part.
const TERMINAL_CAPACITY: usize = 128 << 10;

#[derive(Serialize, Deserialize)]
pub(super) struct Lane {
    pub from: Kept,
    buffer_out: Kept,
    buffer_in: Kept,
    /// `None` drops the bytes.
    pub to: Option<Kept>,
    pub kind: Kind,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) enum Kind {
    /// It ends when the process no longer takes input.
    Input,
    /// Without a reader it waits for one, as containerd may be restarting.
    ToFifo,
    /// Without a reader its bytes are dropped, as a logger never comes back.
    ToLogger,
}

impl Lane {
    pub fn new(from: OwnedFd, to: Option<OwnedFd>, kind: Kind) -> Result<Self> {
        for end in to.iter().chain([&from]) {
            fcntl(end, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        }
        let (buffer_out, buffer_in) = unistd::pipe2(OFlag::O_CLOEXEC).context("create a pipe")?;
        fcntl(&buffer_in, FcntlArg::F_SETPIPE_SZ(FIRST_BUFFER as i32))?;
        let [from, buffer_out, buffer_in] = [from, buffer_out, buffer_in].map(Kept::new);
        Ok(Self { from, buffer_out, buffer_in, to: to.map(Kept::new), kind })
    }

    pub fn fds(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        [&self.from, &self.buffer_out, &self.buffer_in].into_iter().chain(&self.to).map(AsFd::as_fd)
    }

    pub fn try_clone(&self) -> Result<Self> {
        let copy = |fd: &Kept| fd.try_clone().map(Kept::new);
        Ok(Self {
            from: copy(&self.from)?,
            buffer_out: copy(&self.buffer_out)?,
            buffer_in: copy(&self.buffer_in)?,
            to: self.to.as_ref().map(copy).transpose()?,
            kind: self.kind,
        })
    }

    /// Until the source ends. Once `finish` is readable, only until it has passed on what is there.
    pub fn copy(&mut self, finish: BorrowedFd) -> Result<()> {
        let mut held = self.held()?;
        // Once it is to finish: how much more it may take.
        let mut allowance = None;
        let (mut width, mut has_backlog, mut gathers) = (FIRST_BUFFER, false, false);
        loop {
            if let Some(to) = self.to.as_ref().filter(|_| held > 0) {
                let passed = transfer(&self.buffer_out, to, held);
                if passed.is_err() && self.kind != Kind::Input && !has_backlog {
                    has_backlog = true;
                    grow(&self.from, BACKLOG);
                }
                if passed == Err(Errno::EAGAIN) {
                    held = self.held()?;
                }
                match (passed, self.kind) {
                    (Ok(count), _) => held -= count,
                    // So that the rest arrives even if its reader wakes after the Delete.
                    (Err(Errno::EAGAIN), _) if allowance.is_some() => {
                        if !grow(to, LARGEST_FIFO.min(2 * capacity(to))) {
                            wait(to.as_fd(), PollFlags::POLLOUT, None)?;
                        }
                    }
                    (Err(Errno::EAGAIN), _) => {
                        if wait(to.as_fd(), PollFlags::POLLOUT, Some(finish))? {
                            allowance = Some(self.left_in_source());
                        }
                    }
                    (Err(Errno::EPIPE), Kind::ToFifo) => await_reader(to)?,
                    (Err(_), Kind::Input) => return Ok(()),
                    (Err(_), _) => self.to = None,
                }
                continue;
            }
            if held > 0 {
                held -= transfer(&self.buffer_out, null()?, held)?;
                continue;
            }

            if gathers && allowance.is_none() && self.kind != Kind::Input {
                sleep(GATHER);
            }
            if allowance.is_none() && wait(self.from.as_fd(), PollFlags::POLLIN, Some(finish))? {
                allowance = Some(self.left_in_source());
            }
            if allowance.is_some_and(|left| left == 0 || !self.has_input()) {
                break;
            }
            match transfer(&self.from, &self.buffer_in, BACKLOG) {
                Ok(count @ 1..) => held = count,
                Err(Errno::EAGAIN) => held = self.held()?,
                // A terminal ends with EIO.
                Ok(0) | Err(Errno::EIO) => break,
                Err(errno) => return Err(errno.into()),
            }
            allowance = allowance.map(|left| left.saturating_sub(held));
            gathers = held < BACKLOG / 2;
            width = self.fit_buffer(width, held);
        }
        // Closing a fifo that nobody has open would leave a late reader waiting for ever.
        match &self.to {
            Some(to) if self.kind == Kind::ToFifo && !has_reader(to) => await_reader(to),
            _ => Ok(()),
        }
    }

    /// Drops whatever still comes, slowly, so that a busy writer costs the host little.
    pub fn swallow(&self, on_first: impl FnOnce()) -> Result<()> {
        let (null, mut on_first) = (null()?, Some(on_first));
        loop {
            wait(self.from.as_fd(), PollFlags::POLLIN, None)?;
            match transfer(&self.from, &null, BACKLOG) {
                Ok(0) => return Ok(()),
                Ok(_) => {
                    if let Some(tell) = on_first.take() {
                        tell();
                    }
                }
                Err(Errno::EAGAIN) => {}
                Err(errno) => return Err(errno.into()),
            }
            sleep(Duration::from_millis(200));
        }
    }

    /// Returns the buffer's new width, after a batch of `count` bytes.
    fn fit_buffer(&self, width: usize, count: usize) -> usize {
        // A small write is never split between pages, so a full pipe can hold half its size.
        let wanted = match count {
            _ if count >= FULL_BUFFER / 2 => BACKLOG,
            _ if count >= FIRST_BUFFER / 2 => width.max(FULL_BUFFER),
            _ => width.min(FULL_BUFFER),
        };
        if wanted != width {
            let _ = fcntl(&self.buffer_in, FcntlArg::F_SETPIPE_SZ(wanted as i32));
        }
        if wanted != width && wanted == BACKLOG {
            grow(&self.from, BACKLOG);
        }
        wanted
    }

    /// An earlier copier may have left bytes, or moved some while it was dying.
    fn held(&self) -> Result<usize> {
        Ok(sys::io::bytes_waiting(&self.buffer_out)?)
    }

    fn left_in_source(&self) -> usize {
        let waiting = self.has_input().then(|| sys::io::bytes_waiting(&self.from).unwrap_or(0));
        waiting.map_or(0, |count| count.max(TERMINAL_CAPACITY))
    }

    /// Unlike a read, this does not wait for the pipe's lock.
    fn has_input(&self) -> bool {
        readable_within(self.from.as_fd(), Duration::ZERO).unwrap_or(true)
    }
}

/// Of the pipe that `writer` leads into. It does not block.
pub(super) fn has_reader(writer: &OwnedFd) -> bool {
    // With no event asked for, only "no reader" is reported.
    poll(&mut [PollFd::new(writer.as_fd(), PollFlags::empty())], PollTimeout::ZERO) != Ok(1)
}

/// An open that blocks is the kernel's only event for a reader's arrival.
fn await_reader(writer: &OwnedFd) -> Result<()> {
    Ok(File::options().write(true).open(through(writer)).map(drop)?)
}

fn transfer(from: impl AsFd, to: impl AsFd, most: usize) -> nix::Result<usize> {
    splice(from, None, to, None, most, SpliceFFlags::SPLICE_F_NONBLOCK)
}

/// Returns whether `finish` is readable.
fn wait(fd: BorrowedFd, event: PollFlags, finish: Option<BorrowedFd>) -> nix::Result<bool> {
    let mut fds = [PollFd::new(fd, event), PollFd::new(finish.unwrap_or(fd), PollFlags::POLLIN)];
    poll(&mut fds[..1 + usize::from(finish.is_some())], PollTimeout::NONE)?;
    Ok(fds[1].any() == Some(true))
}

fn capacity(pipe: &OwnedFd) -> usize {
    fcntl(pipe, FcntlArg::F_GETPIPE_SZ).map_or(0, |size| size as usize)
}

/// Returns false for a terminal, and past 1 MiB without CAP_SYS_RESOURCE.
fn grow(pipe: &OwnedFd, size: usize) -> bool {
    let resize = |size| fcntl(pipe, FcntlArg::F_SETPIPE_SZ(size)).is_ok();
    size > capacity(pipe) && i32::try_from(size).is_ok_and(resize)
}

fn null() -> Result<File> {
    File::options().write(true).open("/dev/null").context("open /dev/null")
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Otherwise the pause after each batch would hold its writer to a pipeful at a time.
    #[test]
    fn a_pipe_found_full_grows_whatever_the_size_of_its_writes() {
        for size in [1, 100, 2049, 4096] {
            let (from, writer) = unistd::pipe2(OFlag::O_NONBLOCK).unwrap();
            fcntl(&writer, FcntlArg::F_SETPIPE_SZ(FULL_BUFFER as i32)).unwrap();
            while unistd::write(&writer, &vec![0; size]).is_ok() {}
            let lane = Lane::new(from, None, Kind::ToFifo).unwrap();
            lane.fit_buffer(FULL_BUFFER, sys::io::bytes_waiting(&writer).unwrap());
            assert_eq!(capacity(&writer), BACKLOG, "with writes of {size} bytes");
        }
    }
}
