//! These run on cgroup v1, on the hybrid layout and on v2.

use containerd_shim_protos::{cgroups, cgroups_v2};
use lab::task::{Code, Status, Task};
use lab::{Node, Spec, assert_contains, json, wait_until};

const MIB: u64 = 1 << 20;

/// Each row is a file and its value on v1, then the same on v2.
#[track_caller]
fn assert_files(node: &Node, task: &Task, rows: &[[&str; 4]]) {
    for row in rows {
        let [file, value] = if node.is_cgroup_v2() { [row[2], row[3]] } else { [row[0], row[1]] };
        assert_eq!(task.read_cgroup(file), value, "{file}");
    }
}

#[test]
fn limits_reach_the_kernel_and_update_changes_only_what_it_names() {
    lab::test(|node| {
        let spec = Spec::idle()
            .set(
                "linux.resources.memory",
                json!({"limit": 64 * MIB, "swap": 96 * MIB, "reservation": 32 * MIB, "swappiness": (!node.is_cgroup_v2()).then_some(7)}),
            )
            .set(
                "linux.resources.cpu",
                json!({"shares": 512, "quota": 25_000, "period": 50_000, "cpus": "0"}),
            )
            .set("linux.resources.pids.limit", 50);
        let task = node.launch(spec);
        let unchanged = [
            ["memory.swappiness", "7", "memory.low", "33554432"],
            ["cpu.shares", "512", "cpu.weight", "59"],
            ["cpuset.cpus", "0", "cpuset.cpus", "0"],
        ];
        assert_files(node, &task, &unchanged);
        assert_files(
            node,
            &task,
            &[
                ["memory.limit_in_bytes", "67108864", "memory.max", "67108864"],
                ["memory.memsw.limit_in_bytes", "100663296", "memory.swap.max", "33554432"],
                ["cpu.cfs_quota_us", "25000", "cpu.max", "25000 50000"],
                ["pids.max", "50", "pids.max", "50"],
            ],
        );

        // Up, past the old limit on swap, and then down, past the old limit on memory.
        for limit in [256 * MIB, 48 * MIB] {
            task.update(json!({"memory": {"limit": limit, "swap": limit}, "cpu": {"quota": 10_000}, "pids": {"limit": -1}})).unwrap();
            let limit = &limit.to_string();
            assert_files(node, &task, &unchanged);
            assert_files(
                node,
                &task,
                &[
                    ["memory.limit_in_bytes", limit, "memory.max", limit],
                    ["memory.memsw.limit_in_bytes", limit, "memory.swap.max", "0"],
                    ["cpu.cfs_period_us", "50000", "cpu.max", "10000 50000"],
                    ["pids.max", "max", "pids.max", "max"],
                ],
            );
        }
        assert_eq!(
            task.update(json!({"memory": {"limit": "much"}})).unwrap_err().code(),
            Code::InvalidArgument
        );
    });
}

#[test]
fn a_relative_path_is_taken_in_every_hierarchy() {
    lab::test(|node| {
        let spec = Spec::new(&["cat", "/proc/self/cgroup"]).host_namespace("cgroup");
        let listed = node.output(spec.set("linux.cgroupsPath", "lab/relative"));
        let v2_is_unmounted = std::env::var("LAB_CGROUPS").is_ok_and(|layout| layout == "v1");
        let mut mounted =
            listed.lines().filter(|line| !(v2_is_unmounted && line.starts_with("0:")));
        assert!(
            mounted.clone().count() > 0 && mounted.all(|line| line.ends_with("/lab/relative")),
            "{listed}"
        );
    });
}

#[test]
fn a_limit_of_one_process_still_lets_init_start() {
    lab::test(|node| {
        let output = node
            .launch(Spec::shell("echo up; true & wait").set("linux.resources.pids.limit", 1))
            .finish();
        assert_eq!(output.stdout, "up\n");
        assert_contains(output.stderr, "can't fork");
    });
}

