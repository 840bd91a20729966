//! Docker's `daemon.json`, as far as it names this runtime.

use std::path::Path;

use serde_json::Value;

use super::config_file::read_text;
use crate::base::error::{Context, Result};
use crate::base::names;

const CONFIG: &str = "/etc/docker/daemon.json";

/// Says which options dockerd keeps from the shim. Of a runtime that it does not know, it passes on
/// only `ConfigPath`.
pub(super) fn dropped_options() -> Result<Option<String>> {
    let Some(text) = read_text(Path::new(CONFIG), 1 << 20)? else { return Ok(None) };
    if !text.contains(names::RUNTIME) {
        return Ok(None);
    }
    let config: Value =
        serde_json::from_str(text.trim_start_matches('\u{feff}')).context(CONFIG)?;
    let runtimes = config["runtimes"].as_object().into_iter().flat_map(|all| all.values());
    let ours = runtimes.filter(|runtime| runtime["runtimeType"] == names::RUNTIME);
    let options =
        ours.filter_map(|runtime| runtime["options"].as_object()).flat_map(|it| it.keys());
    let dropped: Vec<_> = options.filter(|name| !name.eq_ignore_ascii_case("ConfigPath")).collect();
    Ok((!dropped.is_empty())
        .then(|| format!("dockerd does not pass on these options in {CONFIG}: {dropped:?}")))
}
