//! Data comes first. Once a pod is gone its disks may be attached to another node, and a filesystem
//! that is still mounted here would then have two writers.

use std::fs::{self, File};
use std::io::Read;
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::errno::Errno;
use nix::fcntl::{OFlag, openat};
use nix::mount::{MntFlags, MsFlags, umount2};
use nix::sched::{CloneFlags, setns};
use nix::sys::stat::Mode;

use super::Thread;
use crate::base::error::{Context, Result, Tolerate, fail, unless_gone};
use crate::child::Helper;
use crate::cleanup::record::Record;
use crate::linux::files;
use crate::linux::mount_table::{self, Entry};
use crate::node::bundle;

/// Whoever calls has a deadline of its own.
const SYNC_TIMEOUT: Duration = Duration::from_secs(60);
const RISK: &str = "on a writable disk that another node could attach";

/// The devices that stay with this node, whatever becomes of a pod.
struct OwnDisks(Vec<(u64, u64)>);

impl OwnDisks {
    fn find(record: &Record, hosts: &[Entry]) -> Self {
        let places = ["/".into(), "/var/lib/kubelet".into(), record.bundle.join("work")];
        let places = places.iter().filter_map(|path| path.canonicalize().ok());
        Self(places.filter_map(|path| Some(mount_table::holding(hosts, &path)?.device)).collect())
    }

    /// A container's root is the snapshotter's, even on a device of its own.
    fn is_at_risk(&self, mount: &Entry) -> bool {
        mount.is_writable_disk() && !self.0.contains(&mount.device) && mount.point != Path::new("/")
    }
}

pub(super) fn release(record: &Record, threads: &[Thread]) -> Result<()> {
    let hosts = mount_table::read("/proc/self/mountinfo")?;
    let own = OwnDisks::find(record, &hosts);
    let mut detachable = None;
    for thread in threads {
        let held = match unless_gone(File::open(thread.file("ns/mnt")))? {
            Some(namespace) => {
                let number = namespace.metadata()?.ino();
                let is_ours = Some(number) == record.mount_namespace;
                detachable = detachable.or(is_ours.then_some(namespace));
                held_by(
                    thread,
                    is_ours || number == fs::metadata("/proc/self/ns/mnt")?.ino(),
                    &own,
                )?
            }
            // Far into its exit, it is closing files and mounts that no longer show anywhere.
            None if thread.state == 'D' => volume_at_risk(record, &hosts, &own)?,
            // An init that only waits for its children.
            None => None,
        };
        if let Some(path) = held {
            fail!("{thread}, still holds {path:?}, {RISK}");
        }
    }
    let Some(namespace) = detachable else { return Ok(()) };
    // A helper that is stuck keeps the lock, so that retries do not pile up behind it.
    if namespace.try_lock().is_err() {
        fail!("the sync of its volumes has not finished");
    }
    let helper = Helper::new(c"shim:detach").keep([namespace.as_fd()]);
    let helper = helper.call(|| detach_volumes(&namespace, &own))?;
    helper.answer_blocking(SYNC_TIMEOUT).context("sync and detach its volumes")
}

/// In a namespace that is neither the task's nor the host's, nobody will unmount even an idle disk.
fn held_by(thread: &Thread, can_be_unmounted: bool, own: &OwnDisks) -> Result<Option<PathBuf>> {
    let mounts = mount_table::read(thread.file("mountinfo"))?;
    let any = mounts.iter().find(|mount| own.is_at_risk(mount));
    if !can_be_unmounted {
        return Ok(any.map(|mount| mount.point.clone()));
    }
    Ok(open_paths(thread, any.is_some())?.into_iter().find(|path| {
        mount_table::holding(&mounts, path)
            .is_some_and(|mount| own.is_at_risk(mount) || is_raw_disk(thread, mount, path))
    }))
}

