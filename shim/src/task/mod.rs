//! A task: one container, its init and its execs, from Create to Delete.
//!
//! [`state`] decides what each call and each exit leads to. The rest carries that out.

mod abandon;
pub mod caller;
mod create;
mod delete;
pub mod events;
mod exec;
mod exit;
pub mod host;
mod lifecycle;
mod process;
mod reaper;
mod resume;
pub mod shared;
mod start;
pub mod state;
#[cfg(test)]
mod state_tests;

use std::cell::{OnceCell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use nix::unistd::Pid;
use runtime_spec::Confinement;
use runtime_spec::resources::Resources;
use tokio::sync::Mutex;

pub use self::create::Request;
use self::events::Event;
use self::lifecycle::Lifecycle;
use self::process::Process;
use self::shared::Shared;
use self::state::{Action, Change, INIT, Notice, Status};
use crate::base::error::{Context, Error, Kind, Result};
use crate::base::names;
use crate::child::{self, Helper};
use crate::cleanup::record::{Exit, Record, RecordFile};
use crate::engine;
use crate::saved::{self, Saved};
use crate::stdio::Targets;

/// For building a container or an exec, hooks included. kubelet gives up at two minutes.
const BUILD_TIMEOUT: Duration = Duration::from_secs(100);
const FREEZE_TIMEOUT: Duration = Duration::from_secs(10);
const UPDATE_TIMEOUT: Duration = Duration::from_secs(40);

pub struct Task {
    /// As it was at Create, without the hooks, which can be large.
    pub record: Rc<Record>,
    pub init: Rc<Process>,
    execs: RefCell<BTreeMap<String, Rc<Process>>>,
    lifecycle: Rc<Lifecycle>,
    shared: Rc<Shared>,
    file: RecordFile,
    built: Saved<create::Built>,
    /// From the first exec's builder, for the later ones. It is not saved: another server may be
    /// another release's, which compiles another filter.
    confinement: OnceCell<Confinement>,
    /// Pause, Resume and Update take turns at the cgroup. No other call waits for it.
    cgroup_turn: Mutex<()>,
}

impl Task {
    /// Init, for an empty `exec_id`.
    pub fn process(&self, exec_id: &str) -> Result<Rc<Process>> {
        self.lifecycle.state().process(exec_id)?;
        Ok(self.execs.borrow().get(exec_id).unwrap_or(&self.init).clone())
    }

    pub fn describe(&self, exec_id: &str) -> Result<(Status, Targets)> {
        let state = self.lifecycle.state();
        state.process(exec_id).map(|it| (state.status(&it.progress), it.targets.clone()))
    }

    fn processes(&self) -> Vec<Rc<Process>> {
        self.execs.borrow().values().chain([&self.init]).cloned().collect()
    }

    /// For the log.
    fn name_of(&self, process: &Process) -> String {
        match process.id.as_str() {
            INIT => self.record.id.clone(),
            exec => format!("{}: exec {exec}", self.record.id),
        }
    }

    /// One line for each process.
    fn log_state(&self) {
        let state = self.lifecycle.state();
        let execs = state.execs.iter().map(|(id, exec)| (format!("exec {id}"), exec));
        for (name, it) in [("init".to_owned(), &state.init)].into_iter().chain(execs) {
            let (stage, pid) = (it.progress.stage, it.progress.pid.unwrap_or(0));
            log::info!("{}: {name} has pid {pid}, and is {stage:?}", self.record.id);
        }
    }

    /// Every process in the container, each with its exec id if it has one. Never empty:
    /// containerd would take that for a leak, and discard the exit status.
    pub fn pids(&self) -> Result<Vec<(Pid, Option<String>)>> {
        let mut pids = self.current_record().pids()?;
        if pids.is_empty() {
            pids.extend(self.init.pid());
        }
        let state = self.lifecycle.state();
        let live = state.execs.iter().filter(|(_, exec)| exec.progress.exit.is_none());
        let names: BTreeMap<_, _> =
            live.filter_map(|(id, it)| Some((it.progress.pid?, id))).collect();
        Ok(pids
            .into_iter()
            .map(|pid| (pid, names.get(&pid.as_raw()).map(|id| (*id).clone())))
            .collect())
    }

    pub fn kill(&self, exec_id: &str, signal: u32, all: bool) -> Result<()> {
        let process = self.process(exec_id)?;
        let signal = i32::try_from(signal).ok().filter(|signal| *signal <= libc::SIGRTMAX());
        let signal = signal.ok_or_else(|| Error::new(Kind::Invalid, "no such signal"))?;
        self.change(&process, Change::Kill { signal, all }).map(drop)
    }

    pub fn close_input(&self, exec_id: &str) -> Result<()> {
        let process = self.process(exec_id)?;
        if let Some(io) = process.io.get() {
            io.close_input();
        }
        self.change(&process, Change::CloseInput).map(drop)
    }

    pub async fn pause(&self) -> Result<()> {
        self.lifecycle.state().step(INIT, &Change::Pause)?;
        let (mut turn, cgroup) = (None, &self.record.cgroup);
        let freeze = async {
            let waited = self.cgroup_turn.lock().await;
            self.lifecycle.state().step(INIT, &Change::Pause)?;
            turn = Some(waited);
            let freezer = || Helper::new(c"shim:pause").call(|| cgroup.freeze(FREEZE_TIMEOUT));
            child::persist(async || freezer()?.answer::<()>(FREEZE_TIMEOUT * 2).await).await
        };
        let frozen = self.while_alive(freeze).await.unwrap_or(Ok(()));
        let paused = frozen.and_then(|()| self.change(&self.init, Change::Pause));
        if paused.is_err() && turn.is_some() {
            // The freeze may have overtaken a SIGKILL, and on v1 would hold it back.
            cgroup.thaw().or_warn("undo a pause");
        }
        paused.map(drop)
    }

    pub async fn resume(&self) -> Result<()> {
        let _turn = self.while_alive(self.cgroup_turn.lock()).await;
        self.lifecycle.state().step(INIT, &Change::Resume)?;
        self.record.cgroup.thaw()?;
        self.change(&self.init, Change::Resume).map(drop)
    }

    /// `resources` is OCI JSON.
    pub async fn update(&self, resources: &[u8]) -> Result<()> {
        self.init.live_handle()?;
        let update = async {
            let _turn = self.cgroup_turn.lock().await;
            let work = || {
                let (Record { id, cgroup, .. }, resources) =
                    (&*self.record, Resources::parse(resources)?);
                cgroup.warn_of_ignored(id, &resources);
                cgroup.update(&resources)
            };
            let helper = || Helper::new(c"shim:update").call(work);
            child::persist(async || helper()?.answer(UPDATE_TIMEOUT).await).await
        };
        let updated = self.while_alive(update).await.ok_or_else(state::finished)?;
        updated.context("update the resources")
    }

    /// Gives up `work`, and so kills its helper, once init is killed or has ended.
    async fn while_alive<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            _ = self.init.view.until(|it| it.is_being_killed || it.exit.is_some()) => None,
            result = work => Some(result),
        }
    }

    /// Puts a change to the table, and does what that says.
    fn change(&self, process: &Process, change: Change) -> Result<Action> {
        let action = self.lifecycle.apply(&process.id, &change)?;
        if !matches!(action, Action::Nothing | Action::Remove | Action::Publish(_)) {
            // A signal cannot be taken back, so the next server has to know the reason for it.
            saved::commit();
        }
        match action {
            Action::Nothing | Action::Remove => {}
            Action::Publish(notice) => self.publish_notice(process, notice),
            Action::Signal(signal) => process.signal(signal)?,
            Action::SignalCgroup(signal) => self.record.cgroup.signal(signal)?,
            Action::KillExec => process.kill_group(),
            Action::KillTask => {
                // By itself too, since a privileged init can leave its cgroup.
                let _ = self.init.signal(libc::SIGKILL);
                self.kill_cgroup();
            }
        }
        Ok(action)
    }

    /// For what the shim itself has found, where a refusal only means that it came second.
    fn note(&self, process: &Process, change: Change) {
        let _ = self.change(process, change).inspect_err(|error| log::debug!("{error}"));
    }

    fn kill_everything(&self) {
        self.note(&self.init, Change::Kill { signal: libc::SIGKILL, all: true });
    }

    fn publish_notice(&self, process: &Process, notice: Notice) {
        let (pid, exec_id) = (process.view.now().pid, process.id.clone());
        let exit = process.exit().unwrap_or_else(Exit::unknown);
        self.publish(match (notice, exec_id == INIT) {
            // Create publishes this, with what it was given.
            (Notice::Created, true) => return,
            (Notice::Created, false) => Event::ExecAdded { exec_id },
            (Notice::Started, true) => Event::Started { pid },
            (Notice::Started, false) => Event::ExecStarted { exec_id, pid },
            (Notice::Paused, _) => Event::Paused,
            (Notice::Resumed, _) => Event::Resumed,
            (Notice::Exited, true) => Event::Exited { id: self.record.id.clone(), pid, exit },
            (Notice::Exited, false) => Event::Exited { id: exec_id, pid, exit },
            (Notice::Deleted, _) => Event::Deleted { pid, exit },
        });
    }

    fn publish(&self, event: Event) {
        if !self.init.view.now().is_silenced {
            self.shared.events.push(&self.record.id, event);
        }
    }

    fn container<'a>(&'a self, annotations: &'a BTreeMap<String, String>) -> engine::Container<'a> {
        let Record { id, bundle, cgroup, .. } = &*self.record;
        engine::Container { id, bundle, annotations, cgroup, options: self.built.get().options }
    }

    /// With what has happened since Create.
    fn current_record(&self) -> Record {
        let now = self.init.view.now();
        Record {
            exit: now.exit,
            has_left_cgroup: now.has_left_cgroup,
            shim_version: names::VERSION.to_owned(),
            server: Some(self.shared.server),
            recoveries: self.shared.recoveries,
            ..Record::clone(&self.record)
        }
    }

    fn update_record(&self) {
        let update = || match self.file.recover()? {
            Some(old) if old.shim == self.shared.identity => {
                self.file.save(&Record { poststop: old.poststop, ..self.current_record() })
            }
            _ => Ok(()),
        };
        update().or_warn(format_args!("{}: update its record", self.record.id));
    }

    fn summary(&self) -> create::PlanSummary {
        self.built.get().summary
    }

    /// containerd gives up on a shim that it cannot reach, has its task torn down, and may use the
    /// names again. From then on, what they name is not ours to touch.
    fn is_superseded(&self) -> bool {
        match self.file.owner() {
            Some(owner) => owner != self.shared.identity,
            None => !self.has_bundle(),
        }
    }

    fn has_bundle(&self) -> bool {
        !matches!(self.record.bundle.try_exists(), Ok(false))
    }

    fn kill_cgroup(&self) {
        if !self.init.view.now().has_left_cgroup && !self.is_superseded() {
            self.record.cgroup.kill().or_warn(format_args!("{}: kill its cgroup", self.record.id));
        }
    }
}
