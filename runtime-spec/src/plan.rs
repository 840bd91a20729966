//! The whole container, and the checks that span more than one field.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};

use oci_spec::runtime as oci;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::confinement::Confinement;
use crate::devices::{self, DeviceNode, DevicePolicy};
use crate::error::{Result, invalid, look_up, unsupported};
use crate::hooks::Hooks;
use crate::json::{self, non_empty};
use crate::mount_options::{PROPAGATION, Propagation};
use crate::mounts::{Mount, Source};
use crate::namespaces::{self, Kind, Namespaces};
use crate::paths;
use crate::process::{self, Process};
use crate::resources::Resources;
use crate::seccomp::{self, Seccomp};
use crate::sysctl::Sysctl;
use crate::tuning::{self, MemoryPolicy, MemoryPolicyConfig, PersonalityConfig};

#[derive(Debug)]
pub struct Plan {
    pub process: Process,
    pub root: PathBuf,
    pub root_read_only: bool,
    pub root_propagation: Option<Propagation>,
    pub hostname: Option<String>,
    pub domainname: Option<String>,
    pub namespaces: Namespaces,
    pub mounts: Vec<Mount>,
    pub mount_label: Option<String>,
    pub device_nodes: Vec<DeviceNode>,
    pub masked_paths: Vec<PathBuf>,
    pub read_only_paths: Vec<PathBuf>,
    pub sysctls: Vec<Sysctl>,
    /// Host interfaces to move in, each with the name it gets there.
    pub net_devices: Vec<(String, String)>,
    pub cgroups_path: Option<String>,
    pub resources: Resources,
    pub device_policy: DevicePolicy,
    pub seccomp: Option<Seccomp>,
    pub personality: Option<u32>,
    pub memory_policy: Option<MemoryPolicy>,
    pub hooks: Hooks,
    pub annotations: BTreeMap<String, String>,
    /// The fields that are set and, as under runc, have no effect. They are for a warning.
    pub ignored: Vec<&'static str>,
}

type Section = Map<String, Value>;

#[derive(Deserialize, Default)]
#[serde(default)]
struct Config {
    process: Option<process::Config>,
    root: Option<oci::Root>,
    hostname: String,
    domainname: String,
    mounts: Vec<oci::Mount>,
    hooks: Hooks,
    annotations: BTreeMap<String, String>,
    linux: Linux,
    freebsd: Section,
    solaris: Section,
    vm: Section,
    windows: Section,
    zos: Section,
}

#[derive(Deserialize, Default)]
#[serde(default, rename_all = "camelCase")]
struct Linux {
    namespaces: Vec<oci::LinuxNamespace>,
    uid_mappings: Vec<oci::LinuxIdMapping>,
    gid_mappings: Vec<oci::LinuxIdMapping>,
    time_offsets: BTreeMap<String, oci::LinuxTimeOffset>,
    sysctl: BTreeMap<String, String>,
    resources: Resources,
    cgroups_path: String,
    devices: Vec<oci::LinuxDevice>,
    net_devices: BTreeMap<String, oci::LinuxNetDevice>,
    seccomp: seccomp::Config,
    rootfs_propagation: String,
    masked_paths: Vec<PathBuf>,
    readonly_paths: Vec<PathBuf>,
    mount_label: String,
    personality: Option<PersonalityConfig>,
    memory_policy: Option<MemoryPolicyConfig>,
    intel_rdt: Option<Section>,
}

