//! The one line that says why a source is refused: path, expected, found, cure.

use std::fmt;
use std::path::Path;

use runtime_spec::hostpath::{Found, Origin, Type};

pub(super) struct Refusal<'a> {
    pub path: &'a Path,
    pub expected: Option<Type>,
    pub found: Found,
    pub origin: Origin,
}

impl<'a> Refusal<'a> {
    pub fn new(path: &'a Path, expected: Option<Type>) -> Self {
        Self { path, expected, found: Found::Nothing, origin: Origin::Host }
    }

    /// Once the directory is removed there is nothing, but the line should still mention it.
    pub fn note(&mut self, found: Found, origin: Origin) {
        if found != Found::Nothing || self.origin != Origin::MadeForThis {
            self.origin = origin;
        }
        self.found = found;
    }
}

impl fmt::Display for Refusal<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let kind = self.expected.and_then(Type::kind);
        let expected = kind.map_or("an existing path".to_owned(), |kind| kind.to_string());
        write!(out, "hostPath {:?}: expected {expected}, found {}", self.path, self.found)?;
        match (self.found, self.origin) {
            (Found::Nothing, Origin::MadeForThis) => {
                out.write_str(" and removed the directory that containerd made there")?;
            }
            (Found::Nothing, _) => {}
            (_, Origin::Host) => {
                return out.write_str("; replace it on the node, or correct the type");
            }
            (_, Origin::Undecided) => {
                return out.write_str(" that containerd may have made for another container; start or remove that one");
            }
            _ => out.write_str(" that containerd made because it was missing")?,
        }
        out.write_str("; create it on the node")?;
        if matches!(kind, None | Some(Found::Directory)) {
            out.write_str(", or give it the type DirectoryOrCreate if an empty directory will do")?;
        }
        Ok(())
    }
}
