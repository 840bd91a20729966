//! Taking a write back, for an Update that fails halfway.

use super::{Need, Write};

impl Write {
    /// The write that restores what this one changes, given its file's content beforehand.
    pub fn undoing(&self, before: &str) -> Self {
        let key = self.value.split_whitespace().next().unwrap_or_default();
        let line_of = |key| before.lines().find(|line| line.split(' ').next() == Some(key));
        let value_of = |key| line_of(key).and_then(|line| line.split(' ').nth(1));
        // A file with a line for each device has none for a device at its default.
        let by_device = |default| line_of(key).map_or(format!("{key} {default}"), str::to_owned);
        let value = match self.file.as_str() {
            "memory.oom_control" => value_of("oom_kill_disable").unwrap_or("0").to_owned(),
            "io.max" => by_device("rbps=max wbps=max riops=max wiops=max"),
            "io.latency" => by_device("target=max"),
            "rdma.max" | "misc.max" | "net_prio.ifpriomap" => by_device("max"),
            file if file.starts_with("blkio.throttle.") => by_device("0"),
            file if file.contains("weight") && key.contains(':') => by_device("default"),
            "io.weight" | "io.bfq.weight" => {
                value_of("default").unwrap_or(before.trim()).to_owned()
            }
            // An empty list of CPUs takes a write that is not empty.
            _ if before.trim().is_empty() => "\n".to_owned(),
            _ => before.trim().to_owned(),
        };
        Self { file: self.file.clone(), value, need: Need::IfPresent }
    }
}
