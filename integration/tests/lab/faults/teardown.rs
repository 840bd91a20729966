//! Stopping and removing finishes and leaves nothing, whatever the container has been up to.

use std::fs::{self, File};
use std::process::Command;
use std::thread;

use lab::cri::{self, api};
use lab::direct::{Code, Shim};
use lab::streams::Io;
use lab::task::Status;
use lab::{Spec, ask, procs, shell, wait_until};
use nix::sys::signal::{SIGCONT, SIGKILL, SIGSTOP};

use super::{await_end, blocking_hook};

#[test]
fn a_paused_task_is_killed() {
    lab::test(|node| {
        let task = node.launch(Spec::idle());
        task.pause().and(task.kill(SIGKILL)).unwrap();
        assert_eq!(task.wait().unwrap(), 137);

        let pod = node.pod();
        let container = pod.run("exec payload pause");
        lab::run(node.ctr().args(["tasks", "pause", &container.id]));
        pod.remove().unwrap();
    });
}

#[test]
fn a_pod_with_a_frozen_child_cgroup_is_removed() {
    lab::test(|node| {
        let pod = node.pod();
        let container = pod.run("exec payload pause");
        let (top, freeze) = match node.is_cgroup_v2() {
            true => ("/sys/fs/cgroup", "echo 1 >cgroup.freeze"),
            false => ("/sys/fs/cgroup/freezer", "echo FROZEN >freezer.state"),
        };
        let child = format!("$(find {top} -name '*{}*')/a/b", container.id);
        shell(&format!(
            "mkdir -p {child}; cd {child}; echo {} >cgroup.procs; {freeze}",
            container.pid()
        ));
        pod.remove().unwrap();
    });
}

#[test]
fn a_pod_whose_daemons_keep_forking_in_the_hosts_pid_namespace_is_removed() {
    lab::test(|node| {
        node.await_cri();
        let pod = node
            .try_pod("rust", |config| cri::namespaces(config).set_pid(api::NamespaceMode::Node))
            .unwrap();
        let container =
            pod.run("hop() { hop & }; setsid sleep 1000 & hop; hop; exec payload pause");
        container.wait_for_log("waiting");
        pod.remove().unwrap();
    });
}

#[test]
fn a_pod_whose_rootfs_is_busy_is_removed_and_the_log_says_how() {
    lab::test(|node| {
        let pod = node.pod();
        let container = pod.run("exec payload pause");
        let _held = File::open(node.bundle(&container.id).join("rootfs/bin")).unwrap();
        pod.remove().unwrap();
        node.wait_for_log("is busy, so it is unmounted lazily");
    });
}

#[test]
fn a_pod_is_removed_after_all_its_shims_have_died() {
    lab::test(|node| {
        let pod = node.pod();
        let container = pod.run("exec payload pause");
        [&container.id, &pod.id]
            .iter()
            .for_each(|id| procs::kill_shim(procs::shim_of(id).unwrap()));
        container.exited();
        pod.remove().unwrap();
    });
}

#[test]
fn a_stopped_shim_holds_up_only_its_own_task() {
    lab::test(|node| {
        let pod = node.pod();
        let [frozen, sibling] = [(); 2].map(|()| pod.run("exec payload pause"));
        let shim = procs::shim_of(&frozen.id).unwrap();
        procs::kill(shim, SIGSTOP);
        sibling.output("true");
        sibling.stop(0).unwrap();
        procs::kill(shim, SIGCONT);
        pod.remove().unwrap();
    });
}

#[test]
fn a_slow_create_holds_up_no_sibling_and_is_called_off_by_a_delete() {
    lab::test(|node| {
        let directory = node.scratch();
        let sibling = node.write_bundle(node.draft(Spec::idle()));
        let slow = node.write_bundle(
            node.draft(Spec::idle().push("hooks.createRuntime", blocking_hook(&directory))),
        );
        let shim = sibling.start_shim(b"");
        shim.launch(&sibling);
        thread::scope(|scope| {
            let creating = scope.spawn(|| Shim::connect(&shim.address).create(&slow));
            wait_until("the hook runs", || directory.join("running").exists());
            ask!(shim, "State", StateRequest { id: &sibling.id }).unwrap();
            ask!(shim, "Pids", PidsRequest { id: &sibling.id }).unwrap();
            ask!(shim, "Stats", StatsRequest { id: &sibling.id }).unwrap();
            shim.remove(&sibling.id);
            assert!(!creating.is_finished());
            assert_eq!(
                ask!(shim, "Delete", DeleteRequest { id: &slow.id }).unwrap_err().code(),
                Code::NOT_FOUND
            );
            assert!(creating.join().unwrap().is_err());
        });
    });
}

#[test]
fn a_task_whose_record_was_removed_can_still_be_killed_and_deleted() {
    lab::test(|node| {
        let task = node.launch(Spec::idle());
        fs::remove_dir_all("/run/containerd-shim-rust").unwrap();
        task.kill(SIGKILL).unwrap();
        assert_eq!(task.wait().and(task.delete()).unwrap(), 137);
    });
}

