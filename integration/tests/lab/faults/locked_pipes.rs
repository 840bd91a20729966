//! Containers that hold the kernel's lock on one of their pipes, and the copier that bears that.

use std::fs;

use lab::streams::Io;
use lab::task::{Process, Task};
use lab::{Spec, procs, wait_until};
use nix::sys::signal::{SIGCONT, SIGSTOP, SIGTERM};

use super::assert_queries_answer;

#[track_caller]
fn await_blocked_thread(copier: i32) {
    wait_until("a thread of the copier waits for the lock", || {
        let mut threads = procfs::process::Process::new(copier).unwrap().tasks().unwrap().flatten();
        threads.any(|thread| thread.stat().is_ok_and(|it| it.state == 'D'))
    });
}

#[track_caller]
fn await_splice(pid: i32) {
    wait_until("it waits in splice", || {
        let call = fs::read_to_string(format!("/proc/{pid}/syscall")).unwrap();
        call.starts_with(&format!("{} ", libc::SYS_splice))
    });
}

/// Has `payload lock-stdout` take the lock before its last words can be read.
fn lock_stdout(task: &Task, process: &Process, pid: i32) {
    process.streams.stdout.wait_for("waiting");
    let copier = procs::copiers(task.shim_pid())[usize::from(!process.exec_id.is_empty())];
    procs::kill(copier, SIGSTOP);
    wait_until("the copier has stopped", || {
        let mut threads = procfs::process::Process::new(copier).unwrap().tasks().unwrap().flatten();
        threads.all(|thread| thread.stat().is_ok_and(|it| it.state == 'T'))
    });
    procs::kill(pid, SIGTERM);
    await_splice(pid);
    procs::kill(copier, SIGCONT);
    await_blocked_thread(copier);
}

#[test]
fn a_locked_output_holds_up_no_call_and_loses_nothing() {
    lab::test(|node| {
        let task = node.launch(Spec::new(&["payload", "lock-stdout"]));
        lock_stdout(&task, &task, task.pid());
        assert_eq!(task.output("echo probed"), "probed\n");
        assert_queries_answer(&task);
        let output = task.finish();
        assert_eq!((output.status, &*output.stdout), (137, "waiting\nlast words\n"));
    });
}

#[test]
fn a_killed_shims_task_is_cleaned_up_although_it_keeps_its_output_locked() {
    lab::test(|node| {
        let (events, task) =
            (node.events(), node.launch(Spec::new(&["payload", "lock-stdout", "silently"])));
        let (pid, shim) = (task.pid(), task.shim_pid());
        task.streams.stdout.wait_for("waiting");
        procs::await_helpers(shim, pid);
        task.kill(SIGTERM).unwrap();
        await_splice(pid);
        procs::kill_shim(shim);
        events.until(task.id(), "exit 137");
    });
}

#[test]
fn an_exec_is_deleted_although_its_child_keeps_the_output_locked() {
    lab::test(|node| {
        let task = node.launch(Spec::idle().host_namespace("pid"));
        let exec = task.exec("payload lock-stdout & echo $! >/tmp/pid; wait");
        let pid = task.output("until [ -s /tmp/pid ]; do usleep 1000; done; cat /tmp/pid");
        lock_stdout(&task, &exec, pid.trim().parse().unwrap());
        assert_eq!(exec.kill(SIGTERM).and(exec.wait()).and(exec.delete()).unwrap(), 143);
        assert_queries_answer(&task);
    });
}

#[test]
fn a_locked_input_holds_up_no_call_whether_it_is_written_or_closed() {
    lab::test(|node| {
        for is_written in [true, false] {
            let draft = node.draft(Spec::new(&["payload", "lock-stdin"]));
            let task = draft.io(Io { stdin: true, ..Io::default() }).launch();
            let (pid, shim) = (task.pid(), task.shim_pid());
            task.streams.stdin.write("first");
            wait_until("it waits for the socket", || {
                fs::read_to_string(format!("/proc/{pid}/wchan")).unwrap().contains("sock")
            });
            procs::await_helpers(shim, pid);
            match is_written {
                true => task.streams.stdin.write("second"),
                false => task.close_stdin().unwrap(),
            }
            await_blocked_thread(procs::copiers(shim)[0]);
            assert_queries_answer(&task);
            assert_eq!(task.wait().unwrap(), 137);
        }
    });
}
