//! Execs in numbers, execs that leave children, and clients that vanish.

use std::thread;
use std::time::Duration;

use lab::faults::DeadMount;
use lab::streams::Io;
use lab::{Spec, cancel_after, procs, wait_until};
use nix::sys::signal::SIGKILL;

use super::output::open_without_reading;

#[test]
fn two_hundred_execs_at_once_each_get_their_own_exit_and_leave_no_descriptor() {
    lab::test(|node| {
        let (events, task) = (node.events(), node.launch(Spec::idle()));
        events.until(task.id(), "start");
        let (shim, task) = (task.shim_pid(), &task);
        task.streams.stdout.wait_for("waiting");
        let descriptors = procs::settled_fd_count(shim, task.pid());
        let ids = thread::scope(|scope| {
            let run = |code: u32| {
                scope.spawn(move || {
                    let exec = task.exec(&format!("echo {code}; exit {code}"));
                    let output = exec.finish();
                    assert_eq!((output.status, output.stdout), (code, format!("{code}\n")));
                    exec.exec_id.clone()
                })
            };
            let threads: Vec<_> = (0..200).map(run).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).collect::<Vec<_>>()
        });
        wait_until("every event has come", || events.of(task.id()).len() == 2 + 3 * 200);
        let told = events.of(task.id());
        for (code, id) in ids.iter().enumerate() {
            let its_own: Vec<_> =
                told.iter().filter(|event| event.split(' ').nth(1) == Some(id)).cloned().collect();
            assert_eq!(
                its_own,
                [
                    format!("exec-added {id}"),
                    format!("exec-started {id}"),
                    format!("exit {id} {code}")
                ]
            );
        }
        wait_until("the descriptors are closed", || procs::fd_count(shim) == descriptors);
    });
}

#[test]
fn three_thousand_execs_lose_no_event() {
    lab::test(|node| {
        let (events, task) = (node.events(), &node.launch(Spec::idle()));
        let quiet = || Io { uri: Some(String::new()), ..Io::default() };
        let ten = || {
            for _ in 0..10 {
                task.try_exec(task.spec.exec(&["true"]), quiet()).unwrap().wait().unwrap();
            }
        };
        thread::scope(|scope| (0..300).for_each(|_| drop(scope.spawn(ten))));
        wait_until("every event has come", || events.of(task.id()).len() == 2 + 3 * 3000);
    });
}

#[test]
fn an_exec_without_a_deadline_keeps_its_output_for_its_children() {
    lab::test(|node| {
        let pod = node.pod();
        let container = pod.run("exec payload pause");
        assert_eq!(container.output("(sleep 2; echo result) &"), "result\n");
    });
}

#[test]
fn an_exec_with_a_deadline_returns_although_its_child_holds_the_output() {
    lab::test(|node| {
        let pod = node.pod();
        let container = pod.run("exec payload pause");
        let probe = |script| cancel_after(lab::PATIENCE * 2, || container.output(script));
        assert_eq!(probe("sleep 1000 & echo done"), "done\n");
        procs::await_idle(procs::shim_of(&container.id).unwrap());

        // It may go on writing, too.
        probe(": >/tmp/count; (while echo noise; do echo >>/tmp/count; usleep 1000; done) &");
        node.wait_for_log("its children's output is discarded");
        let count = || container.output("wc -l </tmp/count").trim().parse::<u32>().unwrap();
        let first = count();
        wait_until("the child writes on", || count() > first + 20);
        assert_eq!(container.output("pidof sleep | wc -w"), "1\n");
    });
}

#[test]
fn an_ended_execs_streams_are_released_when_it_is_deleted_or_its_reader_leaves() {
    lab::test(|node| {
        let task = node.launch(Spec::idle());
        let shim = task.shim_pid();
        let descriptors = procs::settled_fd_count(shim, task.pid());
        for is_deleted in [true, false] {
            let process = task.spec.exec(&["sh", "-c", "sleep 1000 &"]);
            let exec =
                task.add_exec("parent", process, Io { unread: true, ..Io::default() }).unwrap();
            let readers = [&exec.streams.stdout, &exec.streams.stderr].map(open_without_reading);
            exec.start().and_then(|_| exec.wait()).unwrap();
            assert_eq!(procs::copiers(shim).len(), 2);
            if is_deleted {
                exec.delete().unwrap();
            } else {
                drop(readers);
            }
            // An exec that is not deleted keeps its pidfd.
            assert_eq!(
                procs::settled_fd_count(shim, task.pid()),
                descriptors + usize::from(!is_deleted)
            );
        }
    });
}

#[test]
fn an_exec_whose_start_is_cancelled_does_not_run_on() {
    lab::test(|node| {
        let pod = node.pod();
        let container = pod.run("exec payload pause");
        let shim = procs::shim_of(&container.id).unwrap();
        let descriptors = procs::settled_fd_count(shim, container.pid());
        for step in 1..=120 {
            let limit = Duration::from_micros(250 * step);
            cancel_after(limit, || container.exec(&["sleep", "1000"], 0)).unwrap_err();
        }
        wait_until("none runs", || procs::all().iter().all(|it| it.comm != "sleep"));
        wait_until("their descriptors are closed", || procs::fd_count(shim) == descriptors);
    });
}

