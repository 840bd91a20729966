//! Settings that kubelet and dockerd write, and that belong to the whole machine.

use crate::shell;

/// With the values that those daemons want.
const SHARED: [(&str, u32); 6] = [
    ("kernel/keys/root_maxbytes", 25_000_000),
    ("kernel/keys/root_maxkeys", 1_000_000),
    ("kernel/panic", 10),
    ("kernel/panic_on_oops", 1),
    ("vm/overcommit_memory", 1),
    ("vm/panic_on_oom", 0),
];

/// Puts copies in their place, in the test's mount namespace.
pub fn cover() {
    // A user namespace may mount proc only while one with nothing on top of it is about.
    shell("mount --make-private /proc; mkdir /run/proc /run/sysctls; mount -t proc proc /run/proc");
    for (index, (name, value)) in SHARED.iter().enumerate() {
        shell(&format!(
            "echo {value} >/run/sysctls/{index}; mount --bind /run/sysctls/{index} /proc/sys/{name}"
        ));
    }
}
