//! The further processes of a task.

use std::os::fd::AsFd;
use std::rc::Rc;
use std::time::Duration;

use nix::unistd::Pid;
use tokio::task::spawn_local;
use tokio::time::timeout;

use super::events::Event;
use super::host::Caller;
use super::process::{Process, Stage};
use super::record::Exit;
use super::{BUILD_LIMIT, Status, Task, teardown, wrong_state};
use crate::child::{Child, Helper};
use crate::engine::{self, Parked};
use crate::error::{Context, Error, Kind, Result};
use crate::stdio::{Prepared, Targets};
use crate::{bundle, crash};

const BUILDER_PATIENCE: Duration = Duration::from_secs(1);

impl Task {
    /// Nothing is opened, and nothing enters the container, before Start.
    pub fn add_exec(
        self: &Rc<Self>,
        exec_id: String,
        targets: Targets,
        spec: Vec<u8>,
        caller: &Caller,
    ) -> Result<()> {
        runtime_spec::check_id("exec id", &exec_id)?;
        // An exit event with the task's own id means init.
        if exec_id == self.record.id || self.execs.borrow().contains_key(&exec_id) {
            return Err(Error::new(Kind::Exists, format_args!("id {exec_id} already exists")));
        }
        self.require_open_to_execs()?;
        let (task, exec) = (self.clone(), Process::new(targets, spec));
        self.execs.borrow_mut().insert(exec_id.clone(), exec.clone());
        self.remove_exec_unless_started(exec_id.clone(), exec.clone(), caller);
        self.publish(Event::ExecAdded { exec_id });
        // Once the reply is out, the builder can plan while the client gets round to Start.
        spawn_local(async move {
            tokio::task::yield_now().await;
            if exec.stage() == Stage::Created {
                exec.builder.replace(task.spawn_exec_builder(&exec).ok());
                // A client may never start it, nor delete it.
                if timeout(BUILDER_PATIENCE, exec.taken_up()).await.is_err() {
                    exec.builder.take();
                }
            }
        });
        Ok(())
    }

    pub(super) async fn start_exec(self: &Rc<Self>, exec_id: &str, caller: &Caller) -> Result<Pid> {
        let exec = self.process(exec_id)?;
        if exec.stage() != Stage::Created {
            return Err(Error::new(Kind::WrongState, "cannot start a process twice"));
        }
        exec.set_stage(Stage::Starting);
        crash::point("exec-added");
        let built = caller.while_waiting(self.build_exec(&exec)).await;
        let adopted = built.and_then(|(parked, io)| {
            self.require_open_to_execs()?;
            exec.adopt(parked, io, &self.host.reaper)
        });
        let reaped = match adopted {
            Ok(reaped) => reaped,
            Err(error) => {
                exec.set_stage(Stage::Stopped(Exit::unknown()));
                // Init's death is the cause of whatever then went wrong.
                return self
                    .require_open_to_execs()
                    .and(Err(error))
                    .context("OCI runtime exec failed");
            }
        };

        let pid = exec.require_alive()?;
        crash::point("exec-parked");
        // It can only have been killed, which its exit will tell.
        let _ = exec.release();
        crash::point("exec-released");
        let exec_id = exec_id.to_owned();
        self.publish(Event::ExecStarted { exec_id: exec_id.clone(), pid });
        exec.set_stage(Stage::Running);
        let task = self.clone();
        spawn_local(async move { task.report_exit(&exec_id, &exec, exec.ended(reaped).await) });
        Ok(pid)
    }

    async fn build_exec(&self, exec: &Process) -> Result<(Parked, Prepared)> {
        let waiting = exec.builder.take();
        self.require_open_to_execs()?;
        let builder = waiting.map_or_else(|| self.spawn_exec_builder(exec), Ok)?;
        exec.spec.take();
        let io = Prepared::open(&exec.targets, &self.host.namespace, &self.record.id).await?;
        // If the builder has failed, its answer says why.
        let _ = io.streams().send(&builder.channel);
        let (parked, ()) = Parked::take_over(builder.receive(BUILD_LIMIT).await?)?;
        builder.release();
        Ok((parked, io))
    }

    fn spawn_exec_builder(&self, exec: &Process) -> Result<Child> {
        let init = self.init.live_handle()?;
        let builder = Helper::new(c"shim:exec").keep([init.as_fd()]).spawn(|forked, shim| {
            forked.use_arena();
            let plan = bundle::read_plan(&self.record.bundle)?;
            let process = plan.exec(&exec.spec.borrow()).context("the process spec")?;
            engine::exec(&self.container(&plan), init, &process, shim)?.hand_over(shim, ())
        });
        builder.context("fork")
    }

    pub async fn delete_exec(&self, exec_id: &str) -> Result<(Option<Pid>, Exit)> {
        let exec = self.process(exec_id)?;
        if matches!(exec.stage(), Stage::Starting | Stage::Running) {
            return Err(Error::new(Kind::WrongState, "cannot delete a running process"));
        }
        self.execs.borrow_mut().remove(exec_id);
        // containerd's clients expect success for one that was never started.
        exec.set_stage(Stage::Stopped(Exit::now(0)));
        Ok((exec.pid(), exec.close(teardown::DELETE_LIMIT).await))
    }

    fn require_open_to_execs(&self) -> Result<()> {
        match self.status(&self.init) {
            _ if !self.init.is_alive() || self.is_doomed() => {
                Err(wrong_state("exec", Status::Stopped))
            }
            Status::Paused => Err(wrong_state("exec", Status::Paused)),
            _ => Ok(()),
        }
    }
}
