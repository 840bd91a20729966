//! The further processes of a task.

use std::os::fd::AsFd;
use std::rc::Rc;
use std::time::Duration;

use nix::unistd::Pid;
use runtime_spec::Confinement;
use tokio::task::spawn_local;
use tokio::time::timeout;

use super::caller::{Caller, Deadline};
use super::process::Process;
use super::state::{self, Action, Change, Stage};
use super::{BUILD_TIMEOUT, Task};
use crate::base::crash;
use crate::base::error::{Context, Error, Result};
use crate::child::{self, Child, Helper};
use crate::cleanup::record::Exit;
use crate::cleanup::teardown::DELETE_TIMEOUT;
use crate::engine::{self, Parked, Streams};
use crate::node::bundle;
use crate::stdio::{Io, Prepared, Targets};

/// Of a [`Confinement`], as JSON. A larger one stays out of the shim, and is planned for each exec.
const MAX_KEPT_BYTES: usize = 32 << 10;
/// How long the children of an exec with a deadline, a probe, may keep its output open.
const LINGER: Duration = Duration::from_secs(1);
/// How long State waits for a process that it has killed.
const DEATH_TIMEOUT: Duration = Duration::from_millis(500);
/// How long Delete waits for a reader that reads nothing. The stock shim waits as long.
const READER_STALL: Duration = Duration::from_secs(10);

impl Task {
    /// Nothing is opened, and nothing enters the container, before Start.
    pub async fn add_exec(
        self: &Rc<Self>,
        id: &str,
        targets: Targets,
        spec: Vec<u8>,
        caller: &Caller,
    ) -> Result<()> {
        runtime_spec::check_id("exec id", id)?;
        caller.while_waiting(self.shared.events.has_room()).await?;
        self.lifecycle.apply(id, &Change::Add { targets, deadline: caller.deadline })?;
        let exec = Process::new(id, self.lifecycle.view(id)?, spec);
        self.execs.borrow_mut().insert(id.to_owned(), exec.clone());
        self.publish_notice(&exec, state::Notice::Created);
        spawn_local(self.clone().delete_if_forgotten(exec));
        Ok(())
    }

    pub(super) async fn start_exec(
        self: &Rc<Self>,
        id: &str,
        caller: &Caller,
    ) -> Result<Option<Pid>> {
        let exec = self.process(id)?;
        if !exec.is_interrupted.take() {
            self.change(&exec, Change::Start { deadline: caller.deadline })?;
        }
        crash::point("exec-added");
        if exec.pid().is_none()
            && let Err(error) = self.make_exec(&exec, caller).await
        {
            self.fail_exec(exec);
            // Init's death is the cause of whatever then went wrong.
            let cause = self.lifecycle.state().require_open_to_execs();
            return cause.and(Err(error)).context("OCI runtime exec failed");
        }
        crash::point("exec-parked");
        // It can only have been killed, which its exit will tell.
        let _ = exec.release();
        crash::point("exec-released");
        self.announce_exec(&exec);
        Ok(exec.pid())
    }

    async fn make_exec(&self, exec: &Process, caller: &Caller) -> Result<()> {
        let build = self.while_alive(self.build_exec(exec));
        let built = self.lifecycle.unless_called_off(&exec.id, caller, build).await?.flatten();
        let (parked, io) = built.ok_or_else(|| Error::failed("it was called off"))??;
        exec.adopt(parked, io, &self.lifecycle, &self.shared.reaper)
    }

    pub(super) fn announce_exec(self: &Rc<Self>, exec: &Rc<Process>) {
        exec.unpark();
        self.note(exec, Change::Started);
        spawn_local(self.clone().supervise_exec(exec.clone()));
    }

    pub(super) fn fail_exec(self: &Rc<Self>, exec: Rc<Process>) {
        self.note(&exec, Change::StartFailed(Exit::unknown()));
        spawn_local(self.clone().delete_if_forgotten(exec));
    }

    /// Clients close their readers as soon as this returns, so it waits for as long as they read.
    pub async fn delete_exec(&self, id: &str, caller: &Caller) -> Result<(Option<Pid>, Exit)> {
        self.end_if_discarded(&*self.process(id)?).await;
        let exec = self.begin_deleting(id).await?;
        let _ = caller.while_waiting(exec.drain(READER_STALL)).await;
        self.close_exec(&exec).await;
        Ok((exec.pid(), exec.exit().unwrap_or_else(Exit::unknown)))
    }

