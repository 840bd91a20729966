use containerd_shim_protos::cgroups::metrics::{
    BlkIOEntry, BlkIOStat, CPUStat, CPUUsage, HugetlbStat, MemoryEntry, MemoryOomControl,
    MemoryStat, Metrics, PidsStat, Throttle,
};
use protobuf::MessageField;

use super::{Files, device_numbers, number};
use crate::cgroup::keyed;

/// `cpuacct.stat` counts in hundredths of a second.
const NANOSECONDS_PER_TICK: u64 = 10_000_000;

pub(super) fn collect(cgroup: &Files) -> Metrics {
    let pids = PidsStat {
        current: number(cgroup, "pids.current"),
        // Here, no limit is zero.
        limit: cgroup.read("pids.max").trim().parse().unwrap_or(0),
        ..Default::default()
    };
    let oom = from_lines!(
        cgroup.read("memory.oom_control"),
        MemoryOomControl { oom_kill_disable, under_oom, oom_kill }
    );
    let page_sizes =
        cgroup.page_sizes.iter().filter(|_| cgroup.cgroup.directory("hugetlb").is_ok());
    Metrics {
        pids: Some(pids).into(),
        cpu: Some(cpu(cgroup)).into(),
        memory: Some(memory(cgroup)).into(),
        memory_oom_control: Some(oom).into(),
        blkio: Some(block_io(cgroup)).into(),
        hugetlb: page_sizes.map(|size| huge_pages(cgroup, size)).collect(),
        ..Default::default()
    }
}

fn cpu(cgroup: &Files) -> CPUStat {
    let ticks = cgroup.read("cpuacct.stat");
    let time = |key| keyed(&ticks, key).unwrap_or(0).saturating_mul(NANOSECONDS_PER_TICK);
    let per_cpu = cgroup.read("cpuacct.usage_percpu");
    let usage = CPUUsage {
        total: number(cgroup, "cpuacct.usage"),
        user: time("user"),
        kernel: time("system"),
        per_cpu: per_cpu.split_whitespace().filter_map(|time| time.parse().ok()).collect(),
        ..Default::default()
    };
    let throttling = from_lines!(
        cgroup.read("cpu.stat"),
        Throttle { periods: "nr_periods", throttled_periods: "nr_throttled", throttled_time }
    );
    CPUStat { usage: Some(usage).into(), throttling: Some(throttling).into(), ..Default::default() }
}

fn memory(cgroup: &Files) -> MemoryStat {
    let entry = |prefix: &str| {
        let [limit, usage, max, failcnt] =
            ["limit_in_bytes", "usage_in_bytes", "max_usage_in_bytes", "failcnt"]
                .map(|file| number(cgroup, &format!("{prefix}.{file}")));
        MessageField::some(MemoryEntry { limit, usage, max, failcnt, ..Default::default() })
    };
    MemoryStat {
        usage: entry("memory"),
        swap: entry("memory.memsw"),
        kernel: entry("memory.kmem"),
        kernel_tcp: entry("memory.kmem.tcp"),
        ..from_lines!(
            cgroup.read("memory.stat"),
            MemoryStat {
                cache,
                rss,
                rss_huge,
                mapped_file,
                dirty,
                writeback,
                pg_pg_in: "pgpgin",
                pg_pg_out: "pgpgout",
                pg_fault: "pgfault",
                pg_maj_fault: "pgmajfault",
                inactive_anon,
                active_anon,
                inactive_file,
                active_file,
                unevictable,
                hierarchical_memory_limit,
                hierarchical_swap_limit: "hierarchical_memsw_limit",
                total_cache,
                total_rss,
                total_rss_huge,
                total_mapped_file,
                total_dirty,
                total_writeback,
                total_pg_pg_in: "total_pgpgin",
                total_pg_pg_out: "total_pgpgout",
                total_pg_fault: "total_pgfault",
                total_pg_maj_fault: "total_pgmajfault",
                total_inactive_anon,
                total_active_anon,
                total_inactive_file,
                total_active_file,
                total_unevictable,
            }
        )
    }
}

fn block_io(cgroup: &Files) -> BlkIOStat {
    let entry = |line: &str| {
        let [device, op, value] = line.split_whitespace().collect::<Vec<_>>().try_into().ok()?;
        let (major, minor) = device_numbers(device)?;
        Some(BlkIOEntry {
            op: op.to_owned(),
            major,
            minor,
            value: value.parse().ok()?,
            ..Default::default()
        })
    };
    let entries = |file| cgroup.read(file).lines().filter_map(entry).collect();
    BlkIOStat {
        io_service_bytes_recursive: entries("blkio.throttle.io_service_bytes"),
        io_serviced_recursive: entries("blkio.throttle.io_serviced"),
        ..Default::default()
    }
}

fn huge_pages(cgroup: &Files, size: &str) -> HugetlbStat {
    let [usage, max, failcnt] = ["usage_in_bytes", "max_usage_in_bytes", "failcnt"]
        .map(|file| number(cgroup, &format!("hugetlb.{size}.{file}")));
    HugetlbStat { usage, max, failcnt, pagesize: size.to_owned(), ..Default::default() }
}
