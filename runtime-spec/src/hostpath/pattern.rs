//! A rule's path, in which `*` stays within a component and `**` crosses them.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use serde::Deserialize;

#[derive(Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Pattern {
    /// The leading components that have no star.
    literal: PathBuf,
    rest: PathBuf,
}

impl TryFrom<String> for Pattern {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let path = super::clean_path(&text)?;
        let count = path.iter().take_while(|name| !name.as_bytes().contains(&b'*')).count();
        Ok(Self {
            literal: path.iter().take(count).collect(),
            rest: path.iter().skip(count).collect(),
        })
    }
}

impl Pattern {
    pub(super) fn resolved(&self, resolve: impl Fn(&Path) -> PathBuf) -> Self {
        Self { literal: resolve(&self.literal), rest: self.rest.clone() }
    }

    pub fn matches(&self, path: &Path) -> bool {
        let Ok(below) = path.strip_prefix(&self.literal) else { return false };
        let below: PathBuf = below.components().collect();
        let [pattern, text] = [&self.rest, &below].map(|path| path.as_os_str().as_bytes());
        pattern.is_empty() == text.is_empty() && glob(pattern, text)
    }
}

/// Follows all readings at once, so that no pattern takes more than length times length steps.
fn glob(mut pattern: &[u8], text: &[u8]) -> bool {
    // Whether the pattern so far can match the text up to each position.
    let mut reached = vec![false; text.len() + 1];
    reached[0] = true;
    let mut at_component_start = true;
    while let Some((&symbol, rest)) = pattern.split_first() {
        let crosses = symbol == b'*' && rest.first() == Some(&b'*');
        // "a/**/b" also matches "a/b".
        let may_vanish = crosses && at_component_start && rest.get(1) == Some(&b'/');
        pattern = &rest[usize::from(crosses) + usize::from(may_vanish)..];
        at_component_start = symbol == b'/' || may_vanish;

        let before = reached.clone();
        let mut any_before = false;
        reached[0] &= symbol == b'*';
        for (index, byte) in text.iter().enumerate() {
            any_before |= before[index];
            reached[index + 1] = match symbol {
                b'*' if may_vanish => before[index + 1] || any_before && *byte == b'/',
                b'*' => before[index + 1] || reached[index] && (crosses || *byte != b'/'),
                _ => before[index] && *byte == symbol,
            };
        }
    }
    reached[text.len()]
}