    /// CRI may give up just as Start succeeds. It then removes the fifos and asks for the state, but
    /// kills nothing, as it knows no pid. It deletes the exec only if that has stopped.
    pub async fn end_if_discarded(&self, exec: &Process) {
        let is_running = exec.id != state::INIT && exec.view.now().stage == Stage::Running;
        if is_running && self.summary().is_from_cri && exec.io.get().is_some_and(Io::is_discarded) {
            self.note(exec, Change::Kill { signal: libc::SIGKILL, all: false });
            let _ = timeout(DEATH_TIMEOUT, exec.stopped()).await;
        }
    }

    async fn begin_deleting(&self, id: &str) -> Result<Rc<Process>> {
        let exec = self.process(id)?;
        // containerd's clients expect success for one that was never started.
        while self.change(&exec, Change::Delete(Exit::now(0)))? != Action::Remove {
            let stopped = timeout(DELETE_TIMEOUT / 2, exec.stopped()).await;
            stopped.map_err(|_| Error::failed("the process has not stopped yet"))?;
            // A Wait that has woken too must be answered before the exec goes.
            tokio::task::yield_now().await;
            // Its id may be a new exec's by now.
            if exec.view.now().stage != Stage::Stopped {
                return Err(state::finished());
            }
        }
        Ok(exec)
    }

    async fn close_exec(&self, exec: &Process) {
        exec.close(DELETE_TIMEOUT).await;
        crash::point("exec-closed");
        self.note(exec, Change::TornDown);
        self.execs.borrow_mut().remove(&exec.id);
    }

    async fn build_exec(&self, exec: &Process) -> Result<(Parked, Io)> {
        self.lifecycle.state().require_open_to_execs()?;
        let (_, targets) = self.describe(&exec.id)?;
        let name = self.name_of(exec);
        let (namespace, owner) = (&self.shared.namespace, exec.held.key());
        let io = Prepared::open(&targets, namespace, &self.record.id, name, owner).await?;
        let build = async || {
            let builder = self.spawn_exec_builder(exec, io.streams())?;
            let parked = Parked::take_over(builder.receive(BUILD_TIMEOUT).await?)?;
            builder.release();
            Ok(parked)
        };
        let (mut parked, confinement) = child::persist(build).await?;
        if let Some(confinement) = confinement {
            self.confinement.get_or_init(|| confinement);
        }
        crash::point("exec-received");
        let io = io.connect(parked.console.take()).await?;
        Ok((parked, io))
    }

    fn spawn_exec_builder(&self, exec: &Process, streams: Streams) -> Result<Child> {
        let init = self.init.live_handle()?;
        let build = |confinement: &Confinement| {
            let process = confinement.exec(&exec.held.get().spec).context("the process spec")?;
            let container = self.container(&confinement.annotations);
            engine::exec(&container, confinement, &init, &process, streams)
        };
        let helper = Helper::new(c"shim:exec").keep(streams.fds()).keep([init.as_fd()]);
        let builder = helper.spawn(|_, shim| {
            if let Some(known) = self.confinement.get() {
                return build(known)?.hand_over(shim, None::<Confinement>);
            }
            let plan = bundle::read_plan(&self.record.bundle)?;
            let confinement = plan.confinement().context("config.json")?;
            let is_small = serde_json::to_vec(&confinement)?.len() <= MAX_KEPT_BYTES;
            build(&confinement)?.hand_over(shim, is_small.then_some(&confinement))
        });
        builder.context("fork")
    }

    /// It goes on from whichever stage the exec is in, once that has been started.
    pub(super) async fn supervise_exec(self: Rc<Self>, exec: Rc<Process>) {
        if exec.view.until(|it| it.stage >= Stage::Ending).await.stage == Stage::Ending {
            self.note(&exec, Change::Tell);
        }
        if let Some(io) = exec.io.get() {
            io.follow_children();
            if let Some(deadline) = exec.view.now().deadline
                && timeout(LINGER, io.output_ended()).await.is_err()
            {
                // Under runc they could write until then.
                io.cut_off(deadline.left());
            }
            if !io.lacks_reader() {
                io.output_ended().await;
            }
        }
        self.delete_if_forgotten(exec).await;
    }

    /// For an exec that is not running. CRI neither starts nor deletes one that it has lost, because
    /// its call was cancelled just as it succeeded or containerd was restarted.
    pub(super) async fn delete_if_forgotten(self: Rc<Self>, exec: Rc<Process>) {
        let (stage, deadline): (_, Option<Deadline>) =
            (exec.view.now().stage, exec.view.now().deadline);
        // Its id may be a new exec's by now.
        let time = self.time_until_forgotten(deadline).filter(|_| stage < Stage::Deleting);
        let Some(time) = time else { return };
        if timeout(time, exec.view.until(|it| it.stage != stage)).await.is_err()
            && let Some(exec) =
                self.begin_deleting(&exec.id).await.or_warn("remove a forgotten exec")
        {
            self.close_exec(&exec).await;
        }
    }
}
