//! What a process is and may do, as init and as an exec.

use std::collections::BTreeMap;
use std::fs;

use lab::streams::Io;
use lab::{Node, Spec, Value, assert_contains, json};

/// Checks lines of the payload's report, for init and then for an exec.
#[track_caller]
pub fn assert_reports(node: &Node, spec: Spec, expected: &[(&str, &str)]) {
    let as_init = node.output(spec.clone().set("process.args", json!(["payload", "report"])));
    let task = node.launch(spec.set("process.args", json!(["payload", "pause"])));
    let as_exec = task
        .try_exec(task.spec.exec(&["payload", "report"]), Io::default())
        .unwrap()
        .finish()
        .success();
    for (role, report) in [("init", as_init), ("exec", as_exec)] {
        let report: Value = serde_json::from_str(&report).unwrap();
        for (key, value) in expected {
            assert_eq!(report[key].as_str().unwrap_or("absent"), *value, "{key} of {role}");
        }
    }
}

#[test]
fn a_process_starts_clean() {
    lab::test(|node| {
        assert_reports(
            node,
            Spec::idle(),
            &[
                ("status CapEff", "00000000a80425fb"),
                ("status CapBnd", "00000000a80425fb"),
                ("status Umask", "0022"),
                ("status Groups", ""),
                ("status NoNewPrivs", "0"),
                ("fd 3", "absent"),
                ("env 1", "HOME=/root"),
                ("env 2", "absent"),
                ("interface lo", "0x9\n"),
            ],
        );
        // Rust's start-up ignores SIGPIPE, so the payload cannot be the witness here.
        let signals = node.output(Spec::new(&["grep", "-E", "SigBlk|SigIgn", "/proc/self/status"]));
        assert_eq!(signals, "SigBlk:\t0000000000000000\nSigIgn:\t0000000000000000\n");
    });
}

#[test]
fn user_groups_capabilities_and_limits_are_the_specs() {
    lab::test(|node| {
        let kill = ["CAP_KILL"];
        let spec = Spec::idle()
            .set("process.user", json!({"uid": 1000, "gid": 7, "additionalGids": [8, 9], "umask": 0o27}))
            .set("process.capabilities", json!({"bounding": ["CAP_KILL", "CAP_CHOWN"], "permitted": kill, "inheritable": kill, "ambient": kill}))
            .set("process.rlimits", json!([{"type": "RLIMIT_NOFILE", "soft": 100, "hard": 200}]))
            .set("process.noNewPrivileges", true)
            .set("process.oomScoreAdj", 500)
            .set("process.cwd", "/new/place")
            .set("process.env", json!(["A=1", "PATH=/bin", "A=2 = two"]));
        assert_reports(
            node,
            spec,
            &[
                ("status Uid", "1000\t1000\t1000\t1000"),
                ("status Gid", "7\t7\t7\t7"),
                ("status Groups", "8 9"),
                ("status Umask", "0027"),
                ("status CapEff", "0000000000000020"),
                ("status CapBnd", "0000000000000021"),
                ("status NoNewPrivs", "1"),
                ("limit Max open files", "100 200 files"),
                ("oom_score_adj", "500\n"),
                ("cwd", "/new/place"),
                ("env 1", "A=2 = two"),
                ("env 2", "HOME=/home/user"),
            ],
        );
    });
}

