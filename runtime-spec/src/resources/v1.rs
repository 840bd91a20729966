use super::{Need, Resources, Write, non_zero};
use crate::error::{Result, unsupported};

pub(super) fn writes(resources: &Resources) -> Result<Vec<Write>> {
    if !resources.unified.is_empty() {
        return Err(unsupported("linux.resources.unified on cgroup v1"));
    }
    let Resources { memory, cpu, network, block_io, .. } = resources;
    let write = |file: &str, value: Option<i64>| value.map(|value| Write::new(file, value));
    let write_unsigned =
        |file: &str, value: Option<u64>| value.map(|value| Write::new(file, value));

    let mut writes = Vec::new();
    writes.extend(write_unsigned("cpu.shares", non_zero(cpu.shares())));
    writes.extend(write_unsigned("cpu.cfs_period_us", non_zero(cpu.period())));
    writes.extend(write("cpu.cfs_quota_us", non_zero(cpu.quota())));
    let burst = write_unsigned("cpu.cfs_burst_us", cpu.burst());
    writes.extend(burst.map(|burst| burst.need(Need::IfPresent)));
    writes.extend(write("cpu.idle", cpu.idle()));
    writes.extend(write_unsigned("cpu.rt_period_us", non_zero(cpu.realtime_period())));
    writes.extend(write("cpu.rt_runtime_us", non_zero(cpu.realtime_runtime())));

    writes.extend(write("memory.limit_in_bytes", non_zero(memory.limit())));
    let swap = write("memory.memsw.limit_in_bytes", resources.memory_and_swap());
    writes.extend(swap.map(|it| if it.value == "-1" { it.need(Need::IfPresent) } else { it }));
    writes.extend(write("memory.soft_limit_in_bytes", non_zero(memory.reservation())));
    writes.extend(write_unsigned("memory.swappiness", resources.swappiness()));
    writes
        .extend(write("memory.oom_control", non_zero(memory.disable_oom_killer()).map(i64::from)));

    writes.extend(non_zero(block_io.weight()).map(|weight| Write::new("blkio.bfq.weight", weight)));
    writes.extend(resources.device_weights().map(|(device, weight)| {
        Write::new("blkio.bfq.weight_device", format!("{device} {weight}"))
    }));
    writes.extend(resources.throttles().map(|(name, _, device, rate)| {
        Write::new(format!("blkio.throttle.{name}_device"), format!("{device} {rate}"))
    }));

    writes.extend(non_zero(network.class_id()).map(|id| Write::new("net_cls.classid", id)));
    writes.extend(network.priorities().iter().flatten().map(|entry| {
        Write::new("net_prio.ifpriomap", format!("{} {}", entry.name(), entry.priority()))
    }));
    Ok(writes)
}
