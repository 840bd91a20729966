//! Limits and device rules, as the properties from which systemd writes the same files.

use runtime_spec::devices::{DeviceClass, DevicePolicy, DeviceRule};
use runtime_spec::resources::{Need, Version, Write};
use runtime_spec::tuning::BitSet;
use runtime_spec::unit_property::{UnitProperty, Value as Annotated};
use zvariant::Value;

use super::{Cgroup, Unit};
use crate::base::error::{Result, fail};

pub(super) type Property<'a> = (&'a str, Value<'static>);

const INFINITY: u64 = u64::MAX;

const NUMBERS: &[(&str, &str)] = &[
    ("memory.max", "MemoryMax"),
    ("memory.high", "MemoryHigh"),
    ("memory.low", "MemoryLow"),
    ("memory.min", "MemoryMin"),
    ("memory.swap.max", "MemorySwapMax"),
    ("memory.limit_in_bytes", "MemoryLimit"),
    ("cpu.weight", "CPUWeight"),
    ("cpu.shares", "CPUShares"),
    ("pids.max", "TasksMax"),
    ("io.weight", "IOWeight"),
    ("blkio.bfq.weight", "BlockIOWeight"),
];

/// By their keys in `io.max`.
const THROTTLES: &[(&str, &str)] = &[
    ("rbps", "IOReadBandwidthMax"),
    ("wbps", "IOWriteBandwidthMax"),
    ("riops", "IOReadIOPSMax"),
    ("wiops", "IOWriteIOPSMax"),
];

pub(super) fn at_start(
    unit: &Unit,
    version: Version,
    limits: &[Write],
    systemd: u32,
) -> Vec<Property<'static>> {
    let io_accounting = if version == Version::V1 { "BlockIOAccounting" } else { "IOAccounting" };
    let mut properties = vec![
        ("Description", format!("{} container {}", crate::base::names::RUNTIME, unit.name).into()),
        ("Slice", unit.slice.clone().into()),
        ("PIDs", vec![std::process::id()].into()),
        ("DefaultDependencies", false.into()),
    ];
    let switches =
        ["Delegate", "MemoryAccounting", "CPUAccounting", "TasksAccounting", io_accounting];
    properties.extend(switches.map(|name| (name, true.into())));
    // It decides memory.oom.group, and cannot be changed later.
    if systemd >= 253 {
        let group = limits.iter().any(|w| w.file == "memory.oom.group" && w.value.trim() == "1");
        properties.push(("OOMPolicy", if group { "kill" } else { "continue" }.into()));
    }
    properties
}

pub(super) fn from_annotation(UnitProperty { name, value }: &UnitProperty) -> Property<'_> {
    let value = match value {
        Annotated::Bool(switch) => switch.to_owned().into(),
        Annotated::I32(number) => number.to_owned().into(),
        Annotated::U32(number) => number.to_owned().into(),
        Annotated::I64(number) => number.to_owned().into(),
        Annotated::U64(number) => number.to_owned().into(),
        Annotated::Text(text) => text.clone().into(),
        Annotated::Texts(texts) => texts.clone().into(),
    };
    (name, value)
}

/// systemd refuses a whole call for one property that it does not know. The file is written anyway.
pub(super) fn is_known_to(systemd: u32, (name, value): &Property) -> bool {
    let since = match *name {
        "CPUQuotaPeriodUSec" => 242,
        "AllowedCPUs" | "AllowedMemoryNodes" => 244,
        // That stands for `cpu.idle`.
        "CPUWeight" if *value == Value::U64(0) => 252,
        _ => 0,
    };
    systemd >= since
}

/// Also rounds a CPU quota in `limits` as systemd will, so that a reload changes nothing.
pub(super) fn for_limits(limits: &mut [Write], cgroup: &Cgroup) -> Result<Vec<Property<'static>>> {
    let mut properties = cpu_bandwidth(limits, cgroup)?;
    for limit in limits.iter() {
        let Write { file, value, .. } = match &limit.need {
            Need::OrElse(portable) => portable,
            _ => limit,
        };
        let known = NUMBERS.iter().find(|(known, _)| known == file);
        if let Some(((_, name), number)) = known.zip(number(value)) {
            // systemd refuses a limit of no tasks, which `unified` can ask for.
            properties
                .push((name, if *name == "TasksMax" { number.max(1) } else { number }.into()));
        }
        match file.as_str() {
            "cpu.idle" if value.trim() == "1" => properties.push(("CPUWeight", 0_u64.into())),
            "cpuset.cpus" | "cpuset.mems" if cgroup.version() == Version::V2 => {
                let set = BitSet::new(file, value)?;
                let mask: Vec<u8> =
                    set.words().iter().flat_map(|word| word.to_le_bytes()).collect();
                let name = if file == "cpuset.cpus" { "AllowedCPUs" } else { "AllowedMemoryNodes" };
                properties.push((name, mask.into()));
            }
            "io.max" => properties.extend(throttles(value)),
            _ => {}
        }
    }
    Ok(properties)
}

