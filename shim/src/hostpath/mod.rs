//! Checking the host paths that a container mounts: the gate, the undo and the types.
//!
//! `runtime_spec::hostpath` decides. This gathers the evidence and acts, in a helper of its own,
//! because any path may lie on a mount that hangs.

pub mod cri;
mod gate;
mod inspector;
mod origin;
mod refusal;
mod seen;
pub mod static_pods;
mod symlinks;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use runtime_spec::Plan;
use runtime_spec::hostpath::{Pod, Policy};
use serde::{Deserialize, Serialize};

use self::gate::Listing;
use self::inspector::Inspector;
use crate::base::error::{Context, Result, fail};
use crate::child::Helper;
use crate::engine::Fingerprint;
use crate::node::{bundle, settings};

/// How long one look at one path may take.
const LOOK_TIMEOUT: Duration = Duration::from_secs(10);
const UNDO_TIMEOUT: Duration = Duration::from_secs(3);

pub const NO_WINDOW: &str = "containerd's own directories do not show when it created a container, \
    so a directory that it makes for a missing hostPath is not removed";

/// What was found at each source that was checked. The engine mounts nothing else.
pub type Checked = BTreeMap<PathBuf, Fingerprint>;

enum Inspection {
    Finished(Checked),
    HungAt(PathBuf),
}

/// From the helper.
#[derive(Serialize, Deserialize)]
enum Progress {
    LookingAt(PathBuf),
    Accepted(PathBuf, Fingerprint),
    Finished,
}

/// Returns once every source is fit to mount, or, for a sandbox, once its pod's would be.
pub fn check(id: &str, bundle: &Path, plan: &Plan, policy: &Policy) -> Result<Checked> {
    let pod = Pod(&plan.annotations);
    let annotated = pod.annotated()?;
    let run = |work: &dyn Fn(&Inspector) -> Result<()>| match inspect(
        id,
        bundle,
        pod,
        LOOK_TIMEOUT,
        work,
    )? {
        Inspection::Finished(checked) => Ok(checked),
        Inspection::HungAt(path) => {
            let seconds = LOOK_TIMEOUT.as_secs();
            fail!(
                "hostPath {path:?}: its filesystem did not answer within {seconds} s; repair that mount"
            )
        }
    };
    if pod.is_sandbox() {
        let listing = Listing::of(id, pod, policy, annotated);
        if listing.volumes.is_empty() {
            return Ok(Checked::new());
        }
        return run(&|inspector| inspector.gate(policy, &listing));
    }
    match &host_paths(pod, plan.bind_sources())[..] {
        [] => Ok(Checked::new()),
        sources => run(&|inspector| inspector.admit(policy, &annotated, sources)),
    }
}

/// For a container that is refused, for whatever reason. At the next attempt, what containerd has
/// made for it could pass for the host's own. This blocks, for about [`UNDO_TIMEOUT`] at most.
pub fn undo(id: &str, bundle: &Path, config_path: Option<&Path>) -> Result<()> {
    let outline = bundle::read_outline(bundle).unwrap_or_default();
    let pod = Pod(&outline.annotations);
    let sources = outline.mounts.iter().map(|mount| mount.source.as_path());
    let mut sources = host_paths(pod, sources.filter(|path| path.is_absolute()));
    if !pod.is_member() || settings::read(config_path).is_ok_and(|it| !it.hostpath.undoes()) {
        return Ok(());
    }
    // A mount that hangs must not keep the others from being undone.
    let deadline = Instant::now() + UNDO_TIMEOUT;
    while !sources.is_empty() && Instant::now() < deadline {
        match inspect(id, bundle, pod, UNDO_TIMEOUT / 3, &|inspector| inspector.undo_all(&sources))?
        {
            Inspection::Finished(_) => return Ok(()),
            Inspection::HungAt(hung) => {
                log::warn!(
                    "{id}: hostPath {hung:?} does not answer, so a directory made there may stay"
                );
                sources.retain(|path| *path != hung);
            }
        }
    }
    if !sources.is_empty() {
        fail!("no time was left for {sources:?}");
    }
    Ok(())
}

/// The same for the shim, which must not block.
pub async fn undo_in_helper(id: &str, bundle: &Path, config_path: Option<&Path>) {
    let helper = || Helper::new(c"shim:undo").call(|| undo(id, bundle, config_path));
    let undone = crate::child::persist(async || helper()?.answer::<()>(2 * UNDO_TIMEOUT).await);
    undone.await.or_warn(format_args!("{id}: undo what containerd made"));
}

/// Runs `work` in a helper. Each look at a path may take `max_wait`.
fn inspect(
    id: &str,
    bundle: &Path,
    pod: Pod,
    max_wait: Duration,
    work: &dyn Fn(&Inspector) -> Result<()>,
) -> Result<Inspection> {
    let helper = Helper::new(c"shim:hostpath").spawn(|_, parent| {
        work(&Inspector::new(id, bundle, pod, parent))?;
        parent.send(&Progress::Finished, &[])
    });
    let helper = helper.context("fork")?;
    let (mut checked, mut current) = (Checked::new(), PathBuf::new());
    while helper.has_message_within(max_wait)? {
        match helper.channel.expect()?.0 {
            Progress::LookingAt(path) => current = path,
            Progress::Accepted(path, found) => drop(checked.insert(path, found)),
            Progress::Finished => return Ok(Inspection::Finished(checked)),
        }
    }
    Ok(Inspection::HungAt(current))
}

/// Deepest first, so that a made directory is empty again by the time that it is looked at.
fn host_paths<'a>(pod: Pod, sources: impl Iterator<Item = &'a Path>) -> Vec<&'a Path> {
    let mut paths: Vec<_> = sources.filter(|path| !pod.is_provided(path)).collect();
    paths.sort_unstable_by(|one, other| other.cmp(one));
    paths.dedup();
    paths
}
