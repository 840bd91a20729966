//! The transient scope that systemd keeps for a container.
//!
//! Each exchange has a helper to itself: D-Bus can hang.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use runtime_spec::resources::{Version, Write};
use runtime_spec::unit_property::UnitProperty;
use serde::Serialize;
use zvariant::{DynamicType, OwnedObjectPath, OwnedValue};

use super::Unit;
use super::dbus::{Connection, Message, Target};
use super::unit_properties::{self, Property};
use crate::base::error::{Context, Error, Kind, Result, fail};
use crate::child::{Child, Helper};

const BUS: &str = "/run/dbus/system_bus_socket";
const PRIVATE_SOCKET: &str = "/run/systemd/private";
const MANAGER: Target = Target {
    service: "org.freedesktop.systemd1",
    object: "/org/freedesktop/systemd1",
    interface: "org.freedesktop.systemd1.Manager",
};
const TIMEOUT: Duration = Duration::from_secs(30);

pub fn is_running() -> bool {
    Path::new("/run/systemd/system").is_dir()
}

/// Where the unit's cgroup is, below the root of a hierarchy.
pub(super) fn directory(Unit { name, slice }: &Unit) -> Result<PathBuf> {
    if !is_running() {
        fail!("linux.cgroupsPath asks for the scope {name:?}, but systemd is not running");
    }
    let Some(parents) = slice_directory(slice) else {
        return Err(Error::new(Kind::Invalid, format_args!("{slice:?} is not a valid slice")));
    };
    Ok(parents.join(name))
}

/// A dash nests: `a-b.slice` is `a.slice/a-b.slice`. The top is `-.slice`.
fn slice_directory(slice: &str) -> Option<PathBuf> {
    let name = slice.strip_suffix(".slice")?;
    if name == "-" {
        return Some(PathBuf::new());
    }
    if name.split('-').any(|part| part.is_empty() || part.contains('/')) {
        return None;
    }
    let ends = name.match_indices('-').map(|(end, _)| end).chain([name.len()]);
    Some(ends.map(|end| format!("{}.slice", &name[..end])).collect())
}

/// Starts the scope around a placeholder process, which it returns.
pub(super) fn start(
    unit: &Unit,
    version: Version,
    limits: &[Write],
    annotated: &[UnitProperty],
) -> Result<Child> {
    let placeholder = Helper::new(c"shim:scope").spawn(|_, channel| {
        let mut manager = Manager::connect()?;
        let mut properties = unit_properties::at_start(unit, version, limits, manager.version()?);
        properties.extend(annotated.iter().map(unit_properties::from_annotation));
        let no_other_units: &[(&str, &[Property])] = &[];
        let arguments = (&unit.name, "replace", properties, no_other_units);
        let mut reply = manager.call("StartTransientUnit", &arguments)?;
        if reply.is("UnitExists") {
            manager.call("ResetFailedUnit", &(&unit.name,))?;
            reply = manager.call("StartTransientUnit", &arguments)?;
        }
        // Until then the scope may not exist.
        manager.await_job(reply)?;
        channel.send(&(), &[])?;
        channel.await_signal()
    })?;
    placeholder
        .receive_blocking::<()>(TIMEOUT)
        .context(format_args!("start unit {}", unit.name))?;
    Ok(placeholder)
}

pub(super) fn set_properties(unit: &Unit, properties: &[Property]) -> Result<()> {
    if properties.is_empty() {
        return Ok(());
    }
    exchange(TIMEOUT, |manager| {
        let (until_reboot, version) = (true, manager.version()?);
        let properties: Vec<_> =
            properties.iter().filter(|it| unit_properties::is_known_to(version, it)).collect();
        manager
            .call("SetUnitProperties", &(&unit.name, until_reboot, properties))?
            .checked()
            .map(drop)
    })
    .context(format_args!("set the limits of unit {}", unit.name))
}

pub(super) fn stop(unit: &Unit, deadline: Instant) -> Result<()> {
    exchange(deadline.saturating_duration_since(Instant::now()), |manager| {
        let reply = manager.call("StopUnit", &(&unit.name, "replace"))?;
        if reply.is("NoSuchUnit") {
            return Ok(());
        }
        manager.await_job(reply)?;
        // A scope that saw an OOM kill stays loaded, as failed, until it is reset. Another is gone.
        manager.call("ResetFailedUnit", &(&unit.name,)).map(drop)
    })
    .context(format_args!("stop unit {}", unit.name))
}

fn exchange(max_wait: Duration, talk: impl Fn(&mut Manager) -> Result<()>) -> Result<()> {
    Helper::new(c"shim:systemd").call(|| talk(&mut Manager::connect()?))?.answer_blocking(max_wait)
}

struct Manager(Connection);

impl Manager {
    /// The bus comes first, because it holds calls while systemd re-executes itself.
    fn connect() -> Result<Self> {
        let connection = Self::join_bus().or_else(|_| Connection::open(PRIVATE_SOCKET));
        connection.map(Self).context("connect to systemd")
    }

    fn join_bus() -> Result<Connection> {
        const NAME: &str = "org.freedesktop.DBus";
        let daemon = Target { service: NAME, object: "/org/freedesktop/DBus", interface: NAME };
        let mut bus = Connection::open(BUS)?;
        bus.call(daemon, "Hello", &())?.checked()?;
        let rule = format!("type='signal',sender='{}',member='JobRemoved'", MANAGER.service);
        bus.call(daemon, "AddMatch", &(rule,))?.checked().map(|_| bus)
    }

    fn call(
        &mut self,
        method: &str,
        arguments: &(impl Serialize + DynamicType),
    ) -> Result<Message> {
        self.0.call(MANAGER, method, arguments)
    }

    fn version(&mut self) -> Result<u32> {
        let properties = Target { interface: "org.freedesktop.DBus.Properties", ..MANAGER };
        let reply = self.0.call(properties, "Get", &(MANAGER.interface, "Version"))?.checked()?;
        let text = String::try_from(reply.body::<OwnedValue>()?)?;
        Ok(text.split(|c: char| !c.is_ascii_digit()).find_map(|n| n.parse().ok()).unwrap_or(0))
    }

    /// `reply` names the job.
    fn await_job(&mut self, reply: Message) -> Result<()> {
        let reply = reply.checked()?;
        let job: OwnedObjectPath = reply.body()?;
        loop {
            let (_, path, _, result): (u32, OwnedObjectPath, String, String) =
                self.0.signal_after(&reply, "JobRemoved")?.body()?;
            match result.as_str() {
                _ if path != job => {}
                "done" => return Ok(()),
                _ => fail!("the job ended as {result}"),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::slice_directory;

    #[test]
    fn a_dash_nests_a_slice() {
        let nested = "a.slice/a-b.slice/a-b-c_1.slice";
        for (slice, directory) in
            [("-.slice", ""), ("a.slice", "a.slice"), ("a-b-c_1.slice", nested)]
        {
            assert_eq!(slice_directory(slice), Some(directory.into()), "{slice}");
        }
        for slice in ["a", ".slice", "a--b.slice", "-a.slice", "a-.slice", "a/b.slice"] {
            assert_eq!(slice_directory(slice), None, "{slice}");
        }
    }
}
