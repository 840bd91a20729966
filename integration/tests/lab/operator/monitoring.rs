//! What an operator watches: `check` as a gate, `ps`, `metrics` and the log.

use std::fs;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use lab::procs::{self, Role};
use lab::{Node, Spec, assert_contains, direct, json, program, run, shell, shipped, wait_until};
use nix::sys::signal::{SIGCONT, SIGSTOP, SIGTERM, SIGUSR1};

use super::outcome;

#[track_caller]
fn assert_fault(node: &Node, part: &str) {
    let (status, said) = outcome(&mut node.ctl(&["check"]));
    assert!(
        status == 3 && said.lines().any(|line| line.starts_with("fault") && line.contains(part)),
        "{said}"
    );
}

fn plain(node: &Node, keys: &str) -> String {
    format!("version = 2\n{keys}\n{}", node.plain_config(2).concat())
}

#[test]
fn check_passes_only_once_the_running_containerd_has_the_handler() {
    lab::test(|node| {
        let restart = || {
            node.restart_containerd(SIGTERM);
            node.await_cri();
        };
        fs::write(node.config_file(), plain(node, "")).unwrap();
        restart();
        for (flags, fault) in
            [(&[][..], "lacks the handler"), (&["--default"], "as its default handler")]
        {
            run(node.ctl(&["install"]).args(flags));
            assert_fault(node, fault);
            restart();
            run(&mut node.ctl(&["check"]));
        }

        let task = node.launch(Spec::idle());
        procs::kill(task.shim_pid(), SIGSTOP);
        assert_fault(node, "1 stuck");
        procs::kill(task.shim_pid(), SIGCONT);
        let containerd = node.containerd_pid().unwrap();
        procs::kill(containerd, SIGSTOP);
        assert_fault(node, "no answer within 5 s");
        procs::kill(containerd, SIGCONT);
        node.stop_containerd(SIGTERM);
        assert_fault(node, "it does not answer");
        node.start_containerd();
    });
}

#[test]
fn check_passes_on_a_host_without_cri() {
    lab::test(|node| {
        let original = fs::read(node.config_file()).unwrap();
        fs::write(
            node.config_file(),
            plain(node, "disabled_plugins = ['io.containerd.grpc.v1.cri']"),
        )
        .unwrap();
        node.restart_containerd(SIGTERM);
        assert_contains(run(&mut node.ctl(&["check"])), "none is needed");
        fs::write(node.config_file(), original).unwrap();
        node.restart_containerd(SIGTERM);
    });
}