impl Plan {
    /// Plans the container that `config` describes. Relative paths in it start at `bundle`.
    pub fn new(config: &[u8], bundle: &Path) -> Result<Self> {
        let config: Config = json::parse(config)?;
        let (ignored, linux) = (config.ignored(), config.linux);
        if linux.intel_rdt.is_some() {
            return Err(unsupported("linux.intelRdt"));
        }
        let root = config.root.filter(|root| !root.path().as_os_str().is_empty());
        let root = root.ok_or_else(|| invalid("root.path", "is missing"))?;
        let process = config.process.ok_or_else(|| invalid("process", "is missing"))?;
        let namespaces = Namespaces::new(
            &linux.namespaces,
            &linux.uid_mappings,
            &linux.gid_mappings,
            &linux.time_offsets,
            bundle,
        )?;
        let rootfs = bundle.join(root.path());
        let mounts =
            config.mounts.iter().map(|mount| Mount::new(mount, bundle, &rootfs, &namespaces));
        let sysctls = linux.sysctl.into_iter().map(|(key, value)| Sysctl::new(key, value));
        // An empty one names nothing, and must not come to mean the root.
        let protected = |listed: Vec<PathBuf>| {
            let (listed, mut seen) = (listed.into_iter(), HashSet::new());
            let named =
                listed.filter(|path| *path != PathBuf::new()).map(|path| paths::tidied(&path));
            named.filter(|path| seen.insert(path.clone())).collect()
        };
        let plan = Self {
            process: Process::new(process)?,
            root_read_only: root.readonly().unwrap_or(false),
            root_propagation: non_empty(linux.rootfs_propagation)
                .map(|name| look_up("linux.rootfsPropagation", PROPAGATION, &name))
                .transpose()?,
            hostname: non_empty(config.hostname),
            domainname: non_empty(config.domainname),
            mounts: mounts.collect::<Result<_>>()?,
            mount_label: non_empty(linux.mount_label),
            device_nodes: devices::nodes(&linux.devices)?,
            masked_paths: protected(linux.masked_paths),
            read_only_paths: protected(linux.readonly_paths),
            sysctls: sysctls.collect::<Result<_>>()?,
            net_devices: namespaces::net_devices(linux.net_devices)?,
            cgroups_path: non_empty(linux.cgroups_path),
            device_policy: DevicePolicy::new(&linux.resources.devices)?,
            resources: linux.resources,
            seccomp: Seccomp::new(linux.seccomp)?,
            personality: linux.personality.map(tuning::personality).transpose()?,
            memory_policy: linux.memory_policy.map(MemoryPolicy::new).transpose()?,
            hooks: config.hooks,
            annotations: config.annotations,
            root: rootfs,
            namespaces,
            ignored,
        };
        plan.check()?;
        Ok(plan)
    }

    /// This compiles the seccomp filter.
    pub fn confinement(&self) -> Result<Confinement> {
        let has_agent = self.seccomp.as_ref().is_some_and(|it| it.listener.is_some());
        let mut init = Process { args: Vec::new(), env: Vec::new(), ..self.process.clone() };
        if let Some(capabilities) = &mut init.capabilities {
            capabilities.unknown.clear();
        }
        Ok(Confinement {
            namespaces: self.namespaces.clone(),
            seccomp: self.seccomp.as_ref().map(Seccomp::compile).transpose()?,
            personality: self.personality,
            memory_policy: self.memory_policy.clone(),
            annotations: if has_agent { self.annotations.clone() } else { BTreeMap::new() },
            init,
        })
    }

    /// The namespaces that must not be the host's, each with the field that would change the host.
    pub fn needs_private(&self) -> impl Iterator<Item = (Kind, String)> {
        let fields = [
            (true, Kind::Mount, "root"),
            (self.hostname.is_some(), Kind::Uts, "hostname"),
            (self.domainname.is_some(), Kind::Uts, "domainname"),
            (!self.net_devices.is_empty(), Kind::Network, "linux.netDevices"),
        ];
        let fields = fields.into_iter().filter(|(used, ..)| *used);
        let sysctls = self.sysctls.iter();
        fields
            .map(|(_, kind, field)| (kind, field.to_owned()))
            .chain(sysctls.map(|sysctl| (sysctl.namespace, format!("sysctl {:?}", sysctl.key))))
    }

    /// Extends each read-only bind to the mounts below it.
    pub fn make_read_only_recursive(&mut self) {
        for mount in self.mounts.iter_mut().filter(|mount| mount.is_bind()) {
            mount.options.recursive_flags.on |= mount.options.flags.on & libc::MS_RDONLY;
        }
    }

    /// Whether `/dev` comes from the host as a whole, in which case nothing is created in it.
    pub fn binds_dev(&self) -> bool {
        self.mounts.iter().any(|mount| mount.is_bind() && mount.destination == Path::new("/dev"))
    }

