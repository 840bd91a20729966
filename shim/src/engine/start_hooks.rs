//! `startContainer` hooks. They are the container's own programs, so each runs as an exec does.
//! Watched from outside, they need no help from an init that is confined already.

use std::fs::File;
use std::io::Read;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use nix::fcntl::OFlag;
use nix::unistd::{self, Pid};
use runtime_spec::Plan;
use runtime_spec::hooks::{Hook, State, Status};

use super::{Container, Parked, Streams, hooks};
use crate::base::error::{Context, Result, fail};
use crate::child::readable_within;
use crate::sys::pidfd::Pidfd;

/// Runs them in order, and stops at the first failure. This blocks.
pub fn run(container: &Container, plan: &Plan, init: &Pidfd) -> Result<()> {
    let pids = procfs::process::Process::new(init.pid.as_raw())?.status()?.nspid;
    let own_pid = pids.unwrap_or_default().pop().map(Pid::from_raw);
    let state = container.state(Status::Created, own_pid);
    let confinement = plan.confinement().context("config.json")?;
    for hook in &plan.hooks.start_container {
        let park = |streams: Streams| {
            super::exec(container, &confinement, init, &plan.process.for_hook(hook)?, streams)
        };
        run_one(hook, &state, park)
            .context(format_args!("startContainer hook {:?}", hook.path()))?;
    }
    Ok(())
}

fn run_one(hook: &Hook, state: &State, park: impl Fn(Streams) -> Result<Parked>) -> Result<()> {
    // A pipe, because the container's RLIMIT_FSIZE would apply to a file.
    let (input, (output, its_output)) = (hooks::input(state)?, unistd::pipe2(OFlag::O_CLOEXEC)?);
    let streams = Streams::Pipes([input.as_fd(), its_output.as_fd(), its_output.as_fd()].map(Some));
    let hook_process = park(streams)?;
    drop(its_output);
    hook_process.start.send(&(), &[])?;

    let (start, max_wait) = (Instant::now(), hooks::timeout(hook));
    let left = || max_wait.saturating_sub(start.elapsed());
    let (mut output, mut tail, mut buffer) = (File::from(output), Vec::new(), [0; hooks::TAIL]);
    // As under runc, a child that holds the output is waited for.
    while left() > Duration::ZERO && readable_within(output.as_fd(), left())? {
        let count = output.read(&mut buffer)?;
        if count == 0 {
            break;
        }
        tail.extend(&buffer[..count]);
        tail.drain(..tail.len().saturating_sub(hooks::TAIL));
    }
    let handle = hook_process.process.get();
    if left() == Duration::ZERO || !readable_within(handle.as_fd(), left())? {
        fail!("timed out after {} s{}", max_wait.as_secs(), hooks::quoted(&tail));
    }
    match handle.reap()? {
        0 => Ok(()),
        status => fail!("exit status: {status}{}", hooks::quoted(&tail)),
    }
}