fn volume_at_risk(record: &Record, hosts: &[Entry], own: &OwnDisks) -> Result<Option<PathBuf>> {
    // A leftover outlives its bundle.
    let Some(plan) = unless_gone(bundle::read_plan(&record.bundle))? else { return Ok(None) };
    let is_at_risk = |source: &&Path| {
        mount_table::holding(hosts, source).is_some_and(|mount| own.is_at_risk(mount))
    };
    Ok(plan.bind_sources().find(is_at_risk).map(Path::to_owned))
}

/// Reading these links touches no filesystem. The list of mappings takes a lock that the thread
/// may hold, so it is read only when it matters.
fn open_paths(thread: &Thread, with_mappings: bool) -> Result<Vec<PathBuf>> {
    let mut links = files::list(thread.file("fd"))?;
    if with_mappings {
        links.extend(files::list(format!("/proc/{}/map_files", thread.id))?);
    }
    links.extend(["cwd", "root", "exe"].map(|name| thread.file(name).into()));
    links.into_iter().filter_map(|link| unless_gone(fs::read_link(link)).transpose()).collect()
}

/// A volume in block mode. Only filesystems that cannot hang are asked.
fn is_raw_disk(thread: &Thread, mount: &Entry, path: &Path) -> bool {
    let inside = Path::new(&thread.file("root")).join(path.strip_prefix("/").unwrap_or(path));
    ["devtmpfs", "overlay", "tmpfs"].contains(&&*mount.kind)
        && fs::symlink_metadata(inside).is_ok_and(|file| file.file_type().is_block_device())
}

fn sync(mount: &Entry) -> Result<()> {
    let flags = libc::O_NONBLOCK | libc::O_NOCTTY | libc::O_NOFOLLOW;
    // One that cannot be opened is synced when its last mount goes.
    let Ok(top) = File::options().read(true).custom_flags(flags).open(&mount.point) else {
        return Ok(());
    };
    nix::unistd::syncfs(top).context(format_args!("sync {:?}", mount.point))
}

fn detach_volumes(namespace: &File, own: &OwnDisks) -> Result<()> {
    // Our own view is whole, whereas a thread's stops at its root.
    let (proc, mut table) = (File::open("/proc/self")?, Vec::new());
    setns(namespace, CloneFlags::CLONE_NEWNS)?;
    File::from(openat(&proc, "mountinfo", OFlag::O_CLOEXEC, Mode::empty())?)
        .read_to_end(&mut table)?;
    let mut mounts = mount_table::parse(&table);
    // Or the unmounts would spread to the host through a shared volume.
    let private = MsFlags::MS_REC | MsFlags::MS_PRIVATE;
    nix::mount::mount(None::<&str>, "/", None::<&str>, private, None::<&str>)?;

    mounts.sort_by_key(|mount| mount.point.as_os_str().len());
    while let Some(index) = mounts.iter().rposition(|mount| own.is_at_risk(mount)) {
        let disk = mounts.remove(index);
        detach_below(&disk.point, &mut mounts)?;
        sync(&disk)?;
        // Not lazily: only the kernel knows of a call that is stuck on the disk with no file open.
        match umount2(&disk.point, MntFlags::UMOUNT_NOFOLLOW) {
            Err(Errno::EBUSY) => fail!("a stuck process still holds {:?}, {RISK}", disk.point),
            // Another mount covers it.
            Ok(()) | Err(Errno::EINVAL | Errno::ENOENT) => {}
            Err(errno) => return Err(errno).context(format_args!("unmount {:?}", disk.point)),
        }
    }
    detach_below(Path::new("/"), &mut mounts)
}

/// Each goes with all below it, so no path through a dead one is looked up. Shortest paths first.
fn detach_below(top: &Path, mounts: &mut Vec<Entry>) -> Result<()> {
    let is_below = |mount: &&Entry| mount.point != top && mount.point.starts_with(top);
    while let Some(point) = mounts.iter().find(is_below).map(|mount| mount.point.clone()) {
        umount2(&point, MntFlags::MNT_DETACH | MntFlags::UMOUNT_NOFOLLOW)
            .tolerate(Errno::ENOENT)
            .context(format_args!("unmount {point:?}"))?;
        mounts.retain(|mount| !mount.point.starts_with(&point));
    }
    Ok(())
}
