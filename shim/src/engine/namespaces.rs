//! Joining and making namespaces. This runs in the joiner.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::prctl;
use nix::unistd::{self, Gid, Uid};
use runtime_spec::Plan;
use runtime_spec::namespaces::{Kind, Namespaces, clone_flag, name, proc_name};

use super::{Request, ask};
use crate::base::error::{Context, Result, fail, unless_gone};
use crate::child::Channel;
use crate::sys::pidfd::Pidfd;

type Opened = (Kind, PathBuf, File);

pub(super) fn enter_planned(plan: &Plan, builder: &Channel) -> Result<()> {
    let namespaces = &plan.namespaces;
    // All are opened first: after the first switch, the other paths may lead elsewhere.
    let joined = namespaces
        .joined
        .iter()
        .map(|(kind, path)| Ok((*kind, path.clone(), open(plan, *kind, path)?)));
    join(joined.collect::<Result<_>>()?)?;

    // Alone and first, so that it owns the other new ones.
    if namespaces.creates(Kind::User) {
        unshare(CloneFlags::CLONE_NEWUSER).context("create the user namespace")?;
    }
    if namespaces.has(Kind::User) {
        become_mapped_root(builder)?;
    }
    let others = namespaces.created.iter().copied().filter(|kind| *kind != Kind::User);
    unshare(flags(others)).context("create the namespaces")?;
    if !namespaces.time_offsets.is_empty() {
        ask(builder, Request::SetTimeOffsets, &[])?;
    }
    Ok(())
}

/// All in one step, and through a pidfd, so they cannot be a stranger's.
pub(super) fn enter_those_of(
    init: &Pidfd,
    namespaces: &Namespaces,
    builder: &Channel,
) -> Result<()> {
    match setns(init, flags(namespaces.all())) {
        // A pidfd stands for the main thread, which may have left while others run on.
        Err(Errno::ESRCH) => join(those_of_a_thread(init, namespaces)?)?,
        entered => entered.context("enter the container's namespaces")?,
    }
    if namespaces.has(Kind::User) { become_mapped_root(builder) } else { Ok(()) }
}

fn those_of_a_thread(init: &Pidfd, namespaces: &Namespaces) -> Result<Vec<Opened>> {
    for thread in fs::read_dir(format!("/proc/{}/task", init.pid))? {
        let directory = thread?.path().join("ns");
        let open = |kind| {
            let path = directory.join(proc_name(kind));
            File::open(&path).map(|file| (kind, path, file))
        };
        let opened = unless_gone(namespaces.all().map(open).collect::<io::Result<_>>())?;
        // Only while init is there is the directory sure to have been its own.
        if let Some(opened) = opened.filter(|_| init.is_unreaped()) {
            return Ok(opened);
        }
    }
    Err(Errno::ESRCH).context("enter the container's namespaces")
}

fn join(mut namespaces: Vec<Opened>) -> Result<()> {
    // The user namespace goes last, because the others may take the host's privileges to join.
    namespaces.sort_by_key(|(kind, ..)| *kind == Kind::User);
    for (kind, path, file) in namespaces {
        let doing = format_args!("join the {} namespace {path:?}", name(kind));
        match setns(file, flags([kind])) {
            Err(Errno::EINVAL) => fail!("{doing}: it is no such namespace, or is the host's own"),
            joined => joined.context(doing)?,
        }
    }
    Ok(())
}

fn open(plan: &Plan, kind: Kind, path: &Path) -> Result<File> {
    let file =
        File::options().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path);
    let file = file.context(format_args!("open the {} namespace {path:?}", name(kind)))?;
    if let Some((_, field)) = plan.needs_private().find(|(needed, _)| *needed == kind) {
        let (theirs, ours) =
            (file.metadata()?, fs::metadata(format!("/proc/self/ns/{}", proc_name(kind)))?);
        if (theirs.dev(), theirs.ino()) == (ours.dev(), ours.ino()) {
            fail!("{field}: not allowed in the host's {} namespace", name(kind));
        }
    }
    Ok(file)
}

fn become_mapped_root(builder: &Channel) -> Result<()> {
    ask(builder, Request::MapIds, &[])?;
    let (uid, gid) = (Uid::from_raw(0), Gid::from_raw(0));
    unistd::setresgid(gid, gid, gid).context("become gid 0 in the user namespace")?;
    unistd::setresuid(uid, uid, uid).context("become uid 0 in the user namespace")?;
    // A change of ids resets it to the host's default.
    Ok(prctl::set_dumpable(false)?)
}

fn flags(kinds: impl IntoIterator<Item = Kind>) -> CloneFlags {
    kinds.into_iter().map(|kind| CloneFlags::from_bits_retain(clone_flag(kind))).collect()
}
