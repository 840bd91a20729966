//! Accepting clients, and knowing how many there are.

use std::io;
use std::os::fd::{AsFd, OwnedFd, RawFd};
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::watch;
use ttrpc::asynchronous::transport::Listener;

use crate::error::Result;
use crate::sys;

/// Each fork copies the table up to here. It leaves room for 50 execs at once, or more.
const LOWEST_SOCKET: RawFd = 1000;

#[derive(Clone, Copy, Default)]
pub(super) struct Clients {
    pub connected: usize,
    pub ever: bool,
}

struct Connection {
    stream: UnixStream,
    clients: watch::Sender<Clients>,
}

pub(super) fn accept(
    listener: std::os::unix::net::UnixListener,
) -> Result<(Listener, watch::Receiver<Clients>)> {
    listener.set_nonblocking(true)?;
    let listener: std::os::unix::net::UnixListener = above_the_pipes(listener.into()).into();
    let (clients, watcher) = watch::channel(Clients::default());
    let state = (UnixListener::from_std(listener)?, clients);
    let connections = futures_util::stream::unfold(state, |(listener, clients)| async {
        let stream = next_peer(&listener).await;
        crate::crash::point("connected");
        clients.send_modify(|clients| {
            *clients = Clients { connected: clients.connected + 1, ever: true }
        });
        Some((Ok(Connection { stream, clients: clients.clone() }), (listener, clients)))
    });
    Ok((Listener::new(connections), watcher))
}

async fn next_peer(listener: &UnixListener) -> UnixStream {
    let own_uid = nix::unistd::geteuid().as_raw();
    loop {
        let accepted = listener.accept().await.and_then(|(stream, _)| {
            UnixStream::from_std(above_the_pipes(stream.into_std()?.into()).into())
        });
        match accepted {
            Ok(stream) if stream.peer_cred().is_ok_and(|peer| peer.uid() == own_uid) => {
                return stream;
            }
            Ok(_) => log::warn!("refused a client with another uid"),
            // Out of descriptors, most likely. Trying again at once would spin.
            Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
        }
    }
}

/// A killed process's descriptors are released from the highest down, and a container can make
/// that stop at one of its pipes. containerd must first have seen the shim go, to have it killed.
fn above_the_pipes(socket: OwnedFd) -> OwnedFd {
    sys::io::duplicate_from(socket.as_fd(), LOWEST_SOCKET).unwrap_or(socket)
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.clients.send_modify(|clients| clients.connected -= 1);
    }
}

impl AsyncRead for Connection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
