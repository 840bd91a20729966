//! The directory that containerd prepares for each task.

use std::path::Path;

use runtime_spec::{MAX_JSON_BYTES, Plan};

use crate::error::{Context, Result};
use crate::files;

/// Blocks, and allocates in proportion to the file, so it is for helpers.
pub fn read_plan(bundle: &Path) -> Result<Plan> {
    Plan::new(&read_config(bundle)?, bundle).context("config.json")
}

pub fn read_config(bundle: &Path) -> Result<Vec<u8>> {
    let path = bundle.join("config.json");
    files::read_at_most(&path, MAX_JSON_BYTES + 1).context(format_args!("read {path:?}"))
}
