//! What has happened to tasks, in order, waiting to be told to containerd.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::{Duration, SystemTime};

use nix::unistd::Pid;
use tokio::sync::watch;

use super::record::Exit;
use crate::engine::snapshot::SnapshotMount;
use crate::stdio::Targets;

/// It fills only while containerd is away, when no new process can be started.
const CAPACITY: usize = 1024;

pub enum Event {
    Created { pid: Option<Pid>, bundle: PathBuf, rootfs: Vec<SnapshotMount>, targets: Targets },
    Started { pid: Pid },
    ExecAdded { exec_id: String },
    ExecStarted { exec_id: String, pid: Pid },
    Paused,
    Resumed,
    Oom,
    Exited { id: String, pid: Option<Pid>, exit: Exit },
    Deleted { pid: Option<Pid>, exit: Exit },
}

pub struct Entry {
    pub task_id: String,
    pub at: SystemTime,
    pub event: Event,
}

#[derive(Default)]
pub struct Queue(watch::Sender<VecDeque<Rc<Entry>>>);

impl Queue {
    pub fn push(&self, task_id: &str, event: Event) {
        let entry = Rc::new(Entry { task_id: task_id.to_owned(), at: SystemTime::now(), event });
        self.0.send_modify(|queue| {
            if queue.len() == CAPACITY {
                // Docker learns of an exit only from its event, so those go last, and init's after all.
                let worth = |entry: &Entry| match &entry.event {
                    Event::Exited { id, .. } => 1 + u8::from(*id == entry.task_id),
                    _ => 0,
                };
                let least = (0..CAPACITY).min_by_key(|index| worth(&queue[*index]));
                queue.remove(least.unwrap_or(0));
                log::warn!("too many events are waiting for containerd, so one is dropped");
            }
            queue.push_back(entry);
        });
    }

    /// The oldest entry. It stays queued until it is [`Self::done`].
    pub async fn next(&self) -> Rc<Entry> {
        let mut changes = self.0.subscribe();
        loop {
            if let Some(entry) = changes.borrow_and_update().front() {
                return entry.clone();
            }
            let _ = changes.changed().await;
        }
    }

    pub fn done(&self, entry: &Rc<Entry>) {
        self.0.send_modify(|queue| drop(queue.pop_front_if(|front| Rc::ptr_eq(front, entry))));
    }

    /// Waits until the queue is empty, but no longer than `limit`.
    pub async fn flush(&self, limit: Duration) {
        let _ = tokio::time::timeout(limit, self.0.subscribe().wait_for(VecDeque::is_empty)).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_queue_keeps_exits_and_order() {
        let queue = Queue::default();
        let exit = |id: &str| Event::Exited { id: id.to_owned(), pid: None, exit: Exit::unknown() };
        queue.push("task", exit("task"));
        (0..CAPACITY * 2).for_each(|_| queue.push("task", Event::Oom));
        (0..CAPACITY * 2).for_each(|n| queue.push("task", exit(&n.to_string())));

        let ids = |entry: &Rc<Entry>| match &entry.event {
            Event::Exited { id, .. } => id.clone(),
            _ => "other".to_owned(),
        };
        let kept: Vec<_> = queue.0.borrow().iter().map(ids).collect();
        let newest = (CAPACITY + 1..CAPACITY * 2).map(|n| n.to_string());
        assert_eq!(kept, ["task".to_owned()].into_iter().chain(newest).collect::<Vec<_>>());
    }
}
