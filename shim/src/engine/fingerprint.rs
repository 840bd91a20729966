//! Enough about a bind source to tell, when it is mounted, that it is what was checked.

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::time::SystemTime;

use runtime_spec::hostpath::Found;
use serde::{Deserialize, Serialize};

use crate::base::error::Result;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fingerprint {
    pub found: Found,
    /// Only a directory's. A file may be replaced by a newer one, but a newer directory may be one
    /// that containerd has just made.
    born: Option<SystemTime>,
}

impl Fingerprint {
    pub fn of(source: impl AsFd) -> Result<Self> {
        let file = File::from(source.as_fd().try_clone_to_owned()?).metadata()?;
        Ok(match Found::of_mode(file.mode()) {
            Found::Directory if file.nlink() == 0 && file.created().is_ok() => {
                Self::without_birth(Found::Nothing)
            }
            Found::Directory => Self { found: Found::Directory, born: file.created().ok() },
            other => Self::without_birth(other),
        })
    }

    pub fn without_birth(found: Found) -> Self {
        Self { found, born: None }
    }
}
