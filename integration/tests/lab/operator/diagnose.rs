//! `ps` and `sweep`.

use std::fs;

use lab::faults::DeadMount;
use lab::{Node, Spec, Value, assert_contains, procs, run, wait_until};
use nix::sys::signal::{SIGCONT, SIGKILL, SIGSTOP};

use super::{json, outcome};

fn row(node: &Node, id: &str) -> Value {
    node.listed_tasks().into_iter().find(|task| task["id"] == id).unwrap_or_default()
}

#[track_caller]
fn await_reason(node: &Node, id: &str, part: &str) {
    wait_until(&format!("ps says {part:?}"), || {
        row(node, id)["stuck"].as_str().is_some_and(|why| why.contains(part))
    });
}

#[test]
fn ps_lists_pods_and_states_with_containerd_down_and_a_shim_stopped() {
    lab::test(|node| {
        let pod = node.pod();
        let container = pod.run("exec payload pause");
        let (pid, shim) = (container.pid(), procs::shim_of(&container.id).unwrap());
        let tasks = [
            node.draft(Spec::idle()).create().unwrap(),
            node.launch(Spec::idle()),
            node.launch(Spec::shell("exit 3")),
        ];
        tasks[1].pause().and(tasks[2].wait()).unwrap();
        node.stop_containerd(SIGKILL);
        procs::kill(shim, SIGSTOP);

        await_reason(node, &container.id, &format!("its shim is stopped: run `kill -CONT {shim}`"));
        let found = row(node, &container.id);
        let facts =
            ["namespace", "state", "pid", "shim_pid", "shim_version"].map(|key| &found[key]);
        assert_eq!(
            lab::json!(facts),
            lab::json!(["k8s.io", "running", pid, shim, env!("CARGO_PKG_VERSION")])
        );
        assert!(
            ["memory_bytes", "shim_memory_bytes"].iter().all(|key| found[key].as_u64() > Some(0))
        );
        let others = tasks.each_ref().map(|task| row(node, task.id()));
        assert_eq!(others.each_ref().map(|row| &row["state"]), ["created", "paused", "stopped"]);
        assert!(others.iter().all(|row| row["stuck"].is_null()), "{others:?}");
        let table = run(&mut node.ctl(&["ps"]));
        ["default/pod", "  container", "(sandbox)", "stopped (3)"]
            .iter()
            .for_each(|part| assert_contains(&table, part));

        procs::kill(shim, SIGCONT);
        node.start_containerd();
        node.await_cri();
    });
}

#[test]
fn ps_names_a_busy_mount() {
    lab::test(|node| {
        let task = node.launch(Spec::new(&["true"]));
        let held = fs::File::open(node.bundle(task.id()).join("rootfs/etc/passwd")).unwrap();
        await_reason(node, task.id(), &format!("rootfs mount is busy: pid {}", std::process::id()));
        drop(held);
    });
}

#[test]
fn sweep_clears_up_after_dead_shims_and_leaves_live_ones_alone() {
    lab::test(|node| {
        let [live, stopped, orphan] = [(); 3].map(|()| node.launch(Spec::idle()));
        let (pids, shims) = (
            [&live, &stopped, &orphan].map(|task| task.pid()),
            [&stopped, &orphan].map(|task| task.shim_pid()),
        );
        node.stop_containerd(SIGKILL);
        procs::kill(shims[0], SIGSTOP);
        procs::kill_shim(shims[1]);
        await_reason(node, orphan.id(), "its shim is dead");

        let planned = json(&mut node.ctl(&["sweep", "--dry-run"]))["tasks"].take();
        assert_eq!(
            (planned.as_array().unwrap().len(), &planned[0]["id"]),
            (1, &orphan.id().into())
        );
        assert!(pids.into_iter().all(procs::is_alive));
        assert_contains(run(&mut node.ctl(&["sweep"])), "removed");
        assert_eq!(pids.map(procs::is_alive), [true, true, false]);
        assert!(!orphan.cgroup("pids").exists() && row(node, orphan.id()).is_null());
        assert_contains(run(&mut node.ctl(&["sweep"])), "nothing to sweep");
        procs::kill(shims[0], SIGCONT);
        node.start_containerd();
    });
}

#[test]
fn a_swept_task_keeps_its_exit_code_for_containerd() {
    lab::test(|node| {
        let bundle = node.write_bundle(node.draft(Spec::shell("exit 7")));
        let shim = bundle.start_shim(b"");
        shim.launch(&bundle);
        wait_until("it has ended", || row(node, &bundle.id)["exit_status"] == 7);
        procs::kill_shim(shim.pid());
        wait_until("it is swept", || run(&mut node.ctl(&["sweep"])).contains("removed"));
        assert_eq!(bundle.delete().exit_status, 7);
    });
}

#[test]
fn a_leftover_is_shown_with_its_wait_channel_and_swept_once_it_can_be() {
    lab::test(|node| {
        let dead = DeadMount::new(node);
        let spec =
            Spec::shell("ls /dead/x & exec payload pause").bind(&dead.path, "/dead", "rbind");
        let task = node.launch(spec.host_namespace("pid"));
        dead.await_victims(1);
        task.kill(SIGKILL).and(task.wait()).and(task.delete()).unwrap();
        await_reason(node, task.id(), "(ls), in state D, waiting in ");
        assert_eq!(row(node, task.id())["state"], "leftover");
        let (status, said) = outcome(&mut node.ctl(&["sweep"]));
        assert!(status == 3 && said.contains("remains"), "{said}");

        let sweeper = procs::all().into_iter().find(|stat| stat.comm == "shim:sweep").unwrap().pid;
        procs::kill(sweeper, SIGKILL);
        wait_until("the sweeper is dead", || !procs::is_alive(sweeper));
        drop(dead);
        wait_until("it is swept", || {
            let (status, said) = outcome(&mut node.ctl(&["sweep"]));
            status == 0 && said.contains("removed")
        });
        assert!(!task.cgroup("pids").exists());
    });
}
