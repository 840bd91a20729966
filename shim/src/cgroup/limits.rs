//! Limits and device rules. Writing one can block, so this runs in a helper.

use std::fs::File;

use nix::errno::Errno;
use runtime_spec::device_program;
use runtime_spec::devices::DevicePolicy;
use runtime_spec::resources::{Current, Need, Resources, Version, Write};

use super::{Cgroup, systemd, unit_properties, write};
use crate::error::{Context, Result, Tolerate, fail};
use crate::sys;

impl Cgroup {
    /// For a new container.
    pub fn confine(&self, limits: &[Write], devices: &DevicePolicy) -> Result<()> {
        self.set_limits(limits, Some(devices))?;
        self.restrict_devices(devices).context("apply the device rules")
    }

    /// Leaves the device rules alone: containerd sends the old ones along with every update.
    pub fn update(&self, resources: &Resources) -> Result<()> {
        let number = |file| self.read(file).split_whitespace().next()?.parse().ok();
        let current = Current {
            cpu_quota: number("cpu.max"),
            memory_limit: number("memory.max"),
            memory_usage: self.memory_usage().unwrap_or(0).cast_signed(),
        };
        self.set_limits(&resources.writes(self.version(), &current)?, None)
    }

    fn set_limits(&self, limits: &[Write], devices: Option<&DevicePolicy>) -> Result<()> {
        let mut limits = limits.to_vec();
        if let Some(unit) = &self.unit {
            // systemd rewrites the files from its own figures at every reload, so tell it first.
            let mut properties = unit_properties::for_limits(&mut limits, self)?;
            if let (Version::V1, Some(devices)) = (self.version(), devices) {
                properties.extend(unit_properties::for_devices(devices)?);
            }
            systemd::set_properties(unit, &properties)?;
        }
        limits.iter().try_for_each(|limit| self.apply(limit))
    }

    fn apply(&self, limit: &Write) -> Result<()> {
        let Write { file, value, need } = limit;
        let written = match self.directory(limit.controller()) {
            Ok(directory) => write(&directory.join(file), value).tolerate(Errno::ENOENT),
            Err(_) => Ok(None),
        };
        match (written, need) {
            (Ok(Some(())), _) | (_, Need::Attempt) | (Ok(None), Need::IfPresent) => Ok(()),
            (_, Need::OrElse(other)) => self.apply(other),
            (Ok(None), _) => fail!("set {file} to {value:?}: this host's cgroups do not have it"),
            (Err(error), _) => Err(error).context(format_args!("set {file} to {value:?}")),
        }
    }

    fn restrict_devices(&self, policy: &DevicePolicy) -> Result<()> {
        let directory = self.directory("devices")?;
        if policy.allows_everything() && self.version() == Version::V2 {
            return Ok(());
        }
        if self.version() == Version::V2 {
            let program = device_program::compile(policy);
            return Ok(sys::security::attach_device_program(File::open(directory)?, &program)?);
        }
        let [allow, deny] = ["devices.allow", "devices.deny"].map(|file| directory.join(file));
        let (default, exceptions) =
            if policy.allow_by_default { (allow, deny) } else { (deny, allow) };
        write(&default, "a")?;
        let mut rules = policy.exceptions()?.into_iter();
        rules.try_for_each(|rule| write(&exceptions, &rule.to_string()).context(rule))
    }
}
