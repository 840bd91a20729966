//! What a pod's gate has seen. It is kept in the sandbox's bundle, which containerd removes.

use std::fs;
use std::path::Path;
use std::time::SystemTime;

use runtime_spec::hostpath::birth::Inode;
use runtime_spec::hostpath::{Found, Volume};
use serde::{Deserialize, Serialize};

use crate::base::error::{Context, Result, unless_gone};

const FILE: &str = "hostpaths.json";

#[derive(Serialize, Deserialize)]
pub(super) struct Seen {
    pub volume: Volume,
    pub found: Found,
    /// With its birth, since an inode's number is soon used again.
    pub directory: Option<(Inode, Option<SystemTime>)>,
}

pub(super) fn save(sandbox: &Path, seen: &[Seen]) -> Result<()> {
    let path = sandbox.join(FILE);
    fs::write(&path, serde_json::to_vec(seen)?).context(format_args!("write {path:?}"))
}

/// Empty if the pod has passed no gate.
pub(super) fn load(sandbox: &Path) -> Result<Vec<Seen>> {
    let bytes = unless_gone(fs::read(sandbox.join(FILE)))?;
    Ok(bytes.map(|bytes| serde_json::from_slice(&bytes)).transpose()?.unwrap_or_default())
}
