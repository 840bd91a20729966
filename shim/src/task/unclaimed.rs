//! What CRI has had made, and has lost.
//!
//! When a caller gives up just as Create or Exec succeeds, containerd reports a failure and keeps the
//! result. CRI neither starts nor deletes it, and can never remove a pod with such a task. But it
//! creates and starts under one deadline, so whatever has not been started by then never will be.

use std::rc::Rc;
use std::time::Duration;

use tokio::task::spawn_local;
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use super::Task;
use super::host::Caller;
use super::process::{Process, Stage};
use crate::error::Context;

/// For a call without a deadline. It is the longest that kubelet sets by default.
const USUAL_LIMIT: Duration = Duration::from_secs(240);
/// Lets CRI clear up what it does know of.
const GRACE: Duration = Duration::from_secs(5);

impl Task {
    pub(super) fn remove_unless_started(self: &Rc<Self>, caller: &Caller) {
        let Some(deadline) = self.start_deadline(caller) else { return };
        let task = self.clone();
        spawn_local(async move {
            let _ = timeout_at(deadline, task.init.taken_up()).await;
            // It may only have been killed, as kubelet does to all in a pod that it is removing.
            if task.init.was_never_released() {
                sleep_until(deadline).await;
                Box::pin(task.remove_unclaimed()).await;
            }
        });
    }

    pub(super) fn remove_exec_unless_started(
        self: &Rc<Self>,
        exec_id: String,
        exec: Rc<Process>,
        caller: &Caller,
    ) {
        let Some(deadline) = self.start_deadline(caller) else { return };
        let task = self.clone();
        spawn_local(async move {
            let _ = timeout_at(deadline, exec.taken_up()).await;
            if exec.stage() == Stage::Created {
                Box::pin(task.delete_exec(&exec_id)).await.or_warn("remove an unstarted exec");
            }
        });
    }

    /// Other clients' tasks have none.
    fn start_deadline(&self, caller: &Caller) -> Option<Instant> {
        if !self.traits.is_from_cri {
            return None;
        }
        caller.deadline.unwrap_or_else(|| Instant::now() + USUAL_LIMIT).checked_add(GRACE)
    }

    async fn remove_unclaimed(self: &Rc<Self>) {
        let id = &self.record.id;
        if !self.host.has(self) {
            return;
        }
        log::warn!("{id}: CRI has not started this task by its deadline, so it is removed");
        // When a shim leaves, containerd tells of the end of the task that it started it for.
        self.is_silenced.set(*id == self.host.first_id);
        self.kill_everything();
        self.init.stopped().await;
        while self.host.has(self) && self.host.delete(id).await.or_warn("remove it").is_none() {
            sleep(GRACE).await;
        }
    }
}
