//! Single processes of several shims are killed without pause, under every kind of stream.
//!
//! LAB_SEED seeds the dice. LAB_KILLS sets a run's length.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;
use std::{fs, thread};

use fastrand::Rng;
use lab::leaks::Inventory;
use lab::procs::{self, Role};
use lab::streams::Io;
use lab::task::{Status, Task};
use lab::{Node, Spec, program, wait_until};
use nix::sys::signal::{SIGKILL, SIGTERM, kill};
use nix::unistd::Pid;

use super::setting;

const COUNT: &str =
    "n=0; until [ -e /tmp/end ]; do n=$((n+1)); echo $n; usleep 2000; done; echo end $n";
/// A heap differs by a few pages from one server to the next.
const SLACK_KILOBYTES: u64 = 64;

/// Returns whether there was such a process.
fn kill_any(task: &Task, dice: &mut Rng) -> bool {
    let helper = match dice.u8(..10) {
        0..4 => return procs::kill_one(task.id(), Role::Server) > 0,
        4..7 => return procs::kill_one(task.id(), Role::Keeper) > 0,
        7..9 => "shim:copy",
        _ => "shim:log",
    };
    let is_its =
        |pid: &i32| procs::stat(*pid).is_some_and(|it| it.comm == helper && it.state != 'Z');
    let found = match helper {
        "shim:copy" => dice.choice(procs::copiers(task.shim_pid())),
        _ => procs::all().into_iter().map(|it| it.pid).find(is_its),
    };
    found.is_some_and(|pid| kill(Pid::from_raw(pid), SIGKILL).is_ok())
}

/// `text` is from [`COUNT`].
#[track_caller]
fn assert_has_no_gap(text: &str) -> usize {
    let lines: Vec<_> = text.lines().map(str::trim_end).collect();
    let (last, numbers) = lines.split_last().unwrap();
    let wrong = numbers.iter().zip(1_usize..).find(|(line, number)| line.parse() != Ok(*number));
    assert_eq!((wrong, *last), (None, format!("end {}", numbers.len()).as_str()));
    numbers.len()
}

/// A shim's anonymous memory and descriptors, with a new server and nothing to do.
fn footprint(task: &Task) -> (u64, usize) {
    let server = procs::kill_one(task.id(), Role::Server);
    task.status();
    let descriptors = procs::settled_fd_count(server, task.pid());
    let heaps = [server, procs::keeper_of(server).unwrap()].map(procs::anonymous_kilobytes);
    (heaps.iter().sum::<u64>() + procs::memory_file_bytes(server) / 1024, descriptors)
}

fn launch<'a>(node: &'a Node, script: &str, io: Io) -> Task<'a> {
    node.draft(Spec::shell(script)).io(io).launch()
}

#[test]
fn no_container_notices_any_number_of_single_kills() {
    lab::test(|node| {
        let (seed, wanted) = (setting("LAB_SEED", 1), setting("LAB_KILLS", 400));
        let (before, events, logs) = (Inventory::take(node), node.events(), node.scratch());
        let to = |uri| Io { uri: Some(uri), ..Io::default() };
        let logger = format!("binary://{}?log-to={}", program("payload").display(), logs.display());
        let counters = [
            launch(node, COUNT, Io::default()),
            launch(node, COUNT, Io { terminal: true, ..Io::default() }),
            launch(node, COUNT, to(format!("file://{}/file", logs.display()))),
            launch(node, COUNT, to(logger)),
            launch(node, COUNT, Io::default()),
        ];
        let [busy, terminal, .., paused] = &counters;
        let echo = launch(node, "cat", Io { stdin: true, ..Io::default() });
        let locked = node.launch(Spec::new(&["payload", "lock-stdout"]));
        locked.streams.stdout.wait_for("waiting");
        locked.kill(SIGTERM).unwrap();
        paused.pause().unwrap();
        let tasks: Vec<_> = counters.iter().chain([&echo, &locked]).collect();
        let pids: Vec<_> = tasks.iter().map(|task| task.pid()).collect();

        let (kills, execs, typed) = (AtomicU64::new(0), AtomicU64::new(0), AtomicU64::new(0));
        let storm = |until: u64| {
            let is_over = AtomicBool::new(false);
            let work = || {
                while !is_over.load(Relaxed) {
                    let number = execs.fetch_add(1, Relaxed);
                    let script = format!(
                        "echo {number} >>/tmp/runs; seq {}; exit {}",
                        number % 50,
                        number % 100
                    );
                    let output = busy.exec(&script).finish();
                    assert_eq!(
                        (output.stdout.lines().count() as u64, u64::from(output.status)),
                        (number % 50, number % 100)
                    );
                    echo.streams.stdin.write(format!("{}\n", typed.fetch_add(1, Relaxed) + 1));
                    terminal.resize(24, 80 + number as u32 % 50).unwrap();
                }
            };
            let strike = || {
                let mut dice = Rng::with_seed(seed << 32 | until);
                while kills.load(Relaxed) < until {
                    // Half of them meet calls under way.
                    let task = if dice.bool() { busy } else { tasks[dice.usize(..tasks.len())] };
                    kills.fetch_add(kill_any(task, &mut dice).into(), Relaxed);
                    thread::sleep(Duration::from_micros(dice.u64(..20_000)));
                }
            };
            thread::scope(|scope| {
                scope.spawn(work);
                let struck = scope.spawn(strike).join();
                is_over.store(true, Relaxed);
                struck.unwrap();
            });
            footprint(busy)
        };
        let (warm, last) = (storm(wanted / 4), storm(wanted));
        let (kills, execs) = (kills.into_inner(), execs.into_inner());

        assert_eq!(tasks.iter().map(|task| task.pid()).collect::<Vec<_>>(), pids);
        assert_eq!([paused.status(), locked.status()], [Status::Paused, Status::Running]);
        paused.resume().unwrap();
        let each_once: String = (0..execs).map(|number| format!("{number}\n")).collect();
        assert_eq!(busy.output("cat /tmp/runs"), each_once);
        pids[..counters.len()]
            .iter()
            .for_each(|pid| fs::write(format!("/proc/{pid}/root/tmp/end"), "").unwrap());
        let outputs =
            counters.each_ref().map(|task| task.wait().and_then(|_| task.delete()).unwrap());
        assert_eq!(outputs, [0; 5]);
        let read = |name| fs::read_to_string(logs.join(name)).unwrap();
        let texts = [busy, terminal, paused].map(|task| task.streams.stdout.all());
        let lines: usize = texts
            .into_iter()
            .chain([read("file"), read("stdout")])
            .map(|text| assert_has_no_gap(&text))
            .sum();
        let all_typed: String =
            (1..=typed.into_inner()).map(|number| format!("{number}\n")).collect();
        wait_until("all input has come back", || {
            echo.streams.stdout.so_far().len() >= all_typed.len()
        });
        assert_eq!(echo.streams.stdout.so_far(), all_typed);

        let mut told = events.until(busy.id(), "delete");
        told.dedup();
        assert_eq!(told.len() as u64, 4 + 3 * (execs + 1), "an event is lost");
        lab::report(&format!(
            "seed {seed}: {kills} single kills, {execs} execs and {lines} lines checked; \
             a shim went from {} kB and {} descriptors to {} kB and {}",
            warm.0, warm.1, last.0, last.1
        ));
        assert!(last.1 == warm.1 && last.0 <= warm.0 + SLACK_KILOBYTES, "the shim has grown");
        drop((counters, echo, locked));
        before.assert_nothing_added(node);
    });
}
