//! A shim's processes are killed between every two steps. Only a debug build has the points.

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;

use lab::events::Events;
use lab::leaks::Inventory;
use lab::procs::{self, Role};
use lab::streams::Io;
use lab::task::{Result, Status, Task};
use lab::{Node, Spec, crash, program, wait_until};
use nix::sys::signal::SIGKILL;

use super::assert_true_or_unknown;

const ID: &str = "crashing";

/// A crash point, and when in a task's life it is armed.
#[derive(Debug)]
struct Case {
    point: String,
    /// Init and execs pass the same points of a launch, and calls those of the journal.
    is_after_start: bool,
}

/// Those of a task's life. The keeper's are reached only in a recovery or an upgrade.
fn cases() -> Vec<Case> {
    let is_among = |point: &str, kinds: &[&str]| kinds.iter().any(|kind| point.starts_with(kind));
    let mut points = crash::points();
    points.retain(|point| !is_among(point, &["keeper-", "upgrade-"]));
    assert!(points.len() > 40, "{points:?}");
    let twice = points
        .iter()
        .filter(|it| is_among(it, &["launch-", "journal-", "release-", "copier-saved"]));
    let cases = points.iter().map(|point| (point, false)).chain(twice.map(|point| (point, true)));
    cases.map(|(point, is_after_start)| Case { point: point.clone(), is_after_start }).collect()
}

/// A life that passes every point, and what has come of it.
struct Life<'a> {
    task: Task<'a>,
    notes: PathBuf,
    exec_id: String,
    pids: [i32; 2],
    statuses: [u32; 2],
}

impl<'a> Life<'a> {
    fn live(node: &'a Node, after_start: impl FnOnce()) -> Result<Self> {
        let notes = node.scratch();
        let script =
            "echo init >>/notes/runs; echo ready; sleep 1000 & read line; echo $line; exit 7";
        let spec = Spec::shell(script).host_namespace("pid").bind(&notes, "/notes", "rbind");
        let draft = node.draft(spec).io(Io { stdin: true, ..Io::default() });
        let task = draft.with(|draft| draft.id = ID.into()).create()?;
        let pid = task.start()?;
        after_start();

        let script = "until [ -s /notes/runs ]; do usleep 1000; done; echo exec >>/notes/runs; seq 3; exit 3";
        let uri = Some(format!("file://{}/log", notes.display()));
        let exec =
            task.try_exec(task.spec.exec(&["sh", "-c", script]), Io { uri, ..Io::default() })?;
        let execs_status = exec.wait().and_then(|_| exec.delete())?;
        // Enough to use up a journal's boxes.
        for _ in 0..50 {
            task.raw_metrics()?;
        }
        let pids = [pid, task.state()?.pid as i32];
        // As a reader too, or this would wait for a shim that is dead.
        let input = File::options().read(true).write(true).open(&task.streams.stdin.path);
        input.unwrap().write_all(b"input\n").unwrap();
        let statuses = [task.wait().and_then(|_| task.delete())?, execs_status];
        Ok(Self { exec_id: exec.exec_id.clone(), task, notes, pids, statuses })
    }

    fn assert_unharmed(self, events: &Events) {
        let Self { task, notes, exec_id, pids, statuses } = self;
        assert_eq!((pids[0], statuses), (pids[1], [7, 3]));
        assert_eq!(task.streams.stdout.all(), "ready\ninput\n");
        assert_eq!(fs::read_to_string(notes.join("runs")).unwrap(), "init\nexec\n");
        assert_eq!(fs::read_to_string(notes.join("log")).unwrap(), "1\n2\n3\n");
        let mut told = events.until(ID, "delete");
        // One whose answer was lost is sent again.
        told.dedup();
        let exec = format!("exec-added {exec_id},exec-started {exec_id},exit {exec_id} 3");
        assert_eq!(told.join(","), format!("create,start,{exec},exit 7,delete"));
    }
}

