//! The descriptors that a new server inherits. Those that no saved value claims are strays: the
//! traces of whatever the last server was in the middle of.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io;
use std::os::fd::{AsFd, OwnedFd, RawFd};

use nix::sys::socket::{getsockopt, sockopt};
use nix::unistd::Pid;

use crate::base::error::{Result, fail};
use crate::base::names;
use crate::sys::pidfd::Pidfd;

#[derive(Default)]
struct Inherited {
    unclaimed: BTreeMap<RawFd, OwnedFd>,
    claimed_processes: BTreeSet<Pid>,
}

thread_local! {
    /// Absent while the state is only being examined, by a process that has none of them.
    static INHERITED: RefCell<Option<Inherited>> = RefCell::default();
}

pub fn inherit(unclaimed: BTreeMap<RawFd, OwnedFd>) {
    INHERITED.set(Some(Inherited { unclaimed, ..Inherited::default() }));
}

/// `process` is the one behind a pidfd.
pub fn claim(number: RawFd, process: Option<Pid>) -> Result<OwnedFd> {
    INHERITED.with_borrow_mut(|inherited| {
        let Some(inherited) = inherited else {
            return Ok(io::stdin().as_fd().try_clone_to_owned()?);
        };
        inherited.claimed_processes.extend(process);
        let Some(fd) = inherited.unclaimed.remove(&number) else {
            fail!("its descriptor {number} is not open");
        };
        Ok(fd)
    })
}

/// Claims those that are `wanted`.
pub fn pick(mut wanted: impl FnMut(&OwnedFd) -> bool) -> Vec<OwnedFd> {
    INHERITED.with_borrow_mut(|inherited| {
        let Some(inherited) = inherited else { return Vec::new() };
        inherited.unclaimed.extract_if(.., |_, fd| wanted(fd)).map(|(_, fd)| fd).collect()
    })
}

/// Kills the helpers whose work will be done again, and returns them. They die with their parent,
/// but a server that has become the keeper is still that.
pub fn kill_helpers() -> Vec<Pidfd> {
    INHERITED.with_borrow_mut(|inherited| {
        let Some(Inherited { unclaimed, claimed_processes }) = inherited else { return Vec::new() };
        let mut killed = Vec::new();
        for number in unclaimed.keys().copied().collect::<Vec<_>>() {
            if let Some(pid) = process_behind(number)
                && !claimed_processes.contains(&pid)
                && !ends_by_itself(pid)
                && let Some(fd) = unclaimed.remove(&number)
            {
                killed.push(Pidfd::from_parts(pid, fd));
            }
        }
        for helper in &killed {
            helper.kill_group();
        }
        killed
    })
}

/// Sockets go last: a copier leaves when its channel closes, and must outlast our copy of its pipes.
pub fn close() {
    drop(pick(|fd| getsockopt(fd, sockopt::SockType).is_err()));
    drop(pick(|_| true));
}

fn process_behind(pidfd: RawFd) -> Option<Pid> {
    let info = fs::read_to_string(format!("/proc/self/fdinfo/{pidfd}")).ok()?;
    let pid = info.lines().find_map(|line| line.strip_prefix("Pid:"))?.trim().parse().ok()?;
    (pid > 0).then(|| Pid::from_raw(pid))
}

/// These may have work to finish.
fn ends_by_itself(helper: Pid) -> bool {
    let name = fs::read(format!("/proc/{helper}/comm")).unwrap_or_default();
    [names::COPIER, names::FILE_LOGGER, names::SWEEPER]
        .iter()
        .any(|it| it.to_bytes() == name.trim_ascii_end())
}
