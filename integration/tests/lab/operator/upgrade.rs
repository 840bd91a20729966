//! `rust-shimctl upgrade`, under running containers.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use lab::task::Task;
use lab::{Node, Spec, Value, assert_contains, crash, procs, program, run, shell, wait_until};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const COUNT: &str =
    "n=0; until [ -e /tmp/end ]; do n=$((n+1)); echo $n; usleep 2000; done; exit 42";

fn next_version() -> String {
    VERSION.replace(|c: char| c.is_ascii_digit(), "9")
}

fn executable(node: &Node, content: &[u8]) -> PathBuf {
    let path = node.scratch().join("shim");
    fs::write(&path, content).unwrap();
    fs::set_permissions(&path, fs::Permissions::from_mode(0o755)).unwrap();
    path
}

/// Another build, under another version.
fn next_binary(node: &Node) -> PathBuf {
    let path = executable(node, &fs::read(program("debug-shim")).unwrap());
    shell(&format!(
        "LC_ALL=C sed -i 's/{}/{}/g' {path:?}",
        VERSION.replace('.', "\\."),
        next_version()
    ));
    path
}

/// Returns the exit status, and the row of each shim.
fn upgrade(node: &Node, flags: &[&str]) -> (i32, Vec<Value>) {
    let output = node.ctl(&["upgrade", "--json"]).args(flags).output().unwrap();
    let report: Value =
        String::from_utf8_lossy(&output.stdout).parse().unwrap_or_else(|_| panic!("{output:?}"));
    (output.status.code().unwrap(), report["shims"].as_array().unwrap().clone())
}

#[track_caller]
fn assert_all(node: &Node, flags: &[&str], result: &str) {
    let (status, shims) = upgrade(node, flags);
    assert!(
        status == 0 && !shims.is_empty() && shims.iter().all(|it| it["result"] == result),
        "{shims:?}"
    );
}

fn versions(node: &Node) -> Vec<Value> {
    node.listed_tasks().iter().map(|task| task["shim_version"].clone()).collect()
}

/// Runs execs in a counting task during `work`, and then checks that nothing was lost or repeated.
fn under_load(node: &Node, work: impl FnOnce(&Task)) {
    let task = node.launch(Spec::shell(COUNT));
    let (pid, is_over) = (task.pid(), AtomicBool::new(false));
    let stream = || {
        let numbers = (0..).take_while(|number| *number == 0 || !is_over.load(Relaxed));
        let exec = |number: u32| {
            let output = task
                .exec(&format!("echo {number} | tee -a /tmp/runs; exit {}", number % 100))
                .finish();
            assert_eq!((&output.stdout, output.status), (&format!("{number}\n"), number % 100));
            output.stdout
        };
        numbers.map(exec).collect::<String>()
    };
    let ran = thread::scope(|scope| {
        let execs = scope.spawn(stream);
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| work(&task)));
        is_over.store(true, Relaxed);
        outcome.unwrap();
        execs.join().unwrap()
    });
    assert_eq!((task.pid(), task.output("cat /tmp/runs")), (pid, ran));
    File::create(format!("/proc/{pid}/root/tmp/end")).unwrap();
    let output = task.finish();
    let has_no_gap =
        output.stdout.lines().zip(1_u64..).all(|(line, number)| line.parse() == Ok(number));
    assert_eq!((output.status, has_no_gap), (42, true));
}

#[test]
fn shims_move_to_another_binary_and_back_under_execs_and_output() {
    lab::test(|node| {
        let (next, pod) = (next_binary(node), node.pod());
        under_load(node, |task| {
            assert_all(node, &[], "current");
            node.install_shim(&next);
            assert_all(node, &["--dry-run"], "would-upgrade");
            assert_eq!(versions(node), [VERSION; 2]);
            let text = run(&mut node.ctl(&["upgrade"]));
            assert_eq!(
                text.matches(&format!("upgraded to {}", next_version())).count(),
                2,
                "{text}"
            );
            assert_eq!(versions(node), [next_version().as_str(); 2]);

            let (server, installed) = (task.shim_pid(), node.shim().metadata().unwrap().ino());
            let is_new = |pid: i32| {
                fs::metadata(format!("/proc/{pid}/exe")).map_or(true, |it| it.ino() == installed)
            };
            assert!(is_new(server) && is_new(procs::keeper_of(server).unwrap()));
            wait_until("no old copier is left", || procs::copiers(server).into_iter().all(is_new));
            // Containers are forks of this binary too, so it must be as far from their reach.
            assert_contains(
                shell(&format!("chmod 755 /proc/{server}/exe 2>&1 || true")),
                "Read-only",
            );

            for binary in [&program("containerd-shim-rust-v2"), &next].repeat(3) {
                node.install_shim(binary);
                assert_all(node, &[], "upgraded");
            }
            assert!(node.listed_tasks().iter().all(|task| task["recoveries"] == 0));
            procs::kill_one(task.id(), procs::Role::Server);
        });
        pod.remove().unwrap();
        node.install_shim(&program("containerd-shim-rust-v2"));
    });
}

