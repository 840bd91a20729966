//! A task: one container, its init and its execs, from Create to Delete.

mod abandon;
mod create;
pub mod events;
mod exec;
mod exit;
pub mod host;
pub mod leftover;
pub mod process;
pub mod reaper;
pub mod record;
pub mod stuck;
pub mod teardown;
mod unclaimed;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use nix::unistd::Pid;
use runtime_spec::hooks;
use runtime_spec::resources::Resources;
use tokio::sync::{Mutex, watch};

pub use self::create::Request;
use self::events::Event;
use self::host::{Caller, Host};
use self::process::{Process, Stage};
use self::record::{Exit, Record, RecordFile};
use crate::child::Helper;
use crate::error::{Context, Error, Kind, Result};
use crate::{bundle, crash, engine};

/// For building a container or an exec, hooks included. kubelet gives up at two minutes.
const BUILD_LIMIT: Duration = Duration::from_secs(100);
const FREEZE_LIMIT: Duration = Duration::from_secs(10);
const UPDATE_LIMIT: Duration = Duration::from_secs(40);

pub struct Task {
    /// As it was at Create, without the hooks, which can be large.
    pub record: Record,
    pub init: Rc<Process>,
    host: Rc<Host>,
    file: RecordFile,
    options: engine::Options,
    traits: create::Traits,
    execs: RefCell<BTreeMap<String, Rc<Process>>>,
    paused: Cell<bool>,
    /// It publishes no more events.
    is_silenced: Cell<bool>,
    /// Whether SIGKILL has been asked for.
    doomed: watch::Sender<bool>,
    /// Held by the calls that change the task as a whole. No query and no Kill waits for it.
    changing: Mutex<()>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Status {
    Created,
    Running,
    Paused,
    Stopped,
}

impl Task {
    /// Init, for an empty `exec_id`.
    pub fn process(&self, exec_id: &str) -> Result<Rc<Process>> {
        if exec_id.is_empty() {
            return Ok(self.init.clone());
        }
        let missing =
            || Error::new(Kind::NotFound, format_args!("process does not exist {exec_id}"));
        self.execs.borrow().get(exec_id).cloned().ok_or_else(missing)
    }

    pub fn status(&self, process: &Process) -> Status {
        match process.stage() {
            Stage::Stopped(_) => Status::Stopped,
            _ if self.paused.get() => Status::Paused,
            Stage::Created | Stage::Starting => Status::Created,
            Stage::Running => Status::Running,
        }
    }

    /// Every process in the container, each with its exec id if it has one. Never empty:
    /// containerd would take that for a leak, and discard the exit status.
    pub fn pids(&self) -> Vec<(Pid, Option<String>)> {
        let mut pids = self.record.cgroup.pids();
        if pids.is_empty() {
            pids.extend(self.init.pid());
        }
        let execs = self.execs.borrow();
        let live = execs.iter().filter(|(_, exec)| exec.is_alive());
        let names: BTreeMap<_, _> = live.filter_map(|(id, exec)| Some((exec.pid()?, id))).collect();
        pids.into_iter().map(|pid| (pid, names.get(&pid).map(|id| (*id).clone()))).collect()
    }

    pub async fn start(self: &Rc<Self>, exec_id: &str, caller: &Caller) -> Result<Pid> {
        if !exec_id.is_empty() {
            return self.start_exec(exec_id, caller).await;
        }
        let _changing = self.changing.lock().await;
        self.require(Status::Created, "start")?;
        let pid = self.init.require_alive()?;
        self.init.set_stage(Stage::Starting);
        crash::point("start-asked");
        let started = async {
            let release = self.init.run(self.traits.has_start_hooks.then_some(BUILD_LIMIT));
            // Without hooks, a process that is killed meanwhile has still been started.
            if self.traits.has_start_hooks {
                self.unless_doomed(release).await
            } else {
                release.await
            }?;
            if self.traits.has_poststart_hooks {
                self.unless_doomed(self.run_poststart_hooks(pid)).await?;
            }
            Ok::<_, Error>(())
        };
        if let Err(error) = started.await {
            self.kill_everything();
            self.init.set_stage(Stage::Running);
            // containerd deletes it next, and only does so with one that has stopped.
            let _ = tokio::time::timeout(Duration::from_secs(2), self.init.stopped()).await;
            return Err(error).context("OCI runtime start failed");
        }
        crash::point("start-released");
        self.publish(Event::Started { pid });
        self.init.set_stage(Stage::Running);
        Ok(pid)
    }

    async fn run_poststart_hooks(&self, pid: Pid) -> Result<()> {
        let helper = Helper::new(c"shim:hooks").call(|| {
            let plan = bundle::read_plan(&self.record.bundle)?;
            let state = || self.container(&plan).state(hooks::Status::Running, Some(pid));
            engine::hooks::run_on_host("poststart", &plan.hooks.poststart, state)
        })?;
        helper.answer(BUILD_LIMIT).await
    }

    pub fn kill(&self, exec_id: &str, signal: u32, all: bool) -> Result<()> {
        let process = self.process(exec_id)?;
        let signal = i32::try_from(signal).ok().filter(|signal| *signal <= libc::SIGRTMAX());
        let signal = signal.ok_or_else(|| Error::new(Kind::Invalid, "no such signal"))?;
        process.require_alive()?;
        match (exec_id.is_empty(), signal) {
            (true, libc::SIGKILL) => self.kill_everything(),
            (true, _) if all && process.stage() != Stage::Created => {
                self.record.cgroup.signal(signal)
            }
            // So that a probe that has timed out leaves no children.
            (false, libc::SIGKILL) => process.kill_group(),
            _ => process.signal(signal)?,
        }
        Ok(())
    }

