//! Real specs become plans, and each wrong one is refused by name.

use std::path::Path;

use runtime_spec::cgroup_path::CgroupPath;
use runtime_spec::resources::{Current, Version};
use runtime_spec::unit_property::{self, UnitProperty};
use runtime_spec::{Plan, check_id};
use serde_json::{Value, json};

const PLAIN: &str = include_str!("specs/plain.json");

#[allow(clippy::unwrap_used, reason = "a test helper")]
fn plan_with(path: &str, value: Value) -> runtime_spec::Result<Plan> {
    let mut config: Value = serde_json::from_str(PLAIN).unwrap();
    *path.split('.').fold(&mut config, |member, key| &mut member[key]) = value;
    Plan::new(config.to_string().as_bytes(), Path::new("/bundle"))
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
        assert_eq!(plan.seccomp.is_some(), config["linux"]["seccomp"].is_object());
        assert!(plan.seccomp.iter().all(|it| it.filter.unknown_names().is_empty()));
        assert!(plan.ignored.is_empty());
        for version in [Version::V1, Version::V2] {
            assert!(!plan.resources.writes(version, &Current::default()).unwrap().is_empty());
        }
    }
}

#[test]
fn a_config_as_people_save_it_reads_like_a_clean_one() {
    let clean = format!("{:?}", Plan::new(PLAIN.as_bytes(), Path::new("/")).unwrap());
    let saved = format!("\u{feff}  {}\r\n\r\n", PLAIN.replace('\n', "\r\n"));
    // Go reads a key in any case, so a protection must not get lost by it.
    let saved = saved.replace("maskedPaths", "MaskedPaths").replace("\"linux\"", "\"Linux\"");
    assert_eq!(format!("{:?}", Plan::new(saved.as_bytes(), Path::new("/")).unwrap()), clean);
}

#[test]
fn what_go_writes_for_nothing_means_nothing() {
    assert!(plan_with("linux.seccomp", json!({})).unwrap().seccomp.is_none());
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
        (
            "mounts",
            json!([{"destination": "/a", "type": "tmpfs", "options": ["idmap"]}]),
            "mount \"/a\": only a bind",
        ),
        (
            "hooks.createContainer",
            json!([{"path": "hook"}]),
            "hooks.createContainer: \"hook\" is not",
        ),
        (
            "mounts",
            json!([{"destination": "/a", "type": "bind", "source": "/b"}, {"destination": "/a", "options": ["remount"]}]),
            "mount \"/a\": remount without bind",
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
fn what_runc_ignores_is_listed_for_a_warning() {
    let copied = json!([{"destination": "/a", "type": "proc", "options": ["tmpcopyup"]}]);
    for (path, value, field) in [
        ("vm", json!({"kernel": {}}), "vm"),
        ("windows", json!({"layerFolders": []}), "windows"),
        (
            "linux.personality",
            json!({"domain": "LINUX", "flags": ["A"]}),
            "linux.personality.flags",
        ),
        ("mounts", copied, "tmpcopyup on a mount that is no tmpfs"),
    ] {
        assert_eq!(plan_with(path, value).unwrap().ignored, [field]);
    }
}

#[test]
fn every_path_in_the_container_is_cleaned() {
    for written in ["/a/b/", "/a/b/.", "a//b", "/a/missing/../b", "/../a/b"] {
        let mounts = json!([{"destination": written, "type": "tmpfs"}]);
        let devices = json!([{"path": written, "type": "c", "major": 1, "minor": 5}]);
        let mount = plan_with("mounts", mounts).unwrap().mounts.remove(0);
        let node = plan_with("linux.devices", devices).unwrap().device_nodes.pop().unwrap();
        assert_eq!([mount.destination.as_os_str(), node.path.as_os_str()], ["/a/b"; 2]);
    }
    let masked = plan_with("linux.maskedPaths", json!(["", "/a/", "a/.", "/a"])).unwrap();
    assert_eq!(masked.masked_paths.iter().map(|it| it.as_os_str()).collect::<Vec<_>>(), ["/a"]);
}

#[test]
fn an_annotation_sets_a_property_of_the_scope() {
    use unit_property::Value::*;
    let read = |name: &str, text: &str| {
        let annotation = (format!("org.systemd.property.{name}"), text.to_owned());
        unit_property::from_annotations(&[annotation].into())
    };
    for (key, text, name, value) in [
        ("TimeoutStopSec", "1.5", "TimeoutStopUSec", U64(1_500_000)),
        ("TimeoutStopUSec", "uint64 7", "TimeoutStopUSec", U64(7)),
        ("CollectMode", " 'inactive-or-failed' ", "CollectMode", Text("inactive-or-failed".into())),
        ("Before", "['a.service', \"b\"]", "Before", Texts(vec!["a.service".into(), "b".into()])),
        ("SendSIGHUP", "true", "SendSIGHUP", Bool(true)),
    ] {
        assert_eq!(read(key, text).unwrap(), [UnitProperty { name: name.into(), value }]);
    }
    for (key, text) in
        [("KillMode", "unquoted"), ("Wants", "['poweroff.target']"), ("Slice", "'a.slice'")]
    {
        assert!(read(key, text).is_err(), "{key}");
    }
}

#[test]
fn the_cgroups_path_selects_the_driver_and_cannot_climb() {
    let scope =
        |slice: &str, unit: &str| CgroupPath::Systemd { slice: slice.into(), unit: unit.into() };
    for (text, expected) in [
        ("/a//b/", CgroupPath::Absolute("a/b".into())),
        ("/../a/b/../c", CgroupPath::Absolute("a/c".into())),
        ("../a", CgroupPath::Relative("a".into())),
        ("./a", CgroupPath::Relative("a".into())),
        ("/a.slice:b:c", CgroupPath::Absolute("a.slice:b:c".into())),
        ("a-b.slice:cri-containerd:1", scope("a-b.slice", "cri-containerd-1.scope")),
        (":docker:1", scope("system.slice", "docker-1.scope")),
    ] {
        assert_eq!(CgroupPath::new(text, true).unwrap(), expected);
    }
    let without_systemd = CgroupPath::new("a.slice:b:c", false).unwrap();
    assert_eq!(without_systemd, CgroupPath::Relative("a.slice:b:c".into()));
    for text in ["/", ".", "/a/../..", "a.slice:b:../../c", "a/../b.slice:c:d", "a.slice:b:"] {
        assert!(CgroupPath::new(text, true).is_err(), "{text}");
    }
}

#[test]
fn an_id_is_a_plain_name() {
    assert!(check_id("id", "a-B_0.+").is_ok() && check_id("id", &"a".repeat(76)).is_ok());
    for id in ["", ".", "..", "a/b", "a b", "a\n", "é", &"a".repeat(77)] {
        assert!(check_id("id", id).is_err(), "{id:?}");
    }
}
