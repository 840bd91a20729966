//! `io.containerd.rust.v2`: a containerd shim that creates containers itself.
//!
//! Data goes one way: request ([`service`]), plan (`runtime_spec`), [`engine`], [`task`], event.
//! `docs/design.md` follows one container through it.

pub mod bootstrap;
mod bundle;
mod cgroup;
mod child;
mod crash;
pub mod ctl;
mod engine;
mod error;
mod files;
mod hostpath;
mod logger;
mod mount_table;
mod names;
mod service;
mod settings;
mod stdio;
#[allow(unsafe_code)]
mod sys;
mod task;
