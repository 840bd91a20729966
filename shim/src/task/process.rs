//! One process of a task: its stage, its handle and its streams.

use std::cell::{Cell, OnceCell, RefCell};
use std::os::fd::AsFd;
use std::rc::Rc;
use std::time::Duration;

use nix::unistd::Pid;
use tokio::sync::{oneshot, watch};
use tokio::time::timeout;

use super::reaper::Reaper;
use super::record::Exit;
use crate::child::{Channel, Child, readable};
use crate::engine::Parked;
use crate::error::{Error, Kind, Result, fail};
use crate::stdio::{Io, Prepared, Targets};
use crate::sys::pidfd::Pidfd;

/// How long Start waits to see the `execve` through. A slower one goes on by itself.
const EXECVE_PATIENCE: Duration = Duration::from_secs(2);

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Stage {
    Created,
    /// An exit is held back during this stage, so that it is never reported before the start.
    Starting,
    Running,
    Stopped(Exit),
}

pub struct Process {
    pub targets: Targets,
    /// An exec's OCI JSON, until it is started.
    pub(super) spec: RefCell<Vec<u8>>,
    /// The helper that waits to build an exec.
    pub(super) builder: RefCell<Option<Child>>,
    stage: watch::Sender<Stage>,
    handle: OnceCell<Pidfd>,
    parked: RefCell<Option<Channel>>,
    io: OnceCell<Io>,
    input_closed: Cell<bool>,
    /// The signal that a parked process was ended for.
    ended_for: Cell<Option<i32>>,
}

impl Process {
    pub(super) fn new(targets: Targets, spec: Vec<u8>) -> Rc<Self> {
        Rc::new(Self {
            targets,
            spec: spec.into(),
            builder: RefCell::default(),
            stage: watch::Sender::new(Stage::Created),
            handle: OnceCell::new(),
            parked: RefCell::default(),
            io: OnceCell::new(),
            input_closed: Cell::default(),
            ended_for: Cell::default(),
        })
    }

    /// Takes charge of what the engine has made. The receiver gets its exit.
    pub(super) fn adopt(
        &self,
        parked: Parked,
        io: Prepared,
        reaper: &Reaper,
    ) -> Result<oneshot::Receiver<Exit>> {
        // There is no await between this check and the watch, so the reaper cannot come between.
        if !parked.process.get().is_unreaped() {
            fail!("the process was killed while it was being set up");
        }
        let io = io.connect(parked.console)?;
        if self.input_closed.get() {
            io.close_input();
        }
        self.io.get_or_init(|| io);
        self.parked.replace(Some(parked.start));
        Ok(reaper.watch(self.handle.get_or_init(|| parked.process.disarm()).pid))
    }

    /// Lets the parked process run its program. The channel closes when it does.
    pub(super) fn release(&self) -> Result<Channel> {
        let channel =
            self.parked.take().ok_or_else(|| Error::failed("the process is not parked"))?;
        channel.send(&(), &[]).map(|()| channel)
    }

    /// The same, and waits for that. `hooks_limit` is for a process that runs hooks first.
    pub(super) async fn run(&self, hooks_limit: Option<Duration>) -> Result<()> {
        let channel = self.release()?;
        match timeout(hooks_limit.unwrap_or(EXECVE_PATIENCE), readable(channel.as_fd())).await {
            Ok(ready) => ready.and_then(|()| channel.receive::<()>()).map(drop),
            Err(_) if hooks_limit.is_some() => fail!("the startContainer hooks did not finish"),
            Err(_) => Ok(()),
        }
    }

    pub(super) fn was_never_released(&self) -> bool {
        self.parked.borrow().is_some()
    }

    pub fn stage(&self) -> Stage {
        *self.stage.borrow()
    }

    pub(super) fn set_stage(&self, stage: Stage) {
        // Stopped is final.
        if self.exit().is_none() {
            self.stage.send_replace(stage);
        }
    }

    pub fn pid(&self) -> Option<Pid> {
        self.handle.get().map(|handle| handle.pid)
    }

    pub fn exit(&self) -> Option<Exit> {
        if let Stage::Stopped(exit) = self.stage() { Some(exit) } else { None }
    }

    /// Returns once it is being started, or has been deleted.
    pub(super) async fn taken_up(&self) {
        let _ = self.stage.subscribe().wait_for(|stage| *stage != Stage::Created).await;
    }

    pub async fn stopped(&self) -> Exit {
        let mut stages = self.stage.subscribe();
        loop {
            if let Some(exit) = self.exit() {
                return exit;
            }
            let _ = stages.changed().await;
        }
    }

    /// Waits for what the reaper reports, and then for any Start to finish.
    pub(super) async fn ended(&self, reaped: oneshot::Receiver<Exit>) -> Exit {
        let mut exit = reaped.await.unwrap_or_else(|_| Exit::unknown());
        if let Some(signal) = self.ended_for.get() {
            exit.status = 128 + signal.unsigned_abs();
        }
        self.end_streams();
        let _ = self.stage.subscribe().wait_for(|stage| *stage != Stage::Starting).await;
        exit
    }

    pub(super) fn end_streams(&self) {
        self.io.get().iter().for_each(|io| io.process_ended());
    }

    pub(super) async fn output_passed_on(&self) {
        if let Some(io) = self.io.get() {
            io.output_passed_on().await;
        }
    }

    /// True from its fork until it is reaped, which is earlier than [`Stage::Stopped`].
    pub fn is_alive(&self) -> bool {
        self.require_alive().is_ok()
    }

    /// The two errors differ in kind, and containerd depends on both.
    pub(super) fn require_alive(&self) -> Result<Pid> {
        self.live_handle().map(|handle| handle.pid)
    }

    pub(super) fn live_handle(&self) -> Result<&Pidfd> {
        match self.handle.get() {
            None if self.exit().is_none() => {
                Err(Error::new(Kind::WrongState, "process not created"))
            }
            Some(handle) if self.exit().is_none() && handle.is_unreaped() => Ok(handle),
            _ => Err(Error::new(Kind::NotFound, "process already finished")),
        }
    }

    pub(super) fn signal(&self, mut signal: i32) -> Result<()> {
        // A parked PID 1 has no handlers, so the kernel would drop these.
        let asks_to_end =
            [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM].contains(&signal);
        if asks_to_end && self.stage() == Stage::Created {
            self.ended_for.set(Some(std::mem::replace(&mut signal, libc::SIGKILL)));
        }
        Ok(self.live_handle()?.signal(signal)?)
    }

    pub(super) fn kill_group(&self) {
        self.handle.get().iter().for_each(|handle| handle.kill_group());
    }

    pub fn close_input(&self) {
        self.input_closed.set(true);
        self.io.get().iter().for_each(|io| io.close_input());
    }

    pub fn resize(&self, rows: u16, columns: u16) -> Result<()> {
        self.io.get().map_or(Ok(()), |io| io.resize(rows, columns))
    }

    /// Releases whoever still waits for it, and closes its streams.
    pub(super) async fn close(&self, limit: Duration) -> Exit {
        self.set_stage(Stage::Stopped(Exit::unknown()));
        self.builder.take();
        if let Some(io) = self.io.get() {
            io.close(limit).await;
        }
        self.stopped().await
    }
}
