//! A caller gives up just as its call succeeds, and nobody starts or deletes what it has made.

use std::fs;
use std::path::Path;
use std::time::Duration;

use lab::streams::Io;
use lab::task::Code;
use lab::{Node, Spec, assert_contains, cancel_after, json, procs, program, wait_for, wait_until};
use nix::sys::signal::SIGCONT;

use super::{CRASH_TRIGGERS, await_end};

/// Calls under the shortest deadline that will do.
fn in_time<T>(mut attempt: impl FnMut(Duration) -> Option<T>) -> T {
    let mut limit = Duration::from_millis(250);
    wait_for("a deadline is long enough", || {
        limit *= 2;
        attempt(limit)
    })
}

/// Has the deadline pass after the shim's Create, while containerd asks for the pid.
/// Returns the shim, and its task's id.
fn give_up_after_create(node: &Node, call: impl Fn(Duration)) -> (i32, String) {
    node.install_shim(&program("debug-shim"));
    let trigger = Path::new(CRASH_TRIGGERS).join("pid-asked");
    fs::create_dir_all(CRASH_TRIGGERS).and_then(|()| fs::write(&trigger, "stop")).unwrap();
    in_time(|limit| {
        call(limit);
        (!trigger.exists()).then_some(())
    });
    node.wait_for_log("failed to get task pid");
    node.install_shim(&program("containerd-shim-rust-v2"));
    let is_stopped = |stat: &procfs::process::Stat| stat.state == 'T';
    let shim = wait_for("the shim stops", || procs::all().into_iter().find(is_stopped)).pid;
    procs::kill(shim, SIGCONT);
    let line = procs::command_line(shim);
    (shim, line.split(' ').skip_while(|word| *word != "-id").nth(1).unwrap().to_owned())
}

#[test]
fn a_pod_is_removed_although_cri_has_lost_a_containers_task() {
    lab::test(|node| {
        let (pod, events) = (node.pod(), node.events());
        let sibling = pod.run("exec payload pause");
        let (shim, id) = give_up_after_create(node, |limit| {
            let container = pod.create(&["true"], |_| {}).unwrap();
            drop(cancel_after(limit, || container.start()));
        });
        await_end(shim);
        assert_eq!(events.until(&id, "delete"), ["create", "exit 137", "delete"]);
        assert_contains(node.log(), format!("{id}: CRI has not started this task"));
        assert_eq!(sibling.output("echo alive"), "alive\n");
        wait_until("the pod is removed", || pod.remove().is_ok());
    });
}

#[test]
fn a_pause_task_that_cri_has_lost_goes_with_its_shim() {
    lab::test(|node| {
        node.await_cri();
        let (shim, _) = give_up_after_create(node, |limit| {
            drop(cancel_after(limit, || node.try_pod("rust", |_| {})));
        });
        await_end(shim);
        wait_until("no pod is listed", || node.pods().unwrap().is_empty());
    });
}

#[test]
fn only_what_cri_has_not_started_is_taken_away() {
    lab::test(|node| {
        let from_cri = json!({"io.kubernetes.cri.container-type": "container"});
        let create = |spec: Spec| {
            let created = |limit| cancel_after(limit, || node.draft(spec.clone()).create());
            in_time(|limit| Some((created(limit).ok()?, limit)))
        };
        let (foreign, first) = create(Spec::idle());
        let (started, second) = create(Spec::idle().set("annotations", from_cri));
        started.start().unwrap();
        let running = started.exec("exec payload pause");

        // Its deadline is the last, so the others have passed when it goes.
        let lost = in_time(|limit| {
            let (id, process) = (limit.as_millis().to_string(), started.spec.exec(&["true"]));
            let add = || started.add_exec(&id, process, Io::default());
            cancel_after(limit.max(first).max(second), add).ok()
        });
        wait_until("the exec is gone", || lost.state().is_err_and(|e| e.code() == Code::NotFound));

        assert!(procs::is_alive(started.pid()) && procs::is_alive(running.pid()));
        foreign.start().unwrap();
    });
}
