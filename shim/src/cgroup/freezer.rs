//! Pausing and resuming.

use std::fs;
use std::thread::sleep;
use std::time::{Duration, Instant};

use runtime_spec::resources::Version;

use super::{Cgroup, keyed, tree, write};
use crate::error::{Context, Result, fail};

impl Cgroup {
    /// Blocks until every process has stopped. After `limit` it thaws them again and fails.
    pub fn freeze(&self, limit: Duration) -> Result<()> {
        let start = Instant::now();
        for attempt in 1.. {
            self.set_frozen(true)?;
            if self.is_frozen() {
                return Ok(());
            }
            if start.elapsed() > limit {
                break;
            }
            // A v1 freeze can stick halfway, on a process that waits for one already frozen.
            if self.version() == Version::V1 && attempt % 50 == 0 {
                self.thaw()?;
            }
            sleep(Duration::from_millis(1));
        }
        self.thaw()?;
        fail!("a process did not freeze within {} s", limit.as_secs())
    }

    pub fn is_frozen(&self) -> bool {
        let events = self
            .unified
            .as_ref()
            .and_then(|it| fs::read_to_string(it.path.join("cgroup.events")).ok());
        events.is_some_and(|events| keyed(&events, "frozen") == Some(1))
            || self.read("freezer.state").trim() == "FROZEN"
    }

    pub fn thaw(&self) -> Result<()> {
        self.set_frozen(false)
    }

    /// On v1 a frozen process does not even die, and the workload can freeze cgroups of its own.
    pub(super) fn thaw_to_die(&self) {
        if let (Version::V1, Ok(top)) = (self.version(), self.directory("freezer")) {
            for directory in tree(top) {
                let _ = write(&directory.join("freezer.state"), "THAWED");
            }
        }
    }

    fn set_frozen(&self, frozen: bool) -> Result<()> {
        let (file, value) = match self.version() {
            Version::V1 => ("freezer.state", if frozen { "FROZEN" } else { "THAWED" }),
            Version::V2 => ("cgroup.freeze", if frozen { "1" } else { "0" }),
        };
        write(&self.directory("freezer")?.join(file), value).context(format_args!("write {file}"))
    }
}
