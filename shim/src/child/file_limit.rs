//! The shim needs several descriptors for each exec, more than the usual soft limit allows. What it
//! starts gets the limit that the shim itself was given.

use std::sync::OnceLock;

use crate::sys::process::rlimit;

static INHERITED: OnceLock<[u64; 2]> = OnceLock::new();

pub fn current() -> nix::Result<[u64; 2]> {
    rlimit(libc::RLIMIT_NOFILE, None)
}

pub fn raise(given: [u64; 2]) -> nix::Result<()> {
    let [_, hard] = *INHERITED.get_or_init(|| given);
    rlimit(libc::RLIMIT_NOFILE, Some([hard, hard])).map(drop)
}

pub(super) fn restore() -> nix::Result<()> {
    rlimit(libc::RLIMIT_NOFILE, INHERITED.get().copied()).map(drop)
}

/// A dead server's descriptors stay open until the next has resumed, and that takes a few more.
pub fn leave_reserve() -> nix::Result<()> {
    const RESERVE: u64 = 32;
    let [soft, hard] = current()?;
    rlimit(libc::RLIMIT_NOFILE, Some([soft.saturating_sub(RESERVE).max(soft / 2), hard])).map(drop)
}
