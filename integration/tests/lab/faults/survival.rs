//! One process of a shim dies, and its containers go on.

use std::fs::{self, File};
use std::thread;

use lab::cri::api::ContainerState;
use lab::leaks::Inventory;
use lab::procs::Role::{self, Keeper, Server};
use lab::streams::Io;
use lab::task::Status;
use lab::{Node, Spec, assert_contains, crash, procs, program, shell, wait_for, wait_until};
use nix::sys::signal::{SIGABRT, SIGCONT, SIGKILL, SIGSTOP};

use super::{assert_true_or_unknown, await_end};

const UNTIL_END: &str = "until [ -e /tmp/end ]; do usleep 2000; done";

fn end(init: i32) {
    File::create(format!("/proc/{init}/root/tmp/end")).unwrap();
}

fn listed(node: &Node, id: &str) -> lab::Value {
    node.listed_tasks().into_iter().find(|task| task["id"] == id).unwrap()
}

#[test]
fn after_any_three_kills_the_exit_status_is_true_or_said_to_be_unknown() {
    lab::test(|node| {
        let sequence = |length: u32, bits: u32| -> Vec<Role> {
            (0..length).map(|at| [Server, Keeper][(bits >> at & 1) as usize]).collect()
        };
        for kills in
            (1..=3).flat_map(|length| (0..1 << length).map(move |bits| sequence(length, bits)))
        {
            eprintln!("{kills:?}");
            let task = node.launch(Spec::shell(&format!("{UNTIL_END}; echo last words; exit 42")));
            let (pid, exec) =
                (task.pid(), task.exec("until [ -e /tmp/go ]; do usleep 2000; done; exit 9"));
            let statuses = thread::scope(|scope| {
                let waits =
                    [scope.spawn(|| task.wait().unwrap()), scope.spawn(|| exec.wait().unwrap())];
                for role in &kills {
                    procs::kill_one(task.id(), *role);
                    assert_eq!((task.status(), task.pid()), (Status::Running, pid));
                }
                assert_eq!(listed(node, task.id())["recoveries"], kills.len());
                task.output("touch /tmp/go");
                let [init, exec] = waits;
                let execs_status = exec.join().unwrap();
                end(pid);
                [(init.join().unwrap(), 42), (execs_status, 9)]
            });
            // The first kill makes them the keeper's.
            assert_true_or_unknown(node, &statuses, kills[1..].contains(&Keeper));
            assert_eq!(task.finish().stdout, "last words\n");
        }
    });
}

#[test]
fn an_exit_while_there_is_no_server_is_told_by_the_next() {
    lab::test(|node| {
        let events = node.events();
        let task = node.launch(Spec::shell(&format!("{UNTIL_END}; seq 3; exit 42")));
        let (init, server) = (task.pid(), task.shim_pid());
        let keeper = procs::keeper_of(server).unwrap();
        procs::kill(keeper, SIGSTOP);
        wait_until("it has stopped", || procs::stat(keeper).unwrap().state == 'T');
        procs::kill(server, SIGKILL);
        end(init);
        await_end(init);
        procs::kill(keeper, SIGCONT);
        let output = task.finish();
        assert_eq!((output.status, output.stdout.as_str()), (42, "1\n2\n3\n"));
        task.delete().unwrap();
        let mut told = events.until(task.id(), "delete");
        told.dedup();
        assert_eq!(told, ["create", "start", "exit 42", "delete"]);
    });
}

