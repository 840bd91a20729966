//! Pausing and resuming.

use std::thread::sleep;
use std::time::{Duration, Instant};

use runtime_spec::resources::Version;

use super::walk::walk;
use super::{Cgroup, keyed, read, write};
use crate::base::error::{Context, Result, fail, unless_gone};

impl Cgroup {
    /// Blocks until every process has stopped. After `max_wait` it thaws them again and fails.
    pub fn freeze(&self, max_wait: Duration) -> Result<()> {
        let start = Instant::now();
        for attempt in 1.. {
            self.set_frozen(true)?;
            if self.is_frozen()? {
                return Ok(());
            }
            if start.elapsed() > max_wait {
                break;
            }
            // A v1 freeze can stick halfway, on a process that waits for one already frozen.
            if self.version() == Version::V1 && attempt % 50 == 0 {
                self.thaw()?;
            }
            sleep(Duration::from_millis(1));
        }
        self.thaw()?;
        fail!("a process did not freeze within {} s", max_wait.as_secs())
    }

    pub fn is_frozen(&self) -> Result<bool> {
        let events = self.unified.as_ref().map(|it| read(&it.path.join("cgroup.events")));
        let is_on_v2 =
            events.transpose()?.is_some_and(|events| keyed(&events, "frozen") == Some(1));
        Ok(is_on_v2 || self.read("freezer.state")?.trim() == "FROZEN")
    }

    pub fn thaw(&self) -> Result<()> {
        self.set_frozen(false)
    }

    /// On v1 a frozen process does not even die, and the workload can freeze cgroups of its own.
    pub(super) fn thaw_to_die(&self) -> Result<()> {
        if let (Version::V1, Ok(top)) = (self.version(), self.directory("freezer")) {
            walk(top, |it| unless_gone(write(&it.join("freezer.state"), "THAWED")).map(drop))?;
        }
        Ok(())
    }

    fn set_frozen(&self, frozen: bool) -> Result<()> {
        let (file, value) = match self.version() {
            Version::V1 => ("freezer.state", if frozen { "FROZEN" } else { "THAWED" }),
            Version::V2 => ("cgroup.freeze", if frozen { "1" } else { "0" }),
        };
        write(&self.directory("freezer")?.join(file), value).context(format_args!("write {file}"))
    }
}
