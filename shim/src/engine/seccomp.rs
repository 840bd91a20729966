//! Loading a seccomp program, and passing its listener on.

use std::io::Write;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use runtime_spec::hooks::Status;
use runtime_spec::seccomp::Program;

use super::{Launch, Role};
use crate::base::error::{Context, Result, fail};
use crate::child::send_with_fds;
use crate::sys;
use crate::sys::pidfd::Pidfd;

/// Returns the listener, if the profile has one.
pub(super) fn load(program: &Program) -> Result<Option<OwnedFd>> {
    sys::security::load_seccomp(&program.code, program.flags).context("load linux.seccomp")
}

/// In the builder: passes the process's listener on to the agent that will answer for it.
pub(super) fn send_listener(launch: &Launch, process: &Pidfd, fd: i32) -> Result<()> {
    let Some(agent) = launch.confinement.seccomp.as_ref().and_then(|it| it.listener.as_ref())
    else {
        fail!("linux.seccomp has no listener");
    };
    let state = match launch.role {
        Role::Init(_) => launch.container.state(Status::Creating, Some(process.pid)),
        Role::Exec { init } => launch.container.state(Status::Running, Some(init.pid)),
    };
    let message = serde_json::to_vec(&serde_json::json!({
        "ociVersion": runtime_spec::OCI_VERSION,
        "fds": ["seccompFd"],
        "pid": process.pid.as_raw(),
        "metadata": agent.metadata,
        "state": state,
    }))?;
    let listener = process.get_fd(fd).context("fetch the seccomp listener")?;
    let send = || -> Result<()> {
        let mut socket = UnixStream::connect(&agent.socket)?;
        let sent = send_with_fds(socket.as_fd(), &message, &[listener.as_fd()])?;
        Ok(socket.write_all(&message[sent..])?)
    };
    send().context(format_args!("reach the seccomp agent at {:?}", agent.socket))
}
