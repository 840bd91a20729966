//! The isolation and teardown promises. `docs/guarantees.md` says which test holds which.

mod chaos;
mod crash_points;
mod execs;
mod isolation;
mod locked_pipes;
mod output;
mod restarts;
mod stuck;
mod teardown;
mod unclaimed;

use lab::task::{Status, Task};
use lab::{procs, wait_until};
use nix::sys::signal::SIGKILL;

const CRASH_TRIGGERS: &str = "/run/containerd-shim-crash";

#[track_caller]
fn await_end(pid: i32) {
    wait_until(&format!("process {pid} ends"), || !procs::is_alive(pid));
}

/// The last of them is a SIGKILL.
#[track_caller]
fn assert_queries_answer(task: &Task) {
    assert_eq!(task.status(), Status::Running);
    assert!(!task.pids().unwrap().is_empty());
    task.metrics::<containerd_shim_protos::api::Empty>();
    task.kill(SIGKILL).unwrap();
}

/// A hook that stays until the file `go` appears beside the file `running`.
fn blocking_hook(directory: &std::path::Path) -> lab::Value {
    let script = format!("cd {directory:?}; touch running; until [ -e go ]; do sleep 0.02; done");
    lab::json!({"path": "/bin/sh", "args": ["sh", "-c", script], "env": ["PATH=/usr/bin:/bin"]})
}