#[test]
fn check_names_a_handler_that_nvidia_ctk_has_copied_from_ours() {
    lab::test(|node| {
        let copy = "[plugins.'io.containerd.grpc.v1.cri'.containerd.runtimes.nvidia]
            runtime_type = 'io.containerd.rust.v2'
            options = { BinaryName = '/usr/bin/nvidia-container-runtime' }";
        fs::write(
            node.config_file(),
            fs::read_to_string(node.config_file()).unwrap() + "\n" + copy,
        )
        .unwrap();
        assert_fault(node, r#""nvidia" uses this shim with BinaryName"#);
    });
}

#[test]
fn ps_finds_nothing_wrong_with_tasks_that_come_and_go() {
    lab::test(|node| {
        let is_over = AtomicBool::new(false);
        thread::scope(|scope| {
            scope.spawn(|| {
                (0..60).for_each(|_| drop(node.output(Spec::new(&["true"]))));
                is_over.store(true, Relaxed);
            });
            while !is_over.load(Relaxed) {
                let listed = super::json(&mut node.ctl(&["ps"]));
                let is_fine =
                    listed["tasks"].as_array().unwrap().iter().all(|it| it["stuck"].is_null());
                assert!(is_fine && listed["unreadable"] == json!([]), "{listed:#}");
            }
        });
    });
}

#[test]
fn ps_answers_although_looking_at_a_task_hangs() {
    lab::test(|node| {
        let task = node.launch(Spec::idle());
        // Only its helpers make this call.
        let mut strace = Command::new("strace");
        strace.args(["-qfo", "/dev/null", "-e", "inject=getppid:delay_enter=6s"]);
        let said = run(strace.arg(program("rust-shimctl")).arg("ps"));
        assert!(
            said.contains(task.id()) && said.contains("it could not be examined in time"),
            "{said}"
        );
    });
}

#[test]
fn metrics_count_what_has_happened_and_promtool_accepts_them_and_the_rules() {
    lab::test(|node| {
        let metrics = || run(&mut node.ctl(&["metrics"]));
        let value = |name: &str| -> u64 {
            let (text, prefix) = (metrics(), format!("containerd_shim_rust_{name} "));
            let found = text.lines().find_map(|line| line.strip_prefix(&prefix));
            found.unwrap_or_else(|| panic!("no {name} in {text}")).parse().unwrap()
        };
        let before = ["hostpath_refusals_total", "recoveries_total"].map(value);
        node.await_cri();
        let pod = node
            .try_pod("rust", |config| {
                config.metadata.as_mut().unwrap().name = "a\"b\\c\nd} 1".into()
            })
            .unwrap();
        let mount = lab::cri::api::Mount {
            host_path: "/run/lab/absent".into(),
            container_path: "/mnt".into(),
            ..Default::default()
        };
        assert!(
            pod.create(&["true"], |config| config.mounts.push(mount))
                .and_then(|it| it.start())
                .is_err()
        );
        let server = procs::kill_one(&pod.id, Role::Server);
        wait_until("it has recovered", || value("recoveries_total") == before[1] + 1);
        procs::kill(server, SIGSTOP);

        let names = format!(
            r#"{{task_container="",task_id="{}",task_pod="default/a\"b\\c\nd}} 1"}}"#,
            pod.id
        );
        let kind = format!(r#"tasks{{state="running",version="{}"}}"#, env!("CARGO_PKG_VERSION"));
        for name in [
            &kind,
            "stuck_tasks",
            &format!("task_stuck{names}"),
            &format!("task_recoveries{names}"),
        ] {
            assert_eq!(value(name), 1, "{name}");
        }
        assert_eq!(["hostpath_refusals_total", "leftovers"].map(value), [before[0] + 1, 0]);
        let text = metrics();
        procs::kill(server, SIGCONT);
        pod.remove().unwrap();

        let promtool = || Command::new(program("promtool"));
        let checked = direct::feed(promtool().args(["check", "metrics"]), text.as_bytes());
        assert!(checked.status.success(), "{checked:?}");
        let rules = shipped("packaging/prometheus/alerts.yaml");
        run(promtool().args(["check", "rules"]).arg(&rules));
        run(promtool().args(["test", "rules"]).arg(rules.with_file_name("alerts-test.yaml")));
        for name in shell(&format!("grep -o 'containerd_shim_rust_[a-z_]*' {rules:?}")).lines() {
            assert_contains(&text, format!("# TYPE {name} "));
        }
    });
}

#[test]
fn each_log_line_has_the_time_the_pod_and_the_container() {
    lab::test(|node| {
        node.await_cri();
        let pod = node
            .try_pod("rust", |config| {
                config.metadata.as_mut().unwrap().name = "web\nlevel=error".into()
            })
            .unwrap();
        let container = pod.run("exec payload pause");
        for id in [&pod.id, &container.id] {
            procs::kill(procs::kill_one(id, Role::Keeper), SIGUSR1);
            node.wait_for_log(&format!("{id}: init has pid"));
        }
        let log = node.log();
        let lines: Vec<_> = log.lines().filter(|line| line.contains("runtime=rust")).collect();
        assert!(lines.len() >= 6, "{log}");
        for line in lines {
            assert!(line.starts_with("time=\"20"), "{line}");
            assert_contains(line, r#" pod="default/web\nlevel=error" container=""#);
            assert_eq!(
                line.ends_with(r#""(sandbox)""#),
                line.contains(&format!("shim={}", pod.id)),
                "{line}"
            );
        }
        pod.remove().unwrap();
    });
}
