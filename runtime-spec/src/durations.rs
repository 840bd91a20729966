//! Durations in the node's settings.

use std::time::Duration;

use serde::de::Error as _;
use serde::{Deserialize, Deserializer};

/// kubelet gives a whole Create two minutes.
const MAX_WAIT: Duration = Duration::from_secs(80);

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
    parse(&text).map(Some).ok_or_else(|| D::Error::custom(cause))
}

/// As Go writes them, like every other duration on a Kubernetes node.
fn parse(text: &str) -> Option<Duration> {
    const YEAR: f64 = 366.0 * 86_400.0;
    if text == "0" {
        return Some(Duration::ZERO);
    }
    let (mut rest, mut seconds) = (text, 0.0);
    loop {
        let (number, after) = rest.split_at(rest.find(|c: char| !c.is_ascii_digit() && c != '.')?);
        let units = [("ms", 0.001), ("s", 1.0), ("m", 60.0), ("h", 3600.0)];
        let (unit, size) = units.into_iter().find(|(unit, _)| after.starts_with(unit))?;
        seconds += number.parse::<f64>().ok()? * size;
        rest = &after[unit.len()..];
        if rest.is_empty() {
            return (seconds <= YEAR).then(|| Duration::from_secs_f64(seconds));
        }
    }
}
