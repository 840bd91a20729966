//! The pod annotation that gives its hostPath volumes' types: `PATH=TYPE, PATH=TYPE`.

use std::path::PathBuf;

use super::{Pod, Type, clean_path};
use crate::error::{Result, invalid};

pub const KEY: &str = "io.containerd.rust.v2/hostpath-types";
pub const MAX_BYTES: usize = 32 << 10;
pub const MAX_ENTRIES: usize = 256;

#[derive(Debug, PartialEq, Eq)]
pub struct Entry {
    pub path: PathBuf,
    pub expected: Type,
}

impl Pod<'_> {
    pub fn annotated(self) -> Result<Vec<Entry>> {
        parse(self.get(KEY).unwrap_or_default())
            .map_err(|reason| invalid(format_args!("annotation {KEY}"), reason))
    }
}

fn parse(text: &str) -> std::result::Result<Vec<Entry>, String> {
    if text.len() > MAX_BYTES {
        return Err(format!("it is larger than the limit of {} KiB", MAX_BYTES >> 10));
    }
    let items = text.trim_start_matches('\u{feff}').split([',', '\n', '\r']).map(str::trim);
    let mut entries: Vec<Entry> = Vec::new();
    for (count, item) in items.filter(|item| !item.is_empty()).enumerate() {
        if count == MAX_ENTRIES {
            return Err(format!("it has more than the limit of {MAX_ENTRIES} entries"));
        }
        // A path may contain the sign, but a type cannot.
        let (path, name) =
            item.rsplit_once('=').ok_or_else(|| format!("{item:?} is not PATH=TYPE"))?;
        let name = name.trim().trim_matches(['"', '\'']).to_owned();
        let entry = Entry { path: clean_path(path)?, expected: name.try_into()? };
        match entries.iter_mut().find(|earlier| earlier.path == entry.path) {
            Some(earlier) => earlier.expected = both(earlier.expected, &entry)?,
            None => entries.push(entry),
        }
    }
    Ok(entries)
}

/// Two volumes may name one path, and then both types must hold.
fn both(earlier: Type, Entry { path, expected }: &Entry) -> std::result::Result<Type, String> {
    match (earlier.kind(), expected.kind()) {
        (Some(one), Some(other)) if one != other => {
            Err(format!("{path:?} cannot be both {earlier:?} and {expected:?}"))
        }
        (None, _) => Ok(*expected),
        _ if expected.creates() => Ok(*expected),
        _ => Ok(earlier),
    }
}
