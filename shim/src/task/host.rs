//! The tasks that one shim hosts. Usually that is one, but some containerds send a whole pod.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::rc::Rc;

use futures_util::future::join_all;
use nix::unistd::Pid;
use tokio::sync::watch;
use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};

use super::caller::Caller;
use super::create::Site;
use super::delete::GRACE;
use super::lifecycle::{Lifecycle, Place};
use super::resume::Restored;
use super::shared::Shared;
use super::state::{Change, INIT, Stage};
use super::{Request, Task};
use crate::base::error::{Context, Error, Kind, Result};
use crate::child::readable;
use crate::cleanup::record::Exit;
use crate::cleanup::teardown::COMMAND_TIMEOUT;
use crate::hostpath;
use crate::keeper::Cause;
use crate::sys::pidfd::Pidfd;

pub struct Host {
    pub shared: Rc<Shared>,
    tasks: RefCell<BTreeMap<String, Rc<Task>>>,
    being_created: RefCell<BTreeMap<String, Rc<Lifecycle>>>,
    /// What an earlier server has left: tasks until they are resumed, and Creates until a call takes
    /// them up.
    restored: RefCell<Vec<Restored>>,
    interrupted: RefCell<BTreeMap<String, Rc<Lifecycle>>>,
}

impl Host {
    /// It only reads the saved state.
    pub fn restore(shared: Shared) -> Result<Rc<Self>> {
        let (tasks, being_created, restored, interrupted) = Default::default();
        let host = Self { shared: shared.into(), tasks, being_created, restored, interrupted };
        for lifecycle in Lifecycle::restore_all()? {
            let id = lifecycle.place.get().id.clone();
            match Restored::read(&host.shared, &lifecycle)? {
                Some(restored) => host.restored.borrow_mut().push(restored),
                None => drop(host.interrupted.borrow_mut().insert(id, lifecycle)),
            }
        }
        Ok(Rc::new(host))
    }

    /// `killed` are the helpers of the earlier server.
    pub fn resume(self: &Rc<Self>, cause: Cause, killed: Vec<Pidfd>) {
        for restored in self.restored.take() {
            let task = restored.task.clone();
            restored.resume(cause);
            self.take_in(task);
        }
        self.shared.reaper.take_reports();
        let shared = self.shared.clone();
        shared.has_dying_helpers.send_replace(!killed.is_empty());
        spawn_local(async move {
            let ends = join_all(killed.iter().map(|helper| readable(helper.as_fd())));
            let _ = timeout(COMMAND_TIMEOUT, ends).await;
            shared.has_dying_helpers.send_replace(false);
        });
    }

    /// Undoes what an earlier server had begun, and no replayed call has taken up.
    pub fn settle(self: &Rc<Self>) {
        for task in self.tasks() {
            task.settle();
        }
        for (id, lifecycle) in self.interrupted.take() {
            let (host, place) = (self.clone(), lifecycle.place.get().clone());
            host.being_created.borrow_mut().insert(id.clone(), lifecycle);
            spawn_local(async move {
                Site::new(&host.shared, &place, true).clear().await.or_warn("undo a Create");
                hostpath::undo_in_helper(&id, &place.bundle, place.config_path.as_deref()).await;
                host.being_created.borrow_mut().remove(&id);
                host.shared.changes.send_replace(());
            });
        }
    }

    fn take_in(self: &Rc<Self>, task: Rc<Task>) {
        self.tasks.borrow_mut().insert(task.record.id.clone(), task.clone());
        spawn_local(self.clone().delete_unless_started(task));
    }

    pub fn task(&self, id: &str) -> Result<Rc<Task>> {
        let missing = || Error::new(Kind::NotFound, "container not created");
        self.tasks.borrow().get(id).cloned().ok_or_else(missing)
    }

    fn tasks(&self) -> Vec<Rc<Task>> {
        self.tasks.borrow().values().cloned().collect()
    }

    pub fn log_state(&self) {
        let (tasks, being_created) = (self.tasks(), self.being_created.borrow().len());
        log::info!("this shim has {} task(s), and is creating {being_created}", tasks.len());
        for task in tasks {
            task.log_state();
        }
    }

    pub fn is_empty(&self) -> bool {
        self.tasks.borrow().is_empty() && self.being_created.borrow().is_empty()
    }

