//! Caching and loading a seccomp profile's program.

mod compile;

use std::fs::{self, DirBuilder};
use std::io::Write;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::net::UnixStream;
use std::path::Path;

use libseccomp::ScmpVersion;
use runtime_spec::hooks::Status;
use runtime_spec::seccomp::Profile;

use self::compile::compile;
use super::{Launch, Role};
use crate::child::send_with_fds;
use crate::error::{Context, Result, fail};
use crate::sys::pidfd::Pidfd;
use crate::{names, sys};

pub(super) struct Program {
    code: Vec<u8>,
    flags: u32,
}

impl Program {
    /// Compiling takes longer than the rest of a container's start, so programs are kept on disk.
    /// `None` if the profile asks for nothing.
    pub fn new(profile: &Profile) -> Result<Option<Self>> {
        let source = format!("{} {} {}", names::VERSION, ScmpVersion::current()?, profile.0);
        let key = names::digest(source.as_bytes());
        // Two digits choose the file, which bounds the cache without any eviction.
        let slot = Path::new(names::SECCOMP_CACHE).join(&key[..2]);
        let cached = fs::read(&slot).unwrap_or_default();
        if let Some((flags, code)) =
            cached.strip_prefix(key.as_bytes()).and_then(<[u8]>::split_first_chunk)
        {
            return Ok(Some(Self { code: code.to_vec(), flags: u32::from_ne_bytes(*flags) }));
        }
        let Some(seccomp) = profile.plan().context("config.json")? else { return Ok(None) };
        let (code, flags) =
            (compile(&seccomp.filter).context("compile linux.seccomp")?, seccomp.flags);
        store(&slot, &[key.as_bytes(), &flags.to_ne_bytes(), &code].concat())
            .or_warn("cache a seccomp program");
        Ok(Some(Self { code, flags }))
    }

    pub fn load(&self) -> Result<Option<OwnedFd>> {
        sys::security::load_seccomp(self.code.as_chunks().0, self.flags)
            .context("load linux.seccomp")
    }
}

fn store(slot: &Path, content: &[u8]) -> Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(names::SECCOMP_CACHE)?;
    let draft = slot.with_extension(std::process::id().to_string());
    let stored = fs::write(&draft, content).and_then(|()| fs::rename(&draft, slot));
    Ok(stored.inspect_err(|_| drop(fs::remove_file(&draft)))?)
}

/// In the builder: passes the process's listener on to the agent that will answer for it.
pub(super) fn send_listener(launch: &Launch, process: &Pidfd, fd: i32) -> Result<()> {
    let seccomp = launch.plan.seccomp.as_ref().map(Profile::plan).transpose()?.flatten();
    let Some(agent) = seccomp.and_then(|seccomp| seccomp.listener) else {
        fail!("linux.seccomp has no listener");
    };
    let state = match launch.role {
        Role::Init { .. } => launch.container.state(Status::Creating, Some(process.pid)),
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
