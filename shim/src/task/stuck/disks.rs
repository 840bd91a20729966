//! Data comes first. Once a pod is gone its disks may be attached to another node, and a filesystem
//! that is still mounted here would then have two writers.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::errno::Errno;
use nix::mount::{MntFlags, MsFlags, umount2};
use nix::sched::{CloneFlags, setns};
use nix::sys::stat::{major, minor};

use super::Thread;
use crate::child::Helper;
use crate::error::{Context, Result, Tolerate, fail};
use crate::mount_table::{self, Entry};
use crate::task::record::Record;

/// Whoever calls has a deadline of its own.
const SYNC_LIMIT: Duration = Duration::from_secs(60);

pub(super) fn release(record: &Record, threads: &[Thread]) -> Result<()> {
    let own_disks = [Path::new("/"), Path::new("/var/lib/kubelet"), &record.bundle.join("work")];
    let own_disks = own_disks.iter().filter_map(|path| fs::metadata(path).ok());
    let own_disks: BTreeSet<_> =
        own_disks.map(|top| (major(top.dev()), minor(top.dev()))).collect();
    let is_at_risk = |mount: &Entry| mount.is_writable_disk() && !own_disks.contains(&mount.device);
    let hosts = fs::metadata("/proc/self/ns/mnt")?.ino();

    let mut detachable = None;
    for thread in threads {
        // One that is far into its exit has let go of everything.
        let Ok(namespace) = File::open(thread.file("ns/mnt")) else { continue };
        let (number, mounts) =
            (namespace.metadata()?.ino(), mount_table::read(thread.file("mountinfo"))?);
        let is_ours = Some(number) == record.mount_namespace;
        let held = if thread.is_exiting || !is_ours && number != hosts {
            // Neither can we see what the first has open, nor may we change the second's mounts.
            mounts.iter().find(|mount| is_at_risk(mount)).map(|mount| mount.point.clone())
        } else {
            open_paths(thread, mounts.iter().any(is_at_risk)).into_iter().find(|path| {
                mount_table::holding(&mounts, path)
                    .is_some_and(|mount| is_at_risk(mount) || is_raw_disk(thread, mount, path))
            })
        };
        if let Some(path) = held {
            fail!(
                "{thread}, still holds {path:?}, on a writable disk that another node could attach"
            );
        }
        if is_ours {
            detachable = Some((namespace, mounts));
        }
    }
    let Some((namespace, mounts)) = detachable else { return Ok(()) };
    let helper =
        Helper::new(c"shim:detach").keep([std::os::fd::AsFd::as_fd(&namespace)]).call(|| {
            setns(&namespace, CloneFlags::CLONE_NEWNS)?;
            mounts.iter().filter(|mount| is_at_risk(mount)).try_for_each(sync)?;
            detach_all(&mounts)
        });
    helper?.answer_blocking(SYNC_LIMIT).context("sync and detach its volumes")
}

/// Reading these links touches no filesystem. The list of mappings takes a lock that the thread
/// may hold, so it is read only when it matters.
fn open_paths(thread: &Thread, with_mappings: bool) -> Vec<PathBuf> {
    let directories = ["fd"].into_iter().chain(with_mappings.then_some("map_files"));
    let entries =
        directories.filter_map(|name| fs::read_dir(format!("/proc/{}/{name}", thread.id)).ok());
    let links = entries.flatten().flatten().map(|entry| entry.path());
    let links = links.chain(["cwd", "root", "exe"].map(|name| thread.file(name).into()));
    links.filter_map(|link| fs::read_link(link).ok()).collect()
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

/// Each mount on the root goes with all below it, so no path through a dead one is looked up.
fn detach_all(mounts: &[Entry]) -> Result<()> {
    // Or the unmounts would spread to the host through a shared volume.
    let private = MsFlags::MS_REC | MsFlags::MS_PRIVATE;
    nix::mount::mount(None::<&str>, "/", None::<&str>, private, None::<&str>)?;
    let volumes: Vec<_> = mounts.iter().filter(|mount| mount.point != Path::new("/")).collect();
    let is_topmost = |mount: &&&Entry| {
        !volumes
            .iter()
            .any(|other| other.point != mount.point && mount.point.starts_with(&other.point))
    };
    for mount in volumes.iter().filter(is_topmost) {
        umount2(&mount.point, MntFlags::MNT_DETACH | MntFlags::UMOUNT_NOFOLLOW)
            .tolerate(Errno::ENOENT)
            .context(format_args!("unmount {:?}", mount.point))?;
    }
    Ok(())
}
