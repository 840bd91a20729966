//! User and group id mappings, for user namespaces and idmapped mounts.

use std::fmt;

use oci_spec::runtime::LinuxIdMapping;
use serde::{Deserialize, Serialize};

use crate::error::{Result, invalid};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct IdMaps {
    pub uids: IdMap,
    pub gids: IdMap,
}

/// Ranges of container id, host id and size, sorted so that equal maps compare equal.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct IdMap(Vec<[u32; 3]>);

impl IdMaps {
    pub(crate) fn new(
        field: &str,
        uids: &[LinuxIdMapping],
        gids: &[LinuxIdMapping],
    ) -> Result<Option<Self>> {
        let map = |ranges: &[LinuxIdMapping]| {
            IdMap::new(ranges.iter().map(|r| [r.container_id(), r.host_id(), r.size()]).collect())
        };
        match (uids.is_empty(), gids.is_empty()) {
            (true, true) => Ok(None),
            (false, false) => Ok(Some(Self { uids: map(uids), gids: map(gids) })),
            _ => Err(invalid(field, "uidMappings and gidMappings must be given together")),
        }
    }
}

impl IdMap {
    fn new(mut ranges: Vec<[u32; 3]>) -> Self {
        ranges.sort_unstable();
        Self(ranges)
    }

    /// Reads a `uid_map` file, or containerd's `0:1000:10,10:2000:5`.
    pub fn parse(text: &str) -> Option<Self> {
        let range = |range: &str| {
            let numbers = range.split([' ', ':']).filter(|number| !number.is_empty());
            numbers.map(|number| number.parse().ok()).collect::<Option<Vec<_>>>()?.try_into().ok()
        };
        text.trim().split(['\n', ',']).map(range).collect::<Option<_>>().map(Self::new)
    }

    pub fn to_host(&self, id: u32) -> Option<u32> {
        self.0.iter().find_map(|[first, host, size]| {
            host.checked_add(id.checked_sub(*first).filter(|offset| offset < size)?)
        })
    }

    pub fn covers(&self, id: u32) -> bool {
        self.to_host(id).is_some()
    }
}

/// The form that `uid_map` and `gid_map` take.
impl fmt::Display for IdMap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|[first, host, size]| writeln!(f, "{first} {host} {size}"))
    }
}
