//! Real specs become plans, and each wrong one is refused by name.

use std::path::Path;

use runtime_spec::cgroup_path::CgroupPath;
use runtime_spec::resources::{Current, Version};
use runtime_spec::seccomp::Profile;
use runtime_spec::{Plan, check_id};
use serde_json::{Value, json};

const PLAIN: &str = include_str!("specs/plain.json");

#[allow(clippy::unwrap_used, reason = "a test helper")]
fn plan_with(path: &str, value: Value) -> runtime_spec::Result<Plan> {
    let mut config: Value = serde_json::from_str(PLAIN).unwrap();
    *path.split('.').fold(&mut config, |member, key| &mut member[key]) = value;
    let plan = Plan::new(config.to_string().as_bytes(), Path::new("/bundle"))?;
    plan.seccomp.as_ref().map(Profile::plan).transpose().map(|_| plan)
}

/// The specs were recorded from containerd 2.1 under Kubernetes 1.34.
#[test]
fn every_recorded_spec_becomes_a_plan_for_both_cgroup_versions() {
    let files: Vec<_> =
        std::fs::read_dir("tests/specs").unwrap().map(|entry| entry.unwrap().path()).collect();
    assert_eq!(files.len(), 8);
    for file in files {
        let bytes = std::fs::read(&file).unwrap();
        let config: Value = serde_json::from_slice(&bytes).unwrap();
        let plan = Plan::new(&bytes, Path::new("/bundle"))
            .unwrap_or_else(|error| panic!("{file:?}: {error}"));
        assert_eq!(plan.root, Path::new("/bundle/rootfs"));
        assert_eq!(plan.mounts.len(), config["mounts"].as_array().unwrap().len());
        assert_eq!(
            plan.namespaces.all().count(),
            config["linux"]["namespaces"].as_array().unwrap().len()
        );
        let has_profile =
            |plan: &Plan| plan.seccomp.as_ref().is_some_and(|it| it.plan().unwrap().is_some());
        assert_eq!(has_profile(&plan), config["linux"]["seccomp"].is_object());
        let with_mark = Plan::new(&[b"\xef\xbb\xbf", &bytes[..]].concat(), Path::new("/")).unwrap();
        assert_eq!(has_profile(&with_mark), has_profile(&plan));
        for version in [Version::V1, Version::V2] {
            assert!(!plan.resources.writes(version, &Current::default()).unwrap().is_empty());
        }
    }
}

#[test]
fn a_config_as_people_save_it_reads_like_a_clean_one() {
    let clean = format!("{:?}", Plan::new(PLAIN.as_bytes(), Path::new("/")).unwrap());
    let saved = format!("\u{feff}  {}\r\n\r\n", PLAIN.replace('\n', "\r\n"));
    assert_eq!(format!("{:?}", Plan::new(saved.as_bytes(), Path::new("/")).unwrap()), clean);
}

#[test]
fn what_go_writes_for_nothing_means_nothing() {
    assert!(
        plan_with("linux.seccomp", json!({})).unwrap().seccomp.unwrap().plan().unwrap().is_none()
    );
    assert!(plan_with("mounts", Value::Null).unwrap().mounts.is_empty());
    let no_names = json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [{"names": null, "action": "SCMP_ACT_LOG"}]});
    assert!(plan_with("linux.seccomp", no_names).is_ok());
    assert!(plan_with("aFutureField", json!(1)).is_ok());
}

