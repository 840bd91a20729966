//! Where output goes. Every destination is a pipe: the client's fifo, or one to a logger.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use nix::fcntl::{self, OFlag};
use nix::sys::stat::{self, Mode};
use percent_encoding::percent_decode_str;

use super::Targets;
use super::loggers::{self, Running};
use crate::base::error::{Context, Error, Kind, Result, fail};
use crate::sys;

pub(super) struct Sink {
    pub writer: OwnedFd,
    /// Absent for a logger's pipe.
    pub fifo: Option<PathBuf>,
}

/// Standard output's, standard error's, and the logger behind them.
pub(super) async fn open(
    targets: &Targets,
    namespace: &str,
    id: &str,
) -> Result<([Option<Sink>; 2], Option<Running>)> {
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
    let [out, err] = pipes.map(|writer| Some(Sink { writer, fifo: None }));
    Ok(([out, err.filter(|_| !targets.terminal)], Some(logger)))
}

fn open_fifos(targets: &Targets) -> Result<[Option<Sink>; 2]> {
    let open = |name, path: &str| {
        let opened = (!path.is_empty())
            .then(|| open_fifo(path).context(format_args!("open {name} {path:?}")));
        let fifo = Some(without_scheme(path).into());
        opened.transpose().map(|ends| ends.map(|(_, writer)| Sink { writer, fifo }))
    };
    // With a terminal, the client may name a standard error that it has not made.
    let stderr = if targets.terminal { "" } else { &targets.stderr };
    Ok([open("stdout", &targets.stdout)?, open("stderr", stderr)?])
}

/// Both ends, which is the one way to open a fifo that never waits for the client.
pub(super) fn open_fifo(path: &str) -> Result<(OwnedFd, OwnedFd)> {
    let path = without_scheme(path);
    if stat::stat(path)?.st_mode & libc::S_IFMT != libc::S_IFIFO {
        fail!("it is not a fifo");
    }
    let flags = OFlag::O_NONBLOCK | OFlag::O_NOCTTY | OFlag::O_CLOEXEC;
    let open = |access| fcntl::open(path, access | flags, Mode::empty());
    Ok((open(OFlag::O_RDONLY)?, open(OFlag::O_WRONLY)?))
}

fn without_scheme(path: &str) -> &str {
    path.strip_prefix("fifo://").unwrap_or(path)
}

fn is_fifo(path: &str) -> bool {
    // What does not exist was meant to be one, and is reported as such.
    stat::stat(path).map_or(true, |file| file.st_mode & libc::S_IFMT == libc::S_IFIFO)
}

/// How many bytes a fifo's reader has yet to read. `None` if it has no reader.
pub(super) fn unread(fifo: &Path) -> Option<usize> {
    let flags = OFlag::O_WRONLY | OFlag::O_NONBLOCK | OFlag::O_NOCTTY | OFlag::O_CLOEXEC;
    match fcntl::open(fifo, flags, Mode::empty()).map_err(Error::from) {
        Ok(writer) => sys::io::bytes_waiting(writer).ok(),
        Err(error) => error.is_shortage().then_some(1),
    }
}
