//! Why a task is stuck, from `/proc` alone.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::time::Duration;

use procfs::process::{Process, all_processes};

use crate::names;
use crate::task::record::Record;
use crate::task::stuck::{self, Thread};

/// Any process sleeps uninterruptibly now and then. One that is stuck still does after this long.
const SECOND_LOOK: Duration = Duration::from_millis(200);

/// One reason for each record, if it has any.
pub(super) fn reasons(records: &[&Record]) -> Vec<Option<String>> {
    let mut reasons: Vec<_> = records.iter().map(|record| reason(record)).collect();
    if reasons.iter().any(Option::is_some) {
        std::thread::sleep(SECOND_LOOK);
        for (first, record) in reasons.iter_mut().zip(records) {
            *first = first.take().and_then(|_| reason(record));
        }
    }
    reasons
}

pub(super) fn live_shims() -> Vec<i32> {
    let is_shim = |process: &Process| {
        process.stat().is_ok_and(|stat| stat.comm == "containerd-shim")
            && process
                .cmdline()
                .is_ok_and(|args| args.first().is_some_and(|name| name == names::BINARY))
    };
    processes().filter(is_shim).map(|process| process.pid).collect()
}

pub(super) fn processes() -> impl Iterator<Item = Process> {
    all_processes().into_iter().flatten().flatten()
}

fn reason(record: &Record) -> Option<String> {
    let sleeper = || {
        stuck::threads(record).into_iter().find(|thread| thread.state == 'D' && !thread.is_frozen())
    };
    let busy = || record.rootfs.as_deref().filter(|_| record.exit.is_some()).and_then(holder_of);
    shims_trouble(record)
        .or_else(|| {
            sleeper().map(|thread| format!("{thread}: repair the mount or disk that it waits for"))
        })
        .or_else(busy)
        .or_else(|| {
            (!record.shim.is_alive()).then(|| "its shim is dead: run `rust-shimctl sweep`".into())
        })
}

fn shims_trouble(record: &Record) -> Option<String> {
    let pid = record.shim.open()?.pid;
    let shim: Thread = stuck::threads_of(&BTreeSet::from([pid])).pop()?;
    Some(match shim.state {
        'T' => format!("its shim is stopped: run `kill -CONT {pid}`"),
        't' => format!("its shim is stopped by a debugger: detach that from pid {pid}"),
        _ if shim.is_frozen() => format!("its shim is frozen: thaw the cgroup of pid {pid}"),
        'D' => format!("its shim is stuck: {shim}"),
        _ => return None,
    })
}

/// Reading these links touches no filesystem. Those of a container's own processes start at its root.
fn holder_of(rootfs: &Path) -> Option<String> {
    processes().find_map(|process| {
        let directory = Path::new("/proc").join(process.pid.to_string());
        let files = fs::read_dir(directory.join("fd")).into_iter().flatten().flatten();
        let mut links =
            files.map(|entry| entry.path()).chain(["cwd", "exe"].map(|name| directory.join(name)));
        links.find(|link| fs::read_link(link).is_ok_and(|path| path.starts_with(rootfs)))?;
        let name = process.stat().ok()?.comm;
        Some(format!(
            "its rootfs mount is busy: pid {} ({name}) uses it, so it goes only when that does",
            process.pid
        ))
    })
}
