//! When a task goes on without a process that SIGKILL cannot end. [`stuck`] says how.

use std::fs;
use std::future::pending;
use std::time::Duration;

use nix::unistd::Pid;
use tokio::time::{Instant, sleep};

use super::Task;
use crate::base::error::{Context, Result, fail};
use crate::child::{self, Helper};
use crate::cleanup::record::{Exit, Record};
use crate::cleanup::stuck;

/// It may have a disk to sync.
const ABANDON_TIMEOUT: Duration = Duration::from_secs(60);

impl Task {
    /// Returns only if init takes too long to end, and can safely be left behind.
    pub(super) async fn abandoned(&self) -> Exit {
        let Some((time, init)) = self.record.abandon_after.zip(self.init.pid()) else {
            return pending().await;
        };
        // Even a healthy process needs a moment to die.
        let time = time.max(Duration::from_secs(1));
        tokio::select! {
            _ = self.init.view.until(|it| it.is_being_killed) => {}
            () = self.is_inside_its_exit(init, time) => {}
        }
        loop {
            sleep(time).await;
            let abandoned = Box::pin(self.with_record(ABANDON_TIMEOUT, stuck::abandon)).await;
            if abandoned.or_warn(format_args!("{}: not abandoned", self.record.id)).is_some() {
                return Exit::now(stuck::exit_status(init));
            }
        }
    }

    /// An init that exits waits for all in its PID namespace, and the kernel tells nobody of that.
    async fn is_inside_its_exit(&self, init: Pid, period: Duration) {
        loop {
            sleep(period).await;
            // Unlike its `stat`, this link takes no lock that a stuck process could hold.
            if fs::read_link(format!("/proc/{init}/exe")).is_err() {
                let helper = Helper::new(c"shim:abandon").call(|| stuck::is_exiting(init));
                if let Ok(helper) = helper
                    && helper.answer(period).await.unwrap_or(false)
                {
                    return;
                }
            }
        }
    }

    /// Init has ended, but others may not have. Fails if the task must stay for their sake.
    pub(super) async fn release_stuck_processes(&self, deadline: Instant) -> Result<()> {
        if self.current_record().pids()?.is_empty() {
            return Ok(());
        }
        let max_wait = deadline.saturating_duration_since(Instant::now()) / 2;
        let part = |record: &Record| {
            if record.cgroup.empty(std::time::Instant::now() + max_wait / 2).is_ok() {
                return Ok(());
            }
            if record.abandon_after.is_none()
                && let Some(thread) = stuck::threads(record)?.first()
            {
                fail!("{thread}, has outlived SIGKILL, and abandon_after is \"never\"");
            }
            stuck::release_volumes(record).map(drop)
        };
        self.with_record(max_wait, part).await
    }

    async fn with_record(
        &self,
        max_wait: Duration,
        work: impl Fn(&Record) -> Result<()>,
    ) -> Result<()> {
        let work = || if self.is_superseded() { Ok(()) } else { work(&self.record) };
        let helper = || Helper::new(c"shim:abandon").call(work);
        child::persist(async || helper()?.answer(max_wait).await).await
    }
}
