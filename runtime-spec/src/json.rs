//! The one way JSON gets in.

use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::error::{Error, Result, invalid};

/// The largest document accepted. It is also ttrpc's frame limit, which bounds an exec's spec.
pub const MAX_JSON_BYTES: usize = 4 << 20;

pub(crate) fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    if bytes.len() > MAX_JSON_BYTES {
        return Err(Error::TooLarge);
    }
    let bytes = bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(bytes);
    let mut document: Value = serde_json::from_slice(bytes).map_err(Error::Syntax)?;
    if !document.is_object() {
        return Err(invalid("top level", "must be an object"));
    }
    normalise(&mut document)
        .map_err(|path| invalid(path.trim_start_matches('.'), "contains a NUL byte"))?;
    serde_path_to_error::deserialize(document).map_err(|error| invalid(error.path(), error.inner()))
}

/// Drops `null` members, which Go writes for empty lists. Fails with the path of a string that a
/// system call would cut short.
fn normalise(value: &mut Value) -> std::result::Result<(), String> {
    match value {
        Value::String(text) if text.contains('\0') => Err(String::new()),
        Value::Array(items) => items.iter_mut().enumerate().try_for_each(|(index, item)| {
            normalise(item).map_err(|path| format!("[{index}]{path}"))
        }),
        Value::Object(members) => {
            members.retain(|_, member| !member.is_null());
            // Annotations are free text and only ever leave as JSON.
            members.iter_mut().filter(|(key, _)| *key != "annotations").try_for_each(
                |(key, member)| {
                    let checked =
                        if key.contains('\0') { Err(String::new()) } else { normalise(member) };
                    checked.map_err(|path| format!(".{}{path}", key.escape_debug()))
                },
            )
        }
        _ => Ok(()),
    }
}
