//! Every path that a config names inside the container is cleaned here.

use std::path::{Component, Path, PathBuf};

/// For a place where something is made. As under runc, `..` takes back the name before it, whether
/// that exists or not, and nothing climbs above `/`.
pub(crate) fn cleaned(path: &Path) -> PathBuf {
    let mut cleaned = PathBuf::from("/");
    for part in path.components() {
        match part {
            Component::Normal(name) => cleaned.push(name),
            Component::ParentDir => drop(cleaned.pop()),
            _ => {}
        }
    }
    cleaned
}

/// For what is only looked up. `..` is left to the kernel, which follows links as the container's
/// own programs will. A trailing slash goes, or a file that has one would count as missing.
pub(crate) fn tidied(path: &Path) -> PathBuf {
    Path::new("/").join(path).components().collect()
}

/// A mount's destination, which runc also takes with the rootfs's own path in front.
pub(crate) fn destination(path: &Path, rootfs: &Path) -> PathBuf {
    let path = cleaned(path);
    path.strip_prefix(cleaned(rootfs)).map_or_else(|_| path.clone(), cleaned)
}
