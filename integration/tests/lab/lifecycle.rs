//! A task from Create to Delete. These run on every containerd and every cgroup layout.

use std::process::Command;

use lab::streams::Io;
use lab::task::{Code, Output, Status};
use lab::{IMAGE, RUNTIME, Spec, assert_contains, procs, wait_until};
use nix::sys::signal::Signal::{SIGALRM, SIGHUP, SIGKILL, SIGTERM, SIGUSR1, SIGUSR2};

#[test]
fn ctr_runs_a_container_with_no_runc_on_the_node() {
    lab::test(|node| {
        node.import_image();
        let run = [
            "run",
            "--rm",
            "--runtime",
            RUNTIME,
            IMAGE,
            "by-ctr",
            "sh",
            "-c",
            "echo out; echo err >&2; exit 3",
        ];
        let output = node.ctr().args(run).output().unwrap();
        assert_eq!(
            (output.status.code(), &output.stdout[..]),
            (Some(3), &b"out\n"[..]),
            "{output:?}"
        );
        assert_contains(String::from_utf8_lossy(&output.stderr), "err\n");
    });
}

#[test]
fn a_task_passes_through_its_states_and_tells_each_in_order() {
    lab::test(|node| {
        let events = node.events();
        let task = node.draft(Spec::shell("echo ran; exec payload pause")).create().unwrap();
        let pid = task.pid();
        assert_eq!(task.status(), Status::Created);
        assert!(procs::is_alive(pid) && task.streams.stdout.so_far().is_empty());

        assert_eq!(task.start().unwrap(), pid);
        assert_eq!(task.status(), Status::Running);
        task.streams.stdout.wait_for("ran\nwaiting");
        assert_eq!(
            task.add_exec("e1", task.spec.exec(&["false"]), Io::default())
                .and_then(|e| e.start().and(e.wait()))
                .unwrap(),
            1
        );
        task.pause().unwrap();
        task.resume().unwrap();
        task.kill(SIGKILL).unwrap();
        assert_eq!(task.wait().unwrap(), 137);

        let state = task.state().unwrap();
        assert_eq!(
            (state.status(), state.exit_status, state.pid),
            (Status::Stopped, 137, pid as u32)
        );
        assert!(state.exited_at.unwrap().seconds > 0);
        assert_eq!(task.delete().unwrap(), 137);
        let told = [
            "create",
            "start",
            "exec-added e1",
            "exec-started e1",
            "exit e1 1",
            "paused",
            "resumed",
            "exit 137",
            "delete",
        ];
        assert_eq!(events.until(task.id(), "delete"), told);
    });
}

#[test]
fn an_instant_exit_is_told_after_the_start() {
    lab::test(|node| {
        let events = node.events();
        for code in 0..5 {
            let task = node.launch(Spec::shell(&format!("exit {code}")));
            assert_eq!(task.wait().unwrap(), code);
            task.delete().unwrap();
            assert_eq!(
                events.until(task.id(), "delete"),
                ["create", "start", &format!("exit {code}"), "delete"]
            );
        }
    });
}

#[test]
fn a_fatal_signal_gives_128_plus_its_number() {
    lab::test(|node| {
        // Outside a PID namespace of its own, init is not shielded from signals.
        let real_time = 40;
        for signal in [SIGTERM as u32, real_time] {
            let task = node.launch(Spec::new(&["sleep", "1000"]).host_namespace("pid"));
            task.signal(signal, false).unwrap();
            assert_eq!(task.wait().unwrap(), 128 + signal);
        }
    });
}

#[test]
fn a_task_that_never_started_can_be_killed_or_deleted() {
    lab::test(|node| {
        for (signal, status) in [(SIGKILL, 137), (SIGTERM, 143)] {
            let task = node.draft(Spec::shell("echo ran")).create().unwrap();
            task.kill(signal).unwrap();
            assert_eq!(
                task.finish(),
                Output { status, stdout: String::new(), stderr: String::new() }
            );
            assert!(task.start().is_err());
        }
        assert_eq!(node.draft(Spec::idle()).create().unwrap().delete().unwrap(), 137);
    });
}

