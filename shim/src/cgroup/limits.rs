//! Limits and device rules. Writing one can block, so this runs in a helper.

use std::fs::{self, File};
use std::io::Write as _;

use nix::errno::Errno;
use runtime_spec::device_program;
use runtime_spec::devices::DevicePolicy;
use runtime_spec::resources::{Current, Need, Resources, Version, Write};

use super::{Cgroup, systemd, unit_properties, write};
use crate::base::error::{Context, Result, Tolerate, fail};
use crate::sys;

impl Cgroup {
    /// For a new container.
    pub fn confine(&self, limits: &[Write], devices: &DevicePolicy) -> Result<()> {
        self.set_limits(limits, Some(devices))?;
        self.restrict_devices(devices).context("apply the device rules")
    }

    pub fn warn_of_ignored(&self, id: &str, resources: &Resources) {
        for field in resources.ignored(self.version()) {
            log::warn!("{id}: ignoring linux.resources.{field}, which this host's cgroups lack");
        }
    }

    /// Applies all of it, or none. It leaves the device rules alone: containerd sends the old ones
    /// along with every update.
    pub fn update(&self, resources: &Resources) -> Result<()> {
        let number = |file| -> Result<Option<i64>> {
            Ok(self.read(file)?.split_whitespace().next().and_then(|word| word.parse().ok()))
        };
        let current = Current {
            cpu_quota: number("cpu.max")?,
            memory_limit: number("memory.max")?,
            swap_limit: number("memory.swap.max")?,
            memory_usage: self.memory_usage()?.unwrap_or(0).cast_signed(),
        };
        let changes = resources.changes(self.version(), &current)?;
        // One controller at a time: systemd applies what it is told at once, and a lower limit on
        // memory, which comes late, can kill.
        let mut undo = Vec::new();
        let outcome = by_controller(&changes).try_for_each(|changes| {
            undo.push(self.undoing(changes)?);
            self.set_limits(changes, None)
        });
        let Err(error) = outcome else { return Ok(()) };
        let undone: Vec<_> =
            undo.iter().rev().map(|writes| self.set_limits(writes, None)).collect();
        let undone: Result<()> = undone.into_iter().collect();
        undone.context(format_args!("{error}; then, to undo the rest")).and(Err(error))
    }

    /// The writes that would take `changes` back.
    fn undoing(&self, changes: &[Write]) -> Result<Vec<Write>> {
        // Going idle loses the weight.
        let weight =
            Write::new(if self.version() == Version::V1 { "cpu.shares" } else { "cpu.weight" }, "");
        let mut touched = Vec::new();
        for change in changes {
            touched.push(change);
            touched.extend((change.file == "cpu.idle").then_some(&weight));
            if let Need::OrElse(other) = &change.need {
                touched.push(other);
            }
        }
        // While it is idle, it has none that could be written.
        let is_idle = self.read("cpu.idle")?.trim() == "1";
        touched.retain(|change| !is_idle || change.file != weight.file);

        let mut undo = Vec::new();
        for change in touched {
            let Ok(directory) = self.directory(change.controller()) else { continue };
            // EINVAL: the file holds no value, as `memory.reclaim`.
            let before = fs::read_to_string(directory.join(&change.file)).tolerate(Errno::ENOENT);
            let before =
                before.tolerate(Errno::EINVAL).context(format_args!("read {}", change.file))?;
            undo.extend(before.flatten().map(|before| change.undoing(&before)));
        }
        Ok(undo)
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
        by_controller(&limits).try_for_each(|limits| self.apply_together(limits.iter().collect()))
    }

    /// The kernel checks a controller's files against each other, such as a quota and its burst, and
    /// the order that works depends on the old values. So what it refuses is tried again later.
    fn apply_together(&self, mut pending: Vec<&Write>) -> Result<()> {
        loop {
            let (mut deferred, mut refusal) = (Vec::<&Write>::new(), None);
            for limit in &pending {
                // Among the writes to one file, the last must stay the last.
                if deferred.iter().any(|earlier| earlier.file == limit.file) {
                    deferred.push(limit);
                } else if let Err(error) = self.apply(limit) {
                    deferred.push(limit);
                    refusal.get_or_insert(error);
                }
            }
            match refusal {
                None => return Ok(()),
                Some(error) if deferred.len() == pending.len() => return Err(error),
                Some(_) => pending = deferred,
            }
        }
    }

    fn apply(&self, limit: &Write) -> Result<()> {
        let Write { file, value, need } = limit;
        let written = match self.directory(limit.controller()) {
            Ok(directory) => write(&directory.join(file), value).tolerate(Errno::ENOENT),
            Err(_) => Ok(None),
        };
        match (written, need) {
            (Ok(Some(())), _) | (Ok(None), Need::IfPresent) => Ok(()),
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
        // The kernel takes one rule from each write.
        let mut exceptions = File::options().write(true).open(exceptions)?;
        for rule in policy.exceptions()? {
            exceptions.write_all(rule.to_string().as_bytes()).context(rule)?;
        }
        Ok(())
    }
}

fn by_controller(writes: &[Write]) -> impl Iterator<Item = &[Write]> {
    writes.chunk_by(|one, next| one.controller() == next.controller())
}
