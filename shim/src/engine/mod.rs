//! From a plan to a process that is fully confined and parked just before `execve`.
//!
//! Three processes take part. The *builder* calls [`create`] or [`exec`]; it is a helper of the
//! shim, may block, and keeps the host's privileges. It forks the *joiner*, which enters the
//! cgroup and the namespaces, and forks the *process* itself, because PID and time namespaces take
//! in only children. Whatever the other two may not do, they ask of the builder.

mod builder;
mod confine;
mod devices;
mod fingerprint;
pub mod hooks;
mod idmap;
mod inside;
mod joiner;
mod labels;
mod namespaces;
mod network;
mod procfs;
mod program;
mod root;
mod rootfs;
mod seccomp;
pub mod snapshot;
pub mod start_hooks;
mod streams;

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use nix::unistd::Pid;
use runtime_spec::hooks::{State, Status};
use runtime_spec::process::Process;
use runtime_spec::resources::Write;
use runtime_spec::{Confinement, Plan};
use serde::{Deserialize, Serialize};

pub use self::fingerprint::Fingerprint;
use crate::base::error::{Context, Error, Result};
use crate::cgroup::Cgroup;
use crate::child::{Channel, KillOnDrop};
use crate::sys::pidfd::Pidfd;

pub struct Container<'a> {
    pub id: &'a str,
    pub bundle: &'a Path,
    pub annotations: &'a BTreeMap<String, String>,
    pub cgroup: &'a Cgroup,
    pub options: Options,
}

/// The runtime options that concern the engine.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Options {
    pub no_pivot_root: bool,
    pub no_new_keyring: bool,
    /// The host's ids for the owner of the pipes. Zero means the container's root.
    pub io_uid: u32,
    pub io_gid: u32,
}

#[derive(Clone, Copy)]
pub enum Streams<'a> {
    /// Standard input, output and error. One that is absent becomes `/dev/null`.
    Pipes([Option<BorrowedFd<'a>>; 3]),
    Terminal,
}

/// A process that runs its program when a message arrives on `start`. The channel then closes, or
/// carries an error. Dropping this kills the process.
pub struct Parked {
    pub process: KillOnDrop,
    pub start: Channel,
    /// The master of its terminal.
    pub console: Option<OwnedFd>,
}

/// Builds the container around its init. `limits` are the plan's resources for this host, and
/// `sources` say what some of its bind sources must be.
pub fn create(
    container: &Container,
    plan: &Plan,
    limits: &[Write],
    sources: &BTreeMap<PathBuf, Fingerprint>,
    streams: Streams,
) -> Result<Parked> {
    container.warn_of_what_is_ignored(plan);
    labels::check_selinux("linux.mountLabel", plan.mount_label.as_deref())?;
    let confinement = plan.confinement().context("config.json")?;
    let setup = Setup { plan, limits, sources, procfs: procfs::Procfs::private()? };
    let (process, role) = (&plan.process, Role::Init(&setup));
    builder::build(&Launch { container, confinement: &confinement, process, role, streams })
}

/// Adds a process to the container whose init is `init`.
pub fn exec(
    container: &Container,
    confinement: &Confinement,
    init: &Pidfd,
    process: &Process,
    streams: Streams,
) -> Result<Parked> {
    builder::build(&Launch { container, confinement, process, role: Role::Exec { init }, streams })
}

/// Everything that the three processes share.
struct Launch<'a> {
    container: &'a Container<'a>,
    confinement: &'a Confinement,
    process: &'a Process,
    role: Role<'a>,
    streams: Streams<'a>,
}

#[derive(Clone, Copy)]
enum Role<'a> {
    Init(&'a Setup<'a>),
    Exec { init: &'a Pidfd },
}

/// What the container is built from. No exec has it.
struct Setup<'a> {
    plan: &'a Plan,
    limits: &'a [Write],
    sources: &'a BTreeMap<PathBuf, Fingerprint>,
    procfs: procfs::Procfs,
}

/// How a process gets into the cgroup.
#[derive(Clone, Copy, PartialEq)]
enum Joining {
    /// It is forked there, which is quick.
    AtBirth,
    /// It is moved there after its fork, which the limit on processes does not prevent.
    ByMove,
}

