//! The directory that containerd prepares for each task.

use std::path::Path;

use runtime_spec::{MAX_JSON_BYTES, Plan};

use crate::error::{Context, Result};
use crate::files;

/// Blocks, and allocates in proportion to the file, so it is for helpers.
pub fn read_plan(bundle: &Path) -> Result<Plan> {
    let path = bundle.join("config.json");
    let bytes =
        files::read_at_most(&path, MAX_JSON_BYTES + 1).context(format_args!("read {path:?}"))?;
    Plan::new(&bytes, bundle).context("config.json")
}
