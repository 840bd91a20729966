//! Kubernetes' hostPath types, and the kinds of thing that can be found at a path.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Type {
    /// Written as nothing: it must exist.
    Any,
    /// The same, except that a directory is made if there is nothing. It has no name of its own.
    AnyOrCreate,
    File,
    FileOrCreate,
    Directory,
    DirectoryOrCreate,
    Socket,
    CharDevice,
    BlockDevice,
}

/// After following symlinks.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Found {
    Nothing,
    DanglingSymlink,
    File,
    Directory,
    Socket,
    CharDevice,
    BlockDevice,
    Fifo,
}

impl Type {
    pub const NAMED: [Self; 7] = [
        Self::File,
        Self::FileOrCreate,
        Self::Directory,
        Self::DirectoryOrCreate,
        Self::Socket,
        Self::CharDevice,
        Self::BlockDevice,
    ];

    pub fn creates(self) -> bool {
        matches!(self, Self::AnyOrCreate | Self::FileOrCreate | Self::DirectoryOrCreate)
    }

    pub(super) fn admits(self, found: Found) -> bool {
        self.kind().is_none_or(|kind| kind == found)
    }

    /// The one kind that it admits, if there is only one.
    pub fn kind(self) -> Option<Found> {
        match self {
            Self::Any | Self::AnyOrCreate => None,
            Self::File | Self::FileOrCreate => Some(Found::File),
            Self::Directory | Self::DirectoryOrCreate => Some(Found::Directory),
            Self::Socket => Some(Found::Socket),
            Self::CharDevice => Some(Found::CharDevice),
            Self::BlockDevice => Some(Found::BlockDevice),
        }
    }
}

impl TryFrom<String> for Type {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        let names = Self::NAMED.map(|known| format!("{known:?}"));
        match names.iter().position(|known| known.eq_ignore_ascii_case(name.trim())) {
            Some(index) => Ok(Self::NAMED[index]),
            None if name.trim().is_empty() => Ok(Self::Any),
            None => Err(format!(
                "unknown type {name:?}; the types are {}, or \"\" for anything that exists",
                names.join(", ")
            )),
        }
    }
}

impl From<Type> for String {
    fn from(expected: Type) -> Self {
        expected.kind().map(|_| format!("{expected:?}")).unwrap_or_default()
    }
}

impl Found {
    /// From `st_mode`.
    pub fn of_mode(mode: u32) -> Self {
        match mode & libc::S_IFMT {
            libc::S_IFREG => Self::File,
            libc::S_IFDIR => Self::Directory,
            libc::S_IFSOCK => Self::Socket,
            libc::S_IFCHR => Self::CharDevice,
            libc::S_IFBLK => Self::BlockDevice,
            libc::S_IFIFO => Self::Fifo,
            _ => Self::DanglingSymlink,
        }
    }
}

impl fmt::Display for Found {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(match self {
            // Docker looks for these words.
            Self::Nothing => "nothing (no such file or directory)",
            Self::DanglingSymlink => "a symlink to nothing (no such file or directory)",
            Self::File => "a file",
            Self::Directory => "a directory",
            Self::Socket => "a socket",
            Self::CharDevice => "a character device",
            Self::BlockDevice => "a block device",
            Self::Fifo => "a fifo",
        })
    }
}
