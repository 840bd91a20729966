//! Listing, signalling and removing everything in a cgroup and below it.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::unistd::Pid;

use super::walk::walk;
use super::{Cgroup, Directory, read, systemd, write};
use crate::base::error::{Context, Result, Tolerate, fail, unless_gone};
use crate::sys::pidfd::Pidfd;

impl Cgroup {
    pub fn pids(&self) -> Result<BTreeSet<Pid>> {
        self.directories().next().map_or(Ok(BTreeSet::new()), |directory| pids(&directory.path))
    }

    pub fn signal(&self, signal: i32) -> Result<()> {
        self.directories().next().map_or(Ok(()), |directory| signal_listed(&directory.path, signal))
    }

    /// Sends SIGKILL to everything, without waiting.
    pub fn kill(&self) -> Result<()> {
        let killed = self.directories().next().map_or(Ok(()), Directory::kill);
        let thawed = self.thaw_to_die();
        killed.and(thawed)
    }

    /// Kills everything and blocks until it is gone.
    pub fn empty(&self, deadline: Instant) -> Result<()> {
        retry_until(deadline, || {
            let pids = self.pids();
            if pids.as_ref().is_ok_and(BTreeSet::is_empty) {
                return Ok(());
            }
            self.kill()?;
            fail!("processes {:?} outlived SIGKILL", pids?)
        })
    }

    /// Blocks, and kills nothing. A cgroup that cannot be read counts as empty, and then fails to go.
    pub fn drains_within(&self, max_wait: Duration) -> bool {
        let attempt = || match self.pids() {
            Ok(pids) if !pids.is_empty() => fail!("it has processes"),
            _ => Ok(()),
        };
        retry_until(Instant::now() + max_wait, attempt).is_ok()
    }

    /// Blocks until the directories and the systemd unit are gone. Goes on past a failure, and stops
    /// as soon as the cgroup `is_anothers`.
    pub fn remove(&self, deadline: Instant, is_anothers: impl Fn() -> bool) -> Result<()> {
        let (mut outcome, is_spared) = (Ok(()), Cell::new(is_anothers()));
        for directory in self.directories().take_while(|_| !is_spared.get()) {
            let removed = retry_until(deadline, || {
                let Err(error) = directory.remove() else { return Ok(()) };
                if is_anothers() {
                    is_spared.set(true);
                    return Ok(());
                }
                // A privileged process can leave one hierarchy and stay in another.
                directory.kill().and(self.thaw_to_die()).and(Err(error))
            });
            outcome = outcome.and(removed.context(format_args!("remove {:?}", directory.path)));
        }
        if is_spared.get() {
            return Ok(());
        }
        outcome.and(self.unit.as_ref().map_or(Ok(()), |unit| systemd::stop(unit, deadline)))
    }
}

impl Directory {
    fn kill(&self) -> Result<()> {
        if self.controllers.is_empty() && write(&self.path.join("cgroup.kill"), "1").is_ok() {
            return Ok(());
        }
        signal_listed(&self.path, libc::SIGKILL)
    }

    fn remove(&self) -> Result<()> {
        let remove = |path: &Path| fs::remove_dir(path).tolerate(Errno::ENOENT).map(drop);
        if remove(&self.path).is_err() {
            walk(&self.path, |path| Ok(remove(path)?))?;
        }
        Ok(())
    }
}

pub(super) fn pids(top: &Path) -> Result<BTreeSet<Pid>> {
    let mut pids = BTreeSet::new();
    walk(top, |directory| {
        let list = read(&directory.join("cgroup.procs"))?;
        // A process outside our PID namespace is listed as 0.
        let numbers = list.lines().filter_map(|line| line.parse().ok()).filter(|pid| *pid > 0);
        pids.extend(numbers.map(Pid::from_raw));
        Ok(())
    })?;
    Ok(pids)
}

/// Signals a pid only if it is still listed after being pinned, so a recycled one is never hit.
fn signal_listed(top: &Path, signal: i32) -> Result<()> {
    const OPEN_AT_ONCE: usize = 512;
    // A killed process forks no more, so a few rounds catch the children born between them.
    let rounds = if signal == libc::SIGKILL { 16 } else { 1 };
    let mut signalled = BTreeSet::new();
    for _ in 0..rounds {
        let new: Vec<_> = pids(top)?.difference(&signalled).copied().collect();
        if new.is_empty() {
            break;
        }
        for batch in new.chunks(OPEN_AT_ONCE) {
            let mut pinned = Vec::new();
            for pid in batch {
                // EINVAL: the pid has gone to a thread meanwhile, or is just being reaped.
                pinned.extend(unless_gone(Pidfd::open(*pid).tolerate(Errno::EINVAL))?.flatten());
            }
            let listed = pids(top)?;
            for process in pinned.iter().filter(|process| listed.contains(&process.pid)) {
                unless_gone(process.signal(signal))?;
            }
        }
        signalled.extend(new);
    }
    Ok(())
}

/// cgroup v1 has nothing to wait on, so this polls, quickly at first.
fn retry_until(deadline: Instant, attempt: impl Fn() -> Result<()>) -> Result<()> {
    let mut pause = Duration::from_micros(200);
    loop {
        match attempt() {
            Err(_) if Instant::now() < deadline => sleep(pause),
            outcome => return outcome,
        }
        pause = (pause * 2).min(Duration::from_millis(50));
    }
}
