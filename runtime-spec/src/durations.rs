//! Durations in the node's settings.

use std::time::Duration;

use serde::de::Error as _;
use serde::{Deserialize, Deserializer};

/// kubelet gives a whole Create two minutes.
const MAX_WAIT: Duration = Duration::from_secs(80);
const YEAR: Duration = Duration::from_secs(366 * 86_400);

pub(crate) fn wait<'de, D: Deserializer<'de>>(input: D) -> Result<Duration, D::Error> {
    let too_long = || D::Error::custom(format!("wait is at most {}s", MAX_WAIT.as_secs()));
    or_never(input)?.filter(|wait| *wait <= MAX_WAIT).ok_or_else(too_long)
}

pub(crate) fn or_never<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Duration>, D::Error> {
    let value = toml::Value::deserialize(input)?;
    let text = value.as_str().unwrap_or_default().replace(' ', "").to_ascii_lowercase();
    if text == "never" {
        return Ok(None);
    }
    let cause =
        "expected a duration in quotes, such as \"500ms\", \"10s\" or \"1m30s\", up to a year";
    match humantime::parse_duration(&text) {
        Ok(duration) if duration <= YEAR => Ok(Some(duration)),
        _ => Err(D::Error::custom(cause)),
    }
}
