//! A new mount of a filesystem, configured option by option so that the kernel can name a bad one.

use nix::errno::Errno;
use runtime_spec::mount_options::MountOptions;

use crate::error::{Context, Error, Result, fail};
use crate::sys::mount::{Filesystem, Mount};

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
        Some(complaint) => Error::failed(format_args!("{complaint}: {}", Error::from(errno))),
        None => errno.into(),
    };
    let set = |key: &str, value| {
        filesystem.set(key, value).map_err(explain).context(format_args!("option {key:?}"))
    };

    if !device.is_empty() {
        set("source", Some(device))?;
    }
    options.flags.superblock_words().try_for_each(|word| set(word, None))?;
    for word in &options.data {
        match word.split_once('=') {
            None => set(word, None)?,
            Some(("lowerdir", layers)) if layers.len() > MAX_VALUE => {
                layers.split(':').try_for_each(|layer| set("lowerdir+", Some(layer)))?;
            }
            Some((key, value)) => set(key, Some(value.trim_matches('"')))?,
        }
    }
    // These have one superblock for many mounts, or are labelled by the policy.
    let takes_label = !matches!(kind, "proc" | "sysfs" | "mqueue" | "cgroup2");
    if label.is_some() && takes_label && options.value("context").is_none() {
        set("context", label)?;
    }
    filesystem.mount(options.flags.attributes().set).map_err(explain)
}

/// A tmpfs of the engine's own.
pub(super) fn tmpfs(options: &MountOptions, label: Option<&str>) -> Result<Mount> {
    create("tmpfs", "tmpfs", options, label)
}
