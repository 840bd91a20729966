//! `io.containerd.rust.v2`: a containerd shim that creates containers itself.
//!
//! Data goes one way: request ([`service`]), plan (`runtime_spec`), [`engine`], [`task`], event.
//! `docs/design.md` follows one container through it.

pub mod bootstrap;
mod bundle;
mod cgroup;
mod child;
mod cleanup;
mod counters;
mod crash;
pub mod ctl;
mod engine;
mod error;
mod files;
mod hostpath;
mod identity;
mod keeper;
mod logger;
mod mount_table;
mod names;
mod saved;
mod service;
mod settings;
mod socket;
mod stdio;
#[allow(unsafe_code)]
mod sys;
mod task;
