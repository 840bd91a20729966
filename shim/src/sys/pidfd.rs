//! A handle on one process, which a recycled pid can never redirect.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::ptr;

use nix::errno::Errno;
use nix::unistd::Pid;

use super::{check, new_fd};

#[derive(Debug)]
pub struct Pidfd {
    pub pid: Pid,
    fd: OwnedFd,
}

impl Pidfd {
    pub fn from_parts(pid: Pid, fd: OwnedFd) -> Self {
        Self { pid, fd }
    }

    pub fn open(pid: Pid) -> nix::Result<Self> {
        // SAFETY: the call takes no pointer and returns a new descriptor.
        let fd = unsafe { new_fd(libc::syscall(libc::SYS_pidfd_open, pid.as_raw(), 0)) }?;
        Ok(Self { pid, fd })
    }

    /// Takes a number, as nix's `Signal` has no real-time signals.
    pub fn signal(&self, signal: i32) -> nix::Result<()> {
        let (fd, info) = (self.fd.as_raw_fd(), ptr::null::<libc::siginfo_t>());
        // SAFETY: the only pointer is null, which asks for the same siginfo as kill(2) sends.
        check(unsafe { libc::syscall(libc::SYS_pidfd_send_signal, fd, signal, info, 0) })
    }

    /// Whether the pid is still this process's, be it only as a zombie.
    pub fn is_unreaped(&self) -> bool {
        self.signal(0).is_ok()
    }

    /// Kills the process and the group that it leads. For its parent, the pid stays taken between
    /// the two signals. For anyone else, pids would have to go all the way round in that instant.
    pub fn kill_group(&self) {
        if self.signal(libc::SIGKILL).is_ok() {
            let _ = nix::sys::signal::killpg(self.pid, nix::sys::signal::SIGKILL);
        }
    }

    /// The exit status of a process that another has reaped. `None` before Linux 6.15.
    pub fn status_once_reaped(&self) -> Option<u32> {
        // SAFETY: the structure holds only integers.
        let mut info: libc::pidfd_info = unsafe { std::mem::zeroed() };
        info.mask = libc::PIDFD_INFO_EXIT.into();
        // SAFETY: the request bears the size of the structure, and the kernel writes no more.
        check(unsafe { libc::ioctl(self.fd.as_raw_fd(), libc::PIDFD_GET_INFO, &mut info) }).ok()?;
        let status = match info.exit_code {
            code if libc::WIFEXITED(code) => libc::WEXITSTATUS(code),
            code => 128 + libc::WTERMSIG(code),
        };
        (info.mask & u64::from(libc::PIDFD_INFO_EXIT) != 0).then_some(status.unsigned_abs())
    }

    /// Copies one of the process's descriptors.
    pub fn get_fd(&self, theirs: RawFd) -> nix::Result<OwnedFd> {
        // SAFETY: the call takes no pointer and returns a new descriptor.
        unsafe { new_fd(libc::syscall(libc::SYS_pidfd_getfd, self.fd.as_raw_fd(), theirs, 0)) }
    }

    /// Waits for this child to end, and returns its exit status.
    pub fn reap(&self) -> nix::Result<u32> {
        let ended = wait(libc::P_PIDFD, self.fd.as_raw_fd() as libc::id_t, 0)?;
        ended.map(|(_, status)| status).ok_or(Errno::ECHILD)
    }
}

impl AsFd for Pidfd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

/// Reaps one ended child, if there is one.
pub fn reap_any() -> Option<(Pid, u32)> {
    wait(libc::P_ALL, 0, libc::WNOHANG).ok()?
}

/// A child that has ended, `which` if that is given. It stays a zombie until it is [reaped](reap).
pub fn look_for_ended(which: Option<Pid>) -> Option<(Pid, u32)> {
    let (kind, id) = which.map_or((libc::P_ALL, 0), |pid| (libc::P_PID, pid.as_raw() as _));
    wait(kind, id, libc::WNOHANG | libc::WNOWAIT).ok()?
}

pub fn reap(ended: Pid) {
    let _ = wait(libc::P_PID, ended.as_raw() as _, libc::WNOHANG);
}

/// The status is the exit code, or 128 plus the signal. nix's own `waitid` would reap a child that
/// a real-time signal killed and then return an error in place of its status.
fn wait(kind: libc::idtype_t, id: libc::id_t, flags: i32) -> nix::Result<Option<(Pid, u32)>> {
    // SAFETY: siginfo_t is plain data, valid when zeroed. waitid writes only into it, and either
    // leaves it zeroed or fills it for SIGCHLD, whose members are the two that are read.
    let (pid, code, status) = unsafe {
        let mut info: libc::siginfo_t = std::mem::zeroed();
        check(libc::waitid(kind, id, &mut info, libc::WEXITED | libc::__WALL | flags))?;
        (info.si_pid(), info.si_code, info.si_status() as u32)
    };
    let status = if code == libc::CLD_EXITED { status } else { 128 + status };
    Ok((pid != 0).then_some((Pid::from_raw(pid), status)))
}
