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

    /// Kills a child and the process group that it leads. Only its parent may call this: no one
    /// else can know that the pid stays taken between the check and the signal.
    pub fn kill_group(&self) {
        if self.signal(libc::SIGKILL).is_ok() {
            let _ = nix::sys::signal::killpg(self.pid, nix::sys::signal::SIGKILL);
        }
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
