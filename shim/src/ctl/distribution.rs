//! Where a Kubernetes distribution, or Docker, keeps its own containerd.

use std::path::{Path, PathBuf};

const GENERATED: &str = "agent/etc/containerd/config.toml";
const K0S_CONFIG: &str = "/etc/k0s/containerd.toml";
const DOCKER_CONFIG: &str = "/run/docker/containerd/containerd.toml";

#[derive(Clone)]
pub(super) struct Distribution {
    pub kind: Kind,
    pub config: PathBuf,
    /// Absent if containerd is on the PATH.
    pub program: Option<PathBuf>,
    /// Absent if the config names it.
    pub socket: Option<&'static str>,
    units: &'static [&'static str],
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Plain,
    /// k3s and RKE2 write the config anew at each start, from a template.
    Rancher,
    /// It writes the config anew unless that has lost its marker.
    K0s,
    /// dockerd runs a containerd of its own if the system has none running.
    Docker,
}

impl Distribution {
    /// The one that is running, or else the only one that is installed.
    pub fn of_this_node(has_plain_containerd: bool) -> Self {
        let rancher = |name| Path::new("/var/lib/rancher").join(name).join(GENERATED);
        let plain = Self::with_config("/etc/containerd/config.toml".into());
        let others = [rancher("k3s"), rancher("rke2"), K0S_CONFIG.into()].map(Self::with_config);
        let is_installed = |it: &Self| it.program.as_ref().is_some_and(|program| program.exists());
        let is_running = |it: &Self| it.socket.is_some_and(|socket| Path::new(socket).exists());
        let mut installed = others.into_iter().filter(is_installed);
        let docker = Self::with_config(DOCKER_CONFIG.into());
        let has_only_docker =
            docker.config.exists() && !Path::new("/run/containerd/containerd.sock").exists();
        let running = installed.clone().find(is_running);
        running
            .or_else(|| installed.next().filter(|_| !has_plain_containerd))
            .unwrap_or(if has_only_docker { docker } else { plain })
    }

    /// The one whose config that is.
    pub fn with_config(config: PathBuf) -> Self {
        let data = config.ancestors().nth(4).filter(|_| config.ends_with(GENERATED));
        let k3s_socket = Some("/run/k3s/containerd/containerd.sock");
        let (kind, program, socket, units): (_, _, _, &[_]) = match data {
            Some(data) if data.join("bin/containerd").exists() => {
                let program = data.join("bin/containerd");
                (Kind::Rancher, Some(program), k3s_socket, &["rke2-server", "rke2-agent"])
            }
            Some(data) => {
                let program = data.join("data/current/bin/containerd");
                (Kind::Rancher, Some(program), k3s_socket, &["k3s", "k3s-agent"])
            }
            None if config == Path::new(K0S_CONFIG) => {
                let (program, socket) = ("/var/lib/k0s/bin/containerd", "/run/k0s/containerd.sock");
                (Kind::K0s, Some(program.into()), Some(socket), &["k0sworker", "k0scontroller"])
            }
            None if config == Path::new(DOCKER_CONFIG) => (Kind::Docker, None, None, &["docker"]),
            None => (Kind::Plain, None, None, &["containerd"]),
        };
        Self { kind, config, program, socket, units }
    }

    /// The systemd unit whose restart restarts containerd: one that is active, or else is installed.
    pub fn unit(&self) -> &'static str {
        let find = |prefix: &str| {
            let is_there = |unit: &&str| {
                Path::new(&format!("{prefix}{unit}.service")).symlink_metadata().is_ok()
            };
            self.units.iter().copied().find(is_there)
        };
        find("/run/systemd/units/invocation:")
            .or_else(|| find("/etc/systemd/system/multi-user.target.wants/"))
            .or_else(|| find("/etc/systemd/system/"))
            .unwrap_or(self.units[0])
    }
}
