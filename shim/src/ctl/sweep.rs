//! `sweep`: the teardown, for tasks that have nobody else to run it.

use std::time::{Duration, Instant};

use serde::Serialize;

use super::{Report, diagnosis, table};
use crate::base::error::Result;
use crate::cgroup::Cgroup;
use crate::cleanup::record::{self, Record, RecordFile};
use crate::cleanup::{leftover, teardown};
use crate::node::socket;

#[derive(Serialize)]
pub(super) struct Sweep {
    dry_run: bool,
    tasks: Vec<Swept>,
}

#[derive(Serialize)]
struct Swept {
    namespace: String,
    id: String,
    removed: bool,
    stuck: Option<String>,
}

pub(super) fn run(dry_run: bool) -> Result<Sweep> {
    super::require_root("sweep")?;
    let orphans: Vec<_> =
        load(RecordFile::all()?).filter(|(_, record)| is_orphan(record)).collect();
    let found: Vec<_> = orphans.iter().cloned().chain(load(RecordFile::leftovers()?)).collect();
    if !dry_run {
        for (_, record) in &orphans {
            record.leave_exit_in_bundle();
            let _ = socket::remove(&record.socket);
        }
        leftover::hand_over_and_wait(&orphans);
        finish_leftovers()?;
        Cgroup::remove_abandoned();
    }

    let remaining: Vec<_> = load(RecordFile::leftovers()?).map(|(_, record)| record).collect();
    let reasons = Vec::from_iter(found.iter().map(|(_, record)| diagnosis::reason(record)));
    let describe = |((file, record), reason): ((RecordFile, Record), Option<String>)| {
        let is_same = |left: &Record| (left.shim, &left.id) == (record.shim, &record.id);
        let removed = !file.exists() && !remaining.iter().any(is_same);
        Swept {
            namespace: record.namespace,
            id: record.id,
            removed,
            stuck: reason.filter(|_| !removed),
        }
    };
    Ok(Sweep { dry_run, tasks: found.into_iter().zip(reasons).map(describe).collect() })
}

/// Seen from another PID namespace, such as a debug pod's, every shim would seem dead.
fn load(files: Vec<RecordFile>) -> impl Iterator<Item = (RecordFile, Record)> {
    let records =
        files.into_iter().filter_map(|file| file.load().ok()?.map(|record| (file, record)));
    let own = record::own_pid_namespace();
    records.filter(move |(_, record)| record.pid_namespace == own)
}

fn is_orphan(record: &Record) -> bool {
    record.is_orphan() && (!record.socket.exists() || socket::is_abandoned(&record.socket))
}

/// Each has a sweeper, or gets one now, which carries on after this command has given up.
fn finish_leftovers() -> Result<()> {
    for (file, _) in load(RecordFile::leftovers()?) {
        leftover::resume(&file);
    }
    let deadline = Instant::now() + teardown::COMMAND_TIMEOUT;
    while load(RecordFile::leftovers()?).next().is_some() && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(20));
    }
    Ok(())
}

impl Report for Sweep {
    fn text(&self) -> String {
        if self.tasks.is_empty() {
            return "There is nothing to sweep.\n".to_owned();
        }
        let row = |task: &Swept| {
            let result = match (self.dry_run, task.removed) {
                (true, _) => "would be swept",
                (false, true) => "removed",
                (false, false) => "remains",
            };
            [
                task.namespace.clone(),
                task.id.clone(),
                result.into(),
                task.stuck.clone().unwrap_or_default(),
            ]
        };
        table::render(["NAMESPACE", "ID", "RESULT", "WHY"], self.tasks.iter().map(row))
    }

    fn needs_attention(&self) -> bool {
        !self.dry_run && self.tasks.iter().any(|task| !task.removed)
    }
}
