//! `ps`: every task that has a record.

use procfs::process::Process;
use serde::Serialize;

use super::table::{self, or_dash, size};
use super::{Report, diagnosis};
use crate::error::Result;
use crate::task::record::{Record, RecordFile};

#[derive(Serialize)]
pub(super) struct Tasks {
    pub tasks: Vec<Task>,
    /// Why each record that cannot be read cannot.
    pub unreadable: Vec<String>,
}

#[derive(Serialize)]
pub(super) struct Task {
    namespace: String,
    id: String,
    pod: Option<String>,
    container: Option<String>,
    state: &'static str,
    exit_status: Option<u32>,
    pid: Option<i32>,
    memory_bytes: Option<u64>,
    shim_pid: Option<i32>,
    shim_version: String,
    shim_memory_bytes: Option<u64>,
    pub stuck: Option<String>,
}

pub(super) fn run() -> Result<Tasks> {
    super::require_root("read the tasks' records")?;
    let (mut records, mut unreadable) = (Vec::new(), Vec::new());
    for (files, is_leftover) in [(RecordFile::all(), false), (RecordFile::leftovers(), true)] {
        for file in files {
            match file.load() {
                Ok(record) => records.extend(record.map(|record| (record, is_leftover))),
                Err(error) => unreadable.push(error.to_string()),
            }
        }
    }
    let reasons = diagnosis::reasons(&records.iter().map(|(record, _)| record).collect::<Vec<_>>());
    let describe = |((record, is_leftover), stuck)| Task::new(record, is_leftover, stuck);
    let mut tasks: Vec<_> = records.into_iter().zip(reasons).map(describe).collect();
    tasks.sort_by_cached_key(|task| {
        (task.namespace.clone(), task.pod.clone(), task.container.clone(), task.id.clone())
    });
    Ok(Tasks { tasks, unreadable })
}

impl Task {
    fn new(record: Record, is_leftover: bool, stuck: Option<String>) -> Self {
        let shim_pid = record.shim.is_alive().then_some(record.shim.pid);
        let init =
            record.init.filter(|init| init.is_alive()).and_then(|init| Process::new(init.pid).ok());
        let state = match init.and_then(|init| init.stat().ok()) {
            _ if is_leftover => "leftover",
            _ if record.init.is_none() => "creating",
            Some(_) if record.exit.is_none() && record.cgroup.is_frozen() => "paused",
            // Until its execve, it bears the name of the helper that forked it.
            Some(stat) if record.exit.is_none() && stat.comm == "shim:enter" => "created",
            Some(_) if record.exit.is_none() => "running",
            _ => "stopped",
        };
        let shim_kilobytes =
            shim_pid.and_then(|pid| Process::new(pid).ok()?.status().ok()?.rssanon);
        Self {
            state,
            exit_status: record.exit.map(|exit| exit.status),
            pid: record.init.map(|init| init.pid),
            memory_bytes: record.cgroup.memory_usage(),
            shim_pid,
            shim_memory_bytes: shim_kilobytes.map(|kilobytes| kilobytes << 10),
            stuck,
            namespace: record.namespace,
            id: record.id,
            pod: record.pod,
            container: record.container,
            shim_version: record.shim_version,
        }
    }

    fn cells(&self) -> [String; 11] {
        let is_digest = self.id.len() == 64 && self.id.bytes().all(|byte| byte.is_ascii_hexdigit());
        [
            self.namespace.clone(),
            or_dash(self.pod.as_ref()),
            or_dash(self.container.as_deref().or(self.pod.as_ref().map(|_| "(sandbox)"))),
            self.id.chars().take(if is_digest { 13 } else { usize::MAX }).collect(),
            self.exit_status
                .map_or(self.state.to_owned(), |status| format!("{} ({status})", self.state)),
            or_dash(self.pid),
            or_dash(self.memory_bytes.map(size)),
            or_dash(self.shim_pid),
            self.shim_version.clone(),
            or_dash(self.shim_memory_bytes.map(size)),
            self.stuck.clone().unwrap_or_default(),
        ]
    }
}

impl Report for Tasks {
    fn text(&self) -> String {
        let titles = [
            "NAMESPACE",
            "POD",
            "CONTAINER",
            "ID",
            "STATE",
            "PID",
            "MEMORY",
            "SHIM",
            "VERSION",
            "SHIM-MEMORY",
            "STUCK",
        ];
        let notes = self.unreadable.iter().map(|error| format!("cannot {error}\n"));
        table::render(titles, self.tasks.iter().map(Task::cells)) + &notes.collect::<String>()
    }
}
