//! Containers that hold the kernel's lock on one of their pipes, and the helpers that bear that.

use std::fs;

use lab::streams::Io;
use lab::task::{Process, Task};
use lab::{Spec, procs, shell, wait_for, wait_until};
use nix::sys::signal::{SIGCONT, SIGKILL, SIGSTOP, SIGTERM};

use super::assert_queries_answer;

#[track_caller]
fn await_helper(shim: i32, name: &str, state: char) -> i32 {
    wait_for(&format!("{name} is in state {state}"), || {
        let mut all = procs::all().into_iter();
        all.find(|it| it.ppid == shim && it.comm == name && it.state == state).map(|it| it.pid)
    })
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
    let shim = task.shim_pid();
    wait_until("its relay has left", || {
        procs::all().iter().all(|it| it.ppid != shim || it.comm != "shim:relay")
    });
    procs::kill(shim, SIGSTOP);
    wait_until("the shim has stopped", || procs::stat(shim).unwrap().state == 'T');
    procs::kill(pid, SIGTERM);
    await_splice(pid);
    procs::kill(shim, SIGCONT);
    await_helper(shim, "shim:relay", 'D');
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
        procs::kill(shim, SIGKILL);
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
        for helper in ["shim:relay", "shim:close"] {
            let draft = node.draft(Spec::new(&["payload", "lock-stdin"]));
            let task = draft.io(Io { stdin: true, ..Io::default() }).launch();
            let (pid, shim) = (task.pid(), task.shim_pid());
            task.streams.stdin.write("first");
            wait_until("it waits for the socket", || {
                fs::read_to_string(format!("/proc/{pid}/wchan")).unwrap().contains("sock")
            });
            procs::await_helpers(shim, pid);
            match helper {
                "shim:relay" => task.streams.stdin.write("second"),
                _ => task.close_stdin().unwrap(),
            }
            await_helper(shim, helper, 'D');
            assert_queries_answer(&task);
            assert_eq!(task.wait().unwrap(), 137);
        }
    });
}

#[test]
fn output_waits_out_a_shortage_of_processes() {
    lab::test(|node| {
        let task = node.launch(Spec::new(&["payload", "witness"]));
        task.streams.stdout.wait_for("waiting");
        let shim = task.shim_pid();
        procs::await_helpers(shim, task.pid());
        let full = task.cgroup("pids").with_file_name("full");
        shell(&format!("mkdir {full:?}; cd {full:?}; echo 1 >pids.max; echo {shim} >cgroup.procs"));
        task.kill(SIGTERM).unwrap();
        node.wait_for_log("a stream has to wait");
        fs::write(full.join("pids.max"), "max").unwrap();
        task.streams.stdout.wait_for("got SIGTERM");
        drop(task);
        wait_until("the cgroup is empty", || fs::remove_dir(&full).is_ok());
    });
}

#[test]
fn a_relay_does_not_pass_for_the_shim_and_another_takes_over_if_it_is_killed() {
    lab::test(|node| {
        let task =
            node.draft(Spec::new(&["yes"])).io(Io { unread: true, ..Io::default() }).launch();
        let shim = task.shim_pid();
        let first = await_helper(shim, "shim:relay", 'S');
        wait_until("it has its own name", || procs::command_line(first).trim() == "shim:relay");
        procs::kill(first, SIGKILL);
        wait_until("there is another", || await_helper(shim, "shim:relay", 'S') != first);
    });
}
