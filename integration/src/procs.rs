//! Looking at the node's processes.

use std::os::fd::OwnedFd;
use std::path::Path;

use procfs::process::{FDTarget, Process, Stat};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

/// Every process but the kernel's own threads.
pub fn all() -> Vec<Stat> {
    const KERNEL_THREAD: u32 = 0x0020_0000;
    let stats =
        procfs::process::all_processes().unwrap().filter_map(|process| process.ok()?.stat().ok());
    stats.filter(|stat| stat.flags & KERNEL_THREAD == 0).collect()
}

pub fn stat(pid: i32) -> Option<Stat> {
    Process::new(pid).ok()?.stat().ok()
}

pub fn is_alive(pid: i32) -> bool {
    stat(pid).is_some_and(|stat| stat.state != 'Z')
}

pub fn command_line(pid: i32) -> String {
    Process::new(pid).and_then(|process| process.cmdline()).unwrap_or_default().join(" ")
}

/// A line of `/proc/PID/status`, such as `Threads`.
pub fn status(pid: i32, key: &str) -> String {
    let text = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let value = text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(':'));
    value.unwrap_or_else(|| panic!("no {key} in {text}")).trim().to_owned()
}

pub fn anonymous_kilobytes(pid: i32) -> u64 {
    status(pid, "RssAnon").trim_end_matches(" kB").parse().unwrap()
}

/// Once a shim has nothing left of its execs.
#[track_caller]
pub fn settled_fd_count(shim: i32, init: i32) -> usize {
    let pipes = |pid| {
        let all = Process::new(pid).unwrap().fd().unwrap().flatten().map(|fd| fd.target);
        all.filter(|target| matches!(target, FDTarget::Pipe(_))).collect::<Vec<_>>()
    };
    let inits = pipes(init);
    crate::wait_until("only init's pipes are open", || {
        pipes(shim).iter().all(|pipe| inits.contains(pipe))
    });
    await_helpers(shim, init);
    await_idle(shim);
    fd_count(shim)
}

pub fn fd_count(pid: i32) -> usize {
    std::fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count()
}

pub fn kill(pid: i32, signal: nix::sys::signal::Signal) {
    nix::sys::signal::kill(nix::unistd::Pid::from_raw(pid), signal).unwrap();
}

/// The shim that was started for a task.
pub fn shim_of(id: &str) -> Option<i32> {
    let shims =
        all().into_iter().filter(|stat| stat.comm == "containerd-shim" && stat.state != 'Z');
    let is_its = |line: String| line.contains(&format!("-id {id} ")) && line.ends_with(" serve");
    // A helper bears the same name for an instant, but is younger.
    shims
        .filter(|stat| is_its(command_line(stat.pid)))
        .min_by_key(|stat| (stat.starttime, stat.pid))
        .map(|stat| stat.pid)
}

/// Waits until a shim's only child is init: each helper outlives its answer by an instant.
#[track_caller]
pub fn await_helpers(shim: i32, init: i32) {
    crate::wait_until("no helper is left", || {
        all().iter().all(|it| it.ppid != shim || it.pid == init)
    });
}

/// Waits until a process sleeps, and is not woken while others get a great deal done.
#[track_caller]
pub fn await_idle(pid: i32) {
    let wakings =
        || [status(pid, "voluntary_ctxt_switches"), status(pid, "nonvoluntary_ctxt_switches")];
    crate::wait_until("the process is idle", || {
        let before = wakings();
        crate::shell("for i in $(seq 100); do /bin/true; done");
        status(pid, "State").starts_with('S') && wakings() == before
    });
}

/// The very descriptors that a process has for a file, as its fork would hold them.
pub fn copy_descriptors(pid: i32, path: &Path) -> Vec<OwnedFd> {
    let process = pidfd_open(Pid::from_raw(pid).unwrap(), PidfdFlags::empty()).unwrap();
    let target = FDTarget::Path(path.into());
    let theirs =
        Process::new(pid).unwrap().fd().unwrap().flatten().filter(|it| it.target == target);
    theirs.map(|it| pidfd_getfd(&process, it.fd, PidfdGetfdFlags::empty()).unwrap()).collect()
}
