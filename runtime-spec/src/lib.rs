//! The shim's decisions, as pure functions. There is no I/O here, so each can be tested without root.
//!
//! - An OCI `config.json` becomes a [`Plan`]: everything the engine will do, already validated. A
//!   field is carried into it, or refused by name, or, where runc ignores it too, listed in
//!   [`Plan::ignored`]. Its [`Confinement`] is the part that execs need too.
//! - [`settings`] reads the node's `config.toml`.
//! - [`hostpath`] judges a bind source, from Kubernetes' manifests and CRI's annotations.

#![forbid(unsafe_code)]

pub mod capabilities;
pub mod cgroup_path;
mod confinement;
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

pub use confinement::Confinement;
pub use error::{Error, Result};
pub use json::MAX_JSON_BYTES;
pub use plan::{Plan, check_id};

/// The version of the OCI runtime specification that this crate implements.
pub const OCI_VERSION: &str = "1.3.0";
