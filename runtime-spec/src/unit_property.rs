//! The `org.systemd.property.NAME` annotations, whose values are in GVariant's text format.

use std::collections::BTreeMap;

use crate::error::{Result, invalid};

const PREFIX: &str = "org.systemd.property.";

/// A pod's author may write annotations, and other properties can start or stop the host's units, or
/// move the container out of its limits.
const HARMLESS: &str = "After Before CollectMode DefaultDependencies Description FinalKillSignal \
    KillMode KillSignal OOMPolicy RuntimeMaxSec RuntimeMaxUSec SendSIGHUP SendSIGKILL TimeoutStopSec \
    TimeoutStopUSec";

#[derive(Debug, PartialEq)]
pub struct UnitProperty {
    pub name: String,
    pub value: Value,
}

/// The types that the properties of a scope have.
#[derive(Debug, PartialEq)]
pub enum Value {
    Bool(bool),
    I32(i32),
    U32(u32),
    I64(i64),
    U64(u64),
    Text(String),
    Texts(Vec<String>),
}

pub fn from_annotations(annotations: &BTreeMap<String, String>) -> Result<Vec<UnitProperty>> {
    let mut properties = Vec::new();
    for (key, text) in annotations {
        let Some(name) = key.strip_prefix(PREFIX) else { continue };
        let refuse = |reason| invalid(format_args!("annotation {key:?}"), reason);
        if !HARMLESS.split(' ').any(|harmless| harmless == name) {
            return Err(refuse(
                "is not supported: only how a scope stops and is ordered can be set",
            ));
        }
        if text.contains('\0') {
            return Err(refuse("contains a NUL byte"));
        }
        // Unit files give times in seconds, and the bus in microseconds.
        let stem = name.strip_suffix("Sec").filter(|stem| stem.ends_with(char::is_lowercase));
        properties.push(match stem {
            Some(stem) => UnitProperty {
                name: format!("{stem}USec"),
                value: microseconds(text).ok_or_else(|| refuse("is not a number of seconds"))?,
            },
            None => UnitProperty {
                name: name.to_owned(),
                value: value(text.trim()).ok_or_else(|| {
                    refuse("is not true, false, a number, a quoted text or a list of those texts")
                })?,
            },
        });
    }
    Ok(properties)
}

fn microseconds(text: &str) -> Option<Value> {
    let seconds: f64 = text.split_whitespace().next_back()?.parse().ok()?;
    (seconds >= 0.0).then_some(Value::U64((seconds * 1e6) as u64))
}

fn value(text: &str) -> Option<Value> {
    if let Some(items) = text.trim_start_matches("@as ").strip_prefix('[') {
        let items = items.strip_suffix(']')?.split(',').filter(|item| !item.trim().is_empty());
        return items.map(unquoted).collect::<Option<_>>().map(Value::Texts);
    }
    match text.split_whitespace().collect::<Vec<_>>()[..] {
        ["true"] => Some(Value::Bool(true)),
        ["false"] => Some(Value::Bool(false)),
        ["int32" | "@i", number] => number.parse().ok().map(Value::I32),
        ["uint32" | "@u", number] => number.parse().ok().map(Value::U32),
        ["int64" | "@x", number] => number.parse().ok().map(Value::I64),
        ["uint64" | "@t", number] => number.parse().ok().map(Value::U64),
        _ => text.parse().ok().map(Value::I32).or_else(|| unquoted(text).map(Value::Text)),
    }
}

fn unquoted(text: &str) -> Option<String> {
    let within = |quote| text.trim().strip_prefix(quote)?.strip_suffix(quote);
    Some(within('\'').or_else(|| within('"'))?.replace("\\\\", "\\"))
}