/// systemd keeps a quota as CPU time per second, in whole percent.
fn cpu_bandwidth(limits: &mut [Write], cgroup: &Cgroup) -> Result<Vec<Property<'static>>> {
    let is_quota = |write: &&mut Write| matches!(&*write.file, "cpu.max" | "cpu.cfs_quota_us");
    let last_word = |text: &str| text.split_whitespace().last().and_then(number);
    let new_period = limits.iter().rfind(|write| {
        write.file == "cpu.cfs_period_us"
            || write.file == "cpu.max" && write.value.trim().contains(' ')
    });
    let period = new_period.and_then(|write| last_word(&write.value));
    let old_period = cgroup.read("cpu.max")? + &cgroup.read("cpu.cfs_period_us")?;
    let period = period.or(last_word(&old_period));
    let Some(period) = period.filter(|period| (1..=1_000_000).contains(period)) else {
        return Ok(Vec::new());
    };
    let mut properties = Vec::from_iter(new_period.map(|_| ("CPUQuotaPeriodUSec", period.into())));

    if let Some(write) = limits.iter_mut().rfind(is_quota)
        && let Some(quota) = write.value.split_whitespace().next().and_then(number)
    {
        let percent = quota.checked_mul(100).map(|quota| quota.div_ceil(period));
        let per_second = percent.and_then(|percent| percent.checked_mul(10_000));
        properties.push(("CPUQuotaPerSecUSec", per_second.unwrap_or(INFINITY).into()));
        if let Some(rounded) = per_second.and_then(|time| time.checked_mul(period)) {
            let suffix = if write.file == "cpu.max" { format!(" {period}") } else { String::new() };
            write.value = format!("{}{suffix}", rounded / 1_000_000);
        }
    }
    Ok(properties)
}

/// From a line of `io.max`, such as `8:0 rbps=1024 wiops=max`.
fn throttles(line: &str) -> impl Iterator<Item = Property<'static>> {
    let mut words = line.split_whitespace();
    let device = format!("/dev/block/{}", words.next().unwrap_or_default());
    words.filter_map(move |word| {
        let (key, rate) = word.split_once('=')?;
        let (_, name) = THROTTLES.iter().find(|(known, _)| *known == key)?;
        Some((*name, vec![(device.clone(), number(rate)?)].into()))
    })
}

/// Needed on v1 only, where a reload would otherwise allow every device. On v2, systemd leaves
/// our own program attached.
pub(super) fn for_devices(policy: &DevicePolicy) -> Result<Vec<Property<'static>>> {
    if policy.allows_everything() {
        return Ok(Vec::new());
    }
    if policy.allow_by_default {
        fail!("linux.resources.devices: systemd cannot hold a list of denials on cgroup v1");
    }
    let rules = policy.exceptions()?;
    let named = rules.iter().filter_map(|rule| Some((device_name(rule)?, rule.access_letters())));
    Ok(vec![("DevicePolicy", "strict".into()), ("DeviceAllow", named.collect::<Vec<_>>().into())])
}

/// A rule that systemd has no name for lasts until the next reload, which then denies it.
fn device_name(rule: &DeviceRule) -> Option<String> {
    let class = if rule.class == DeviceClass::Block { "block" } else { "char" };
    match (rule.major, rule.minor) {
        (Some(major), Some(minor)) => Some(format!("/dev/{class}/{major}:{minor}")),
        (Some(major), None) => Some(format!("{class}-{major}")),
        (None, None) => Some(format!("{class}-*")),
        (None, Some(_)) => None,
    }
}

/// A cgroup file's number, which may end in a size suffix.
fn number(text: &str) -> Option<u64> {
    let text = text.trim();
    if text == "max" || text == "-1" {
        return Some(INFINITY);
    }
    let suffix = "KMGT".find(text.chars().last()?.to_ascii_uppercase());
    let digits = if suffix.is_some() { &text[..text.len() - 1] } else { text };
    digits.parse::<u64>().ok()?.checked_mul(1 << suffix.map_or(0, |index| 10 * (index + 1)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_old_systemd_is_not_told_of_an_idle_cgroup() {
        let is_told = |systemd, weight: u64| is_known_to(systemd, &("CPUWeight", weight.into()));
        assert_eq!([is_told(251, 0), is_told(251, 1), is_told(252, 0)], [false, true, true]);
    }
}