    pub fn has_live_process(&self) -> bool {
        !self.being_created.borrow().is_empty()
            || self.tasks().iter().any(|task| task.init.exit().is_none())
    }

    pub fn has_stopped_task(&self) -> bool {
        self.tasks.borrow().values().any(|task| task.init.exit().is_some())
    }

    /// Fires when a task comes, stops or goes.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.shared.changes.subscribe()
    }

    pub async fn create(self: &Rc<Self>, request: Request, caller: &Caller) -> Result<Rc<Task>> {
        let id = request.id.clone();
        runtime_spec::check_id("task id", &id)?;
        if self.tasks.borrow().contains_key(&id) || self.being_created.borrow().contains_key(&id) {
            return Err(Error::new(Kind::Exists, format_args!("task {id} already exists")));
        }
        let (bundle, config_path) = (request.bundle.clone(), request.config_path.clone());
        let earlier = self.interrupted.borrow_mut().remove(&id);
        let failure = earlier.and_then(|earlier| earlier.place.get().failure.clone());
        let place = Place {
            id: id.clone(),
            bundle: bundle.clone(),
            config_path: config_path.clone(),
            failure,
        };
        let lifecycle = Lifecycle::new(place, request.targets.clone());
        self.being_created.borrow_mut().insert(id.clone(), lifecycle.clone());
        self.shared.changes.send_replace(());
        let created = Task::create(&self.shared, &lifecycle, request, caller).await;
        match &created {
            Ok(task) => self.take_in(task.clone()),
            // The task that exists already may be using what containerd has made.
            Err(error) if error.kind == Kind::Exists => {}
            Err(_) => hostpath::undo_in_helper(&id, &bundle, config_path.as_deref()).await,
        }
        self.being_created.borrow_mut().remove(&id);
        self.shared.changes.send_replace(());
        created.context("OCI runtime create failed")
    }

    pub async fn delete(&self, id: &str) -> Result<(Option<Pid>, Exit)> {
        // containerd follows a Create that it gave up on with a Delete, and must find it undone.
        if let Some(lifecycle) = self.being_created.borrow().get(id) {
            lifecycle.apply(INIT, &Change::Delete(Exit::unknown()))?;
        }
        let _ = self.changes().wait_for(|()| !self.being_created.borrow().contains_key(id)).await;
        self.delete_task(&*self.task(id)?).await
    }

    async fn delete_task(&self, task: &Task) -> Result<(Option<Pid>, Exit)> {
        let exit = task.delete().await?;
        self.tasks.borrow_mut().remove(&task.record.id);
        crate::base::logger::forget(&task.record.id);
        self.shared.changes.send_replace(());
        Ok((task.init.pid(), exit))
    }

    /// Ends the tasks that containerd has forgotten while it was away, and will never delete.
    pub async fn delete_forgotten(&self) {
        for task in self.tasks() {
            if task.is_superseded() || !task.has_bundle() {
                log::warn!(
                    "{}: containerd has forgotten this task, so it is removed",
                    task.record.id
                );
                task.kill_everything();
                self.delete_task(&task).await.or_warn("remove it");
            }
        }
    }

    /// When a caller gives up just as Create succeeds, containerd reports a failure and keeps the task.
    /// CRI neither starts nor deletes it, and can never remove its pod.
    async fn delete_unless_started(self: Rc<Self>, task: Rc<Task>) {
        let Some(time) = task.time_until_forgotten(task.built.get().deadline) else { return };
        // Being killed is not enough, as kubelet does that to all in a pod that it is removing.
        let claimed = task.init.view.until(|it| it.was_started || it.stage == Stage::Deleted);
        if timeout(time, claimed).await.is_ok() {
            return;
        }
        let id = &task.record.id;
        log::warn!("{id}: CRI has not started this task by its deadline, so it is removed");
        // When a shim leaves, containerd tells of the end of the task that it started it for.
        if *id == self.shared.first_id {
            task.note(&task.init, Change::Silence);
        }
        task.kill_everything();
        task.init.stopped().await;
        let is_there = || task.init.view.now().stage != Stage::Deleted;
        while is_there() && Box::pin(self.delete_task(&task)).await.is_err() {
            sleep(GRACE).await;
        }
    }
}
