//! The server's side: taking up its post, and leaving it to become the keeper or for an upgrade.

use std::cell::RefCell;
use std::convert::Infallible;
use std::fs::{self, File};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::thread::sleep;
use std::time::{Duration, Instant};

use nix::sys::prctl;
use nix::sys::signal::{SIGCONT, SIGKILL, Signal, kill};
use nix::unistd::{Pid, getppid};

use super::UPGRADE_TIMEOUT;
use super::handover::{Cause, Handover};
use super::link::Note;
use crate::base::error::{Context, Result, fail};
use crate::base::{crash, names};
use crate::child::{self, readable_within};
use crate::linux::identity::{Identity, OWN_BINARY};
use crate::saved::{self, strays};
use crate::sys::fork::Forked;
use crate::sys::table;

/// Tells the keeper that a note cannot wait.
pub(super) const DOORBELL: Signal = Signal::SIGUSR2;
const OOM_SCORE: &str = "/proc/self/oom_score_adj";

pub struct Post {
    pub handover: Handover,
    keeper: Pid,
    keepers_oom_score: i32,
    /// Until the server is steady: the binary that the keeper may go back to, if there is one.
    probation: RefCell<Option<Option<OwnedFd>>>,
}

impl Post {
    /// The keeper's death brings a SIGCONT, which also wakes a server that is stopped.
    pub const KEEPER_DIED: Signal = SIGCONT;

    pub(super) fn take(forked: &Forked, handover: &Handover, keeper: Pid) -> Result<&'static Self> {
        crash::set_roles(keeper, Some(Pid::this()));
        prctl::set_pdeathsig(Self::KEEPER_DIED)?;
        prctl::set_child_subreaper(true)?;
        prctl::set_name(names::SERVER)?;
        let _ = child::show_as(handover.args.join("\0").as_bytes());
        // The OOM killer should take a server before its keeper, and both before containerd.
        let keepers_oom_score: i32 = fs::read_to_string(OOM_SCORE)?.trim().parse().unwrap_or(0);
        set_oom_score((keepers_oom_score + 1).min(1000))?;

        crash::point("server-forked");
        if let Some(old) = handover.predecessor.map(Identity::open).transpose()?.flatten() {
            let _ = old.signal(libc::SIGKILL);
            readable_within(old.as_fd(), UPGRADE_TIMEOUT)?;
            crash::point("upgrade-relieved");
        }
        strays::inherit(forked.inherit(&handover.fixed())?);
        let fallback = handover.fallback.map(|binary| strays::claim(binary, None)).transpose()?;
        let (handover, probation) = (handover.clone(), Some(fallback).into());
        // Never dropped: a server that fails must leave the fallback open.
        Ok(Box::leak(Box::new(Self { handover, keeper, keepers_oom_score, probation })))
    }

    /// Tells the keeper that this server works. Only the first time counts.
    pub fn report_steady(&self) {
        let mut probation = self.probation.borrow_mut();
        if probation.is_some() && self.handover.link.tell(&Note::Steady).is_ok() {
            *probation = None;
            // Or its notes would pile up while nothing else happens.
            self.ring();
        }
    }

    /// Whether a crash would undo an upgrade.
    pub fn is_on_trial(&self) -> bool {
        self.probation.borrow().as_ref().is_some_and(Option::is_some)
    }

    pub fn has_keeper(&self) -> bool {
        getppid() == self.keeper
    }

    /// Executing the binary sheds the heap and the runtime. The new keeper then starts a server,
    /// which resumes as after any death.
    pub fn become_keeper(&self) -> Result<Infallible> {
        saved::commit();
        crash::point("keeper-succeeded");
        set_oom_score(self.keepers_oom_score)?;
        let mut handover = self.handover.clone();
        if self.probation.borrow().is_none() {
            handover.settle();
        }
        // The new binary may be what the keeper has died of.
        if let Some(binary) = handover.fallback {
            return handover.go_back_to(binary);
        }
        handover.recover(Cause::KeeperDied);
        handover.execute(OWN_BINARY.as_ref())
    }

    /// Has the keeper execute `next`, whose first server kills this one. It blocks, as the state
    /// must not change meanwhile. If no such server comes, it returns, and has no keeper.
    pub fn hand_over_to(&self, next: &OwnedFd) -> Result<Infallible> {
        let (fallback, server) = (File::open(OWN_BINARY)?, Identity::of(Pid::this())?);
        saved::commit();
        let (next, fallback) = (next.as_raw_fd(), fallback.as_raw_fd());
        self.handover.link.tell(&Note::Upgrade { next, fallback, server })?;
        self.ring();
        crash::point("upgrade-standing-by");

        // Twice, as the keeper may have forked just before it died.
        let group = || self.handover.shim.group().unwrap_or_default().into_iter();
        let others = || group().chain(group()).filter(|it| *it != server);
        let start = Instant::now();
        while start.elapsed() < 2 * UPGRADE_TIMEOUT && (self.has_keeper() || others().count() > 0) {
            sleep(Duration::from_millis(5));
        }
        while let Some(other) = others().next() {
            let _ = kill(Pid::from_raw(other.pid), SIGKILL);
            sleep(Duration::from_millis(5));
        }
        table::keep_across_exec(false)?;
        fail!("the new binary did not take over")
    }

    fn ring(&self) {
        if self.has_keeper() {
            let _ = kill(self.keeper, DOORBELL);
        }
    }
}

fn set_oom_score(score: i32) -> Result<()> {
    fs::write(OOM_SCORE, score.to_string()).context("set the shim's OOM score")
}
