//! A child that runs in its parent's memory, on its parent's stack, while the parent sleeps.
//!
//! To the memory that is a function call. Descriptors, namespaces and all else are the child's own,
//! so it must leave no descriptor in a value of the parent's. No page table is copied, and no page
//! faults again: `docs/performance.md` has what that saves. glibc's `vfork` cannot start a child in
//! a cgroup, and so this needs assembly. Other architectures fork.

use std::arch::asm;
use std::sync::atomic::Ordering::SeqCst;

use nix::errno::Errno;
use nix::unistd::Pid;

use super::{Forked, IS_LENT, require_one_thread};

type Body<'a> = &'a dyn Fn(&Forked) -> i32;

pub(super) fn clone(args: &libc::clone_args, body: Body) -> nix::Result<Pid> {
    require_one_thread()?;
    let flags = args.flags | (libc::CLONE_VM | libc::CLONE_VFORK) as u64;
    let args = libc::clone_args { flags, ..*args };
    let result: i64;
    IS_LENT.store(true, SeqCst);
    // SAFETY: `args` and what it points to outlive the call. The parent's one thread sleeps until the
    // child is done with the memory. The child only calls downwards, from a stack pointer that `asm!`
    // has aligned and below which it keeps nothing, and never returns to the parent's frames.
    unsafe {
        asm!(
            "syscall",
            "test rax, rax",
            "jnz 2f",
            "mov rdi, rdx",
            "call {run}",
            "2:",
            run = sym run,
            inlateout("rax") libc::SYS_clone3 => result,
            in("rdi") &args,
            in("rsi") size_of_val(&args),
            in("rdx") &body,
            lateout("rcx") _,
            lateout("r11") _,
        );
    }
    let was_interrupted = IS_LENT.swap(false, SeqCst);
    if result < 0 {
        return Err(Errno::from_raw(-result as i32));
    }
    if was_interrupted {
        // The child was killed, perhaps inside malloc. So the parent goes as if it had been too.
        Forked(()).exit(128 + libc::SIGKILL);
    }
    Ok(Pid::from_raw(result as i32))
}

extern "C" fn run(body: &Body) -> ! {
    Forked(()).exit(body(&Forked(())))
}
