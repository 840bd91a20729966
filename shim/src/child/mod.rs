//! The one way that work happens in a child process.
//!
//! The shim has one thread, which must never block, and a heap that must stay small. Whatever can
//! hang or needs much memory runs in a child instead: a child can be killed or left behind.

mod channel;
pub mod file_limit;

use std::ffi::CStr;
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

pub use channel::{Channel, send_with_fds};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::prctl;
use nix::sys::signal::{SIGCONT, SIGKILL, Signal, kill};
use nix::unistd::{self, Pid};
use procfs::FromRead;
use procfs::process::Stat;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::Interest;

use crate::base::error::{Context, Error, Result, fail};
use crate::sys;
use crate::sys::fork::{ForkOptions, Forked, fork};
use crate::sys::pidfd::Pidfd;

const TRIES: usize = 3;

/// A child yet to be started. It gets default signals, a process group, the standard streams,
/// a [`Channel`] to its parent, and no other descriptor that is not named here.
pub struct Helper<'a> {
    name: &'static CStr,
    keep: Vec<BorrowedFd<'a>>,
    cgroup: Option<BorrowedFd<'a>>,
    on_parent_death: Option<Signal>,
}

/// A running helper. Dropping it kills the helper and whatever it started in its process group.
pub struct Child {
    name: &'static CStr,
    process: KillOnDrop,
    pub channel: Channel,
}

impl<'a> Helper<'a> {
    /// `name` shows in `ps` and in errors.
    pub fn new(name: &'static CStr) -> Self {
        Self { name, keep: Vec::new(), cgroup: None, on_parent_death: Some(SIGKILL) }
    }

    pub fn keep(mut self, fds: impl IntoIterator<Item = BorrowedFd<'a>>) -> Self {
        self.keep.extend(fds);
        self
    }

    pub fn in_cgroup(self, cgroup: Option<BorrowedFd<'a>>) -> Self {
        Self { cgroup, ..self }
    }

    pub fn on_parent_death(self, on_parent_death: Option<Signal>) -> Self {
        Self { on_parent_death, ..self }
    }

    /// Starts `work`. If it fails, its error is the next thing that the parent receives.
    pub fn spawn(self, work: impl Fn(&Forked, &Channel) -> Result<()>) -> nix::Result<Child> {
        let (ours, theirs) = Channel::pair()?;
        let parent = unistd::getpid();
        let options = ForkOptions { cgroup: self.cgroup, sibling: false };
        let process = fork(options, &|forked| {
            if let Err(error) =
                self.set_up(forked, &theirs, parent).and_then(|()| work(forked, &theirs))
            {
                theirs.send_error(error);
                if unistd::getpgrp() == unistd::getpid() {
                    // Takes along what the failed work left running, such as a hook's children.
                    let _ = kill(Pid::from_raw(0), SIGKILL);
                }
                return 1;
            }
            0
        })?;
        Ok(Child { name: self.name, process: KillOnDrop(Some(process)), channel: ours })
    }

    /// Starts `work`, whose result is its one answer.
    pub fn call<T: Serialize>(self, work: impl Fn() -> Result<T>) -> Result<Child> {
        self.spawn(|_, channel| channel.send(&work()?, &[])).context("fork")
    }

    fn set_up(&self, forked: &Forked, channel: &Channel, parent: Pid) -> Result<()> {
        forked.close_all_except(&[&self.keep[..], &[channel.as_fd()]].concat())?;
        match self.on_parent_death {
            // A session costs a scheduler group, and only what may long outlive its parent needs one.
            Some(SIGKILL | SIGCONT) => unistd::setpgid(Pid::from_raw(0), Pid::from_raw(0))?,
            _ => drop(unistd::setsid()?),
        }
        file_limit::restore()?;
        prctl::set_name(self.name)?;
        prctl::set_pdeathsig(self.on_parent_death)?;
        if self.on_parent_death.is_some() && unistd::getppid() != parent {
            fail!("the parent is gone");
        }
        Ok(forked.reset_signals()?)
    }
}

impl Child {
    pub fn process(&self) -> &Pidfd {
        self.process.get()
    }

    /// Waits for the next message without blocking the thread.
    pub async fn receive<T: DeserializeOwned>(
        &self,
        max_wait: Duration,
    ) -> Result<(T, Vec<OwnedFd>)> {
        let waited = tokio::time::timeout(max_wait, readable(self.channel.as_fd())).await;
        self.take_message(waited.ok().transpose()?.is_some(), max_wait)
    }

    /// The same for a caller that may block: a helper, or a command.
    pub fn receive_blocking<T: DeserializeOwned>(
        &self,
        max_wait: Duration,
    ) -> Result<(T, Vec<OwnedFd>)> {
        self.take_message(self.has_message_within(max_wait)?, max_wait)
    }