#[test]
fn devices_are_denied_unless_a_rule_allows_them() {
    lab::test(|node| {
        // No driver has these numbers, so an open that is allowed fails differently.
        let probe = "cd /dev; mknod a c 240 1; mknod b c 240 2; mknod c b 240 1; \
            for open in '<a' '>a' '<b' '<c' '<zero' '>null'; do sh -c \"true $open\" 2>&1 | grep -c 'not permitted'; done | xargs";
        let rule = |allow, minor: Option<u32>, access| json!({"allow": allow, "type": "c", "major": 240, "minor": minor, "access": access});
        for (rules, denied) in [
            (vec![], "1 1 1 1 0 0\n"),
            (vec![rule(true, Some(1), "r")], "0 1 1 1 0 0\n"),
            (vec![rule(true, None, "rw"), rule(false, None, "w")], "0 1 0 1 0 0\n"),
            (vec![json!({"allow": true, "access": "rwm"})], "0 0 0 0 0 0\n"),
        ] {
            let task = node.launch(
                rules
                    .into_iter()
                    .fold(Spec::idle(), |spec, rule| spec.push("linux.resources.devices", rule)),
            );
            task.update(
                json!({"devices": [{"allow": true, "access": "rwm"}], "pids": {"limit": 99}}),
            )
            .unwrap();
            assert_eq!(task.output(probe), denied);
        }
    });
}

#[test]
fn pause_stops_every_process_until_resume() {
    lab::test(|node| {
        let task = node.launch(Spec::shell("while :; do echo tick; usleep 10000; done"));
        task.streams.stdout.wait_for("tick");
        task.pause().unwrap();
        assert_eq!(task.status(), Status::Paused);
        let (file, frozen) = if node.is_cgroup_v2() {
            ("cgroup.events", "frozen 1")
        } else {
            ("freezer.state", "FROZEN")
        };
        assert_contains(task.read_cgroup(file), frozen);
        assert_eq!(task.pause().unwrap_err().code(), Code::FailedPrecondition);

        let length = task.streams.stdout.so_far().len();
        task.resume().unwrap();
        wait_until("it runs again", || task.streams.stdout.so_far().len() > length + 50);
    });
}

#[test]
fn stats_give_the_cgroups_figures_until_delete() {
    lab::test(|node| {
        let spec = Spec::shell("dd if=/dev/zero of=/dev/shm/x bs=1M count=8; exec payload pause");
        let task = node.launch(
            spec.set("linux.resources.memory.limit", 64 * MIB).set("linux.resources.pids.limit", 9),
        );
        task.streams.stdout.wait_for("waiting");
        let figures = || {
            if node.is_cgroup_v2() {
                let cgroups_v2::metrics::Metrics { memory, cpu, pids, .. } = task.metrics();
                [
                    memory.usage,
                    memory.shmem,
                    memory.usage_limit,
                    cpu.usage_usec,
                    pids.current,
                    pids.limit,
                ]
            } else {
                let cgroups::metrics::Metrics { memory, cpu, pids, .. } = task.metrics();
                [
                    memory.usage.usage,
                    memory.total_cache,
                    memory.usage.limit,
                    cpu.usage.total,
                    pids.current,
                    pids.limit,
                ]
            }
        };
        // The kernel gathers these counts lazily.
        wait_until("the file is counted", || figures()[1] >= 7 * MIB);
        let [usage, _, limit, cpu, processes, most] = figures();
        assert!((8 * MIB..32 * MIB).contains(&usage) && cpu > 0, "{usage} {cpu}");
        assert_eq!([limit, processes, most], [64 * MIB, 1, 9]);

        task.kill(nix::sys::signal::SIGKILL).unwrap();
        task.wait().unwrap();
        assert_eq!(figures()[4], 0);
    });
}

#[test]
fn an_oom_kill_is_told_before_the_exit() {
    lab::test(|node| {
        let events = node.events();
        let limit = json!({"limit": 16 * MIB, "swap": 16 * MIB});
        for _ in 0..3 {
            let task = node.launch(
                Spec::new(&["payload", "allocate"]).set("linux.resources.memory", limit.clone()),
            );
            assert_eq!(events.until(task.id(), "exit 137"), ["create", "start", "oom", "exit 137"]);
        }
        let clean = node.launch(Spec::new(&["true"]).set("linux.resources.memory", limit.clone()));
        clean.wait().and(clean.delete()).unwrap();
        assert_eq!(events.until(clean.id(), "delete"), ["create", "start", "exit 0", "delete"]);

        let survivor = node.launch(
            Spec::shell("payload allocate; exec payload pause")
                .set("linux.resources.memory", limit),
        );
        events.until(survivor.id(), "oom");
        assert_eq!(survivor.status(), Status::Running);
    });
}
