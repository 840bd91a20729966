//! Checking the host paths that a container mounts: the gate, the undo and the types.
//!
//! `runtime_spec::hostpath` decides. This gathers the evidence and acts, in a helper of its own,
//! because any path may lie on a mount that hangs.

mod inspector;
mod origin;
mod refusal;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use runtime_spec::Plan;
use runtime_spec::hostpath::{Pod, Policy};
use runtime_spec::mounts::Source;
use serde::{Deserialize, Serialize};

use self::inspector::Inspector;
use crate::child::Helper;
use crate::engine::Fingerprint;
use crate::error::{Context, Error, Result, fail};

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

/// Returns once every source is fit to mount. Without a `policy` the Create is bound to fail, and
/// this only removes what containerd has made: next time it would pass for the host's own.
pub fn check(id: &str, bundle: &Path, plan: &Plan, policy: Option<&Policy>) -> Result<Checked> {
    let pod = Pod(&plan.annotations);
    let annotated = pod.annotated();
    let sources = host_paths(plan);
    let is_gated = pod.is_sandbox() && pod.is_static();
    if sources.is_empty() && !(is_gated && annotated.as_ref().is_ok_and(|all| !all.is_empty())) {
        return Ok(annotated.map(|_| Checked::new())?);
    }

    let helper = Helper::new(c"shim:hostpath").spawn(|_, parent| {
        let inspector = Inspector { id, bundle, pod, parent };
        match (policy, &annotated) {
            (Some(policy), Ok(annotated)) if is_gated => inspector.gate(policy, annotated)?,
            (Some(policy), Ok(annotated)) => inspector.admit(policy, annotated, &sources)?,
            _ => inspector.undo_all(&sources)?,
        }
        parent.send(&Progress::Finished, &[])
    });
    let helper = helper.context("fork")?;
    let (mut checked, mut current) = (Checked::new(), PathBuf::new());
    loop {
        if !helper.has_message_within(LOOK_LIMIT)? {
            let seconds = LOOK_LIMIT.as_secs();
            fail!(
                "hostPath {current:?}: its filesystem did not answer within {seconds} s; repair that mount"
            );
        }
        match helper.channel.expect()?.0 {
            Progress::LookingAt(path) => current = path,
            Progress::Accepted(path, found) => drop(checked.insert(path, found)),
            Progress::Finished => return annotated.map(|_| checked).map_err(Error::from),
        }
    }
}

/// Deepest first, so that a made directory is empty again by the time that it is looked at.
fn host_paths(plan: &Plan) -> Vec<&Path> {
    let binds = plan.mounts.iter().filter_map(|mount| match &mount.source {
        Source::Bind(bind) => Some(bind.path.as_path()),
        _ => None,
    });
    let mut paths: Vec<_> =
        binds.filter(|path| !Pod(&plan.annotations).is_provided(path)).collect();
    paths.sort_unstable_by(|one, other| other.cmp(one));
    paths.dedup();
    paths
}
