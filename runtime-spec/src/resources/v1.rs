use super::{Need, Resources, Write, non_zero, refuse_used};
use crate::error::Result;

pub(super) fn writes(resources: &Resources) -> Result<Vec<Write>> {
    let unusable = [
        ("unified", !resources.unified.is_empty()),
        ("blockIO.leafWeight", resources.has_leaf_weights()),
    ];
    refuse_used(&unusable, " on cgroup v1")?;
    let Resources { memory, cpu, network, block_io, .. } = resources;
    let write = |file: &str, value: Option<i64>| value.map(|value| Write::new(file, value));
    let write_unsigned =
        |file: &str, value: Option<u64>| value.map(|value| Write::new(file, value));

    let mut writes = Vec::new();
    writes.extend(coupled(
        write("memory.memsw.limit_in_bytes", resources.memory_and_swap())
            .map(|swap| if swap.value == "-1" { swap.need(Need::IfPresent) } else { swap }),
        write("memory.limit_in_bytes", non_zero(memory.limit())),
    ));
    writes.extend(write("memory.soft_limit_in_bytes", non_zero(memory.reservation())));
    // Docker spells "unset" as -1.
    writes.extend(write_unsigned(
        "memory.swappiness",
        memory.swappiness().filter(|s| *s != u64::MAX),
    ));
    writes
        .extend(write("memory.oom_control", non_zero(memory.disable_oom_killer()).map(i64::from)));

    writes.extend(write_unsigned("cpu.shares", non_zero(cpu.shares())));
    writes.extend(coupled(
        write_unsigned("cpu.cfs_period_us", non_zero(cpu.period())),
        write("cpu.cfs_quota_us", non_zero(cpu.quota())),
    ));
    writes.extend(write_unsigned("cpu.cfs_burst_us", cpu.burst()));
    writes.extend(write("cpu.idle", cpu.idle()));
    writes.extend(coupled(
        write_unsigned("cpu.rt_period_us", non_zero(cpu.realtime_period())),
        write("cpu.rt_runtime_us", non_zero(cpu.realtime_runtime())),
    ));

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

/// Two files that the kernel checks against each other. Which must come first depends on whether
/// the values rise or fall, so one is written both before and after the other.
fn coupled(outer: Option<Write>, inner: Option<Write>) -> impl Iterator<Item = Write> {
    let early = outer.clone().filter(|_| inner.is_some()).map(|write| write.need(Need::Attempt));
    [early, inner, outer].into_iter().flatten()
}
