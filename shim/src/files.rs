//! Reading a file that may be anything.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

/// A fifo is not waited for, and a terminal is not adopted.
pub fn read_at_most(path: &Path, limit: usize) -> io::Result<Vec<u8>> {
    let file =
        File::options().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path)?;
    let mut bytes = Vec::with_capacity(limit.min(16 << 10));
    file.take(limit as u64).read_to_end(&mut bytes)?;
    Ok(bytes)
}