#[test]
fn a_binary_that_is_broken_leaves_the_old_shim_in_charge() {
    lab::test(|node| {
        let next = next_binary(node);
        under_load(node, |task| {
            let assert_refused = |reason: &str| {
                let (status, shims) = upgrade(node, &[]);
                assert_eq!((status, &shims[0]["result"]), (3, &"failed".into()), "{shims:?}");
                assert_contains(shims[0]["reason"].as_str().unwrap(), reason);
                assert_eq!(task.output("echo alive"), "alive\n");
                assert_eq!(versions(node), [VERSION]);
            };
            for (binary, reason) in [
                (executable(node, b""), "it does not run"),
                (executable(node, &fs::read(&next).unwrap()[..100_000]), "it does not run"),
                ("/bin/true".into(), "it is not containerd-shim-rust-v2"),
            ] {
                node.install_shim(&binary);
                assert_refused(reason);
            }
            // These pass the trial, and then fail as the keeper or as the server.
            node.install_shim(&next);
            for point in [
                "upgrade-executed",
                "upgrade-relieved",
                "server-restored",
                "server-resumed",
                "upgrade-confirmed",
            ] {
                eprintln!("{point}");
                let _trigger = crash::arm(point, "abort-once");
                assert_refused("did not take over");
            }
            for effect in ["stop", "keeper"] {
                let _trigger = crash::arm("server-restored", effect);
                assert_refused("did not take over");
            }
        });
        node.install_shim(&program("containerd-shim-rust-v2"));
    });
}

#[test]
fn a_binary_that_cannot_read_the_state_is_refused_by_name() {
    lab::test(|node| {
        let task = node.launch(Spec::idle());
        let server = task.shim_pid();
        procs::await_idle(server);
        // As a later release would have begun it.
        let state = shell(&format!("find /proc/{server}/fd -lname '/memfd:state*'"));
        File::options()
            .write(true)
            .open(state.trim())
            .unwrap()
            .write_all_at(br#"{"format":9}"#, 0)
            .unwrap();
        node.install_shim(&next_binary(node));
        let reason = || upgrade(node, &[]).1[0]["reason"].as_str().unwrap().to_owned();
        let cause = format!(
            "version {} cannot read this shim's state: read the saved state: it has format 9",
            next_version()
        );
        assert_contains(reason(), cause);

        if !program("shim-0.1.0").exists() {
            return lab::cannot_run("it needs the project's history, to build release 0.1.0");
        }
        node.install_shim(&program("shim-0.1.0"));
        assert_contains(reason(), "version 0.1.0 cannot read this shim's state");
        assert_eq!((task.shim_pid(), task.output("echo alive")), (server, "alive\n".into()));

        let old = node.launch(Spec::idle());
        node.install_shim(&program("containerd-shim-rust-v2"));
        task.kill(nix::sys::signal::SIGKILL)
            .and_then(|()| task.wait())
            .and_then(|_| task.delete())
            .unwrap();
        assert_all(node, &[], "ends-with-its-pod");
        assert_eq!(old.output("echo alive"), "alive\n");
    });
}

/// The upgrade may then succeed or fail.
#[test]
fn a_kill_in_the_middle_of_an_upgrade_harms_nobody() {
    lab::test(|node| {
        let next = next_binary(node);
        node.install_shim(&next);
        let points = crash::points().into_iter().filter(|point| point.starts_with("upgrade-"));
        for point in points.chain(["server-restored".to_owned()]) {
            for victim in ["server", "keeper"] {
                // Until the new keeper has forked, the old server is not known to it by that name.
                if (point.as_str(), victim) == ("upgrade-executed", "server") {
                    continue;
                }
                eprintln!("the {victim} at {point}");
                let task = node.launch(Spec::shell(COUNT));
                let (pid, trigger) = (task.pid(), crash::arm(&point, victim));
                node.install_shim(&next);
                let (_, shims) = upgrade(node, &[]);
                assert!(trigger.has_fired(), "{shims:?}");
                assert_eq!((task.pid(), task.output("echo alive")), (pid, "alive\n".into()));
                assert_eq!(upgrade(node, &[]).0, 0);
                let session = procs::stat(task.shim_pid()).unwrap().session;
                let is_live_member =
                    |it: &&procfs::process::Stat| it.pgrp == session && it.state != 'Z';
                wait_until("it has two processes", || {
                    procs::all().iter().filter(is_live_member).count() == 2
                });
            }
        }
        node.install_shim(&program("containerd-shim-rust-v2"));
    });
}
