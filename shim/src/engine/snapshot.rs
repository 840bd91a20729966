//! Mounting the snapshot that containerd has prepared, on the host, and unmounting it.

use std::fs::{self, File};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use nix::errno::Errno;
use nix::mount::{MntFlags, umount2};
use nix::unistd;
use runtime_spec::id_map::{IdMap, IdMaps};
use runtime_spec::mount_options::{Depth, Flags, MountOptions, Propagation};

use super::root::Root;
use super::{hooks, idmap};
use crate::base::error::{Context, Result, Tolerate, fail};
use crate::linux::files::through;
use crate::sys::mount::{self, MAX_DATA, Mount};

#[derive(Debug, Clone, serde::Serialize, serde::Deserialize)]
pub struct SnapshotMount {
    pub kind: String,
    pub source: String,
    /// Inside the rootfs. Usually empty.
    pub target: String,
    pub options: Vec<String>,
}

pub fn mount_all(mounts: &[SnapshotMount], rootfs: &Path) -> Result<()> {
    for mount in mounts {
        let SnapshotMount { kind, source, .. } = mount;
        mount.mount(rootfs).context(format_args!("mount the rootfs ({kind} {source:?})"))?;
    }
    Ok(())
}

/// Unmounts all that is stacked on `rootfs`. What is busy is detached, and goes when its user does.
pub fn unmount_all(rootfs: &Path) -> Result<()> {
    loop {
        match umount2(rootfs, MntFlags::UMOUNT_NOFOLLOW) {
            Ok(()) => {}
            Err(Errno::EINVAL | Errno::ENOENT) => return Ok(()),
            Err(Errno::EBUSY) => {
                log::warn!("{rootfs:?} is busy, so it is unmounted lazily");
                umount2(rootfs, MntFlags::UMOUNT_NOFOLLOW | MntFlags::MNT_DETACH)?;
            }
            Err(errno) => return Err(errno.into()),
        }
    }
}

impl SnapshotMount {
    fn mount(&self, rootfs: &Path) -> Result<()> {
        let mut options = MountOptions::new(&self.options);
        let namespace =
            take_id_maps(&mut options)?.as_ref().map(idmap::namespace_with).transpose()?;
        // Looked up anew for each use, since each mount covers the last.
        let target =
            || Root::at(rootfs)?.find(&Path::new("/").join(&self.target)).context(&self.target);

        if let Some((fuse @ ("fuse" | "fuse3"), program)) = self.kind.split_once('.') {
            let point = target()?;
            let point = fs::read_link(through(&point))?;
            return self.mount_through(&format!("mount.{fuse}"), program, &point);
        }
        if let Some(depth) = options.bind.or((self.kind == "bind").then_some(Depth::Top)) {
            let source = Mount::bind(Path::new(&self.source), depth)?;
            return attach(&source, options.flags, namespace.as_ref(), target()?);
        }
        let mut held = Vec::new();
        let mut source = PathBuf::from(&self.source);
        if options.take("loop").is_some() {
            let direct_io = options.take("direct-io").is_some();
            let (path, device) = attach_loop_device(&source, options.flags, direct_io)?;
            held.push(device);
            source = path;
        }
        let is_overlay = self.kind == "overlay";
        if is_overlay && (namespace.is_some() || options.data.join(",").len() > MAX_DATA) {
            held = name_layers_by_fd(&mut options, namespace.as_ref(), &target)?;
        }
        let point = target()?;
        mount::by_path(&source, &through(&point), &self.kind, options.flags.on, &options.data)?;
        drop(held);

        if namespace.is_some() && !is_overlay {
            let mapped = Mount::bind_fd(target()?, Depth::Top)?;
            attach(&mapped, Flags::default(), namespace.as_ref(), target()?)?;
        }
        Ok(())
    }

    /// By containerd's convention. The daemon that it leaves ends with the mount.
    fn mount_through(&self, helper: &str, program: &str, point: &Path) -> Result<()> {
        let mut command = Command::new(helper);
        command.arg(&self.source).arg(point).stdin(Stdio::null());
        command.args(self.options.iter().flat_map(|option| ["-o", option])).args(["-t", program]);
        hooks::run_to_end(&mut command, Duration::MAX).context(format_args!("run {helper}"))
    }
}

fn attach(mount: &Mount, flags: Flags, idmap: Option<&OwnedFd>, target: impl AsFd) -> Result<()> {
    // As a peer of its source, unmounting it would unmount what is mounted below the source.
    mount.set_propagation(Propagation::RSLAVE)?;
    mount.set_attributes(Flags { off: 0, ..flags }.attributes(), Depth::Top)?;
    if let Some(namespace) = idmap {
        mount.set_idmap(namespace, Depth::Top).context("idmap")?;
    }
    Ok(mount.attach(target)?)
}

fn take_id_maps(options: &mut MountOptions) -> Result<Option<IdMaps>> {
    let [uids, gids] = ["uidmap", "gidmap"].map(|key| options.take(key));
    let Some((uids, gids)) = uids.zip(gids) else { return Ok(None) };
    match IdMap::parse(&uids).zip(IdMap::parse(&gids)) {
        Some((uids, gids)) => Ok(Some(IdMaps { uids, gids })),
        None => fail!("uidmap {uids:?} or gidmap {gids:?} is not a list of container:host:size"),
    }
}

/// Opens an overlay's lower layers and names each by its descriptor's number, which fits as many
/// layers as the kernel allows into its page. This leaves the builder in `/proc/self/fd`.
fn name_layers_by_fd(
    options: &mut MountOptions,
    idmap: Option<&OwnedFd>,
    target: &dyn Fn() -> Result<OwnedFd>,
) -> Result<Vec<OwnedFd>> {
    let (mut layers, mut names) = (Vec::new(), Vec::new());
    for path in options.take("lowerdir").unwrap_or_default().split(':') {
        // "::" sets off the layers that hold only data.
        if path.is_empty() {
            names.push(String::new());
            continue;
        }
        let mut layer = OwnedFd::from(File::open(path).context(format_args!("layer {path:?}"))?);
        if idmap.is_some() {
            // A layer must be attached somewhere. Under the overlay it needs no directory of its
            // own, and goes with the same unmounting.
            let mapped = Mount::bind_fd(&layer, Depth::Top)?;
            attach(&mapped, Flags::READ_ONLY, idmap, target()?)?;
            layer = mapped.0;
        }
        names.push(layer.as_raw_fd().to_string());
        layers.push(layer);
    }
    options.data.push(format!("lowerdir={}", names.join(":")));
    unistd::chdir("/proc/self/fd")?;
    Ok(layers)
}

/// The device lives while the descriptor or a mount of it does.
fn attach_loop_device(image: &Path, flags: Flags, direct_io: bool) -> Result<(PathBuf, OwnedFd)> {
    let open = |path: &Path| {
        let file = File::options().read(true).write(!flags.read_only()).open(path);
        file.context(format_args!("open {path:?}"))
    };
    let (image, control) = (open(image)?, open(Path::new("/dev/loop-control"))?);
    // Someone else may take the free device first.
    for _ in 0..100 {
        let path = PathBuf::from(format!("/dev/loop{}", mount::free_loop_device(&control)?));
        let device = open(&path)?;
        if mount::back_loop_device(&device, &image, direct_io).tolerate(Errno::EBUSY)?.is_some() {
            return Ok((path, device.into()));
        }
    }
    fail!("no loop device is free")
}
