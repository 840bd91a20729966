use super::{Current, Need, Resources, Write, non_zero, or_max};
use crate::error::{Result, invalid};

/// Files that move or end processes. They are the engine's, and no resource.
const NOT_RESOURCES: &[&str] = &["cgroup.procs", "cgroup.threads", "cgroup.kill", "cgroup.freeze"];

pub(super) fn writes(resources: &Resources, current: &Current) -> Result<Vec<Write>> {
    let Resources { memory, cpu, block_io, .. } = resources;
    let mut writes = Vec::new();
    writes.extend(cpu.idle().map(|idle| Write::new("cpu.idle", idle)));
    // An idle cgroup has no weight, and the kernel refuses one.
    let is_idle = match resources.unified.get("cpu.idle") {
        Some(value) => value.trim() == "1",
        None => cpu.idle() == Some(1),
    };
    let shares = non_zero(cpu.shares()).filter(|_| !is_idle);
    writes.extend(shares.map(|shares| Write::new("cpu.weight", cpu_weight(shares))));
    let quota = non_zero(cpu.quota());
    let bandwidth = match non_zero(cpu.period()) {
        Some(period) => {
            Some(format!("{} {period}", or_max(quota.or(current.cpu_quota).unwrap_or(-1))))
        }
        None => quota.map(or_max),
    };
    writes.extend(bandwidth.map(|bandwidth| Write::new("cpu.max", bandwidth)));
    writes.extend(cpu.burst().map(|burst| Write::new("cpu.max.burst", burst)));

    writes.extend(non_zero(block_io.weight()).map(|weight| {
        Write::new("io.bfq.weight", weight).or_else(Write::new("io.weight", io_weight(weight)))
    }));
    writes.extend(resources.device_weights().map(|(device, weight)| {
        Write::new("io.bfq.weight", format!("{device} {weight}")).need(Need::IfPresent)
    }));
    writes.extend(resources.throttles().map(|(_, name, device, rate)| {
        let rate = if rate == 0 { "max".to_owned() } else { rate.to_string() };
        Write::new("io.max", format!("{device} {name}={rate}"))
    }));

    // Late, because a lower limit can kill, and a refusal of another write could not undo that.
    writes.extend(swap(resources, current)?);
    writes.extend(non_zero(memory.limit()).map(|limit| Write::new("memory.max", or_max(limit))));
    writes.extend(non_zero(memory.reservation()).map(|low| Write::new("memory.low", or_max(low))));

    // Last, so that they win.
    for (file, lines) in &resources.unified {
        if file.contains('/')
            || !file.trim_matches('.').contains('.')
            || NOT_RESOURCES.contains(&file.as_str())
        {
            let reason = format_args!("{file:?} is not a resource file of a cgroup");
            return Err(invalid("linux.resources.unified", reason));
        }
        if file == "cpu.weight" && is_idle {
            continue;
        }
        writes.extend(
            lines.lines().filter(|line| !line.is_empty()).map(|line| Write::new(file, line)),
        );
    }
    Ok(writes)
}

/// The spec counts memory and swap together; cgroup v2 counts swap alone.
fn swap(resources: &Resources, current: &Current) -> Result<Option<Write>> {
    let limit = non_zero(resources.memory.limit()).or(current.memory_limit);
    let refuse = |reason| Err(invalid("linux.resources.memory.swap", reason));
    // An update of the memory limit alone takes from the swap, so that the total stays.
    let old_total =
        match (non_zero(resources.memory.limit()), current.memory_limit, current.swap_limit) {
            (Some(new), Some(old), Some(swap @ 1..)) => Some(old.saturating_add(swap).max(new)),
            _ => None,
        };
    let swap = match (resources.memory_and_swap().or(old_total), limit) {
        (None, _) => return Ok(None),
        (Some(-1), _) => -1,
        (Some(total), Some(-1)) => total,
        (Some(_), None) => return refuse("needs a memory limit"),
        (Some(total), Some(limit)) if total < limit => return refuse("is below the memory limit"),
        (Some(total), Some(limit)) => total - limit,
    };
    // A kernel that does not account for swap already behaves as "none" or "no limit".
    let need = if swap <= 0 { Need::IfPresent } else { Need::Required };
    Ok(Some(Write::new("memory.swap.max", or_max(swap)).need(need)))
}

/// The curve that runc uses since 1.3.2. It maps least to least, default to default, most to most.
fn cpu_weight(shares: u64) -> u64 {
    match shares {
        ..=2 => 1,
        262_144.. => 10_000,
        _ => {
            let log = (shares as f64).log2();
            10_f64.powf((log * log + 125.0 * log) / 612.0 - 7.0 / 34.0).ceil() as u64
        }
    }
}

fn io_weight(weight: u16) -> u32 {
    1 + u32::from(weight.saturating_sub(10)) * 9999 / 990
}
