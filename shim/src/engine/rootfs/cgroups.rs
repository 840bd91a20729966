//! The mount type `cgroup`, which means whatever the host has.

use std::path::Path;

use nix::errno::Errno;
use nix::unistd;
use runtime_spec::Plan;
use runtime_spec::mount_options::{Depth, Flags, MountOptions};
use runtime_spec::namespaces::Kind;
use runtime_spec::resources::Version;

use super::filesystem::{self, set_bind_flags};
use super::pivot::PRIVATE;
use crate::base::error::{Context, Result, Tolerate};
use crate::cgroup::{self, Cgroup};
use crate::engine::root::{Make, Root};
use crate::sys::mount::Mount;

/// The cgroup v2 hierarchy, or on v1 an empty tmpfs for [`fill`].
pub(super) fn top(plan: &Plan, cgroup: &Cgroup, flags: Flags) -> Result<Mount> {
    if cgroup.version() == Version::V1 {
        let options = MountOptions { flags: flags.writable(), ..MountOptions::new(&["mode=755"]) };
        return filesystem::tmpfs(&options, plan.mount_label.as_deref());
    }
    if plan.namespaces.creates(Kind::Cgroup) {
        let options = MountOptions { flags, ..MountOptions::default() };
        return filesystem::create("cgroup2", "cgroup", &options, None);
    }
    // Mounting cgroup2 afresh from the host's cgroup namespace would reset the host's options.
    let is_hosts = !plan.namespaces.has(Kind::Cgroup);
    let mount =
        bind(if is_hosts { Path::new(cgroup::ROOT) } else { cgroup.directory("cgroup")? }, flags)?;
    // It stands for a fresh mount, which has no tie to the host's.
    mount.set_propagation(PRIVATE)?;
    Ok(mount)
}

/// On v1, shows the container its own directory in each hierarchy.
pub(super) fn fill(plan: &Plan, cgroup: &Cgroup, top: &Mount, flags: Flags) -> Result<()> {
    if cgroup.version() == Version::V2 {
        return Ok(());
    }
    let root = Root::new(top.0.try_clone()?);
    for directory in cgroup.directories().filter(|directory| !directory.controllers.is_empty()) {
        let name = Path::new(directory.mount.file_name().unwrap_or_default());
        let target = root.make(&Path::new("/").join(name), Make::Directory)?;
        let mount = bind(&directory.path, flags).context(name.display())?;
        if plan.namespaces.has(Kind::Cgroup) {
            mount.set_propagation(PRIVATE)?;
        }
        mount.attach(target)?;
        // "cpu" leads to "cpu,cpuacct".
        for controller in name.to_string_lossy().split(',') {
            unistd::symlinkat(name, top, controller).tolerate(Errno::EEXIST)?;
        }
    }
    Ok(top.set_attributes(flags.attributes(), Depth::Top)?)
}

/// Each bind gets the flags, or a read-only mount would be writable below its top (CVE-2023-25809).
fn bind(source: &Path, flags: Flags) -> Result<Mount> {
    let mount = Mount::bind(source, Depth::Top)?;
    set_bind_flags(&mount, flags)?;
    Ok(mount)
}
