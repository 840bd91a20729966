//! How often something has happened on this node since it booted. Shims come and go, so each count
//! is the length of a file, which any of them can add to without a lock.

use std::fs::{self, DirBuilder, File};
use std::io::Write;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use crate::base::error::{Context, Result, unless_gone};
use crate::base::names;

#[derive(Clone, Copy)]
pub enum Counter {
    HostPathRefusals,
    AbandonedProcesses,
    Recoveries,
}

impl Counter {
    pub fn add(self, count: usize) {
        let add = || {
            DirBuilder::new().recursive(true).mode(0o700).create(names::COUNTERS)?;
            File::options()
                .create(true)
                .append(true)
                .open(self.path())?
                .write_all(&vec![b'.'; count])
        };
        add().or_warn("count an event");
    }

    pub fn read(self) -> Result<u64> {
        let file = unless_gone(fs::metadata(self.path()))
            .context(format_args!("read {:?}", self.path()))?;
        Ok(file.map_or(0, |file| file.len()))
    }

    fn path(self) -> PathBuf {
        Path::new(names::COUNTERS).join(match self {
            Self::HostPathRefusals => "hostpath-refusals",
            Self::AbandonedProcesses => "abandoned-processes",
            Self::Recoveries => "recoveries",
        })
    }
}
