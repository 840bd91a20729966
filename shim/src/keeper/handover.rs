//! All that a keeper knows. It goes to each server by fork, and to the next keeper as an argument.

use std::convert::Infallible;
use std::ffi::CString;
use std::fmt;
use std::os::fd::RawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixListener;
use std::path::Path;

use nix::sys::signal::{SigSet, SigmaskHow};
use nix::unistd::{self, Pid};
use serde::{Deserialize, Serialize};

use super::link::Link;
use crate::base::error::{Context, Result};
use crate::child::file_limit;
use crate::linux::files::through;
use crate::linux::identity::Identity;
use crate::saved;
use crate::sys::table::{self, Fixed};

/// Its fields are a part of the saved state's format.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Handover {
    /// The first keeper. It names the shim, and its pid is the process group of every later keeper
    /// and server.
    pub shim: Identity,
    pub listener: Fixed,
    pub state: Fixed,
    pub link: Link,
    /// The limit on open files that the shim was started with.
    pub(super) file_limit: [u64; 2],
    pub recoveries: u32,
    pub cause: Cause,
    /// How many servers have been started since one was steady.
    pub(super) unsteady_starts: u32,
    /// The server from before an upgrade. It stands by until its successor kills it.
    pub(super) predecessor: Option<Identity>,
    /// The binary from before an upgrade, until a server of the new one is steady.
    pub(super) fallback: Option<RawFd>,
    /// The shim's command line, without this.
    #[serde(skip)]
    pub args: Vec<String>,
}

/// Why there is a new server.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Cause {
    Start,
    ServerKilled,
    /// With its exit status.
    ServerCrashed(u32),
    KeeperDied,
    Upgrade,
    UpgradeFailed,
}

impl Handover {
    pub fn first(listener: UnixListener) -> Result<Self> {
        listener.set_nonblocking(true)?;
        Ok(Self {
            shim: Identity::of(Pid::this())?,
            listener: Fixed::new(listener),
            state: Fixed::new(saved::new_log()?),
            link: Link::new()?,
            file_limit: file_limit::current()?,
            recoveries: 0,
            cause: Cause::Start,
            unsteady_starts: 0,
            predecessor: None,
            fallback: None,
            args: Vec::new(),
        })
    }

    pub(super) fn recover(&mut self, cause: Cause) {
        (self.cause, self.recoveries) = (cause, self.recoveries.saturating_add(1));
    }

    /// A server is steady.
    pub(super) fn settle(&mut self) {
        (self.unsteady_starts, self.fallback, self.predecessor) = (0, None, None);
    }

    pub(super) fn go_back_to(&self, binary: RawFd) -> Result<Infallible> {
        let (cause, fallback) = (Cause::UpgradeFailed, None);
        Self { cause, fallback, unsteady_starts: 0, ..self.clone() }.execute(&through(&binary))
    }

    pub(super) fn fixed(&self) -> [Fixed; 4] {
        let [one, other] = self.link.ends();
        [self.listener, self.state, one, other]
    }

    /// Makes this process a keeper that runs `binary`, with the same pid, children and descriptors.
    pub(super) fn execute(&self, binary: &Path) -> Result<Infallible> {
        let own = ["-handover".to_owned(), serde_json::to_string(self)?];
        let args = self.args.iter().chain(&own).map(|arg| CString::new(arg.as_str()));
        let (binary, args) =
            (CString::new(binary.as_os_str().as_bytes())?, args.collect::<Result<Vec<_>, _>>()?);
        // Until the keeper has started, a signal would find no handler.
        let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
        let Err(errno) = table::keep_across_exec(true).and_then(|()| unistd::execv(&binary, &args));
        let _ = table::keep_across_exec(false);
        mask.thread_set_mask()?;
        Err(errno).context("execute the shim's binary")
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Start => write!(out, "its start"),
            Self::ServerKilled => write!(out, "its server was killed"),
            Self::ServerCrashed(status) => write!(out, "its server crashed with status {status}"),
            Self::KeeperDied => write!(out, "its keeper died"),
            Self::Upgrade => write!(out, "an upgrade"),
            Self::UpgradeFailed => write!(out, "an upgrade that failed"),
        }
    }
}
