//! Messages between a parent and its child: a value or an error, and a few descriptors.
//!
//! The kernel keeps the boundaries, so no byte of a config can ever be read as framing
//! (CVE-2021-43784).

use std::io::{Cursor, IoSlice};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use nix::errno::Errno;
use nix::sys::socket::{self, AddressFamily, ControlMessage, MsgFlags, SockFlag, SockType};
use nix::unistd;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::base::error::{Context, Error, Result, fail};
use crate::sys;

const MAX_MESSAGE: usize = 128 << 10;

pub struct Channel(OwnedFd);

impl Channel {
    /// The parent's end, and the child's.
    pub(super) fn pair() -> nix::Result<(Self, Self)> {
        let (kind, flags) = (SockType::SeqPacket, SockFlag::SOCK_CLOEXEC);
        let (parent, child) = socket::socketpair(AddressFamily::Unix, kind, None, flags)?;
        // Clear of the low numbers, which a child may hand down to a program.
        Ok((Self(parent), Self(sys::io::duplicate_from(child.as_fd(), 7)?)))
    }

    pub fn send<T: Serialize>(&self, value: &T, fds: &[BorrowedFd]) -> Result<()> {
        self.send_frame(&Ok(value), fds).context("send to a child or parent")
    }

    /// Sends a short message with nothing but `write`, and no memory from the heap, so that it works
    /// under a seccomp profile.
    pub fn send_short<T: Serialize>(&self, value: &T) -> Result<()> {
        let mut bytes = Cursor::new([0; 64]);
        serde_json::to_writer(&mut bytes, &Ok::<_, Error>(value))?;
        unistd::write(&self.0, &bytes.get_ref()[..bytes.position() as usize])?;
        Ok(())
    }

    pub fn send_error(&self, error: Error) {
        // If this fails, nobody is left to tell.
        let _ = self.send_frame::<()>(&Err(error), &[]);
    }

    fn send_frame<T: Serialize>(&self, frame: &Result<T>, fds: &[BorrowedFd]) -> Result<()> {
        let bytes = serde_json::to_vec(frame)?;
        if bytes.len() > MAX_MESSAGE {
            fail!("the message is too long");
        }
        if fds.is_empty() {
            unistd::write(&self.0, &bytes)?;
        } else {
            send_with_fds(self.as_fd(), &bytes, fds)?;
        }
        Ok(())
    }

    /// Blocks for a message. Returns `None` once the other end is closed.
    pub fn receive<T: DeserializeOwned>(&self) -> Result<Option<(T, Vec<OwnedFd>)>> {
        let Some(mut bytes) = self.room_for_next()? else { return Ok(None) };
        let fds = retry(|| sys::io::receive_with_fds(self.as_fd(), &mut bytes))?;
        Ok(Some((serde_json::from_slice::<Result<T>>(&bytes)??, fds)))
    }

    /// Like [`Self::receive`], but the message stays in the channel.
    pub fn peek<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        let Some(mut bytes) = self.room_for_next()? else { return Ok(None) };
        retry(|| socket::recv(self.0.as_raw_fd(), &mut bytes, MsgFlags::MSG_PEEK))?;
        serde_json::from_slice::<Result<T>>(&bytes)?.map(Some)
    }

    fn room_for_next(&self) -> Result<Option<Vec<u8>>> {
        let flags = MsgFlags::MSG_PEEK | MsgFlags::MSG_TRUNC;
        let length = retry(|| socket::recv(self.0.as_raw_fd(), &mut [], flags))?;
        Ok((length > 0).then(|| vec![0; length.min(MAX_MESSAGE)]))
    }

    /// Blocks for a message that must come.
    pub fn expect<T: DeserializeOwned>(&self) -> Result<(T, Vec<OwnedFd>)> {
        self.receive()?.ok_or_else(|| Error::helper_lost("the other process is gone"))
    }

    /// Blocks for any message, using nothing but `read`, so that it works under a seccomp profile.
    pub fn await_signal(&self) -> Result<()> {
        match retry(|| unistd::read(&self.0, &mut [0]))? {
            0 => fail!("the other process is gone"),
            _ => Ok(()),
        }
    }
}

impl From<OwnedFd> for Channel {
    fn from(fd: OwnedFd) -> Self {
        Self(fd)
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

pub fn send_with_fds(socket: BorrowedFd, bytes: &[u8], fds: &[BorrowedFd]) -> nix::Result<usize> {
    let fds: Vec<_> = fds.iter().map(AsRawFd::as_raw_fd).collect();
    let (parts, control) = ([IoSlice::new(bytes)], [ControlMessage::ScmRights(&fds)]);
    socket::sendmsg::<()>(socket.as_raw_fd(), &parts, &control, MsgFlags::MSG_NOSIGNAL, None)
}

/// A peer that leaves with mail unread is reported once as a reset, ahead of its last words.
fn retry<T>(mut call: impl FnMut() -> nix::Result<T>) -> nix::Result<T> {
    loop {
        match call() {
            Err(Errno::EINTR | Errno::ECONNRESET) => {}
            result => return result,
        }
    }
}
