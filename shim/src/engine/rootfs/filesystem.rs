//! A new mount of a filesystem, configured option by option so that the kernel can name a bad one.

use std::path::Path;

use nix::errno::Errno;
use nix::mount::{MntFlags, umount2};
use runtime_spec::mount_options::{Depth, Flags, MountOptions};

use crate::base::error::{Context, Error, Result, fail};
use crate::sys::mount::{self, Filesystem, Mount};

/// fsconfig takes no longer value.
const MAX_VALUE: usize = 255;

pub(super) fn create(
    kind: &str,
    device: &str,
    options: &MountOptions,
    label: Option<&str>,
) -> Result<Mount> {
    let filesystem = match Filesystem::open(kind) {
        Err(Errno::ENODEV) => fail!("this kernel has no filesystem of that type"),
        opened => opened?,
    };
    let explain = |errno: Errno| match filesystem.complaint() {
        Some(complaint) => Error::from(errno).during(complaint),
        None => errno.into(),
    };
    let set = |key: &str, value| {
        filesystem.set(key, value).map_err(explain).context(format_args!("option {key:?}"))
    };

    if !device.is_empty() {
        set("source", Some(device))?;
    }
    for word in options.flags.superblock_words() {
        set(word, None)?;
    }
    for word in &options.data {
        match word.split_once('=') {
            None => set(word, None)?,
            Some((key, value)) => set(key, Some(value.trim_matches('"')))?,
        }
    }
    if let Some(label) = context(kind, options, label) {
        set("context", Some(label))?;
    }
    filesystem.mount(options.flags.attributes().set).map_err(explain)
}

pub(super) fn has_long_value(device: &str, options: &MountOptions) -> bool {
    let values = options.data.iter().filter_map(|word| Some(word.split_once('=')?.1));
    values.chain([device]).any(|value| value.len() > MAX_VALUE)
}

/// Only mount(2) takes a long value, and it needs a path. So the mount is made on `staging`, a path
/// that no container controls, and taken from there.
pub(super) fn create_by_path(
    kind: &str,
    device: &str,
    options: &MountOptions,
    label: Option<&str>,
    staging: &Path,
) -> Result<Mount> {
    let context = context(kind, options, label).map(|label| format!("context=\"{label}\""));
    let data = Vec::from_iter(options.data.iter().cloned().chain(context));
    mount::by_path(device.as_ref(), staging, kind, options.flags.on, &data)?;
    let mount = Mount::bind(staging, Depth::Top)?;
    umount2(staging, MntFlags::MNT_DETACH)?;
    Ok(mount)
}

fn context<'a>(kind: &str, options: &MountOptions, label: Option<&'a str>) -> Option<&'a str> {
    // These have one superblock for many mounts, or are labelled by the policy.
    let takes_label = !matches!(kind, "proc" | "sysfs" | "mqueue" | "cgroup2");
    label.filter(|_| takes_label && options.value("context").is_none())
}

/// With no flag given a bind keeps its source's. With any, it has only those given, as in runc.
pub(super) fn set_bind_flags(mount: &Mount, flags: Flags) -> Result<()> {
    if flags.is_empty() {
        return Ok(());
    }
    match mount.set_attributes(flags.replacing().attributes(), Depth::Top) {
        // A user namespace locks the source's flags on. They stay, unless one is refused by name.
        Err(Errno::EPERM) => mount.set_attributes(flags.despite_locks().attributes(), Depth::Top),
        set => set,
    }
    .context("set its flags")
}

/// A tmpfs of the engine's own.
pub(super) fn tmpfs(options: &MountOptions, label: Option<&str>) -> Result<Mount> {
    create("tmpfs", "tmpfs", options, label)
}
