//! Log lines, in containerd's own format, on standard error.
//!
//! The logger has no state and takes no lock, so a helper child may use it too.

use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::OnceLock;

use log::{Level, LevelFilter, Log, Metadata, Record};
use nix::unistd;

use crate::error::{Context, Result};

struct Logger {
    shim_id: String,
}

pub fn install(shim_id: &str, debug: bool) {
    static LOGGER: OnceLock<Logger> = OnceLock::new();
    if log::set_logger(LOGGER.get_or_init(|| Logger { shim_id: shim_id.to_owned() })).is_ok() {
        log::set_max_level(if debug { LevelFilter::Debug } else { LevelFilter::Info });
    }
}

/// Lets go of the caller's standard streams, whose end containerd waits for, and logs to the
/// bundle's fifo instead. Being a reader too, and never blocking, it can only ever lose a line.
pub fn detach(bundle: &Path) -> Result<()> {
    let open = |path: &Path| {
        let flags = libc::O_NONBLOCK | libc::O_NOCTTY;
        File::options().read(true).append(true).custom_flags(flags).open(path)
    };
    let null = open(Path::new("/dev/null")).context("open /dev/null")?;
    unistd::dup2_stdin(&null)?;
    unistd::dup2_stdout(&null)?;
    Ok(unistd::dup2_stderr(open(&bundle.join("log")).unwrap_or(null))?)
}

impl Log for Logger {
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.target().starts_with("shim") || metadata.level() == Level::Error
    }

    fn log(&self, record: &Record) {
        if self.enabled(record.metadata()) {
            let level = record.level().as_str().to_lowercase();
            let (message, id) = (record.args().to_string(), &self.shim_id);
            let line = format!("level={level} msg={message:?} runtime=rust shim={id}\n");
            let _ = unistd::write(io::stderr(), line.as_bytes());
        }
    }

    fn flush(&self) {}
}
