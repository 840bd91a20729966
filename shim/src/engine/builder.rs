//! The privileged side of a launch, which stays in the host's namespaces.

use std::fs;
use std::os::fd::AsFd;

use nix::errno::Errno;
use nix::unistd::Pid;
use runtime_spec::hooks::Status;

use super::{
    Launch, Parked, Request, Role, entrant, hooks, idmap, network, only_fd, seccomp, streams,
};
use crate::child::{Channel, Child, Helper, KillOnDrop};
use crate::error::{Context, Error, Result, fail};
use crate::sys::pidfd::Pidfd;
use crate::{crash, sys};

pub(super) fn build(launch: &Launch) -> Result<Parked> {
    let cgroup = launch.container.cgroup;
    let placeholder = match launch.role {
        Role::Init { limits, .. } => cgroup.create(limits)?,
        Role::Exec { .. } => None,
    };
    crash::point("launch-cgroup");
    let entrant = spawn_entrant(launch)?;
    crash::point("launch-entrant");
    let parked = serve_entrant(launch, entrant).and_then(|(process, channel)| {
        if let Some(placeholder) = placeholder {
            // Reaped now, or it would count against the limit on processes.
            let (placeholder, _) = placeholder.release();
            placeholder.kill_group();
            placeholder.reap()?;
        }
        crash::point("launch-forked");
        serve_process(launch, process, channel)
    });
    parked.map_err(|error| match launch.role {
        Role::Init { .. } if cgroup.oom_kills() > 0 => {
            Error::failed("container init was OOM-killed (memory limit too low?)")
        }
        _ => error,
    })
}

fn spawn_entrant(launch: &Launch) -> Result<Child> {
    let cgroup = launch.container.cgroup;
    let handle = match launch.role {
        Role::Init { procfs, .. } => procfs.as_fd(),
        Role::Exec { init } => {
            if let Some(cpus) = &launch.process.affinity.initial {
                sys::process::set_affinity(cpus).context("set the initial CPU affinity")?;
            }
            init.as_fd()
        }
    };
    let spawn = |unified: Option<std::os::fd::OwnedFd>| {
        Helper::new(c"shim:enter")
            .keep(launch.streams.fds().chain([handle]))
            .in_cgroup(unified.as_ref().map(AsFd::as_fd))
            .spawn(|forked, channel| entrant::run(launch, forked, channel))
    };
    match (spawn(cgroup.open_unified()?), launch.role) {
        (Err(Errno::EBUSY), Role::Exec { init }) => spawn(Some(cgroup.open_unified_of(init.pid)?)),
        (spawned, _) => spawned,
    }
    .context("start a process in the cgroup")
}

/// Returns the process, once the entrant has forked it and is gone.
fn serve_entrant(launch: &Launch, entrant: Child) -> Result<(KillOnDrop, Channel)> {
    let namespaces = &launch.plan.namespaces;
    // The entrant is our child and not yet reaped, so its pid is safe to use.
    let pid = entrant.process().pid;
    let mut maps = namespaces.id_maps.clone();
    loop {
        match entrant.channel.expect().context("enter the container")? {
            (Request::MapIds, _) => maps = Some(idmap::settle(pid, launch)?),
            (Request::SetTimeOffsets, _) => {
                let file = format!("/proc/{pid}/timens_offsets");
                fs::write(file, &namespaces.time_offsets).context("set linux.timeOffsets")?;
            }
            (Request::Forked(pid), fds) => {
                let process = KillOnDrop::new(Pidfd::from_parts(Pid::from_raw(pid), only_fd(fds)?));
                streams::give_to_container(launch, maps.as_ref())?;
                let (entrant, channel) = entrant.release();
                channel.send(&pid, &[])?;
                entrant.reap()?;
                return Ok((process, channel));
            }
            (other, _) => fail!("unexpected request {other:?}"),
        }
        entrant.channel.send(&(), &[])?;
    }
}

fn serve_process(launch: &Launch, process: KillOnDrop, channel: Channel) -> Result<Parked> {
    let mut console = None;
    // Once init has pivoted, the container may be able to speak for it. It gets no more favours.
    let mut mounting = matches!(launch.role, Role::Init { .. });
    loop {
        let Some((request, fds)) = channel.receive()? else {
            let status = process.get().reap()?;
            fail!("the process ended with status {status} while it was being set up");
        };
        match (request, launch.role) {
            (Request::OpenSource(index), _) if mounting => {
                let source = idmap::open_source(launch.plan, index, process.get())?;
                channel.send(&(), &[source.as_fd()])?;
                continue;
            }
            (Request::Mounted, Role::Init { limits, .. }) if mounting => {
                mounting = false;
                crash::point("create-mounts");
                // Limits wait until now because device rules could forbid making the nodes. Hooks
                // follow them because they may allow more devices.
                launch.container.cgroup.confine(limits, &launch.plan.device_policy)?;
                if let Some(owner) = launch.plan.cgroup_owner() {
                    launch.container.cgroup.delegate(owner).context("delegate the cgroup")?;
                }
                network::move_devices(&launch.plan.net_devices, process.get())?;
                crash::point("create-limits");
                run_runtime_hooks(launch, process.get().pid)?;
            }
            (Request::Console, _) => console = Some(only_fd(fds)?),
            (Request::Listening(fd), _) => seccomp::send_listener(launch, process.get(), fd)?,
            (Request::Parked, _) => return Ok(Parked { process, start: channel, console }),
            (other, _) => fail!("unexpected request {other:?}"),
        }
        channel.send(&(), &[])?;
    }
}

fn run_runtime_hooks(launch: &Launch, pid: Pid) -> Result<()> {
    let state = || launch.container.state(Status::Creating, Some(pid));
    hooks::run_on_host("prestart", &launch.plan.hooks.prestart, state)?;
    hooks::run_on_host("createRuntime", &launch.plan.hooks.create_runtime, state)
}
