//! The order in which a task's end is told: OOM, then each exec's exit, then init's.

use std::rc::Rc;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::Task;
use super::events::Event;
use super::state::{Change, Stage};
use crate::cgroup::oom::OomWatch;
use crate::cleanup::record::Exit;

/// How long init's exit waits for execs that have been killed with it.
const EXEC_TIMEOUT: Duration = Duration::from_secs(3);
/// For the rest of its processes.
const CGROUP_TIMEOUT: Duration = Duration::from_millis(250);
/// For containerd to take an OOM event.
const OOM_TIMEOUT: Duration = Duration::from_secs(1);
/// For the client to read the last output, and for one that reads nothing. containerd 1.6 and `ctr`
/// stop reading once they know of the exit.
const OUTPUT_TIMEOUT: Duration = Duration::from_secs(10);
const READER_STALL: Duration = Duration::from_secs(2);

impl Task {
    /// It goes on from whichever stage init is in.
    pub(super) async fn supervise(self: Rc<Self>, oom: Option<OomWatch>) {
        let report_ooms = async {
            let Some(oom) = &oom else { return std::future::pending().await };
            loop {
                oom.next_kill().await;
                self.publish(Event::Oom);
            }
        };
        tokio::select! {
            biased;
            _ = self.init.view.until(|it| it.exit.is_some()) => {}
            exit = self.abandoned() => self.note(&self.init, Change::Exited(exit)),
            never = report_ooms => never,
        };
        let now = self.init.view.now();
        let killed_unasked =
            now.exit.is_some_and(|it| it.status == Exit::KILLED) && !now.is_being_killed;
        if self.init.view.until(|it| it.stage >= Stage::Ending).await.stage == Stage::Ending {
            // A PID namespace takes its members along when its init ends. Without one, we must.
            if !self.summary().has_own_pid_namespace {
                self.kill_cgroup();
            }
            // Usually it is, and one update of the record then says both. An exec might yet enter it.
            if self.execs.borrow().is_empty() {
                self.note_if_cgroup_is_empty();
            }
            self.update_record();
            crate::base::crash::point("exit-recorded");

            let is_ours = !now.has_left_cgroup;
            let has_last =
                is_ours && oom.as_ref().is_some_and(|it| it.has_last_kill(killed_unasked));
            if has_last {
                self.publish(Event::Oom);
            }
            Box::pin(self.tell_exit(has_last || oom.as_ref().is_some_and(OomWatch::has_told)))
                .await;
        }
        drop(oom);
        tokio::select! {
            biased;
            _ = self.init.view.until(|it| it.stage >= Stage::Deleting) => {}
            () = self.await_empty_cgroup() => {}
        }
    }

    async fn tell_exit(&self, saw_oom: bool) {
        self.finish_execs().await;
        let _ = timeout(CGROUP_TIMEOUT, self.await_empty_cgroup()).await;
        tokio::select! {
            biased;
            _ = timeout(OUTPUT_TIMEOUT, self.init.drain(READER_STALL)) => {}
            _ = self.init.view.until(|it| it.is_unwanted) => {}
        }
        if saw_oom {
            // CRI learns of the exit from Wait and of its reason from the event.
            let _ = timeout(OOM_TIMEOUT, self.shared.events.flush()).await;
        }
        self.note(&self.init, Change::Tell);
        self.shared.changes.send_replace(());
    }

    async fn finish_execs(&self) {
        let execs: Vec<_> = self.execs.borrow().values().cloned().collect();
        let is_live = |stage| (Stage::Starting..Stage::Stopped).contains(&stage);
        let all_stopped = async {
            for exec in execs.iter().filter(|exec| is_live(exec.view.now().stage)) {
                // It may have left the cgroup.
                exec.kill_group();
                exec.stopped().await;
            }
        };
        if timeout(EXEC_TIMEOUT, all_stopped).await.is_err() {
            for exec in execs.iter().filter(|exec| is_live(exec.view.now().stage)) {
                log::warn!(
                    "{}: exec {} has outlived SIGKILL, and is reported as killed",
                    self.record.id,
                    exec.id
                );
                exec.kill_group();
                self.note(exec, Change::Exited(Exit::now(Exit::KILLED)));
                self.note(exec, Change::Tell);
            }
        }
    }

    fn note_if_cgroup_is_empty(&self) -> bool {
        let is_empty = self.record.cgroup.pids().is_ok_and(|pids| pids.is_empty());
        if is_empty {
            self.note(&self.init, Change::LeftCgroup);
        }
        is_empty
    }

    /// From then on a new task may take the cgroup, and this one's teardown must spare it.
    async fn await_empty_cgroup(&self) {
        let (start, mut pause) = (Instant::now(), Duration::from_millis(1));
        while !self.init.view.now().has_left_cgroup {
            if self.note_if_cgroup_is_empty() {
                return self.update_record();
            }
            // cgroup v1 has nothing to wait on.
            sleep(pause).await;
            pause = (start.elapsed() / 2).clamp(pause, Duration::from_secs(5));
        }
    }
}
