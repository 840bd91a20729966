//! The isolation and teardown promises. `docs/guarantees.md` says which test holds which.

mod chaos;
mod crash_points;
mod execs;
mod isolation;
mod output;
mod restarts;
mod stuck;
mod teardown;

use lab::procs;
use lab::wait_until;

#[track_caller]
fn await_end(pid: i32) {
    wait_until(&format!("process {pid} ends"), || !procs::is_alive(pid));
}

/// A hook that stays until the file `go` appears beside the file `running`.
fn blocking_hook(directory: &std::path::Path) -> lab::Value {
    let script = format!("cd {directory:?}; touch running; until [ -e go ]; do sleep 0.02; done");
    lab::json!({"path": "/bin/sh", "args": ["sh", "-c", script], "env": ["PATH=/usr/bin:/bin"]})
}
