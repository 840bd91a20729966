//! Going on with a task from where an earlier server has left it.

use std::rc::Rc;

use tokio::task::spawn_local;

use super::Task;
use super::lifecycle::Lifecycle;
use super::process::Process;
use super::shared::Shared;
use super::state::{Change, INIT, Stage};
use crate::base::error::{Context, Result};
use crate::cgroup::oom::{OomCounts, OomWatch};
use crate::cleanup::record::Exit;
use crate::keeper::Cause;
use crate::saved::Saved;

/// A task that has been read, and of which nothing runs yet.
pub(super) struct Restored {
    pub task: Rc<Task>,
    oom: Option<Saved<OomCounts>>,
}

impl Restored {
    /// `None` if its Create had not finished.
    pub fn read(shared: &Rc<Shared>, lifecycle: &Rc<Lifecycle>) -> Result<Option<Self>> {
        let owner = lifecycle.place.key();
        let Some(built) = Saved::restore(owner)? else { return Ok(None) };
        let process = |id: &str| Process::restore(id, lifecycle.view(id)?);
        let task = Task::assemble(shared, lifecycle, built, process(INIT)?);
        for id in lifecycle.state().execs.keys() {
            task.execs.borrow_mut().insert(id.clone(), process(id)?);
        }
        Ok(Some(Self { task, oom: Saved::restore(owner)? }))
    }

    pub fn resume(self, cause: Cause) {
        let Self { task, oom } = self;
        let level = if cause == Cause::Upgrade { log::Level::Info } else { log::Level::Warn };
        task.record.introduce();
        log::log!(level, "{}: its shim has recovered after {cause}", task.record.id);
        // A teardown may be removing it.
        if !task.init.view.now().has_begun_teardown {
            task.update_record();
        }
        for process in task.processes() {
            task.resume_process(&process);
        }
        let watch = |counts| OomWatch::resume(&task.record.cgroup, counts);
        let oom = oom.and_then(|counts| watch(counts).or_warn("watch for OOM kills"));
        spawn_local(task.clone().supervise(oom));
    }
}

impl Task {
    fn resume_process(self: &Rc<Self>, process: &Rc<Process>) {
        if let Some(io) = process.io.get() {
            io.resume();
        }
        let (now, handle) = (process.view.now(), process.held.get().handle.clone());
        if let Some(handle) = handle.filter(|_| now.exit.is_none()) {
            self.shared.reaper.inherit(handle.clone(), process.on_exit(&self.lifecycle));
            let (shared, name) = (self.shared.clone(), self.name_of(process));
            spawn_local(async move { shared.reaper.await_inherited(&handle, &name).await });
            if now.is_being_killed {
                self.note(process, Change::Kill { signal: libc::SIGKILL, all: false });
            }
        }
        if now.stage == Stage::Deleting {
            // Its Delete begins again.
            self.note(process, Change::DeleteFailed);
        }
        match now.stage {
            _ if process.id == INIT => {}
            Stage::Created => drop(spawn_local(self.clone().delete_if_forgotten(process.clone()))),
            Stage::Starting => {}
            _ => drop(spawn_local(self.clone().supervise_exec(process.clone()))),
        }
    }

    /// Ends each Start that was interrupted, and whose call is not made again.
    pub(super) fn settle(self: &Rc<Self>) {
        for process in self.processes().into_iter().filter(|it| it.is_interrupted.take()) {
            if process.id == INIT {
                process.unpark();
                self.note(&process, Change::StartFailed(Exit::unknown()));
            } else if process.pid().is_some() {
                self.note(&process, Change::CallerLeft);
                self.announce_exec(&process);
            } else {
                self.fail_exec(process);
            }
        }
    }
}
