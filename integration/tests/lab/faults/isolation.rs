//! A shim's death, or a hang-up, reaches nobody else.

use std::fs;
use std::os::unix::net::UnixStream;
use std::path::Path;

use lab::direct::Shim;
use lab::streams::{self, Io};
use lab::task::{Status, Task};
use lab::{Spec, ask, json, procs, wait_until};
use nix::sys::signal::{SIGHUP, SIGINT, SIGKILL, SIGPIPE, SIGSTOP, SIGTERM, SIGUSR1};

use super::await_end;
use crate::differential::with_runc;

fn witness() -> Spec {
    Spec::new(&["payload", "witness"])
}

/// Signals arrive in the order of their numbers, so a hang-up would be told before this one.
#[track_caller]
fn assert_unharmed(task: &Task, pid: i32) {
    assert_eq!((task.status(), task.pid()), (Status::Running, pid));
    task.kill(SIGUSR1).unwrap();
    task.streams.stdout.wait_for("got SIGUSR1");
    assert_eq!(task.streams.stdout.so_far().replace('\r', ""), "waiting\ngot SIGUSR1\n");
}

#[test]
fn a_killed_shim_ends_its_own_task_and_signals_no_other() {
    lab::test(|node| {
        let (events, containerd) = (node.events(), node.containerd_pid().unwrap());
        let terminal = Io { terminal: true, stdin: true, ..Io::default() };
        let siblings = [Io::default(), terminal.clone()]
            .map(|io| node.draft(witness().host_namespace("pid")).io(io).launch());
        let execs = siblings.each_ref().map(|task| {
            task.try_exec(task.spec.exec(&["payload", "witness"]), terminal.clone()).unwrap()
        });
        execs.iter().for_each(|exec| exec.streams.stdout.wait_for("waiting"));
        siblings.iter().for_each(|task| task.streams.stdout.wait_for("waiting"));
        let pids = siblings.each_ref().map(|task| task.pid());

        // The kernel hangs up an orphaned process group if one of its members is stopped.
        for io in [Io::default(), terminal] {
            let victim = node.draft(witness().host_namespace("pid")).io(io).launch();
            let exec = victim.exec("sleep 1000 & kill -STOP $!; exec sleep 1000");
            let doomed = [victim.pid(), exec.pid()];
            doomed.iter().for_each(|pid| procs::kill(*pid, SIGSTOP));
            procs::kill_shim(victim.shim_pid());
            events.until(victim.id(), "exit 137");
            doomed.into_iter().for_each(await_end);
        }

        for ((task, pid), exec) in siblings.iter().zip(pids).zip(&execs) {
            assert_unharmed(task, pid);
            assert_eq!(
                (exec.status(), exec.streams.stdout.so_far()),
                (Status::Running, "waiting\r\n".into())
            );
        }
        assert!(procs::is_alive(containerd));
    });
}

#[test]
fn in_a_pod_only_the_container_whose_shim_was_killed_ends() {
    lab::test(|node| {
        let pod = node.pod();
        let [victim, sibling] = [(); 2].map(|()| pod.run("exec payload witness"));
        sibling.wait_for_log("waiting");
        let (victims, others) = (victim.pid(), [pod.pid(), sibling.pid()]);
        procs::kill_shim(procs::shim_of(&victim.id).unwrap());
        victim.exited();
        await_end(victims);
        assert!(others.into_iter().all(procs::is_alive));
        sibling.output("kill -USR1 1");
        sibling.wait_for_log("got");
        assert_eq!(sibling.log(), "waiting\ngot SIGUSR1\n");

        // Without its pause task too.
        procs::kill_shim(procs::shim_of(&pod.id).unwrap());
        await_end(others[0]);
        assert_eq!(sibling.output("echo still here"), "still here\n");
        pod.remove().unwrap();
    });
}

#[test]
fn a_hang_up_of_containerds_terminal_group_or_session_harms_no_task() {
    lab::test(|node| {
        for way in ["terminal", "group", "session"] {
            node.stop_containerd(SIGTERM);
            let terminal = node.start_containerd_on_a_terminal();
            let task = node.launch(witness());
            task.streams.stdout.wait_for("waiting");
            let (pid, containerd) = (task.pid(), node.containerd_pid().unwrap());
            assert_ne!(procs::stat(containerd).unwrap().tty_nr, 0);
            assert_eq!(procs::stat(task.shim_pid()).unwrap().tty_nr, 0);
            match way {
                "terminal" => drop(terminal),
                "group" => procs::kill(-containerd, SIGHUP),
                _ => procs::all()
                    .iter()
                    .filter(|stat| stat.session == containerd)
                    .for_each(|stat| procs::kill(stat.pid, SIGHUP)),
            }
            node.stop_containerd(None);
            node.start_containerd();
            assert_unharmed(&task, pid);
        }
    });
}

