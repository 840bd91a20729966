//! Both directions of one connection, kept so that the server may die at any instruction.
//!
//! A `read` followed by a note of it would lose bytes to a death in between, and a `write` would
//! repeat them. So bytes move only by calls in which the kernel itself keeps the count:
//!
//! ```text
//! socket --splice--> pipe --splice--> inbox    its length is what has been received
//! socket <------sendfile------------ outbox    its file position is what has been sent
//! ```
//!
//! How much of the inbox has been taken, and how much of the outbox may be sent, is saved in the
//! same commit as the effects of those calls.

use std::fs::File;
use std::io::{self, Seek};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::FileExt;
use std::rc::Rc;

use nix::errno::Errno;
use nix::fcntl::{OFlag, SpliceFFlags, splice};
use nix::sys::sendfile::sendfile;
use nix::sys::socket::{MsgFlags, recv};
use nix::sys::stat::fstat;
use nix::unistd;
use serde::{Deserialize, Serialize};
use ttrpc::proto::{MESSAGE_HEADER_LENGTH, MESSAGE_LENGTH_MAX, MessageHeader};

use crate::base::crash;
use crate::base::error::{Result, fail};
use crate::saved::{self, Kept, Key, ROOT, Savable, Saved, memory_file};

const FORMAT: u32 = 1;
/// A box that is spent and longer than this is replaced. It cannot be reused, as the socket may
/// still refer to its pages.
const MAX_SPENT_BYTES: u64 = 3 << 10;
const CHUNK: usize = 64 << 10;

pub(super) struct Journal(Saved<JournalState>);

#[derive(Serialize, Deserialize)]
struct JournalState {
    format: u32,
    socket: Rc<Kept>,
    pipe: (Kept, Kept),
    inbox: Kept<File>,
    /// It is past the inbox's end while a frame that is too long is passed over.
    taken: u64,
    outbox: Kept<File>,
    queued: u64,
}

impl Savable for JournalState {
    const KIND: &str = "journal";
}

pub(super) struct Frame {
    pub header: MessageHeader,
    /// Absent if it is longer than the protocol allows.
    pub body: Option<Vec<u8>>,
}

impl Journal {
    /// `socket` must not block.
    pub fn new(socket: impl AsFd) -> Result<Self> {
        let (read, write) = unistd::pipe2(OFlag::O_CLOEXEC | OFlag::O_NONBLOCK)?;
        let state = JournalState {
            format: FORMAT,
            socket: Kept::new(socket.as_fd().try_clone_to_owned()?).into(),
            pipe: (Kept::new(read), Kept::new(write)),
            inbox: Kept::new(memory_file(c"inbox")?),
            taken: 0,
            outbox: Kept::new(memory_file(c"outbox")?),
            queued: 0,
        };
        let journal = Self(Saved::new(ROOT, state));
        // The next server must know where the first byte has gone.
        saved::commit();
        Ok(journal)
    }

    pub fn restore_all() -> Result<Vec<Self>> {
        let all = Saved::<JournalState>::restore_all(ROOT)?;
        if let Some(format) = all.iter().map(|it| it.get().format).find(|it| *it != FORMAT) {
            fail!("the journal has format {format}, and this version reads only {FORMAT}");
        }
        Ok(all.into_iter().map(Self).collect())
    }

    pub fn key(&self) -> Key {
        self.0.key()
    }

    pub fn socket(&self) -> Rc<Kept> {
        self.0.get().socket.clone()
    }

    pub fn socket_inode(&self) -> Option<u64> {
        fstat(&self.0.get().socket).ok().map(|stat| stat.st_ino)
    }

    /// Moves what has arrived out of the socket. Returns false at its end.
    pub fn receive(&self) -> io::Result<bool> {
        let (state, flags) = (self.0.get(), SpliceFFlags::SPLICE_F_NONBLOCK);
        let count = splice(&state.socket, None, &state.pipe.1, None, CHUNK, flags)?;
        crash::point("journal-received");
        // Short of memory, `splice` too may move nothing.
        let peek = MsgFlags::MSG_PEEK | MsgFlags::MSG_DONTWAIT;
        Ok(count > 0 || recv(state.socket.as_raw_fd(), &mut [0], peek)? > 0)
    }

