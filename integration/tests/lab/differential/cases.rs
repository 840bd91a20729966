//! One spec for each thing that a config can ask for.

use containerd_shim_protos::shim::oci::Options;
use lab::streams::Io;
use lab::{Spec, json};

use super::{Case, Volume, case, compare, with_runc};

pub const MAPPED_ROOT: u32 = 100_000;

/// With a view of its cgroup, so that the report has its limits.
pub fn base() -> Spec {
    Spec::idle().mount("cgroup", "/sys/fs/cgroup", "nosuid noexec nodev relatime ro")
}

pub fn set(name: &'static str, path: &str, value: impl Into<lab::Value>) -> Case {
    case(name, base().set(path, value))
}

#[test]
fn credentials() {
    with_runc(|node| {
        let user = json!({"uid": 1000, "gid": 7, "additionalGids": [9, 8], "umask": 0o77});
        let (kill, both) = (["CAP_KILL"], ["CAP_KILL", "CAP_CHOWN"]);
        let ambient = json!({"bounding": both, "permitted": both, "effective": kill, "inheritable": kill, "ambient": both});
        compare(
            node,
            [
                case("plain", base()),
                set("user", "process.user", user.clone()),
                set("user without a home", "process.user.uid", 4242),
                case(
                    "ambient",
                    base().set("process.user", user).set("process.capabilities", ambient),
                ),
                case("no capabilities", base().capabilities(&[])),
                set("capabilities left out", "process.capabilities", json!(null)),
                case(
                    "capabilities left out for a user",
                    base().set("process.capabilities", json!(null)).set("process.user.uid", 1000),
                ),
                case(
                    "unknown capabilities",
                    base().capabilities(&["CAP_SYS_ADMIN", "NOPE", "KILL"]),
                ),
                set("no new privileges", "process.noNewPrivileges", true),
                Case {
                    options: Options { no_new_keyring: true, ..Options::default() },
                    ..case("no keyring", base())
                },
            ],
        );
    });
}

#[test]
fn process_settings() {
    with_runc(|node| {
        let limits = json!([{"type": "RLIMIT_NOFILE", "soft": 64, "hard": 128}, {"type": "RLIMIT_CORE", "soft": 0, "hard": 0}]);
        let terminal = Io { terminal: true, stdin: true, ..Io::default() };
        let io_owner = Options { io_uid: 7, io_gid: 8, ..Options::default() };
        compare(
            node,
            [
                set("environment", "process.env", json!(["A=1", "HOME=", "B= = ", "A=2", "C="])),
                set("new working directory", "process.cwd", "/data/sub"),
                set("rlimits", "process.rlimits", limits),
                set("OOM score", "process.oomScoreAdj", 321),
                set("scheduler", "process.scheduler", json!({"policy": "SCHED_BATCH", "nice": 5})),
                set(
                    "I/O priority",
                    "process.ioPriority",
                    json!({"class": "IOPRIO_CLASS_BE", "priority": 6}),
                ),
                set(
                    "exec affinity",
                    "process.execCPUAffinity",
                    json!({"initial": "1", "final": "0"}),
                ),
                set("personality", "linux.personality.domain", "LINUX32"),
                set(
                    "memory policy",
                    "linux.memoryPolicy",
                    json!({"mode": "MPOL_BIND", "nodes": "0"}),
                ),
                set("local memory", "linux.memoryPolicy", json!({"mode": "MPOL_LOCAL"})),
                set(
                    "interleaved memory",
                    "linux.memoryPolicy",
                    json!({"mode": "MPOL_INTERLEAVE", "nodes": "0", "flags": ["MPOL_F_STATIC_NODES"]}),
                ),
                set("another platform's section", "vm", json!({"kernel": {"path": "/a"}})),
                Case { io: terminal, ..set("terminal", "process.user.uid", 1000) },
                Case { options: io_owner, ..case("owner of the pipes", base()) },
            ],
        );
    });
}

#[test]
fn namespaces() {
    with_runc(|node| {
        let sandbox = node.launch(Spec::idle().set("hostname", "pod").new_namespace("time"));
        let join = |spec: Spec, kind: &&str| spec.join_namespace(kind, sandbox.pid());
        let offsets = json!({"monotonic": {"secs": 100}, "boottime": {"secs": 7, "nanosecs": 9}});
        compare(
            node,
            [
                case("names", base().set("hostname", "box").set("domainname", "lab")),
                case("host network", base().host_namespace("network")),
                case("host PID and IPC", base().host_namespace("pid").host_namespace("ipc")),
                case("shared pod", ["pid", "ipc", "uts", "network"].iter().fold(base(), join)),
                case("joined time namespace", join(base(), &"time")),
                set(
                    "sysctls",
                    "linux.sysctl",
                    json!({"fs.mqueue.msg_max": "20", "kernel.domainname": "a"}),
                ),
                case("cgroup namespace", base().new_namespace("cgroup")),
                case(
                    "time namespace",
                    base().new_namespace("time").set("linux.timeOffsets", offsets),
                ),
            ],
        );
    });
}

