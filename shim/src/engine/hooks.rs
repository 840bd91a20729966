//! Running OCI hooks. This blocks, so it runs in a helper or in the container's init.

use std::ffi::CString;
use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::unistd::Pid;
use runtime_spec::hooks::{Hook, State};

use crate::child::readable_within;
use crate::error::{Context, Result, fail};
use crate::sys::pidfd::Pidfd;
use crate::sys::process::tie_to_parent;

/// Runs `hooks` in order, and stops at the first failure. One without an environment gets
/// `default_env`, or else the caller's.
pub fn run(
    kind: &str,
    hooks: &[Hook],
    state: impl Fn() -> State,
    default_env: Option<&[CString]>,
) -> Result<()> {
    hooks.iter().try_for_each(|hook| {
        run_one(hook, &state(), default_env).context(format_args!("{kind} hook {:?}", hook.path()))
    })
}

/// For a helper. Hooks such as NVIDIA's resolve `root.path` against their working directory.
pub fn run_on_host(kind: &str, hooks: &[Hook], state: impl Fn() -> State) -> Result<()> {
    if !hooks.is_empty() {
        // By poststop the bundle may be gone.
        let _ = std::env::set_current_dir(state().bundle);
    }
    run(kind, hooks, state, None)
}

fn run_one(hook: &Hook, state: &State, default_env: Option<&[CString]>) -> Result<()> {
    // Files, not pipes: then neither a hook that reads nothing nor one that says much can block.
    let file = |name| memfd_create(name, MFdFlags::MFD_CLOEXEC).map(File::from);
    let (input, output) = (file(c"hook-state")?, file(c"hook-output")?);
    input.write_all_at(&serde_json::to_vec(state)?, 0)?;

    let mut command = Command::new(hook.path());
    if let Some((name, args)) = hook.args().as_deref().and_then(<[_]>::split_first) {
        command.arg0(name).args(args);
    }
    let default_env =
        default_env.map(|env| env.iter().map(|entry| entry.to_string_lossy().into()).collect());
    if let Some(env) = hook.env().clone().filter(|env| !env.is_empty()).or(default_env) {
        command.env_clear().envs(env.iter().filter_map(|entry| entry.split_once('=')));
    }
    command.stdin(input).stdout(output.try_clone()?).stderr(output.try_clone()?);
    let mut child = tie_to_parent(&mut command).spawn()?;

    if let Some(seconds) = hook.timeout() {
        let process = Pidfd::open(Pid::from_raw(child.id().cast_signed()))?;
        if !readable_within(process.as_fd(), Duration::from_secs(seconds.unsigned_abs()))? {
            child.kill()?;
            fail!("timed out after {seconds} s{}", last_words(&output));
        }
    }
    match child.wait()? {
        status if status.success() => Ok(()),
        status => fail!("{status}{}", last_words(&output)),
    }
}

fn last_words(output: &File) -> String {
    let mut tail = [0; 1024];
    let start = output.metadata().map_or(0, |file| file.len().saturating_sub(tail.len() as u64));
    let length = output.read_at(&mut tail, start).unwrap_or(0);
    match String::from_utf8_lossy(&tail[..length]).trim() {
        "" => String::new(),
        text => format!(": {text}"),
    }
}
