//! Properties that must hold for any input. The seed is fixed; PROPTEST_CASES searches further.

#![allow(clippy::unwrap_used, clippy::panic, reason = "test helpers")]

use std::path::Path;

use oci_spec::runtime::LinuxDeviceCgroup;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed};
use runtime_spec::devices::{DevicePolicy, DeviceRule};
use runtime_spec::mount_options::MountOptions;
use runtime_spec::resources::{Current, Version};
use runtime_spec::{Confinement, Plan, device_program};
use serde_json::{Value, json};

/// A config that uses every field, for damaging.
fn full_config() -> Value {
    let mut config: Value =
        serde_json::from_str(include_str!("specs/userns-container.json")).unwrap();
    let device = json!([{"major": 8, "minor": 0, "rate": 1, "weight": 10}]);
    let additions = json!({
        "process": {
            "consoleSize": {"height": 1, "width": 1}, "rlimits": [{"type": "RLIMIT_CORE", "soft": 1, "hard": 2}],
            "scheduler": {"policy": "SCHED_RR", "nice": 1, "flags": ["SCHED_FLAG_RECLAIM"]}, "env": ["A=1"],
            "ioPriority": {"class": "IOPRIO_CLASS_BE", "priority": 1}, "execCPUAffinity": {"initial": "0-1", "final": "1"},
            "capabilities": {"ambient": ["CAP_KILL"]},
        },
        "hooks": {"prestart": [{"path": "/hook", "timeout": 1}]},
        "linux": {
            "sysctl": {"net.a": "1"}, "netDevices": {"eth0": {"name": "a"}}, "personality": {"domain": "LINUX"},
            "memoryPolicy": {"mode": "MPOL_BIND", "nodes": "0"}, "rootfsPropagation": "rslave", "mountLabel": "a",
            "devices": [{"path": "/dev/a", "type": "c", "major": 1, "minor": 1, "fileMode": 1}],
            "seccomp": {"defaultAction": "SCMP_ACT_ERRNO", "architectures": ["SCMP_ARCH_X86"], "syscalls": [
                {"names": ["read"], "action": "SCMP_ACT_ALLOW", "args": [{"index": 0, "value": 1, "op": "SCMP_CMP_EQ"}]}]},
            "resources": {
                "devices": [{"allow": true, "type": "c", "major": 1, "minor": 1, "access": "r"}], "pids": {"limit": 1},
                "memory": {"limit": 1, "swap": 2, "reservation": 1}, "cpu": {"shares": 3, "quota": 1, "period": 1, "cpus": "0"},
                "blockIO": {"weight": 10, "weightDevice": device, "throttleReadBpsDevice": device},
                "hugepageLimits": [{"pageSize": "2MB", "limit": 1}], "rdma": {"a": {"hcaHandles": 1}},
            },
        },
    });
    for (section, members) in additions.as_object().unwrap() {
        members
            .as_object()
            .unwrap()
            .iter()
            .for_each(|(key, value)| config[section][key] = value.clone());
    }
    config
}

fn pointers(value: &Value, at: String, found: &mut Vec<String>) {
    match value {
        Value::Array(items) => items
            .iter()
            .enumerate()
            .for_each(|(i, item)| pointers(item, format!("{at}/{i}"), found)),
        Value::Object(members) => {
            members.iter().for_each(|(key, item)| pointers(item, format!("{at}/{key}"), found))
        }
        _ => {}
    }
    found.push(at);
}

fn odd_value() -> impl Strategy<Value = Value> {
    let edges = json!([
        null,
        true,
        [],
        {},
        [[]],
        "",
        "/",
        "..",
        "-",
        ",",
        "\"",
        "=",
        "\0",
        "é,é",
        "9-1",
        0,
        -1,
        -2,
        1.5,
        65535,
        u32::MAX,
        i64::MIN,
        i64::MAX,
        u64::MAX
    ]);
    prop_oneof![
        select(edges.as_array().unwrap().clone()),
        any::<i64>().prop_map(Value::from),
        ".{0,12}".prop_map(Value::from)
    ]
}

/// The word that turns a restriction on, the one that turns it off, and its `mount_setattr` bit.
const RESTRICTIONS: [(&str, &str, u64); 5] = [
    ("ro", "rw", 1),
    ("nosuid", "suid", 2),
    ("nodev", "dev", 4),
    ("noexec", "exec", 8),
    ("nosymfollow", "symfollow", 0x20_0000),
];

fn option_word() -> impl Strategy<Value = String> {
    let flags = RESTRICTIONS.iter().flat_map(|(on, off, _)| {
        [on.to_string(), off.to_string(), format!("r{on}"), format!("r{off}")]
    });
    let others = ["rbind", "rprivate", "defaults", "size=1", "context=\"a,b\"", "mpol=bind:0,1"]
        .map(String::from);
    select(flags.chain(others).collect::<Vec<_>>())
}

fn device_rule() -> impl Strategy<Value = Value> {
    let number = || proptest::option::of(240..242_u32);
    (any::<bool>(), select(vec!["a", "b", "c"]), number(), number(), select(vec!["r", "w", "m", "rw", "wm", "rwm"])).prop_map(
        |(allow, kind, major, minor, access)| json!({"allow": allow, "type": kind, "major": major, "minor": minor, "access": access}),
    )
}

