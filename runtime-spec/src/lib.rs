//! Turns an OCI `config.json` into a [`Plan`]: everything the engine will do, already validated.
//!
//! This crate is pure. It does no I/O and knows nothing of containerd, so every decision in it can
//! be tested without root. A field is carried into the plan, or refused by name, or, where runc
//! ignores it too, listed in [`Plan::ignored`].

#![forbid(unsafe_code)]

pub mod capabilities;
pub mod cgroup_path;
pub mod device_program;
pub mod devices;
mod durations;
mod error;
pub mod features;
pub mod hooks;
pub mod hostpath;
pub mod id_map;
mod json;
pub mod mount_options;
pub mod mounts;
pub mod namespaces;
mod paths;
mod plan;
pub mod process;
pub mod resources;
pub mod seccomp;
pub mod settings;
pub mod sysctl;
pub mod tuning;
pub mod unit_property;

pub use error::{Error, Result};
pub use json::MAX_JSON_BYTES;
pub use plan::{Plan, check_id};

/// The version of the OCI runtime specification that this crate implements.
pub const OCI_VERSION: &str = "1.3.0";
