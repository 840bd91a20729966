//! A throwaway node with a real containerd, and ways to drive it: its task API, CRI, and a shim's
//! own socket. CONTRIBUTING.md says how to write a test with it.

pub mod cluster;
mod config;
pub mod crash;
pub mod cri;
pub mod direct;
pub mod docker;
pub mod events;
pub mod faults;
mod image;
pub mod leaks;
mod node;
pub mod procs;
mod spec;
pub mod static_pods;
pub mod streams;
mod sysctls;
pub mod task;

use std::process::Command;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};
use std::{env, thread};

pub use image::IMAGE;
pub use node::{Node, RUNTIME, SETTINGS, STOCK_RUNTIME, Setup, cancel_after, program};
pub use serde_json::{Value, json};
pub use spec::Spec;

/// How long anything may take before it counts as never. It is generous for the emulated guest.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Runs a test on a node, and then asserts that it has left nothing there.
///
/// Called on the host, it runs the current test again inside private namespaces. Called inside
/// them, or in the guest, all tests take turns on one node.
pub fn test(body: impl FnOnce(&Node)) {
    static NODE: Mutex<Option<Node>> = Mutex::new(None);
    if env::var_os("LAB_BIN").is_none() {
        return cannot_run("it needs what `make test` builds and fetches");
    }
    if !nix::unistd::geteuid().is_root() {
        return cannot_run("it needs root");
    }
    if env::var_os("LAB_ISOLATED").is_none() {
        return run_isolated();
    }
    let mut shared = NODE.lock().unwrap_or_else(PoisonError::into_inner);
    // A test that fails drops the node, so the next one does not inherit its state.
    let node = shared.take().inspect(Node::clear_log);
    let node = node.unwrap_or_else(|| Node::start(Setup::from_env()));
    let before = leaks::Inventory::take(&node);
    node.configure("");
    body(&node);
    before.assert_nothing_added(&node);
    *shared = Some(node);
}

/// The same, for a test that needs the guest: systemd, AppArmor or every capability.
pub fn guest_test(body: impl FnOnce(&Node)) {
    if is_guest() { test(body) } else { cannot_run("it needs the guest, which `make test` boots") }
}

pub fn is_guest() -> bool {
    env::var("LAB_ISOLATED").as_deref() == Ok("guest")
}

/// A file of the checkout's.
pub fn shipped(path: &str) -> std::path::PathBuf {
    std::path::Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name(path)
}

/// Says why a test is skipped. Under CI, that is a failure.
pub fn cannot_run(reason: &str) {
    let line = format!("{} cannot run: {reason}", thread::current().name().unwrap_or("a test"));
    assert!(env::var("CI").as_deref() != Ok("true"), "{line}");
    report(&line);
}

/// Prints past the test runner's capture, which would hide it.
pub fn report(line: &str) {
    std::io::Write::write_all(&mut std::io::stderr(), format!("{line}\n").as_bytes()).unwrap();
}

fn run_isolated() {
    let name = thread::current().name().expect("a test's thread has its name").to_owned();
    let output = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/isolate"))
        .args(["timeout", "--signal=KILL", &env::var("LAB_TIMEOUT").unwrap_or("600".into())])
        .arg(env::current_exe().unwrap())
        .args(["--exact", &name])
        .output()
        .unwrap();
    let [stdout, stderr] =
        [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success() && stdout.contains(" 1 passed"), "{stdout}{stderr}");
    std::io::Write::write_all(&mut std::io::stderr(), &output.stderr).unwrap();
}

/// Waits until `probe` gives a value.
#[track_caller]
pub fn wait_for<T>(what: &str, probe: impl FnMut() -> Option<T>) -> T {
    wait_within(PATIENCE, what, probe)
}

#[track_caller]
pub fn wait_within<T>(limit: Duration, what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let (start, mut pause) = (Instant::now(), Duration::from_millis(1));
    loop {
        if let Some(value) = probe() {
            return value;
        }
        assert!(start.elapsed() < limit, "timed out waiting until {what}");
        thread::sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(50));
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    wait_for(what, || holds().then_some(()));
}

/// Runs a command that must succeed, and returns what it printed.
#[track_caller]
pub fn run(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into_owned()
}

#[track_caller]
pub fn shell(script: &str) -> String {
    run(Command::new("sh").args(["-ec", script]))
}

#[track_caller]
pub fn assert_contains(text: impl AsRef<str>, part: impl AsRef<str>) {
    let (text, part) = (text.as_ref(), part.as_ref());
    assert!(text.contains(part), "expected {part:?} in:\n{text}");
}

pub fn kernel_is_at_least(major: u8, minor: u8) -> bool {
    procfs::KernelVersion::current().unwrap() >= procfs::KernelVersion::new(major, minor, 0)
}
