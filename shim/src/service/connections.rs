//! Accepting clients, and moving frames between each and its [journal](super::journal).

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::rc::Rc;
use std::time::Duration;

use nix::sys::socket::{UnixAddr, getsockname, getsockopt, sockopt};
use nix::sys::stat::fstat;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::{Notify, watch};
use tokio::time::sleep;

use super::journal::{Frame, Journal};
use crate::base::crash;
use crate::base::error::{Context, Result};
use crate::saved::{or_abort, strays};
use crate::sys;
use crate::sys::table::Fixed;

/// A client that leaves more than this unread gets to make no further calls.
const BACKLOG: u64 = 1 << 20;
/// For when descriptors or memory are short. Trying again at once would spin.
const RETRY: Duration = Duration::from_millis(100);

pub(super) struct Connection {
    pub journal: Journal,
    /// It closes when the connection is dropped.
    pub presence: watch::Sender<()>,
    is_backed_up: Notify,
}

pub(super) struct Listener(tokio::net::UnixListener);

impl Listener {
    pub fn new(listener: Fixed) -> Result<Self> {
        let copy = listener.as_fd().try_clone_to_owned()?;
        Ok(Self(tokio::net::UnixListener::from_std(copy.into())?))
    }

    pub async fn next_client(&self) -> OwnedFd {
        loop {
            match self.0.accept().await.and_then(|(stream, _)| stream.into_std()) {
                Ok(stream) => return stream.into(),
                Err(_) => sleep(RETRY).await,
            }
        }
    }

    /// Those that an earlier server has accepted, and has died before it had a journal for.
    pub fn stray_clients(&self, journals: &[Rc<Connection>]) -> Vec<OwnedFd> {
        let name = |socket: &dyn AsRawFd| getsockname::<UnixAddr>(socket.as_raw_fd()).ok();
        let mut known: BTreeSet<_> = journals.iter().map(|it| it.journal.socket_inode()).collect();
        strays::pick(|fd| {
            name(fd) == name(&self.0)
                && getsockopt(fd, sockopt::AcceptConn) == Ok(false)
                && known.insert(fstat(fd).ok().map(|stat| stat.st_ino))
        })
    }
}

impl Connection {
    pub fn new(journal: Journal) -> Rc<Self> {
        Rc::new(Self { journal, presence: watch::Sender::new(()), is_backed_up: Notify::new() })
    }

    /// `None` for a client that may not call.
    pub async fn admit(socket: OwnedFd) -> Option<Rc<Self>> {
        crash::point("connected");
        let uid = getsockopt(&socket, sockopt::PeerCredentials).map(|peer| peer.uid());
        if uid != Ok(nix::unistd::geteuid().as_raw()) {
            log::warn!("refused a client with another uid");
            return None;
        }
        Some(Self::new(retry(|| Journal::new(&socket)).await))
    }

    pub fn take_frames(&self) -> Vec<Frame> {
        or_abort(self.journal.take_frames().context("take calls from the journal"))
    }

    pub fn queue(&self, stream: u32, body: &[u8]) {
        or_abort(self.journal.queue(stream, body).context("put an answer in the journal"));
    }

    /// Commits, and sends what is queued: now if it can, or else later.
    pub fn flush(&self) {
        if self.journal.send().is_err() {
            self.is_backed_up.notify_one();
        }
    }

    /// Passes each batch of frames to `take`, and returns when the client has left.
    pub async fn serve(&self, take: impl Fn(Vec<Frame>)) {
        let both = Interest::READABLE | Interest::WRITABLE;
        let kept = self.journal.socket();
        let socket = retry(|| Ok(sys::io::watch_borrowed(kept.as_fd(), both)?)).await;
        let receive = || self.journal.receive();
        let send = || self.journal.send().map(|()| true);
        loop {
            let unsent = self.journal.unsent().unwrap_or(0);
            let is_open = tokio::select! {
                biased;
                is_open = when_ready(&socket, Interest::WRITABLE, send), if unsent > 0 => is_open,
                is_open = when_ready(&socket, Interest::READABLE, receive), if unsent < BACKLOG => is_open,
                () = self.is_backed_up.notified() => continue,
            };
            if !is_open {
                return;
            }
            take(self.take_frames());
        }
    }
}

/// Returns whether the client is still there. A closed connection is final, so no trouble of the
/// shim's own may close it.
async fn when_ready(
    socket: &AsyncFd<BorrowedFd<'_>>,
    interest: Interest,
    work: impl Fn() -> io::Result<bool>,
) -> bool {
    match socket.async_io(interest, |_| work()).await {
        Ok(is_open) => is_open,
        Err(error)
            if matches!(error.kind(), ErrorKind::BrokenPipe | ErrorKind::ConnectionReset) =>
        {
            false
        }
        Err(error) => {
            log::debug!("a connection has to wait: {error}");
            sleep(RETRY).await;
            true
        }
    }
}

async fn retry<T>(work: impl Fn() -> Result<T>) -> T {
    loop {
        match work() {
            Ok(done) => return done,
            Err(_) => sleep(RETRY).await,
        }
    }
}