#[test]
fn calls_in_the_wrong_state_get_the_codes_that_containerd_acts_on() {
    lab::test(|node| {
        let task = node.launch(Spec::idle());
        let add = |id| task.add_exec(id, task.spec.exec(&["true"]), Io::default());
        assert_eq!(task.start().unwrap_err().code(), Code::FailedPrecondition);
        assert_eq!(task.resume().unwrap_err().code(), Code::FailedPrecondition);
        assert_eq!(task.delete().unwrap_err().code(), Code::FailedPrecondition);

        let idle = add("idle").unwrap();
        assert_eq!(idle.kill(SIGKILL).unwrap_err().code(), Code::FailedPrecondition);
        task.pause().unwrap();
        assert_eq!(idle.status(), Status::Paused);
        assert_contains(add("paused").err().unwrap().message(), "cannot exec in a paused state");

        task.kill(SIGKILL).unwrap();
        assert_eq!(task.wait().unwrap(), 137);
        assert_eq!(task.kill(SIGKILL).unwrap_err().code(), Code::NotFound);
        assert_eq!(idle.start().unwrap_err().code(), Code::FailedPrecondition);
        assert_contains(add("late").err().unwrap().message(), "cannot exec in a stopped state");
        assert_eq!(task.pids().unwrap().len(), 1, "containerd takes an empty list for a leak");
    });
}

#[test]
fn an_exec_shares_the_container_and_has_its_own_exit() {
    lab::test(|node| {
        let task = node.launch(Spec::idle().set("hostname", "box"));
        let output = task.exec("hostname; cat /proc/1/comm; echo oops >&2; exit 9").finish();
        assert_eq!(
            output,
            Output { status: 9, stdout: "box\npayload\n".into(), stderr: "oops\n".into() }
        );
        assert_eq!(task.output("cat /proc/self/cgroup"), task.output("cat /proc/1/cgroup"));

        let exec = task.exec("exec sleep 1000");
        let listed = task.pids().unwrap();
        let details = listed
            .iter()
            .find(|process| process.pid == exec.pid() as u32)
            .unwrap()
            .info
            .as_ref()
            .unwrap();
        assert_contains(String::from_utf8_lossy(&details.value), &exec.exec_id);
        assert_eq!(listed.len(), 2);
        assert_eq!(exec.delete().unwrap_err().code(), Code::FailedPrecondition);
        exec.kill(SIGTERM).unwrap();
        assert_eq!((exec.wait().unwrap(), task.status()), (143, Status::Running));
    });
}

#[test]
fn the_end_of_init_ends_its_execs_first() {
    lab::test(|node| {
        let events = node.events();
        for spec in [Spec::idle(), Spec::idle().host_namespace("pid")] {
            let task = node.launch(spec);
            task.streams.stdout.wait_for("waiting");
            let exec = task.exec("exec sleep 1000");
            task.kill(SIGTERM).unwrap();
            assert_eq!((task.wait().unwrap(), exec.status()), (0, Status::Stopped));
            assert!(
                events
                    .until(task.id(), "exit 0")
                    .ends_with(&[format!("exit {} 137", exec.exec_id), "exit 0".into()])
            );
        }
    });
}

#[test]
fn an_init_without_a_pid_namespace_takes_its_daemons_along() {
    lab::test(|node| {
        let task = node.launch(Spec::shell("setsid sleep 1000 & echo $!").host_namespace("pid"));
        let daemon = task.finish().success().trim().parse().unwrap();
        wait_until("the daemon is gone", || !procs::is_alive(daemon));
    });
}

#[test]
fn a_signal_to_all_reaches_every_process() {
    lab::test(|node| {
        let task = node.launch(Spec::shell("payload witness & exec payload witness"));
        task.streams.stdout.wait_for("waiting\nwaiting\n");
        task.signal(SIGUSR1 as u32, true).unwrap();
        task.streams.stdout.wait_for("got SIGUSR1\ngot SIGUSR1\n");
    });
}

