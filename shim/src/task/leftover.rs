//! What a teardown could not finish in time.
//!
//! The record moves aside, which frees the task's id, and a *sweeper* process keeps trying. It holds
//! the record's lock file, so a later shim can tell if the sweeper is gone, and start another.

use std::fs::{self, File};
use std::os::fd::AsFd;
use std::thread::sleep;
use std::time::{Duration, Instant, SystemTime};

use nix::unistd;

use super::record::{Exit, Record, RecordFile};
use super::{stuck, teardown};
use crate::cgroup::Cgroup;
use crate::child::Helper;
use crate::error::{Context, Result, fail};
use crate::sys::pidfd;

const ROUND: Duration = Duration::from_millis(500);
/// Long, because a step that is merely slow would miss a short deadline every time.
const TEARDOWN_LIMIT: Duration = Duration::from_secs(60);

/// After a teardown, in case it has left its record. This does not block.
pub fn keep(file: &RecordFile) {
    if !file.exists() {
        return;
    }
    let moved = file.update(|record| {
        // They have had their one chance.
        record.poststop = None;
        record.exit.get_or_insert(Exit::now(Exit::KILLED));
    });
    moved.and_then(|()| start_sweeper(&file.set_aside()?)).or_warn("keep a leftover");
}

/// Starts a sweeper, unless it has one.
pub fn resume(file: &RecordFile) {
    start_sweeper(file).or_warn("sweep a leftover");
}

/// A sweeper kills what it finds, so a new task must not share anything with a leftover.
pub fn await_clear_of(bundle: &std::path::Path, cgroup: &Cgroup) -> Result<()> {
    let deadline = Instant::now() + teardown::COMMAND_LIMIT;
    for file in RecordFile::leftovers() {
        let is_in_the_way =
            |old: &Record| old.cgroup == *cgroup || old.bundle == bundle && old.rootfs.is_some();
        while let Some(old) = file.load().ok().flatten().filter(is_in_the_way) {
            if Instant::now() >= deadline {
                fail!(
                    "the earlier task {} still occupies this cgroup or rootfs; `rust-shimctl ps` says why",
                    old.id
                );
            }
            sleep(ROUND / 10);
        }
    }
    Ok(())
}

/// One more try. Returns whether the leftover is gone. The caller must hold its lock.
fn sweep_once(file: &RecordFile) -> Result<bool> {
    if let Some(record) = file.load()? {
        try_again(file, &record)?;
    }
    if file.exists() {
        return Ok(false);
    }
    file.remove()?;
    let _ = fs::remove_dir(crate::names::LEFTOVERS);
    Ok(true)
}

fn try_again(file: &RecordFile, record: &Record) -> Result<()> {
    if !record.cgroup.pids().is_empty() {
        record.cgroup.kill();
        let since = record.exit.map_or(SystemTime::UNIX_EPOCH, |exit| exit.at);
        if record.abandon_after.is_none_or(|limit| since.elapsed().unwrap_or_default() < limit) {
            return Ok(());
        }
        stuck::abandon(record)?;
    }
    teardown::run(file, record, Instant::now() + TEARDOWN_LIMIT);
    Ok(())
}

fn start_sweeper(file: &RecordFile) -> Result<()> {
    let Some(lock) = file.lock()? else { return Ok(()) };
    let helper = Helper::new(c"shim:sweep").keep([lock.as_fd()]).on_parent_death(None);
    let sweeper = helper.spawn(|_, _| {
        // It outlives the bundle, and whoever reads its parent's output.
        let null = File::options().read(true).write(true).open("/dev/null")?;
        unistd::dup2_stdin(&null)
            .and(unistd::dup2_stdout(&null))
            .and(unistd::dup2_stderr(&null))?;
        std::env::set_current_dir("/")?;
        // The exit has been reported, so the disks may be wanted elsewhere at any moment.
        let _ = file.load().ok().flatten().as_ref().map(stuck::release_volumes);
        while !sweep_once(file).unwrap_or(false) {
            sleep(ROUND);
            // Helpers that have failed.
            while pidfd::reap_any().is_some() {}
        }
        Ok(())
    })?;
    sweeper.release();
    Ok(())
}
