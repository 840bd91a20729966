//! What the shim holds of one process, beside its [state](super::state): descriptors and helpers.

use std::cell::{Cell, OnceCell};
use std::os::fd::AsFd;
use std::rc::Rc;
use std::time::Duration;

use nix::errno::Errno;
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use super::lifecycle::{Lifecycle, View};
use super::reaper::{Handle, OnExit, Reaper};
use super::state::{Change, Stage, finished};
use crate::base::error::{Error, Result, Tolerate, fail};
use crate::child::{Channel, readable};
use crate::cleanup::record::Exit;
use crate::engine::Parked;
use crate::saved::{self, Kept, Savable, Saved};
use crate::stdio::Io;

/// How long Start waits to see the `execve` through. A slower one goes on by itself.
const EXECVE_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Process {
    /// Empty for init.
    pub(super) id: String,
    pub(super) view: View,
    /// It owns the streams.
    pub(super) held: Saved<Held>,
    pub(super) io: OnceCell<Io>,
    /// An earlier server was starting it, and no call has taken that up yet.
    pub(super) is_interrupted: Cell<bool>,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Held {
    /// An exec's OCI JSON, until the process exists.
    #[serde(with = "hex")]
    pub spec: Vec<u8>,
    pub handle: Option<Handle>,
    /// Until its Start is over.
    pub parked: Option<Rc<Kept<Channel>>>,
    /// It may be running its program.
    pub was_released: bool,
    /// Why init's Start has failed.
    pub failure: Option<Error>,
}

impl Savable for Held {
    const KIND: &str = "handles";
}

impl Process {
    pub(super) fn new(id: &str, view: View, spec: Vec<u8>) -> Rc<Self> {
        let held = Saved::new(view.key, Held { spec, ..Held::default() });
        Self::with(id, view, held, OnceCell::new())
    }

    pub(super) fn restore(id: &str, view: View) -> Result<Rc<Self>> {
        let Some(held) = Saved::<Held>::restore(view.key)? else {
            fail!("the saved state lacks the process {id:?}");
        };
        // A process that is built again gets new streams.
        let exists = held.get().handle.is_some();
        let io = if exists { Io::restore(held.key())? } else { None };
        Ok(Self::with(id, view, held, io.map(OnceCell::from).unwrap_or_default()))
    }

    fn with(id: &str, view: View, held: Saved<Held>, io: OnceCell<Io>) -> Rc<Self> {
        let is_interrupted = Cell::new(view.now().stage == Stage::Starting);
        Rc::new(Self { id: id.to_owned(), view, held, io, is_interrupted })
    }

    /// Takes charge of what the engine has made, if the table agrees.
    pub(super) fn adopt(
        &self,
        Parked { process, start, .. }: Parked,
        io: Io,
        lifecycle: &Rc<Lifecycle>,
        reaper: &Reaper,
    ) -> Result<()> {
        // There is no await between this check and the watch, so the reaper cannot come between.
        if !process.get().is_unreaped() {
            fail!("the process was killed while it was being set up");
        }
        let pid = process.get().pid;
        lifecycle.apply(&self.id, &Change::Built { pid: pid.as_raw() })?;
        if self.view.now().is_input_closed {
            io.close_input();
        }
        self.io.get_or_init(|| io).begin();
        let (handle, parked) = (Kept::new(process.disarm()).into(), Kept::new(start).into());
        let held = Held { handle: Some(handle), parked: Some(parked), ..Held::default() };
        self.held.update(|old| *old = held);
        reaper.watch(pid, self.on_exit(lifecycle));
        Ok(())
    }

    pub(super) fn on_exit(&self, lifecycle: &Rc<Lifecycle>) -> OnExit {
        let (lifecycle, id, view) = (Rc::downgrade(lifecycle), self.id.clone(), self.view.clone());
        Box::new(move |exit| {
            // One that was given up for dead may have left its id to another.
            if let Some(lifecycle) = lifecycle.upgrade().filter(|_| view.now().exit.is_none()) {
                let _ = lifecycle.apply(&id, &Change::Exited(exit));
            }
        })
    }

    /// Lets the parked process run its program. The channel closes when it does.
    ///
    /// It is saved first, so it is never built twice. To be released twice does it no harm.
    pub(super) fn release(&self) -> Result<Rc<Kept<Channel>>> {
        let channel = self.held.get().parked.clone();
        let channel = channel.ok_or_else(|| Error::failed("the process is not parked"))?;
        let is_again = self.held.update(|held| std::mem::replace(&mut held.was_released, true));
        saved::commit();
        crate::base::crash::point("release-saved");
        match channel.send(&(), &[]) {
            Err(error) if !is_again => Err(error),
            _ => Ok(channel),
        }
    }

    /// The same, and waits for that.
    pub(super) async fn run(&self) -> Result<()> {
        let channel = self.release()?;
        match timeout(EXECVE_TIMEOUT, readable(channel.as_fd())).await {
            // An error stays in the channel, where the next server would find it too.
            Ok(Ok(())) => channel.peek::<()>().map(drop),
            _ => Ok(()),
        }
    }

    pub(super) fn unpark(&self) {
        self.held.update(|held| held.parked = None);
    }

    pub fn pid(&self) -> Option<Pid> {
        self.view.now().pid.map(Pid::from_raw)
    }

    /// Once it has been told.
    pub fn exit(&self) -> Option<Exit> {
        let now = self.view.now();
        now.exit.filter(|_| now.stage >= Stage::Stopped)
    }

    /// An exec that was never started has no exit of its own when its task is deleted.
    pub async fn stopped(&self) -> Exit {
        let last = self.view.until(|it| it.stage >= Stage::Stopped).await;
        last.exit.unwrap_or_else(Exit::unknown)
    }

    pub(super) fn live_handle(&self) -> Result<Handle> {
        let is_live = |handle: &Handle| self.view.now().exit.is_none() && handle.is_unreaped();
        self.held.get().handle.clone().filter(is_live).ok_or_else(finished)
    }

    pub(super) fn signal(&self, signal: i32) -> Result<()> {
        self.live_handle()?.signal(signal).tolerate(Errno::ESRCH)?.ok_or_else(finished)
    }

    pub(super) fn kill_group(&self) {
        if let Some(handle) = &self.held.get().handle {
            handle.kill_group();
        }
    }

    pub fn resize(&self, rows: u16, columns: u16) -> Result<()> {
        self.io.get().map_or(Ok(()), |io| io.resize(rows, columns))
    }

    /// Ends its output, and waits for as long as the client keeps reading that.
    pub(super) async fn drain(&self, stall: Duration) {
        if let Some(io) = self.io.get() {
            io.finish();
            io.output_read(stall).await;
        }
    }

    /// `max_wait` is for its logger.
    pub(super) async fn close(&self, max_wait: Duration) {
        if let Some(io) = self.io.get() {
            io.close(max_wait).await;
        }
    }
}
