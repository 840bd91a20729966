//! `io.containerd.rust.v2`: a containerd shim that creates containers itself.
//!
//! Data goes one way: request ([`service`]), plan (`runtime_spec`), [`engine`], [`task`], event.
//! `docs/design.md` follows one container through it.

mod base;
pub mod bootstrap;
mod cgroup;
mod child;
mod cleanup;
pub mod ctl;
mod engine;
mod hostpath;
mod keeper;
mod linux;
mod node;
mod saved;
mod service;
mod stdio;
#[allow(unsafe_code)]
mod sys;
mod task;