fn at_every_point(effect: &str, check: impl Fn(Result<Life>, &Events)) {
    lab::test(|node| {
        node.install_shim(&program("debug-shim"));
        let before = Inventory::take(node);
        for case in cases() {
            eprintln!("{effect} at {case:?}");
            let (arm, events) = (|| crash::arm(&case.point, effect), node.events());
            let mut trigger = (!case.is_after_start).then(arm);
            let life = Life::live(node, || _ = trigger.get_or_insert_with(arm));
            assert!(trigger.is_some_and(|it| it.has_fired()), "not reached: {:?}", life.err());
            let died_before_connection =
                life.as_ref().is_err_and(|error| error.message().contains("connection refused"));
            check(life, &events);
            // Then containerd runs no `delete`, and the next start cleans up.
            if died_before_connection {
                node.launch(Spec::shell("true")).finish();
            }
            before.assert_nothing_added(node);
            node.forget_container(ID);
        }
        // Each life has shown that the one before it left the id free.
        let events = node.events();
        Life::live(node, || {}).unwrap().assert_unharmed(&events);
        node.install_shim(&program("containerd-shim-rust-v2"));
    });
}

#[test]
fn wherever_the_server_dies_nobody_notices() {
    at_every_point("server", |life, events| life.unwrap().assert_unharmed(events));
}

#[test]
fn wherever_the_keeper_dies_nobody_notices() {
    at_every_point("keeper", |life, events| life.unwrap().assert_unharmed(events));
}

#[test]
fn wherever_a_helper_dies_nobody_notices() {
    at_every_point("self", |life, events| life.unwrap().assert_unharmed(events));
}

#[test]
fn wherever_both_die_nothing_is_left_and_the_id_is_free() {
    at_every_point("both", |life, _| drop(life));
}

/// The second death comes while the shim recovers from the first.
#[test]
fn wherever_a_recovery_is_cut_short_the_next_goes_on() {
    lab::test(|node| {
        node.install_shim(&program("debug-shim"));
        for (first, point, second) in [
            (Role::Server, "server-forked", "server"),
            (Role::Server, "server-forked", "keeper"),
            (Role::Server, "server-restored", "server"),
            (Role::Server, "server-restored", "keeper"),
            (Role::Server, "server-resumed", "server"),
            (Role::Server, "server-resumed", "keeper"),
            (Role::Keeper, "server-forked", "server"),
            (Role::Keeper, "server-restored", "server"),
            (Role::Keeper, "server-resumed", "server"),
            (Role::Keeper, "server-resumed", "keeper"),
            (Role::Server, "keeper-reported", "server"),
            (Role::Server, "keeper-reported", "keeper"),
        ] {
            eprintln!("{first:?}, and then the {second} at {point}");
            let task =
                node.launch(Spec::shell("until [ -e /tmp/end ]; do usleep 2000; done; exit 7"));
            let exec = task.exec("until [ -e /tmp/go ]; do usleep 2000; done; echo result; exit 3");
            let trigger = crash::arm(point, second);
            procs::kill_one(task.id(), first);
            task.output("touch /tmp/go");
            let output = exec.finish();
            wait_until("the second has died", || trigger.has_fired());
            assert_eq!((output.stdout.as_str(), task.status()), ("result\n", Status::Running));
            File::create(format!("/proc/{}/root/tmp/end", task.pid())).unwrap();
            assert_true_or_unknown(
                node,
                &[(output.status, 3), (task.finish().status, 7)],
                second == "keeper",
            );
        }
        // Until the other has been replaced, a second death is the death of both.
        for (first, point) in [(Role::Server, "keeper-alone"), (Role::Keeper, "keeper-succeeded")] {
            let before = Inventory::take(node);
            let (task, trigger) = (node.launch(Spec::idle()), crash::arm(point, "self"));
            let server = task.shim_pid();
            let victim =
                if first == Role::Server { server } else { procs::keeper_of(server).unwrap() };
            procs::kill(victim, SIGKILL);
            wait_until("the task is gone", || task.state().is_err());
            assert!(trigger.has_fired());
            drop(task);
            before.assert_nothing_added(node);
        }
        node.install_shim(&program("containerd-shim-rust-v2"));
    });
}
