//! Scheduler, I/O priority, CPU affinity, personality and memory policy, as the kernel takes them.

use serde::{Deserialize, Serialize};

use crate::error::{Result, invalid, look_up, look_up_flags};

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Scheduler {
    pub policy: u32,
    pub flags: u32,
    pub nice: i32,
    pub priority: u32,
    pub runtime: u64,
    pub deadline: u64,
    pub period: u64,
}

#[derive(Deserialize, Default)]
#[serde(default)]
pub(crate) struct SchedulerConfig {
    policy: String,
    flags: Vec<String>,
    nice: i32,
    priority: u32,
    runtime: u64,
    deadline: u64,
    period: u64,
}

impl Scheduler {
    pub(crate) fn new(config: SchedulerConfig) -> Result<Self> {
        const POLICIES: &[(&str, u32)] = &[
            ("SCHED_OTHER", 0),
            ("SCHED_FIFO", 1),
            ("SCHED_RR", 2),
            ("SCHED_BATCH", 3),
            ("SCHED_IDLE", 5),
            ("SCHED_DEADLINE", 6),
        ];
        const FLAGS: &[(&str, u32)] = &[
            ("SCHED_FLAG_RESET_ON_FORK", 0x01),
            ("SCHED_FLAG_RECLAIM", 0x02),
            ("SCHED_FLAG_DL_OVERRUN", 0x04),
            ("SCHED_FLAG_KEEP_POLICY", 0x08),
            ("SCHED_FLAG_KEEP_PARAMS", 0x10),
            ("SCHED_FLAG_UTIL_CLAMP_MIN", 0x20),
            ("SCHED_FLAG_UTIL_CLAMP_MAX", 0x40),
        ];
        let SchedulerConfig { policy, flags, nice, priority, runtime, deadline, period } = config;
        if matches!(&*policy, "SCHED_OTHER" | "SCHED_BATCH") && !(-20..=19).contains(&nice) {
            return Err(invalid("process.scheduler.nice", "must be between -20 and 19"));
        }
        let policy = look_up("process.scheduler.policy", POLICIES, &policy)?;
        let flags = look_up_flags("process.scheduler.flags", FLAGS, &flags)?;
        Ok(Self { policy, flags, nice, priority, runtime, deadline, period })
    }
}

#[derive(Deserialize, Default)]
#[serde(default)]
pub(crate) struct IoPriorityConfig {
    class: String,
    priority: u16,
}

pub(crate) fn io_priority(config: IoPriorityConfig) -> Result<u16> {
    const CLASSES: &[(&str, u16)] =
        &[("IOPRIO_CLASS_RT", 1), ("IOPRIO_CLASS_BE", 2), ("IOPRIO_CLASS_IDLE", 3)];
    if config.priority > 7 {
        return Err(invalid("process.ioPriority.priority", "must be between 0 and 7"));
    }
    Ok(look_up("process.ioPriority.class", CLASSES, &config.class)? << 13 | config.priority)
}

/// The CPUs an exec runs on before and after it enters the cgroup.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Affinity {
    pub initial: Option<BitSet>,
    pub r#final: Option<BitSet>,
}

#[derive(Deserialize, Default)]
#[serde(default)]
pub(crate) struct AffinityConfig {
    initial: String,
    r#final: String,
}

impl Affinity {
    pub(crate) fn new(config: AffinityConfig) -> Result<Self> {
        let set = |list: &str| {
            (!list.is_empty()).then(|| BitSet::new("process.execCPUAffinity", list)).transpose()
        };
        Ok(Self { initial: set(&config.initial)?, r#final: set(&config.r#final)? })
    }

    pub fn is_set(&self) -> bool {
        self.initial.is_some() || self.r#final.is_some()
    }
}

#[derive(Deserialize, Default)]
#[serde(default)]
pub(crate) struct PersonalityConfig {
    domain: String,
    pub flags: Vec<String>,
}

pub(crate) fn personality(config: PersonalityConfig) -> Result<u32> {
    look_up("linux.personality.domain", &[("LINUX", 0), ("LINUX32", 8)], &config.domain)
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct MemoryPolicy {
    /// The mode together with its flags.
    pub mode: u32,
    pub nodes: BitSet,
}

#[derive(Deserialize, Default)]
#[serde(default)]
pub(crate) struct MemoryPolicyConfig {
    mode: String,
    nodes: String,
    flags: Vec<String>,
}

pub(crate) const MEMORY_MODES: &[(&str, u32)] = &[
    ("MPOL_DEFAULT", 0),
    ("MPOL_PREFERRED", 1),
    ("MPOL_BIND", 2),
    ("MPOL_INTERLEAVE", 3),
    ("MPOL_LOCAL", 4),
    ("MPOL_PREFERRED_MANY", 5),
    ("MPOL_WEIGHTED_INTERLEAVE", 6),
];

pub(crate) const MEMORY_FLAGS: &[(&str, u32)] = &[
    ("MPOL_F_NUMA_BALANCING", 1 << 13),
    ("MPOL_F_RELATIVE_NODES", 1 << 14),
    ("MPOL_F_STATIC_NODES", 1 << 15),
];

impl MemoryPolicy {
    pub(crate) fn new(config: MemoryPolicyConfig) -> Result<Self> {
        Ok(Self {
            mode: look_up("linux.memoryPolicy.mode", MEMORY_MODES, &config.mode)?
                | look_up_flags("linux.memoryPolicy.flags", MEMORY_FLAGS, &config.flags)?,
            nodes: BitSet::new("linux.memoryPolicy.nodes", &config.nodes)?,
        })
    }
}

/// A set of CPUs or memory nodes, in the kernel's layout.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct BitSet(Vec<u64>);

impl BitSet {
    /// The most CPUs that Linux can be built for.
    const CAPACITY: usize = 8192;

    pub fn full() -> Self {
        Self(vec![u64::MAX; Self::CAPACITY / 64])
    }

    /// Reads a list such as `0-3,7`.
    pub fn new(field: &str, list: &str) -> Result<Self> {
        let number = |text: &str| text.trim().parse().ok().filter(|n| *n < Self::CAPACITY);
        let mut words = Vec::new();
        for range in list.split(',').filter(|range| !range.trim().is_empty()) {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let bounds = number(first).zip(number(last)).filter(|(first, last)| first <= last);
            let (first, last): (usize, usize) = bounds.ok_or_else(|| {
                let limit = Self::CAPACITY;
                invalid(field, format_args!("{range:?} is not a number or range below {limit}"))
            })?;
            words.resize(words.len().max(last / 64 + 1), 0);
            (first..=last).for_each(|bit| words[bit / 64] |= 1 << (bit % 64));
        }
        Ok(Self(words))
    }

    pub fn words(&self) -> &[u64] {
        &self.0
    }
}
