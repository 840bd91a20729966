//! What kubelet expects of a machine, made inside the test's namespaces.

use std::fs;
use std::path::Path;

use nix::mount::{MntFlags, umount2};

use super::{MANIFESTS, NODE};
use crate::{json, shell, wait_until};

/// kubelet sets these, which belong to the whole machine. It gets copies.
const SYSCTLS: [(&str, u32); 6] = [
    ("kernel/keys/root_maxbytes", 25_000_000),
    ("kernel/keys/root_maxkeys", 1_000_000),
    ("kernel/panic", 10),
    ("kernel/panic_on_oops", 1),
    ("vm/overcommit_memory", 1),
    ("vm/panic_on_oom", 0),
];

pub fn prepare() {
    nix::unistd::sethostname(NODE).unwrap();
    // A user namespace may mount proc only while one with nothing on top of it is about.
    shell("mount --make-private /proc; mkdir /run/proc /run/sysctls; mount -t proc proc /run/proc");
    for (index, (name, value)) in SYSCTLS.iter().enumerate() {
        shell(&format!(
            "echo {value} >/run/sysctls/{index}; mount --bind /run/sysctls/{index} /proc/sys/{name}"
        ));
    }
    shell(&format!(
        "mkdir -p {MANIFESTS} /var/lib/kubelet; mount -t tmpfs tmpfs /var/lib/kubelet
         ip link add uplink up type bridge; ip address add 10.77.0.1/24 dev uplink
         ip route add default dev uplink"
    ));
    let settings = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "staticPodPath": MANIFESTS,
        "authentication": {"anonymous": {"enabled": true}, "webhook": {"enabled": false}},
        "authorization": {"mode": "AlwaysAllow"},
        "resolvConf": "/dev/null",
        "volumePluginDir": "/run/flex",
        "makeIPTablesUtilChains": false,
        // The machine's own state is none of its business.
        "failSwapOn": false,
        "evictionHard": {"memory.available": "50Mi"},
        "imageGCHighThresholdPercent": 100,
        // It may lack CAP_SYS_RESOURCE.
        "oomScoreAdj": 0,
        "featureGates": {"KubeletInUserNamespace": true, "ImageVolume": true},
    });
    fs::write("/etc/kubernetes/kubelet.json", settings.to_string()).unwrap();
}

/// One key and one token serve every part.
pub fn write_credentials(kubeconfig: &str) {
    let token = shell(
        "cd /etc/kubernetes
         openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=lab -addext subjectAltName=IP:127.0.0.1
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
    shell("ls /var/lib/kubelet/pods; find /sys/fs/cgroup -type d -path '*/kubepods/*pod*' 2>/dev/null || true").is_empty()
}

/// Only its own three, so that a pod's would still count as left behind.
pub fn remove_kubelets_cgroups() {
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
