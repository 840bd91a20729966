//! Limits become the writes that runc makes.

use runtime_spec::resources::{Current, Resources, Version};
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
    let current = Current { cpu_quota: Some(5000), memory_limit: Some(100), memory_usage: 80 };
    for (resources, expected) in [
        (json!({"pids": {}, "memory": {}, "cpu": {"shares": 0}}), ""),
        (json!({"pids": {"limit": 0}}), "pids.max=0"),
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
fn what_only_v1_has_is_refused_on_v2() {
    let resources = json!({"memory": {"swappiness": 10}});
    assert_eq!(writes(&resources, Version::V1, &Current::default()), "memory.swappiness=10");
    assert_eq!(on_v2(resources), "linux.resources.memory.swappiness on cgroup v2 is not supported");
}
