//! The names and places that other programs and later releases rely on.

use std::ffi::CStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

pub const RUNTIME: &str = "io.containerd.rust.v2";
pub const BINARY: &str = "containerd-shim-rust-v2";
pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// What `ps` calls a shim's processes.
pub const SERVER: &CStr = c"containerd-shim";
pub const FILE_LOGGER: &CStr = c"shim:log";
pub const SWEEPER: &CStr = c"shim:sweep";
pub const KEEPER: &CStr = c"shim:keep";
pub const COPIER: &CStr = c"shim:copy";

pub const COUNTERS: &str = "/run/containerd-shim-rust-counters";
pub const RECORDS: &str = "/run/containerd-shim-rust";
pub const LEFTOVERS: &str = "/run/containerd-shim-rust/leftover";
pub const SWEEP_LOG: &str = "/var/log/containerd-shim-rust.log";
pub const SETTINGS: &str = "/etc/containerd-shim-rust/config.toml";
/// What a package ships, such as the Talos extension.
pub const SHIPPED_SETTINGS: &str = "/usr/local/etc/containerd-shim-rust/config.toml";
/// Talos lets its operator create files only under `/var`.
pub const TALOS_SETTINGS: &str = "/var/etc/containerd-shim-rust/config.toml";
/// At the top of each hierarchy.
pub const ABANDONED_CGROUP: &str = "containerd-shim-rust-abandoned";
pub const SOCKETS: &str = "/run/containerd/s";

pub fn digest(bytes: &[u8]) -> String {
    format!("{:x}", Sha256::digest(bytes))
}

/// Tells tasks apart across containerd's namespaces and across containerds.
pub fn task_key(bundle: &Path, id: &str) -> String {
    // containerd names the bundle now through /var/run and now through /run.
    let bundle: PathBuf = bundle.canonicalize().unwrap_or_else(|_| bundle.into());
    digest(bundle.join(id).as_os_str().as_bytes())
}