#[test]
fn shim_init_and_exec_each_lead_a_session_and_the_shim_has_one_thread() {
    lab::test(|node| {
        let tasks = [node.launch(Spec::idle()), node.launch(Spec::idle())];
        let exec = tasks[0].exec("exec sleep 1000");
        let shim = tasks[0].shim_pid();
        assert_ne!(shim, tasks[1].shim_pid());
        for pid in [procs::keeper_of(shim).unwrap(), tasks[0].pid(), exec.pid()] {
            let stat = procs::stat(pid).unwrap();
            assert_eq!((stat.session, stat.pgrp, stat.tty_nr), (pid, pid, 0), "{}", stat.comm);
        }
        assert_eq!(procs::status(shim, "Threads"), "1");
        assert!(procs::command_line(shim).starts_with("containerd-shim-rust-v2 -namespace"));
    });
}

#[test]
fn a_task_outlives_containerd_and_its_events_wait_for_it() {
    lab::test(|node| {
        let (stays, ends) = (
            node.launch(Spec::idle()),
            node.launch(Spec::shell("trap 'exit 7' TERM; echo up; sleep 1000 & wait")),
        );
        ends.streams.stdout.wait_for("up");
        let pids = [stays.pid(), ends.pid()];
        node.stop_containerd(SIGKILL);
        procs::kill(pids[1], SIGTERM);
        wait_until("it has ended", || procs::stat(pids[1]).is_none());
        node.start_containerd();

        assert_eq!((ends.wait().unwrap(), stays.pid()), (7, pids[0]));
        let events = node.events();
        assert_eq!(stays.output("echo again"), "again\n");
        stays.kill(SIGKILL).unwrap();
        events.until(stays.id(), "exit 137");
    });
}

#[test]
fn a_dead_shims_task_is_cleaned_up_and_its_id_is_free_again() {
    lab::test(|node| {
        let events = node.events();
        let id = {
            let task = node.launch(Spec::idle());
            procs::kill_shim(task.shim_pid());
            assert!(
                events.until(task.id(), "delete").ends_with(&["exit 137".into(), "delete".into()])
            );
            wait_until("containerd forgets it", || {
                task.state().is_err() && !node.bundle(task.id()).exists()
            });
            task.id().to_owned()
        };
        let again = node.draft(Spec::shell("echo again")).with(|draft| draft.id = id).launch();
        assert_eq!(again.finish().success(), "again\n");
    });
}

#[test]
fn run_by_hand_it_says_what_it_is() {
    lab::test(|node| {
        assert_contains(
            lab::run(&mut Command::new(node.shim())),
            "ctr run --rm --runtime io.containerd.rust.v2",
        );
        let version = format!("containerd-shim-rust-v2 {}\n", env!("CARGO_PKG_VERSION"));
        assert_eq!(lab::run(Command::new(node.shim()).arg("-v")), version);
    });
}

#[test]
fn a_stray_signal_leaves_the_shim_alone_and_sigusr1_logs_its_state() {
    lab::test(|node| {
        let task = node.launch(Spec::idle());
        for signal in [SIGUSR2, SIGHUP, SIGALRM, SIGUSR1] {
            procs::kill(task.shim_pid(), signal);
        }
        node.wait_for_log(&format!("{}: init has pid {}, and is Running", task.id(), task.pid()));
        assert_eq!(task.output("echo alive"), "alive\n");
    });
}

#[test]
fn a_rootless_containerd_is_refused_by_name() {
    lab::test(|node| {
        let mut start = Command::new("unshare");
        start.arg("--map-root-user").arg(node.shim()).current_dir(node.scratch());
        start.args(["-namespace", "default", "-address", "/none", "-id", "a", "start"]);
        let said = String::from_utf8(start.output().unwrap().stderr).unwrap();
        assert_contains(said, "rootless containerd");
    });
}
