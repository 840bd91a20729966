//! What CRI has had made, and has lost.
//!
//! When a caller gives up just as Create or Exec succeeds, containerd reports a failure and keeps the
//! result. CRI neither starts nor deletes it, and can never remove a pod with such a task. But it
//! creates and starts under one deadline, so whatever has not been started by then never will be.

use std::rc::Rc;
use std::time::Duration;

use tokio::task::spawn_local;
use tokio::time::timeout;

use super::Task;
use super::host::Caller;
use super::process::{Process, Stage};
use crate::error::Context;

/// For a call without a deadline. It is the longest that kubelet sets.
const USUAL_LIMIT: Duration = Duration::from_secs(240);
/// Lets CRI clear up what it does know of.
const GRACE: Duration = Duration::from_secs(5);

impl Task {
    /// Init, for an empty `exec_id`. Other clients may take as long as they like.
    pub(super) fn remove_unless_started(
        self: &Rc<Self>,
        exec_id: String,
        process: Rc<Process>,
        caller: &Caller,
    ) {
        if !self.traits.is_from_cri {
            return;
        }
        let (task, limit) = (self.clone(), caller.time_left().unwrap_or(USUAL_LIMIT) + GRACE);
        spawn_local(async move {
            let _ = timeout(limit, process.taken_up()).await;
            if process.stage() == Stage::Created {
                Box::pin(task.remove_unclaimed(&exec_id)).await;
            }
        });
    }

    async fn remove_unclaimed(&self, exec_id: &str) {
        let id = &self.record.id;
        if exec_id.is_empty() {
            log::warn!("{id}: CRI has not started this task by its deadline, so it is removed");
            // containerd still lists it, and so tells of its end when the shim leaves.
            self.is_silenced.set(true);
            self.kill_everything();
            self.host.delete(id).await.or_warn("remove it");
        } else {
            self.delete_exec(exec_id).await.or_warn("remove an exec that was never started");
        }
    }
}
