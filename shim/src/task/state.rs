//! A task and its execs as one value, and the one table of what may happen to them. No I/O.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::caller::Deadline;
use crate::base::error::{Error, Kind, Result};
use crate::cleanup::record::Exit;
use crate::stdio::Targets;

/// The exec id that stands for init.
pub const INIT: &str = "";

#[derive(Debug, Clone, PartialEq)]
pub struct State {
    pub init: Process,
    pub execs: BTreeMap<String, Process>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Process {
    pub targets: Targets,
    pub progress: Progress,
}

/// A process goes through these in order, and may skip some. Only a failed Delete goes back.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Stage {
    /// Init alone: its container is being built.
    #[default]
    Creating,
    Created,
    /// An exit is held back here, so that it is never told before the start.
    Starting,
    Running,
    /// It has exited, and that is yet to be told.
    Ending,
    Stopped,
    /// A task is being torn down, or an exec's last output read.
    Deleting,
    Deleted,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Progress {
    pub stage: Stage,
    pub pid: Option<i32>,
    /// Known from [`Stage::Ending`] on, at the latest.
    pub exit: Option<Exit>,
    pub was_started: bool,
    /// It is being killed, or its making is being called off.
    pub is_being_killed: bool,
    /// A Delete is waiting for it.
    pub is_unwanted: bool,
    /// The signal that a parked process was killed for.
    pub ended_for: Option<i32>,
    pub is_input_closed: bool,
    /// That of the call that has added or started an exec.
    pub deadline: Option<Deadline>,
    /// The rest are init's, and hold for the whole task.
    pub is_paused: bool,
    /// Its cgroup has been seen empty since its exit. Whatever is there now is another task's.
    pub has_left_cgroup: bool,
    /// Whoever removes its record from then on has finished that.
    pub has_begun_teardown: bool,
    /// It publishes no more events.
    pub is_silenced: bool,
}

/// What a client asks for, and what the shim finds has happened.
#[derive(Debug, Clone, PartialEq)]
pub enum Change {
    Add {
        targets: Targets,
        deadline: Option<Deadline>,
    },
    /// The process exists, and is parked.
    Built {
        pid: i32,
    },
    Start {
        deadline: Option<Deadline>,
    },
    Started,
    /// With the exit to give an exec, which never ran.
    StartFailed(Exit),
    /// Nobody waits for the Create or Start any more.
    CallerLeft,
    Kill {
        signal: i32,
        all: bool,
    },
    Pause,
    Resume,
    CloseInput,
    Exited(Exit),
    LeftCgroup,
    /// All that must come before the exit's event has.
    Tell,
    /// With the exit to give an exec that was never started.
    Delete(Exit),
    BeginTeardown,
    DeleteFailed,
    TornDown,
    Silence,
}

/// What the shim must then do.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Action {
    Nothing,
    Publish(Notice),
    Signal(i32),
    SignalCgroup(i32),
    /// With its process group, so that a probe that has timed out leaves no children.
    KillExec,
    KillTask,
    /// For a Delete. After any other action it waits for [`Stage::Stopped`], and asks again.
    Remove,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Notice {
    Created,
    Started,
    Paused,
    Resumed,
    Exited,
    Deleted,
}

/// As containerd knows it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Status {
    Created,
    Running,
    Paused,
    Stopped,
}

#[derive(Clone, Copy)]
enum Role {
    Init,
    Exec,
}

impl State {
    pub fn new(targets: Targets) -> Self {
        Self { init: Process { targets, progress: Progress::default() }, execs: BTreeMap::new() }
    }

    /// A change that is refused leaves all as it was.
    pub fn apply(&mut self, id: &str, change: &Change) -> Result<(Progress, Action)> {
        let (progress, action) = self.step(id, change)?;
        match (change, self.execs.get_mut(id)) {
            (Change::Add { targets, .. }, _) => {
                self.execs.insert(id.to_owned(), Process { targets: targets.clone(), progress });
            }
            (_, None) => self.init.progress = progress,
            (_, Some(_)) if progress.stage == Stage::Deleted => drop(self.execs.remove(id)),
            (_, Some(exec)) => exec.progress = progress,
        }
        Ok((progress, action))
    }

