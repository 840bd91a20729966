//! Visiting the cgroups that a workload has made below its own.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::base::error::{Context, Result, unless_gone};
use crate::linux::files::through;

/// Visits each, children first, and `top` last. The workload may be removing some of them, and may
/// have nested them deeper than a path can reach, so this moves by one descriptor.
pub(super) fn walk(top: &Path, mut visit: impl FnMut(&Path) -> Result<()>) -> Result<()> {
    let list = |directory: &Path| -> Result<_> {
        let listed = unless_gone(children(directory)).context(format_args!("list {top:?}"))?;
        Ok(listed.unwrap_or_default())
    };
    let mut unvisited = list(top)?;
    let opened = if unvisited.is_empty() { None } else { unless_gone(File::open(top))? };
    let Some(mut here) = opened else { return visit(top) };
    // For each level above: the child that was entered, and those that are left.
    let mut trail = Vec::new();
    loop {
        if let Some(name) = unvisited.pop() {
            if let Some(child) = unless_gone(File::open(through(&here).join(&name)))? {
                trail.push((name, std::mem::replace(&mut unvisited, list(&through(&child))?)));
                here = child;
            }
        } else if let Some((name, left)) = trail.pop() {
            (here, unvisited) = (File::open(through(&here).join(".."))?, left);
            visit(&through(&here).join(name))?;
        } else {
            return visit(top);
        }
    }
}

fn children(directory: &Path) -> io::Result<Vec<OsString>> {
    let mut names = Vec::new();
    // A cgroup has two links, and one more for each child. Its dozens of files need no listing.
    if fs::metadata(directory)?.nlink() == 2 {
        return Ok(names);
    }
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        names.extend(entry.file_type()?.is_dir().then(|| entry.file_name()));
    }
    Ok(names)
}
