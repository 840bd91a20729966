//! Reading the node's optional settings. A disk can stall, so this is for helpers and commands.

use std::path::Path;

use nix::errno::Errno;
use runtime_spec::settings::{Layers, MAX_BYTES, Settings};

use crate::base::error::{Context, Result, Tolerate};
use crate::base::names;
use crate::linux::files;

/// `chosen` is the runtime option `ConfigPath`.
pub fn read(chosen: Option<&Path>) -> Result<Settings> {
    Ok(layers(chosen)?.settings()?)
}

pub fn layers(chosen: Option<&Path>) -> Result<Layers> {
    let mut layers = Layers::default();
    for path in paths(chosen) {
        let bytes = files::read_at_most(path, MAX_BYTES + 1).tolerate(Errno::ENOENT);
        match bytes.context(format_args!("read {path:?}"))? {
            Some(bytes) => layers.add(&bytes).context(path.display())?,
            None if chosen == Some(path) => log::warn!("ConfigPath {path:?} does not exist"),
            None => {}
        }
    }
    Ok(layers)
}

/// A key in a later file wins.
pub fn paths(chosen: Option<&Path>) -> Vec<&Path> {
    let [shipped, talos, usual] =
        [names::SHIPPED_SETTINGS, names::TALOS_SETTINGS, names::SETTINGS].map(Path::new);
    chosen.map_or(vec![shipped, talos, usual], |path| vec![shipped, path])
}
