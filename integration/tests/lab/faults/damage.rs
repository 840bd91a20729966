//! Files of our own that are damaged or missing, and teardowns that are cut short.

use std::fs;

use lab::task::Task;
use lab::{Node, Spec, assert_contains, json, procs, program, run, shell, wait_until};
use nix::sys::signal::{SIGKILL, SIGSTOP, SIGTERM};

use super::{await_end, blocking_hook};

const RECORDS: &str = "/run/containerd-shim-rust";

/// With a daemon that only a teardown would end, and a hook that leaves a mark.
fn launch_marked(node: &Node) -> (Task<'_>, std::path::PathBuf) {
    let mark = node.scratch().join("mark");
    let hook = json!({"path": "/bin/sh", "args": ["sh", "-c", format!("echo ran >>{mark:?}")]});
    let spec = Spec::shell("sleep 1000 & exec payload pause").host_namespace("pid");
    (node.launch(spec.push("hooks.poststop", hook)), mark)
}

#[test]
fn a_damaged_or_missing_file_is_named_by_ps_and_stops_no_teardown() {
    lab::test(|node| {
        for (damage, named, is_shim_killed) in [
            ("truncate -s 9 *.json", "read the record", false),
            ("truncate -s 9 *.json", "read the record", true),
            ("rm *.json", "find the record", true),
            ("rm *.json $bundle/record.json", "find the record", false),
        ] {
            let (task, mark) = launch_marked(node);
            shell(&format!("cd {RECORDS}; bundle={:?}; {damage}", node.bundle(task.id())));
            assert_contains(run(&mut node.ctl(&["ps"])), named);
            match is_shim_killed {
                true => procs::kill_shim(task.shim_pid()),
                false => {
                    assert_eq!(task.kill(SIGKILL).and(task.wait()).and(task.delete()).unwrap(), 137)
                }
            }
            wait_until("it is gone", || {
                !task.cgroup("pids").exists() && shell(&format!("ls {RECORDS}")).is_empty()
            });
            assert_eq!(fs::read_to_string(mark).unwrap(), "ran\n", "{damage}");
        }
    });
}

#[test]
fn a_teardown_carries_on_when_containerds_delete_command_is_killed() {
    lab::test(|node| {
        let directory = node.scratch();
        let mark = json!({"path": "/usr/bin/touch", "args": ["touch", directory.join("last")]});
        let spec = Spec::idle().push("hooks.poststop", blocking_hook(&directory));
        let task = node.launch(spec.push("hooks.poststop", mark));
        procs::kill_shim(task.shim_pid());
        wait_until("the hook runs", || directory.join("running").exists());
        let is_delete = |pid: &i32| procs::command_line(*pid).ends_with(" delete");
        let commands = procs::all().into_iter().filter(|it| Some(it.ppid) == node.containerd_pid());
        commands.map(|it| it.pid).filter(is_delete).for_each(|pid| procs::kill(pid, SIGKILL));
        wait_until("the last hook has run", || directory.join("last").exists());
        let log = || fs::read_to_string("/var/log/containerd-shim-rust.log").unwrap_or_default();
        assert_contains(log(), format!("{}: run a hook: shim:hooks did not finish", task.id()));
        // It keeps the bundle until then.
        node.restart_containerd(SIGTERM);
    });
}

#[test]
fn a_link_in_place_of_the_sweepers_log_is_not_followed() {
    lab::test(|node| {
        let victim = node.scratch().join("victim");
        std::os::unix::fs::symlink(&victim, "/var/log/containerd-shim-rust.log").unwrap();
        let failing = json!({"path": "/bin/false"});
        let task = node.launch(Spec::idle().push("hooks.poststop", failing));
        procs::kill_shim(task.shim_pid());
        wait_until("it is gone", || !node.bundle(task.id()).exists());
        assert!(!victim.exists());
    });
}

#[test]
fn a_task_that_containerd_has_dropped_without_a_teardown_goes_when_another_starts() {
    lab::test(|node| {
        let (task, mark) = launch_marked(node);
        let (init, away) = (task.pid(), node.shim().with_extension("away"));
        fs::rename(node.shim(), &away).unwrap();
        procs::kill_shim(task.shim_pid());
        node.wait_for_log("failed to clean up after shim disconnected");
        fs::rename(away, node.shim()).unwrap();
        assert!(procs::is_alive(init));
        node.output(Spec::new(&["true"]));
        await_end(init);
        wait_until("its hook has run", || mark.exists());
        node.restart_containerd(SIGTERM);
        assert_eq!(fs::read_to_string(mark).unwrap(), "ran\n");
    });
}

#[test]
fn deleting_a_stopped_task_spares_a_newer_one_in_its_cgroup() {
    lab::test(|node| {
        for old in [Spec::new(&["true"]), Spec::shell("sleep 1000 &").host_namespace("pid")] {
            let old = node.launch(old);
            old.wait().unwrap();
            if node.setup.systemd {
                wait_until("systemd drops the scope", || !old.cgroup("pids").exists());
            }
            let new =
                node.launch(Spec::idle().set("linux.cgroupsPath", node.cgroups_path(old.id())));
            drop(old);
            assert_eq!(new.output("echo alive"), "alive\n");
        }
    });
}

#[test]
fn a_pause_or_an_update_that_is_stuck_holds_up_no_delete() {
    lab::test(|node| {
        for name in ["shim:update", "shim:pause"] {
            let task = node.launch(Spec::idle());
            let shim = task.shim_pid();
            // Each helper then stops as soon as it has taken its name.
            let mut strace = std::process::Command::new("strace");
            strace.args([
                "-qfo",
                "/dev/null",
                "-e",
                "inject=getppid:delay_enter=600s",
                "-p",
                &shim.to_string(),
            ]);
            let mut strace = strace.spawn().unwrap();
            wait_until("it is traced", || procs::status(shim, "TracerPid") != "0");
            std::thread::scope(|scope| {
                let call = scope.spawn(|| {
                    if name == "shim:pause" { task.pause() } else { task.update(json!({})) }
                });
                let helper = lab::wait_for("it is stuck", || {
                    procs::all().into_iter().find(|it| it.comm == name)
                });
                procs::kill(helper.pid, SIGSTOP);
                strace.kill().and_then(|()| strace.wait()).unwrap();
                procs::kill(task.pid(), SIGKILL);
                assert_eq!(task.wait().and(task.delete()).unwrap(), 137);
                // Its own limit would have given other words.
                let cause = call.join().unwrap().unwrap_err();
                assert!(
                    ["already finished", "stopped state"]
                        .iter()
                        .any(|it| cause.message().contains(it)),
                    "{cause}"
                );
            });
        }
    });
}

#[test]
fn this_binary_cleans_up_after_a_shim_of_the_first_release() {
    lab::test(|node| {
        let old = program("shim-0.1.0");
        if !old.exists() {
            return lab::cannot_run("it needs the project's history, to build release 0.1.0");
        }
        node.install_shim(&old);
        let (task, mark) = launch_marked(node);
        node.install_shim(&program("containerd-shim-rust-v2"));
        let listed = node.listed_tasks();
        assert_eq!(listed[0]["state"], "running");
        assert!(procs::copiers(task.shim_pid()).is_empty());
        procs::kill_shim(task.shim_pid());
        wait_until("its hook has run", || mark.exists());
    });
}
