//! The tasks that one shim hosts. Usually that is one, but some containerds send a whole pod.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::rc::Rc;

use nix::unistd::Pid;
use tokio::sync::watch;
use tokio::time::Instant;

use super::events::Queue;
use super::reaper::Reaper;
use super::record::{Exit, Identity};
use super::{Request, Task};
use crate::error::{Context, Error, Kind, Result};
use crate::sys;

pub struct Host {
    pub namespace: String,
    /// The task that the shim was started for.
    pub first_id: String,
    pub socket: PathBuf,
    pub identity: Identity,
    pub reaper: Reaper,
    pub events: Queue,
    tasks: RefCell<BTreeMap<String, Rc<Task>>>,
    /// Dropping the sender calls that Create off.
    being_created: RefCell<BTreeMap<String, Option<watch::Sender<()>>>>,
    changes: watch::Sender<()>,
}

/// Tells a call that nobody waits for its answer any more.
pub struct Caller {
    pub presence: watch::Receiver<()>,
    pub deadline: Option<Instant>,
}

impl Caller {
    /// Gives up `work`, and so kills its helper, once the caller has gone.
    pub async fn while_waiting<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let mut presence = self.presence.clone();
        tokio::select! {
            biased;
            Err(_) = presence.changed() => Err(Error::failed("the caller gave up")),
            result = work => result,
        }
    }
}

impl Host {
    pub fn new(namespace: String, first_id: String, socket: PathBuf) -> Result<Rc<Self>> {
        Ok(Rc::new(Self {
            namespace,
            first_id,
            socket,
            identity: Identity::of(Pid::this())?,
            reaper: Reaper::default(),
            events: Queue::default(),
            tasks: RefCell::default(),
            being_created: RefCell::default(),
            changes: watch::Sender::new(()),
        }))
    }

    pub fn task(&self, id: &str) -> Result<Rc<Task>> {
        self.tasks.borrow().get(id).cloned().ok_or_else(no_such_task)
    }

    /// This very task, and not a later one with its id.
    pub(super) fn has(&self, task: &Rc<Task>) -> bool {
        self.tasks.borrow().get(&task.record.id).is_some_and(|hosted| Rc::ptr_eq(hosted, task))
    }

    pub fn tasks(&self) -> Vec<Rc<Task>> {
        self.tasks.borrow().values().cloned().collect()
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
        self.changes.subscribe()
    }

    pub(super) fn announce_change(&self) {
        self.changes.send_replace(());
    }

    pub async fn create(self: &Rc<Self>, request: Request, caller: &Caller) -> Result<Rc<Task>> {
        let id = request.id.clone();
        runtime_spec::check_id("task id", &id)?;
        if self.tasks.borrow().contains_key(&id) || self.being_created.borrow().contains_key(&id) {
            return Err(Error::new(Kind::Exists, format_args!("task {id} already exists")));
        }
        let (wanted, presence) = watch::channel(());
        let deleter = Caller { presence, deadline: None };
        self.being_created.borrow_mut().insert(id.clone(), Some(wanted));
        self.announce_change();
        let created = Task::create(self, request, [caller, &deleter]).await;
        self.being_created.borrow_mut().remove(&id);
        self.tasks.borrow_mut().extend(created.iter().map(|task| (id.clone(), task.clone())));
        self.announce_change();
        sys::process::trim_heap();
        created.context("OCI runtime create failed")
    }

    pub async fn delete(&self, id: &str) -> Result<(Option<Pid>, Exit)> {
        // containerd follows a Create that it gave up on with a Delete, and must find it undone.
        self.being_created.borrow_mut().get_mut(id).map(Option::take);
        let _ = self.changes().wait_for(|()| !self.being_created.borrow().contains_key(id)).await;
        let task = self.task(id)?;
        let _changing = task.changing.lock().await;
        // Another Delete may have been first.
        if !self.has(&task) {
            return Err(no_such_task());
        }
        let exit = task.delete().await?;
        self.tasks.borrow_mut().remove(id);
        self.announce_change();
        Ok((task.init.pid(), exit))
    }

    /// Ends the tasks that containerd has forgotten while it was away, and will never delete.
    pub async fn delete_forgotten(&self) {
        for task in self.tasks() {
            if task.is_superseded() || !task.has_bundle() {
                let id = &task.record.id;
                log::warn!("{id}: containerd has forgotten this task, so it is removed");
                task.kill_everything();
                self.delete(id).await.or_warn("remove it");
            }
        }
    }
}

fn no_such_task() -> Error {
    Error::new(Kind::NotFound, "container not created")
}