#[test]
fn output_sent_to_a_terminal_does_not_make_it_the_shims() {
    lab::test(|node| {
        let (master, path) = streams::new_terminal();
        let spec = Spec::shell("while :; do echo tick; usleep 1000; done");
        let task = node.draft(spec).io(Io { uri: Some(path), ..Io::default() }).launch();
        nix::unistd::read(&master, &mut [0; 4]).unwrap();
        let shim = task.shim_pid();
        // Helpers come and go beside them.
        lab::wait_until("the shim, init and the logger are seen", || {
            let mut family = procs::all();
            family.retain(|stat| stat.pid == shim || stat.ppid == shim);
            assert!(family.iter().all(|stat| stat.tty_nr == 0), "{family:?}");
            family.iter().filter(|stat| stat.comm != "shim:copy").count() == 3
        });
        drop(master);
        node.wait_for_log("dropping output");
        assert_eq!((task.status(), task.shim_pid()), (Status::Running, shim));
    });
}

#[test]
fn a_task_named_like_a_stock_shims_group_leaves_that_shim_its_socket() {
    with_runc(|node| {
        let ours = node.draft(witness());
        let group = json!({ "io.containerd.runc.v2.group": ours.id });
        let stock = node.draft(witness().set("annotations", group)).stock().launch();
        let stock_socket =
            fs::read_dir("/run/containerd/s").unwrap().next().unwrap().unwrap().path();
        let tasks = [stock, ours.launch()];
        tasks.iter().for_each(|task| task.streams.stdout.wait_for("waiting"));
        let pids = tasks.each_ref().map(|task| task.pid());
        node.restart_containerd(SIGTERM);
        tasks.iter().zip(pids).for_each(|(task, pid)| assert_unharmed(task, pid));
        drop(tasks);
        // containerd 2.1's own shim leaves a group's socket behind.
        let _ = fs::remove_file(stock_socket);
    });
}

#[test]
fn the_next_start_removes_the_socket_of_a_shim_that_died_before_its_first_client() {
    lab::test(|node| {
        let start = || {
            let bundle = node.write_bundle(node.draft(Spec::idle()));
            let address = String::from_utf8(bundle.command(&["start"], b"").stdout).unwrap();
            (bundle, address)
        };
        let (dead, address) = start();
        let socket = Path::new(address.strip_prefix("unix://").unwrap());
        let server = || procs::shim_of(&dead.id).filter(|pid| procs::keeper_of(*pid).is_some());
        procs::kill_shim(lab::wait_for("its server runs", server));
        wait_until("nothing listens", || UnixStream::connect(socket).is_err());
        fs::remove_dir_all(&dead.path).unwrap();
        assert!(socket.exists());

        // The second start must leave the first one's socket alone.
        let started = [start(), start()];
        assert!(!socket.exists());
        for (_bundle, address) in started {
            assert!(procs::is_alive(Shim::connect(&address).pid()));
        }
    });
}

#[test]
fn a_signalled_shim_serves_on_and_leaves_after_sigterm_once_nothing_needs_it() {
    lab::test(|node| {
        let task = node.launch(Spec::idle());
        for signal in [SIGHUP, SIGINT, SIGPIPE, SIGTERM] {
            procs::kill(task.shim_pid(), signal);
            assert_eq!(task.exec("exit 3").wait().unwrap(), 3, "{signal}");
        }

        // As at a reboot: containerd is gone, and everything gets SIGTERM.
        let bundle = node.write_bundle(node.draft(Spec::idle()));
        let first = bundle.start_shim(b"");
        let (init, shim, address) = (first.launch(&bundle), first.pid(), first.address.clone());
        drop(first);
        procs::kill(shim, SIGTERM);
        ask!(Shim::connect(&address), "State", StateRequest { id: &bundle.id }).unwrap();
        procs::kill(init, SIGKILL);
        await_end(shim);
        assert_eq!(bundle.delete().exit_status, 137);
    });
}
