//! The whole container, and the checks that span more than one field.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use oci_spec::runtime as oci;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::cgroup_path::CgroupPath;
use crate::devices::{self, DeviceNode, DevicePolicy};
use crate::error::{Result, invalid, look_up, unsupported};
use crate::hooks::Hooks;
use crate::json;
use crate::json::MAX_JSON_BYTES;
use crate::mount_options::{PROPAGATION, Propagation};
use crate::mounts::{Mount, Source};
use crate::namespaces::{self, Kind, Namespaces};
use crate::process::{self, Process};
use crate::resources::Resources;
use crate::seccomp::Profile;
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
    pub cgroup: Option<CgroupPath>,
    pub resources: Resources,
    pub device_policy: DevicePolicy,
    pub seccomp: Option<Profile>,
    pub personality: Option<u32>,
    pub memory_policy: Option<MemoryPolicy>,
    pub hooks: Hooks,
    pub annotations: BTreeMap<String, String>,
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
    seccomp: Option<Value>,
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
        let (profile, rest) =
            Profile::cut_out(config).filter(|_| config.len() <= MAX_JSON_BYTES).unzip();
        let config: Config = json::parse(rest.as_deref().unwrap_or(config))?;
        config.refuse_unsupported()?;
        let linux = config.linux;
        let root = config.root.filter(|root| !root.path().as_os_str().is_empty());
        let root = root.ok_or_else(|| invalid("root.path", "is missing"))?;
        let process = config.process.ok_or_else(|| invalid("process", "is missing"))?;
        let namespaces = Namespaces::new(
            &linux.namespaces,
            &linux.uid_mappings,
            &linux.gid_mappings,
            &linux.time_offsets,
        )?;
        let mounts = config.mounts.iter().map(|mount| Mount::new(mount, bundle, &namespaces));
        let sysctls = linux.sysctl.into_iter().map(|(key, value)| Sysctl::new(key, value));
        let plan = Self {
            process: Process::new(process)?,
            root: bundle.join(root.path()),
            root_read_only: root.readonly().unwrap_or(false),
            root_propagation: non_empty(linux.rootfs_propagation)
                .map(|name| look_up("linux.rootfsPropagation", PROPAGATION, &name))
                .transpose()?,
            hostname: non_empty(config.hostname),
            domainname: non_empty(config.domainname),
            mounts: mounts.collect::<Result<_>>()?,
            mount_label: non_empty(linux.mount_label),
            device_nodes: devices::nodes(&linux.devices)?,
            masked_paths: linux.masked_paths,
            read_only_paths: linux.readonly_paths,
            sysctls: sysctls.collect::<Result<_>>()?,
            net_devices: namespaces::net_devices(linux.net_devices)?,
            cgroup: non_empty(linux.cgroups_path).as_deref().map(CgroupPath::new).transpose()?,
            device_policy: DevicePolicy::new(&linux.resources.devices)?,
            resources: linux.resources,
            seccomp: profile.or(linux.seccomp.map(|profile| Profile(profile.to_string()))),
            personality: linux.personality.map(tuning::personality).transpose()?,
            memory_policy: linux.memory_policy.map(MemoryPolicy::new).transpose()?,
            hooks: config.hooks,
            annotations: config.annotations,
            namespaces,
        };
        plan.check()?;
        Ok(plan)
    }

    /// Plans a further process in this container, from the JSON of an OCI process.
    pub fn exec(&self, process: &[u8]) -> Result<Process> {
        let process = Process::new(json::parse(process)?)?.inheriting(&self.process);
        self.check_user(&process)?;
        Ok(process)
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

    /// Whether `/dev` comes from the host as a whole, in which case nothing is created in it.
    pub fn binds_dev(&self) -> bool {
        self.mounts.iter().any(|mount| mount.is_bind() && mount.destination == Path::new("/dev"))
    }

    pub fn bind_sources(&self) -> impl Iterator<Item = &Path> {
        self.mounts.iter().filter_map(|mount| match &mount.source {
            Source::Bind(bind) => Some(bind.path.as_path()),
            _ => None,
        })
    }

    /// The host's uid of the user who is meant to manage the container's cgroup, if anyone is.
    pub fn cgroup_owner(&self) -> Option<u32> {
        let is_writable = |mount: &Mount| {
            matches!(mount.source, Source::Cgroups) && !mount.options.flags.read_only()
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
        let unit_property =
            self.annotations.keys().find(|k| k.starts_with("org.systemd.property."));
        if let (Some(key), Some(CgroupPath::Systemd { .. })) = (unit_property, &self.cgroup) {
            return Err(unsupported(format_args!("annotation {key:?}")));
        }
        if self.mount_label.as_ref().is_some_and(|label| label.contains('"')) {
            return Err(invalid("linux.mountLabel", "contains a quotation mark"));
        }
        self.hooks.check()?;
        self.check_user(&self.process)
    }

    fn check_user(&self, process: &Process) -> Result<()> {
        let Some(maps) = &self.namespaces.id_maps else { return Ok(()) };
        let user = &process.user;
        let gids = user.groups.iter().chain([&user.gid]).map(|gid| ("gid", &maps.gids, *gid));
        match gids.chain([("uid", &maps.uids, user.uid)]).find(|(_, map, id)| !map.covers(*id)) {
            Some((kind, _, id)) => {
                Err(invalid("process.user", format_args!("{kind} {id} is not mapped")))
            }
            None => Ok(()),
        }
    }
}

impl Config {
    fn refuse_unsupported(&self) -> Result<()> {
        let fields = [
            ("freebsd", !self.freebsd.is_empty()),
            ("solaris", !self.solaris.is_empty()),
            ("vm", !self.vm.is_empty()),
            ("windows", !self.windows.is_empty()),
            ("zos", !self.zos.is_empty()),
            ("linux.intelRdt", self.linux.intel_rdt.is_some()),
        ];
        fields.iter().find(|(_, used)| *used).map_or(Ok(()), |(field, _)| Err(unsupported(field)))
    }
}

pub(crate) fn non_empty(text: String) -> Option<String> {
    (!text.is_empty()).then_some(text)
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
