//! A shim that can have no further process, or no further descriptor.

use std::fs;

use lab::faults::Shortage;
use lab::{Spec, json, procs, wait_until};
use nix::sys::signal::{SIGKILL, SIGTERM};

#[test]
fn a_quiet_container_passes_all_its_output_and_its_exit() {
    lab::test(|node| {
        for shortage in [Shortage::of_processes, Shortage::of_descriptors] {
            let task =
                node.launch(Spec::shell("payload pause; head -c 1000000 /dev/zero; echo last >&2"));
            task.streams.stdout.wait_for("waiting");
            procs::await_helpers(task.shim_pid(), task.pid());
            let child = task.pids().unwrap().iter().map(|it| it.pid).max().unwrap();
            let short = shortage(task.shim_pid(), 0);
            procs::kill(child.cast_signed(), SIGTERM);
            let output = task.finish();
            assert_eq!(
                (output.status, output.stdout.len(), &*output.stderr),
                (0, 1_000_008, "last\n")
            );
            drop(short);
        }
    });
}

#[test]
fn a_delete_fails_or_is_finished_later_and_its_hook_runs_once() {
    lab::test(|node| {
        for shortage in [Shortage::of_processes, Shortage::of_descriptors] {
            for spare in 0..5 {
                let marks = node.scratch().join("marks");
                let hook = json!({"path": "/bin/sh", "args": ["sh", "-c", format!("echo ran >>{marks:?}")]});
                let task = node.launch(Spec::idle().push("hooks.poststop", hook));
                task.kill(SIGKILL).and(task.wait()).unwrap();
                let short = shortage(task.shim_pid(), spare);
                let first = task.delete();
                drop(short);
                assert_eq!(first.or_else(|_| task.delete()).unwrap(), 137);
                wait_until("its cgroup is gone", || !task.cgroup("pids").exists());
                wait_until("nothing is listed", || node.listed_tasks().is_empty());
                assert_eq!(fs::read_to_string(marks).unwrap(), "ran\n", "with {spare} to spare");
            }
        }
    });
}
