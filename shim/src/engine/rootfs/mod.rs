//! The container's view of the filesystem, built by its init.

mod cgroups;
mod copy_up;
mod dev;
mod filesystem;
mod masks;
mod mounts;
mod pivot;

use nix::sys::stat::{Mode, umask};
use runtime_spec::mount_options::{Depth, Flags};

use super::Launch;
use super::procfs::Procfs;
use super::root::Root;
use crate::child::Channel;
use crate::error::{Context, Result};
use crate::sys::mount::Mount;

pub(super) struct Rootfs<'a> {
    pub root: Root,
    launch: &'a Launch<'a>,
    procfs: &'a Procfs,
    /// Mounts that stay writable until nothing more has to be created in them.
    read_only_later: Vec<Mount>,
}

impl<'a> Rootfs<'a> {
    /// Makes every mount and device node, while the host's root is still the root.
    pub fn assemble(launch: &'a Launch, procfs: &'a Procfs, builder: &Channel) -> Result<Self> {
        let plan = launch.plan;
        let root =
            pivot::prepare(plan).context(format_args!("prepare the rootfs {:?}", plan.root))?;
        let mut rootfs = Self { root, launch, procfs, read_only_later: Vec::new() };
        let usual_umask = umask(Mode::empty());
        for (index, mount) in plan.mounts.iter().enumerate() {
            rootfs.mount(index, mount, builder)?;
        }
        if !plan.binds_dev() {
            dev::populate(&rootfs.root, plan)?;
        }
        umask(usual_umask);
        Ok(rootfs)
    }

    /// Makes it the root, and lets go of the host's.
    pub fn enter(&self) -> Result<()> {
        let options = self.launch.container.options;
        pivot::enter(&self.root, self.launch.plan, self.procfs, options.no_pivot_root)
            .context("switch to the container's root")
    }

    /// Takes away what was only needed for building.
    pub fn seal(&self) -> Result<()> {
        let plan = self.launch.plan;
        let root = plan.root_read_only.then(|| self.root_mount()).transpose()?;
        for mount in self.read_only_later.iter().chain(&root) {
            mount
                .set_attributes(Flags::READ_ONLY.attributes(), Depth::Top)
                .context("remount read-only")?;
        }
        masks::apply(&self.root, plan)
    }

    fn root_mount(&self) -> nix::Result<Mount> {
        self.root.find("/".as_ref()).map(Mount)
    }
}
