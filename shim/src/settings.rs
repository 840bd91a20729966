//! Reading the node's optional settings. A disk can stall, so this is for helpers and commands.

use std::path::Path;

use nix::errno::Errno;
use runtime_spec::settings::{MAX_BYTES, Settings};

use crate::error::{Context, Result, Tolerate};
use crate::{files, names};

/// `chosen` is the runtime option `ConfigPath`.
pub fn read(chosen: Option<&Path>) -> Result<Settings> {
    let path = chosen.unwrap_or(Path::new(names::SETTINGS));
    let bytes = files::read_at_most(path, MAX_BYTES + 1).tolerate(Errno::ENOENT);
    match bytes.context(format_args!("read {path:?}"))? {
        Some(bytes) => Settings::parse(&bytes).context(path.display()),
        None => {
            chosen.inspect(|path| log::warn!("{path:?} does not exist, so the defaults apply"));
            Ok(Settings::default())
        }
    }
}
