//! A caller gives up just as its call succeeds, and nobody starts or deletes what it has made.

use std::cell::Cell;
use std::time::Duration;

use lab::cri::Pod;
use lab::direct::Shim;
use lab::streams::Io;
use lab::task::Code;
use lab::{Node, Spec, assert_contains, cancel_after, json, procs, program, wait_for, wait_until};
use nix::sys::signal::{SIGCONT, SIGKILL};

use super::await_end;

/// Calls under the shortest deadline that will do.
fn in_time<T>(mut attempt: impl FnMut(Duration) -> Option<T>) -> T {
    let mut limit = Duration::from_millis(250);
    wait_for("a deadline is long enough", || {
        limit *= 2;
        attempt(limit)
    })
}

/// Has the deadline pass after the shim's Create, while containerd asks for the pid.
/// Returns the shim, which is stopped, and its task's id.
fn give_up_after_create(node: &Node, call: impl Fn(Duration)) -> (i32, String) {
    node.install_shim(&program("debug-shim"));
    let trigger = lab::crash::arm("pid-asked", "stop");
    in_time(|limit| {
        call(limit);
        trigger.has_fired().then_some(())
    });
    node.wait_for_log("failed to get task pid");
    node.install_shim(&program("containerd-shim-rust-v2"));
    let is_stopped = |stat: &procfs::process::Stat| stat.state == 'T';
    let shim = wait_for("the shim stops", || procs::all().into_iter().find(is_stopped)).pid;
    let line = procs::command_line(shim);
    (shim, line.split(' ').skip_while(|word| *word != "-id").nth(1).unwrap().to_owned())
}

fn give_up_on_a_container(pod: &Pod, node: &Node) -> (i32, String) {
    give_up_after_create(node, |limit| {
        let container = pod.create(&["true"], |_| {}).unwrap();
        drop(cancel_after(limit, || container.start()));
    })
}

fn from_cri() -> Spec {
    Spec::idle().set("annotations", json!({"io.kubernetes.cri.container-type": "container"}))
}

#[test]
fn a_pod_is_removed_although_cri_has_lost_a_containers_task() {
    lab::test(|node| {
        let (pod, events) = (node.pod(), node.events());
        let sibling = pod.run("exec payload pause");
        let (shim, id) = give_up_on_a_container(&pod, node);
        procs::kill(shim, SIGCONT);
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
        procs::kill(shim, SIGCONT);
        await_end(shim);
        wait_until("no pod is listed", || node.pods().unwrap().is_empty());
    });
}

#[test]
fn a_lost_task_is_removed_although_it_was_killed_first() {
    lab::test(|node| {
        let pod = node.pod();
        let (shim, id) = give_up_on_a_container(&pod, node);
        let task = node.listed_tasks().into_iter().find(|task| task["id"] == id);
        procs::kill(task.unwrap()["pid"].as_i64().unwrap() as i32, SIGKILL);
        procs::kill(shim, SIGCONT);
        await_end(shim);
        wait_until("the pod is removed", || pod.remove().is_ok());
    });
}

#[test]
fn a_shim_that_hosts_a_whole_pod_tells_of_a_lost_tasks_end_itself() {
    lab::test(|node| {
        let (events, sandbox) = (node.events(), node.write_bundle(node.draft(Spec::idle())));
        let shim = sandbox.start_shim(b"");
        let pause = shim.launch(&sandbox);
        let lost = in_time(|limit| {
            let (mut connection, bundle) =
                (Shim::connect(&shim.address), node.write_bundle(node.draft(from_cri())));
            connection.limit = limit;
            connection.create(&bundle).ok().map(|_| bundle)
        });
        assert_eq!(events.until(&lost.id, "delete"), ["create", "exit 137", "delete"]);
        assert!(procs::is_alive(pause));
        shim.remove(&sandbox.id);
    });
}

#[test]
fn only_what_cri_has_not_started_in_time_is_taken_away() {
    lab::test(|node| {
        let longest = Cell::new(Duration::ZERO);
        let create = |spec: Spec, is_started: bool| {
            in_time(|limit| {
                longest.set(limit.max(longest.get()));
                let draft = node.draft(spec.clone());
                let id = draft.id.clone();
                let task = cancel_after(limit, || draft.create()).ok();
                task.filter(|task| !is_started || task.start().is_ok()).or_else(|| {
                    node.forget_container(&id);
                    None
                })
            })
        };
        let (foreign, started) = (create(Spec::idle(), false), create(from_cri(), true));
        let add = |name: &str, limit: Duration| {
            let (id, process) = (format!("{name}{}", limit.as_millis()), ["payload", "pause"]);
            cancel_after(limit, || {
                started.add_exec(&id, started.spec.exec(&process), Io::default())
            })
        };
        let running = in_time(|limit| {
            longest.set(limit.max(longest.get()));
            add("running", limit).ok().filter(|exec| exec.start().is_ok())
        });
        let patient = add("patient", lab::PATIENCE * 10).unwrap();

        // The other short deadlines have passed when it goes.
        let lost = in_time(|limit| add("lost", longest.get() + limit).ok());
        wait_until("the exec is gone", || lost.state().is_err_and(|e| e.code() == Code::NotFound));

        assert!(procs::is_alive(started.pid()) && procs::is_alive(running.pid()));
        foreign.start().and(patient.start()).unwrap();
    });
}
