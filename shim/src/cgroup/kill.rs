//! Listing, signalling and removing everything in a cgroup and below it.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::unistd::Pid;

use super::{Cgroup, Directory, systemd, tree, write};
use crate::error::{Context, Result, Tolerate, fail};
use crate::sys::pidfd::Pidfd;

impl Cgroup {
    pub fn pids(&self) -> BTreeSet<Pid> {
        self.directories().next().map(|directory| pids(&directory.path)).unwrap_or_default()
    }

    pub fn signal(&self, signal: i32) {
        self.directories().take(1).for_each(|directory| signal_listed(&directory.path, signal));
    }

    /// Sends SIGKILL to everything, without waiting.
    pub fn kill(&self) {
        self.directories().take(1).for_each(Directory::kill);
        self.thaw_to_die();
    }

    /// Kills everything and blocks until it is gone.
    pub fn empty(&self, deadline: Instant) -> Result<()> {
        let emptied = retry_until(deadline, || {
            self.pids().is_empty() || {
                self.kill();
                false
            }
        });
        if emptied { Ok(()) } else { fail!("processes {:?} outlived SIGKILL", self.pids()) }
    }

    /// Blocks until the directories and the systemd unit are gone. Goes on past a failure.
    pub fn remove(&self, deadline: Instant) -> Result<()> {
        let mut outcome = Ok(());
        for directory in self.directories() {
            // A privileged process can leave one hierarchy and stay in another.
            let removed = retry_until(deadline, || {
                directory.remove().is_ok() || {
                    directory.kill();
                    self.thaw_to_die();
                    false
                }
            });
            if !removed {
                let path = &directory.path;
                outcome = outcome.and(directory.remove().context(format_args!("remove {path:?}")));
            }
        }
        outcome.and(self.unit.as_ref().map_or(Ok(()), |unit| systemd::stop(unit, deadline)))
    }
}

impl Directory {
    fn kill(&self) {
        if !self.controllers.is_empty() || write(&self.path.join("cgroup.kill"), "1").is_err() {
            signal_listed(&self.path, libc::SIGKILL);
        }
    }

    fn remove(&self) -> std::io::Result<()> {
        let remove = |path: &Path| fs::remove_dir(path).tolerate(Errno::ENOENT).map(drop);
        remove(&self.path).or_else(|_| tree(&self.path).iter().rev().try_for_each(|p| remove(p)))
    }
}

pub(super) fn pids(top: &Path) -> BTreeSet<Pid> {
    let lists =
        tree(top).into_iter().filter_map(|d| fs::read_to_string(d.join("cgroup.procs")).ok());
    let mut pids = BTreeSet::new();
    for list in lists {
        // A process outside our PID namespace is listed as 0.
        let numbers = list.lines().filter_map(|line| line.parse().ok()).filter(|pid| *pid > 0);
        pids.extend(numbers.map(Pid::from_raw));
    }
    pids
}

/// Signals a pid only if it is still listed after being pinned, so a recycled one is never hit.
fn signal_listed(top: &Path, signal: i32) {
    const OPEN_AT_ONCE: usize = 512;
    // A killed process forks no more, so a few rounds catch the children born between them.
    let rounds = if signal == libc::SIGKILL { 16 } else { 1 };
    let mut signalled = BTreeSet::new();
    for _ in 0..rounds {
        let new: Vec<_> = pids(top).difference(&signalled).copied().collect();
        if new.is_empty() {
            return;
        }
        for batch in new.chunks(OPEN_AT_ONCE) {
            let pinned: Vec<_> = batch.iter().filter_map(|pid| Pidfd::open(*pid).ok()).collect();
            let listed = pids(top);
            for process in pinned.iter().filter(|process| listed.contains(&process.pid)) {
                let _ = process.signal(signal);
            }
        }
        signalled.extend(new);
    }
}

/// cgroup v1 has nothing to wait on, so this polls, quickly at first.
fn retry_until(deadline: Instant, mut done: impl FnMut() -> bool) -> bool {
    let mut pause = Duration::from_micros(200);
    while !done() {
        if Instant::now() >= deadline {
            return false;
        }
        sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(50));
    }
    true
}
