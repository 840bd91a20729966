//! Following the symlinks in a path that a pod's author has written.
//!
//! The author may own the links too. One to `/secret/../volume` or `/proc/PID/root/volume` would
//! reach the volume only if the first part exists, and so tell whether it does. Those are not followed.

use std::fs;
use std::path::{Component, Path, PathBuf};

/// As many as the kernel follows.
const MAX_LINKS: u32 = 40;

/// What does not exist stays as it is written.
pub(super) fn resolve(path: &Path) -> PathBuf {
    let (mut reached, mut links_left) = (PathBuf::new(), MAX_LINKS);
    walk(&mut reached, path, &mut links_left).map_or_else(|| path.to_owned(), |()| reached)
}

fn walk(reached: &mut PathBuf, path: &Path, links_left: &mut u32) -> Option<()> {
    let mut has_descended = false;
    for part in path.components() {
        match part {
            Component::ParentDir if has_descended => return None,
            Component::ParentDir => drop(reached.pop()),
            Component::Normal(name) => {
                has_descended = true;
                let next = reached.join(name);
                match fs::read_link(&next).ok().filter(|_| !next.starts_with("/proc")) {
                    Some(target) => {
                        *links_left = links_left.checked_sub(1)?;
                        walk(reached, &target, links_left)?;
                    }
                    None => *reached = next,
                }
            }
            Component::RootDir => *reached = "/".into(),
            Component::CurDir | Component::Prefix(_) => {}
        }
    }
    Some(())
}
