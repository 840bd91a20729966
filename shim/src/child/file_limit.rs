//! The shim needs several descriptors for each exec, more than the usual soft limit allows. What it
//! starts gets the limit that the shim itself was given.

use std::sync::OnceLock;

use crate::sys::process::rlimit;

static INHERITED: OnceLock<[u64; 2]> = OnceLock::new();

pub fn raise() -> nix::Result<()> {
    let [soft, hard] = rlimit(libc::RLIMIT_NOFILE, None)?;
    if soft < hard {
        rlimit(libc::RLIMIT_NOFILE, Some([hard, hard]))?;
        INHERITED.get_or_init(|| [soft, hard]);
    }
    Ok(())
}

pub(super) fn restore() -> nix::Result<()> {
    INHERITED
        .get()
        .iter()
        .try_for_each(|limit| rlimit(libc::RLIMIT_NOFILE, Some(**limit)).map(drop))
}
