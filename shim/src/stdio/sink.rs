//! Where output goes. Every destination is a pipe: the client's fifo, or one to a logger.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use nix::fcntl::{self, OFlag};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::stat::{self, Mode};
use percent_encoding::percent_decode_str;

use super::loggers::{self, Logger};
use super::{Targets, non_blocking};
use crate::error::{Context, Error, Kind, Result, fail};

pub(super) struct Sink {
    writer: Rc<File>,
    /// For a fifo. It is never read: it turns "nobody reads" from an error into a wait.
    own_reader: Option<File>,
}

/// Standard output's, standard error's, and the logger behind them.
pub(super) async fn open(
    targets: &Targets,
    namespace: &str,
    id: &str,
) -> Result<([Option<Sink>; 2], Option<Logger>)> {
    let uri = &targets.stdout;
    let (scheme, rest) =
        uri.split_once("://").filter(|_| !uri.starts_with('/')).unwrap_or(("", uri));
    let (path, query) = rest.split_once('?').unwrap_or((rest, ""));
    let path = PathBuf::from(percent_decode_str(path).decode_utf8_lossy().as_ref());
    let started = match scheme {
        "" if uri.is_empty() || is_fifo(uri) => return Ok((open_fifos(targets)?, None)),
        "fifo" => return Ok((open_fifos(targets)?, None)),
        "" => loggers::file(uri.as_ref(), false).await,
        "file" | "binary" | "binary-v2" if !path.is_absolute() => {
            Err(Error::new(Kind::Invalid, "the path is not absolute"))
        }
        "file" => loggers::file(&path, true).await,
        "binary" | "binary-v2" => {
            loggers::binary(&path, query, namespace, id, scheme == "binary-v2").await
        }
        _ => Err(Error::new(Kind::Invalid, format_args!("the scheme {scheme:?} is not supported"))),
    };
    let (logger, pipes) = started.context(format_args!("open stdout {uri:?}"))?;
    let [out, err] =
        pipes.map(|pipe| non_blocking(pipe).map(|writer| Sink { writer, own_reader: None }));
    Ok(([Some(out?), Some(err?).filter(|_| !targets.terminal)], Some(logger)))
}

fn open_fifos(targets: &Targets) -> Result<[Option<Sink>; 2]> {
    let open = |name, path: &str| {
        let opened = (!path.is_empty())
            .then(|| open_fifo(path).context(format_args!("open {name} {path:?}")));
        let Some((reader, writer)) = opened.transpose()? else { return Ok(None) };
        let reader = File::from(reader);
        // For `has_reader`.
        let _ = reader.try_lock_shared();
        non_blocking(writer).map(|writer| Some(Sink { writer, own_reader: Some(reader) }))
    };
    // With a terminal, the client may name a standard error that it has not made.
    let stderr = if targets.terminal { "" } else { &targets.stderr };
    Ok([open("stdout", &targets.stdout)?, open("stderr", stderr)?])
}

/// Both ends, which is the one way to open a fifo that never waits for the client.
pub(super) fn open_fifo(path: &str) -> Result<(OwnedFd, OwnedFd)> {
    let path = path.strip_prefix("fifo://").unwrap_or(path);
    if stat::stat(path)?.st_mode & libc::S_IFMT != libc::S_IFIFO {
        fail!("it is not a fifo");
    }
    let flags = OFlag::O_NONBLOCK | OFlag::O_NOCTTY | OFlag::O_CLOEXEC;
    let open = |access| fcntl::open(path, access | flags, Mode::empty());
    Ok((open(OFlag::O_RDONLY)?, open(OFlag::O_WRONLY)?))
}

fn is_fifo(path: &str) -> bool {
    // What does not exist was meant to be one, and is reported as such.
    stat::stat(path).map_or(true, |file| file.st_mode & libc::S_IFMT == libc::S_IFIFO)
}

impl Sink {
    pub fn end(&self) -> Rc<File> {
        self.writer.clone()
    }

    /// Closing a fifo that nobody has open would lose what it holds, and leave a late reader
    /// waiting for ever. So this waits for a reader, or for `deleted`.
    pub async fn close(mut self, deleted: impl Future<Output = ()>) {
        let is_fifo = self.own_reader.take().is_some();
        // The kernel has no event for a reader's arrival.
        let reader_arrives = async {
            let mut pause = Duration::from_millis(1);
            while is_fifo && !self.has_reader() {
                tokio::time::sleep(pause).await;
                pause = (pause * 2).min(Duration::from_millis(500));
            }
        };
        tokio::select! {
            () = reader_arrives => {}
            () = deleted => {}
        }
    }

    fn has_reader(&self) -> bool {
        // A helper holds a copy of our own reader for an instant after its fork, and so its lock.
        let is_ours_gone = self.writer.try_lock().is_ok() && self.writer.unlock().is_ok();
        // With no event asked for, only "no reader" is reported.
        let mut fds = [PollFd::new(self.writer.as_fd(), PollFlags::empty())];
        is_ours_gone && poll(&mut fds, PollTimeout::ZERO) == Ok(0)
    }
}
