//! Noticing that the kernel has killed a process for want of memory.

use std::cell::Cell;
use std::fs::{self, File};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::time::Duration;

use nix::sys::eventfd::{EfdFlags, EventFd};
use runtime_spec::resources::Version;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::{Cgroup, keyed, write};
use crate::error::Result;
use crate::sys;

impl Cgroup {
    pub fn oom_kills(&self) -> u64 {
        keyed(&self.read(self.oom_file()), "oom_kill").unwrap_or(0)
    }

    fn oom_file(&self) -> &'static str {
        if self.version() == Version::V1 { "memory.oom_control" } else { "memory.events" }
    }
}

pub struct OomWatch {
    counter: File,
    alarm: AsyncFd<OwnedFd>,
    version: Version,
    seen: Cell<u64>,
    /// Under systemd: the slice's counter, which includes ours, and its value when last read.
    slice: Option<(PathBuf, Cell<u64>)>,
}

impl OomWatch {
    /// Returns `None` on a host without a memory controller.
    pub fn new(cgroup: &Cgroup) -> Result<Option<Self>> {
        let Ok(directory) = cgroup.directory("memory") else { return Ok(None) };
        let Ok(counter) = File::open(directory.join(cgroup.oom_file())) else { return Ok(None) };
        let version = cgroup.version();
        let alarm = if version == Version::V1 {
            let event = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
            let request = format!("{} {}", event.as_raw_fd(), counter.as_raw_fd());
            write(&directory.join("cgroup.event_control"), &request)?;
            event.into()
        } else {
            counter.try_clone()?.into()
        };
        let slice = directory.parent().filter(|_| cgroup.unit.is_some() && version == Version::V2);
        let watch = Self {
            counter,
            alarm: sys::io::watch(alarm, interest(version))?,
            version,
            seen: Cell::new(0),
            slice: slice.map(|slice| (slice.join("memory.events"), Cell::new(0))),
        };
        // Take both counters as they stand.
        watch.has_new_kills();
        watch.slice_has_new_kills();
        Ok(Some(watch))
    }

    /// Returns when another process has been killed.
    pub async fn next_kill(&self) {
        while let Ok(mut alarm) = self.alarm.ready(interest(self.version)).await {
            alarm.clear_ready();
            if self.version == Version::V1 {
                // v1 raises the alarm before it chooses a victim.
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
            match self.has_new_kills() {
                Some(true) => return,
                Some(false) => {}
                None => break,
            }
        }
        std::future::pending().await
    }

    /// Whether there was a kill not yet reported, now that init has ended.
    ///
    /// systemd removes an empty scope at once, counter and all. If it was first, a SIGKILL that
    /// nobody asked for counts as one when the slice's counter has grown too.
    pub fn has_last_kill(&self, killed_unasked: bool) -> bool {
        self.has_new_kills().unwrap_or_else(|| killed_unasked && self.slice_has_new_kills())
    }

    /// `None` once the cgroup is gone.
    fn has_new_kills(&self) -> Option<bool> {
        let mut buffer = [0; 256];
        let length = self.counter.read_at(&mut buffer, 0).ok()?;
        let kills = keyed(&String::from_utf8_lossy(&buffer[..length]), "oom_kill")?;
        let grown = kills > self.seen.replace(kills);
        if grown {
            self.slice_has_new_kills();
        }
        Some(grown)
    }

    fn slice_has_new_kills(&self) -> bool {
        self.slice.as_ref().is_some_and(|(file, seen)| {
            let kills = fs::read_to_string(file).ok().and_then(|text| keyed(&text, "oom_kill"));
            kills.is_some_and(|kills| kills > seen.replace(kills))
        })
    }
}

fn interest(version: Version) -> Interest {
    if version == Version::V1 { Interest::READABLE } else { Interest::PRIORITY }
}
