//! The directory that containerd prepares for each task.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::BufReader;
use std::path::Path;

use nix::unistd::Pid;
use runtime_spec::hostpath::ConfigOutline;
use runtime_spec::{MAX_JSON_BYTES, Plan};
use serde::Deserialize;

use crate::base::error::{Context, Result};
use crate::base::logger::Subject;
use crate::linux::files;

/// Blocks, and allocates in proportion to the file, so it is for helpers.
pub fn read_plan(bundle: &Path) -> Result<Plan> {
    let path = bundle.join("config.json");
    let config =
        files::read_at_most(&path, MAX_JSON_BYTES + 1).context(format_args!("read {path:?}"))?;
    Plan::new(&config, bundle).context("config.json")
}

/// The same, for a config that may be refused, or too large.
pub fn read_outline(bundle: &Path) -> Result<ConfigOutline> {
    Ok(serde_json::from_reader(BufReader::new(File::open(bundle.join("config.json"))?))?)
}

/// The same, for the log alone. Every `start` waits for this, so it parses no more than that, and
/// no other field can spoil it.
pub fn read_subject(bundle: &Path) -> Subject {
    #[derive(Deserialize)]
    struct Config {
        annotations: BTreeMap<String, String>,
    }
    let bytes =
        files::read_at_most(&bundle.join("config.json"), MAX_JSON_BYTES).unwrap_or_default();
    match serde_json::from_slice(&bytes) {
        Ok(Config { annotations }) => Subject::from_annotations(&annotations),
        Err(_) => Subject::default(),
    }
}

/// Security agents read this file, and may be watching for it, so it appears whole.
pub fn write_init_pid(bundle: &Path, pid: Pid) -> Result<()> {
    let (draft, path) = (bundle.join(".init.pid"), bundle.join("init.pid"));
    let written = fs::write(&draft, pid.to_string()).and_then(|()| fs::rename(&draft, &path));
    written.context(format_args!("write {path:?}"))
}
