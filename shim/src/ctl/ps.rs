//! `ps`: every task that has a record.

use std::time::{Duration, Instant};

use procfs::process::Process;
use serde::{Deserialize, Serialize};

use super::table::{self, or_dash, size};
use super::{Report, diagnosis};
use crate::base::error::{Context, Result};
use crate::base::{logger, names};
use crate::child::Helper;
use crate::cleanup::record::{Record, RecordFile};

/// Any process sleeps uninterruptibly now and then, and a task that is being deleted is in pieces
/// for a moment. Trouble that is real is still there after this long.
const SECOND_LOOK: Duration = Duration::from_millis(200);
/// Reading a stuck process's `/proc` entry can get stuck too. These are for one task, and for all.
const TASK_TIMEOUT: Duration = Duration::from_secs(2);
const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Default, Serialize)]
pub(super) struct Tasks {
    pub tasks: Vec<Task>,
    /// Each file of a task's that is damaged or missing.
    pub unreadable: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Task {
    pub namespace: String,
    pub id: String,
    pub pod: Option<String>,
    pub container: Option<String>,
    pub state: String,
    exit_status: Option<u32>,
    pid: Option<i32>,
    memory_bytes: Option<u64>,
    shim_pid: Option<i32>,
    pub shim_version: String,
    shim_memory_bytes: Option<u64>,
    pub recoveries: u32,
    pub stuck: Option<String>,
}

pub(super) fn run() -> Result<Tasks> {
    super::require_root("read the tasks' records")?;
    let (deadline, mut listed) = (Instant::now() + TIMEOUT, Tasks::default());
    let live = RecordFile::all()?.into_iter().map(|file| (file, false));
    let leftovers = RecordFile::leftovers()?.into_iter().map(|file| (file, true));
    let (missing, mut troubled) = (RecordFile::missing()?, Vec::new());
    for (file, is_leftover) in live.chain(leftovers) {
        match look_at(&file, is_leftover, deadline) {
            Ok(task) if task.as_ref().is_none_or(|task| task.stuck.is_none()) => {
                listed.tasks.extend(task)
            }
            first => troubled.push((file, is_leftover, first)),
        }
    }
    if !troubled.is_empty() || !missing.is_empty() {
        std::thread::sleep(SECOND_LOOK);
    }
    for (file, is_leftover, first) in troubled {
        let has_time = Instant::now() + TASK_TIMEOUT <= deadline;
        match if has_time { look_at(&file, is_leftover, deadline) } else { first } {
            Ok(task) => listed.tasks.extend(task),
            Err(error) => listed.unreadable.push(error.to_string()),
        }
    }
    let still_missing = RecordFile::missing()?.into_iter().filter(|path| missing.contains(path));
    listed.unreadable.extend(still_missing.map(|path| format!("find the record {path:?}")));
    listed.tasks.sort_by_cached_key(|task| {
        (task.namespace.clone(), task.pod.clone(), task.container.clone(), task.id.clone())
    });
    Ok(listed)
}

/// `None` if the task has gone.
fn look_at(file: &RecordFile, is_leftover: bool, deadline: Instant) -> Result<Option<Task>> {
    let Some(record) = file.load()? else { return Ok(None) };
    if Instant::now() + TASK_TIMEOUT > deadline {
        // Others have used up the time, and are reported for that.
        return Ok(Some(Task::as_recorded(&record)));
    }
    let helper = Helper::new(c"shim:ps").call(|| {
        // One that is left behind must not keep our reader waiting.
        logger::let_go_of_streams()?;
        Task::examine(&record, is_leftover)
    });
    let helper = helper.context(format_args!("examine {}", record.id))?;
    if !helper.has_message_within(TASK_TIMEOUT)? {
        let stuck = Some("it could not be examined in time".to_owned());
        return Ok(Some(Task { stuck, ..Task::as_recorded(&record) }));
    }
    helper.answer_blocking(TASK_TIMEOUT).map(Some)
}

impl Task {
    fn examine(record: &Record, is_leftover: bool) -> Result<Self> {
        let shim_pid = record.live_server().map(|server| server.pid);
        let init =
            record.init.filter(|init| init.is_alive()).and_then(|init| Process::new(init.pid).ok());
        let state = match init.and_then(|init| init.stat().ok()) {
            _ if is_leftover => "leftover",
            _ if record.init.is_none() => "creating",
            Some(_) if record.exit.is_none() && record.cgroup.is_frozen()? => "paused",
            // Until its execve, it bears the name of the helper that forked it.
            Some(stat) if record.exit.is_none() && stat.comm == "shim:enter" => "created",
            Some(_) if record.exit.is_none() => "running",
            _ => "stopped",
        };
        Ok(Self {
            state: state.to_owned(),
            memory_bytes: record.cgroup.memory_usage()?,
            shim_pid,
            shim_memory_bytes: shim_pid.and_then(shim_memory),
            stuck: diagnosis::reason(record),
            ..Self::as_recorded(record)
        })
    }

    fn as_recorded(record: &Record) -> Self {
        Self {
            namespace: record.namespace.clone(),
            id: record.id.clone(),
            pod: record.pod.clone(),
            container: record.container.clone(),
            state: "unknown".to_owned(),
            exit_status: record.exit.map(|exit| exit.status),
            pid: record.init.map(|init| init.pid),
            memory_bytes: None,
            shim_pid: None,
            shim_version: record.shim_version.clone(),
            shim_memory_bytes: None,
            recoveries: record.recoveries,
            stuck: None,
        }
    }

    fn cells(&self) -> [String; 12] {
        [
            self.namespace.clone(),
            or_dash(self.pod.as_ref()),
            or_dash(self.container.as_deref().or(self.pod.as_ref().map(|_| "(sandbox)"))),
            table::short_id(&self.id),
            self.exit_status
                .map_or(self.state.clone(), |status| format!("{} ({status})", self.state)),
            or_dash(self.pid),
            or_dash(self.memory_bytes.map(size)),
            or_dash(self.shim_pid),
            self.shim_version.clone(),
            or_dash(self.shim_memory_bytes.map(size)),
            self.recoveries.to_string(),
            self.stuck.clone().unwrap_or_default(),
        ]
    }
}

/// The anonymous memory of a server and its keeper.
fn shim_memory(server: i32) -> Option<u64> {
    let status = |pid| Process::new(pid).ok()?.status().ok();
    let server = status(server)?;
    let keeper = status(server.ppid).filter(|it| it.name.as_bytes() == names::KEEPER.to_bytes());
    Some((server.rssanon? + keeper.and_then(|keeper| keeper.rssanon).unwrap_or(0)) << 10)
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
            "RECOVERIES",
            "STUCK",
        ];
        let notes = self.unreadable.iter().map(|error| format!("cannot {error}\n"));
        table::render(titles, self.tasks.iter().map(Task::cells)) + &notes.collect::<String>()
    }
}
