//! Moving bytes from one descriptor to another without ever blocking.

use std::io::ErrorKind;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::rc::Rc;
use std::time::Duration;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, SpliceFFlags, fcntl, splice};
use nix::unistd;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::time::sleep;

use crate::child::readable_within;
use crate::error::Result;
use crate::sys;

/// Less than a page is copied, as each splice takes a whole slot of the receiving pipe.
const PAGE: usize = 4096;
/// More than the kernel buffers for a terminal.
const TERMINAL_CAPACITY: usize = 128 << 10;

/// The shim's end of a pipe, a fifo or a terminal.
pub(super) struct End {
    fd: AsyncFd<OwnedFd>,
    is_pipe: bool,
}

impl End {
    pub fn new(fd: OwnedFd) -> Result<Rc<Self>> {
        fcntl(&fd, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        let is_pipe = fcntl(&fd, FcntlArg::F_GETPIPE_SZ).is_ok();
        Ok(Rc::new(Self {
            fd: sys::io::watch(fd, Interest::READABLE | Interest::WRITABLE)?,
            is_pipe,
        }))
    }

    pub fn is_pipe(&self) -> bool {
        self.is_pipe
    }

    fn capacity(&self) -> usize {
        fcntl(self, FcntlArg::F_GETPIPE_SZ).map_or(TERMINAL_CAPACITY, |size| size as usize)
    }

    /// Waits until a write may succeed. Returns false if the other side is gone.
    async fn writable(&self) -> bool {
        let Ok(mut event) = self.fd.writable().await else { return false };
        let is_closed = event.ready().is_write_closed();
        event.clear_ready();
        !is_closed
    }

    /// Unlike a read, this does not take the pipe's lock, which a stuck writer may hold.
    fn has_input(&self) -> bool {
        readable_within(self.as_fd(), Duration::ZERO).unwrap_or(true)
    }

    /// After a read has found nothing.
    fn forget_readiness(&self) {
        let _ = self.fd.try_io::<()>(Interest::READABLE, |_| Err(ErrorKind::WouldBlock.into()));
    }
}

impl AsFd for End {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

pub(super) struct Pump {
    from: Rc<End>,
    /// Without a destination, or once it is broken, the bytes are dropped.
    to: Option<Rc<End>>,
    /// Read, but not yet taken by the destination.
    held: Vec<u8>,
    at_end: bool,
}

enum Step {
    Moved(usize),
    SourceEmpty,
    DestinationFull,
    End,
}

impl Pump {
    pub fn new(from: Rc<End>, to: Option<Rc<End>>) -> Self {
        Self { from, to, held: Vec::new(), at_end: false }
    }

    pub fn is_at_end(&self) -> bool {
        self.at_end
    }

    /// Until the source ends. It can be dropped at any point without losing a byte.
    pub async fn run(&mut self) {
        while self.move_some(1).await {}
    }

    /// The same, but it also ends with the destination.
    pub async fn run_while_writable(&mut self) {
        while self.to.is_some() && self.move_some(1).await {}
    }

    /// Waits for input, and moves what has come, up to about `limit`. False at the source's end.
    pub async fn move_some(&mut self, limit: usize) -> bool {
        let mut is_closed = false;
        if self.held.is_empty() && !self.at_end {
            is_closed =
                self.from.fd.readable().await.map_or(true, |event| event.ready().is_read_closed());
        }
        if self.move_waiting(limit).await == 0 && is_closed && !self.at_end {
            // The source was closed and has been opened again. tokio now calls it ready for ever.
            sleep(Duration::from_millis(20)).await;
        }
        // A process that writes without pause must not starve the requests.
        tokio::task::coop::consume_budget().await;
        !self.at_end
    }

    /// Moves what the source holds now, making room for it so that no reader need be waited for.
    pub async fn flush(&mut self) {
        if self.at_end || self.held.is_empty() && !self.from.has_input() {
            return;
        }
        let most = self.from.capacity() + PAGE;
        if let Some(to) = &self.to {
            let size = i32::try_from(to.capacity() + most).unwrap_or(i32::MAX);
            // Without CAP_SYS_RESOURCE this can be refused. The reader then has to make the room.
            let _ = fcntl(&**to, FcntlArg::F_SETPIPE_SZ(size));
        }
        self.move_waiting(most).await;
    }

    /// Moves until the source is empty or `limit` is reached, waiting only for the destination.
    async fn move_waiting(&mut self, limit: usize) -> usize {
        let mut moved = 0;
        while moved < limit || !self.held.is_empty() {
            match self.step() {
                Step::Moved(count) => moved += count,
                Step::End => break,
                Step::SourceEmpty => {
                    self.from.forget_readiness();
                    break;
                }
                Step::DestinationFull => {
                    if let Some(to) = self.to.clone()
                        && !to.writable().await
                    {
                        self.to = None;
                    }
                }
            }
        }
        moved
    }

    fn step(&mut self) -> Step {
        if !self.held.is_empty() {
            let held = std::mem::take(&mut self.held);
            return self.write(&held);
        }
        if self.at_end {
            return Step::End;
        }
        if let Some(to) = self.to.as_ref().filter(|to| to.is_pipe && self.from.is_pipe)
            && let Ok(waiting @ PAGE..) = sys::io::bytes_waiting(&*self.from)
        {
            match splice(&*self.from, None, &**to, None, waiting, SpliceFFlags::SPLICE_F_NONBLOCK) {
                Ok(count @ 1..) => return Step::Moved(count),
                Err(Errno::EAGAIN) => return Step::DestinationFull,
                // The copy below finds out which side is at fault.
                _ => {}
            }
        }
        let mut buffer = [0; PAGE];
        match unistd::read(&*self.from, &mut buffer) {
            Ok(count @ 1..) => self.write(&buffer[..count]),
            Err(Errno::EAGAIN) => Step::SourceEmpty,
            Err(Errno::EINTR) => Step::Moved(0),
            // A terminal ends with EIO.
            Ok(0) | Err(_) => {
                self.at_end = true;
                Step::End
            }
        }
    }

    fn write(&mut self, bytes: &[u8]) -> Step {
        let written = match self.to.as_ref().map(|to| unistd::write(&**to, bytes)) {
            Some(Ok(count)) => count,
            Some(Err(Errno::EAGAIN | Errno::EINTR)) => 0,
            Some(Err(_)) | None => {
                self.to = None;
                bytes.len()
            }
        };
        self.held = bytes[written..].to_vec();
        if written == 0 { Step::DestinationFull } else { Step::Moved(written) }
    }
}
