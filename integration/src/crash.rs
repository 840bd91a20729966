//! The points at which a debug build of the shim lets itself be killed.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use crate::shell;

/// It is disarmed when it is dropped.
pub struct Trigger(PathBuf);

/// Read from the source, so that a new point is tested too.
pub fn points() -> BTreeSet<String> {
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/../shim/src");
    let found = shell(&format!("grep -rho 'crash::point(\"[a-z-]*' {source:?} | cut -d'\"' -f2"));
    found.lines().map(str::to_owned).collect()
}

/// `shim/src/base/crash.rs` lists the effects.
pub fn arm(point: &str, effect: &str) -> Trigger {
    let directory = Path::new("/run/containerd-shim-crash");
    fs::create_dir_all(directory).unwrap();
    std::os::unix::fs::symlink(effect, directory.join(point)).unwrap();
    Trigger(directory.join(point))
}

impl Trigger {
    pub fn has_fired(&self) -> bool {
        !self.0.is_symlink()
    }
}

impl Drop for Trigger {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}
