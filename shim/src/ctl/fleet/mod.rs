//! What the Helm chart's pods run. These commands are the chart's own, and change with it.

mod api;
mod node;
mod recall;

use std::thread::sleep;
use std::time::{Duration, Instant};

use nix::sys::signal::{SIGINT, SIGTERM, SigSet};

use self::api::Api;
use crate::base::error::Result;

#[derive(clap::Args)]
#[group(skip)]
pub(super) struct Options {
    #[command(subcommand)]
    job: Job,
    #[arg(long, global = true)]
    api_server: Option<String>,
}

#[derive(clap::Subcommand)]
enum Job {
    /// Put the runtime on this pod's node
    Install(node::Options),
    /// Take it off again
    Remove(node::Options),
    /// Run "remove" on each node of a DaemonSet, unless any of them refuses
    Recall { daemon_set: String },
    /// Do nothing, until asked to end
    Idle,
}

pub(super) fn run(Options { job, api_server }: Options) -> Result<()> {
    let api = || Api::new(api_server.as_deref());
    match job {
        Job::Install(options) => node::install(&options, &api()?),
        Job::Remove(options) => node::remove(&options, &api()?),
        Job::Recall { daemon_set } => recall::run(&daemon_set, &api()?),
        Job::Idle => {
            // As PID 1 it would otherwise ignore them.
            let signals = SigSet::from_iter([SIGTERM, SIGINT]);
            Ok(signals.thread_block().and_then(|()| signals.wait()).map(drop)?)
        }
    }
}

/// Returns the last error once `max_wait` has passed.
fn retry<T>(max_wait: Duration, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let start = Instant::now();
    loop {
        match attempt() {
            Err(_) if start.elapsed() < max_wait => sleep(Duration::from_millis(250)),
            result => return result,
        }
    }
}

fn say(text: &str) {
    let _ = super::print(format!("{}\n", text.trim_end()).as_bytes());
}
