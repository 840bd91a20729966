//! The short-lived process that leaves the host and forks the container's process.
//!
//! No container can see it, so it does everything that needs the host's privileges or descriptors.

use std::fs;
use std::os::fd::AsFd;

use nix::sys::prctl;
use nix::unistd;

use super::procfs::Procfs;
use super::{Joining, Launch, Request, Role, Setup, inside, labels, namespaces, streams};
use crate::base::error::{Context, Result};
use crate::child::Channel;
use crate::sys::fork::{ForkOptions, Forked, fork};
use crate::sys::process;

pub(super) fn run(
    launch: &Launch,
    joining: Joining,
    forked: &Forked,
    builder: &Channel,
) -> Result<()> {
    // Standard error is about to be the container's.
    log::set_max_level(log::LevelFilter::Off);
    streams::connect_pipes(launch.streams)?;
    // Before any namespace: a new cgroup namespace is rooted wherever its maker is.
    if joining == Joining::AtBirth {
        launch.container.cgroup.enter_v1()?;
    }
    if let Some(score) = launch.process.oom_score_adj {
        let written = fs::write("/proc/self/oom_score_adj", score.to_string());
        written.context(format_args!("set process.oomScoreAdj to {score}"))?;
    }
    raise_hard_limits(launch)?;
    unistd::setgroups(&[]).context("drop the supplementary groups")?;
    // Inherited by the process, and the only thing between a neighbour and its memory and descriptors
    // (CVE-2016-9962).
    prctl::set_dumpable(false)?;

    match launch.role {
        Role::Init(Setup { plan, procfs, .. }) => {
            namespaces::enter_planned(plan, builder)?;
            forked.close_all_except(&[builder.as_fd(), procfs.as_fd()])?;
        }
        Role::Exec { init } => {
            // Labels wait for the next execve, so they are set while /proc can still be trusted.
            labels::set_for_exec(launch.process, &Procfs::host()?)?;
            namespaces::enter_those_of(init, &launch.confinement.namespaces, builder)?;
            forked.close_all_except(&[builder.as_fd()])?;
        }
    }

    let process = fork(ForkOptions { cgroup: None, sibling: true }, &|forked| {
        let Err(error) = inside::run(launch, forked, builder);
        builder.send_error(error);
        1
    })
    .context("fork into the container")?;
    crate::base::crash::point("create-forked");
    builder.send(&Request::Forked(process.pid.as_raw()), &[process.as_fd()])
}

/// Only the host's root may raise a hard limit. Lowering waits, as a low one could break the set-up.
fn raise_hard_limits(launch: &Launch) -> Result<()> {
    for limit in &launch.process.rlimits {
        let [soft, hard] = process::rlimit(limit.resource, None)?;
        if limit.hard > hard {
            process::rlimit(limit.resource, Some([soft, limit.hard]))
                .context(format_args!("raise {} to {}", limit.name, limit.hard))?;
        }
    }
    Ok(())
}
