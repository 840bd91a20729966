//! The attributes that a process sets on itself.

use std::ptr;

use runtime_spec::tuning::{BitSet, MemoryPolicy, Scheduler};

use super::check;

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

/// Keeps malloc from giving each thread a heap of its own. It must come before the first thread.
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
