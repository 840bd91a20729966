//! Giving up privilege. Init and execs take the same steps, in the same order.

use std::ffi::CString;
use std::io;
use std::os::fd::{AsFd, AsRawFd};

use nix::errno::Errno;
use nix::sys::prctl;
use nix::sys::stat::{self, Mode, SFlag};
use nix::unistd::{self, Gid, Uid};
use runtime_spec::capabilities::Capabilities;
use runtime_spec::namespaces::Kind;
use runtime_spec::process::User;

use super::program::{self, Program};
use super::{Launch, Request, Role, ask};
use crate::child::Channel;
use crate::error::{Context, Result, Tolerate, fail};
use crate::sys::{process, security};

/// Leaves the process with exactly the rights that its spec gives it, and finds its program.
pub(super) fn apply(launch: &Launch, builder: &Channel) -> Result<Program> {
    let spec = launch.process;
    let env = program::environment(spec)?;
    stat::umask(Mode::from_bits_truncate(spec.user.umask.unwrap_or(0o022)));
    tune(launch)?;

    // The filter goes on as late as it can, so that it need allow little. Without no_new_privs
    // loading it takes CAP_SYS_ADMIN, which is about to go.
    if spec.no_new_privileges {
        prctl::set_no_new_privs().context("set no_new_privs")?;
    } else {
        load_seccomp(launch, builder)?;
    }

    // Some directories admit only root, and some, on NFS, only the user.
    let entered_as_root = unistd::chdir(&spec.cwd).is_ok();
    if let Some(capabilities) = &spec.capabilities {
        shrink_bounding_set(capabilities.bounding).context("drop capabilities")?;
        prctl::set_keepcaps(true)?;
    }
    become_user(&spec.user, launch)?;
    if let Some(capabilities) = &spec.capabilities {
        prctl::set_keepcaps(false)?;
        set_capabilities(capabilities).context("set process.capabilities")?;
    }
    let doing = format_args!("chdir to process.cwd {:?}", spec.cwd);
    if !entered_as_root {
        unistd::chdir(&spec.cwd).context(doing)?;
    }
    // A link in /proc can lead to another process's root.
    if !process::is_below_root().context(doing)? {
        fail!("{doing}: it is outside the container");
    }

    let program = Program::find(spec, env)?;
    if spec.no_new_privileges {
        load_seccomp(launch, builder)?;
    }
    Ok(program)
}

/// Keyrings have no namespace, so without this the container would hold the shim's.
pub(super) fn join_keyring(launch: &Launch) -> Result<()> {
    const DEFAULT_PERMISSIONS: u32 = 0x3f13_0000;
    const OWNER_MAY_SEARCH: u32 = 0x0008_0000;
    const OTHERS_MAY_SEARCH: u32 = 0x0000_0008;
    if launch.container.options.no_new_keyring {
        return Ok(());
    }
    let name = CString::new(format!("_ses.{}", launch.container.id))?;
    let joined = security::join_session_keyring(&name).tolerate(Errno::ENOSYS);
    if let (Some(key), Role::Init { .. }) = (joined.context("join a session keyring")?, launch.role)
    {
        // So that an exec can find it by name.
        let mapped = launch.plan.namespaces.has(Kind::User);
        let search = if mapped { OTHERS_MAY_SEARCH } else { OWNER_MAY_SEARCH };
        security::set_key_permissions(key, DEFAULT_PERMISSIONS | search)
            .context("share the keyring")?;
    }
    Ok(())
}

/// All of these may need a capability, and the seccomp profile may forbid them.
fn tune(launch: &Launch) -> Result<()> {
    let (plan, spec) = (launch.plan, launch.process);
    for limit in &spec.rlimits {
        process::rlimit(limit.resource, Some([limit.soft, limit.hard]))
            .context(format_args!("set {}", limit.name))?;
    }
    spec.scheduler.iter().try_for_each(process::set_scheduler).context("set process.scheduler")?;
    spec.io_priority
        .into_iter()
        .try_for_each(process::set_io_priority)
        .context("set process.ioPriority")?;
    plan.personality
        .into_iter()
        .try_for_each(process::set_personality)
        .context("set linux.personality")?;
    plan.memory_policy
        .iter()
        .try_for_each(process::set_memory_policy)
        .context("set linux.memoryPolicy")
}

fn load_seccomp(launch: &Launch, builder: &Channel) -> Result<()> {
    let Some(program) = &launch.seccomp else { return Ok(()) };
    match program.load()? {
        // The builder fetches it. Sending it would take sendmsg, which may itself notify.
        Some(listener) => ask(builder, Request::Listening(listener.as_raw_fd()), &[]),
        None => Ok(()),
    }
}

/// Counts up until the kernel knows no more, so that one without a name here is dropped too.
fn shrink_bounding_set(keep: u64) -> nix::Result<()> {
    for capability in (0..64).filter(|bit| keep >> bit & 1 == 0) {
        if security::drop_from_bounding_set(capability).tolerate(Errno::EINVAL)?.is_none() {
            break;
        }
    }
    Ok(())
}

fn become_user(user: &User, launch: &Launch) -> Result<()> {
    let (uid, gid) = (Uid::from_raw(user.uid), Gid::from_raw(user.gid));
    own_streams(uid);
    let groups: Vec<_> = user.groups.iter().copied().map(Gid::from_raw).collect();
    match unistd::setgroups(&groups) {
        // A joined user namespace may forbid the call. The entrant has already dropped every group.
        Err(Errno::EPERM)
            if launch.plan.namespaces.has(Kind::User) && groups.iter().all(|g| *g == gid) => {}
        set => set.context("set process.user.additionalGids")?,
    }
    unistd::setresgid(gid, gid, gid).context(format_args!("set gid {gid}"))?;
    unistd::setresuid(uid, uid, uid).context(format_args!("set uid {uid}"))?;
    // A change of ids resets it to the host's default.
    Ok(prctl::set_dumpable(false)?)
}

/// Lets the user reopen `/dev/stdout`. `/dev/null` is left alone, since it may be the host's.
fn own_streams(uid: Uid) {
    for stream in [io::stdin().as_fd(), io::stdout().as_fd(), io::stderr().as_fd()] {
        let is_ours = stat::fstat(stream).is_ok_and(|file| {
            let is_device = file.st_mode & SFlag::S_IFMT.bits() == SFlag::S_IFCHR.bits();
            file.st_uid != uid.as_raw() && !(is_device && file.st_rdev == stat::makedev(1, 3))
        });
        if is_ours {
            // The streams work either way.
            let _ = unistd::fchown(stream, Some(uid), None);
        }
    }
}

fn set_capabilities(sets: &Capabilities) -> nix::Result<()> {
    security::set_capabilities(sets.effective, sets.permitted, sets.inheritable)?;
    security::clear_ambient()?;
    // The kernel raises only what is both permitted and inheritable, and runc skips the rest.
    let ambient = sets.ambient & sets.permitted & sets.inheritable;
    (0..64).filter(|bit| ambient >> bit & 1 == 1).try_for_each(security::raise_ambient)
}
