//! These run on cgroup v1, on the hybrid layout and on v2.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;

use containerd_shim_protos::{cgroups, cgroups_v2};
use lab::task::{Code, Status, Task};
use lab::{Node, Spec, ask, assert_contains, json, wait_until};
use nix::sys::signal::SIGTERM;
use nix::sys::stat::{Mode, umask};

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
fn limits_that_bound_each_other_change_together_and_zero_pids_are_no_limit() {
    lab::test(|node| {
        let spec =
            Spec::idle().set("linux.resources.cpu", json!({"quota": 80_000, "burst": 60_000}));
        let task = node.launch(spec.set("linux.resources.pids.limit", 50));
        for (quota, burst) in [("20000", "10000"), ("80000", "60000")] {
            let [cpu_quota, cpu_burst] = [quota, burst].map(|it| it.parse::<u32>().unwrap());
            task.update(
                json!({"cpu": {"quota": cpu_quota, "burst": cpu_burst}, "pids": {"limit": 0}}),
            )
            .unwrap();
            assert_files(
                node,
                &task,
                &[
                    ["cpu.cfs_quota_us", quota, "cpu.max", &format!("{quota} 100000")],
                    ["cpu.cfs_burst_us", burst, "cpu.max.burst", burst],
                    ["pids.max", "max", "pids.max", "max"],
                ],
            );
        }
    });
}

#[test]
fn an_update_that_the_kernel_refuses_leaves_every_limit_as_it_was() {
    lab::test(|node| {
        let limits = |pids: u32, memory: u64, cpus: &str, quota: u32| json!({"pids": {"limit": pids}, "memory": {"limit": memory, "swap": memory}, "cpu": {"cpus": cpus, "quota": quota}});
        let task =
            node.launch(Spec::idle().set("linux.resources", limits(50, 64 * MIB, "0-1", 50_000)));
        let mut over_its_quota = limits(10, 32 * MIB, "0", 20_000);
        over_its_quota["cpu"]["burst"] = 70_000.into();
        assert_contains(task.update(over_its_quota).unwrap_err().message(), "70000");
        task.update(json!({"cpu": {"shares": 512}})).unwrap();
        task.update(json!({"cpu": {"idle": 1, "burst": 90_000}})).unwrap_err();
        assert_files(
            node,
            &task,
            &[
                ["pids.max", "50", "pids.max", "50"],
                ["cpu.shares", "512", "cpu.weight", "59"],
                ["memory.limit_in_bytes", "67108864", "memory.max", "67108864"],
                ["cpuset.cpus", "0-1", "cpuset.cpus", "0-1"],
                ["cpu.cfs_quota_us", "50000", "cpu.max", "50000 100000"],
            ],
        );
    });
}

#[test]
fn an_exec_runs_at_the_limit_of_processes_and_counts_against_it() {
    lab::test(|node| {
        for limit in [1, 2] {
            let task = node.launch(Spec::idle().set("linux.resources.pids.limit", limit));
            let exec = task.exec("exec payload pause");
            exec.streams.stdout.wait_for("waiting");
            let cgroups = |pid| fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap();
            assert_eq!(cgroups(exec.pid()), cgroups(task.pid()));
            assert_eq!(task.read_cgroup("pids.max"), limit.to_string());
            assert_contains(task.exec("true & wait").finish().stderr, "can't fork");
        }
    });
}

#[test]
fn cgroups_nested_deeper_than_a_path_can_reach_are_listed_and_removed() {
    lab::test(|node| {
        let task =
            node.launch(Spec::shell("sleep 1000 & exec payload pause").host_namespace("pid"));
        task.streams.stdout.wait_for("waiting");
        let child = task.pids().unwrap().iter().map(|it| it.pid).max().unwrap();
        // On v2 they are one.
        for cgroup in BTreeSet::from(["pids", "freezer", "unified"].map(|it| task.cgroup(it))) {
            // The shell's own `cd` would go by the whole path.
            let descend = "mkdir $0 && exec env -C $0 sh -c \"$1\" $0 \"$1\" $(($2 + 1))";
            let script =
                format!("if [ $2 = 20 ]; then echo {child} >cgroup.procs; else {descend}; fi");
            if cgroup.exists() {
                let mut nest = std::process::Command::new("sh");
                nest.current_dir(cgroup).args(["-c", &script, &"x".repeat(250), &script, "0"]);
                lab::run(&mut nest);
            }
        }
        assert_eq!(task.pids().unwrap().len(), 2);
    });
}

#[test]
fn containerds_umask_does_not_reach_a_cgroup() {
    lab::test(|node| {
        let usual = umask(Mode::empty());
        node.restart_containerd(SIGTERM);
        umask(usual);
        let task = node.launch(Spec::idle());
        assert_eq!(task.cgroup("pids").metadata().unwrap().mode() & 0o777, 0o755);
        drop(task);
        node.restart_containerd(SIGTERM);
    });
}

#[test]
fn a_cgroup_that_cannot_be_read_is_not_taken_for_an_empty_one() {
    lab::test(|node| {
        let bundle = node.write_bundle(node.draft(Spec::idle()));
        let shim = bundle.start_shim(b"");
        let listed = fs::read_to_string(format!("/proc/{}/cgroup", shim.launch(&bundle))).unwrap();
        let path = listed.lines().next().unwrap().splitn(3, ':').nth(2).unwrap();
        let files = lab::shell(&format!(
            "ls -d /sys/fs/cgroup/*{path}/cgroup.procs /sys/fs/cgroup/*{path}/pids.current \
             /sys/fs/cgroup{path}/cgroup.procs /sys/fs/cgroup{path}/pids.current 2>/dev/null || true"
        ));
        // Reading this at its start fails with EIO.
        files
            .lines()
            .for_each(|file| drop(lab::shell(&format!("mount --bind /proc/1/mem {file}"))));
        let pids = ask!(shim, "Pids", PidsRequest { id: &bundle.id }).map(drop);
        let stats = ask!(shim, "Stats", StatsRequest { id: &bundle.id }).map(drop);
        files.lines().for_each(|file| nix::mount::umount(file).unwrap());
        shim.remove(&bundle.id);
        ask!(shim, "Shutdown", ShutdownRequest {}).unwrap();
        for answer in [pids, stats] {
            assert_contains(answer.unwrap_err().message, "i/o error");
        }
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