/// The rules as the specification words them: the last that matches decides, and none means no.
/// As under runc, denying type `a` denies everything.
fn model_allows(rules: &[Value], (kind, major, minor): (&str, u32, u32), access: char) -> bool {
    let matches = |rule: &&Value| {
        let names_access = rule["access"].as_str().unwrap().contains(access);
        if rule["type"] == "a" && rule["allow"] == false {
            return true;
        }
        (rule["type"] == "a" || rule["type"] == kind)
            && (rule["major"].is_null() || rule["major"] == major)
            && (rule["minor"].is_null() || rule["minor"] == minor)
            && names_access
    };
    // Making a node is always allowed.
    access == 'm' || rules.iter().rfind(matches).is_some_and(|rule| rule["allow"] == true)
}

/// Runs the few eBPF instructions that a device program is made of.
fn run_program(program: &[[u8; 8]], context: [u32; 3]) -> bool {
    let (mut registers, mut next) = ([0_u64; 6], 0);
    loop {
        let [code, operands, o0, o1, immediate @ ..] = program[next];
        let (offset, immediate) = (
            usize::from(u16::from_le_bytes([o0, o1])),
            i64::from(i32::from_le_bytes(immediate)) as u64,
        );
        let register = &mut registers[usize::from(operands & 15)];
        next += 1;
        match code {
            0x61 => *register = context[offset / 4].into(),
            0x57 => *register &= immediate,
            0x77 => *register >>= immediate,
            0xb7 => *register = immediate,
            0x55 => next += offset * usize::from(*register != immediate),
            0x45 => next += offset * usize::from(*register & immediate != 0),
            0x05 => next += offset,
            0x95 => return registers[0] == 1,
            _ => panic!("unknown instruction {code:#x}"),
        }
    }
}

#[test]
fn a_confinement_loses_nothing_on_its_way_to_the_shim() {
    let plan = Plan::new(full_config().to_string().as_bytes(), Path::new("/")).unwrap();
    let sent = plan.confinement().unwrap();
    let received: Confinement =
        serde_json::from_slice(&serde_json::to_vec(&sent).unwrap()).unwrap();
    assert_eq!(format!("{received:?}"), format!("{sent:?}"));
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn no_bytes_make_it_panic(bytes: Vec<u8>) {
        prop_assert!(Plan::new(&bytes, Path::new("/")).is_err());
    }

    #[test]
    fn a_damaged_config_is_planned_or_refused_in_one_line(damage in proptest::collection::vec((any::<Index>(), odd_value()), 16)) {
        let (whole, mut places) = (full_config(), Vec::new());
        prop_assert!(Plan::new(whole.to_string().as_bytes(), Path::new("/")).is_ok());
        pointers(&whole, String::new(), &mut places);
        for (place, value) in damage {
            let mut config = whole.clone();
            config.pointer_mut(place.get::<String>(&places)).into_iter().for_each(|member| *member = value.clone());
            let planned = Plan::new(config.to_string().as_bytes(), Path::new("/")).and_then(|plan| {
                device_program::compile(&plan.device_policy);
                plan.confinement()?.exec(config["process"].to_string().as_bytes())?;
                plan.resources.writes(Version::V2, &Current::default())?;
                plan.resources.writes(Version::V1, &Current::default())
            });
            prop_assert!(planned.err().is_none_or(|error| !error.to_string().contains('\n')));
        }
    }

    #[test]
    fn the_last_word_about_a_flag_wins_and_other_words_stay_in_order(words in proptest::collection::vec(option_word(), 0..12)) {
        let options = MountOptions::new(&words);
        for (prefix, attributes) in [("", options.flags.attributes()), ("r", options.recursive_flags.attributes())] {
            for (on, off, bit) in RESTRICTIONS {
                let (on, off) = (format!("{prefix}{on}"), format!("{prefix}{off}"));
                let last = words.iter().rfind(|word| **word == on || **word == off);
                prop_assert_eq!((attributes.set & bit != 0, attributes.clear & bit != 0), (last == Some(&on), last == Some(&off)));
            }
        }
        prop_assert_eq!(&options.data, &words.iter().filter(|word| word.contains('=')).cloned().collect::<Vec<_>>());
        prop_assert_eq!(&options, &MountOptions::new(&[words.join(",")]));
    }

    #[test]
    fn the_device_program_and_the_v1_list_agree_with_a_plain_model(rules in proptest::collection::vec(device_rule(), 0..8)) {
        let listed: Vec<LinuxDeviceCgroup> = serde_json::from_value(rules.clone().into()).unwrap();
        let policy = DevicePolicy::new(&listed).unwrap();
        let (program, exceptions) = (device_program::compile(&policy), policy.exceptions().ok());
        for (class, kind) in [(1, "b"), (2, "c")] {
            for (major, minor, access) in (240..243).flat_map(|a| (240..243).flat_map(move |b| (1..8).map(move |c| (a, b, c)))) {
                let mut asked = [(1, 'm'), (2, 'r'), (4, 'w')].into_iter().filter(|(bit, _)| access & bit != 0);
                let allowed = asked.all(|(_, letter)| model_allows(&rules, (kind, major, minor), letter));
                prop_assert_eq!(run_program(&program, [access << 16 | class, major, minor]), allowed);

                // cgroup v1 can say less, but must never allow more.
                let Some(exceptions) = &exceptions else { continue };
                let matches = |rule: &&DeviceRule| rule.class as u32 == class && rule.major.is_none_or(|n| n == major) && rule.minor.is_none_or(|n| n == minor);
                let mut matching = exceptions.iter().filter(matches).map(|rule| u32::from(rule.access) & access);
                let on_v1 = if policy.allow_by_default { matching.all(|bits| bits == 0) } else { matching.any(|bits| bits == access) };
                prop_assert!(allowed || !on_v1);
            }
        }
    }
}
