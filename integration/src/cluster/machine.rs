//! What kubelet expects of a machine, made inside the test's namespaces or the guest.

use std::fs;
use std::path::Path;

use nix::mount::{MntFlags, umount2};

use super::{KUBELET_CONFIG, MANIFESTS, NODE};
use crate::node::HOME;
use crate::{is_guest, json, shell, sysctls, wait_until};

pub fn prepare() {
    nix::unistd::sethostname(NODE).unwrap();
    shell(&format!("mkdir -p {MANIFESTS} /var/lib/kubelet {HOME}"));
    if is_guest() {
        // Its kernel cannot idmap a tmpfs, as a pod with a user namespace needs.
        shell(&format!(
            "for it in /var/lib/kubelet {HOME}; do mount --bind $(mktemp -d) $it; chmod 755 $it; done"
        ));
    } else {
        sysctls::cover();
        shell("mount -t tmpfs tmpfs /var/lib/kubelet");
    }
    shell(
        "ip link add uplink up type bridge; ip address add 10.77.0.1/24 dev uplink
         ip route add default dev uplink",
    );
    let settings = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "staticPodPath": MANIFESTS,
        "authentication": {"anonymous": {"enabled": true}, "webhook": {"enabled": false}},
        "authorization": {"mode": "AlwaysAllow"},
        "cgroupDriver": if is_guest() { "systemd" } else { "cgroupfs" },
        "resolvConf": "/dev/null",
        "volumePluginDir": "/run/flex",
        "makeIPTablesUtilChains": false,
        // The machine's own state is none of its business.
        "failSwapOn": false,
        "evictionHard": {"memory.available": "50Mi"},
        "imageGCHighThresholdPercent": 100,
        // It may lack CAP_SYS_RESOURCE.
        "oomScoreAdj": 0,
        "featureGates": {"KubeletInUserNamespace": !is_guest(), "ImageVolume": true},
    });
    fs::write(KUBELET_CONFIG, settings.to_string()).unwrap();
}

/// One key and one token serve every part.
pub fn write_credentials(kubeconfig: &str) {
    let token = shell(
        "cd /etc/kubernetes
         openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=lab -addext subjectAltName=IP:127.0.0.1 \\
           -addext basicConstraints=critical,CA:FALSE
         token=$(openssl rand -hex 16); echo $token,admin,admin,system:masters >tokens; printf $token",
    );
    let server = json!({"server": "https://127.0.0.1:6443", "certificate-authority": "/etc/kubernetes/cert"});
    let config = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "lab", "cluster": server}],
        "users": [{"name": "admin", "user": {"token": token}}],
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "admin"}}],
        "current-context": "lab",
    });
    fs::write(kubeconfig, config.to_string()).unwrap();
}

pub fn has_no_pods() -> bool {
    shell("ls /var/lib/kubelet/pods; find /sys/fs/cgroup -type d -path '*/kubepods*' -name '*pod[0-9a-f]*' 2>/dev/null || true").is_empty()
}

/// Its own three. Call it once [`has_no_pods`] holds.
pub fn remove_kubelets_cgroups() {
    if is_guest() {
        shell("systemctl stop kubepods.slice");
        return;
    }
    shell(
        "find /sys/fs/cgroup -depth -type d '(' -name burstable -o -name besteffort -o -name kubepods ')' -delete",
    );
}

/// Mounts, cgroups and what containerd and the shim keep in `/run`.
pub fn forget_volatile_state(home: &Path) {
    let state = home.join("state");
    let places = [&state, Path::new("/run/netns"), Path::new("/var/lib/kubelet/pods")];
    for line in fs::read_to_string("/proc/self/mountinfo").unwrap().lines().rev() {
        let point = Path::new(line.split(' ').nth(4).unwrap());
        if places.iter().any(|place| point.starts_with(place)) {
            let _ = umount2(point, MntFlags::MNT_DETACH);
        }
    }
    shell(&format!("rm -rf {state:?} /run/netns /run/containerd /run/containerd-shim-*"));
    let remove =
        "cd /sys/fs/cgroup; find . -depth -type d -path '*/kubepods*' -delete 2>&1 || true";
    wait_until("the cgroups are gone", || shell(remove).is_empty());
}
