//! The files that a shim shares with containerd and with the node's operator.

pub mod bundle;
pub mod settings;
pub mod socket;
