//! The life of a container's process, from its fork to its `execve`, in order.

use std::convert::Infallible;
use std::os::fd::AsFd;

use nix::errno::Errno;
use nix::sys::prctl;
use nix::sys::signal::SIGKILL;
use nix::unistd;
use runtime_spec::hooks::Status;
use runtime_spec::namespaces::Kind;
use runtime_spec::tuning::BitSet;

use super::root::{Make, Root};
use super::rootfs::Rootfs;
use super::{Launch, Request, Role, Setup, ask, confine, hooks, labels, network, program, streams};
use crate::base::error::{Context, Result, Tolerate};
use crate::child::Channel;
use crate::sys::fork::Forked;
use crate::sys::process;

pub(super) fn run(launch: &Launch, forked: &Forked, builder: &Channel) -> Result<Infallible> {
    // Until then it may not be in its cgroup.
    builder.await_signal()?;
    // A Start that is called off kills the builder, and this may be waiting for a hung mount by then.
    prctl::set_pdeathsig(SIGKILL)?;
    unistd::setsid()?;
    set_affinity(launch).context("set the CPU affinity")?;
    match launch.role {
        Role::Init(setup) => set_up_container(launch, setup, builder)?,
        Role::Exec { .. } => {
            confine::join_keyring(launch)?;
            streams::finish(launch, &Root::current()?, builder)?;
        }
    }
    // `cwd` and the program may name /proc/self/fd/N, so by now no N may lead to the host
    // (CVE-2024-21626).
    forked.close_all_except(&[builder.as_fd()])?;

    let executable = confine::apply(launch, builder)?;
    builder.send_short(&Request::Parked)?;
    builder.await_signal()?;
    program::execute(&executable, confine::filter_after_start(launch), forked)
}

/// By default every CPU, or a pinned containerd would pin its containers. The cpuset still applies.
fn set_affinity(launch: &Launch) -> nix::Result<()> {
    let affinity = &launch.process.affinity;
    match (launch.role, &affinity.r#final) {
        (Role::Exec { .. }, Some(cpus)) => process::set_affinity(cpus),
        (Role::Exec { .. }, None) if affinity.is_set() => Ok(()),
        _ => process::set_affinity(&BitSet::full()),
    }
}

fn set_up_container(launch: &Launch, setup: &Setup, builder: &Channel) -> Result<()> {
    let Setup { plan, procfs, .. } = setup;
    labels::while_creating_keys(launch.process, procfs, || confine::join_keyring(launch))?;
    if plan.namespaces.creates(Kind::Network) {
        network::raise_loopback()?;
    }

    // Before the pivot: in a user namespace, proc and sysfs mount only while the host's are visible.
    let mut rootfs = Rootfs::assemble(launch.container, setup, builder)?;
    ask(builder, Request::Mounted, &[])?;
    // These hooks run in the container's namespaces, but are the host's programs.
    unistd::fchdir(&rootfs.root)?;
    let state = || launch.container.state(Status::Creating, Some(unistd::getpid()));
    hooks::run("createContainer", &plan.hooks.create_container, state)?;
    rootfs.enter()?;

    // The last two things that write to the root and to /dev.
    let cwd = &launch.process.cwd;
    // Nothing is made through a link of /proc's. Where that leads is checked after the chdir.
    let made = rootfs.root.make(cwd, Make::Directory).tolerate(Errno::ELOOP);
    made.context(format_args!("create process.cwd {cwd:?}"))?;
    streams::finish(launch, &rootfs.root, builder)?;

    if let Some(name) = &plan.hostname {
        unistd::sethostname(name).context(format_args!("set hostname {name:?}"))?;
    }
    if let Some(name) = &plan.domainname {
        process::set_domainname(name).context(format_args!("set domainname {name:?}"))?;
    }
    for sysctl in &plan.sysctls {
        let written = procfs.write(&sysctl.path, &sysctl.value);
        written.context(format_args!("set sysctl {:?} to {:?}", sysctl.key, sysctl.value))?;
    }
    rootfs.seal()?;
    // After the hooks, which would otherwise run under the container's profile.
    labels::set_for_exec(launch.process, procfs)
}
