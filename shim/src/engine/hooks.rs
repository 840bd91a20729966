//! Running the host's programs: OCI hooks and mount helpers. This blocks, so it is for a helper, or
//! for the container's init before its pivot.

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::unistd::Pid;
use runtime_spec::hooks::{Hook, State};

use crate::base::error::{Context, Result, fail};
use crate::child::readable_within;
use crate::sys::fork::tie_to_parent;
use crate::sys::pidfd::Pidfd;

/// How much of a failed program's output is quoted.
pub(super) const TAIL: usize = 1024;

/// Runs `hooks` in order, and stops at the first failure.
pub(super) fn run(kind: &str, hooks: &[Hook], state: impl Fn() -> State) -> Result<()> {
    for hook in hooks {
        run_one(hook, &state()).context(format_args!("{kind} hook {:?}", hook.path()))?;
    }
    Ok(())
}

/// For a helper. Hooks such as NVIDIA's resolve `root.path` against their working directory.
pub fn run_on_host(kind: &str, hooks: &[Hook], state: impl Fn() -> State) -> Result<()> {
    if !hooks.is_empty() {
        // By poststop the bundle may be gone.
        let _ = std::env::set_current_dir(state().bundle);
    }
    run(kind, hooks, state)
}

fn run_one(hook: &Hook, state: &State) -> Result<()> {
    // A relative path starts at the working directory, and is never looked for in PATH.
    let mut command = Command::new(Path::new(".").join(hook.path()));
    if let Some((name, args)) = hook.args().as_deref().and_then(<[_]>::split_first) {
        command.arg0(name).args(args);
    }
    if let Some(env) = hook.env().as_ref().filter(|env| !env.is_empty()) {
        command.env_clear().envs(env.iter().filter_map(|entry| entry.split_once('=')));
    }
    run_to_end(command.stdin(input(state)?), timeout(hook))
}

/// Fails with the program's last words, unless it succeeds within `max_wait`.
pub(super) fn run_to_end(command: &mut Command, max_wait: Duration) -> Result<()> {
    // A file, not a pipe: then a program that says much cannot block, nor its daemon get SIGPIPE.
    let output = File::from(memfd_create(c"hook-output", MFdFlags::MFD_CLOEXEC)?);
    command.stdout(output.try_clone()?).stderr(output.try_clone()?);
    let mut child = tie_to_parent(command).spawn()?;
    let process = Pidfd::open(Pid::from_raw(child.id().cast_signed()))?;
    if !readable_within(process.as_fd(), max_wait)? {
        child.kill()?;
        fail!("timed out after {} s{}", max_wait.as_secs(), last_words(&output)?);
    }
    match child.wait()? {
        status if status.success() => Ok(()),
        status => fail!("{status}{}", last_words(&output)?),
    }
}

/// A file, so that a hook that reads nothing cannot block us.
pub(super) fn input(state: &State) -> Result<File> {
    let file = File::from(memfd_create(c"hook-state", MFdFlags::MFD_CLOEXEC)?);
    file.write_all_at(&serde_json::to_vec(state)?, 0)?;
    Ok(file)
}

pub(super) fn timeout(hook: &Hook) -> Duration {
    let seconds = hook.timeout().filter(|seconds| *seconds > 0);
    seconds.map_or(Duration::MAX, |seconds| Duration::from_secs(seconds.unsigned_abs()))
}

fn last_words(output: &File) -> Result<String> {
    let mut tail = [0; TAIL];
    let length = output.read_at(&mut tail, output.metadata()?.len().saturating_sub(TAIL as u64))?;
    Ok(quoted(&tail[..length]))
}

pub(super) fn quoted(output: &[u8]) -> String {
    match String::from_utf8_lossy(output).trim() {
        "" => String::new(),
        text => format!(": {text}"),
    }
}