    /// Every whole frame that has been received. The caller must have answered or saved each by the
    /// next commit.
    pub fn take_frames(&self) -> Result<Vec<Frame>> {
        let length = self.fill_inbox()?;
        crash::point("journal-filled");
        let mut frames = Vec::new();
        while let Some(frame) = self.frame_within(length)? {
            let size = MESSAGE_HEADER_LENGTH as u64 + u64::from(frame.header.length);
            self.0.update(|state| state.taken += size);
            frames.push(frame);
        }
        Ok(frames)
    }

    /// It is sent after the next commit, or is forgotten with all else.
    pub fn queue(&self, stream: u32, body: &[u8]) -> Result<()> {
        if self.0.get().queued > MAX_SPENT_BYTES
            && self.unsent()? == 0
            && let Ok(fresh) = memory_file(c"outbox")
        {
            self.0.update(|state| (state.outbox, state.queued) = (Kept::new(fresh), 0));
            crash::point("journal-outbox-replaced");
        }
        let mut frame = Vec::from(MessageHeader::new_response(stream, body.len() as u32));
        frame.extend(body);
        self.0.update(|state| {
            state.outbox.write_all_at(&frame, state.queued)?;
            state.queued += frame.len() as u64;
            Ok(())
        })
    }

    /// Commits, and then sends all that is queued.
    pub fn send(&self) -> io::Result<()> {
        crash::point("journal-queued");
        saved::commit();
        crash::point("journal-committed");
        while let unsent @ 1.. = self.unsent()? {
            let state = self.0.get();
            sendfile(&state.socket, &state.outbox, None, unsent as usize)?;
            crash::point("journal-sent");
        }
        Ok(())
    }

    pub fn unsent(&self) -> io::Result<u64> {
        let state = self.0.get();
        Ok(state.queued.saturating_sub((&*state.outbox).stream_position()?))
    }

    /// Empties the pipe. Returns the inbox's length.
    fn fill_inbox(&self) -> Result<u64> {
        let mut length = self.0.get().inbox.metadata()?.len();
        if (MAX_SPENT_BYTES..=self.0.get().taken).contains(&length)
            && let Ok(fresh) = memory_file(c"inbox")
        {
            self.0.update(|state| {
                (state.inbox, state.taken) = (Kept::new(fresh), state.taken - length)
            });
            saved::commit();
            crash::point("journal-inbox-replaced");
            length = 0;
        }
        let (state, flags) = (self.0.get(), SpliceFFlags::SPLICE_F_NONBLOCK);
        loop {
            match splice(
                &state.pipe.0,
                None,
                &state.inbox,
                Some(&mut (length as i64)),
                CHUNK,
                flags,
            ) {
                Ok(0) | Err(Errno::EAGAIN) => return Ok(length),
                moved => length += moved? as u64,
            }
        }
    }

    fn frame_within(&self, length: u64) -> Result<Option<Frame>> {
        let (state, mut header) = (self.0.get(), [0; MESSAGE_HEADER_LENGTH]);
        let start = state.taken + MESSAGE_HEADER_LENGTH as u64;
        if start > length {
            return Ok(None);
        }
        state.inbox.read_exact_at(&mut header, state.taken)?;
        let header = MessageHeader::from(header);
        if header.length as usize > MESSAGE_LENGTH_MAX {
            return Ok(Some(Frame { header, body: None }));
        }
        if start + u64::from(header.length) > length {
            return Ok(None);
        }
        let mut body = vec![0; header.length as usize];
        state.inbox.read_exact_at(&mut body, start)?;
        Ok(Some(Frame { header, body: Some(body) }))
    }
}