#[test]
fn a_wrong_or_unsupported_field_is_named() {
    let notify = |name| json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [{"names": [name], "action": "SCMP_ACT_NOTIFY"}]});
    let map = json!([{"containerID": 0, "hostID": 1, "size": 1}]);
    for (path, value, cause) in [
        ("process", Value::Null, "process: is missing"),
        ("root", json!({}), "root.path: is missing"),
        ("process.args", json!([]), "process.args: must not be empty"),
        ("process.args", json!(["sh", "a\0b"]), "process.args[1]: contains a NUL byte"),
        ("process.cwd", json!("here"), "process.cwd: \"here\" is not absolute"),
        ("process.env", json!(["A=1", "secret"]), "process.env[1]: is not NAME=value"),
        ("process.user.uid", json!(u32::MAX), "process.user: 4294967295 is not a valid id"),
        ("process.user.gid", json!(-1), "process.user.gid: invalid value"),
        (
            "process.rlimits",
            json!([{"type": "RLIMIT_FUN"}]),
            "process.rlimits type \"RLIMIT_FUN\" is not supported",
        ),
        (
            "process.scheduler",
            json!({"policy": "SCHED_ISO"}),
            "process.scheduler.policy \"SCHED_ISO\" is not supported",
        ),
        (
            "process.execCPUAffinity",
            json!({"final": "0-99999999999"}),
            "process.execCPUAffinity: \"0-99999999999\"",
        ),
        ("hooks.poststop", json!([{"path": "hook"}]), "hooks.poststop[0]: path must be absolute"),
        ("vm", json!({"kernel": {}}), "vm is not supported"),
        (
            "mounts",
            json!([{"destination": "/a", "options": ["remount"]}]),
            "mount \"/a\": option \"remount\" is not",
        ),
        (
            "mounts",
            json!([{"destination": "/a", "type": "tmpfs", "options": ["idmap"]}]),
            "mount \"/a\": only a bind",
        ),
        ("linux.intelRdt", json!({}), "linux.intelRdt is not supported"),
        (
            "linux.namespaces",
            json!([{"type": "mount"}, {"type": "mount"}]),
            "linux.namespaces: mount is listed twice",
        ),
        (
            "linux.namespaces",
            json!([{"type": "mount"}, {"type": "user"}]),
            "linux.uidMappings: a new user namespace",
        ),
        ("linux.uidMappings", map, "linux: uidMappings and gidMappings must be given together"),
        (
            "linux.timeOffsets",
            json!({"boottime": {}}),
            "linux.timeOffsets: needs a new time namespace",
        ),
        (
            "linux.sysctl",
            json!({"net/../kernel/panic": "1"}),
            "sysctl \"net/../kernel/panic\": is not a valid name",
        ),
        (
            "linux.sysctl",
            json!({"net.//.kernel.panic": "1"}),
            "sysctl \"net.//.kernel.panic\": is not a valid name",
        ),
        (
            "linux.sysctl",
            json!({"user.max_user_namespaces": "1"}),
            "sysctl \"user.max_user_namespaces\": needs a user",
        ),
        (
            "linux.seccomp",
            notify("write"),
            "linux.seccomp.syscalls: SCMP_ACT_NOTIFY cannot be used for write",
        ),
        ("linux.seccomp", notify("mkdir"), "linux.seccomp.listenerPath"),
        (
            "linux.rootfsPropagation",
            json!("sideways"),
            "linux.rootfsPropagation \"sideways\" is not supported",
        ),
    ] {
        let error = plan_with(path, value)
            .err()
            .unwrap_or_else(|| panic!("{path} is accepted"))
            .to_string();
        assert!(error.starts_with(cause), "{error}");
    }
}

#[test]
fn the_cgroups_path_selects_the_driver_and_cannot_climb() {
    let scope =
        |slice: &str, unit: &str| CgroupPath::Systemd { slice: slice.into(), unit: unit.into() };
    for (text, expected) in [
        ("/a//b/", CgroupPath::Absolute("a/b".into())),
        ("./a", CgroupPath::Relative("a".into())),
        ("/a.slice:b:c", CgroupPath::Absolute("a.slice:b:c".into())),
        ("a-b.slice:cri-containerd:1", scope("a-b.slice", "cri-containerd-1.scope")),
        (":docker:1", scope("system.slice", "docker-1.scope")),
    ] {
        assert_eq!(CgroupPath::new(text).unwrap(), expected);
    }
    for text in
        ["/", ".", "/a/../..", "../a", "a.slice:b:../../c", "a/../b.slice:c:d", "a.slice:b:"]
    {
        assert!(CgroupPath::new(text).is_err(), "{text}");
    }
}

#[test]
fn an_id_is_a_plain_name() {
    assert!(check_id("id", "a-B_0.+").is_ok() && check_id("id", &"a".repeat(76)).is_ok());
    for id in ["", ".", "..", "a/b", "a b", "a\n", "é", &"a".repeat(77)] {
        assert!(check_id("id", id).is_err(), "{id:?}");
    }
}
