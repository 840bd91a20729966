//! One stream's way from a descriptor to another. The shim only watches the source.
//!
//! A container can hold a pipe's lock for as long as it likes, by a `splice` or `sendfile` from
//! something silent. Every call on that pipe but `poll` then blocks, and no signal ends the wait. So
//! a helper does the copying. It comes when there is something to copy, and leaves when that stops.

use std::fs::File;
use std::os::fd::AsFd;
use std::rc::Rc;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::SigSet;
use tokio::time::sleep;

use super::pump::{Pump, Stop};
use crate::child::{self, Child, Helper, readable};
use crate::error::{Context, Result};

/// Each helper stays longer than the last. So a greeting keeps none, and a steady log costs no forks.
const FIRST_PATIENCE: Duration = Duration::from_millis(25);
const MOST_PATIENCE: Duration = Duration::from_secs(10);
/// After a helper that could not be started, or was killed.
pub(super) const RETRY: Duration = Duration::from_millis(200);
const DISCARD_PAUSE: Duration = Duration::from_millis(50);

/// Its futures can be dropped at any point without losing a byte.
pub(super) struct Relay {
    from: Rc<File>,
    /// Without a destination, or once it is broken, the bytes are dropped.
    to: Option<Rc<File>>,
    helper: Option<Child>,
    patience: Duration,
    pause: Duration,
    at_end: bool,
}

impl Relay {
    pub fn new(from: Rc<File>, to: Option<Rc<File>>) -> Self {
        let (patience, pause) = (FIRST_PATIENCE, Duration::ZERO);
        Self { from, to, helper: None, patience, pause, at_end: false }
    }

    /// Swallows the source, slowly enough that its writers cannot keep the host busy.
    pub fn discarding(from: Rc<File>) -> Self {
        Self { pause: DISCARD_PAUSE, ..Self::new(from, None) }
    }

    pub fn is_at_end(&self) -> bool {
        self.at_end
    }

    /// Until the source ends.
    pub async fn run(&mut self) {
        while !self.at_end {
            self.one_burst().await;
        }
    }

    /// The same, but it also ends with the destination.
    pub async fn run_while_writable(&mut self) {
        while !self.at_end && self.to.is_some() {
            self.one_burst().await;
        }
    }

    /// Passes on what the source holds now. Once `hurried` gives way, it waits for no reader.
    pub async fn finish(&mut self, hurried: impl AsyncFn()) {
        while self.has_helper().await {
            self.order();
            let hurry = async {
                hurried().await;
                self.order();
                std::future::pending().await
            };
            let answer = tokio::select! {
                answer = self.answer() => answer,
                never = hurry => never,
            };
            // An idle one may have left just before the last bytes came.
            if self.part_with_helper(answer).await != Some(Stop::Idle) {
                return;
            }
        }
    }

    async fn one_burst(&mut self) {
        if self.helper.is_none() && readable(self.from.as_fd()).await.is_err() {
            sleep(RETRY).await;
        }
        if self.has_helper().await {
            let answer = self.answer().await;
            self.part_with_helper(answer).await;
        }
    }

    /// Starts one if there is work for it.
    async fn has_helper(&mut self) -> bool {
        while self.helper.is_none() && self.has_input() {
            self.helper = self.spawn_helper().or_warn("start a relay");
            if self.helper.is_none() {
                sleep(RETRY).await;
            }
        }
        self.helper.is_some()
    }

    fn has_input(&mut self) -> bool {
        let events = || {
            let mut fds = [PollFd::new(self.from.as_fd(), PollFlags::POLLIN)];
            poll(&mut fds, PollTimeout::ZERO).ok().and(fds[0].revents())
        };
        // The kernel looks for input first, so only a second look sees all that came before the end.
        let has_ended = events().is_some_and(|events| events.contains(PollFlags::POLLHUP));
        let has_input = events().is_none_or(|events| events.contains(PollFlags::POLLIN));
        self.at_end |= has_ended && !has_input;
        has_input && !self.at_end
    }

    fn spawn_helper(&self) -> nix::Result<Child> {
        let (from, to) = (self.from.as_fd(), self.to.as_deref().map(File::as_fd));
        Helper::new(c"shim:relay").keep([from].into_iter().chain(to)).spawn(|_, orders| {
            // It can last, and must not be taken for the shim.
            let _ = child::show_as("shim:relay");
            // Neither SIGPIPE nor the SIGTERM of a shutdown may cost what it holds.
            SigSet::all().thread_block()?;
            let pump = Pump { from, to, orders, patience: self.patience, pause: self.pause };
            orders.send(&pump.run()?, &[])
        })
    }

    fn order(&self) {
        // If it has left, its answer says why.
        self.helper.iter().for_each(|helper| drop(helper.channel.send(&(), &[])));
    }

    async fn answer(&self) -> Result<Stop> {
        let Some(helper) = &self.helper else { return Ok(Stop::Idle) };
        Ok(helper.receive(Duration::MAX).await?.0)
    }

    async fn part_with_helper(&mut self, answer: Result<Stop>) -> Option<Stop> {
        self.helper = None;
        self.patience = (self.patience * 4).min(MOST_PATIENCE);
        let stop = answer.or_warn("relay a stream");
        match stop {
            Some(Stop::SourceEnded) => self.at_end = true,
            Some(Stop::DestinationBroke) => self.to = None,
            Some(Stop::Idle | Stop::Finished) => {}
            None => sleep(RETRY).await,
        }
        stop
    }
}
