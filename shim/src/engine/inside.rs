//! The life of a container's process, from its fork to its `execve`, in order.

use std::convert::Infallible;
use std::os::fd::AsFd;

use nix::unistd::{self, Pid};
use runtime_spec::hooks::Status;
use runtime_spec::namespaces::Kind;

use super::procfs::Procfs;
use super::root::{Make, Root};
use super::rootfs::Rootfs;
use super::{Launch, Request, Role, ask, confine, hooks, labels, network, streams};
use crate::child::Channel;
use crate::error::{Context, Result};
use crate::sys::process::Forked;

pub(super) fn run(launch: &Launch, forked: &Forked, builder: &Channel) -> Result<Infallible> {
    let host_pid = Pid::from_raw(builder.expect()?.0);
    unistd::setsid()?;
    match launch.role {
        Role::Init { procfs, .. } => set_up_container(launch, procfs, host_pid, builder)?,
        Role::Exec { .. } => {
            confine::join_keyring(launch)?;
            streams::finish(launch, &Root::current()?, builder)?;
        }
    }
    // `cwd` and the program may name /proc/self/fd/N, so by now no N may lead to the host.
    forked.close_all_except(&[builder.as_fd()])?;
    let program = confine::apply(launch, builder)?;

    ask(builder, Request::Parked, &[])?;
    if let Role::Init { .. } = launch.role {
        let state = || launch.container.state(Status::Created, Some(host_pid));
        hooks::run(
            "startContainer",
            &launch.plan.hooks.start_container,
            state,
            Some(&program.env),
        )?;
    }
    program.execute(forked)
}

fn set_up_container(
    launch: &Launch,
    procfs: &Procfs,
    host_pid: Pid,
    builder: &Channel,
) -> Result<()> {
    let plan = launch.plan;
    labels::while_creating_keys(launch.process, procfs, || confine::join_keyring(launch))?;
    if plan.namespaces.creates(Kind::Network) {
        network::raise_loopback()?;
    }

    // Before the pivot: in a user namespace, proc and sysfs mount only while the host's are visible.
    let rootfs = Rootfs::assemble(launch, procfs, builder)?;
    ask(builder, Request::Mounted, &[])?;
    // These hooks run in the container's namespaces, but are the host's programs.
    unistd::fchdir(&rootfs.root)?;
    let state = || launch.container.state(Status::Creating, Some(host_pid));
    hooks::run("createContainer", &plan.hooks.create_container, state, None)?;
    rootfs.enter()?;

    // The last two things that write to the root and to /dev.
    let cwd = &launch.process.cwd;
    rootfs.root.make(cwd, Make::Directory).context(format_args!("create process.cwd {cwd:?}"))?;
    streams::finish(launch, &rootfs.root, builder)?;

    if let Some(name) = &plan.hostname {
        unistd::sethostname(name).context(format_args!("set hostname {name:?}"))?;
    }
    if let Some(name) = &plan.domainname {
        crate::sys::process::set_domainname(name)
            .context(format_args!("set domainname {name:?}"))?;
    }
    for sysctl in &plan.sysctls {
        let written = procfs.write(&sysctl.path, &sysctl.value);
        written.context(format_args!("set sysctl {:?} to {:?}", sysctl.key, sysctl.value))?;
    }
    rootfs.seal()?;
    // After the hooks, which would otherwise run under the container's profile.
    labels::set_for_exec(launch.process, procfs)
}
