//! The privileged side of a launch, which stays in the host's namespaces.

use std::fs;
use std::os::fd::AsFd;

use nix::errno::Errno;
use nix::unistd::Pid;
use runtime_spec::Plan;
use runtime_spec::hooks::Status;
use runtime_spec::id_map::IdMaps;

use super::{
    Container, Joining, Launch, Parked, Request, Role, Setup, devices, hooks, idmap, joiner,
    labels, network, only_fd, seccomp, streams,
};
use crate::base::crash;
use crate::base::error::{Context, Error, Result, fail};
use crate::child::{Channel, Child, Helper, KillOnDrop};
use crate::sys;
use crate::sys::pidfd::Pidfd;

/// The container's process, as the joiner leaves it.
struct NewProcess {
    process: KillOnDrop,
    channel: Channel,
    /// Those of its user namespace.
    maps: Option<IdMaps>,
}

pub(super) fn build(launch: &Launch) -> Result<Parked> {
    let Container { id, cgroup, annotations, .. } = *launch.container;
    labels::check_available(launch.process)?;
    if let Some(sets) = launch.process.capabilities.as_ref().filter(|it| !it.unknown.is_empty()) {
        log::warn!("{id}: ignoring unknown capabilities {:?}", sets.unknown);
    }
    let placeholder = match launch.role {
        Role::Init(setup) => cgroup.create(setup.limits, annotations)?,
        Role::Exec { .. } => None,
    };
    crash::point("launch-cgroup");
    let parked = fork_into_container(launch).and_then(|new| {
        if let Some(placeholder) = placeholder {
            // Reaped now, or it would count against the limit on processes.
            let (placeholder, _) = placeholder.release();
            placeholder.kill_group();
            placeholder.reap()?;
        }
        crash::point("launch-forked");
        serve_process(launch, new)
    });
    parked.map_err(|error| match launch.role {
        Role::Init(_) if cgroup.oom_kills().is_ok_and(|kills| kills > 0) => {
            Error::failed("container init was OOM-killed (memory limit too low?)")
        }
        _ => error,
    })
}

fn fork_into_container(launch: &Launch) -> Result<NewProcess> {
    let attempt = |joining| {
        let joiner = spawn_joiner(launch, joining)?;
        crash::point("launch-joiner");
        serve_joiner(launch, joining, joiner)
    };
    match (attempt(Joining::AtBirth), launch.role) {
        // A container at its limit must still take a probe, and a shell to repair it.
        (Err(error), Role::Exec { .. }) if error.is(Errno::EAGAIN) => attempt(Joining::ByMove),
        (outcome, _) => outcome,
    }
}

fn spawn_joiner(launch: &Launch, joining: Joining) -> Result<Child> {
    let cgroup = launch.container.cgroup;
    let handle = match launch.role {
        Role::Init(setup) => setup.procfs.as_fd(),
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
            .spawn(|forked, channel| joiner::run(launch, joining, forked, channel))
    };
    let unified = if joining == Joining::AtBirth { cgroup.open_unified()? } else { None };
    match (spawn(unified), launch.role) {
        (Err(Errno::EBUSY), Role::Exec { init }) => spawn(Some(cgroup.open_unified_of(init.pid)?)),
        (spawned, _) => spawned,
    }
    .context("start a process in the cgroup")
}

/// Returns once the joiner has forked the process, and is gone.
fn serve_joiner(launch: &Launch, joining: Joining, joiner: Child) -> Result<NewProcess> {
    let namespaces = &launch.confinement.namespaces;
    // The joiner is our child and not yet reaped, so its pid is safe to use.
    let pid = joiner.process().pid;
    let mut maps = namespaces.id_maps.clone();
    loop {
        let received = joiner.expect().context("enter the container");
        match received {
            Ok((Request::MapIds, _)) => maps = Some(idmap::settle(pid, launch)?),
            Ok((Request::SetTimeOffsets, _)) => {
                let file = format!("/proc/{pid}/timens_offsets");
                fs::write(file, &namespaces.time_offsets).context("set linux.timeOffsets")?;
            }
            Ok((Request::Forked(pid), fds)) => {
                let process = KillOnDrop::new(Pidfd::from_parts(Pid::from_raw(pid), only_fd(fds)?));
                if let (Joining::ByMove, Role::Exec { init }) = (joining, launch.role) {
                    launch.container.cgroup.take_in(process.get().pid, init.pid)?;
                }
                streams::give_to_container(launch, maps.as_ref())?;
                let (joiner, channel) = joiner.release();
                channel.send(&(), &[])?;
                joiner.reap()?;
                return Ok(NewProcess { process, channel, maps });
            }
            Ok((other, _)) => fail!("unexpected request {other:?}"),
            Err(error) => {
                // Until it is reaped, it counts against the container's limit on processes.
                joiner.process().kill_group();
                joiner.process().reap()?;
                return Err(error);
            }
        }
        // If it has been killed, the next message tells.
        let _ = joiner.channel.send(&(), &[]);
    }
}

fn serve_process(
    launch: &Launch,
    NewProcess { process, channel, maps }: NewProcess,
) -> Result<Parked> {
    let mut console = None;
    // Once init has pivoted, the container may be able to speak for it. It gets no more mounts.
    let mut mounting = match launch.role {
        Role::Init(setup) => Some(setup),
        Role::Exec { .. } => None,
    };
    loop {
        let Some((request, fds)) = channel.receive()? else {
            let status = process.get().reap()?;
            fail!("the process ended with status {status} while it was being set up");
        };
        let mut answer = None;
        match (request, mounting) {
            (Request::OpenSource(index), Some(Setup { plan, .. })) => {
                answer = Some(idmap::open_source(plan, index, process.get())?.0);
            }
            (Request::MakeDevice(index), Some(Setup { plan, .. })) => {
                let Some((node, maps)) = plan.device_nodes.get(index).zip(maps.as_ref()) else {
                    fail!("device {index} is not one of a user namespace");
                };
                let made = devices::mount_of(node, maps);
                answer = Some(made.context(format_args!("create device {:?}", node.path))?.0);
            }
            (Request::Mounted, Some(Setup { plan, limits, .. })) => {
                mounting = None;
                crash::point("create-mounts");
                // Limits wait until now because device rules could forbid making the nodes. Hooks
                // follow them because they may allow more devices.
                launch.container.cgroup.confine(limits, &plan.device_policy)?;
                if let Some(owner) = plan.cgroup_owner() {
                    launch.container.cgroup.delegate(owner).context("delegate the cgroup")?;
                }
                network::move_devices(&plan.net_devices, process.get())?;
                crash::point("create-limits");
                run_runtime_hooks(launch.container, plan, process.get().pid)?;
            }
            (Request::OpenNull, _) => {
                answer = Some(devices::open_null().context("make a null device")?);
            }
            (Request::Console, _) => console = Some(only_fd(fds)?),
            (Request::Listening(fd), _) => {
                seccomp::send_listener(launch, process.get(), fd)?;
                continue;
            }
            (Request::Parked, _) => return Ok(Parked { process, start: channel, console }),
            (other, _) => fail!("unexpected request {other:?}"),
        }
        channel.send(&(), answer.as_ref().map(AsFd::as_fd).as_slice())?;
    }
}

fn run_runtime_hooks(container: &Container, plan: &Plan, pid: Pid) -> Result<()> {
    let state = || container.state(Status::Creating, Some(pid));
    hooks::run_on_host("prestart", &plan.hooks.prestart, state)?;
    hooks::run_on_host("createRuntime", &plan.hooks.create_runtime, state)
}
