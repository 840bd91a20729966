//! The shim's side of a [copier](super::copier): it holds every descriptor, passes on what the task
//! wants, and starts another copier if that one dies. The copier outlives a server's death.

use std::future::pending;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use serde::{Deserialize, Serialize};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::watch;
use tokio::time::sleep;

use super::copier::{self, Lanes, Order, Report};
use super::lane::{self, Kind};
use crate::base::crash;
use crate::base::error::{Context, Error, Result};
use crate::child::{Channel, readable_within};
use crate::linux::identity::BinaryId;
use crate::saved::{self, Kept, Savable, Saved};
use crate::sys;
use crate::sys::pidfd::Pidfd;

const RETRY: Duration = Duration::from_millis(200);

pub(super) struct Custody {
    pub held: Saved<Streams>,
    wished: watch::Sender<()>,
    /// Whether the first copier has started. It also fires when a lane leaves.
    pub outcome: watch::Sender<Option<Result<()>>>,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Streams {
    /// The process's, for the log.
    pub name: String,
    /// Those of standard output and error.
    pub fifos: [Option<PathBuf>; 2],
    /// A lane leaves when it has ended.
    pub lanes: Lanes,
    /// While the shim is a writer too, a client that leaves or restarts is no end of input.
    pub input_writer: Option<Kept>,
    /// The master of the process's terminal.
    pub console: Option<Kept>,
    /// A process may close its terminal and open it again. Meanwhile the master would end.
    pub terminal: Option<Kept>,
    pub wish: Wish,
    pub had_reader: bool,
    pub copier: Option<Rc<Copier>>,
}

impl Savable for Streams {
    const KIND: &str = "streams";
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Wish {
    /// The process exists, and is saved.
    pub begin: bool,
    /// The process has ended, so the streams last only as long as its output.
    pub has_ended: bool,
    /// Or as long as that has its reader.
    pub follows_reader: bool,
    pub finish: bool,
    pub swallow_for: Option<Duration>,
    pub close: bool,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Copier {
    process: Kept<Pidfd>,
    channel: Kept<Channel>,
    binary: Option<BinaryId>,
}

impl Custody {
    pub fn new(held: Saved<Streams>) -> Rc<Self> {
        let outcome = held.get().wish.begin.then_some(Ok(()));
        Rc::new(Self { held, wished: watch::Sender::new(()), outcome: watch::Sender::new(outcome) })
    }

    pub fn wish(&self, change: impl FnOnce(&mut Wish)) {
        let mut wish = self.held.get().wish;
        change(&mut wish);
        if wish != self.held.get().wish {
            self.held.update(|held| held.wish = wish);
            self.wished.send_replace(());
        }
    }

    pub fn is_flowing(&self, index: usize) -> bool {
        self.held.get().lanes[index].is_some()
    }

    pub fn has_output(&self) -> bool {
        self.is_flowing(1) || self.is_flowing(2)
    }

    /// A reader that has been seen can leave. Any other may yet come.
    pub fn look_for_reader(&self) {
        if !self.held.get().had_reader && self.has_reader() == Some(true) {
            self.held.update(|held| held.had_reader = true);
        }
    }

    /// `None` if no output goes to a fifo.
    pub fn has_reader(&self) -> Option<bool> {
        self.with_fifo(lane::has_reader)
    }

    /// Returns once every descriptor is closed.
    pub async fn keep_copying(self: Rc<Self>) {
        let mut failures = 0;
        while let Err(error) = self.serve(&mut failures).await {
            let copier = self.held.update(|held| held.copier.take());
            if let Some(copier) = &copier {
                copier.process.kill_group();
            }
            if self.outcome.borrow().is_none() && !(error.is_helper_lost() && failures < 2) {
                // No process has the pipes yet, so none is locked.
                self.let_go();
                self.outcome.send_replace(Some(Err(error)));
                return;
            }
            if self.held.get().wish.close {
                // The client's ends cannot be locked, and it may be waiting for them to close.
                let close = |lane: &mut lane::Lane| lane.to = None;
                self.held.update(|held| held.lanes[1..].iter_mut().flatten().for_each(close));
            }
            failures += 1;
            if failures > 1 {
                sleep(RETRY * failures.min(10)).await;
            } else if copier.is_none_or(|copier| copier.binary == BinaryId::own()) {
                log::warn!("{}: its streams wait for a new copier: {error}", self.held.get().name);
            }
        }
    }

    async fn serve(&self, failures: &mut u32) -> Result<()> {
        let copier = self.copier()?;
        let order = |order| copier.channel.send(&order, &[]).map_err(|_| lost());
        let alarm = sys::io::watch_borrowed(copier.channel.as_fd(), Interest::READABLE)?;
        let (mut wishes, mut told) = (self.wished.subscribe(), Wish::default());
        let mut has_closed_input = false;
        loop {
            let wish = self.held.get().wish;
            let closes_input = !self.is_flowing(0) && !has_closed_input;
            if wish != told || closes_input && wish.begin {
                saved::commit();
            }
            if wish.begin && !told.begin {
                crash::point("copier-saved");
                order(Order::Begin)?;
            }
            if wish.begin && closes_input {
                has_closed_input = true;
                order(Order::CloseInput)?;
            }
            if let Some(time) = wish.swallow_for.filter(|_| told.swallow_for.is_none()) {
                order(Order::SwallowFor(time))?;
            }
            if wish.finish && !told.finish {
                order(Order::Finish)?;
            }
            told = wish;
            if wish.close || !self.has_output() && (wish.has_ended || !self.is_flowing(0)) {
                break;
            }
            tokio::select! {
                biased;
                report = next_report(&copier, &alarm) => self.take_report(&copier, report?)?,
                _ = wishes.changed() => continue,
                () = self.reader_leaves(), if wish.follows_reader => break,
            };
            // A copier that fails as soon as it is ready must not be started in a tight loop.
            *failures = (*failures).min(1);
        }
        // It then leaves by itself, once it has passed on what it can.
        let has_work = told.swallow_for.is_some() || told.finish && self.has_output();
        self.let_go();
        if !has_work {
            copier.process.kill_group();
        }
        Ok(())
    }

    /// The one that there is, or a new one.
    fn copier(&self) -> Result<Rc<Copier>> {
        if let Some(copier) = &self.held.get().copier {
            // An upgrade must leave no old code running. Its end is then noticed like any other.
            if copier.binary != BinaryId::own() {
                copier.process.kill_group();
            }
            return Ok(copier.clone());
        }
        let spawned = copier::spawn(&self.held.get().name, &self.held.get().lanes);
        let spawned = spawned?;
        // One that has stopped taking orders must not stop the server.
        fcntl(&spawned.channel, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        let (process, channel) = spawned.release();
        let (process, channel) = (Kept::new(process), Kept::new(channel));
        let copier = Rc::new(Copier { process, channel, binary: BinaryId::own() });
        self.held.update(|held| held.copier = Some(copier.clone()));
        Ok(copier)
    }

    /// It leaves the channel only once it is saved.
    fn take_report(&self, copier: &Copier, report: Report) -> Result<()> {
        if let Report::Ended(index) = report {
            self.held.update(|held| {
                held.lanes.get_mut(index).map(Option::take);
                // A terminal has no end of input but a hang-up, which closing its master gives.
                held.wish.finish |= index == 0 && held.console.is_some();
            });
            saved::commit();
            crash::point("copier-reported");
        }
        self.outcome.send_modify(|outcome| _ = outcome.get_or_insert(Ok(())));
        copier.channel.receive::<Report>().map(drop)
    }

    fn let_go(&self) {
        self.held.update(|held| {
            (held.lanes, held.console, held.copier) = Default::default();
        });
        saved::commit();
        self.outcome.send_modify(|outcome| _ = outcome.get_or_insert(Ok(())));
    }

    async fn reader_leaves(&self) {
        let watch = |fifo: &OwnedFd| sys::io::watch(fifo.try_clone()?, Interest::ERROR);
        let fifo = self.with_fifo(watch).filter(|_| self.held.get().had_reader);
        match fifo.and_then(|fifo| fifo.or_warn("watch a reader")) {
            Some(fifo) if fifo.ready(Interest::ERROR).await.is_ok() => {}
            _ => pending().await,
        }
    }

    fn with_fifo<T>(&self, look: impl Fn(&OwnedFd) -> T) -> Option<T> {
        let held = self.held.get();
        let lane = held.lanes.iter().flatten().find(|lane| lane.kind == Kind::ToFifo)?;
        lane.to.as_deref().map(look)
    }
}

/// It takes no new descriptor, as there may be none to spare.
async fn next_report(copier: &Copier, alarm: &AsyncFd<BorrowedFd<'_>>) -> Result<Report> {
    loop {
        let mut ready = alarm.readable().await?;
        if readable_within(alarm.as_fd(), Duration::ZERO)? {
            return copier.channel.peek()?.ok_or_else(lost);
        }
        ready.clear_ready();
    }
}

fn lost() -> Error {
    Error::helper_lost("it was killed")
}
