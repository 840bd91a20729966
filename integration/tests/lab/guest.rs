//! What needs a machine of its own: AppArmor, every capability, and systemd.

use lab::cri::{self, api};
use lab::streams::Io;
use lab::task::{Draft, Status};
use lab::{Spec, assert_contains, json, shell};

#[test]
fn apparmor_confines_init_and_execs() {
    lab::guest_test(|node| {
        let profile = "profile lab-confined flags=(attach_disconnected) { file, capability, signal, deny /etc/group r, }";
        shell(&format!("echo '{profile}' | PATH=$PATH:/usr/sbin apparmor_parser --replace"));
        let script = "cat /proc/self/attr/current /etc/group 2>&1";
        let expected = "lab-confined (enforce)\ncat: can't open '/etc/group': Permission denied\n";
        for no_new_privileges in [false, true] {
            let spec = Spec::shell(&format!("{script}; exec payload pause"))
                .set("process.apparmorProfile", "lab-confined")
                .set("process.noNewPrivileges", no_new_privileges);
            let task = node.launch(spec);
            task.streams.stdout.wait_for(expected);
            assert_eq!(task.exec(script).finish().stdout, expected);
        }
        let unknown = Spec::idle().set("process.apparmorProfile", "absent");
        assert_contains(node.refusal(unknown), "profile \"absent\" is not loaded");
    });
}

#[test]
fn a_pod_gets_the_default_apparmor_profile_unless_it_is_privileged() {
    lab::guest_test(|node| {
        node.await_cri();
        let pod = node.try_pod("rust", |config| {
            config.linux.as_mut().unwrap().security_context.as_mut().unwrap().privileged = true;
        });
        let pod = pod.unwrap();
        for (privileged, label) in
            [(false, "cri-containerd.apparmor.d (enforce)\n"), (true, "unconfined\n")]
        {
            let container = pod.run_with(&["payload", "pause"], |config| {
                cri::security(config).privileged = privileged;
                cri::security(config).apparmor = (!privileged).then(api::SecurityProfile::default);
            });
            assert_eq!(
                container.output("cat /proc/1/attr/current /proc/self/attr/current"),
                label.repeat(2)
            );
        }
    });
}

#[test]
fn limits_can_be_raised_and_the_oom_score_lowered_even_in_a_user_namespace() {
    lab::guest_test(|node| {
        let spec = Spec::shell("cat /proc/self/oom_score_adj; ulimit -Hr")
            .set("process.oomScoreAdj", -900)
            .set("process.rlimits", json!([{"type": "RLIMIT_RTPRIO", "soft": 5, "hard": 9}]));
        let draft = node.draft(spec.user_namespace(100_000));
        shell(&format!("chown 100000:100000 {:?}", draft.upper));
        assert_eq!(draft.launch().finish().success(), "-900\n9\n");
    });
}

/// These run with `LAB_SYSTEMD`, where the check for leaks also covers units, failed ones included.
mod systemd {
    use super::*;

    #[test]
    fn limits_and_device_rules_survive_a_reload_before_and_after_an_update() {
        lab::guest_test(|node| {
            let rule =
                json!({"allow": true, "type": "c", "major": 240, "minor": 1, "access": "rw"});
            let spec = Spec::idle()
                .push("linux.resources.devices", rule)
                .set("linux.resources.cpu.shares", 512);
            let resources = |memory: u64, quota: u64, pids: u64| json!({"memory": {"limit": memory << 20}, "cpu": {"quota": quota, "period": 100_000}, "pids": {"limit": pids}});
            let first = resources(64, 25_000, 20);
            let spec = spec
                .set("linux.resources.memory", first["memory"].clone())
                .set("linux.resources.pids", first["pids"].clone());
            let task = node.launch(spec.set("linux.resources.cpu.quota", 25_000));
            let unit = format!("lab-{}.scope", task.id());
            assert_eq!(shell(&format!("systemctl show --value -p ActiveState {unit}")), "active\n");
            assert_contains(
                shell(&format!("cat /proc/{}/cgroup", task.pid())),
                format!("/lab.slice/lab-pods.slice/{unit}\n"),
            );

            let files = match node.is_cgroup_v2() {
                true => ["memory.max", "cpu.max", "pids.max", "cpu.weight"],
                false => ["memory.limit_in_bytes", "cpu.cfs_quota_us", "pids.max", "cpu.shares"],
            };
            let weight = if node.is_cgroup_v2() { "59" } else { "512" };
            let probe = "cd /dev; for n in 1 2; do mknod $$.$n c 240 $n; cat $$.$n 2>&1 | grep -c 'not permitted'; done";
            let assert_after_reload = |expected: [&str; 3]| {
                shell("systemctl daemon-reload");
                let found = files.map(|file| task.read_cgroup(file).replace(" 100000", ""));
                assert_eq!(found, [expected[0], expected[1], expected[2], weight]);
                assert_eq!(task.output(probe), "0\n1\n");
            };
            assert_after_reload(["67108864", "25000", "20"]);
            task.update(resources(128, 50_500, 30)).unwrap();
            assert_after_reload(["134217728", "51000", "30"]);
        });
    }

