//! The isolation and teardown promises. `docs/guarantees.md` says which test holds which.

mod chaos;
mod crash_points;
mod damage;
mod execs;
mod isolation;
mod locked_pipes;
mod output;
mod restarts;
mod shortage;
mod storm;
mod stuck;
mod survival;
mod teardown;
mod unclaimed;

use lab::task::{Status, Task};
use lab::{Node, procs, wait_until};
use nix::sys::signal::SIGKILL;

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

#[track_caller]
fn await_end(pid: i32) {
    wait_until(&format!("process {pid} ends"), || !procs::is_alive(pid));
}

/// Each pair is a status and the true one. A process that has lost a server and then a keeper is a
/// stranger's, and only Linux 6.15 and later keep its status.
#[track_caller]
fn assert_true_or_unknown(node: &Node, statuses: &[(u32, u32)], is_a_strangers: bool) {
    for &(status, truth) in statuses {
        if status == 255 && is_a_strangers && !lab::kernel_is_at_least(6, 15) {
            node.wait_for_log("its exit status is unknown");
        } else {
            assert_eq!(status, truth);
        }
    }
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
