//! The one teardown. It serves Delete, a failed Create and the `delete` command alike.
//!
//! It knows only what the record says, can be repeated, and goes on past a step that fails.

use std::time::{Duration, Instant};

use runtime_spec::hooks::Hook;

use super::record::{Poststop, Record, RecordFile};
use super::stuck;
use crate::base::crash;
use crate::base::error::{Context, Error, Result};
use crate::child::Helper;
use crate::engine::{hooks, snapshot};
use crate::linux::identity::Identity;

/// CRI gives the whole handling of an exit 10 s.
pub const DELETE_TIMEOUT: Duration = Duration::from_secs(8);
/// containerd kills the `delete` command after 5 s.
pub const COMMAND_TIMEOUT: Duration = Duration::from_secs(3);
/// For an exec that was being built when the task ended, and is dying in its cgroup.
const STRAGGLER_TIMEOUT: Duration = Duration::from_millis(200);

/// Blocks until about `deadline` at the latest. The record stays if anything it names does.
pub fn run(file: &RecordFile, record: &Record, deadline: Instant) {
    record.introduce();
    let left = || deadline.saturating_duration_since(Instant::now());
    // No step may use up the time of those that follow it.
    let share = |part: f32| left().mul_f32(part);
    let attempt = |step: &str, result: Result<()>| {
        result.or_warn(format_args!("{}: {step}", record.id)).is_some()
    };

    if let Some(Ok(Some(init))) = record.init.map(Identity::open) {
        let _ = init.signal(libc::SIGKILL);
    }
    let emptied = record.has_left_cgroup
        || record.has_successor()
        || attempt("kill its processes", record.cgroup.empty(Instant::now() + share(0.4)));
    if !emptied {
        for thread in stuck::threads(record).or_warn("list what is left").unwrap_or_default() {
            log::warn!("{}: left {thread}", record.id);
        }
    }
    crash::point("delete-killed");
    // It can hang, and needs nothing of the cgroup, so the two go side by side.
    let unmount = |rootfs| Helper::new(c"shim:unmount").call(|| snapshot::unmount_all(rootfs));
    let unmounting = record.rootfs.as_deref().map(unmount);
    let is_anothers = || {
        record.has_successor()
            || record.has_left_cgroup && !record.cgroup.drains_within(STRAGGLER_TIMEOUT)
    };
    let remove = || record.cgroup.remove(Instant::now() + share(0.5), is_anothers);
    let removed = emptied && attempt("remove its cgroup", remove());
    crash::point("delete-cgroup");
    let unmounted = unmounting.is_none_or(|helper| {
        attempt("unmount its rootfs", helper.and_then(|helper| helper.answer_blocking(share(0.5))))
    });
    crash::point("delete-unmounted");

    // What is done must not be done again: by then the rootfs may be another task's.
    let mut rest =
        Record { rootfs: record.rootfs.clone().filter(|_| !unmounted), ..record.clone() };
    while let Some(poststop) = rest.poststop.as_ref().filter(|_| !left().is_zero()) {
        attempt("update its record", file.save(&rest));
        let outcome =
            poststop.hooks.first().map_or(Ok(()), |hook| run_poststop(hook, poststop, left()));
        // Each has one chance, and one that could not be started has not had it.
        let is_owed = outcome.as_ref().is_err_and(Error::is_shortage);
        attempt("run a hook", outcome);
        if is_owed {
            break;
        }
        let hooks = Vec::from(poststop.hooks.get(1..).unwrap_or_default());
        rest.poststop =
            (!hooks.is_empty()).then(|| Poststop { hooks, state: poststop.state.clone() });
    }
    if unmounted && removed && rest.poststop.is_none() {
        attempt("remove its record", file.remove());
    } else {
        attempt("update its record", file.save(&rest));
    }
}

fn run_poststop(hook: &Hook, poststop: &Poststop, max_wait: Duration) -> Result<()> {
    let run =
        || hooks::run_on_host("poststop", std::slice::from_ref(hook), || poststop.state.clone());
    Helper::new(c"shim:hooks").call(run)?.answer_blocking(max_wait)
}
