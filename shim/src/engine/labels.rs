//! AppArmor profiles and SELinux labels.

use std::fs;
use std::path::Path;

use runtime_spec::process::Process;

use super::procfs::Procfs;
use crate::base::error::{Context, Result, fail};

/// Without this check a label could be taken in by another security module, or by none.
pub(super) fn check_available(process: &Process) -> Result<()> {
    if apparmor_profile(process).is_some() && !has_apparmor() {
        fail!("process.apparmorProfile is set, but AppArmor is not enabled on this host");
    }
    check_selinux("process.selinuxLabel", process.selinux_label.as_deref())
}

pub(super) fn check_selinux(field: &str, label: Option<&str>) -> Result<()> {
    if label.is_some() && !Path::new("/sys/fs/selinux/enforce").exists() {
        fail!("{field} is set, but SELinux is not enabled on this host");
    }
    Ok(())
}

/// They take effect at the next `execve`, in this process or one that it forks.
pub(super) fn set_for_exec(process: &Process, procfs: &Procfs) -> Result<()> {
    if let Some(profile) = apparmor_profile(process) {
        let set = procfs.write("thread-self/attr/apparmor/exec", &format!("exec {profile}"));
        // Its own words would be "no such file or directory", which reads as a missing program.
        if set == Err(nix::errno::Errno::ENOENT) {
            fail!("the AppArmor profile {profile:?} is not loaded");
        }
        set.context(format_args!("apply the AppArmor profile {profile:?}"))?;
    }
    if let Some(label) = &process.selinux_label {
        let set = procfs.write("thread-self/attr/exec", label);
        set.context(format_args!("apply the SELinux label {label:?}"))?;
    }
    Ok(())
}

/// Gives the keyrings that `create` makes the container's label.
pub(super) fn while_creating_keys(
    process: &Process,
    procfs: &Procfs,
    create: impl Fn() -> Result<()>,
) -> Result<()> {
    const FILE: &str = "thread-self/attr/keycreate";
    let Some(label) = &process.selinux_label else { return create() };
    procfs.write(FILE, label).context(format_args!("label the keyring {label:?}"))?;
    create()?;
    procfs.write(FILE, "\n").context("reset the keyring label")
}

/// Without AppArmor, every process is unconfined already.
fn apparmor_profile(process: &Process) -> Option<&str> {
    process.apparmor_profile.as_deref().filter(|name| *name != "unconfined" || has_apparmor())
}

fn has_apparmor() -> bool {
    fs::read("/sys/module/apparmor/parameters/enabled").is_ok_and(|on| on.starts_with(b"Y"))
}
