//! containerd's configuration for a node whose files all lie in one directory.

use std::path::Path;

use crate::{IMAGE, Node, RUNTIME, STOCK_RUNTIME};

pub const NETWORK: &str = r#"{"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "bridge",
  "bridge": "cni0", "isGateway": true,
  "ipam": {"type": "host-local", "ranges": [[{"subnet": "10.88.0.0/16"}]]}}]}"#;

impl Node {
    /// What a config of that version needs here, with no handler: its keys, and then its tables.
    pub fn plain_config(&self, version: u32) -> [String; 2] {
        plain(&self.home, version)
    }
}

fn plain(home: &Path, version: u32) -> [String; 2] {
    let home = home.display();
    // CRI would load a profile into the kernel, which only the guest may have changed.
    let no_apparmor = !crate::is_guest();
    let (opt, cri) = match version {
        1 => ("opt", "cri"),
        2 => ("io.containerd.internal.v1.opt", "io.containerd.grpc.v1.cri"),
        _ => ("io.containerd.internal.v1.opt", "io.containerd.cri.v1.runtime"),
    };
    let image = match version {
        ..=2 => format!("sandbox_image = '{IMAGE}'"),
        _ => format!("[plugins.'io.containerd.cri.v1.images'.pinned_images]\nsandbox = '{IMAGE}'"),
    };
    let tables = format!(
        r#"[plugins."{opt}"]
path = "{home}/opt"
[plugins."{cri}"]
restrict_oom_score_adj = true
disable_apparmor = {no_apparmor}
cni = {{ bin_dir = "/usr/lib/cni", conf_dir = "{home}/cni" }}
{image}
"#
    );
    [format!("root = '{home}/root'\nstate = '{home}/state'\n"), tables]
}

/// Version 2, which every containerd reads.
pub fn with_handlers(home: &Path, crun: Option<&Path>) -> String {
    let (plain, home) = (plain(home, 2).concat(), home.display());
    let crun = crun.unwrap_or("/".as_ref()).display();
    format!(
        r#"version = 2
{plain}[plugins."io.containerd.grpc.v1.cri".containerd]
default_runtime_name = "rust"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes]
rust = {{ runtime_type = "{RUNTIME}", pod_annotations = ["{RUNTIME}/*", "kubernetes.io/config.source"] }}
rust-configured = {{ runtime_type = "{RUNTIME}", options = {{ ConfigPath = "/run/lab/chosen.toml" }} }}
rust-options = {{ runtime_type = "{RUNTIME}", options = {{ BinaryName = "runc", NoNewKeyring = true }} }}
rust-path = {{ runtime_type = "{STOCK_RUNTIME}", runtime_path = "{home}/bin/containerd-shim-rust-v2" }}
runc = {{ runtime_type = "{STOCK_RUNTIME}", options = {{ BinaryName = "{home}/runc" }} }}
crun = {{ runtime_type = "{STOCK_RUNTIME}", options = {{ BinaryName = "{crun}/crun", Root = "/run/crun" }} }}
"#
    )
}
