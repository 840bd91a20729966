//! The container's mounts, and where they may not go.

use std::path::{Path, PathBuf};

use oci_spec::runtime as oci;

use crate::error::{Result, invalid};
use crate::id_map::IdMaps;
use crate::mount_options::{Depth, MountOptions};
use crate::namespaces::{Kind, Namespaces};
use crate::paths;

#[derive(Debug)]
pub struct Mount {
    /// Absolute, inside the container. The image decides where it really leads.
    pub destination: PathBuf,
    pub source: Source,
    pub options: MountOptions,
}

#[derive(Debug)]
pub enum Source {
    Bind(Bind),
    /// Whichever cgroup hierarchies the host has.
    Cgroups,
    /// The mount that is there already, which only gets new options.
    Remount,
    Filesystem {
        kind: String,
        device: String,
    },
}

#[derive(Debug)]
pub struct Bind {
    pub path: PathBuf,
    pub depth: Depth,
    pub idmap: Option<IdMapping>,
}

#[derive(Debug)]
pub struct IdMapping {
    /// Without maps of its own, the mount takes the container's.
    pub maps: Option<IdMaps>,
    pub depth: Depth,
}

/// The files under `/proc` that lxcfs and its like may cover.
const COVERABLE_IN_PROC: &[&str] = &[
    "cpuinfo",
    "diskstats",
    "loadavg",
    "meminfo",
    "net/dev",
    "slabinfo",
    "stat",
    "swaps",
    "sys/crypto/fips_enabled",
    "sys/kernel/ns_last_pid",
    "uptime",
];

impl Mount {
    pub(crate) fn new(
        config: &oci::Mount,
        bundle: &Path,
        rootfs: &Path,
        namespaces: &Namespaces,
    ) -> Result<Self> {
        if config.destination().as_os_str().is_empty() {
            return Err(invalid("mounts", "a destination is empty"));
        }
        let destination = paths::destination(config.destination(), rootfs);
        let field = format!("mount {destination:?}");
        let mut options = MountOptions::new(config.options().as_deref().unwrap_or_default());
        let kind = config.typ().as_deref().unwrap_or_default();
        let source = config.source().as_deref().unwrap_or(Path::new(""));
        let maps = IdMaps::new(
            &field,
            config.uid_mappings().as_deref().unwrap_or_default(),
            config.gid_mappings().as_deref().unwrap_or_default(),
        )?;
        let depth = options.idmap.or(maps.is_some().then_some(Depth::Top));
        let idmap = depth.map(|depth| IdMapping { maps, depth });
        let refuse = |reason: &str| Err(invalid(&field, reason));

        let bind = options.bind.or((kind == "bind").then_some(Depth::Top));
        let source = match bind {
            _ if options.remount => {
                options.bind = bind;
                Source::Remount
            }
            Some(_) if source.as_os_str().is_empty() => return refuse("the source is empty"),
            Some(_) if !options.data.is_empty() => {
                return refuse(&format!("a bind mount has no option {:?}", options.data[0]));
            }
            Some(_)
                if idmap.as_ref().is_some_and(|idmap| idmap.maps.is_none())
                    && !namespaces.has(Kind::User) =>
            {
                return refuse("idmap needs id mappings or a user namespace");
            }
            Some(depth) => Source::Bind(Bind { path: bundle.join(source), depth, idmap }),
            None if idmap.is_some() => return refuse("only a bind mount can be idmapped"),
            None if kind.is_empty() => return refuse("needs a type, or the option bind"),
            None if kind == "cgroup" => Source::Cgroups,
            None => Source::Filesystem {
                kind: kind.to_owned(),
                device: source.to_string_lossy().into_owned(),
            },
        };
        Ok(Self { destination, source, options })
    }

    pub fn is_bind(&self) -> bool {
        matches!(self.source, Source::Bind(_))
    }

    pub fn is(&self, filesystem: &str) -> bool {
        matches!(&self.source, Source::Filesystem { kind, .. } if kind == filesystem)
    }
}

/// Whether a mount may land on `target`, a path with its symlinks already resolved. Programs trust
/// `/proc` for their labels and limits, so nothing may stand in for it.
pub fn may_cover(target: &Path, is_procfs: bool) -> bool {
    match target.strip_prefix("/proc") {
        Err(_) => true,
        Ok(below) if below.as_os_str().is_empty() => is_procfs,
        Ok(below) => COVERABLE_IN_PROC.iter().any(|file| below == Path::new(file)),
    }
}