#[test]
fn user_namespaces() {
    with_runc(|node| {
        let volume = Volume::new(node);
        let mapped =
            |name, spec: Spec| case(name, spec.user_namespace(MAPPED_ROOT)).mapped_to(MAPPED_ROOT);
        compare(
            node,
            [
                mapped("user namespace", base()),
                mapped(
                    "mapped user",
                    base().set(
                        "process.user",
                        json!({"uid": 1000, "gid": 1000, "additionalGids": [5]}),
                    ),
                ),
                mapped(
                    "its own sysctls",
                    base().set("linux.sysctl", json!({"user.max_user_namespaces": "1"})),
                ),
                mapped("unmapped volume", base().bind(&volume.0, "/data", "rbind ro")),
                mapped("idmapped volume", base().bind(&volume.0, "/data", "rbind idmap")),
                mapped("mapped cgroup namespace", base().new_namespace("cgroup")),
            ],
        );
    });
}

#[test]
fn seccomp() {
    with_runc(|node| {
        let rules = json!([
            {"names": ["chroot", "no_such_call"], "action": "SCMP_ACT_ERRNO"},
            {"names": ["getpgid"], "action": "SCMP_ACT_ERRNO", "errnoRet": libc::EXDEV, "args": [
                {"index": 0, "value": 0, "op": "SCMP_CMP_EQ"}, {"index": 0, "value": 99999, "op": "SCMP_CMP_EQ"}]},
            {"names": ["socket"], "action": "SCMP_ACT_ERRNO", "args": [
                {"index": 0, "value": 0xff, "valueTwo": 40, "op": "SCMP_CMP_MASKED_EQ"}]},
            {"names": ["unshare"], "action": "SCMP_ACT_LOG"},
        ]);
        let profile = || {
            base()
                .set("linux.seccomp", json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": rules}))
        };
        compare(
            node,
            [
                case("denials", profile()),
                case(
                    "denials without new privileges",
                    profile().set("process.noNewPrivileges", true),
                ),
                case(
                    "seccomp flags",
                    profile().set("linux.seccomp.flags", json!(["SECCOMP_FILTER_FLAG_LOG"])),
                ),
                case("no seccomp flags", profile().set("linux.seccomp.flags", json!([]))),
                case(
                    "synchronised threads",
                    profile().set("linux.seccomp.flags", json!(["SECCOMP_FILTER_FLAG_TSYNC"])),
                ),
                set("empty profile", "linux.seccomp", json!({})),
            ],
        );
    });
}

/// The guest runs these too, under each cgroup driver.
#[test]
fn resources() {
    with_runc(|node| {
        let memory = json!({"limit": 1 << 26, "swap": 3 << 25, "reservation": 1 << 25});
        let cpu =
            json!({"shares": 700, "quota": 33_333, "period": 100_000, "cpus": "1", "mems": "0"});
        let limited = base().set("linux.resources.memory", memory).set("linux.resources.cpu", cpu);
        let device = json!({"path": "/dev/mine", "type": "c", "major": 240, "minor": 1, "fileMode": 0o660, "gid": 3});
        let rule = json!({"allow": true, "type": "c", "major": 240, "minor": 1, "access": "r"});
        let writable = Spec::idle().mount("cgroup", "/sys/fs/cgroup", "nosuid noexec nodev rw");
        let mut cases = vec![
            case("limits", limited.set("linux.resources.pids.limit", 40).new_namespace("cgroup")),
            case(
                "devices",
                base()
                    .push("linux.devices", device)
                    .push("linux.resources.devices", rule)
                    .new_namespace("cgroup"),
            ),
            case(
                "every device",
                base()
                    .push("linux.resources.devices", json!({"allow": true, "type": "a", "major": 0, "minor": 0, "access": "rwm"}))
                    .new_namespace("cgroup"),
            ),
            case(
                "what nerdctl sends",
                base()
                    .set("linux.resources.memory", json!({"swappiness": 10, "disableOOMKiller": true}))
                    .new_namespace("cgroup"),
            ),
            case(
                "idle, with a burst",
                base()
                    .set("linux.resources.cpu", json!({"idle": 1, "quota": 50_000, "burst": 10_000}))
                    .new_namespace("cgroup"),
            ),
            case("writable cgroup", writable.new_namespace("cgroup").set("process.user.uid", 1000)),
        ];
        if node.is_cgroup_v2() {
            let unified =
                json!({"memory.high": "33554432", "memory.oom.group": "1", "cpu.weight": "42"});
            let pages = json!([{"pageSize": "2MB", "limit": 1 << 22}]);
            let spec = base()
                .set("linux.resources.unified", unified)
                .set("linux.resources.hugepageLimits", pages);
            cases.push(case("unified and huge pages", spec.new_namespace("cgroup")));
        }
        compare(node, cases);
    });
}
