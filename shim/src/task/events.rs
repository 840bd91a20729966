//! What has happened to tasks, in order, waiting to be told to containerd.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use tokio::sync::{Mutex, watch};
use tokio::time::{Instant, timeout_at};

use crate::base::error::Result;
use crate::cleanup::record::Exit;
use crate::engine::snapshot::SnapshotMount;
use crate::saved::{ROOT, Savable, Saved};
use crate::stdio::Targets;

/// With more than this many waiting, a new exec waits too.
const ROOM: usize = 128;
const STALL: Duration = Duration::from_secs(1);

#[derive(Serialize, Deserialize)]
pub enum Event {
    Created { pid: Option<i32>, bundle: PathBuf, rootfs: Vec<SnapshotMount>, targets: Targets },
    Started { pid: Option<i32> },
    ExecAdded { exec_id: String },
    ExecStarted { exec_id: String, pid: Option<i32> },
    Paused,
    Resumed,
    Oom,
    Exited { id: String, pid: Option<i32>, exit: Exit },
    Deleted { pid: Option<i32>, exit: Exit },
}

#[derive(Serialize, Deserialize)]
pub struct Entry {
    pub task_id: String,
    pub at: SystemTime,
    pub event: Event,
}

impl Savable for Entry {
    const KIND: &str = "event";
}

pub struct Queue(watch::Sender<VecDeque<Rc<Saved<Entry>>>>, Mutex<()>);

impl Queue {
    pub fn restore() -> Result<Self> {
        let entries = Saved::restore_all(ROOT)?.into_iter().map(Rc::new).collect();
        Ok(Self(watch::Sender::new(entries), Mutex::default()))
    }

    /// Nothing is dropped. Only new execs could fill it without end, and those wait for room.
    pub fn push(&self, task_id: &str, event: Event) {
        let is_same_oom = |last: &Rc<Saved<Entry>>| {
            let last = last.get();
            matches!((&last.event, &event), (Event::Oom, Event::Oom)) && last.task_id == task_id
        };
        // The first may be on its way already.
        if self.0.borrow().iter().skip(1).next_back().is_some_and(is_same_oom) {
            return;
        }
        let entry = Entry { task_id: task_id.to_owned(), at: SystemTime::now(), event };
        self.0.send_modify(|queue| queue.push_back(Rc::new(Saved::new(ROOT, entry))));
    }

    /// The oldest entry. It stays queued until it is [`Self::done`].
    pub async fn next(&self) -> Rc<Saved<Entry>> {
        let mut changes = self.0.subscribe();
        loop {
            if let Some(entry) = changes.borrow_and_update().front() {
                return entry.clone();
            }
            let _ = changes.changed().await;
        }
    }

    pub fn done(&self) {
        self.0.send_modify(|queue| {
            queue.pop_front();
            if queue.is_empty() {
                queue.shrink_to(4);
            }
        });
    }

    /// It also returns once the oldest entry has waited too long: containerd takes none just now.
    pub async fn has_room(&self) {
        // So that a full queue wakes only one caller.
        let _turn = self.1.lock().await;
        let (mut changes, mut oldest, mut since) = (self.0.subscribe(), None, Instant::now());
        while changes.borrow_and_update().len() > ROOM {
            let front = changes.borrow().front().map(|entry| entry.get().at);
            if front != oldest {
                (oldest, since) = (front, Instant::now());
            }
            if timeout_at(since + STALL, changes.changed()).await.is_err() {
                return;
            }
        }
    }

    pub async fn flush(&self) {
        let _ = self.0.subscribe().wait_for(VecDeque::is_empty).await;
    }
}
