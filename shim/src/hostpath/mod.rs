//! Checking the host paths that a container mounts: the gate, the undo and the types.
//!
//! `runtime_spec::hostpath` decides. This gathers the evidence and acts, in a helper of its own,
//! because any path may lie on a mount that hangs.

mod inspector;
mod origin;
mod refusal;
mod symlinks;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use runtime_spec::Plan;
use runtime_spec::hostpath::{Pod, Policy, Sketch};
use serde::{Deserialize, Serialize};

use self::inspector::Inspector;
use crate::bundle;
use crate::child::Helper;
use crate::engine::Fingerprint;
use crate::error::{Context, Result, fail};

/// How long one look at one path may take.
const LOOK_LIMIT: Duration = Duration::from_secs(10);

/// What was found at each source that was checked. The engine mounts nothing else.
pub type Checked = BTreeMap<PathBuf, Fingerprint>;

/// From the helper.
#[derive(Serialize, Deserialize)]
enum Progress {
    LookingAt(PathBuf),
    Accepted(PathBuf, Fingerprint),
    Finished,
}

/// Returns once every source is fit to mount.
pub fn check(id: &str, bundle: &Path, plan: &Plan, policy: &Policy) -> Result<Checked> {
    let pod = Pod(&plan.annotations);
    let annotated = pod.annotated().inspect_err(|_| undo(id, bundle, Some(policy), None))?;
    let sources = host_paths(pod, plan.bind_sources());
    let is_gated = pod.is_sandbox() && pod.is_static() && !annotated.is_empty();
    if sources.is_empty() && !is_gated {
        return Ok(Checked::new());
    }
    let mut hung = None;
    let checked = inspect(id, bundle, pod, &mut hung, |inspector| match is_gated {
        true => inspector.gate(policy, &annotated),
        false => inspector.admit(policy, &annotated, &sources),
    });
    hung.inspect(|path| undo(id, bundle, Some(policy), Some(path)));
    checked
}

/// For a Create that fails for another reason. At the next attempt, what containerd has made would
/// pass for the host's own.
pub fn undo(id: &str, bundle: &Path, policy: Option<&Policy>, hung: Option<&Path>) {
    let sketch = bundle::read_config(bundle).ok().filter(|_| policy.is_none_or(Policy::undoes));
    let sketch: Sketch =
        sketch.and_then(|bytes| serde_json::from_slice(&bytes).ok()).unwrap_or_default();
    let pod = Pod(&sketch.annotations);
    let sources = sketch.mounts.iter().map(|mount| mount.source.as_path());
    let sources = host_paths(pod, sources.filter(|path| path.is_absolute() && Some(*path) != hung));
    if pod.is_member() && !sources.is_empty() {
        inspect(id, bundle, pod, &mut None, |inspector| inspector.undo_all(&sources))
            .or_warn(format_args!("{id}: undo what containerd made"));
    }
}

/// Runs `work` in a helper. If a look takes too long, `hung` gets its path.
fn inspect(
    id: &str,
    bundle: &Path,
    pod: Pod,
    hung: &mut Option<PathBuf>,
    work: impl Fn(&Inspector) -> Result<()>,
) -> Result<Checked> {
    let helper = Helper::new(c"shim:hostpath").spawn(|_, parent| {
        work(&Inspector { id, bundle, pod, parent })?;
        parent.send(&Progress::Finished, &[])
    });
    let helper = helper.context("fork")?;
    let (mut checked, mut current) = (Checked::new(), PathBuf::new());
    while helper.has_message_within(LOOK_LIMIT)? {
        match helper.channel.expect()?.0 {
            Progress::LookingAt(path) => current = path,
            Progress::Accepted(path, found) => drop(checked.insert(path, found)),
            Progress::Finished => return Ok(checked),
        }
    }
    let (path, seconds) = (hung.insert(current), LOOK_LIMIT.as_secs());
    fail!("hostPath {path:?}: its filesystem did not answer within {seconds} s; repair that mount")
}

/// Deepest first, so that a made directory is empty again by the time that it is looked at.
fn host_paths<'a>(pod: Pod, sources: impl Iterator<Item = &'a Path>) -> Vec<&'a Path> {
    let mut paths: Vec<_> = sources.filter(|path| !pod.is_provided(path)).collect();
    paths.sort_unstable_by(|one, other| other.cmp(one));
    paths.dedup();
    paths
}
