//! The node's own `config.toml`.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::durations;
use crate::error::{Result, invalid};
use crate::hostpath::Policy;

pub const MAX_BYTES: usize = 64 << 10;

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
    #[serde(deserialize_with = "durations::or_never")]
    pub abandon_after: Option<Duration>,
}

impl Default for Teardown {
    fn default() -> Self {
        Self { abandon_after: Some(Duration::from_secs(30)) }
    }
}

/// Several files, of which the last to set a key decides it.
#[derive(Default)]
pub struct Layers(BTreeMap<String, toml::Table>);

impl Layers {
    pub fn add(&mut self, bytes: &[u8]) -> Result<()> {
        // By itself first, while a fault still has its line.
        Settings::parse(bytes)?;
        for (name, table) in parse::<BTreeMap<String, toml::Table>>(bytes)? {
            self.0.entry(name).or_default().extend(table);
        }
        Ok(())
    }

    pub fn sets(&self, table: &str, key: &str) -> bool {
        self.0.get(table).is_some_and(|table| table.contains_key(key))
    }

    pub fn settings(self) -> Result<Settings> {
        let tables = self.0.into_iter().map(|(name, table)| (name, table.into()));
        let merged = toml::Table::from_iter(tables).try_into();
        merged.map_err(|error| invalid("the settings", error.message()))
    }
}

impl Settings {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        parse(bytes)
    }
}

fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    if bytes.len() > MAX_BYTES {
        let reason = format_args!("is larger than the limit of {} KiB", MAX_BYTES >> 10);
        return Err(invalid("the file", reason));
    }
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    let at = |offset: usize, reason: &str| {
        let line = 1 + bytes.iter().take(offset).filter(|byte| **byte == b'\n').count();
        invalid(format_args!("line {line}"), reason.replace(char::is_control, " "))
    };
    let text = str::from_utf8(bytes)
        .map_err(|error| at(error.valid_up_to(), "this is not UTF-8; save the file as UTF-8"))?;
    toml::from_str(text)
        .map_err(|error| at(error.span().unwrap_or_default().start, error.message()))
}
