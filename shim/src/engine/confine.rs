//! Giving up privilege. Init and execs take the same steps, in the same order.

use std::ffi::CString;
use std::io;
use std::os::fd::{AsFd, IntoRawFd};

use nix::errno::Errno;
use nix::sys::prctl;
use nix::sys::signal::SIGKILL;
use nix::sys::stat::{self, Mode, SFlag};
use nix::unistd::{self, Gid, Uid};
use runtime_spec::capabilities::Capabilities;
use runtime_spec::namespaces::Kind;
use runtime_spec::process::User;
use runtime_spec::seccomp::Program;

use super::{Launch, Request, Role, program, seccomp};
use crate::base::error::{Context, Result, Tolerate, fail};
use crate::child::Channel;
use crate::sys::fork::Executable;
use crate::sys::process;
use crate::sys::security;

/// Loading a seccomp filter takes this, unless `no_new_privs` is set.
const SYS_ADMIN: u64 = 1 << 21;

/// Leaves the process with exactly the rights that its spec gives it. Returns its program.
///
/// The filter goes on last, so that a profile need allow nothing for our sake but `capset`,
/// `write`, `read` and `execve`. With `no_new_privs` it is left to [`filter_after_start`].
pub(super) fn apply(launch: &Launch, builder: &Channel) -> Result<Executable> {
    let spec = launch.process;
    let env = program::environment(spec)?;
    stat::umask(Mode::from_bits_truncate(spec.user.umask.unwrap_or(0o022)));
    tune(launch)?;
    if spec.no_new_privileges {
        prctl::set_no_new_privs().context("set no_new_privs")?;
    }

    // Some directories admit only root, and some, on NFS, only the user.
    let entered_as_root = unistd::chdir(&spec.cwd).is_ok();
    if let Some(capabilities) = &spec.capabilities {
        shrink_bounding_set(capabilities.bounding).context("drop capabilities")?;
    }
    prctl::set_keepcaps(true)?;
    become_user(&spec.user, launch)?;
    prctl::set_keepcaps(false)?;
    // A change of ids clears it.
    prctl::set_pdeathsig(SIGKILL)?;
    // Where the spec says nothing, root keeps everything and any other user nothing.
    let nothing = (spec.user.uid != 0).then(Capabilities::default);
    let capabilities = spec.capabilities.as_ref().or(nothing.as_ref());
    let filter =
        launch.confinement.seccomp.as_ref().filter(|_| filter_after_start(launch).is_none());
    let needs_admin = filter.is_some() && !spec.no_new_privileges;
    if let Some(sets) = capabilities {
        set_capabilities(sets, needs_admin).context("set process.capabilities")?;
    }

    let doing = format_args!("chdir to process.cwd {:?}", spec.cwd);
    if !entered_as_root {
        unistd::chdir(&spec.cwd).context(doing)?;
    }
    // A link in /proc can lead to another process's root (CVE-2024-21626).
    if !process::is_below_root().context(doing)? {
        fail!("{doing}: it is outside the container");
    }
    let executable = program::find(spec, env)?;
    // It is about to pass from the builder to the shim.
    prctl::set_pdeathsig(None)?;

    if let Some(filter) = filter {
        load_filter(filter, capabilities.filter(|_| needs_admin), builder)?;
    }
    Ok(executable)
}

/// With `borrower`, CAP_SYS_ADMIN is in force just for the load, and then exactly those sets are.
fn load_filter(filter: &Program, borrower: Option<&Capabilities>, builder: &Channel) -> Result<()> {
    let borrower = borrower.filter(|sets| sets.effective & sets.permitted & SYS_ADMIN == 0);
    let set_with = |extra: u64| match borrower {
        Some(Capabilities { effective, permitted, inheritable, .. }) => {
            security::set_capabilities(effective | extra, permitted | extra, *inheritable)
        }
        None => Ok(()),
    };
    set_with(SYS_ADMIN).context("take CAP_SYS_ADMIN to load linux.seccomp")?;
    if let Some(listener) = seccomp::load(filter)? {
        // At once, as any call may now wait for the agent. The builder fetches the listener, since
        // sendmsg is such a call, and the execve closes our copy.
        builder.send_short(&Request::Listening(listener.into_raw_fd()))?;
    }
    set_with(0).context("drop CAP_SYS_ADMIN under linux.seccomp")
}

/// A filter that takes no privilege to load and has no listener to hand over. It can wait until
/// only `execve` is left, and must: runc then needs not even `read` of it.
pub(super) fn filter_after_start<'a>(launch: &'a Launch) -> Option<&'a Program> {
    let filter = launch.confinement.seccomp.as_ref();
    filter.filter(|it| launch.process.no_new_privileges && it.listener.is_none())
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
    if let (Some(key), Role::Init(_)) = (joined.context("join a session keyring")?, launch.role) {
        // So that an exec can find it by name.
        let mapped = launch.confinement.namespaces.has(Kind::User);
        let search = if mapped { OTHERS_MAY_SEARCH } else { OWNER_MAY_SEARCH };
        security::set_key_permissions(key, DEFAULT_PERMISSIONS | search)
            .context("share the keyring")?;
    }
    Ok(())
}

/// All of these may need a capability, and the seccomp profile may forbid them.
fn tune(launch: &Launch) -> Result<()> {
    let (confinement, spec) = (launch.confinement, launch.process);
    for limit in &spec.rlimits {
        process::rlimit(limit.resource, Some([limit.soft, limit.hard]))
            .context(format_args!("set {}", limit.name))?;
    }
    if let Some(scheduler) = &spec.scheduler {
        process::set_scheduler(scheduler).context("set process.scheduler")?;
    }
    if let Some(priority) = spec.io_priority {
        process::set_io_priority(priority).context("set process.ioPriority")?;
    }
    if let Some(domain) = confinement.personality {
        process::set_personality(domain).context("set linux.personality")?;
    }
    if let Some(policy) = &confinement.memory_policy {
        process::set_memory_policy(policy).context("set linux.memoryPolicy")?;
    }
    Ok(())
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
        // A joined user namespace may forbid the call. The joiner has already dropped every group.
        Err(Errno::EPERM)
            if launch.confinement.namespaces.has(Kind::User)
                && groups.iter().all(|g| *g == gid) => {}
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

fn set_capabilities(sets: &Capabilities, admin_stays_permitted: bool) -> nix::Result<()> {
    let in_reserve = if admin_stays_permitted { SYS_ADMIN } else { 0 };
    // The inheritable set is the config's alone, or a file's own could be gained (CVE-2022-29162).
    security::set_capabilities(sets.effective, sets.permitted | in_reserve, sets.inheritable)?;
    security::clear_ambient()?;
    (0..64).filter(|bit| sets.raised() >> bit & 1 == 1).try_for_each(security::raise_ambient)
}
