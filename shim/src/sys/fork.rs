//! Forking, and executing a program.

use std::ffi::{CString, c_char};
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::ptr;

use nix::errno::Errno;
use nix::sched::{CloneFlags, unshare};
use nix::sys::signal::{SIGKILL, SigSet};
use nix::unistd::Pid;

use super::pidfd::Pidfd;
use super::{check, new_fd};

const CLONE_CLEAR_SIGHAND: u64 = 1 << 32;
const CLONE_INTO_CGROUP: u64 = 1 << 33;

#[derive(Default, Clone, Copy)]
pub struct ForkOptions<'a> {
    /// The cgroup v2 directory that the child starts in.
    pub cgroup: Option<BorrowedFd<'a>>,
    /// Makes it a child of the caller's parent.
    pub sibling: bool,
}

/// Proof of being in a child of [`fork`], which never returns to the frames that own its inherited
/// descriptors. That is what makes closing and replacing them sound.
pub struct Forked(());

/// Runs `body` in a new process, which exits with its result. It fails if the caller has threads.
///
/// `body` is only borrowed, so the child drops nothing that it inherited: dropping a tokio socket
/// there would take it out of the epoll set that the parent shares.
pub fn fork(options: ForkOptions, body: &dyn Fn(&Forked) -> i32) -> nix::Result<Pidfd> {
    let mut pidfd: RawFd = -1;
    let mut args = clone_args(libc::CLONE_PIDFD as u64 | CLONE_CLEAR_SIGHAND);
    args.pidfd = &raw mut pidfd as u64;
    if let Some(cgroup) = options.cgroup {
        args.flags |= CLONE_INTO_CGROUP;
        args.cgroup = cgroup.as_raw_fd() as u64;
    }
    if options.sibling {
        // A sibling takes the caller's exit signal, and the kernel refuses another.
        args.flags |= libc::CLONE_PARENT as u64;
        args.exit_signal = 0;
    }
    let pid = clone(&args, body)?;
    // SAFETY: CLONE_PIDFD has stored a new descriptor.
    Ok(Pidfd::from_parts(pid, unsafe { new_fd(pidfd) }?))
}

/// The same, with one table of descriptors for both processes. From then on the caller must use
/// only [`Fixed`](super::table::Fixed) ones, until the child has ended.
pub fn fork_sharing_descriptors(body: &dyn Fn(&Forked) -> i32) -> nix::Result<Pid> {
    clone(&clone_args(libc::CLONE_FILES as u64), body)
}

fn clone_args(flags: u64) -> libc::clone_args {
    // SAFETY: the structure holds only integers, and zero turns each feature off.
    libc::clone_args { flags, exit_signal: libc::SIGCHLD as u64, ..unsafe { std::mem::zeroed() } }
}

fn clone(args: &libc::clone_args, body: &dyn Fn(&Forked) -> i32) -> nix::Result<Pid> {
    // With this flag it changes nothing, and fails if there is another thread.
    unshare(CloneFlags::CLONE_THREAD)?;
    // SAFETY: `args` and what it points to outlive the call. Without CLONE_VM the child runs on its
    // own copy of memory, and with one thread in the caller no lock in that copy is held.
    match Errno::result(unsafe { libc::syscall(libc::SYS_clone3, args, size_of_val(args)) })? {
        0 => Forked(()).exit(body(&Forked(()))),
        pid => Ok(Pid::from_raw(pid as i32)),
    }
}

impl Forked {
    pub fn exit(&self, code: i32) -> ! {
        // SAFETY: _exit runs no destructor or handler, so it touches no inherited state.
        unsafe { libc::_exit(code) }
    }

    /// Closes everything but the standard streams and `keep`.
    pub fn close_all_except(&self, keep: &[BorrowedFd]) -> nix::Result<()> {
        let mut keep: Vec<_> =
            keep.iter().map(|fd| fd.as_raw_fd().max(2) as u32).chain([2]).collect();
        keep.sort_unstable();
        let mut last = u32::MAX;
        for kept in keep.into_iter().rev() {
            if kept < last {
                // SAFETY: see `Forked`: the owners of these descriptors never run again.
                check(unsafe { libc::syscall(libc::SYS_close_range, kept + 1, last, 0) })?;
            }
            last = kept - 1;
        }
        Ok(())
    }

    /// Makes `fds` descriptors 3, 4 and so on, for a program about to be executed.
    pub fn hand_down(&self, fds: &[BorrowedFd]) -> nix::Result<()> {
        let end = 3 + fds.len() as RawFd;
        let moved = fds.iter().map(|fd| super::io::duplicate_from(*fd, end));
        for (fd, number) in moved.collect::<nix::Result<Vec<_>>>()?.iter().zip(3..) {
            // SAFETY: see `Forked`: the owner of the replaced descriptor never runs again.
            check(unsafe { libc::dup2(fd.as_raw_fd(), number) })?;
        }
        Ok(())
    }

    /// Undoes what survives even execve: ignored and blocked signals.
    pub fn reset_signals(&self) -> nix::Result<()> {
        let default_action = [0_u64; 4];
        for signal in (1..=64).filter(|signal| ![libc::SIGKILL, libc::SIGSTOP].contains(signal)) {
            // SAFETY: 32 zero bytes are the kernel's sigaction for SIG_DFL, so no code is
            // installed. libc's wrapper would refuse the two signals that it keeps for itself.
            check(unsafe {
                libc::syscall(libc::SYS_rt_sigaction, signal, &default_action, ptr::null::<u8>(), 8)
            })?;
        }
        SigSet::empty().thread_set_mask()
    }
}

/// The arguments of an `execve`, laid out beforehand. Under a seccomp profile or a low RLIMIT_AS,
/// the memory for that may no longer be had.
pub struct Executable {
    pub path: CString,
    /// The arguments and the environment, each with its array of pointers.
    lists: [(Vec<CString>, Vec<*const c_char>); 2],
}

impl Executable {
    pub fn new(path: CString, args: Vec<CString>, env: Vec<CString>) -> Self {
        let with_pointers = |list: Vec<CString>| {
            let pointers = list.iter().map(|text| text.as_ptr()).chain([ptr::null()]).collect();
            (list, pointers)
        };
        Self { path, lists: [args, env].map(with_pointers) }
    }

    /// Returns only if it fails.
    pub fn execute(&self) -> Errno {
        let [(_, args), (_, env)] = &self.lists;
        // SAFETY: both arrays end in null, and point to strings that `self` owns and never changes.
        unsafe { libc::execve(self.path.as_ptr(), args.as_ptr(), env.as_ptr()) };
        Errno::last()
    }
}

/// Has the kernel kill the program when the process that starts it dies.
pub fn tie_to_parent(command: &mut Command) -> &mut Command {
    // SAFETY: the closure makes one system call and neither allocates nor locks.
    unsafe { command.pre_exec(|| Ok(nix::sys::prctl::set_pdeathsig(SIGKILL)?)) }
}
