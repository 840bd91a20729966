//! Which namespaces are made and which are joined.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use oci_spec::runtime as oci;
pub use oci_spec::runtime::LinuxNamespaceType as Kind;
use serde::{Deserialize, Serialize};

use crate::error::{Result, invalid, unsupported};
use crate::id_map::IdMaps;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Namespaces {
    pub created: Vec<Kind>,
    pub joined: Vec<(Kind, PathBuf)>,
    /// Written to a new user namespace, and compared with a joined one.
    pub id_maps: Option<IdMaps>,
    /// What to write to `timens_offsets`.
    pub time_offsets: String,
}

/// Each kind with its name in the spec and its name under `/proc/PID/ns`.
pub(crate) const KINDS: &[(Kind, &str, &str)] = &[
    (Kind::Cgroup, "cgroup", "cgroup"),
    (Kind::Ipc, "ipc", "ipc"),
    (Kind::Mount, "mount", "mnt"),
    (Kind::Network, "network", "net"),
    (Kind::Pid, "pid", "pid"),
    (Kind::Time, "time", "time"),
    (Kind::User, "user", "user"),
    (Kind::Uts, "uts", "uts"),
];

pub fn name(kind: Kind) -> &'static str {
    KINDS.iter().find(|row| row.0 == kind).map_or("", |row| row.1)
}

pub fn proc_name(kind: Kind) -> &'static str {
    KINDS.iter().find(|row| row.0 == kind).map_or("", |row| row.2)
}

/// The `CLONE_NEW*` flag, which oci-spec keeps as the discriminant.
pub fn clone_flag(kind: Kind) -> i32 {
    kind as i32
}

impl Namespaces {
    pub(crate) fn new(
        list: &[oci::LinuxNamespace],
        uids: &[oci::LinuxIdMapping],
        gids: &[oci::LinuxIdMapping],
        offsets: &BTreeMap<String, oci::LinuxTimeOffset>,
        bundle: &Path,
    ) -> Result<Self> {
        const FIELD: &str = "linux.namespaces";
        let mut namespaces = Self {
            created: Vec::new(),
            joined: Vec::new(),
            id_maps: IdMaps::new("linux", uids, gids)?,
            time_offsets: offsets.iter().map(time_offset).collect::<Result<_>>()?,
        };
        for namespace in list {
            let kind = namespace.typ();
            if namespaces.has(kind) {
                return Err(invalid(FIELD, format_args!("{} is listed twice", name(kind))));
            }
            match namespace.path().as_ref().filter(|path| !path.as_os_str().is_empty()) {
                None => namespaces.created.push(kind),
                Some(path) => namespaces.joined.push((kind, bundle.join(path))),
            }
        }
        namespaces.check()?;
        Ok(namespaces)
    }

    pub fn creates(&self, kind: Kind) -> bool {
        self.created.contains(&kind)
    }

    pub fn has(&self, kind: Kind) -> bool {
        self.all().any(|listed| listed == kind)
    }

    pub fn all(&self) -> impl Iterator<Item = Kind> {
        self.created.iter().copied().chain(self.joined.iter().map(|(kind, _)| *kind))
    }

    fn check(&self) -> Result<()> {
        const MAPS: &str = "linux.uidMappings";
        match &self.id_maps {
            None if self.creates(Kind::User) => {
                Err(invalid(MAPS, "a new user namespace needs id mappings"))
            }
            Some(_) if !self.has(Kind::User) => Err(invalid(MAPS, "needs a user namespace")),
            Some(maps) if !maps.uids.covers(0) || !maps.gids.covers(0) => {
                Err(invalid(MAPS, "uid 0 and gid 0 must be mapped"))
            }
            _ if !self.time_offsets.is_empty() && !self.creates(Kind::Time) => {
                Err(invalid("linux.timeOffsets", "needs a new time namespace"))
            }
            _ => Ok(()),
        }
    }
}

fn time_offset((clock, offset): (&String, &oci::LinuxTimeOffset)) -> Result<String> {
    if clock != "monotonic" && clock != "boottime" {
        return Err(unsupported(format_args!("linux.timeOffsets clock {clock:?}")));
    }
    Ok(format!("{clock} {} {}\n", offset.secs().unwrap_or(0), offset.nanosecs().unwrap_or(0)))
}

pub(crate) fn net_devices(
    devices: BTreeMap<String, oci::LinuxNetDevice>,
) -> Result<Vec<(String, String)>> {
    let checked = |name: String| {
        let forbidden = |c: char| c == '/' || c == ':' || c.is_whitespace();
        if matches!(&*name, "" | "." | "..") || name.len() > 15 || name.contains(forbidden) {
            return Err(invalid("linux.netDevices", format_args!("{name:?} is no interface name")));
        }
        Ok(name)
    };
    let pair = |(host, device): (String, oci::LinuxNetDevice)| {
        let inside = device.name().clone().filter(|name| !name.is_empty());
        Ok((checked(host.clone())?, checked(inside.unwrap_or(host))?))
    };
    devices.into_iter().map(pair).collect()
}
