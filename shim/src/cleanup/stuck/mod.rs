//! Processes that SIGKILL cannot end, because they sleep in the kernel on a dead mount or disk.
//!
//! They will never run user code again, so it is safe to go on without them, unless they keep a
//! disk in use. All of this can block, so it is for helpers and commands.

mod disks;

use std::collections::BTreeSet;
use std::time::Duration;
use std::{fmt, fs};

use nix::unistd::Pid;
use procfs::FromRead;
use procfs::process::Stat;

use super::record::{Exit, Record};
use crate::base::error::{Context, Result, unless_gone};
use crate::cgroup::Cgroup;
use crate::child::Helper;
use crate::linux::files;
use crate::linux::identity::Identity;

pub struct Thread {
    pub pid: Pid,
    pub id: i32,
    name: String,
    pub state: char,
}

/// Every thread that the task still has, but for those that only wait to be reaped.
pub fn threads(record: &Record) -> Result<Vec<Thread>> {
    let mut pids = record.pids()?;
    // It may have left the cgroup.
    pids.extend(record.init.map(Identity::open).transpose()?.flatten().map(|init| init.pid));
    threads_of(&pids)
}

pub fn threads_of(pids: &BTreeSet<Pid>) -> Result<Vec<Thread>> {
    let mut threads = Vec::new();
    for &pid in pids {
        for directory in files::list(format!("/proc/{pid}/task"))? {
            let Some(bytes) = unless_gone(fs::read(directory.join("stat")))? else { continue };
            let Stat { pid: id, state, comm: name, .. } = Stat::from_read(&*bytes)?;
            if !matches!(state, 'Z' | 'X') {
                threads.push(Thread { pid, id, name, state });
            }
        }
    }
    Ok(threads)
}

/// Lets go of the task's volumes. Fails if that would put data at risk.
pub fn release_volumes(record: &Record) -> Result<Vec<Thread>> {
    let threads = threads(record)?;
    disks::release(record, &threads).map(|()| threads)
}

/// Releases the volumes, and moves what is left out of the task's cgroup.
pub fn abandon(record: &Record) -> Result<()> {
    let threads = release_volumes(record)?;
    // Outside the cgroup nothing limits a process, so none that can still run may get there.
    record.cgroup.kill()?;
    if is_safe_to_move(&threads) {
        record.cgroup.evict()?;
    }
    for thread in &threads {
        log::warn!("{}: abandoned {thread}", record.id);
    }
    let processes: BTreeSet<_> = threads.iter().map(|thread| thread.pid).collect();
    crate::base::counters::Counter::AbandonedProcesses.add(processes.len());
    Ok(())
}

/// A move between cpusets takes the process's memory lock while it holds the lock on all cgroups,
/// and would hang the node if a stuck thread had the first. Resetting the peak RSS takes it too.
fn is_safe_to_move(threads: &[Thread]) -> bool {
    let probe = Helper::new(c"shim:probe").call(|| {
        for thread in threads {
            let _ = fs::write(thread.file("clear_refs"), "5");
        }
        Ok(())
    });
    let answer = probe.and_then(|probe| probe.answer_blocking::<()>(Duration::from_secs(2)));
    answer.or_warn("a stuck process keeps its memory locked, so it stays in its cgroup").is_some()
}

/// Whether every thread of the process has begun its exit.
pub fn is_exiting(pid: Pid) -> Result<bool> {
    for directory in files::list(format!("/proc/{pid}/task"))? {
        let Some(bytes) = unless_gone(fs::read(directory.join("stat")))? else { continue };
        if !Identity::is_exiting(&Stat::from_read(&*bytes)?) {
            return Ok(false);
        }
    }
    Ok(true)
}

/// For an init that cannot be reaped. One that waits for a stuck child already has its status.
pub fn exit_status(init: Pid) -> u32 {
    let stat = Stat::from_file(format!("/proc/{init}/stat")).ok().filter(Identity::is_exiting);
    match stat.and_then(|stat| stat.exit_code) {
        Some(code) if libc::WIFEXITED(code) => libc::WEXITSTATUS(code).unsigned_abs(),
        Some(code) => 128 + libc::WTERMSIG(code).unsigned_abs(),
        None => Exit::KILLED,
    }
}

impl Thread {
    fn wait_channel(&self) -> String {
        fs::read_to_string(self.file("wchan")).unwrap_or_default()
    }

    /// By a cgroup, of either version.
    pub fn is_frozen(&self) -> bool {
        Cgroup::of(self.pid).and_then(|cgroup| cgroup.is_frozen()).unwrap_or(false)
    }

    fn file(&self, name: &str) -> String {
        format!("/proc/{}/task/{}/{name}", self.pid, self.id)
    }
}

impl fmt::Display for Thread {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { pid, name, state, .. } = self;
        let channel = self.wait_channel();
        write!(out, "pid {pid} ({}), in state {state}, waiting in {channel}", name.escape_debug())
    }
}