    fn kill_everything(&self) {
        self.doomed.send_replace(true);
        // By itself too, since a privileged init can leave its cgroup.
        let _ = self.init.signal(libc::SIGKILL);
        self.kill_cgroup();
    }

    fn is_doomed(&self) -> bool {
        *self.doomed.borrow()
    }

    async fn await_doom(&self) {
        let _ = self.doomed.subscribe().wait_for(|doomed| *doomed).await;
    }

    /// Gives up `work`, and so kills its helper, rather than keep a killed task's Delete waiting.
    async fn unless_doomed(&self, work: impl Future<Output = Result<()>>) -> Result<()> {
        tokio::select! {
            biased;
            result = work => result,
            () = self.await_doom() => Err(Error::failed("the container was killed")),
        }
    }

    pub async fn pause(&self) -> Result<()> {
        let _changing = self.changing.lock().await;
        self.require(Status::Running, "pause")?;
        let freezer =
            Helper::new(c"shim:pause").call(|| self.record.cgroup.freeze(FREEZE_LIMIT))?;
        let frozen = freezer.answer::<()>(FREEZE_LIMIT * 2).await;
        if frozen.is_err() || self.is_doomed() || !self.init.is_alive() {
            // The freeze may have overtaken a SIGKILL, and on v1 would hold it back.
            self.record.cgroup.thaw().or_warn("undo a pause");
            return frozen.and(Err(wrong_state("pause", Status::Stopped)));
        }
        self.paused.set(true);
        self.publish(Event::Paused);
        Ok(())
    }

    pub async fn resume(&self) -> Result<()> {
        let _changing = self.changing.lock().await;
        self.require(Status::Paused, "resume")?;
        self.record.cgroup.thaw()?;
        self.paused.set(false);
        self.publish(Event::Resumed);
        Ok(())
    }

    /// `resources` is OCI JSON.
    pub async fn update(&self, resources: &[u8]) -> Result<()> {
        let _changing = self.changing.lock().await;
        self.init.require_alive()?;
        let helper = Helper::new(c"shim:update")
            .call(|| self.record.cgroup.update(&Resources::parse(resources)?))?;
        self.unless_doomed(helper.answer(UPDATE_LIMIT)).await.context("update the resources")
    }

    /// Ends the task's life. Once the teardown has begun it is gone, whatever that has to leave.
    async fn delete(&self) -> Result<Exit> {
        let status = self.status(&self.init);
        if self.init.is_alive() && status != Status::Created && !self.is_doomed() {
            return Err(Error::new(Kind::WrongState, "cannot delete a running process"));
        }
        let deadline = tokio::time::Instant::now() + teardown::DELETE_LIMIT;
        if status == Status::Created {
            self.kill_everything();
        }
        let stopped = tokio::time::timeout(teardown::DELETE_LIMIT / 2, self.init.stopped()).await;
        let exit = stopped.map_err(|_| Error::failed("the container has not stopped yet"))?;
        let is_ours = !self.is_superseded();
        if is_ours {
            self.part_with_survivors().await?;
        }
        crash::point("delete-asked");

        let left = deadline.saturating_duration_since(tokio::time::Instant::now());
        let processes: Vec<_> =
            self.execs.take().into_values().chain([self.init.clone()]).collect();
        let closing = processes.iter().map(|process| process.close(left));
        let tearing_down = async {
            if is_ours {
                if !self.file.exists() {
                    self.record_exit(exit).or_warn("restore the record");
                }
                teardown::in_helper(&self.file, left).await;
            }
        };
        tokio::join!(tearing_down, futures_util::future::join_all(closing));
        crash::point("delete-done");
        self.publish(Event::Deleted { pid: self.init.pid(), exit });
        Ok(exit)
    }

    fn require(&self, wanted: Status, action: &str) -> Result<()> {
        match self.status(&self.init) {
            _ if !self.init.is_alive() => Err(wrong_state(action, Status::Stopped)),
            status if status == wanted => Ok(()),
            status => Err(wrong_state(action, status)),
        }
    }

    fn container<'a>(&'a self, plan: &'a runtime_spec::Plan) -> engine::Container<'a> {
        let Record { id, bundle, cgroup, .. } = &self.record;
        engine::Container { id, bundle, plan, cgroup, options: self.options }
    }

    fn publish(&self, event: Event) {
        if !self.is_silenced.get() {
            self.host.events.push(&self.record.id, event);
        }
    }

    /// containerd gives up on a shim that it cannot reach, has its task torn down, and may use the
    /// names again. From then on, what they name is not ours to touch.
    fn is_superseded(&self) -> bool {
        match self.file.owner() {
            Some(owner) => owner != self.host.identity,
            None => !self.has_bundle(),
        }
    }

    fn has_bundle(&self) -> bool {
        !matches!(self.record.bundle.try_exists(), Ok(false))
    }

    fn kill_cgroup(&self) {
        if !self.is_superseded() {
            self.record.cgroup.kill();
        }
    }

    fn record_exit(&self, exit: Exit) -> Result<()> {
        let mut record = self.file.load()?.unwrap_or_else(|| self.record.clone());
        record.exit = Some(exit);
        self.file.save(&record)
    }
}

fn wrong_state(action: &str, status: Status) -> Error {
    let status = format!("{status:?}").to_lowercase();
    Error::new(Kind::WrongState, format_args!("cannot {action} in a {status} state"))
}