    /// The table: where `change` would take the process `id`, or why it cannot.
    #[rustfmt::skip]
    pub fn step(&self, id: &str, change: &Change) -> Result<(Progress, Action)> {
        use Action::*;
        use Change::*;
        use Role::*;
        use Stage::*;

        if let Add { deadline, .. } = *change {
            self.require_free(id).and_then(|()| self.require_open_to_execs())?;
            return Ok((Progress { stage: Created, deadline, ..Progress::default() }, Publish(Notice::Created)));
        }
        let (role, it) = (if id == INIT { Init } else { Exec }, self.process(id)?.progress);
        let (to, being_killed) = (|stage| Progress { stage, ..it }, Progress { is_being_killed: true, ..it });
        let unwanted = Progress { is_unwanted: true, ..being_killed };
        let after_start = if it.exit.is_some() { Ending } else { Running };
        let is_live = it.exit.is_none() && !it.is_being_killed;

        Ok(match (role, it.stage, change) {
            (Init, Creating, &Built { pid }) if is_live => (Progress { pid: Some(pid), ..to(Created) }, Publish(Notice::Created)),
            (Init, Creating, Delete(_) | CallerLeft) => (being_killed, Nothing),
            (Init, Creating | Deleted, _) => return Err(Error::new(Kind::NotFound, "container not created")),

            (Init, Created, Start { .. }) if is_live => (to(Starting), Nothing),
            (Init, _, Start { .. }) => return Err(self.wrong_state("start")),
            (Exec, Created, &Start { deadline }) => (Progress { deadline: deadline.or(it.deadline), ..to(Starting) }, Nothing),
            (Exec, _, Start { .. }) => return Err(Error::new(Kind::WrongState, "cannot start a process twice")),
            (Exec, Starting, &Built { pid }) if is_live && it.pid.is_none() => {
                self.require_open_to_execs()?;
                (Progress { pid: Some(pid), ..it }, Nothing)
            }
            (_, Starting, Started) if it.pid.is_some() => (Progress { was_started: true, ..to(after_start) }, Publish(Notice::Started)),
            (Init, Starting, StartFailed(_)) => (Progress { stage: after_start, ..being_killed }, KillTask),
            (Exec, Starting, &StartFailed(exit)) if it.pid.is_none() => (Progress { exit: Some(exit), ..to(Stopped) }, Nothing),
            // Its client would never learn of the process. Init's client finds it by State.
            (Exec, Starting, CallerLeft) => (being_killed, KillExec),
            (_, _, CallerLeft) => (it, Nothing),

            // containerd depends on the kind of each of these two errors.
            (Exec, Created, Kill { .. }) => return Err(Error::new(Kind::WrongState, "process not created")),
            // As under runc. Clients sweep a stopped task this way before they delete it.
            (Init, _, Kill { all: true, .. }) if it.exit.is_some() => (it, Nothing),
            (_, _, Kill { .. }) if it.exit.is_some() => return Err(finished()),
            (Init, _, Kill { signal: libc::SIGKILL, .. }) => (being_killed, KillTask),
            (Exec, _, Kill { signal: libc::SIGKILL, .. }) => (being_killed, KillExec),
            // A parked PID 1 has no handlers, so the kernel would drop the signal.
            (Init, Created, &Kill { signal, .. }) if ends(signal) => (Progress { ended_for: Some(signal), ..being_killed }, KillTask),
            (Exec, Starting, &Kill { signal, .. }) if ends(signal) => (being_killed, KillExec),
            (Exec, Starting, Kill { .. }) => return Err(Error::new(Kind::WrongState, "process not created")),
            (Init, Starting | Running, &Kill { signal, all: true }) => (it, SignalCgroup(signal)),
            (_, _, &Kill { signal, .. }) => (it, Signal(signal)),

            (Init, Running, Pause) if is_live && !it.is_paused => (Progress { is_paused: true, ..it }, Publish(Notice::Paused)),
            (Init, Running, Resume) if it.is_paused => (Progress { is_paused: false, ..it }, Publish(Notice::Resumed)),
            (_, _, Pause) => return Err(self.wrong_state("pause")),
            (_, _, Resume) => return Err(self.wrong_state("resume")),
            (_, _, CloseInput) => (Progress { is_input_closed: true, ..it }, Nothing),
            (Init, _, Silence) => (Progress { is_silenced: true, ..it }, Nothing),

            (_, Created | Starting | Running, &Exited(exit)) if it.pid.is_some() && it.exit.is_none() => {
                let status = it.ended_for.map_or(exit.status, |signal| 128 + signal.unsigned_abs());
                let stage = if it.stage == Starting { Starting } else { Ending };
                (Progress { exit: Some(Exit { status, ..exit }), ..to(stage) }, Nothing)
            }
            (Init, Ending | Stopped | Deleting, LeftCgroup) => (Progress { has_left_cgroup: true, ..it }, Nothing),
            (Init, Ending, Tell) if !self.has_live_exec() => (to(Stopped), Publish(Notice::Exited)),
            (Exec, Ending, Tell) => (to(Stopped), Publish(Notice::Exited)),

            (Init, Created | Starting, Delete(_)) => (unwanted, KillTask),
            (Exec, Starting, Delete(_)) => (unwanted, KillExec),
            (_, Running, Delete(_)) if !it.is_being_killed => return Err(Error::new(Kind::WrongState, "cannot delete a running process")),
            // A Pause that was called off may have frozen it after all.
            (Init, Running, Delete(_)) => (unwanted, KillTask),
            (_, Running | Ending | Deleting, Delete(_)) => (unwanted, Nothing),
            (Init, Stopped, Delete(_)) => (to(Deleting), Remove),
            (Exec, Created | Stopped, &Delete(exit)) => (Progress { exit: it.exit.or(Some(exit)), ..to(Deleting) }, Remove),
            (Init, Deleting, BeginTeardown) => (Progress { has_begun_teardown: true, ..it }, Nothing),
            (_, Deleting, DeleteFailed) => (to(Stopped), Nothing),
            (Init, Deleting, TornDown) => (to(Deleted), Publish(Notice::Deleted)),
            (Exec, Deleting, TornDown) => (to(Deleted), Nothing),

            _ if !is_live => return Err(finished()),
            (_, stage, _) => return Err(Error::failed(format_args!("{change:?} cannot happen in the stage {stage:?}"))),
        })
    }