    #[test]
    fn a_writable_cgroup_belongs_to_the_containers_user() {
        lab::guest_test(|node| {
            let spec =
                Spec::shell("cd /sys/fs/cgroup; mkdir own; stat -c %u own cgroup.procs pids.max");
            let spec = spec.new_namespace("cgroup").mount("cgroup", "/sys/fs/cgroup", "rw");
            assert_eq!(node.output(spec.set("process.user.uid", 1000)), "1000\n1000\n0\n");
        });
    }

    #[test]
    fn without_a_bus_the_private_socket_serves() {
        lab::guest_test(|node| {
            shell("mv /run/dbus /run/dbus.away");
            let output = node.draft(Spec::shell("cat /proc/self/cgroup")).create().map(|task| {
                task.start().unwrap();
                task.finish().success()
            });
            shell("mv /run/dbus.away /run/dbus");
            assert_contains(output.unwrap(), "/lab-pods.slice/lab-task");
        });
    }

    /// The guest's own systemd and units, with next to nothing in `/etc`.
    fn machine() -> Spec {
        let spec = Spec::new(&["/lib/systemd/systemd"])
            .set("process.env", ["PATH=/usr/sbin:/usr/bin", "container=lab"].as_slice())
            .add_capability("SYS_ADMIN")
            .new_namespace("cgroup")
            .mount("cgroup", "/sys/fs/cgroup", "rw")
            .mount("tmpfs", "/run", "mode=755")
            .mount("tmpfs", "/var", "mode=755");
        let places = ["/usr", "/bin", "/sbin", "/lib", "/lib64"];
        places.iter().fold(spec, |spec, place| spec.bind(place, place, "rbind ro"))
    }

    /// Returns the state after the boot, that of each service, and the exit status.
    fn boot_and_stop(draft: Draft) -> (String, String) {
        const POWER_OFF: u32 = 38;
        // Without one it is a first boot, which stays `initializing` at a prompt on the terminal.
        shell(&format!("cd {:?}; mkdir etc; systemd-id128 new >etc/machine-id", draft.upper));
        let task = draft.launch();
        let ask = |question| task.exec(&format!("systemctl {question}")).finish().stdout;
        let state = lab::wait_within(lab::PATIENCE * 3, "it has booted", || {
            let state = ask("is-system-running");
            ["running\n", "degraded\n"].contains(&&*state).then_some(state)
        });
        let services = ask("list-units --plain --no-legend --type=service");
        assert_contains(&services, "systemd-journald.service");
        task.signal(POWER_OFF, false).unwrap();
        lab::wait_until("it has shut down", || task.status() == Status::Stopped);
        // Its status is left out: under runc too, it is sometimes 0 and sometimes 255.
        (state, services)
    }

    #[test]
    fn it_boots_and_stops_as_a_containers_init_as_under_runc() {
        lab::guest_test(|node| {
            if node.runc().is_none() {
                return lab::cannot_run("it needs runc 1.4, which micromamba fetches");
            }
            for terminal in [false, true] {
                let draft = || node.draft(machine()).io(Io { terminal, ..Io::default() });
                assert_eq!(boot_and_stop(draft()), boot_and_stop(draft().stock()));
            }
        });
    }

    #[test]
    fn a_dead_shims_scope_is_stopped() {
        lab::guest_test(|node| {
            let task = node.launch(Spec::idle());
            let scope = task.cgroup("pids");
            lab::procs::kill_shim(task.shim_pid());
            lab::wait_until("the scope is gone", || !scope.exists());
        });
    }
}

#[test]
fn the_kernel_kills_the_server_before_the_keeper_for_want_of_memory() {
    lab::guest_test(|node| {
        let task = node.launch(Spec::shell(
            "until [ -e /tmp/end ]; do usleep 2000; done; echo last words; exit 42",
        ));
        let (pid, server) = (task.pid(), task.shim_pid());
        let score =
            |pid| shell(&format!("cat /proc/{pid}/oom_score_adj")).trim().parse::<i32>().unwrap();
        assert!(score(lab::procs::keeper_of(server).unwrap()) < score(server));
        for (recoveries, victim) in [(1, lab::procs::keeper_of as fn(_) -> _), (2, Some)] {
            let server = task.shim_pid();
            // This runs the OOM killer itself, which then takes whatever has the highest score.
            std::fs::write(format!("/proc/{}/oom_score_adj", victim(server).unwrap()), "1000")
                .unwrap();
            std::fs::write("/proc/sysrq-trigger", "f").unwrap();
            lab::wait_until("it has recovered", || {
                node.listed_tasks()[0]["recoveries"] == recoveries
            });
            assert_eq!((task.pid(), task.output("echo alive")), (pid, "alive\n".into()));
        }
        let log = shell("dmesg");
        assert_contains(&log, "(shim:keep) total-vm");
        assert_contains(&log, "(containerd-shim) total-vm");
        std::fs::write(format!("/proc/{pid}/root/tmp/end"), "").unwrap();
        let output = task.finish();
        assert_eq!((output.status, output.stdout.as_str()), (42, "last words\n"));
    });
}
