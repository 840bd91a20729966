//! Processes in uninterruptible sleep, which SIGKILL cannot end.

use std::fs;

use lab::cri::{self, api};
use lab::faults::{DeadMount, Mounted, is_attached};
use lab::leaks::Inventory;
use lab::task::Status;
use lab::{Node, Spec, assert_contains, procs, shell, wait_until};
use nix::sys::signal::SIGKILL;

use super::{assert_queries_answer, await_end};

fn abandon_after(node: &Node, value: &str) {
    node.configure(format!("[teardown]\nabandon_after = '{value}'"));
}

fn with_dead_mount(dead: &DeadMount, script: &str) -> Spec {
    Spec::shell(script).bind(&dead.path, "/dead", "rbind")
}

#[test]
fn with_never_a_stuck_init_stays_and_answers_until_it_wakes() {
    lab::test(|node| {
        abandon_after(node, "never");
        let dead = DeadMount::new(node);
        let task = node.launch(with_dead_mount(&dead, "exec ls /dead/x"));
        dead.await_victims(1);
        task.kill(SIGKILL).unwrap();
        assert!(task.delete().is_err());
        assert_queries_answer(&task);
        // It would be alive when the others are moved out of the cgroup and its limits.
        assert!(task.try_exec(task.spec.exec(&["true"]), Default::default()).is_err());
        drop(dead);
        assert_eq!(task.wait().unwrap(), 137);
    });
}

#[test]
fn a_pod_with_a_stuck_process_is_let_go_and_only_that_process_remains() {
    lab::test(|node| {
        abandon_after(node, "1s");
        node.await_cri();
        let modes =
            [api::NamespaceMode::Container, api::NamespaceMode::Pod, api::NamespaceMode::Node];
        for (mode, script) in modes
            .into_iter()
            .flat_map(|mode| [(mode, "exec ls /dead/x"), (mode, "ls /dead/x; true")])
        {
            let dead = DeadMount::new(node);
            let before = Inventory::take(node);
            let pod = node.try_pod("rust", |config| cri::namespaces(config).set_pid(mode)).unwrap();
            pod.run_with(&["sh", "-c", script], |config| cri::mount(config, &dead.path, "/dead"));
            dead.await_victims(1);
            let stuck = procs::all().into_iter().find(|stat| stat.comm == "ls").unwrap().pid;
            pod.remove().unwrap();

            // An init that waits for the stuck process cannot end either.
            let is_waiting = |item: &String| {
                ["(ls)", "(sh)", "(payload)"].iter().any(|name| item.ends_with(name))
            };
            let is_abandoned = || {
                fs::read_to_string(format!("/proc/{stuck}/cgroup"))
                    .unwrap()
                    .lines()
                    .all(|line| line.ends_with("-abandoned"))
            };
            wait_until(&format!("it is abandoned ({mode:?}, {script})"), is_abandoned);
            let metrics = || lab::run(&mut node.ctl(&["metrics"]));
            wait_until("it is counted", || !metrics().contains("abandoned_processes_total 0"));
            before.assert_only_added(node, is_waiting);
            node.wait_for_log(&format!("pid {stuck} (ls), in state D, waiting in "));
            drop(dead);
            await_end(stuck);
            wait_until("its init has ended too", || before.added(node).is_empty());
        }
    });
}

#[test]
fn an_init_that_exits_while_a_child_is_stuck_is_reported_with_its_own_code() {
    lab::test(|node| {
        abandon_after(node, "1s");
        let dead = DeadMount::new(node);
        let task = node.launch(with_dead_mount(&dead, "trap 'exit 7' USR1; ls /dead/x & wait"));
        dead.await_victims(1);
        task.kill(nix::sys::signal::SIGUSR1).unwrap();
        assert_eq!(task.wait().and(task.delete()).unwrap(), 7);
    });
}

#[test]
fn a_process_that_is_stuck_inside_its_own_exit_is_reported_and_swept_up_later() {
    lab::test(|node| {
        abandon_after(node, "1s");
        let dead = DeadMount::new(node);
        let task = node.launch(with_dead_mount(&dead, "exec 3</dead/file; exec payload pause"));
        task.streams.stdout.wait_for("waiting");
        task.kill(SIGKILL).unwrap();
        dead.await_victims(1);
        assert_eq!(task.wait().and(task.delete()).unwrap(), 137);
    });
}

#[test]
fn a_stuck_exec_delays_neither_the_exit_nor_the_delete_and_nothing_stays_once_it_wakes() {
    lab::test(|node| {
        let (dead, events) = (DeadMount::new(node), node.events());
        let task = node.launch(with_dead_mount(&dead, "exec payload pause").host_namespace("pid"));
        let exec = task.exec("exec ls /dead/x");
        dead.await_victims(1);
        assert_queries_answer(&task);
        assert_eq!([task.wait().unwrap(), exec.wait().unwrap()], [137, 137]);
        task.delete().unwrap();
        assert_eq!(
            events
                .until(task.id(), "delete")
                .iter()
                .filter(|event| event.starts_with("exit"))
                .count(),
            2
        );
        assert!(task.cgroup("pids").exists());
    });
}