#[test]
fn an_exec_that_hangs_in_its_start_is_called_off_by_a_kill_or_a_delete() {
    lab::test(|node| {
        let dead = DeadMount::new(node);
        let task = node.launch(Spec::idle().bind(&dead.path, "/dead", "rbind"));
        let shim = task.shim_pid();
        let descriptors = procs::settled_fd_count(shim, task.pid());
        for victims in [1, 2] {
            let mut process = task.spec.exec(&["touch", "/tmp/ran"]);
            process["cwd"] = format!("/dead/{victims}").into();
            let exec = task.add_exec("hung", process, Io::default()).unwrap();
            thread::scope(|scope| {
                let start = scope.spawn(|| exec.start());
                dead.await_victims(victims);
                if victims == 1 {
                    exec.kill(SIGKILL).unwrap();
                } else {
                    exec.delete().unwrap();
                }
                lab::assert_contains(start.join().unwrap().unwrap_err().message(), "called off");
            });
        }
        let is_killed =
            |it: &procfs::process::Stat| procs::status(it.pid, "ShdPnd").ends_with("100");
        wait_until("both have SIGKILL pending", || {
            procs::all().iter().filter(|it| it.state == 'D' && is_killed(it)).count() == 2
        });
        wait_until("their descriptors are closed", || procs::fd_count(shim) == descriptors);
        drop(dead);
        assert_eq!(task.output("ls /tmp"), "");
    });
}

#[test]
fn a_probe_that_times_out_takes_its_children_along() {
    lab::test(|node| {
        let pod = node.pod();
        let container = pod.run("exec payload pause");
        for script in ["sleep 1000; true", "sleep 1000 & sleep 1000 & wait"] {
            let error = container.exec(&["sh", "-c", script], 1).unwrap_err();
            assert_eq!(error.code(), lab::task::Code::DeadlineExceeded, "{error}");
            wait_until("they are gone", || {
                procs::all().iter().all(|stat| stat.comm != "sleep" || stat.state == 'Z')
            });
        }
    });
}

#[test]
fn an_exec_whose_client_never_opens_its_output_holds_up_nothing() {
    lab::test(|node| {
        let task = node.launch(Spec::idle());
        let exec =
            task.try_exec(task.spec.exec(&["yes"]), Io { unread: true, ..Io::default() }).unwrap();
        task.kill(SIGKILL).unwrap();
        assert_eq!([exec.wait().unwrap(), task.wait().and(task.delete()).unwrap()], [137, 137]);
    });
}

#[test]
fn forty_instant_oom_kills_are_all_told_and_no_clean_exit_is_taken_for_one() {
    lab::test(|node| {
        let (events, limit) = (node.events(), lab::json!({"limit": 8 << 20, "swap": 8 << 20}));
        let oom =
            (&["payload", "allocate"][..], &["create", "start", "oom", "exit 137", "delete"][..]);
        let clean = (&["true"][..], &["create", "start", "exit 0", "delete"][..]);
        for (args, expected) in [oom, oom, clean].into_iter().cycle().take(60) {
            let task = node.launch(Spec::new(args).set("linux.resources.memory", limit.clone()));
            task.wait().and(task.delete()).unwrap();
            assert_eq!(events.until(task.id(), "delete"), expected);
        }
    });
}

#[test]
fn an_exec_that_was_never_started_is_deleted_with_success() {
    lab::test(|node| {
        let task = node.launch(Spec::idle());
        let exec = task.add_exec("unused", task.spec.exec(&["false"]), Io::default()).unwrap();
        assert_eq!(exec.delete().unwrap(), 0);
    });
}

#[test]
fn an_exec_that_is_left_unstarted_keeps_no_process_and_can_still_be_started() {
    lab::test(|node| {
        let task = node.launch(Spec::idle());
        let exec = task.add_exec("late", task.spec.exec(&["echo", "late"]), Io::default()).unwrap();
        assert_eq!(exec.status(), lab::task::Status::Created);
        assert!(procs::all().iter().all(|it| it.comm != "shim:exec"));
        exec.start().unwrap();
        assert_eq!(exec.finish().success(), "late\n");
    });
}

#[test]
fn a_low_limit_on_files_is_the_containers_and_not_the_shims() {
    lab::test(|node| {
        let limit = |soft| {
            lab::shell(&format!(
                "prlimit --pid {} --nofile={soft}:",
                node.containerd_pid().unwrap()
            ))
        };
        // The shim is started with containerd's limit.
        limit(100);
        let task = node.launch(Spec::idle());
        limit(1024);
        let execs: Vec<_> = (0..20).map(|_| task.exec("exec sleep 1000")).collect();
        assert!(procs::fd_count(task.shim_pid()) > 100);
        assert_eq!(task.output("ulimit -n"), "100\n");
        drop((execs, task));
        node.restart_containerd(SIGKILL);
    });
}

#[test]
fn the_shim_is_idle_after_an_oom_kill_that_init_survives() {
    lab::test(|node| {
        let (events, limit) = (node.events(), lab::json!({"limit": 16 << 20, "swap": 16 << 20}));
        let task = node.launch(Spec::idle().set("linux.resources.memory", limit));
        assert_eq!(task.exec("exec payload allocate").wait().unwrap(), 137);
        events.until(task.id(), "oom");
        procs::await_idle(task.shim_pid());
        assert_eq!(task.output("echo alive"), "alive\n");
    });
}
