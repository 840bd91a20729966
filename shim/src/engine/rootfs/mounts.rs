//! The spec's mounts. Each is finished while it is still detached, then attached to a descriptor.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::Path;

use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::sys::stat;
use nix::unistd;
use runtime_spec::mount_options::{Depth, Flags, MountOptions};
use runtime_spec::mounts::{self, Bind, Source};
use runtime_spec::namespaces::Kind;

use super::{Rootfs, cgroups, copy_up, filesystem};
use crate::base::error::{Context, Result, Tolerate, fail};
use crate::child::Channel;
use crate::engine::root::{Make, Root, file_type};
use crate::engine::{Fingerprint, Request, ask_for_fd};
use crate::sys::mount::{self, Mount};
use crate::sys::security;

impl<'a> Rootfs<'a> {
    pub(super) fn mount(
        &mut self,
        index: usize,
        planned: &'a mounts::Mount,
        builder: &Channel,
    ) -> Result<()> {
        let (mounted, what) = match &planned.source {
            Source::Bind(bind) => (self.bind(index, planned, bind, builder), bind.path.as_path()),
            Source::Cgroups => (self.cgroups(planned), Path::new("cgroup")),
            Source::Remount => (self.remount(planned), Path::new("remount")),
            Source::Filesystem { kind, device } => {
                (self.filesystem(planned, kind, device), kind.as_ref())
            }
        };
        let finished = mounted.and_then(|mount| self.finish(planned, mount));
        finished.context(format_args!("mount {what:?} on {:?}", planned.destination))
    }

    fn bind(
        &mut self,
        index: usize,
        planned: &mounts::Mount,
        bind: &Bind,
        builder: &Channel,
    ) -> Result<Mount> {
        // A mapped root can neither idmap a mount nor get through the host's private directories.
        let mount = if bind.idmap.is_some() || self.setup.plan.namespaces.has(Kind::User) {
            Mount(ask_for_fd(builder, Request::OpenSource(index))?)
        } else {
            Mount::bind(&bind.path, bind.depth)?
        };
        if let Some(checked) = self.setup.sources.get(&bind.path)
            && Fingerprint::of(&mount)? != *checked
        {
            fail!("the source was replaced after it had been checked");
        }
        filesystem::set_bind_flags(&mount, first_flags(planned))?;
        let target = self.root.make(&planned.destination, Make::like(&mount)?)?;
        self.attach(mount, target)
    }

    fn cgroups(&mut self, planned: &mounts::Mount) -> Result<Mount> {
        let target = self.root.make(&planned.destination, Make::Directory)?;
        let (plan, cgroup, flags) = (self.setup.plan, self.container.cgroup, planned.options.flags);
        let mount = self.attach(cgroups::top(plan, cgroup, flags)?, target)?;
        cgroups::fill(plan, cgroup, &mount, flags)?;
        Ok(mount)
    }

    fn remount(&self, planned: &mounts::Mount) -> Result<Mount> {
        // A link of the image's could lead it to a volume.
        let (options, target) = (&planned.options, self.root.find_literally(&planned.destination)?);
        let only_the_mount = if options.bind.is_some() { libc::MS_BIND } else { 0 };
        let flags = libc::MS_REMOUNT | only_the_mount | first_flags(planned).on;
        unistd::fchdir(&self.setup.procfs)?;
        let link = format!("self/fd/{}", target.as_raw_fd());
        mount::by_path("".as_ref(), link.as_ref(), "", flags, &options.data)?;
        Ok(Mount(target))
    }

