//! Stats: a cgroup's files as containerd's metrics. A file that this host lacks reads as zero.

/// Fills each field from the line of that name, or of the name given, in a `key value` file.
macro_rules! from_lines {
    ($text:expr, $message:ident { $($field:ident $(: $key:literal)?),* $(,)? }) => {{
        let text: &str = &$text;
        $message {
            $($field: $crate::cgroup::keyed(text, [$($key,)? stringify!($field)][0]).unwrap_or(0),)*
            ..Default::default()
        }
    }};
}

mod v1;
mod v2;

use std::cell::OnceCell;
use std::fs;

use protobuf::well_known_types::any::Any;
use runtime_spec::resources::Version;

use super::any;
use crate::base::error::{Error, Result, unless_gone};
use crate::cgroup::Cgroup;

/// A cgroup's files. One that cannot be read fails the whole call, at its end.
struct Files<'a> {
    cgroup: &'a Cgroup,
    page_sizes: Vec<String>,
    failure: OnceCell<Error>,
}

pub(super) fn collect(cgroup: &Cgroup) -> Result<Any> {
    let files = Files { cgroup, page_sizes: page_sizes()?, failure: OnceCell::new() };
    let metrics = match cgroup.version() {
        Version::V1 => any("io.containerd.cgroups.v1.Metrics", &v1::collect(&files)),
        Version::V2 => any("io.containerd.cgroups.v2.Metrics", &v2::collect(&files)),
    };
    files.failure.into_inner().map_or(metrics, Err)
}

impl Files<'_> {
    fn read(&self, file: &str) -> String {
        self.cgroup.read(file).unwrap_or_else(|error| {
            self.failure.get_or_init(|| error);
            String::new()
        })
    }
}

/// A file of one number, or of `max`.
fn number(cgroup: &Files, file: &str) -> u64 {
    match cgroup.read(file).trim() {
        "max" => u64::MAX,
        text => text.parse().unwrap_or(0),
    }
}

/// The host's huge page sizes, as cgroup files spell them.
fn page_sizes() -> Result<Vec<String>> {
    let entries = unless_gone(fs::read_dir("/sys/kernel/mm/hugepages"))?.into_iter().flatten();
    let sizes = entries.collect::<Result<Vec<_>, _>>()?.into_iter().filter_map(|entry| {
        entry
            .file_name()
            .to_str()?
            .strip_prefix("hugepages-")?
            .strip_suffix("kB")?
            .parse::<u64>()
            .ok()
    });
    let spell = |kilobytes| match kilobytes {
        ..1024 => format!("{kilobytes}KB"),
        1024..1_048_576 => format!("{}MB", kilobytes >> 10),
        _ => format!("{}GB", kilobytes >> 20),
    };
    Ok(sizes.map(spell).collect())
}

fn device_numbers(text: &str) -> Option<(u64, u64)> {
    let (major, minor) = text.split_once(':')?;
    major.parse().ok().zip(minor.parse().ok())
}
