//! The numbers of system calls, as of Linux 7.0.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{LazyLock, OnceLock};

use syscalls::{aarch64, arm, x86, x86_64};

/// A way into an x86-64 or arm64 kernel.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Abi {
    X86_64,
    X32,
    X86,
    Aarch64,
    Arm,
}

type Table = HashMap<&'static str, u32>;

/// x32 shares x86-64's architecture, and sets this bit in its numbers.
pub const X32_BIT: u32 = 1 << 30;

/// Newer than the crate's tables. New calls have one number on every architecture.
const NEWEST: &[(&str, u32)] = &[("listns", 470), ("rseq_slice_yield", 471)];

/// The numbers that the next calls will get. x32's own follow them.
pub const UNKNOWN: Range<u32> = NEWEST[NEWEST.len() - 1].1 + 1..512;

/// x32's own versions of these calls are numbered from 512, in this order.
const X32_OWN: &str = "rt_sigaction rt_sigreturn ioctl readv writev recvfrom sendmsg recvmsg \
    execve ptrace rt_sigpending rt_sigtimedwait rt_sigqueueinfo sigaltstack timer_create \
    mq_notify kexec_load waitid set_robust_list get_robust_list vmsplice move_pages preadv \
    pwritev rt_tgsigqueueinfo recvmmsg sendmmsg process_vm_readv process_vm_writev setsockopt \
    getsockopt io_setup io_submit execveat preadv2 pwritev2";

/// 32-bit ARM's private calls, in order.
const ARM_OWN: &str = "breakpoint cacheflush usr26 usr32 set_tls get_tls";

/// 32-bit x86 also reaches these through `socketcall` and `ipc`, by a first argument of 1, 2 and
/// so on. A dash holds the place of a number that is not used.
const MULTIPLEXED: [(&str, &str); 2] = [
    (
        "socketcall",
        "socket bind connect listen accept getsockname getpeername socketpair send recv sendto \
         recvfrom shutdown setsockopt getsockopt sendmsg recvmsg accept4 recvmmsg sendmmsg",
    ),
    (
        "ipc",
        "semop semget semctl semtimedop - - - - - - msgsnd msgrcv msgget msgctl - - - - - - \
         shmat shmdt shmget shmctl",
    ),
];

impl Abi {
    pub const NATIVE: Self =
        if cfg!(target_arch = "aarch64") { Self::Aarch64 } else { Self::X86_64 };

    pub const NAMED: &[(&str, Self)] = &[
        ("SCMP_ARCH_AARCH64", Self::Aarch64),
        ("SCMP_ARCH_ARM", Self::Arm),
        ("SCMP_ARCH_X32", Self::X32),
        ("SCMP_ARCH_X86", Self::X86),
        ("SCMP_ARCH_X86_64", Self::X86_64),
    ];

    /// The kernel's `AUDIT_ARCH_*`.
    pub fn architecture(self) -> u32 {
        match self {
            Self::X86_64 | Self::X32 => 0xc000_003e,
            Self::X86 => 0x4000_0003,
            Self::Aarch64 => 0xc000_00b7,
            Self::Arm => 0x4000_0028,
        }
    }

    pub(super) fn has_wide_arguments(self) -> bool {
        matches!(self, Self::X86_64 | Self::Aarch64)
    }

    pub(super) fn first_number(self) -> u32 {
        if self == Self::X32 { X32_BIT } else { 0 }
    }

    /// `None` if this ABI has no such call.
    pub fn number(self, name: &str) -> Option<u32> {
        // The crate's own search by name is linear, and a usual profile makes a thousand.
        static TABLES: [OnceLock<Table>; Abi::NAMED.len()] = [const { OnceLock::new() }; _];
        let own = TABLES[self as usize].get_or_init(|| self.table()).get(name).copied();
        match self {
            Self::X32 => own.or_else(|| Self::X86_64.number(name)).map(|number| number | X32_BIT),
            _ => own,
        }
    }

    /// x32's holds only what differs from x86-64's.
    fn table(self) -> Table {
        macro_rules! listed {
            ($architecture:ident) => {{
                use $architecture::Sysno;
                let mut table = Table::with_capacity(Sysno::count());
                // The crate's `iter` stops short of the last call.
                let calls = Sysno::iter().chain([Sysno::last()]);
                table.extend(calls.map(|call| (call.name(), call.id() as u32)));
                table
            }};
        }
        let (mut table, alias) = match self {
            Self::X32 => return X32_OWN.split(' ').zip(512..).collect(),
            Self::X86_64 => (listed!(x86_64), None),
            Self::X86 => (listed!(x86), Some(("break", x86::Sysno::r#break.id()))),
            Self::Aarch64 => (listed!(aarch64), Some(("newfstatat", aarch64::Sysno::fstatat.id()))),
            Self::Arm => {
                (listed!(arm), Some(("sync_file_range2", arm::Sysno::arm_sync_file_range.id())))
            }
        };
        table.extend(alias.map(|(name, number)| (name, number as u32)));
        table.extend(NEWEST.iter().copied());
        if self == Self::Arm {
            table.extend(ARM_OWN.split(' ').zip(0xf_0001..));
        }
        table
    }

    /// The other way to make a call: the number of its multiplexer, and that one's first argument.
    pub(super) fn multiplexed(self, name: &str) -> Option<(u32, u32)> {
        static TABLE: LazyLock<HashMap<&str, (&str, u32)>> = LazyLock::new(|| {
            let mut table = HashMap::new();
            for (multiplexer, calls) in MULTIPLEXED {
                table.extend(calls.split(' ').zip((1..).map(|first| (multiplexer, first))));
            }
            table
        });
        if self != Self::X86 {
            return None;
        }
        let (multiplexer, selector) = TABLE.get(name)?;
        Some((self.number(multiplexer)?, *selector))
    }
}

pub(super) fn is_known(name: &str) -> bool {
    // Profiles are written for every architecture at once.
    let is_foreign = name.starts_with("riscv_") || name.starts_with("s390_");
    is_foreign || Abi::NAMED.iter().rev().any(|(_, abi)| abi.number(name).is_some())
}
