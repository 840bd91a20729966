//! The pod annotation that gives its hostPath volumes' types: `PATH=TYPE, PATH=TYPE`.

use super::{Pod, Type, Volume, clean_path};
use crate::error::{Result, invalid};

pub const KEY: &str = "io.containerd.rust.v2/hostpath-types";
pub const MAX_BYTES: usize = 32 << 10;
pub const MAX_ENTRIES: usize = 256;

/// After a type. It marks a path that one of the pod's earlier containers may make.
const LATE: &str = ":late";

impl Pod<'_> {
    pub fn annotated(self) -> Result<Vec<Volume>> {
        parse(self.get(KEY).unwrap_or_default())
            .map_err(|reason| invalid(format_args!("annotation {KEY}"), reason))
    }
}

fn parse(text: &str) -> std::result::Result<Vec<Volume>, String> {
    if text.len() > MAX_BYTES {
        return Err(format!("it is larger than the limit of {} KiB", MAX_BYTES >> 10));
    }
    let items = text.trim_start_matches('\u{feff}').split([',', '\n', '\r']).map(str::trim);
    let mut entries: Vec<Volume> = Vec::new();
    for (count, item) in items.filter(|item| !item.is_empty()).enumerate() {
        if count == MAX_ENTRIES {
            return Err(format!("it has more than the limit of {MAX_ENTRIES} entries"));
        }
        // A path may contain the sign, but a type cannot.
        let (path, name) =
            item.rsplit_once('=').ok_or_else(|| format!("{item:?} is not PATH=TYPE"))?;
        let (name, is_late) = name.strip_suffix(LATE).map_or((name, false), |name| (name, true));
        let expected = name.trim().trim_matches(['"', '\'']).to_owned().try_into()?;
        let mut entry = Volume { path: clean_path(path)?, expected, is_late };
        if expected == Type::Any && path.trim().ends_with('/') {
            // The slash says that it is a directory.
            entry.path.push("");
        }
        match entries.iter_mut().find(|earlier| earlier.path == entry.path) {
            Some(earlier) => {
                earlier.expected = both(earlier.expected, &entry)?;
                earlier.is_late &= is_late;
            }
            None => entries.push(entry),
        }
    }
    Ok(entries)
}

/// Two volumes may name one path, and then both types must hold.
fn both(
    earlier: Type,
    Volume { path, expected, .. }: &Volume,
) -> std::result::Result<Type, String> {
    match (earlier.kind(), expected.kind()) {
        (Some(one), Some(other)) if one != other => {
            Err(format!("{path:?} cannot be both {earlier:?} and {expected:?}"))
        }
        (None, _) => Ok(*expected),
        _ if expected.creates() => Ok(*expected),
        _ => Ok(earlier),
    }
}
