//! One stream's way from a descriptor to another. The shim only watches the source.
//!
//! A container can hold a pipe's lock for as long as it likes, by a `splice` or `sendfile` from
//! something silent. To read, write, measure or finally close that pipe then blocks, and no signal
//! ends the wait. So a helper copies. It comes when there is input, and leaves when that stops.

use std::fs::File;
use std::future::pending;
use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;
use std::time::Duration;

use futures_util::FutureExt;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::SigSet;
use tokio::sync::Mutex;
use tokio::time::sleep;

use super::pump::{Pump, Stop};
use crate::child::{self, Child, Helper, readable};
use crate::error::{Context, Result};

/// Each helper waits longer for input than the last. So a container that writes only as it starts
/// keeps no helper, and one that writes steadily causes no forks.
const FIRST_PATIENCE: Duration = Duration::from_millis(25);
const MOST_PATIENCE: Duration = Duration::from_secs(10);
/// After a helper that could not be started, or was killed.
const RETRY: Duration = Duration::from_millis(200);
const TURN_LENGTH: Duration = Duration::from_millis(200);

/// Its futures can be dropped at any point without losing a byte.
pub(super) struct Relay {
    from: Rc<File>,
    /// Without a destination, or once it is broken, the bytes are dropped.
    to: Option<Rc<File>>,
    helper: Option<Child>,
    patience: Duration,
    at_end: bool,
}

impl Relay {
    pub fn new(from: Rc<File>, to: Option<Rc<File>>) -> Self {
        Self { from, to, helper: None, patience: FIRST_PATIENCE, at_end: false }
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

    /// Passes on what the source holds now. Once `hurried` returns, it waits for no reader.
    pub async fn finish(&mut self, hurried: impl AsyncFn()) {
        while let Some(helper) = self.helper_for_input().await {
            // If it has left, its answer says why.
            let order = || drop(helper.channel.send(&(), &[]));
            order();
            let hurry = async {
                hurried().await;
                order();
                pending().await
            };
            let answer = tokio::select! {
                answer = helper.receive(Duration::MAX) => answer,
                never = hurry => never,
            };
            // An idle one may have left just before the last bytes came.
            if self.part_with_helper(answer).await != Stop::Idle {
                return;
            }
        }
    }

    pub fn disconnect(&mut self) {
        self.to = None;
    }

    /// Swallows the rest. Streams take turns, so however many there are, they cost the host little.
    pub async fn discard(mut self) {
        static TURN: Mutex<()> = Mutex::const_new(());
        while !self.at_end {
            self.await_source().await;
            if self.look_for_input() {
                // A turn ends on time, even if its pipe is locked.
                let turn = TURN.lock().await;
                tokio::join!(self.finish(pending), sleep(TURN_LENGTH).map(|()| drop(turn)));
            }
        }
    }

    async fn one_burst(&mut self) {
        if self.helper.is_none() {
            self.await_source().await;
        }
        if let Some(helper) = self.helper_for_input().await {
            let answer = helper.receive(Duration::MAX).await;
            self.part_with_helper(answer).await;
        }
    }

    async fn await_source(&self) {
        if readable(self.from.as_fd()).await.is_err() {
            sleep(RETRY).await;
        }
    }

    /// The one at work, or a new one if there is input.
    async fn helper_for_input(&mut self) -> Option<&Child> {
        if self.helper.is_none() && self.look_for_input() {
            self.helper = Some(keep_trying(|| self.spawn_helper()).await);
        }
        self.helper.as_ref()
    }

    /// Also notes the source's end.
    fn look_for_input(&mut self) -> bool {
        if self.at_end {
            return false;
        }
        let events = || {
            let mut fds = [PollFd::new(self.from.as_fd(), PollFlags::POLLIN)];
            poll(&mut fds, PollTimeout::ZERO).ok().and(fds[0].revents())
        };
        // The kernel looks for input first, so only a second look sees all that came before the end.
        let has_ended = events().is_some_and(|events| events.contains(PollFlags::POLLHUP));
        let has_input = events().is_none_or(|events| events.contains(PollFlags::POLLIN));
        self.at_end = has_ended && !has_input;
        has_input
    }

    fn spawn_helper(&self) -> nix::Result<Child> {
        let (from, to) = (self.from.as_fd(), self.to.as_deref().map(File::as_fd));
        Helper::new(c"shim:relay").keep([from].into_iter().chain(to)).spawn(|_, orders| {
            // It can last, and must not be taken for the shim.
            let _ = child::show_as("shim:relay");
            // Neither SIGPIPE nor the SIGTERM of a shutdown may cost what it holds.
            SigSet::all().thread_block()?;
            let pump = Pump { from, to, orders, patience: self.patience };
            orders.send(&pump.run()?, &[])
        })
    }

    /// One that was killed counts as idle, so that another takes over.
    async fn part_with_helper(&mut self, answer: Result<(Stop, Vec<OwnedFd>)>) -> Stop {
        self.helper = None;
        self.patience = (self.patience * 4).min(MOST_PATIENCE);
        let Some((stop, _)) = answer.or_warn("relay a stream") else {
            sleep(RETRY).await;
            return Stop::Idle;
        };
        match stop {
            Stop::SourceEnded => self.at_end = true,
            Stop::DestinationBroke => self.disconnect(),
            Stop::Idle | Stop::Finished => {}
        }
        stop
    }
}

/// A node that is out of processes must cost a stream only time.
pub(super) async fn keep_trying(spawn: impl Fn() -> nix::Result<Child>) -> Child {
    let mut spawned = spawn().or_warn("a stream has to wait for its helper");
    loop {
        if let Some(helper) = spawned {
            return helper;
        }
        sleep(RETRY).await;
        spawned = spawn().ok();
    }
}