#[test]
fn a_leftover_whose_sweeper_died_is_swept_by_a_later_shim() {
    lab::test(|node| {
        let dead = DeadMount::new(node);
        let task = node.launch(
            with_dead_mount(&dead, "ls /dead/x & exec payload pause").host_namespace("pid"),
        );
        dead.await_victims(1);
        task.kill(SIGKILL).and(task.wait()).and(task.delete()).unwrap();
        let (id, cgroup) = (task.id().to_owned(), task.cgroup("pids"));
        drop(task);
        let again = || node.draft(Spec::new(&["true"])).with(|draft| draft.id.clone_from(&id));
        assert_contains(again().refusal(), "still occupies this cgroup");

        let sweeper = procs::all().into_iter().find(|stat| stat.comm == "shim:sweep").unwrap().pid;
        procs::kill(sweeper, SIGKILL);
        await_end(sweeper);
        drop(dead);
        assert!(cgroup.exists());
        again().launch().finish().success();
    });
}

#[test]
fn a_disk_that_the_stuck_process_does_not_use_is_synced_and_let_go() {
    lab::test(|node| {
        abandon_after(node, "1s");
        let (dead, (disk, image)) = (DeadMount::new(node), Mounted::disk(node));
        let spec = with_dead_mount(&dead, "echo precious >'/my disk/file'; exec ls /dead/x");
        let spec = spec
            .bind(&disk.0, "/my disk", "rbind rshared")
            .set("linux.rootfsPropagation", "rshared");
        let task = node.launch(spec);
        dead.await_victims(1);
        task.kill(SIGKILL).and(task.wait()).and(task.delete()).unwrap();
        assert!(fs::read(&image).unwrap().windows(8).any(|bytes| bytes == b"precious"));
        assert!(disk.0.join("file").exists(), "the host's own mount stays");
        drop(disk);
        wait_until("the disk is free", || !is_attached(&image));
    });
}

#[test]
fn a_stuck_process_that_holds_a_writable_disk_is_not_abandoned() {
    lab::test(|node| {
        abandon_after(node, "1s");
        for (script, has_own_pids) in
            [("exec ls /dead/x 9>/disk/file", true), ("cd /disk; ls /dead/x; true", false)]
        {
            let (dead, (disk, _)) = (DeadMount::new(node), Mounted::disk(node));
            let spec = with_dead_mount(&dead, script).bind(&disk.0, "/disk", "rbind");
            let task = node.launch(if has_own_pids { spec } else { spec.host_namespace("pid") });
            dead.await_victims(1);
            task.kill(SIGKILL).unwrap();
            if has_own_pids {
                node.wait_for_log("on a writable disk");
                assert_eq!(task.status(), Status::Running);
            } else {
                task.wait().unwrap();
                assert_contains(
                    task.delete().unwrap_err().message(),
                    "still holds \"/disk\", on a writable disk",
                );
            }
            drop(dead);
            assert_eq!(task.wait().and(task.delete()).unwrap(), 137);
        }
    });
}

#[test]
fn a_call_that_is_stuck_on_a_disk_holds_it_though_no_file_is_open() {
    lab::test(|node| {
        abandon_after(node, "1s");
        let (disk, _) = Mounted::disk(node);
        shell(&format!("fsfreeze --freeze {:?}", disk.0));
        let task = node.launch(Spec::shell("exec mkdir /disk/new").bind(&disk.0, "/disk", "rbind"));
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            wait_until("it is stuck", || {
                procs::stat(task.pid()).is_some_and(|it| it.comm == "mkdir" && it.state == 'D')
            });
            task.kill(SIGKILL).unwrap();
            node.wait_for_log("a stuck process still holds");
            assert_eq!(task.status(), Status::Running);
        }));
        // Or nothing would ever end it.
        shell(&format!("fsfreeze --unfreeze {:?}", disk.0));
        outcome.unwrap();
        assert_eq!(task.wait().unwrap(), 137);
    });
}

#[test]
fn when_the_shim_is_dead_too_the_disks_are_let_go_at_once() {
    lab::test(|node| {
        abandon_after(node, "never");
        let (dead, (disk, image)) = (DeadMount::new(node), Mounted::disk(node));
        let spec = with_dead_mount(&dead, "exec ls /dead/x").bind(&disk.0, "/disk", "rbind");
        let (events, task) = (node.events(), node.launch(spec));
        dead.await_victims(1);
        procs::kill_shim(task.shim_pid());
        events.until(task.id(), "exit 137");
        drop(disk);
        wait_until("the disk is free", || !is_attached(&image));
        drop(dead);
    });
}
