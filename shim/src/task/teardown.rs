//! The one teardown. It serves Delete, a failed Create and the `delete` command alike.
//!
//! It knows only what the record says, can be repeated, and goes on past a step that fails.

use std::time::{Duration, Instant};

use runtime_spec::hooks::Hook;

use super::record::{Identity, Poststop, Record, RecordFile};
use super::{leftover, stuck};
use crate::child::Helper;
use crate::crash;
use crate::engine::{hooks, snapshot};
use crate::error::{Context, Result};

/// CRI gives the whole handling of an exit 10 s.
pub const DELETE_LIMIT: Duration = Duration::from_secs(8);
/// containerd kills the `delete` command after 5 s.
pub const COMMAND_LIMIT: Duration = Duration::from_secs(3);

/// For the shim, which must not block. Returns within `limit`.
pub async fn in_helper(file: &RecordFile, limit: Duration) {
    let deadline = Instant::now() + limit.mul_f32(0.95);
    let work = || Ok(file.load()?.inspect(|record| run(file, record, deadline)).map(drop));
    let finished =
        async { Helper::new(c"shim:delete").call(work)?.answer::<Option<()>>(limit).await };
    finished.await.or_warn("tear the task down");
    leftover::keep(file);
}

/// Blocks until about `deadline` at the latest. The record stays if anything it names does.
pub fn run(file: &RecordFile, record: &Record, deadline: Instant) {
    let left = || deadline.saturating_duration_since(Instant::now());
    // No step may use up the time of those that follow it.
    let share = |part: f32| left().mul_f32(part);
    let attempt = |step: &str, result: Result<()>| {
        result.or_warn(format_args!("{}: {step}", record.id)).is_some()
    };

    if let Some(init) = record.init.and_then(Identity::open) {
        let _ = init.signal(libc::SIGKILL);
    }
    let emptied = attempt("kill its processes", record.cgroup.empty(Instant::now() + share(0.4)));
    if !emptied {
        stuck::threads(record).iter().for_each(|thread| log::warn!("{}: left {thread}", record.id));
    }
    crash::point("delete-killed");
    let unmounted = record.rootfs.as_ref().is_none_or(|rootfs| {
        let helper = Helper::new(c"shim:unmount").call(|| snapshot::unmount_all(rootfs));
        attempt("unmount its rootfs", helper.and_then(|helper| helper.answer_blocking(share(0.5))))
    });
    crash::point("delete-unmounted");
    let removed =
        emptied && attempt("remove its cgroup", record.cgroup.remove(Instant::now() + share(0.5)));
    crash::point("delete-cgroup");
    if let Some(poststop) = &record.poststop {
        for hook in &poststop.hooks {
            attempt("run a hook", run_poststop(hook, poststop, left()));
        }
    }

    if unmounted && removed {
        attempt("remove its record", file.remove());
    } else if record.poststop.is_some() || unmounted && record.rootfs.is_some() {
        // What is done must not be done again: by then the rootfs may be another task's.
        let forget = |record: &mut Record| {
            record.poststop = None;
            record.rootfs.take_if(|_| unmounted);
        };
        attempt("update its record", file.update(forget));
    }
}

fn run_poststop(hook: &Hook, poststop: &Poststop, limit: Duration) -> Result<()> {
    let run =
        || hooks::run_on_host("poststop", std::slice::from_ref(hook), || poststop.state.clone());
    Helper::new(c"shim:hooks").call(run)?.answer_blocking(limit)
}
