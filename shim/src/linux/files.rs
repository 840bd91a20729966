//! Reading a file that may be anything, and a directory that may be gone.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use crate::base::error::{Context, Result, unless_gone};

/// A fifo is not waited for, and a terminal is not adopted.
pub fn read_at_most(path: &Path, limit: usize) -> io::Result<Vec<u8>> {
    let file =
        File::options().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path)?;
    let mut bytes = Vec::with_capacity(limit.min(16 << 10));
    file.take(limit as u64).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Empty only if the directory is, or does not exist.
pub fn list(directory: impl AsRef<Path>) -> Result<Vec<PathBuf>> {
    let directory = directory.as_ref();
    let paths = fs::read_dir(directory)
        .and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect::<io::Result<_>>());
    Ok(unless_gone(paths).context(format_args!("list {directory:?}"))?.unwrap_or_default())
}

/// A path that leads to the very thing that `handle` holds, wherever that is by now.
pub fn through(handle: &impl AsRawFd) -> PathBuf {
    format!("/proc/self/fd/{}", handle.as_raw_fd()).into()
}
