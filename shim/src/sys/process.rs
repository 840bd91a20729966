//! Forking, and the attributes that a process sets on itself.

use std::ffi::{CString, c_char};
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use nix::errno::Errno;
use nix::sched::{CloneFlags, unshare};
use nix::sys::signal::{SIGKILL, SigSet};
use nix::unistd::Pid;
use runtime_spec::tuning::{BitSet, MemoryPolicy, Scheduler};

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
    /// Lends it the caller's memory instead of a copy, [as `vfork` does](super::vfork). The caller
    /// then sleeps until the child has ended or has executed a program.
    pub borrows_memory: bool,
}

/// Proof of being in a child of [`fork`], which never returns to the frames that own its inherited
/// descriptors. That is what makes closing and replacing them sound.
pub struct Forked(pub(super) ());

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
    #[cfg(target_arch = "x86_64")]
    let clone = if options.borrows_memory { super::vfork::clone } else { clone };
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
    require_one_thread()?;
    // SAFETY: `args` and what it points to outlive the call. Without CLONE_VM the child runs on its
    // own copy of memory, and with one thread in the caller no lock in that copy is held.
    match Errno::result(unsafe { libc::syscall(libc::SYS_clone3, args, size_of_val(args)) })? {
        0 => Forked(()).exit(body(&Forked(()))),
        pid => Ok(Pid::from_raw(pid as i32)),
    }
}

/// With this flag, `unshare` changes nothing, and fails if there is another thread.
pub(super) fn require_one_thread() -> nix::Result<()> {
    unshare(CloneFlags::CLONE_THREAD)
}

/// Set while a child that has borrowed this memory may be halfway through changing it.
pub(super) static IS_LENT: AtomicBool = AtomicBool::new(false);

impl Forked {
    pub fn exit(&self, code: i32) -> ! {
        IS_LENT.store(false, SeqCst);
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
        let was_lent = IS_LENT.swap(false, SeqCst);
        // SAFETY: both arrays end in null, and point to strings that `self` owns and never changes.
        unsafe { libc::execve(self.path.as_ptr(), args.as_ptr(), env.as_ptr()) };
        IS_LENT.store(was_lent, SeqCst);
        Errno::last()
    }
}

/// Has the kernel kill the program when the process that starts it dies.
pub fn tie_to_parent(command: &mut Command) -> &mut Command {
    // SAFETY: the closure makes one system call and neither allocates nor locks.
    unsafe { command.pre_exec(|| Ok(nix::sys::prctl::set_pdeathsig(SIGKILL)?)) }
}

/// Sets a resource limit if `new` is given, and returns the old one: soft, then hard.
pub fn rlimit(resource: u32, new: Option<[u64; 2]>) -> nix::Result<[u64; 2]> {
    let mut old = [0; 2];
    let new = new.as_ref().map_or(ptr::null(), ptr::from_ref);
    // SAFETY: rlimit64 is two u64, as both arrays are, and `new` may be null.
    check(unsafe { libc::syscall(libc::SYS_prlimit64, 0, resource, new, &mut old) })?;
    Ok(old)
}

/// nix's `CpuSet` stops at 1024 CPUs.
pub fn set_affinity(cpus: &BitSet) -> nix::Result<()> {
    let words = cpus.words();
    // SAFETY: the kernel reads at most the given number of bytes, which is the slice's size.
    check(unsafe {
        libc::syscall(libc::SYS_sched_setaffinity, 0, size_of_val(words), words.as_ptr())
    })
}

pub fn set_memory_policy(policy: &MemoryPolicy) -> nix::Result<()> {
    let words = policy.nodes.words();
    let bits = words.len() * 64 + 1;
    // SAFETY: the kernel reads one bit fewer than it is told, which is exactly the slice.
    check(unsafe { libc::syscall(libc::SYS_set_mempolicy, policy.mode, words.as_ptr(), bits) })
}

pub fn set_scheduler(scheduler: &Scheduler) -> nix::Result<()> {
    /// With the utilisation clamps, which two of the flags make the kernel read.
    #[repr(C)]
    struct Attributes(libc::sched_attr, [u32; 2]);
    let base = libc::sched_attr {
        size: size_of::<Attributes>() as u32,
        sched_policy: scheduler.policy,
        sched_flags: scheduler.flags.into(),
        sched_nice: scheduler.nice,
        sched_priority: scheduler.priority,
        sched_runtime: scheduler.runtime,
        sched_deadline: scheduler.deadline,
        sched_period: scheduler.period,
    };
    let mut attributes = Attributes(base, [0; 2]);
    // SAFETY: the kernel reads `size` bytes, and may write back into `size` alone.
    check(unsafe { libc::syscall(libc::SYS_sched_setattr, 0, &mut attributes, 0) })
}

pub fn set_io_priority(priority: u16) -> nix::Result<()> {
    const WHO_PROCESS: i32 = 1;
    // SAFETY: the call takes no pointer.
    check(unsafe { libc::syscall(libc::SYS_ioprio_set, WHO_PROCESS, 0, i32::from(priority)) })
}

pub fn set_personality(domain: u32) -> nix::Result<()> {
    // SAFETY: the call takes no pointer, and both domains leave the memory layout alone.
    check(unsafe { libc::personality(domain.into()) })
}

/// Keeps this process and its descendants from sharing a core with any other.
pub fn create_core_scheduling_cookie() -> nix::Result<()> {
    let (create, scope) = (libc::PR_SCHED_CORE_CREATE, libc::PR_SCHED_CORE_SCOPE_THREAD_GROUP);
    // SAFETY: with PR_SCHED_CORE_CREATE no argument is a pointer.
    check(unsafe { libc::prctl(libc::PR_SCHED_CORE, create as u64, 0_u64, scope as u64, 0_u64) })
}

/// Gives freed heap back to the kernel.
pub fn trim_heap() {
    // SAFETY: it releases only memory that is already free.
    unsafe { libc::malloc_trim(0) };
}

/// Keeps malloc from mapping a heap for each thread. It must come before the first thread.
pub fn share_heap_among_threads() {
    // SAFETY: it only sets a number, and no other thread is there to read it.
    unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
}

pub fn set_domainname(name: &str) -> nix::Result<()> {
    // SAFETY: the name is given with its length.
    check(unsafe { libc::setdomainname(name.as_ptr().cast(), name.len()) })
}

/// Whether the working directory lies below the root. libc's `getcwd` would hide the kernel's "no"
/// and walk up by itself, stopping at any other mount of the root's inode.
pub fn is_below_root() -> nix::Result<bool> {
    let mut path = [0_u8; libc::PATH_MAX as usize];
    // SAFETY: the kernel writes at most the given number of bytes, which is the buffer's size.
    check(unsafe { libc::syscall(libc::SYS_getcwd, path.as_mut_ptr(), path.len()) })?;
    Ok(path[0] == b'/')
}
