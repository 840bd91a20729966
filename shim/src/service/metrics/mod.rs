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

use std::fs;
use std::sync::LazyLock;

use protobuf::well_known_types::any::Any;
use runtime_spec::resources::Version;

use super::any;
use crate::cgroup::Cgroup;
use crate::error::Result;

pub(super) fn collect(cgroup: &Cgroup) -> Result<Any> {
    match cgroup.version() {
        Version::V1 => any("io.containerd.cgroups.v1.Metrics", &v1::collect(cgroup)),
        Version::V2 => any("io.containerd.cgroups.v2.Metrics", &v2::collect(cgroup)),
    }
}

/// A file of one number, or of `max`.
fn number(cgroup: &Cgroup, file: &str) -> u64 {
    match cgroup.read(file).trim() {
        "max" => u64::MAX,
        text => text.parse().unwrap_or(0),
    }
}

/// The host's huge page sizes, as cgroup files spell them.
static PAGE_SIZES: LazyLock<Vec<String>> = LazyLock::new(|| {
    let entries = fs::read_dir("/sys/kernel/mm/hugepages").into_iter().flatten().flatten();
    let sizes = entries.filter_map(|entry| {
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
    sizes.map(spell).collect()
});

fn device_numbers(text: &str) -> Option<(u64, u64)> {
    let (major, minor) = text.split_once(':')?;
    major.parse().ok().zip(minor.parse().ok())
}
