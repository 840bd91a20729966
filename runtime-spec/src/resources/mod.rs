//! `linux.resources`, as an ordered list of writes to cgroup files.
//!
//! An absent field, and for most a zero, means "leave it as it is", so Create and Update share this.

mod undo;
mod v1;
mod v2;

use std::collections::BTreeMap;
use std::fmt::Display;

use oci_spec::runtime as oci;
use serde::Deserialize;

use crate::error::{Result, invalid};
use crate::json;

#[derive(Debug, Deserialize, Default)]
#[serde(default, rename_all = "camelCase")]
pub struct Resources {
    pub(crate) devices: Vec<oci::LinuxDeviceCgroup>,
    memory: oci::LinuxMemory,
    cpu: oci::LinuxCpu,
    pids: Pids,
    #[serde(rename = "blockIO")]
    block_io: oci::LinuxBlockIo,
    hugepage_limits: Vec<HugepageLimit>,
    network: oci::LinuxNetwork,
    rdma: BTreeMap<String, oci::LinuxRdma>,
    unified: BTreeMap<String, String>,
}

/// oci-spec's own reads an absent limit as 0, which is a real limit.
#[derive(Debug, Deserialize, Default)]
struct Pids {
    limit: Option<i64>,
}

#[derive(Debug, Deserialize, Default)]
#[serde(default, rename_all = "camelCase")]
struct HugepageLimit {
    page_size: String,
    limit: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Version {
    V1,
    V2,
}

/// What an update needs to know of the cgroup as it is. A new cgroup is the default.
#[derive(Debug, Default)]
pub struct Current {
    pub cpu_quota: Option<i64>,
    pub memory_limit: Option<i64>,
    pub swap_limit: Option<i64>,
    pub memory_usage: i64,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Write {
    pub file: String,
    pub value: String,
    pub need: Need,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Need {
    Required,
    /// Skipped on a host without the file.
    IfPresent,
    /// On a kernel without the file, this write takes its place.
    OrElse(Box<Write>),
}

impl Write {
    pub fn new(file: impl Into<String>, value: impl Display) -> Self {
        Self { file: file.into(), value: value.to_string(), need: Need::Required }
    }

    fn need(self, need: Need) -> Self {
        Self { need, ..self }
    }

    fn or_else(self, other: Self) -> Self {
        self.need(Need::OrElse(Box::new(other)))
    }

    pub fn controller(&self) -> &str {
        self.file.split('.').next().unwrap_or_default()
    }
}

impl Resources {
    /// Reads the body of an Update.
    pub fn parse(json: &[u8]) -> Result<Self> {
        let mut update: Self = json::parse(json)?;
        // Clients that were built when this field could not be left out send 0 for "none".
        update.pids.limit = update.pids.limit.map(|limit| if limit == 0 { -1 } else { limit });
        Ok(update)
    }

    /// The fields that are set and, as under runc, have no effect on this version of cgroups.
    #[allow(deprecated, reason = "a deprecated field must be seen to be warned of")]
    pub fn ignored(&self, version: Version) -> Vec<&'static str> {
        let Self { memory, cpu, network, .. } = self;
        let is_v2 = version == Version::V2;
        let fields = [
            ("memory.kernel", memory.kernel().is_some_and(|limit| limit > 0)),
            ("memory.kernelTCP", memory.kernel_tcp().is_some_and(|limit| limit > 0)),
            ("memory.useHierarchy", memory.use_hierarchy() == Some(false)),
            ("blockIO.leafWeight", self.has_leaf_weights()),
            ("memory.swappiness", is_v2 && self.swappiness().is_some()),
            ("memory.disableOOMKiller", is_v2 && memory.disable_oom_killer() == Some(true)),
            ("cpu.realtimeRuntime", is_v2 && non_zero(cpu.realtime_runtime()).is_some()),
            ("cpu.realtimePeriod", is_v2 && non_zero(cpu.realtime_period()).is_some()),
            ("network.classID", is_v2 && non_zero(network.class_id()).is_some()),
            ("network.priorities", is_v2 && network.priorities().iter().flatten().count() > 0),
        ];
        fields.into_iter().filter(|(_, is_set)| *is_set).map(|(field, _)| field).collect()
    }

    /// For an Update. runc never applies huge pages, RDMA or network classes there, so clients
    /// send them to hosts that lack those controllers.
    pub fn changes(&self, version: Version, current: &Current) -> Result<Vec<Write>> {
        let mut writes = self.writes(version, current)?;
        for write in &mut writes {
            if matches!(write.controller(), "hugetlb" | "rdma" | "net_cls" | "net_prio") {
                write.need = Need::IfPresent;
            }
        }
        Ok(writes)
    }

    /// Everything but the device rules.
    pub fn writes(&self, version: Version, current: &Current) -> Result<Vec<Write>> {
        self.check_memory(current)?;
        let mut writes = Vec::new();
        // systemd refuses a limit of no tasks, and one task can fork no more than none can.
        let pids = self.pids.limit.map(|limit| if limit == 0 { 1 } else { limit });
        writes.extend(pids.map(|limit| Write::new("pids.max", or_max(limit))));
        for (file, list) in [("cpuset.cpus", self.cpu.cpus()), ("cpuset.mems", self.cpu.mems())] {
            writes.extend(list.iter().filter(|l| !l.is_empty()).map(|l| Write::new(file, l)));
        }
        for (device, limits) in &self.rdma {
            let limits =
                [("hca_handle", limits.hca_handles()), ("hca_object", limits.hca_objects())];
            let limits = limits.into_iter().filter_map(|(key, limit)| Some((key, limit?)));
            writes.extend(limits.map(|(k, n)| Write::new("rdma.max", format!("{device} {k}={n}"))));
        }
        for HugepageLimit { page_size, limit } in &self.hugepage_limits {
            if page_size.is_empty() || !page_size.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
                let reason = format_args!("{page_size:?} is not a page size");
                return Err(invalid("linux.resources.hugepageLimits", reason));
            }
            let file = if version == Version::V1 { "limit_in_bytes" } else { "max" };
            writes.push(Write::new(format!("hugetlb.{page_size}.{file}"), limit));
            let reserved = Write::new(format!("hugetlb.{page_size}.rsvd.{file}"), limit);
            writes.push(reserved.need(Need::IfPresent));
        }
        writes.extend(match version {
            Version::V1 => v1::writes(self)?,
            Version::V2 => v2::writes(self, current)?,
        });
        Ok(writes)
    }

