//! The transient scope that systemd keeps for a container.
//!
//! Each exchange has a helper to itself: D-Bus can hang, and zbus starts threads.

use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use runtime_spec::resources::{Version, Write};
use zbus::blocking::connection::Builder;
use zbus::blocking::{Connection, MessageIterator};
use zbus::zvariant::{DynamicType, OwnedObjectPath};
use zbus::{MatchRule, Message};

use super::Unit;
use super::unit_properties::{self, Property};
use crate::child::{Child, Helper};
use crate::error::{Context, Error, Kind, Result, fail};

const BUS: &str = "/run/dbus/system_bus_socket";
const PRIVATE_SOCKET: &str = "/run/systemd/private";
const SERVICE: &str = "org.freedesktop.systemd1";
const OBJECT: &str = "/org/freedesktop/systemd1";
const MANAGER: &str = "org.freedesktop.systemd1.Manager";
const LIMIT: Duration = Duration::from_secs(30);

/// Where the unit's cgroup is, below the root of a hierarchy.
pub(super) fn directory(Unit { name, slice }: &Unit) -> Result<PathBuf> {
    if !Path::new("/run/systemd/system").is_dir() {
        fail!("linux.cgroupsPath asks for the scope {name:?}, but systemd is not running");
    }
    let parents = cgroups_rs::systemd::utils::expand_slice(slice)
        .map_err(|_| Error::new(Kind::Invalid, format_args!("{slice:?} is not a valid slice")))?;
    Ok(Path::new(parents.trim_start_matches('/')).join(name))
}

/// Starts the scope around a placeholder process, which it returns.
pub(super) fn start(unit: &Unit, version: Version, limits: &[Write]) -> Result<Child> {
    let placeholder = Helper::new(c"shim:scope").spawn(|_, channel| {
        let manager = Manager::connect()?;
        let properties = unit_properties::at_start(unit, version, limits, manager.version()?);
        let no_other_units: &[(&str, &[Property])] = &[];
        let arguments = (&unit.name, "replace", properties, no_other_units);
        match manager.run_job("StartTransientUnit", &arguments) {
            Err(error) if is(&error, "UnitExists") => {
                manager.call("ResetFailedUnit", &(&unit.name,))?;
                manager.run_job("StartTransientUnit", &arguments)?;
            }
            started => started?,
        }
        channel.send(&(), &[])?;
        channel.await_signal()
    })?;
    placeholder.receive_blocking::<()>(LIMIT).context(format_args!("start unit {}", unit.name))?;
    Ok(placeholder)
}

pub(super) fn set_properties(unit: &Unit, properties: &[Property]) -> Result<()> {
    if properties.is_empty() {
        return Ok(());
    }
    exchange(LIMIT, |manager| {
        let until_reboot = true;
        manager.call("SetUnitProperties", &(&unit.name, until_reboot, properties)).map(drop)
    })
    .context(format_args!("set the limits of unit {}", unit.name))
}

pub(super) fn stop(unit: &Unit, deadline: Instant) -> Result<()> {
    exchange(deadline.saturating_duration_since(Instant::now()), |manager| {
        // A scope that saw an OOM kill stays loaded, as failed, until it is reset.
        let stopped = manager.run_job("StopUnit", &(&unit.name, "replace"));
        match stopped.and_then(|()| manager.call("ResetFailedUnit", &(&unit.name,))) {
            Err(error) if !is(&error, "NoSuchUnit") => Err(error),
            _ => Ok(()),
        }
    })
    .context(format_args!("stop unit {}", unit.name))
}

fn exchange(limit: Duration, talk: impl Fn(&Manager) -> zbus::Result<()>) -> Result<()> {
    Helper::new(c"shim:systemd").call(|| Ok(talk(&Manager::connect()?)?))?.answer_blocking(limit)
}

fn is(error: &zbus::Error, name: &str) -> bool {
    matches!(error, zbus::Error::MethodError(full, ..) if full.rsplit('.').next() == Some(name))
}

struct Manager(Connection);

impl Manager {
    /// The bus comes first, because it holds calls while systemd re-executes itself.
    fn connect() -> Result<Self> {
        let on_bus = UnixStream::connect(BUS).map(|bus| Builder::async_io_unix_stream(bus).build());
        if let Ok(Ok(connection)) = on_bus {
            return Ok(Self(connection));
        }
        let socket = UnixStream::connect(PRIVATE_SOCKET).context("connect to systemd")?;
        Ok(Self(Builder::async_io_unix_stream(socket).p2p().build()?))
    }

    fn call(
        &self,
        method: &str,
        body: &(impl serde::Serialize + DynamicType),
    ) -> zbus::Result<Message> {
        self.0.call_method(Some(SERVICE), OBJECT, Some(MANAGER), method, body)
    }

    fn version(&self) -> zbus::Result<u32> {
        let properties = Some("org.freedesktop.DBus.Properties");
        let reply =
            self.0.call_method(Some(SERVICE), OBJECT, properties, "Get", &(MANAGER, "Version"))?;
        let text = String::try_from(reply.body().deserialize::<zbus::zvariant::OwnedValue>()?)?;
        Ok(text.split(|c: char| !c.is_ascii_digit()).find_map(|n| n.parse().ok()).unwrap_or(0))
    }

    /// Calls a method that queues a job, and waits for the job. Until then the scope may not exist.
    fn run_job(
        &self,
        method: &str,
        body: &(impl serde::Serialize + DynamicType),
    ) -> zbus::Result<()> {
        let rule = MatchRule::builder().msg_type(zbus::message::Type::Signal);
        let rule = rule.path(OBJECT)?.interface(MANAGER)?.member("JobRemoved")?.build();
        // A full queue would stop the connection, our own reply included.
        let removals = MessageIterator::for_match_rule(rule, &self.0, Some(4096))?;
        let reply = self.call(method, body)?;
        let job: OwnedObjectPath = reply.body().deserialize()?;
        for removal in removals {
            let removal = removal?;
            if self.0.is_bus() && removal.header().sender() != reply.header().sender() {
                continue;
            }
            let (_, path, _, result): (u32, OwnedObjectPath, String, String) =
                removal.body().deserialize()?;
            match (path == job, result.as_str()) {
                (false, _) => {}
                (true, "done") => return Ok(()),
                (true, _) => {
                    return Err(zbus::Error::Failure(format!("the job ended as {result}")));
                }
            }
        }
        Err(zbus::Error::Failure("systemd closed the connection".into()))
    }
}