#[test]
fn an_exec_that_says_nothing_is_confined_like_init() {
    lab::test(|node| {
        let denial = json!([{"names": ["chroot"], "action": "SCMP_ACT_ERRNO"}]);
        let spec = Spec::shell("payload report; exec payload pause")
            .capabilities(&["KILL"])
            .new_namespace("cgroup")
            .set("linux.seccomp", json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": denial}))
            .set("linux.personality.domain", "LINUX32")
            .set("process.rlimits", json!([{"type": "RLIMIT_NOFILE", "soft": 100, "hard": 200}]))
            .set("process.scheduler", json!({"policy": "SCHED_BATCH", "nice": 5}))
            .set("process.ioPriority", json!({"class": "IOPRIO_CLASS_IDLE"}))
            .set("process.oomScoreAdj", 500)
            .set("process.user.umask", 0o27);
        let task = node.launch(spec);
        task.streams.stdout.wait_for("waiting");
        let bare = json!({"args": ["/bin/payload", "report"], "cwd": "/"});
        let parse = |text: String| {
            let mut report: BTreeMap<String, String> = serde_json::from_str(&text).unwrap();
            // Init's report comes from its shell's child.
            report.retain(|key, _| !key.starts_with("env") && key != "leads its session");
            report
        };
        let as_exec =
            || parse(task.try_exec(bare.clone(), Io::default()).unwrap().finish().success());
        let as_init = parse(task.streams.stdout.so_far().replace("waiting", ""));
        assert_eq!(as_init["status CapEff"], "0000000000000020");
        assert_eq!(as_exec(), as_init);
        // So the next can only be built from what the shim has kept.
        std::fs::remove_file(node.bundle(task.id()).join("config.json")).unwrap();
        assert_eq!(as_exec(), as_init);
    });
}

#[test]
fn execs_are_confined_alike_when_their_plan_is_too_large_to_keep() {
    lab::test(|node| {
        let limits = vec![json!({"type": "RLIMIT_NOFILE", "soft": 100, "hard": 200}); 3000];
        let task = node.launch(Spec::idle().set("process.rlimits", json!(limits)));
        let bare = json!({"args": ["/bin/sh", "-c", "ulimit -n"], "cwd": "/"});
        for _ in 0..2 {
            let exec = task.try_exec(bare.clone(), Io::default()).unwrap();
            assert_eq!(exec.finish().success(), "100\n");
        }
    });
}

#[test]
fn unknown_capabilities_grant_nothing_and_are_logged() {
    lab::test(|node| {
        let task = node.launch(Spec::idle().capabilities(&["CAP_SYS_ADMIN", "NOPE", "KILL"]));
        assert_eq!(task.output("grep CapEff /proc/1/status"), "CapEff:\t0000000000000020\n");
        node.wait_for_log("CAP_CAP_SYS_ADMIN");
    });
}

#[test]
fn namespaces_are_new_joined_or_the_hosts_as_listed() {
    lab::test(|node| {
        let first = node.launch(Spec::idle().new_namespace("cgroup"));
        let joining = ["pid", "network", "cgroup"]
            .iter()
            .fold(Spec::idle(), |spec, kind| spec.join_namespace(kind, first.pid()));
        let second = node.launch(joining.host_namespace("ipc"));
        let exec = second.exec("exec sleep 1000");
        let namespace = |pid: i32, kind| fs::read_link(format!("/proc/{pid}/ns/{kind}")).unwrap();
        for (kind, as_first, as_host) in [
            ("pid", true, false),
            ("net", true, false),
            ("cgroup", true, false),
            ("uts", false, false),
            ("mnt", false, false),
            ("ipc", false, true),
        ] {
            let own = namespace(second.pid(), kind);
            assert_eq!(
                (own == namespace(first.pid(), kind), own == namespace(1, kind)),
                (as_first, as_host),
                "{kind}"
            );
            assert_eq!(own, namespace(exec.pid(), kind), "{kind}");
        }
        assert_eq!(first.output("cut -d: -f3 /proc/self/cgroup | sort -u"), "/\n");
    });
}

#[test]
fn sysctls_and_names_change_only_the_container() {
    lab::test(|node| {
        let files = "cd /proc/sys; cat net/ipv4/ip_default_ttl kernel/shmmni kernel/hostname kernel/domainname";
        let on_host = lab::shell(files);
        let sysctls = json!({"net.ipv4.ip_default_ttl": "77", "kernel/shmmni": "123"});
        let spec = Spec::shell(files)
            .set("linux.sysctl", sysctls)
            .set("hostname", "box")
            .set("domainname", "lab");
        assert_eq!(node.output(spec), "77\n123\nbox\nlab\n");
        assert_eq!(lab::shell(files), on_host);
    });
}

#[test]
fn seccomp_filters_init_and_execs_with_and_without_no_new_privs() {
    lab::test(|node| {
        let profile = json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [
            {"names": ["chroot", "no_such_call"], "action": "SCMP_ACT_ERRNO"},
            {"names": ["getpgid"], "action": "SCMP_ACT_ERRNO", "errnoRet": libc::EXDEV,
             "args": [{"index": 0, "value": 0, "op": "SCMP_CMP_EQ"}]},
        ]});
        for no_new_privileges in [false, true] {
            let spec = Spec::idle()
                .set("linux.seccomp", profile.clone())
                .set("process.noNewPrivileges", no_new_privileges);
            assert_reports(
                node,
                spec,
                &[
                    ("status NoNewPrivs", if no_new_privileges { "1" } else { "0" }),
                    ("status Seccomp", "2"),
                    ("syscall chroot", "EPERM"),
                    ("syscall getpgid 0", "EXDEV"),
                    ("syscall getpgid 99999", "ESRCH"),
                ],
            );
        }
    });
}

#[test]
fn the_default_profile_denies_old_calls_and_hides_newer_ones() {
    lab::test(|node| {
        let pod = node.pod();
        let calls = format!("payload syscall {}; payload syscall 2000", libc::SYS_unshare);
        let container = pod.run(&format!("{calls}; exec payload pause"));
        container.wait_for_log("waiting");
        assert_contains(container.log(), "EPERM\nENOSYS\n");
        assert_eq!(container.output(&calls), "EPERM\nENOSYS\n");
    });
}

#[test]
fn a_rule_holds_for_a_call_that_is_newer_than_libseccomp() {
    lab::test(|node| {
        let rule = json!({"names": ["statmount", "mseal", "of_next_year"], "action": "SCMP_ACT_ERRNO", "errnoRet": libc::EXDEV});
        let profile = json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [rule]});
        let spec = Spec::shell("payload syscall 457; payload syscall 462");
        assert_eq!(node.output(spec.set("linux.seccomp", profile)), "EXDEV\nEXDEV\n");
        node.wait_for_log("of_next_year");
    });
}

#[test]
fn an_exec_runs_after_inits_main_thread_has_left() {
    lab::test(|node| {
        let task = node.launch(Spec::new(&["payload", "leave-main-thread"]).set("hostname", "box"));
        lab::wait_until("it has left", || lab::procs::stat(task.pid()).unwrap().state == 'Z');
        assert_eq!(task.output("hostname; ls /bin/payload"), "box\n/bin/payload\n");
    });
}
