use std::str::FromStr;

use containerd_shim_protos::cgroups_v2::metrics::{
    CPUStat, HugeTlbStat, IOEntry, IOStat, MemoryEvents, MemoryStat, Metrics, PSIData, PSIStats,
    PidsStat,
};
use protobuf::MessageField;

use super::{Files, device_numbers, number};
use crate::cgroup::keyed;

pub(super) fn collect(cgroup: &Files) -> Metrics {
    let pids = PidsStat {
        current: number(cgroup, "pids.current"),
        limit: number(cgroup, "pids.max"),
        ..Default::default()
    };
    let cpu = CPUStat {
        psi: pressure(cgroup, "cpu.pressure"),
        ..from_lines!(
            cgroup.read("cpu.stat"),
            CPUStat {
                usage_usec,
                user_usec,
                system_usec,
                nr_periods,
                nr_throttled,
                throttled_usec,
                nr_bursts,
                burst_usec,
            }
        )
    };
    let io = IOStat {
        usage: cgroup.read("io.stat").lines().filter_map(io_entry).collect(),
        psi: pressure(cgroup, "io.pressure"),
        ..Default::default()
    };
    let events = from_lines!(
        cgroup.read("memory.events"),
        MemoryEvents { low, high, max, oom, oom_kill, oom_group_kill }
    );
    Metrics {
        pids: Some(pids).into(),
        cpu: Some(cpu).into(),
        memory: Some(memory(cgroup)).into(),
        memory_events: Some(events).into(),
        io: Some(io).into(),
        hugetlb: cgroup.page_sizes.iter().map(|size| huge_pages(cgroup, size)).collect(),
        ..Default::default()
    }
}

fn memory(cgroup: &Files) -> MemoryStat {
    MemoryStat {
        usage: number(cgroup, "memory.current"),
        usage_limit: number(cgroup, "memory.max"),
        max_usage: number(cgroup, "memory.peak"),
        swap_usage: number(cgroup, "memory.swap.current"),
        swap_limit: number(cgroup, "memory.swap.max"),
        swap_max_usage: number(cgroup, "memory.swap.peak"),
        psi: pressure(cgroup, "memory.pressure"),
        ..from_lines!(
            cgroup.read("memory.stat"),
            MemoryStat {
                anon,
                file,
                kernel_stack,
                slab,
                sock,
                shmem,
                file_mapped,
                file_dirty,
                file_writeback,
                anon_thp,
                inactive_anon,
                active_anon,
                inactive_file,
                active_file,
                unevictable,
                slab_reclaimable,
                slab_unreclaimable,
                pgfault,
                pgmajfault,
                workingset_refault,
                workingset_activate,
                workingset_nodereclaim,
                pgrefill,
                pgscan,
                pgsteal,
                pgactivate,
                pgdeactivate,
                pglazyfree,
                pglazyfreed,
                thp_fault_alloc,
                thp_collapse_alloc,
            }
        )
    }
}

fn io_entry(line: &str) -> Option<IOEntry> {
    let (major, minor) = device_numbers(line.split(' ').next()?)?;
    let [rbytes, wbytes, rios, wios] =
        ["rbytes", "wbytes", "rios", "wios"].map(|key| value(line, key));
    Some(IOEntry { major, minor, rbytes, wbytes, rios, wios, ..Default::default() })
}

fn pressure(cgroup: &Files, file: &str) -> MessageField<PSIStats> {
    let text = cgroup.read(file);
    let data = |kind| {
        let line = text.lines().find(|line| line.starts_with(kind))?;
        let [avg10, avg60, avg300] = ["avg10", "avg60", "avg300"].map(|key| value(line, key));
        Some(PSIData { avg10, avg60, avg300, total: value(line, "total"), ..Default::default() })
    };
    let stats =
        PSIStats { some: data("some").into(), full: data("full").into(), ..Default::default() };
    (!text.is_empty()).then_some(stats).into()
}

fn huge_pages(cgroup: &Files, size: &str) -> HugeTlbStat {
    HugeTlbStat {
        current: number(cgroup, &format!("hugetlb.{size}.current")),
        max: number(cgroup, &format!("hugetlb.{size}.max")),
        failcnt: keyed(&cgroup.read(&format!("hugetlb.{size}.events")), "max").unwrap_or(0),
        pagesize: size.to_owned(),
        ..Default::default()
    }
}

/// From a line of `key=value` words.
fn value<T: FromStr + Default>(line: &str, key: &str) -> T {
    line.split(' ')
        .find_map(|word| word.strip_prefix(key)?.strip_prefix('=')?.parse().ok())
        .unwrap_or_default()
}
