//! The order in which a task's end is told: OOM, then each exec's exit, then init's.

use std::rc::Rc;
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::timeout;

use super::Task;
use super::events::Event;
use super::process::{Process, Stage};
use super::record::Exit;
use crate::cgroup::oom::OomWatch;
use crate::error::Context;

/// How long init's exit waits for execs that have been killed with it.
const EXEC_PATIENCE: Duration = Duration::from_secs(3);
/// How long it waits for containerd to take an OOM event.
const OOM_PATIENCE: Duration = Duration::from_secs(1);
/// How long it waits for the last output. containerd 1.6 stops reading once it knows of the exit.
const OUTPUT_PATIENCE: Duration = Duration::from_millis(250);

impl Task {
    pub(super) async fn supervise(
        self: Rc<Self>,
        reaped: oneshot::Receiver<Exit>,
        oom: Option<OomWatch>,
    ) {
        let mut saw_oom = false;
        let report_ooms = async {
            let Some(oom) = &oom else { return std::future::pending().await };
            loop {
                oom.next_kill().await;
                self.publish(Event::Oom);
                saw_oom = true;
            }
        };
        let exit = tokio::select! {
            exit = self.init.ended(reaped) => exit,
            exit = self.abandoned() => exit,
            never = report_ooms => never,
        };
        self.init.end_streams();
        if self.file.owner() == Some(self.host.identity) {
            self.record_exit(exit).or_warn(format_args!("{}: record the exit", self.record.id));
        }
        crate::crash::point("exit-recorded");

        let killed_unasked = exit.status == Exit::KILLED && !self.is_doomed();
        if oom.is_some_and(|oom| oom.has_last_kill(killed_unasked)) {
            self.publish(Event::Oom);
            saw_oom = true;
        }
        // A PID namespace takes its members along when its init ends. Without one, we must.
        if !self.traits.has_own_pid_namespace {
            self.kill_cgroup();
        }
        self.finish_execs().await;
        let _ = timeout(OUTPUT_PATIENCE, self.init.output_passed_on()).await;
        if saw_oom {
            // CRI learns of the exit from Wait and of its reason from the event.
            self.host.events.flush(OOM_PATIENCE).await;
        }
        self.report_exit(&self.record.id, &self.init, exit);
        self.host.announce_change();
    }

    async fn finish_execs(&self) {
        let execs = self.execs.borrow().clone();
        let started: Vec<_> = execs.iter().filter(|(_, exec)| exec.pid().is_some()).collect();
        let all_stopped = async {
            for (_, exec) in &started {
                // It may have left the cgroup.
                exec.kill_group();
                exec.stopped().await;
            }
        };
        if timeout(EXEC_PATIENCE, all_stopped).await.is_err() {
            for (exec_id, exec) in started.iter().filter(|(_, exec)| exec.exit().is_none()) {
                log::warn!(
                    "{}: exec {exec_id} has outlived SIGKILL, and is reported as killed",
                    self.record.id
                );
                exec.end_streams();
                self.report_exit(exec_id, exec, Exit::now(Exit::KILLED));
            }
        }
    }

    /// Once for each process. `id` is the task's own for init.
    pub(super) fn report_exit(&self, id: &str, process: &Process, exit: Exit) {
        if process.exit().is_none() {
            self.publish(Event::Exited { id: id.to_owned(), pid: process.pid(), exit });
            process.set_stage(Stage::Stopped(exit));
        }
    }
}
