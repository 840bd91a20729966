//! Limits become the writes that runc makes.

use runtime_spec::resources::{Current, Need, Resources, Version, Write};
use serde_json::{Value, json};

fn writes(resources: &Value, version: Version, current: &Current) -> String {
    let writes =
        Resources::parse(resources.to_string().as_bytes()).and_then(|r| r.writes(version, current));
    match writes {
        Ok(writes) => {
            writes.iter().map(|w| format!("{}={}", w.file, w.value)).collect::<Vec<_>>().join("; ")
        }
        Err(error) => error.to_string(),
    }
}

fn on_v2(resources: Value) -> String {
    writes(&resources, Version::V2, &Current::default())
}

#[test]
fn shares_become_weights_on_runcs_curve() {
    for (shares, weight) in [
        (1, 1),
        (2, 1),
        (102, 17),
        (256, 35),
        (512, 59),
        (1024, 100),
        (2048, 174),
        (262_144, 10_000),
    ] {
        assert_eq!(on_v2(json!({"cpu": {"shares": shares}})), format!("cpu.weight={weight}"));
    }
}

#[test]
fn swap_on_v2_is_what_exceeds_the_memory_limit() {
    for (limit, swap, expected) in [
        (100, 150, "memory.swap.max=50; memory.max=100"),
        (100, 100, "memory.swap.max=0; memory.max=100"),
        (100, -1, "memory.swap.max=max; memory.max=100"),
        (100, 0, "memory.max=100"),
        (-1, 0, "memory.swap.max=max; memory.max=max"),
        (100, 50, "linux.resources.memory.swap: is below the memory limit"),
        (0, 50, "linux.resources.memory.swap: needs a memory limit"),
    ] {
        assert_eq!(on_v2(json!({"memory": {"limit": limit, "swap": swap}})), expected);
    }
}

#[test]
fn an_update_keeps_what_it_does_not_name() {
    let current = Current {
        cpu_quota: Some(5000),
        memory_limit: Some(100),
        swap_limit: Some(50),
        memory_usage: 80,
    };
    for (resources, expected) in [
        (json!({"pids": {}, "memory": {}, "cpu": {"shares": 0}}), ""),
        (json!({"pids": {"limit": 0}}), "pids.max=max"),
        (json!({"memory": {"limit": 120}}), "memory.swap.max=30; memory.max=120"),
        (json!({"cpu": {"period": 20_000}}), "cpu.max=5000 20000"),
        (json!({"cpu": {"quota": -1}}), "cpu.max=max"),
        (json!({"memory": {"swap": 130}}), "memory.swap.max=30"),
        (
            json!({"memory": {"limit": 70, "checkBeforeUpdate": true}}),
            "linux.resources.memory.limit: is not above the current usage of 80 bytes",
        ),
    ] {
        assert_eq!(writes(&resources, Version::V2, &current), expected);
    }
}

#[test]
fn unified_comes_last_line_by_line_and_names_only_resource_files() {
    let resources =
        json!({"unified": {"io.max": "8:0 rbps=1\r\n8:1 wbps=2\n"}, "memory": {"limit": 1}});
    assert_eq!(on_v2(resources.clone()), "memory.max=1; io.max=8:0 rbps=1; io.max=8:1 wbps=2");
    assert_eq!(
        writes(&resources, Version::V1, &Current::default()),
        "linux.resources.unified on cgroup v1 is not supported"
    );
    for file in ["../memory.max", "..", "cgroup.procs", "plain"] {
        assert!(
            on_v2(json!({"unified": {file: "1"}})).ends_with("is not a resource file of a cgroup"),
            "{file}"
        );
    }
}

#[test]
fn what_only_v1_has_is_ignored_on_v2() {
    let resources = json!({"memory": {"swappiness": 10}});
    assert_eq!(writes(&resources, Version::V1, &Current::default()), "memory.swappiness=10");
    let parsed = Resources::parse(resources.to_string().as_bytes()).unwrap();
    assert_eq!(parsed.ignored(Version::V2), ["memory.swappiness"]);
    assert!(parsed.ignored(Version::V1).is_empty());
    assert_eq!(on_v2(resources), "");
}

#[test]
fn a_write_is_undone_from_what_its_file_held() {
    for (file, value, before, expected) in [
        ("cpu.max", "500", "max 100000\n", "max 100000"),
        ("cpuset.cpus", "0", "\n", "\n"),
        ("io.max", "8:1 rbps=1", "8:0 rbps=5\n8:1 rbps=2\n", "8:1 rbps=2"),
        ("io.max", "8:1 rbps=1", "", "8:1 rbps=max wbps=max riops=max wiops=max"),
        ("io.weight", "7", "default 100\n8:0 50\n", "100"),
        ("blkio.throttle.read_bps_device", "8:1 1", "8:10 2\n", "8:1 0"),
        ("memory.oom_control", "1", "oom_kill_disable 0\nunder_oom 0\n", "0"),
    ] {
        let write = Write { file: file.into(), value: value.into(), need: Need::Required };
        assert_eq!(write.undoing(before).value, expected, "{file}");
    }
}