#[test]
fn an_empty_shim_leaves_although_no_shutdown_comes() {
    lab::test(|node| {
        let bundle = node.write_bundle(node.draft(Spec::idle()));
        let shim = bundle.start_shim(b"");
        shim.launch(&bundle);
        let pid = shim.pid();
        shim.remove(&bundle.id);
        await_end(pid);
    });
}

#[test]
fn of_two_deletes_at_once_one_succeeds_and_an_early_shutdown_still_counts() {
    lab::test(|node| {
        let directory = node.scratch();
        let bundle = node.write_bundle(
            node.draft(Spec::new(&["true"]).push("hooks.poststop", blocking_hook(&directory))),
        );
        let shim = bundle.start_shim(b"");
        shim.launch(&bundle);
        let pid = shim.pid();
        ask!(shim, "Wait", WaitRequest { id: &bundle.id }).unwrap();
        let mut answers = thread::scope(|scope| {
            let deletes = [(); 2]
                .map(|()| scope.spawn(|| ask!(shim, "Delete", DeleteRequest { id: &bundle.id })));
            wait_until("the hook runs", || directory.join("running").exists());
            ask!(shim, "Shutdown", ShutdownRequest {}).unwrap();
            fs::write(directory.join("go"), "").unwrap();
            deletes.map(|delete| {
                delete.join().unwrap().map_or_else(|error| error.code(), |_| Code::OK) as i32
            })
        });
        answers.sort_unstable();
        assert_eq!(answers, [Code::OK as i32, Code::NOT_FOUND as i32]);
        await_end(pid);
    });
}

#[test]
fn a_terminal_exec_whose_client_holds_its_input_does_not_keep_the_shim() {
    lab::test(|node| {
        let task = node.launch(Spec::idle());
        let exec = task
            .try_exec(task.spec.exec(&["cat"]), Io { terminal: true, stdin: true, ..Io::default() })
            .unwrap();
        let _input = File::options().write(true).open(&exec.streams.stdin.path).unwrap();
        assert_eq!(exec.status(), Status::Running);
        let shim = task.shim_pid();
        drop(task);
        await_end(shim);
    });
}

#[test]
fn short_pods_side_by_side_leave_nothing() {
    lab::test(|node| {
        node.await_cri();
        let churn = || {
            for code in 0..6 {
                let pod = node.pod();
                assert_eq!(pod.run(&format!("exit {code}")).exited().exit_code, code);
                pod.remove().unwrap();
            }
        };
        thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(churn))));
    });
}

#[test]
fn a_kill_does_not_wait_for_a_hook_that_hangs_in_start() {
    lab::test(|node| {
        let directory = node.scratch();
        let spec = Spec::idle().push("hooks.poststart", super::blocking_hook(&directory));
        let task = node.draft(spec).create().unwrap();
        std::thread::scope(|scope| {
            let start = scope.spawn(|| task.start());
            wait_until("the hook runs", || directory.join("running").exists());
            task.kill(SIGKILL).unwrap();
            lab::assert_contains(start.join().unwrap().unwrap_err().message(), "was killed");
        });
        assert_eq!(task.wait().and(task.delete()).unwrap(), 137);
    });
}

#[test]
fn a_shim_that_is_killed_while_its_builder_is_stopped_leaves_nothing() {
    lab::test(|node| {
        let directory = node.scratch();
        let draft =
            node.draft(Spec::idle().push("hooks.prestart", super::blocking_hook(&directory)));
        let id = draft.id.clone();
        std::thread::scope(|scope| {
            let create = scope.spawn(|| draft.refusal());
            wait_until("the hook runs", || directory.join("running").exists());
            let builder = procs::all().into_iter().find(|stat| stat.comm == "shim:create").unwrap();
            procs::kill(builder.pid, nix::sys::signal::SIGSTOP);
            procs::kill_shim(procs::shim_of(&id).unwrap());
            create.join().unwrap();
        });
    });
}

#[test]
fn an_unmount_that_is_too_slow_for_delete_is_finished_afterwards() {
    lab::test(|node| {
        let task = node.launch(Spec::idle());
        let shim = task.shim_pid();
        let mut strace = Command::new("strace");
        strace.args(["-qfo", "/dev/null", "-e", "inject=umount2:delay_enter=4s", "-p"]);
        let mut strace = strace.arg(shim.to_string()).spawn().unwrap();
        wait_until("it is traced", || procs::status(shim, "TracerPid") != "0");
        assert_eq!(task.kill(SIGKILL).and(task.wait()).and(task.delete()).unwrap(), 137);
        node.wait_for_log("shim:unmount did not finish");
        wait_until("the sweeper has ended", || strace.try_wait().unwrap().is_some());
    });
}
