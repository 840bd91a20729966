//! Looking at the node's processes.

use procfs::process::{Process, Stat};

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
    crate::wait_until("only init has a copier", || copiers(shim).len() == 1);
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

/// Kills a server and its keeper at once, as a kill of their cgroup does.
pub fn kill_shim(server: i32) {
    kill(-stat(server).unwrap().pgrp, nix::sys::signal::SIGKILL);
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Role {
    Server,
    Keeper,
}

/// Kills one process of the shim that was started for a task. Returns the next server, as soon as
/// that exists.
#[track_caller]
pub fn kill_one(id: &str, role: Role) -> i32 {
    let pair = || shim_of(id).and_then(|server| Some((server, keeper_of(server)?)));
    let (server, keeper) = crate::wait_for("the shim has both processes", pair);
    kill(if role == Role::Server { server } else { keeper }, nix::sys::signal::SIGKILL);
    crate::wait_for("the shim has a new server", || pair().filter(|new| new.0 != server)).0
}

/// What a server's files in memory hold, in bytes: its saved state and its journals.
pub fn memory_file_bytes(server: i32) -> u64 {
    use std::os::unix::fs::MetadataExt;
    let links = std::fs::read_dir(format!("/proc/{server}/fd")).into_iter().flatten().flatten();
    let is_in_memory = |link: &std::path::PathBuf| {
        link.read_link().is_ok_and(|target| target.to_string_lossy().starts_with("/memfd:"))
    };
    let files = links.map(|link| link.path()).filter(is_in_memory);
    files.filter_map(|link| link.metadata().ok()).map(|file| file.blocks() * 512).sum()
}

pub fn keeper_of(server: i32) -> Option<i32> {
    stat(stat(server)?.ppid).filter(|it| it.comm == "shim:keep").map(|it| it.pid)
}

/// A shim's live helpers of one name, oldest first. Those of an earlier server are the keeper's.
pub fn helpers(server: i32, name: &str) -> Vec<i32> {
    let (session, mut found) = (stat(server).map(|it| it.session), all());
    found.retain(|it| Some(it.session) == session && it.comm == name && it.state != 'Z');
    found.sort_by_key(|it| (it.starttime, it.pid));
    found.iter().map(|it| it.pid).collect()
}

/// The server of the shim that was started for a task.
pub fn shim_of(id: &str) -> Option<i32> {
    let shims =
        all().into_iter().filter(|stat| stat.comm == "containerd-shim" && stat.state != 'Z');
    let is_its = |line: String| line.contains(&format!("-id {id} ")) && line.ends_with(" serve");
    // A helper bears the same name for an instant, but is younger.
    shims
        .filter(|stat| stat.pgrp == stat.session && is_its(command_line(stat.pid)))
        .min_by_key(|stat| (stat.starttime, stat.pid))
        .map(|stat| stat.pid)
}

/// The processes that move a shim's streams, oldest first.
pub fn copiers(shim: i32) -> Vec<i32> {
    helpers(shim, "shim:copy")
}

/// Waits until a shim has only init and copiers: each helper outlives its answer by an instant.
#[track_caller]
pub fn await_helpers(shim: i32, init: i32) {
    crate::wait_until("no helper is left", || {
        let is_child = |it: &&Stat| it.ppid == shim || Some(it.ppid) == keeper_of(shim);
        all()
            .iter()
            .filter(is_child)
            .all(|it| [shim, init].contains(&it.pid) || it.comm == "shim:copy")
    });
}

/// Waits until a process sleeps, and is not woken while others get a great deal done.
#[track_caller]
pub fn await_idle(pid: i32) {
    let wakings =
        || [status(pid, "voluntary_ctxt_switches"), status(pid, "nonvoluntary_ctxt_switches")];
    crate::wait_until("the process is idle", || {
        let before = wakings();
        // Under emulation, a hundred can outlast the 2 s after which a lone shim looks for containerd.
        let runs = if crate::is_guest() { 10 } else { 100 };
        crate::shell(&format!("for i in $(seq {runs}); do /bin/true; done"));
        status(pid, "State").starts_with('S') && wakings() == before
    });
}
