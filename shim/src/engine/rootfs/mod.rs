//! The container's view of the filesystem, built by its init.

mod cgroups;
mod copy_up;
mod dev;
mod filesystem;
mod masks;
mod mounts;
mod pivot;

use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::sys::stat::{Mode, umask};
use runtime_spec::mount_options::{Depth, Flags};

use super::root::Root;
use super::{Container, Setup};
use crate::base::error::{Context, Result, Tolerate};
use crate::child::Channel;
use crate::sys::mount::{self, Mount};

pub(super) struct Rootfs<'a> {
    pub root: Root,
    /// Where that is, on the host.
    path: PathBuf,
    container: &'a Container<'a>,
    setup: &'a Setup<'a>,
    /// Mounts that stay writable until nothing more has to be created in them.
    read_only_later: Vec<(Mount, &'a Path)>,
}

impl<'a> Rootfs<'a> {
    /// Makes every mount and device node, while the host's root is still the root.
    pub fn assemble(container: &'a Container, setup: &'a Setup, builder: &Channel) -> Result<Self> {
        let plan = setup.plan;
        let (root, path) =
            pivot::prepare(plan).context(format_args!("prepare the rootfs {:?}", plan.root))?;
        let mut rootfs = Self { root, path, container, setup, read_only_later: Vec::new() };
        let usual_umask = umask(Mode::empty());
        for (index, mount) in plan.mounts.iter().enumerate() {
            rootfs.mount(index, mount, builder)?;
        }
        if !plan.binds_dev() {
            dev::populate(&rootfs.root, plan, builder)?;
        }
        umask(usual_umask);
        Ok(rootfs)
    }

    /// Makes it the root, and lets go of the host's.
    pub fn enter(&mut self) -> Result<()> {
        self.follow_hooks().context("find the rootfs again")?;
        let options = self.container.options;
        pivot::enter(&self.root, self.setup.plan, &self.setup.procfs, options.no_pivot_root)
            .context("switch to the container's root")
    }

    /// Takes away what was only needed for building.
    pub fn seal(&self) -> Result<()> {
        let plan = self.setup.plan;
        let root = plan.root_read_only.then(|| self.root_mount()).transpose()?;
        for mount in self.read_only_later.iter().map(|(mount, _)| mount).chain(&root) {
            mount
                .set_attributes(Flags::READ_ONLY.attributes(), Depth::Top)
                .context("remount read-only")?;
        }
        masks::apply(&self.root, &self.setup.procfs, plan)
    }

    /// A hook may have mounted another tree over the rootfs. That tree is then the root.
    fn follow_hooks(&mut self) -> Result<()> {
        let top = Root::at(&self.path)?;
        if mount::id_of(&top)? == mount::id_of(&self.root)? {
            return Ok(());
        }
        self.root = top;
        for (_, destination) in std::mem::take(&mut self.read_only_later) {
            let found = self.root.find(destination).tolerate(Errno::ENOENT)?;
            let Some(copy) = found else { continue };
            // The hook may have taken the mount along, or only its directory.
            if mount::id_of(&copy)? != mount::id_of(&self.root)? {
                self.read_only_later.push((Mount(copy), destination));
            }
        }
        Ok(())
    }

    fn root_mount(&self) -> nix::Result<Mount> {
        self.root.find("/".as_ref()).map(Mount)
    }
}
