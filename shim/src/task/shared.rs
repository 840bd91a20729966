//! What all the tasks of one shim use.

use std::path::PathBuf;

use nix::unistd::Pid;
use tokio::sync::watch;

use super::events::Queue;
use super::reaper::Reaper;
use crate::base::error::Result;
use crate::keeper::Handover;
use crate::linux::identity::Identity;

pub struct Shared {
    pub namespace: String,
    /// The task that the shim was started for.
    pub first_id: String,
    pub socket: PathBuf,
    /// The shim's, which outlives this server.
    pub identity: Identity,
    pub server: Identity,
    pub recoveries: u32,
    pub reaper: Reaper,
    pub events: Queue,
    /// Fires when a task comes, stops or goes.
    pub changes: watch::Sender<()>,
    /// Whether helpers of an earlier server, though killed, may still be inside a system call.
    pub has_dying_helpers: watch::Sender<bool>,
}

impl Shared {
    pub fn restore(
        namespace: String,
        first_id: String,
        socket: PathBuf,
        handover: &Handover,
    ) -> Result<Self> {
        Ok(Self {
            namespace,
            first_id,
            socket,
            identity: handover.shim,
            server: Identity::of(Pid::this())?,
            recoveries: handover.recoveries,
            reaper: Reaper::new(handover.link),
            events: Queue::restore()?,
            changes: watch::Sender::default(),
            has_dying_helpers: watch::Sender::default(),
        })
    }
}