    /// Those on the host. One in the rootfs may be in a mount that is yet to be made.
    pub fn bind_sources(&self) -> impl Iterator<Item = &Path> {
        self.mounts.iter().filter_map(|mount| match &mount.source {
            Source::Bind(bind) if !bind.path.starts_with(&self.root) => Some(bind.path.as_path()),
            _ => None,
        })
    }

    /// The host's uid of the user who is meant to manage the container's cgroup, if anyone is.
    pub fn cgroup_owner(&self) -> Option<u32> {
        let is_writable = |mount: &Mount| {
            matches!(mount.source, Source::Cgroups)
                && mount.destination == Path::new("/sys/fs/cgroup")
                && !mount.options.flags.read_only()
        };
        let (uid, maps) = (self.process.user.uid, self.namespaces.id_maps.as_ref());
        let owner = maps.map_or(Some(uid), |maps| maps.uids.to_host(uid));
        owner.filter(|_| {
            self.namespaces.creates(Kind::Cgroup) && self.mounts.iter().any(is_writable)
        })
    }

    fn check(&self) -> Result<()> {
        if let Some((kind, field)) = self.needs_private().find(|(k, _)| !self.namespaces.has(*k)) {
            let name = namespaces::name(kind);
            return Err(invalid(field, format_args!("needs a {name} namespace")));
        }
        if self.mount_label.as_ref().is_some_and(|label| label.contains('"')) {
            return Err(invalid("linux.mountLabel", "contains a quotation mark"));
        }
        // It runs unconfined in the rootfs, where a relative path would name the image's own file.
        if let Some(hook) = self.hooks.create_container.iter().find(|it| it.path().is_relative()) {
            let reason = format_args!("{:?} is not an absolute path", hook.path());
            return Err(invalid("hooks.createContainer", reason));
        }
        self.check_remounts()?;
        self.process.user.check_mapped(self.namespaces.id_maps.as_ref())
    }

    /// Without `bind`, a remount changes a filesystem wherever else it is mounted too.
    fn check_remounts(&self) -> Result<()> {
        for (index, mount) in self.mounts.iter().enumerate() {
            let is_remount = |mount: &Mount| matches!(mount.source, Source::Remount);
            let mut earlier = self.mounts[..index].iter().filter(|it| !is_remount(it));
            if is_remount(mount)
                && mount.options.bind.is_none()
                && !earlier.rfind(|it| mount.destination.starts_with(&it.destination)).is_some_and(
                    |it| {
                        it.destination == mount.destination
                            && matches!(it.source, Source::Filesystem { .. })
                    },
                )
            {
                let reason =
                    "remount without bind is only for a filesystem that this config has mounted";
                return Err(invalid(format_args!("mount {:?}", mount.destination), reason));
            }
        }
        Ok(())
    }
}

impl Config {
    fn ignored(&self) -> Vec<&'static str> {
        let personality = self.linux.personality.as_ref();
        let copies_up_elsewhere = |mount: &oci::Mount| {
            let options = mount.options().iter().flatten();
            mount.typ().as_deref() != Some("tmpfs")
                && options.into_iter().any(|it| it == "tmpcopyup")
        };
        let fields = [
            ("freebsd", !self.freebsd.is_empty()),
            ("solaris", !self.solaris.is_empty()),
            ("vm", !self.vm.is_empty()),
            ("windows", !self.windows.is_empty()),
            ("zos", !self.zos.is_empty()),
            ("linux.personality.flags", personality.is_some_and(|it| !it.flags.is_empty())),
            ("tmpcopyup on a mount that is no tmpfs", self.mounts.iter().any(copies_up_elsewhere)),
        ];
        fields.into_iter().filter(|(_, is_set)| *is_set).map(|(field, _)| field).collect()
    }
}

/// Checks a task, exec or namespace id. They become parts of file and cgroup names.
pub fn check_id(what: &str, id: &str) -> Result<()> {
    const MAX_LEN: usize = 76;
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"_+.-".contains(&byte);
    if id.len() > MAX_LEN {
        return Err(invalid(what, format_args!("is longer than {MAX_LEN} characters")));
    }
    if matches!(id, "" | "." | "..") || !id.bytes().all(allowed) {
        return Err(invalid(
            what,
            format_args!("{id:?} is not a name of letters, digits and _+.-"),
        ));
    }
    Ok(())
}
