//! Capability names to bit masks.
//!
//! oci-spec's types are not used: they fail on an unknown name, which Kubernetes does send, and
//! they read `CAP_CAP_SYS_ADMIN` as `CAP_SYS_ADMIN`.

use std::collections::BTreeSet;

use caps::Capability;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Capabilities {
    pub bounding: u64,
    pub effective: u64,
    pub permitted: u64,
    pub inheritable: u64,
    pub ambient: u64,
    /// Names that grant nothing, for a warning.
    pub unknown: BTreeSet<String>,
}

#[derive(Deserialize, Default)]
#[serde(default)]
pub(crate) struct Config {
    bounding: Vec<String>,
    effective: Vec<String>,
    permitted: Vec<String>,
    inheritable: Vec<String>,
    ambient: Vec<String>,
}

impl Capabilities {
    /// The kernel raises only what is both permitted and inheritable, and runc skips the rest.
    pub fn raised(&self) -> u64 {
        self.ambient & self.permitted & self.inheritable
    }

    pub(crate) fn new(config: Config) -> Self {
        let mut unknown = BTreeSet::new();
        let mut mask = |names: Vec<String>| {
            names.into_iter().fold(0, |mask, name| match name.parse::<Capability>() {
                Ok(capability) => mask | capability.bitmask(),
                Err(_) => {
                    unknown.insert(name);
                    mask
                }
            })
        };
        Self {
            bounding: mask(config.bounding),
            effective: mask(config.effective),
            permitted: mask(config.permitted),
            inheritable: mask(config.inheritable),
            ambient: mask(config.ambient),
            unknown,
        }
    }
}

pub(crate) fn names() -> Vec<String> {
    let mut all: Vec<_> = caps::all().into_iter().collect();
    all.sort_by_key(Capability::index);
    all.iter().map(Capability::to_string).collect()
}