    /// Blocks for a message that must come. It notices the helper's death although a child of that
    /// holds the channel.
    pub fn expect<T: DeserializeOwned>(&self) -> Result<(T, Vec<OwnedFd>)> {
        let ends = [self.channel.as_fd(), self.process().as_fd()];
        while poll(&mut ends.map(|fd| PollFd::new(fd, PollFlags::POLLIN)), PollTimeout::NONE)
            == Err(Errno::EINTR)
        {}
        match self.has_message_within(Duration::ZERO)? {
            true => self.channel.expect(),
            false => {
                Err(Error::helper_lost(format_args!("{} was killed", self.name.to_string_lossy())))
            }
        }
    }

    /// Blocks.
    pub fn has_message_within(&self, max_wait: Duration) -> Result<bool> {
        readable_within(self.channel.as_fd(), max_wait)
    }

    /// Waits for the last message, and leaves the helper to end by itself.
    pub async fn answer<T: DeserializeOwned>(self, max_wait: Duration) -> Result<T> {
        let (answer, _) = self.receive(max_wait).await?;
        self.release();
        Ok(answer)
    }

    /// The same for a caller that may block. It has no reaper, so the helper is reaped here.
    pub fn answer_blocking<T: DeserializeOwned>(self, max_wait: Duration) -> Result<T> {
        let (answer, _) = self.receive_blocking(max_wait)?;
        self.release().0.reap()?;
        Ok(answer)
    }

    /// Lets the process live on.
    pub fn release(self) -> (Pidfd, Channel) {
        (self.process.disarm(), self.channel)
    }

    fn take_message<T: DeserializeOwned>(
        &self,
        ready: bool,
        max_wait: Duration,
    ) -> Result<(T, Vec<OwnedFd>)> {
        let name = self.name.to_string_lossy();
        if !ready {
            fail!("{name} did not finish within {:.1} s", max_wait.as_secs_f32());
        }
        self.channel.receive()?.ok_or_else(|| Error::helper_lost(format_args!("{name} was killed")))
    }
}

/// A child process that must not outlive this value by accident.
pub struct KillOnDrop(Option<Pidfd>);

#[allow(clippy::expect_used, reason = "only `disarm` empties it, and that consumes it")]
impl KillOnDrop {
    pub fn new(process: Pidfd) -> Self {
        Self(Some(process))
    }

    pub fn get(&self) -> &Pidfd {
        self.0.as_ref().expect("armed")
    }

    pub fn disarm(mut self) -> Pidfd {
        self.0.take().expect("armed")
    }
}

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        if let Some(process) = &self.0 {
            process.kill_group();
        }
    }
}

/// Does `work` again if a helper of its was killed. One that its own work kills has only so many tries.
pub async fn persist<T>(mut work: impl AsyncFnMut() -> Result<T>) -> Result<T> {
    for _ in 1..TRIES {
        match work().await {
            Err(error) if error.is_helper_lost() => {
                log::warn!("{error}, so its work is done again")
            }
            result => return result,
        }
    }
    work().await
}

/// Replaces the command line that the calling process has inherited.
pub fn show_as(line: &[u8]) -> Result<()> {
    /// Its addresses, which a fork inherits.
    static PLACE: LazyLock<Option<(u64, u64)>> = LazyLock::new(|| {
        let stat = Stat::from_file("/proc/self/stat").ok()?;
        stat.arg_start.zip(stat.arg_end)
    });
    let Some((start, end)) = *PLACE else { return Ok(()) };
    let mut line = line.to_vec();
    line.resize(end.saturating_sub(start) as usize, 0);
    Ok(File::options().write(true).open("/proc/self/mem")?.write_all_at(&line, start)?)
}

/// Waits until a channel has a message, or the process behind a pidfd has ended.
pub async fn readable(fd: BorrowedFd<'_>) -> Result<()> {
    loop {
        match sys::io::watch_borrowed(fd, Interest::READABLE) {
            Ok(watched) => return Ok(watched.readable().await.map(drop)?),
            // Memory is short, or another is waiting for the same.
            Err(_) if readable_within(fd, Duration::ZERO)? => return Ok(()),
            Err(_) => tokio::time::sleep(Duration::from_millis(20)).await,
        }
    }
}

/// The same for a caller that may block. Returns false once `max_wait` has passed.
pub fn readable_within(fd: BorrowedFd, max_wait: Duration) -> Result<bool> {
    let start = Instant::now();
    loop {
        let left = max_wait.saturating_sub(start.elapsed()).try_into().unwrap_or(PollTimeout::MAX);
        match poll(&mut [PollFd::new(fd, PollFlags::POLLIN)], left) {
            Err(Errno::EINTR) => {}
            ready => return Ok(ready? > 0),
        }
    }
}
