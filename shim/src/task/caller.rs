//! Whoever has made a call.

use std::time::Duration;

use nix::time::ClockId;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::timeout;

use crate::base::error::{Error, Result};

pub struct Caller {
    /// It closes with the caller's connection.
    pub presence: watch::Receiver<()>,
    pub deadline: Option<Deadline>,
    /// An earlier server had begun this call.
    pub is_replayed: bool,
}

/// On the monotonic clock. Unlike an `Instant`, it can be saved.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Deadline(Duration);

impl Caller {
    pub async fn leaves(&self) {
        let mut presence = self.presence.clone();
        match self.deadline {
            Some(deadline) => drop(timeout(deadline.left(), presence.changed()).await),
            None => drop(presence.changed().await),
        }
    }

    /// Gives up `work` once the caller has gone.
    pub async fn while_waiting<T>(&self, work: impl Future<Output = T>) -> Result<T> {
        tokio::select! {
            biased;
            () = self.leaves() => Err(Error::failed("the caller gave up")),
            result = work => Ok(result),
        }
    }
}

impl Deadline {
    pub fn after(time: Duration) -> Self {
        Self(now().saturating_add(time))
    }

    pub fn left(self) -> Duration {
        self.0.saturating_sub(now())
    }
}

fn now() -> Duration {
    ClockId::CLOCK_MONOTONIC.now().map(Duration::from).unwrap_or_default()
}
