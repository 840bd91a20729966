//! The end of a task's life.

use std::os::fd::AsFd;
use std::time::Duration;

use futures_util::future::join_all;
use runtime_spec::Plan;
use runtime_spec::hooks::Status;
use tokio::time::{Instant, timeout, timeout_at};

use super::Task;
use super::caller::Deadline;
use super::state::{Action, Change, Stage};
use crate::base::crash;
use crate::base::error::{Context, Error, Result, fail};
use crate::child::{self, Helper, readable};
use crate::cleanup::leftover;
use crate::cleanup::record::{Exit, Poststop, Record, RecordFile};
use crate::cleanup::teardown::{self, DELETE_TIMEOUT};
use crate::engine::Container;
use crate::linux::identity::Identity;
use crate::node::bundle;
use crate::saved;

/// The exit has waited for the reader already.
const READER_STALL: Duration = Duration::from_millis(500);
/// For a call without a deadline. It is the longest that kubelet sets by default.
const USUAL_CALL_TIMEOUT: Duration = Duration::from_secs(240);
/// Lets CRI clear up what it does know of.
pub(super) const GRACE: Duration = Duration::from_secs(5);

impl Task {
    /// It fails only while the task can be deleted again. What a teardown cannot finish, a sweeper does.
    pub(super) async fn delete(&self) -> Result<Exit> {
        let deadline = Instant::now() + DELETE_TIMEOUT;
        while self.change(&self.init, Change::Delete(Exit::unknown()))? != Action::Remove {
            let is_second = self.init.view.now().stage == Stage::Deleting;
            let settled =
                self.init.view.until(|it| matches!(it.stage, Stage::Stopped | Stage::Deleted));
            let settled = timeout_at(
                if is_second { deadline } else { deadline - DELETE_TIMEOUT / 2 },
                settled,
            )
            .await;
            settled.map_err(|_| Error::failed("the container has not stopped yet"))?;
        }
        if let Err(error) = self.remove(deadline).await {
            self.note(&self.init, Change::DeleteFailed);
            log::warn!("{}: cannot delete it yet: {error}", self.record.id);
            return Err(error).context("cannot delete the task yet");
        }
        crash::point("delete-done");
        self.change(&self.init, Change::TornDown)?;
        self.execs.take();
        Ok(self.init.exit().unwrap_or_else(Exit::unknown))
    }

    async fn remove(&self, deadline: Instant) -> Result<()> {
        let is_handed_over = self.init.view.now().has_begun_teardown && !self.file.exists();
        let is_ours = !is_handed_over && !self.is_superseded();
        if is_ours {
            self.release_stuck_processes(deadline).await?;
            if self.file.owner().is_none() {
                self.restore_record().await?;
            }
            self.note(&self.init, Change::BeginTeardown);
        }
        crash::point("delete-asked");

        let left = || deadline.saturating_duration_since(Instant::now());
        let processes = self.processes();
        let closing = processes.iter().map(async |process| {
            let _ = timeout(left() / 2, process.drain(READER_STALL)).await;
            process.close(left().mul_f32(0.95)).await;
        });
        let tearing_down = async {
            match is_ours {
                true => tear_down(&self.file, self.shared.identity, left()).await,
                false => Ok(()),
            }
        };
        tokio::join!(tearing_down, join_all(closing)).0
    }

    /// Both copies are lost. The hooks, which only they had, are in the bundle's config too.
    async fn restore_record(&self) -> Result<()> {
        let restore = || {
            let plan = bundle::read_plan(&self.record.bundle).or_warn("find its poststop hooks");
            let poststop =
                plan.and_then(|plan| poststop_of(&self.container(&plan.annotations), &plan));
            self.file.save(&Record { poststop, ..self.current_record() })
        };
        let helper = || Helper::new(c"shim:delete").call(restore);
        child::persist(async || helper()?.answer(DELETE_TIMEOUT / 8).await).await
    }

    /// CRI creates and starts under one deadline, so what it has not taken up by then it never will.
    /// Other clients' tasks have no such bound.
    pub(super) fn time_until_forgotten(&self, deadline: Option<Deadline>) -> Option<Duration> {
        let left = deadline.map_or(USUAL_CALL_TIMEOUT, Deadline::left);
        self.summary().is_from_cri.then(|| left.saturating_add(GRACE))
    }
}

/// Returns within `max_wait`. After a failure the record is still in its place.
pub(super) async fn tear_down(file: &RecordFile, shim: Identity, max_wait: Duration) -> Result<()> {
    let start = Instant::now();
    let (deadline, hand_over_at) = (start + max_wait.mul_f32(0.9), max_wait.mul_f32(0.93));
    let work = || {
        let Some(record) = file.recover()? else { fail!("its record is lost") };
        teardown::run(file, &record, deadline.into_std());
        Ok(())
    };
    saved::commit();
    let spawn = || Helper::new(c"shim:delete").call(work);
    // If not even the first can be forked, Delete fails, and can be called again.
    let mut first = Some(spawn()?);
    let attempt = async || {
        let helper = match first.take() {
            Some(first) => first,
            None if file.exists() => spawn()?,
            None => return Ok(()),
        };
        helper.answer(hand_over_at.saturating_sub(start.elapsed())).await
    };
    let finished = child::persist(attempt).await;
    if !file.exists() {
        return finished;
    }
    finished.or_warn("tear the task down");
    let sweeper = leftover::hand_over(file, shim)?;
    let _ = timeout_at(start + max_wait, readable(sweeper.as_fd())).await;
    if file.exists() {
        fail!("no sweeper has taken over what is left of it");
    }
    Ok(())
}

pub(super) fn poststop_of(container: &Container, plan: &Plan) -> Option<Poststop> {
    let hooks = plan.hooks.poststop.clone();
    (!hooks.is_empty()).then(|| Poststop { hooks, state: container.state(Status::Stopped, None) })
}
