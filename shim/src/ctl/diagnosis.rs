//! Why a task is stuck, from `/proc` alone.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::CStr;
use std::fs;
use std::path::Path;

use procfs::process::{Process, all_processes};

use crate::base::names;
use crate::cleanup::record::Record;
use crate::cleanup::stuck::{self, Thread};

pub(super) fn is_running(name: &str) -> bool {
    processes().any(|process| process.stat().is_ok_and(|stat| stat.comm == name))
}

pub(super) fn live_shims() -> Vec<i32> {
    let shim = |process: Process| {
        let stat = process.stat().ok()?;
        let is_named = |name: &CStr| stat.comm.as_bytes() == name.to_bytes();
        let is_ours = || {
            process.cmdline().is_ok_and(|args| args.first().is_some_and(|it| it == names::BINARY))
        };
        (is_named(names::KEEPER) || is_named(names::SERVER) && is_ours())
            .then_some((stat.pgrp, stat.pid))
    };
    // A keeper and its server are one process group.
    processes().filter_map(shim).collect::<BTreeMap<_, _>>().into_values().collect()
}

pub(super) fn processes() -> impl Iterator<Item = Process> {
    all_processes().into_iter().flatten().flatten()
}

pub(super) fn reason(record: &Record) -> Option<String> {
    let threads = match stuck::threads(record) {
        Ok(threads) => threads,
        Err(error) => return Some(format!("it cannot be examined: {error}")),
    };
    let sleeper = || threads.iter().find(|thread| thread.state == 'D' && !thread.is_frozen());
    let busy = || record.rootfs.as_deref().filter(|_| record.exit.is_some()).and_then(holder_of);
    shims_trouble(record)
        .or_else(|| {
            sleeper().map(|thread| format!("{thread}: repair the mount or disk that it waits for"))
        })
        .or_else(busy)
        .or_else(|| {
            (!record.shim.has_live_group())
                .then(|| "its shim is dead: run `rust-shimctl sweep`".into())
        })
}

fn shims_trouble(record: &Record) -> Option<String> {
    let pid = record.live_server()?.open().ok()??.pid;
    let shim: Thread = stuck::threads_of(&BTreeSet::from([pid])).ok()?.pop()?;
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
