//! The node's own `config.toml`.

use std::time::Duration;

use serde::de::Error as _;
use serde::{Deserialize, Deserializer};

use crate::error::{Result, invalid};
use crate::hostpath::Policy;

pub const MAX_BYTES: usize = 64 << 10;
/// kubelet gives a whole Create two minutes.
const MAX_WAIT: Duration = Duration::from_secs(80);

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub hostpath: Policy,
    pub teardown: Teardown,
}

#[derive(Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Teardown {
    /// How long a process may outlive SIGKILL before it is left behind. `None` is never.
    #[serde(deserialize_with = "duration_or_never")]
    pub abandon_after: Option<Duration>,
}

impl Default for Teardown {
    fn default() -> Self {
        Self { abandon_after: Some(Duration::from_secs(30)) }
    }
}

impl Settings {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        if bytes.len() > MAX_BYTES {
            let reason = format_args!("is larger than the limit of {} KiB", MAX_BYTES >> 10);
            return Err(invalid("the file", reason));
        }
        let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        let at = |offset: usize, reason: &str| {
            let line = 1 + bytes.iter().take(offset).filter(|byte| **byte == b'\n').count();
            invalid(format_args!("line {line}"), reason.replace(char::is_control, " "))
        };
        let text = str::from_utf8(bytes).map_err(|error| {
            at(error.valid_up_to(), "this is not UTF-8; save the file as UTF-8")
        })?;
        toml::from_str(text)
            .map_err(|error| at(error.span().unwrap_or_default().start, error.message()))
    }
}

pub(crate) fn wait<'de, D: Deserializer<'de>>(input: D) -> std::result::Result<Duration, D::Error> {
    let too_long = || D::Error::custom(format!("wait is at most {}s", MAX_WAIT.as_secs()));
    duration_or_never(input)?.filter(|wait| *wait <= MAX_WAIT).ok_or_else(too_long)
}

fn duration_or_never<'de, D: Deserializer<'de>>(
    input: D,
) -> std::result::Result<Option<Duration>, D::Error> {
    let value = toml::Value::deserialize(input)?;
    let text = value.as_str().unwrap_or_default().replace(' ', "").to_ascii_lowercase();
    if text == "never" {
        return Ok(None);
    }
    let cause =
        "expected a duration in quotes, such as \"500ms\", \"10s\" or \"1m30s\", up to a year";
    duration(&text).map(Some).ok_or_else(|| D::Error::custom(cause))
}

/// As Go writes them, like every other duration on a Kubernetes node.
fn duration(text: &str) -> Option<Duration> {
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
