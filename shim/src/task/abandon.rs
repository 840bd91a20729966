//! When a task goes on without a process that SIGKILL cannot end. [`stuck`] says how.

use std::time::{Duration, Instant};

use super::record::{Exit, Record};
use super::{Task, stuck, teardown};
use crate::child::Helper;
use crate::error::{Context, Result, fail};

/// It may have a disk to sync.
const ABANDON_LIMIT: Duration = Duration::from_secs(60);

impl Task {
    /// Returns only if init outlives SIGKILL for too long and can safely be left behind.
    pub(super) async fn abandoned(&self) -> Exit {
        self.await_doom().await;
        let Some((patience, init)) = self.record.abandon_after.zip(self.init.pid()) else {
            return std::future::pending().await;
        };
        loop {
            // Even a healthy process needs a moment to die.
            tokio::time::sleep(patience.max(Duration::from_secs(1))).await;
            let abandoned = Box::pin(self.with_record(ABANDON_LIMIT, stuck::abandon)).await;
            if abandoned.or_warn(format_args!("{}: not abandoned", self.record.id)).is_some() {
                return Exit::now(stuck::exit_status(init));
            }
        }
    }

    /// Init has ended, but others may not have. Fails if the task must stay for their sake.
    pub(super) async fn part_with_survivors(&self) -> Result<()> {
        if self.record.cgroup.pids().is_empty() {
            return Ok(());
        }
        let limit = teardown::DELETE_LIMIT / 2;
        let part = |record: &Record| {
            if record.cgroup.empty(Instant::now() + limit / 2).is_ok() {
                return Ok(());
            }
            if record.abandon_after.is_none()
                && let Some(thread) = stuck::threads(record).first()
            {
                fail!("{thread}, has outlived SIGKILL, and abandon_after is \"never\"");
            }
            stuck::release_volumes(record).map(drop)
        };
        let parted = self.with_record(limit, part).await.context("cannot delete the task yet");
        parted.inspect_err(|error| log::warn!("{}: {error}", self.record.id))
    }

    async fn with_record(
        &self,
        limit: Duration,
        work: impl Fn(&Record) -> Result<()>,
    ) -> Result<()> {
        let work = || if self.is_superseded() { Ok(()) } else { work(&self.record) };
        Helper::new(c"shim:abandon").call(work)?.answer(limit).await
    }
}
