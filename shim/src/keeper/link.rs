//! What a keeper and its servers tell each other. The messages wait in a socket that outlives both,
//! and neither ever blocks on it.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};

use nix::sys::socket::{self, AddressFamily, MsgFlags, SockFlag, SockType};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::base::error::Result;
use crate::linux::identity::Identity;
use crate::sys::table::Fixed;

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Link {
    keepers_end: Fixed,
    servers_end: Fixed,
}

/// From the keeper, about a child that it is about to reap.
#[derive(Serialize, Deserialize)]
pub struct Ended {
    pub pid: i32,
    pub status: u32,
}

/// From a server.
#[derive(Serialize, Deserialize)]
pub(super) enum Note {
    /// It has resumed, and works.
    Steady,
    /// It waits, with all saved, for the binary `next` to replace it.
    Upgrade { next: RawFd, fallback: RawFd, server: Identity },
}

impl Link {
    pub(super) fn new() -> Result<Self> {
        let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
        let ends = socket::socketpair(AddressFamily::Unix, SockType::SeqPacket, None, flags)?;
        Ok(Self { keepers_end: Fixed::new(ends.0), servers_end: Fixed::new(ends.1) })
    }

    pub(super) fn ends(self) -> [Fixed; 2] {
        [self.keepers_end, self.servers_end]
    }

    /// Fails while too many are unread.
    pub(super) fn report(self, ended: &Ended) -> Result<()> {
        send(self.keepers_end, ended)
    }

    /// It is readable while there is a report.
    pub fn alarm(&self) -> BorrowedFd<'_> {
        self.servers_end.as_fd()
    }

    /// A report goes only once `save` has returned, so that a death in between loses none.
    pub fn take_reports(self, mut save: impl FnMut(Ended)) {
        while let Some(ended) = receive(self.servers_end, MsgFlags::MSG_PEEK) {
            save(ended);
            receive::<Ended>(self.servers_end, MsgFlags::empty());
        }
    }

    pub(super) fn tell(self, note: &Note) -> Result<()> {
        send(self.servers_end, &(std::process::id(), note))
    }

    /// Passes over those of earlier servers.
    pub(super) fn next_note(self, server: i32) -> Option<Note> {
        let mut notes = std::iter::from_fn(|| receive(self.keepers_end, MsgFlags::empty()));
        notes.find(|(sender, _): &(i32, _)| *sender == server).map(|(_, note)| note)
    }
}

fn send(end: Fixed, message: &impl Serialize) -> Result<()> {
    socket::send(end.as_fd().as_raw_fd(), &serde_json::to_vec(message)?, MsgFlags::empty())?;
    Ok(())
}

fn receive<T: DeserializeOwned>(end: Fixed, flags: MsgFlags) -> Option<T> {
    let mut bytes = [0; 256];
    let length = socket::recv(end.as_fd().as_raw_fd(), &mut bytes, flags).ok()?;
    serde_json::from_slice(&bytes[..length]).ok()
}
