//! The OCI features document, drawn from the same tables that planning uses.

use serde_json::{Value, json};

use crate::hooks::Hooks;
use crate::{OCI_VERSION, capabilities, mount_options, namespaces, seccomp, tuning};

pub fn document() -> Value {
    fn names<T>(table: &[(&'static str, T)]) -> Vec<&'static str> {
        table.iter().map(|(name, _)| *name).collect()
    }
    let operators = ["EQ", "GE", "GT", "LE", "LT", "MASKED_EQ", "NE"];
    json!({
        "ociVersionMin": "1.0.0",
        "ociVersionMax": OCI_VERSION,
        "hooks": names(&Hooks::default().by_kind()),
        "mountOptions": mount_options::known_words(),
        "linux": {
            "namespaces": namespaces::KINDS.iter().map(|row| row.1).collect::<Vec<_>>(),
            "capabilities": capabilities::names(),
            "cgroup": {"v1": true, "v2": true, "systemd": true, "systemdUser": false, "rdma": true},
            "seccomp": {
                "enabled": true,
                "actions": names(seccomp::ACTIONS),
                "operators": operators.map(|name| format!("SCMP_CMP_{name}")),
                "archs": names(seccomp::syscalls::Abi::NAMED),
                "knownFlags": names(seccomp::FLAGS),
                "supportedFlags": names(seccomp::FLAGS),
            },
            "apparmor": {"enabled": true},
            "selinux": {"enabled": true},
            "intelRdt": {"enabled": false},
            "memoryPolicy": {
                "modes": names(tuning::MEMORY_MODES),
                "flags": names(tuning::MEMORY_FLAGS),
            },
            "mountExtensions": {"idmap": {"enabled": true}},
            "netDevices": {"enabled": true},
        },
    })
}