    fn check_memory(&self, current: &Current) -> Result<()> {
        let memory = &self.memory;
        let sizes = [memory.limit(), memory.swap(), memory.reservation()];
        if sizes.iter().flatten().any(|size| *size < -1) {
            return Err(invalid("linux.resources.memory", "a size is below -1"));
        }
        let usage = current.memory_usage;
        if memory.check_before_update() == Some(true)
            && memory.limit().is_some_and(|limit| limit > 0 && limit <= usage)
        {
            let reason = format_args!("is not above the current usage of {usage} bytes");
            return Err(invalid("linux.resources.memory.limit", reason));
        }
        Ok(())
    }

    /// Docker spells "unset" as -1.
    fn swappiness(&self) -> Option<u64> {
        self.memory.swappiness().filter(|value| *value != u64::MAX)
    }

    /// Memory plus swap. Unlimited memory means unlimited swap unless the config says otherwise.
    fn memory_and_swap(&self) -> Option<i64> {
        non_zero(self.memory.swap()).or(self.memory.limit().filter(|limit| *limit == -1))
    }

    /// Each throttle as `(device, rate)`, with its name on v1 and on v2.
    fn throttles(&self) -> impl Iterator<Item = (&'static str, &'static str, String, u64)> {
        let io = &self.block_io;
        [
            ("read_bps", "rbps", io.throttle_read_bps_device()),
            ("write_bps", "wbps", io.throttle_write_bps_device()),
            ("read_iops", "riops", io.throttle_read_iops_device()),
            ("write_iops", "wiops", io.throttle_write_iops_device()),
        ]
        .into_iter()
        .flat_map(|(v1, v2, devices)| {
            let devices = devices.iter().flatten();
            devices.map(move |d| (v1, v2, format!("{}:{}", d.major(), d.minor()), d.rate()))
        })
    }

    fn device_weights(&self) -> impl Iterator<Item = (String, u16)> {
        let devices = self.block_io.weight_device().iter().flatten();
        devices
            .filter_map(|d| Some((format!("{}:{}", d.major(), d.minor()), non_zero(d.weight())?)))
    }

    /// Leaf weights went with the CFQ scheduler, before the oldest kernel supported here.
    fn has_leaf_weights(&self) -> bool {
        let devices = self.block_io.weight_device().iter().flatten();
        let mut weights = devices.map(|d| d.leaf_weight()).chain([self.block_io.leaf_weight()]);
        weights.any(|weight| non_zero(weight).is_some())
    }
}

fn non_zero<T: Default + PartialEq>(value: Option<T>) -> Option<T> {
    value.filter(|value| *value != T::default())
}

fn or_max(limit: i64) -> String {
    if limit < 0 { "max".to_owned() } else { limit.to_string() }
}
