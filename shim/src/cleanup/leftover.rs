//! Teardowns that nobody waits for.
//!
//! A *sweeper* process moves the record aside, which frees the task's id, and keeps trying. It holds
//! the record's lock file, so a later shim can tell if the sweeper is gone, and start another.

use std::collections::BTreeSet;
use std::fs;
use std::os::fd::AsFd;
use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant, SystemTime};

use super::record::{Exit, Record, RecordFile};
use super::{stuck, teardown};
use crate::base::error::{Context, Result, fail};
use crate::base::{logger, names};
use crate::cgroup::Cgroup;
use crate::child::{Channel, Helper, readable_within};
use crate::linux::files;
use crate::linux::identity::Identity;
use crate::node::socket;
use crate::sys::pidfd;

/// How many tasks that still have a bundle each start looks at, so that a full node does not slow it.
const SAMPLE: usize = 8;
const ROUND: Duration = Duration::from_millis(500);
/// Long, because a step that is merely slow would miss a short deadline every time.
const TEARDOWN_TIMEOUT: Duration = Duration::from_secs(60);

/// Starts a sweeper for the record that `shim` has written. The record stays in place if none can be
/// started. The channel has one message once the record has moved, and a second after a first try.
pub fn hand_over(file: &RecordFile, shim: Identity) -> Result<Channel> {
    let sweeper = Helper::new(names::SWEEPER).on_parent_death(None).spawn(|_, parent| {
        // By now the name may be a new task's.
        let Some(mut record) = file.recover()?.filter(|record| record.shim == shim) else {
            return Ok(());
        };
        let Some((leftover, _lock)) = file.set_aside(&record)? else { return Ok(()) };
        logger::to_sweep_log();
        let _ = parent.send(&(), &[]);
        record.exit.get_or_insert(Exit::now(Exit::KILLED));
        leftover.save(&record).or_warn("update a leftover");
        teardown::run(&leftover, &record, Instant::now() + teardown::COMMAND_TIMEOUT.mul_f32(0.95));
        let _ = fs::remove_dir(names::LEFTOVERS);
        let _ = parent.send(&(), &[]);
        sweep(&leftover, record)
    });
    Ok(sweeper.context("start a sweeper")?.release().1)
}

/// For tasks whose shim cannot do it. They go side by side, and carry on if the caller is killed.
pub fn hand_over_and_wait(tasks: &[(RecordFile, Record)]) {
    let deadline = Instant::now() + teardown::COMMAND_TIMEOUT;
    let mut sweepers = Vec::new();
    for (file, record) in tasks {
        match hand_over(file, record.shim).or_warn(&record.id) {
            Some(sweeper) => sweepers.push(sweeper),
            // What needs no further process can still be done.
            None => teardown::run(file, record, deadline),
        }
    }
    for sweeper in sweepers.iter().flat_map(|sweeper| [sweeper; 2]) {
        let left = deadline.saturating_duration_since(Instant::now());
        if readable_within(sweeper.as_fd(), left).unwrap_or(false) {
            sweeper.receive::<()>().or_warn("tear a task down");
        }
    }
}

/// Gives a sweeper to each leftover that has lost its own, and to tasks whose shim is dead, as
/// containerd does not repeat a `delete` that has failed. `bundles` is a directory of containerd's.
pub fn resume_all(bundles: &Path) -> Result<()> {
    for leftover in RecordFile::leftovers()? {
        resume(&leftover);
    }
    let listed: BTreeSet<_> = files::list(bundles)?.into_iter().collect();
    let (likely_live, others): (Vec<_>, Vec<_>) =
        RecordFile::all()?.into_iter().partition(|file| listed.contains(&bundles.join(file.id())));
    let first = std::process::id() as usize % likely_live.len().max(1);
    let sample = likely_live.iter().cycle().skip(first).take(SAMPLE.min(likely_live.len()));
    for file in others.iter().chain(sample) {
        if let Ok(Some(record)) = file.load()
            && record.is_orphan()
        {
            record.leave_exit_in_bundle();
            socket::remove_if_abandoned(&record.socket);
            hand_over(file, record.shim)?;
        }
    }
    Ok(())
}

/// Starts a sweeper, unless it has one.
pub fn resume(file: &RecordFile) {
    let start = || -> Result<()> {
        let Some(lock) = file.lock()? else { return Ok(()) };
        let helper = Helper::new(names::SWEEPER).keep([lock.as_fd()]).on_parent_death(None);
        let sweeper = helper.spawn(|_, _| {
            logger::to_sweep_log();
            file.load()?.map_or_else(|| file.remove(), |record| sweep(file, record))
        });
        sweeper?.release();
        Ok(())
    };
    start().or_warn("sweep a leftover");
}

/// A sweeper kills what it finds, so a new task must not share anything with a leftover.
pub fn await_clear_of(bundle: &Path, cgroup: &Cgroup) -> Result<()> {
    let deadline = Instant::now() + teardown::COMMAND_TIMEOUT;
    for file in RecordFile::leftovers()? {
        let is_in_the_way =
            |old: &Record| old.cgroup == *cgroup || old.bundle == bundle && old.rootfs.is_some();
        while let Some(old) = file.load().ok().flatten().filter(is_in_the_way) {
            if Instant::now() >= deadline {
                fail!(
                    "the earlier task {} still occupies this cgroup or rootfs; `rust-shimctl ps` says why",
                    old.id
                );
            }
            sleep(ROUND / 50);
        }
    }
    Ok(())
}

/// Until nothing is left. The caller must hold the leftover's lock.
fn sweep(file: &RecordFile, mut record: Record) -> Result<()> {
    std::env::set_current_dir("/")?;
    if file.exists() {
        // The exit has been reported, so the disks may be wanted elsewhere at any moment.
        stuck::release_volumes(&record).or_warn(format_args!("{}: release its volumes", record.id));
    }
    let mut last_complaint = String::new();
    while file.exists() {
        match file.load() {
            Ok(loaded) => record = loaded.unwrap_or(record),
            Err(_) => drop(file.save(&record).or_warn("restore a damaged leftover")),
        }
        let complaint = try_again(file, &record).err().map(|error| error.to_string());
        if let Some(complaint) = complaint.filter(|it| *it != last_complaint) {
            log::warn!("{}: {complaint}", record.id);
            last_complaint = complaint;
        }
        if file.exists() {
            sleep(ROUND);
        } else {
            log::info!("{}: nothing is left of it now", record.id);
        }
        // Helpers that have failed.
        while pidfd::reap_any().is_some() {}
    }
    file.remove()?;
    let _ = fs::remove_dir(names::LEFTOVERS);
    Ok(())
}

fn try_again(file: &RecordFile, record: &Record) -> Result<()> {
    if !record.pids()?.is_empty() {
        record.cgroup.kill()?;
        let since = record.exit.map_or(SystemTime::UNIX_EPOCH, |exit| exit.at);
        if record
            .abandon_after
            .is_none_or(|max_wait| since.elapsed().unwrap_or_default() < max_wait)
        {
            return Ok(());
        }
        stuck::abandon(record)?;
    }
    teardown::run(file, record, Instant::now() + TEARDOWN_TIMEOUT);
    Ok(())
}
