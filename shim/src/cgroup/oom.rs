//! Noticing that the kernel has killed a process for want of memory.

use std::fs::File;
use std::future::pending;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::Duration;

use nix::sys::eventfd::{EfdFlags, EventFd};
use runtime_spec::resources::Version;
use serde::{Deserialize, Serialize};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::time::sleep;

use super::{Cgroup, keyed, write};
use crate::base::error::{Result, unless_gone};
use crate::saved::{Key, Savable, Saved};
use crate::sys;

impl Cgroup {
    pub fn oom_kills(&self) -> Result<u64> {
        Ok(keyed(&self.read(file_name(self.version()))?, "oom_kill").unwrap_or(0))
    }
}

pub struct OomWatch {
    /// Absent if the cgroup went while there was no server.
    own: Option<Counter>,
    /// Under systemd, which removes an empty scope at once, counter and all. The slice's counter
    /// includes ours, and outlives it.
    slice: Option<Counter>,
    counts: Saved<OomCounts>,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct OomCounts {
    told: u64,
    /// The slice's, when ours was last known to hold no more than what has been told.
    slice_seen: u64,
}

impl Savable for OomCounts {
    const KIND: &str = "oom";
}

/// A cgroup's count of kills, and an alarm for when it may have changed.
struct Counter {
    file: File,
    alarm: AsyncFd<OwnedFd>,
    version: Version,
}

impl OomWatch {
    /// Takes both counters as they stand.
    pub fn new(cgroup: &Cgroup, owner: Key) -> Result<Self> {
        let watch = Self::resume(cgroup, Saved::new(owner, OomCounts::default()))?;
        watch.has_new_kills();
        Ok(watch)
    }

    /// On a host without a memory controller, it never has anything to tell.
    pub fn resume(cgroup: &Cgroup, counts: Saved<OomCounts>) -> Result<Self> {
        let (directory, version) = (cgroup.directory("memory").ok(), cgroup.version());
        let open = |directory: Option<&Path>| {
            directory.map_or(Ok(None), |directory| unless_gone(Counter::open(directory, version)))
        };
        let is_scope = cgroup.unit.is_some() && version == Version::V2;
        let slice = directory.and_then(Path::parent).filter(|_| is_scope);
        Ok(Self { own: open(directory)?, slice: open(slice)?, counts })
    }

    /// Returns when another process has been killed.
    pub async fn next_kill(&self) {
        while let Some((own, has_new)) = self.own.as_ref().zip(self.has_new_kills()) {
            if has_new {
                return;
            }
            tokio::select! {
                () = own.alarm() => {}
                () = self.slice_alarm() => {}
            }
        }
        pending().await
    }

    pub fn has_told(&self) -> bool {
        self.counts.get().told > 0
    }

    /// Whether there was a kill not yet reported, now that init has ended.
    ///
    /// If our counter is gone, a SIGKILL that nobody asked for counts as one when the slice's has
    /// grown since ours was last read.
    pub fn has_last_kill(&self, killed_unasked: bool) -> bool {
        let slice_has_grown = || self.slice_kills() > Some(self.counts.get().slice_seen);
        self.has_new_kills().unwrap_or_else(|| killed_unasked && slice_has_grown())
    }

    /// `None` once the cgroup is gone.
    fn has_new_kills(&self) -> Option<bool> {
        // In this order, each of the slice's kills is either another's or in our count.
        let (in_slice, kills) = (self.slice_kills(), self.own.as_ref()?.kills()?);
        let (old, new) =
            (*self.counts.get(), OomCounts { told: kills, slice_seen: in_slice.unwrap_or(0) });
        if new != old {
            self.counts.update(|counts| *counts = new);
        }
        Some(new.told > old.told)
    }

    fn slice_kills(&self) -> Option<u64> {
        self.slice.as_ref()?.kills()
    }

    /// Returns when anything in the slice has been killed, so that it is never taken for ours.
    async fn slice_alarm(&self) {
        let Some(slice) = &self.slice else { return pending().await };
        loop {
            slice.alarm().await;
            if slice.kills() > Some(self.counts.get().slice_seen) {
                return;
            }
            // A neighbour at its limit raises the alarm a hundred times a second.
            sleep(Duration::from_millis(100)).await;
        }
    }
}

impl Counter {
    fn open(directory: &Path, version: Version) -> Result<Self> {
        let file = File::open(directory.join(file_name(version)))?;
        let alarm = if version == Version::V1 {
            let event = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
            let request = format!("{} {}", event.as_raw_fd(), file.as_raw_fd());
            write(&directory.join("cgroup.event_control"), &request)?;
            event.into()
        } else {
            file.try_clone()?.into()
        };
        Ok(Self { file, alarm: sys::io::watch(alarm, interest(version))?, version })
    }

    async fn alarm(&self) {
        let Ok(mut alarm) = self.alarm.ready(interest(self.version)).await else {
            return pending().await;
        };
        alarm.clear_ready();
        if self.version == Version::V1 {
            // v1 raises the alarm before it chooses a victim.
            sleep(Duration::from_millis(100)).await;
        }
    }

    /// `None` once the cgroup is gone.
    fn kills(&self) -> Option<u64> {
        let mut buffer = [0; 256];
        let length = self.file.read_at(&mut buffer, 0).ok()?;
        keyed(&String::from_utf8_lossy(&buffer[..length]), "oom_kill")
    }
}

fn file_name(version: Version) -> &'static str {
    if version == Version::V1 { "memory.oom_control" } else { "memory.events" }
}

fn interest(version: Version) -> Interest {
    if version == Version::V1 { Interest::READABLE } else { Interest::PRIORITY }
}
