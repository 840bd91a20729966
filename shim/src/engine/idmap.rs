//! Id maps, and the mounts that a mapped root cannot make for itself. This runs in the builder.

use std::fs::{self, File};
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use nix::sched::{CloneFlags, setns, unshare};
use nix::unistd::Pid;
use runtime_spec::Plan;
use runtime_spec::id_map::{IdMap, IdMaps};
use runtime_spec::mounts::Source;
use runtime_spec::namespaces::Kind;

use super::{Launch, Role, only_fd};
use crate::base::error::{Context, Error, Result, fail};
use crate::child::Helper;
use crate::sys::mount::Mount;
use crate::sys::pidfd::Pidfd;

/// The builder as a whole has a deadline, which the shim keeps.
const NO_TIMEOUT: Duration = Duration::MAX;

/// Writes the maps of a new user namespace, or checks those of a joined one, and returns them.
pub(super) fn settle(joiner: Pid, launch: &Launch) -> Result<IdMaps> {
    let namespaces = &launch.confinement.namespaces;
    let is_new = matches!(launch.role, Role::Init(_)) && namespaces.creates(Kind::User);
    if let Some(maps) = namespaces.id_maps.as_ref().filter(|_| is_new) {
        return write(joiner, maps).map(|()| maps.clone());
    }
    let read = |file| {
        let text = fs::read_to_string(format!("/proc/{joiner}/{file}"))?;
        IdMap::parse(&text).ok_or_else(|| Error::failed("the joined user namespace has no id maps"))
    };
    let actual = IdMaps { uids: read("uid_map")?, gids: read("gid_map")? };
    if namespaces.id_maps.as_ref().is_some_and(|planned| *planned != actual) {
        fail!("the id mappings differ from those of the user namespace that is joined");
    }
    Ok(actual)
}

fn write(pid: Pid, maps: &IdMaps) -> Result<()> {
    fs::write(format!("/proc/{pid}/uid_map"), maps.uids.to_string()).context("set uidMappings")?;
    fs::write(format!("/proc/{pid}/gid_map"), maps.gids.to_string()).context("set gidMappings")
}

/// A user namespace that exists only to lend its maps to a mount.
pub(super) fn namespace_with(maps: &IdMaps) -> Result<OwnedFd> {
    let holder = Helper::new(c"shim:idmap").spawn(|_, channel| {
        unshare(CloneFlags::CLONE_NEWUSER).context("create a user namespace")?;
        channel.send(&(), &[])?;
        channel.await_signal()
    })?;
    holder.receive_blocking::<()>(NO_TIMEOUT)?;
    write(holder.process().pid, maps)?;
    namespace_of(holder.process().pid)
}

fn namespace_of(unreaped_child: Pid) -> Result<OwnedFd> {
    Ok(File::open(format!("/proc/{unreaped_child}/ns/user"))
        .context("open the user namespace")?
        .into())
}

/// Clones a bind source with the host's rights. That happens in init's mount namespace, where the
/// source has the container's propagation and the kernel has locked its flags.
pub(super) fn open_source(plan: &Plan, index: usize, init: &Pidfd) -> Result<Mount> {
    let Some(Source::Bind(bind)) = plan.mounts.get(index).map(|mount| &mount.source) else {
        fail!("mount {index} is not a bind mount");
    };
    let doing = format_args!("mount {:?} on {:?}", bind.path, plan.mounts[index].destination);
    let opener = Helper::new(c"shim:source").keep([init.as_fd()]).spawn(|_, channel| {
        setns(init, CloneFlags::CLONE_NEWNS)?;
        channel.send(&(), &[Mount::bind(&bind.path, bind.depth)?.as_fd()])
    })?;
    let source = Mount(only_fd(opener.receive_blocking::<()>(NO_TIMEOUT).context(doing)?.1)?);
    if let Some(idmap) = &bind.idmap {
        let namespace = match idmap.maps.as_ref().filter(|_| idmap.maps != plan.namespaces.id_maps)
        {
            Some(maps) => namespace_with(maps)?,
            None => namespace_of(init.pid)?,
        };
        let mapped = source.set_idmap(namespace, idmap.depth);
        mapped.context(format_args!("{doing}: idmap it (its filesystem must support that)"))?;
    }
    Ok(source)
}
