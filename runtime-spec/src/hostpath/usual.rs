//! The directories that common DaemonSets mount without a type, counting on containerd to make them.

use std::path::{Path, PathBuf};

use super::Pattern;

/// Each group is from the projects' own manifests and charts. `/var/run` is the same as `/run`.
pub const DIRECTORIES: &[(&str, &[&str])] = &[
    ("CNI plugins", &["/etc/cni/net.d", "/opt/cni/bin", "/var/lib/cni/networks"]),
    ("kube-proxy, cilium and others", &["/lib/modules", "/usr/lib/modules", "/etc/ssl/certs"]),
    ("flannel", &["/run/flannel"]),
    ("calico", &["/run/calico", "/var/lib/calico", "/var/log/calico/cni", "/etc/calico"]),
    (
        "multus",
        &["/etc/cni/multus/net.d", "/var/lib/cni/multus", "/run/k8s.cni.cncf.io", "/run/netns"],
    ),
    (
        "kindnet, kube-router and weave",
        &["/run/nri", "/var/lib/kube-router", "/var/lib/weave", "/var/lib/dbus"],
    ),
    ("ceph-csi and rook", &["/run/mount", "/etc/selinux"]),
    (
        "longhorn",
        &[
            "/var/lib/longhorn/engine-binaries",
            "/var/lib/longhorn/engine-binaries/*",
            "/var/lib/longhorn/unix-domain-socket",
        ],
    ),
    ("device plugins", &["/var/lib/kubelet/device-plugins", "/var/lib/kubelet/pod-resources"]),
    (
        "log shippers",
        &[
            "/var/lib/docker/containers",
            "/var/log/containers",
            "/var/log/pods",
            "/run/promtail",
            "/var/lib/vector",
            "/var/lib/fluent-bit",
            "/var/lib/datadog-agent/logs",
        ],
    ),
];

/// Follows the one link that every node has.
pub fn resolve(path: &Path) -> PathBuf {
    path.strip_prefix("/var/run").map_or(path.into(), |rest| Path::new("/run").join(rest))
}

pub(super) fn is_listed(path: &Path) -> bool {
    let path = resolve(path);
    let listed = DIRECTORIES.iter().flat_map(|(_, paths)| *paths);
    listed.filter_map(|it| Pattern::try_from((*it).to_owned()).ok()).any(|it| it.matches(&path))
}
