//! `linux.cgroupsPath`, which also selects the cgroup driver.

use std::path::{Path, PathBuf};

use crate::error::{Result, invalid};
use crate::paths;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum CgroupPath {
    /// Below the root of each hierarchy. It is kept without its leading slash.
    Absolute(PathBuf),
    /// Relative to where the shim itself is.
    Relative(PathBuf),
    /// A transient scope, from `slice:prefix:name`.
    Systemd { slice: String, unit: String },
}

const FIELD: &str = "linux.cgroupsPath";

impl CgroupPath {
    /// Without systemd, `slice:prefix:name` is a directory's name like any other.
    pub fn new(text: &str, with_systemd: bool) -> Result<Self> {
        if let [slice, prefix, name] = text.split(':').collect::<Vec<_>>()[..]
            && (slice.is_empty() || slice.ends_with(".slice"))
            && !slice.starts_with('/')
            && with_systemd
        {
            return Self::scope(slice, prefix, name);
        }
        let path = Path::new(text);
        let below: PathBuf = paths::cleaned(path).components().skip(1).collect();
        // A teardown kills all that is in the cgroup.
        if below.as_os_str().is_empty() {
            return Err(invalid(FIELD, format_args!("{text:?} names no cgroup of its own")));
        }
        Ok(if path.is_absolute() { Self::Absolute(below) } else { Self::Relative(below) })
    }

    fn scope(slice: &str, prefix: &str, name: &str) -> Result<Self> {
        let slice = if slice.is_empty() { "system.slice" } else { slice };
        let unit = format!("{prefix}-{name}.scope");
        let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"_.-@\\".contains(&byte);
        if name.is_empty() || name.ends_with(".slice") {
            return Err(invalid(FIELD, format_args!("{name:?} cannot name a scope")));
        }
        match [slice, &unit].iter().find(|name| name.len() > 255 || !name.bytes().all(allowed)) {
            Some(name) => Err(invalid(FIELD, format_args!("{name:?} is not a systemd unit name"))),
            None => Ok(Self::Systemd { slice: slice.to_owned(), unit }),
        }
    }
}
