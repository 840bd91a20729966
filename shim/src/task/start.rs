//! Starting init, between its hooks.

use std::os::fd::{AsFd, BorrowedFd};
use std::rc::Rc;
use std::time::Duration;

use nix::unistd::Pid;
use runtime_spec::Plan;
use runtime_spec::hooks::Status;
use tokio::time::timeout;

use super::caller::Caller;
use super::state::{Change, INIT};
use super::{BUILD_TIMEOUT, Task};
use crate::base::crash;
use crate::base::error::{Context, Error, Result, fail};
use crate::child::{self, Helper};
use crate::cleanup::record::Exit;
use crate::engine::{Container, hooks, start_hooks};
use crate::node::bundle;
use crate::sys;

impl Task {
    pub async fn start(self: &Rc<Self>, exec_id: &str, caller: &Caller) -> Result<Option<Pid>> {
        if exec_id != INIT {
            return self.start_exec(exec_id, caller).await;
        }
        let failure = self.init.held.get().failure.clone();
        if let Some(failure) = failure.filter(|_| caller.is_replayed) {
            return self.fail_start(failure).await;
        }
        if !self.init.is_interrupted.take() {
            self.change(&self.init, Change::Start { deadline: caller.deadline })?;
        }
        crash::point("start-asked");
        let started = self.run_init(caller).await;
        self.init.unpark();
        if let Err(error) = started {
            self.init.held.update(|held| held.failure = Some(error.clone()));
            self.note(&self.init, Change::StartFailed(Exit::unknown()));
            return self.fail_start(error).await;
        }
        crash::point("start-released");
        self.change(&self.init, Change::Started)?;
        // Most servers are idle from now on.
        sys::process::trim_heap();
        Ok(self.init.pid())
    }

    /// containerd deletes the task next, and only does so with one that has stopped.
    async fn fail_start(&self, error: Error) -> Result<Option<Pid>> {
        let _ = timeout(Duration::from_secs(2), self.init.stopped()).await;
        Err(error).context("OCI runtime start failed")
    }

    async fn run_init(&self, caller: &Caller) -> Result<()> {
        if self.summary().has_start_hooks && !self.init.held.get().was_released {
            let init = self.init.live_handle()?;
            let keep = Some(init.as_fd());
            let run = |container: &Container, plan: &Plan| start_hooks::run(container, plan, &init);
            self.run_hooks(keep, caller, run).await?;
        }
        self.init.run().await?;
        if self.summary().has_poststart_hooks {
            let run = |container: &Container, plan: &Plan| {
                let state = || container.state(Status::Running, self.init.pid());
                hooks::run_on_host("poststart", &plan.hooks.poststart, state)
            };
            self.run_hooks(None, caller, run).await?;
        }
        Ok(())
    }

    async fn run_hooks(
        &self,
        keep: Option<BorrowedFd<'_>>,
        caller: &Caller,
        run: impl Fn(&Container, &Plan) -> Result<()>,
    ) -> Result<()> {
        let work = || {
            let plan = bundle::read_plan(&self.record.bundle)?;
            run(&self.container(&plan.annotations), &plan)
        };
        let helper = || Helper::new(c"shim:hooks").keep(keep).call(work);
        let hooks = child::persist(async || helper()?.answer(BUILD_TIMEOUT).await);
        match self.lifecycle.unless_called_off(INIT, caller, hooks).await? {
            Some(outcome) => outcome,
            None => fail!("the container was killed"),
        }
    }
}
