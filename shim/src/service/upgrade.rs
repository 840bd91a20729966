//! The shim's one call of its own: move to another binary, if that can read the saved state.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Shim;
use crate::base::error::{Context, Result, fail};
use crate::base::{crash, names};
use crate::child::Helper;
use crate::keeper::Handover;
use crate::linux::files::through;
use crate::linux::identity::{self, BinaryId};
use crate::saved;
use crate::task::caller::Caller;

/// The service and the method. Both messages are JSON, and every later version must understand them.
pub const METHOD: (&str, &str) = ("io.containerd.rust.v2.Shim", "Upgrade");
const TRIAL_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Serialize, Deserialize)]
pub struct Order {
    pub binary: PathBuf,
    pub dry_run: bool,
}

#[derive(Serialize, Deserialize)]
pub enum Outcome {
    /// It runs that binary. After `MovedTo`, this answer also ends the binary's trial.
    Current,
    WouldMoveTo(String),
    MovedTo(String),
}

pub(super) async fn answer(shim: &Shim, order: &[u8], caller: &Caller) -> Result<Vec<u8>> {
    let outcome = upgrade(shim, serde_json::from_slice(order)?, caller).await?;
    Ok(serde_json::to_vec(&outcome)?)
}

async fn upgrade(
    shim: &Shim,
    Order { binary, dry_run }: Order,
    caller: &Caller,
) -> Result<Outcome> {
    let is_current = BinaryId::of(&binary).is_ok_and(|id| Some(id) == BinaryId::own());
    // The server that was asked never answers for an attempt. Its successor does.
    match (is_current, caller.is_replayed && !dry_run) {
        (true, true) => return Ok(Outcome::MovedTo(names::VERSION.to_owned())),
        (true, false) => {
            if shim.post.is_on_trial() {
                crash::point("upgrade-confirmed");
                shim.report_steady();
            }
            return Ok(Outcome::Current);
        }
        (false, true) => fail!("the new binary did not take over"),
        (false, false) => {}
    }
    let (version, next) = caller.while_waiting(try_out(&binary, &shim.post.handover)).await??;
    if dry_run {
        return Ok(Outcome::WouldMoveTo(version));
    }
    log::info!("this shim moves from version {} to {version}", names::VERSION);
    match shim.post.hand_over_to(&next)? {}
}

/// Returns the binary's version, and the very file that was tried, read-only.
async fn try_out(binary: &Path, handover: &Handover) -> Result<(String, OwnedFd)> {
    saved::commit();
    let state = handover.state.as_fd();
    let helper = Helper::new(c"shim:trial").keep([state]).spawn(|_, shim| {
        let bound = identity::read_only_binary(binary).context(format_args!("open {binary:?}"))?;
        let greeting = run(bound.as_fd(), &["-v"], Stdio::null()).context("it does not run")?;
        let Some(version) = greeting.strip_prefix(names::BINARY).map(str::trim) else {
            fail!("it is not {}", names::BINARY);
        };
        let args = ["-handover", &serde_json::to_string(handover)?, "examine"];
        run(bound.as_fd(), &args, state.try_clone_to_owned()?.into())
            .context(format_args!("version {version} cannot read this shim's state"))?;
        shim.send(&version, &[bound.as_fd()])
    });
    let (version, mut files) = helper.context("fork")?.receive(TRIAL_TIMEOUT).await?;
    Ok((version, files.pop().ok_or(io::Error::from_raw_os_error(libc::EMFILE))?))
}

/// Returns the first line of its output.
fn run(binary: BorrowedFd, args: &[&str], input: Stdio) -> Result<String> {
    let mut command = Command::new(through(&binary));
    let output = command.args(args).stdin(input).output()?;
    let line = |bytes| String::from_utf8_lossy(bytes).lines().next().map(str::to_owned);
    if !output.status.success() {
        let cause = line(&output.stderr).unwrap_or_else(|| output.status.to_string());
        fail!("{}", cause.trim_start_matches(names::RUNTIME).trim_start_matches(": "));
    }
    Ok(line(&output.stdout).unwrap_or_default())
}