    fn filesystem(&mut self, planned: &mounts::Mount, kind: &str, device: &str) -> Result<Mount> {
        let destination = &planned.destination;
        let mut options = MountOptions { flags: first_flags(planned), ..planned.options.clone() };
        let is_link = || {
            let itself = self.root.open(destination, OFlag::O_PATH | OFlag::O_NOFOLLOW);
            itself.and_then(stat::fstat).is_ok_and(|file| file_type(&file) == stat::SFlag::S_IFLNK)
        };
        if matches!(kind, "proc" | "sysfs") && is_link() {
            // An image could otherwise send it elsewhere, and leave files of its own in its place
            // (CVE-2019-19921).
            fail!("the path is a symlink, and must be an ordinary directory");
        }
        let covered = self.root.find(destination).tolerate(Errno::ENOENT)?;
        if let Some(covered) =
            covered.as_ref().filter(|_| kind == "tmpfs" && options.value("mode").is_none())
        {
            options.data.push(format!("mode={:o}", stat::fstat(covered)?.st_mode & 0o7777));
        }
        let target = match covered {
            Some(directory) => directory,
            None => self.root.make(destination, Make::Directory)?,
        };

        let label = self.setup.plan.mount_label.as_deref();
        let mount = if filesystem::has_long_value(device, &options) {
            filesystem::create_by_path(kind, device, &options, label, &self.path)?
        } else {
            filesystem::create(kind, device, &options, label)?
        };
        if options.copy_up && kind == "tmpfs" {
            copy_up::copy(&target, &mount).context("tmpcopyup")?;
        }
        if let Some(label) = label.filter(|_| kind == "mqueue") {
            let top = nix::fcntl::openat(&mount, ".", OFlag::O_CLOEXEC, stat::Mode::empty())?;
            security::set_selinux_label(top, label)
                .tolerate(Errno::EOPNOTSUPP)
                .context("label it")?;
        }
        self.attach(mount, target)
    }

    fn attach(&mut self, mount: Mount, target: OwnedFd) -> Result<Mount> {
        let (root_path, target_path) =
            (self.setup.procfs.path_of(&self.root)?, self.setup.procfs.path_of(&target)?);
        let Ok(inside) = target_path.strip_prefix(root_path).map(|path| Path::new("/").join(path))
        else {
            fail!("the target has been moved out of the rootfs");
        };
        let is_procfs = || {
            nix::sys::statfs::fstatfs(&mount)
                .is_ok_and(|fs| fs.filesystem_type() == nix::sys::statfs::PROC_SUPER_MAGIC)
                && stat::fstat(&mount).is_ok_and(|top| top.st_ino == PROC_ROOT_INODE)
        };
        // Files of the image's could stand in for the labels that are set there (CVE-2019-16884).
        if !mounts::may_cover(&inside, inside == Path::new("/proc") && is_procfs()) {
            fail!("it cannot be mounted because {inside:?} is inside /proc");
        }
        if Make::like(&mount)? != Make::like(&target)? {
            // Docker looks for the first words, and would take "is a directory" to be about the program.
            fail!("not a directory: source and target must both be directories, or both be files");
        }
        mount.attach(target)?;
        if inside == Path::new("/") {
            self.root = Root::new(mount.as_fd().try_clone_to_owned()?);
        }
        Ok(mount)
    }

    /// Propagation is set last, because attaching a mount changes it.
    fn finish(&mut self, planned: &'a mounts::Mount, mount: Mount) -> Result<()> {
        let options = &planned.options;
        for propagation in &options.propagation {
            mount.set_propagation(*propagation)?;
        }
        let mut recursive = options.recursive_flags;
        let is_read_only = options.flags.read_only() || recursive.read_only();
        // A new tmpfs has nothing below it yet.
        if planned.is("tmpfs") {
            recursive = recursive.writable();
        }
        let set = mount.set_attributes(recursive.attributes(), Depth::Recursive);
        set.context("apply the recursive options")?;
        if is_read_only && is_filled_later(planned) {
            self.read_only_later.push((mount, &planned.destination));
        }
        Ok(())
    }
}

const PROC_ROOT_INODE: u64 = 1;

/// Nodes, nested mount points and the console are still to be made in a tmpfs and in `/dev`.
fn is_filled_later(planned: &mounts::Mount) -> bool {
    planned.is("tmpfs") || planned.destination == Path::new("/dev")
}

fn first_flags(planned: &mounts::Mount) -> Flags {
    let flags = planned.options.flags;
    if is_filled_later(planned) { flags.writable() } else { flags }
}