/// What the joiner and the process tell the builder. Each waits for its answer.
#[derive(Debug, Serialize, Deserialize)]
enum Request {
    /// The user namespace is entered, and needs its maps written or checked.
    MapIds,
    SetTimeOffsets,
    /// With the process's pidfd. The answer goes to the process.
    Forked(i32),
    /// For the plan's mount with this index. The answer carries the mount.
    OpenSource(usize),
    /// For the plan's device node with this index. The answer carries a mount of it.
    MakeDevice(usize),
    /// The answer carries a null device.
    OpenNull,
    /// Time for limits, network devices and the runtime's hooks.
    Mounted,
    /// With the terminal's master.
    Console,
    /// With the number of its seccomp listener. This one gets no answer.
    Listening(i32),
    /// The answer to this one is the start.
    Parked,
}

impl Container<'_> {
    fn warn_of_what_is_ignored(&self, plan: &Plan) {
        let id = self.id;
        for field in &plan.ignored {
            log::warn!("{id}: ignoring {field}");
        }
        self.cgroup.warn_of_ignored(id, &plan.resources);
        let unknown = plan.seccomp.as_ref().map(|seccomp| seccomp.filter.unknown_names());
        if let Some(names) = unknown.filter(|names| !names.is_empty()) {
            log::warn!(
                "{id}: linux.seccomp names system calls that this release does not know: {names:?}"
            );
        }
        if plan.process.capabilities.as_ref().is_some_and(|sets| sets.raised() != sets.ambient) {
            log::warn!(
                "{id}: ignoring the ambient capabilities that are not permitted and inheritable"
            );
        }
    }

    /// What a hook is told.
    pub fn state(&self, status: Status, pid: Option<Pid>) -> State {
        State {
            oci_version: runtime_spec::OCI_VERSION.to_owned(),
            id: self.id.to_owned(),
            status,
            pid: pid.map(Pid::as_raw),
            bundle: self.bundle.to_owned(),
            annotations: self.annotations.clone(),
        }
    }
}

impl<'a> Streams<'a> {
    pub fn fds(self) -> impl Iterator<Item = BorrowedFd<'a>> {
        let pipes = if let Self::Pipes(pipes) = self { pipes } else { [None; 3] };
        pipes.into_iter().flatten()
    }
}

impl Parked {
    /// Passes the process from the builder to the shim, with a note.
    pub fn hand_over(self, shim: &Channel, note: impl Serialize) -> Result<()> {
        let process = self.process.get();
        let mut fds = vec![process.as_fd(), self.start.as_fd()];
        fds.extend(self.console.as_ref().map(AsFd::as_fd));
        shim.send(&(process.pid.as_raw(), note), &fds)?;
        self.process.disarm();
        Ok(())
    }

    /// The shim's side of [`Self::hand_over`].
    pub fn take_over<T>(((pid, note), fds): ((i32, T), Vec<OwnedFd>)) -> Result<(Self, T)> {
        let mut fds = fds.into_iter();
        let (pidfd, start) = fds.next().zip(fds.next()).ok_or_else(missing_fd)?;
        let process = KillOnDrop::new(Pidfd::from_parts(Pid::from_raw(pid), pidfd));
        Ok((Self { process, start: start.into(), console: fds.next() }, note))
    }
}

fn missing_fd() -> Error {
    Error::failed("a message came without its file descriptor")
}

fn only_fd(fds: Vec<OwnedFd>) -> Result<OwnedFd> {
    fds.into_iter().next().ok_or_else(missing_fd)
}

/// Asks the builder for a descriptor.
fn ask_for_fd(builder: &Channel, request: Request) -> Result<OwnedFd> {
    builder.send(&request, &[])?;
    only_fd(builder.expect::<()>()?.1)
}

/// Asks the builder for something, and waits until it is done.
fn ask(builder: &Channel, request: Request, fds: &[BorrowedFd]) -> Result<()> {
    builder.send(&request, fds)?;
    builder.await_signal()
}