    pub fn process(&self, id: &str) -> Result<&Process> {
        let missing = || Error::new(Kind::NotFound, format_args!("process does not exist {id}"));
        if id == INIT { Ok(&self.init) } else { self.execs.get(id).ok_or_else(missing) }
    }

    pub fn status(&self, it: &Progress) -> Status {
        match it.stage {
            Stage::Stopped | Stage::Deleting | Stage::Deleted => Status::Stopped,
            _ if self.init.progress.is_paused => Status::Paused,
            _ if it.was_started || it.stage == Stage::Running => Status::Running,
            _ => Status::Created,
        }
    }

    pub fn require_open_to_execs(&self) -> Result<()> {
        let init = &self.init.progress;
        match init.pid.is_some() && init.exit.is_none() && !init.is_being_killed && !init.is_paused
        {
            true => Ok(()),
            false => Err(self.wrong_state("exec")),
        }
    }

    fn require_free(&self, id: &str) -> Result<()> {
        match self.process(id) {
            Ok(_) => Err(Error::new(Kind::Exists, format_args!("id {id} already exists"))),
            Err(_) => Ok(()),
        }
    }

    /// One whose exit is still to be told.
    fn has_live_exec(&self) -> bool {
        self.execs
            .values()
            .any(|exec| exec.progress.pid.is_some() && exec.progress.stage < Stage::Stopped)
    }

    fn wrong_state(&self, action: &str) -> Error {
        let init = &self.init.progress;
        let is_over = init.exit.is_some() || init.is_being_killed;
        let status = if is_over { Status::Stopped } else { self.status(init) };
        let status = format!("{status:?}").to_lowercase();
        Error::new(Kind::WrongState, format_args!("cannot {action} in a {status} state"))
    }
}

pub(super) fn finished() -> Error {
    Error::new(Kind::NotFound, "process already finished")
}

/// Whether a client means the process to end by it.
fn ends(signal: i32) -> bool {
    [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM].contains(&signal)
}