#[test]
fn a_containerd_that_is_down_or_starting_notices_nothing() {
    lab::test(|node| {
        let pod = node.pod();
        let container = pod.run(&format!("{UNTIL_END}; exit 42"));
        let (pid, id) = (container.pid(), container.id.as_str());
        node.stop_containerd(SIGKILL);
        for role in [Keeper, Server] {
            procs::kill_one(id, role);
            procs::kill_one(&pod.id, role);
        }
        thread::scope(|scope| {
            let starting = scope.spawn(|| {
                node.start_containerd();
                node.await_cri();
            });
            while !starting.is_finished() {
                procs::kill_one(id, Server);
                procs::kill_one(&pod.id, Server);
            }
        });
        assert_eq!((container.pid(), container.output("echo alive")), (pid, "alive\n".into()));
        let name = listed(node, id)["pod"].as_str().unwrap().to_owned();
        let words = format!(r#"its server was killed" runtime=rust shim={id} pod="{name}""#);
        node.wait_for_log(&words);
        end(pid);
        let status = wait_for("it exits", || {
            container.try_status().ok().filter(|it| it.state() == ContainerState::ContainerExited)
        });
        assert_eq!(status.exit_code, 42);
        pod.remove().unwrap();
    });
}

#[test]
fn a_shim_that_hosts_several_tasks_keeps_them_all() {
    lab::test(|node| {
        let events = node.events();
        let bundles = [0, 1, 2].map(|_| node.write_bundle(node.draft(Spec::idle())));
        let shim = bundles[0].start_shim(b"");
        let pids = bundles.each_ref().map(|bundle| shim.launch(bundle));
        for role in [Keeper, Server, Server] {
            assert_eq!(procs::kill_one(&bundles[0].id, role), shim.pid());
        }
        for (bundle, pid) in bundles.iter().zip(pids) {
            assert!(procs::is_alive(pid));
            shim.remove(&bundle.id);
            assert!(events.until(&bundle.id, "delete").contains(&"exit 137".to_owned()));
        }
    });
}

#[test]
fn an_aborted_server_or_keeper_is_replaced() {
    lab::test(|node| {
        let task = node.launch(Spec::idle());
        let pid = task.pid();
        for victim in [Some, procs::keeper_of] {
            let server = task.shim_pid();
            procs::kill(victim(server).unwrap(), SIGABRT);
            wait_until("it is replaced", || {
                procs::shim_of(task.id()).is_some_and(|new| new != server)
            });
            assert_eq!((task.pid(), task.output("echo alive")), (pid, "alive\n".into()));
        }
        node.wait_for_log("its shim has recovered after its server crashed with status 134");
        node.wait_for_log("its shim has recovered after its keeper died");
    });
}

#[test]
fn a_call_that_crashes_the_server_fails_alone() {
    lab::test(|node| {
        node.install_shim(&program("debug-shim"));
        let task = node.launch(Spec::shell(&format!("{UNTIL_END}; exit 42")));
        node.install_shim(&program("containerd-shim-rust-v2"));
        let (pid, other) =
            (task.pid(), task.exec("until [ -e /tmp/go ]; do usleep 2000; done; exit 9"));
        thread::scope(|scope| {
            let wait = scope.spawn(|| other.wait().unwrap());
            let trigger = crash::arm("stats-asked", "abort");
            assert!(task.raw_metrics().unwrap().is_empty());
            node.wait_for_log("a Stats call keeps crashing this shim's server");
            drop(trigger);
            assert_eq!(listed(node, task.id())["recoveries"], 3);

            // These have begun their work by then, and it must be undone.
            for point in ["exec-added", "exec-parked", "release-saved"] {
                let _trigger = crash::arm(point, "abort");
                let exec = task
                    .add_exec(point, task.spec.exec(&["touch", "/tmp/end"]), Io::default())
                    .unwrap();
                assert_contains(exec.start().unwrap_err().message(), "Start keeps crashing");
                exec.delete().unwrap();
            }
            task.output("touch /tmp/go");
            assert_eq!(wait.join().unwrap(), 9);
        });
        assert_eq!(
            (task.pid(), task.status(), task.raw_metrics().unwrap().len()),
            (pid, Status::Running, 1)
        );
        end(pid);
        assert_eq!(task.finish().status, 42);
    });
}

#[test]
fn a_create_that_crashes_the_server_leaves_nothing() {
    lab::test(|node| {
        node.install_shim(&program("debug-shim"));
        let (before, trigger) = (Inventory::take(node), crash::arm("create-received", "abort"));
        assert_contains(node.refusal(Spec::idle()), "Create keeps crashing");
        drop(trigger);
        before.assert_nothing_added(node);
        node.install_shim(&program("containerd-shim-rust-v2"));
    });
}

#[test]
fn a_server_that_cannot_stay_up_ends_its_task_and_no_other() {
    lab::test(|node| {
        let neighbour = node.launch(Spec::idle());
        node.install_shim(&program("debug-shim"));
        let before = Inventory::take(node);
        let task = node.launch(Spec::idle());
        node.install_shim(&program("containerd-shim-rust-v2"));
        let (init, _trigger) = (task.pid(), crash::arm("server-restored", "abort"));
        procs::kill(task.shim_pid(), SIGKILL);
        node.wait_for_log("its server cannot stay up");
        await_end(init);
        drop(task);
        before.assert_nothing_added(node);
        assert_eq!(neighbour.output("echo alive"), "alive\n");
    });
}

#[test]
fn a_hook_that_is_run_again_has_lost_the_children_of_its_first_run() {
    lab::test(|node| {
        for role in [Server, Keeper] {
            let notes = node.scratch();
            let script = format!(
                "cd {notes:?}; [ -e child ] && exit; sleep 1000 & echo $! >new; mv new child; wait"
            );
            let hook = lab::json!({"path": "/bin/sh", "args": ["sh", "-c", script], "env": ["PATH=/usr/bin:/bin"]});
            let draft = node.draft(Spec::idle().push("hooks.createRuntime", hook));
            let id = draft.id.clone();
            thread::scope(|scope| {
                let task = scope.spawn(|| draft.launch());
                let child =
                    wait_for("the hook runs", || fs::read_to_string(notes.join("child")).ok());
                procs::kill_one(&id, role);
                assert_eq!(task.join().unwrap().output("echo alive"), "alive\n");
                await_end(child.trim().parse().unwrap());
            });
        }
    });
}

#[test]
fn a_server_that_has_used_up_its_descriptors_is_replaced() {
    lab::test(|node| {
        shell(&format!("prlimit --pid {} --nofile=1024:1024", node.containerd_pid().unwrap()));
        let task = node.launch(Spec::idle());
        let sleep = || task.try_exec(task.spec.exec(&["sleep", "1000"]), Io::default());
        let mut execs: Vec<_> = std::iter::from_fn(|| sleep().ok()).collect();
        assert!(execs.len() > 20);
        for role in [Server, Server] {
            procs::kill_one(task.id(), role);
            assert_eq!(task.status(), Status::Running);
        }
        let last = execs.pop().unwrap();
        assert_eq!(last.kill(SIGKILL).and_then(|()| last.wait()).unwrap(), 137);
    });
}

#[test]
fn input_ends_although_the_server_dies_as_it_learns_of_that() {
    lab::test(|node| {
        node.install_shim(&program("debug-shim"));
        let io = Io { stdin: true, uri: Some(String::new()), ..Io::default() };
        let task = node.draft(Spec::shell("exit $(cat)")).io(io).launch();
        node.install_shim(&program("containerd-shim-rust-v2"));
        let trigger = crash::arm("copier-reported", "server");
        task.streams.stdin.write("42");
        task.close_stdin().unwrap();
        assert_eq!((task.wait().unwrap(), trigger.has_fired()), (42, true));
    });
}

#[test]
fn a_new_logger_writes_to_the_same_file_wherever_its_path_now_leads() {
    lab::test(|node| {
        let logs = node.scratch();
        let io = Io { uri: Some(format!("file://{}/log", logs.display())), ..Io::default() };
        let task = node.draft(Spec::shell(&format!("{UNTIL_END}; echo late"))).io(io).launch();
        shell(&format!("cd {logs:?}; mv log moved; touch victim; ln -s victim log"));
        let logger = procs::all().into_iter().find(|it| it.comm == "shim:log").unwrap().pid;
        procs::kill(logger, SIGKILL);
        end(task.pid());
        task.wait().and_then(|_| task.delete()).unwrap();
        let read = |name| fs::read_to_string(logs.join(name)).unwrap();
        assert_eq!([read("moved"), read("victim")], ["late\n", ""]);
    });
}

#[test]
fn an_interrupted_create_leaves_no_second_logger_and_repeats_no_failure() {
    lab::test(|node| {
        node.install_shim(&program("debug-shim"));
        let uri = format!(
            "binary://{}?log-to={}&stubborn",
            program("payload").display(),
            node.scratch().display()
        );
        let trigger = crash::arm("create-received", "server");
        let task = node
            .draft(Spec::shell("sleep 1000"))
            .io(Io { uri: Some(uri), ..Io::default() })
            .launch();
        assert!(trigger.has_fired());
        let is_logger = |it: &&procfs::process::Stat| {
            it.comm == "payload" && procs::command_line(it.pid).contains("stubborn")
        };
        wait_until("one logger is left", || procs::all().iter().filter(is_logger).count() == 1);
        drop(task);

        // Each would pass if it were run again.
        for (stage, point) in
            [("hooks.createRuntime", "delete-killed"), ("hooks.poststart", "exit-seen")]
        {
            let script = format!(
                "cd {:?}; [ -e ran ] && exit; touch ran; echo only once >&2; exit 1",
                node.scratch()
            );
            let hook = lab::json!({"path": "/bin/sh", "args": ["sh", "-c", script], "env": ["PATH=/usr/bin:/bin"]});
            let trigger = crash::arm(point, "server");
            let started =
                node.draft(Spec::idle().push(stage, hook)).create().and_then(|task| task.start());
            assert_contains(started.unwrap_err().message(), "only once");
            assert!(trigger.has_fired());
        }
        node.install_shim(&program("containerd-shim-rust-v2"));
    });
}

#[test]
fn a_container_can_read_neither_the_state_nor_the_journal() {
    lab::test(|node| {
        // As root, and with the shim in sight.
        let task = node.launch(Spec::idle().host_namespace("pid"));
        let server = task.shim_pid();
        let keeper = procs::keeper_of(server).unwrap();
        let files = shell(&format!("find /proc/{server}/fd /proc/{keeper}/fd -lname '/memfd:*'"));
        let said = task.output(&format!("cat {} 2>&1 || true", files.replace('\n', " ")));
        // A box of the journal may have been replaced since.
        let is_refusal = |line: &str| line.ends_with("Permission denied");
        assert!(
            said.lines().all(|line| is_refusal(line) || line.contains("No such file")),
            "{said}"
        );
        assert!(said.lines().any(is_refusal), "{files}: {said}");
        let own = task.output(&format!("ls -l /proc/self/fd /proc/{}/fd", task.pid()));
        assert!(!own.contains("memfd"), "{own}");
    });
}

#[test]
fn the_journal_and_the_state_do_not_grow_with_the_calls() {
    lab::test(|node| {
        let task = node.launch(Spec::idle());
        let mut most = 0;
        for round in 0..1500 {
            match round % 10 {
                0 => drop(task.output("true")),
                _ => drop(task.raw_metrics().unwrap()),
            }
            most = most.max(procs::memory_file_bytes(task.shim_pid()));
        }
        assert!((1..=48 << 10).contains(&most), "{most} bytes");
    });
}
