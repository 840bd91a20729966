//! containerd goes away, at any moment, and comes back.

use std::thread;

use lab::task::Status;
use lab::{Spec, procs, wait_until};
use nix::sys::signal::{SIGCONT, SIGHUP, SIGKILL, SIGSTOP, SIGTERM, SIGUSR1};

use super::{await_end, blocking_hook};

#[test]
fn a_container_that_exits_during_an_outage_keeps_its_code_and_its_output() {
    lab::test(|node| {
        let pod = node.pod();
        for signal in [SIGHUP, SIGTERM, SIGKILL] {
            // More than a fifo holds, with no reader until containerd is back.
            let container = pod.run("trap 'seq 20000; exit 7' USR1; echo ready; sleep 1000 & wait");
            container.wait_for_log("ready");
            let pid = container.pid();
            node.stop_containerd(signal);
            procs::kill(pid, SIGUSR1);
            await_end(pid);
            node.start_containerd();
            node.await_cri();
            assert_eq!(container.exited().exit_code, 7, "{signal}");
        }
    });
}

#[test]
fn a_writer_waits_out_an_outage_without_a_signal_or_a_lost_line() {
    lab::test(|node| {
        let pod = node.pod();
        let container = pod.run(
            "trap 'seq 100000; echo end $?' USR1; echo ready; while :; do sleep 1000 & wait; done",
        );
        container.wait_for_log("ready");
        let (pid, shim) = (container.pid(), procs::shim_of(&container.id).unwrap());
        node.stop_containerd(SIGKILL);
        procs::kill(pid, SIGUSR1);
        wait_until("the writer blocks", || {
            procs::all().iter().any(|stat| stat.comm == "seq" && stat.state == 'S')
        });
        procs::await_idle(shim);
        node.start_containerd();
        node.await_cri();
        container.wait_for_log("end");
        let numbers: String = (1..=100_000).map(|number| format!("{number}\n")).collect();
        assert!(container.log() == format!("ready\n{numbers}end 0\n"));
    });
}

#[test]
fn a_crash_during_a_create_hook_leaves_nothing_and_frees_the_id() {
    lab::test(|node| {
        let (before, directory) = (lab::leaks::Inventory::take(node), node.scratch());
        let draft = node.draft(Spec::idle().push("hooks.createRuntime", blocking_hook(&directory)));
        let id = draft.id.clone();
        thread::scope(|scope| {
            let creating = scope.spawn(|| draft.create().is_ok());
            wait_until("the hook runs", || directory.join("running").exists());
            node.stop_containerd(SIGKILL);
            assert!(!creating.join().unwrap());
        });
        node.start_containerd();
        before.assert_nothing_added(node);
        node.forget_container(&id);
        node.draft(Spec::new(&["true"])).with(|draft| draft.id = id).launch().finish().success();
    });
}

#[test]
fn a_crash_at_any_moment_of_a_create_leaves_no_shim_that_nobody_knows() {
    lab::test(|node| {
        let record = || {
            std::fs::read_dir("/run/containerd-shim-rust").is_ok_and(|mut all| all.next().is_some())
        };
        let has = |id: &str, file: &str| node.bundle(id).join(file).exists();
        let moments: [&dyn Fn(&str) -> bool; 6] = [
            &|id| has(id, "config.json"),
            &|id| has(id, "log"),
            &|id| has(id, "address"),
            &|id| has(id, "bootstrap.json"),
            &|_| record(),
            &|id| has(id, "rootfs/bin"),
        ];
        let before = lab::leaks::Inventory::take(node);
        for has_come in moments.iter().cycle().take(12) {
            let draft = node.draft(Spec::idle());
            let id = draft.id.clone();
            thread::scope(|scope| {
                let creating = scope.spawn(|| drop(draft.create().map(std::mem::forget)));
                while !has_come(&id) && !creating.is_finished() {
                    thread::yield_now();
                }
                node.stop_containerd(SIGKILL);
            });
            node.start_containerd();
            // If the Create got through, the task is containerd's to delete.
            node.forget_container(&id);
        }
        before.assert_nothing_added(node);
    });
}

#[test]
fn a_task_created_before_a_restart_starts_after_it() {
    lab::test(|node| {
        let task = node.draft(Spec::shell("echo started")).create().unwrap();
        node.restart_containerd(SIGKILL);
        assert_eq!((task.status(), task.pids().unwrap().len()), (Status::Created, 1));
        task.start().unwrap();
        assert_eq!(task.finish().success(), "started\n");
    });
}

#[test]
fn a_shim_that_was_frozen_over_a_restart_goes_when_it_wakes_and_spares_its_successor() {
    lab::test(|node| {
        let spec = Spec::idle().host_namespace("pid");
        let task = node.launch(spec.clone());
        let (init, shim) = (task.pid(), task.shim_pid());
        procs::kill(shim, SIGSTOP);
        node.restart_containerd(SIGKILL);
        await_end(init);
        node.forget_container(task.id());
        let successor = node.draft(spec).with(|draft| draft.id = task.id().into()).launch();
        procs::kill(shim, SIGCONT);
        await_end(shim);
        assert_eq!(successor.output("echo unharmed"), "unharmed\n");
    });
}

#[test]
fn a_dead_shims_task_is_reported_with_its_true_code() {
    lab::test(|node| {
        let bundle = node.write_bundle(node.draft(Spec::shell("exit 0")));
        let shim = bundle.start_shim(b"");
        shim.launch(&bundle);
        lab::ask!(shim, "Wait", WaitRequest { id: &bundle.id }).unwrap();
        let pid = shim.pid();
        procs::kill_shim(pid);
        await_end(pid);
        assert_eq!(bundle.delete().exit_status, 0);
    });
}
