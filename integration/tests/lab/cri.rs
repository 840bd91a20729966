//! Pods, as kubelet makes them.

use lab::cri::{api, namespaces};
use lab::task::Output;
use lab::{assert_contains, procs};

#[test]
fn a_pod_runs_logs_execs_and_stops() {
    lab::test(|node| {
        node.await_cri();
        let pod = node.try_pod("rust", |config| {
            config.hostname = "pod-name".into();
            namespaces(config).set_network(api::NamespaceMode::Pod);
        });
        let pod = pod.unwrap();
        let server = pod.run("trap 'exit 143' TERM; echo served >/tmp/index.html; httpd -p 80 -h /tmp; hostname; sleep 1000 & wait");
        server.wait_for_log("pod-name");
        let client = pod.run(
            "wget -qO- http://127.0.0.1/; grep Seccomp: /proc/self/status; exec payload pause",
        );
        client.wait_for_log("waiting");
        assert_eq!(client.log(), "served\nSeccomp:\t2\nwaiting\n");
        client.stop(60).unwrap();
        assert_eq!(client.exited().exit_code, 0);

        let probe = server.exec(&["sh", "-c", "echo out; echo err >&2; exit 2"], 0).unwrap();
        assert_eq!(probe, Output { status: 2, stdout: "out\n".into(), stderr: "err\n".into() });
        assert!(server.stats().memory.unwrap().usage_bytes.unwrap().value > 0);
        let shims = [pod.pid(), server.pid()].map(|pid| procs::stat(pid).unwrap().ppid);
        assert_ne!(shims[0], shims[1]);

        server
            .update(api::LinuxContainerResources {
                memory_limit_in_bytes: 64 << 20,
                ..Default::default()
            })
            .unwrap();
        let limit = server.output(
            "cd /sys/fs/cgroup; cat memory.max 2>/dev/null || cat memory/memory.limit_in_bytes",
        );
        assert_eq!(limit, "67108864\n");
        server.stop(60).unwrap();
        assert_eq!(server.exited().exit_code, 143);
        pod.remove().unwrap();
    });
}

#[test]
fn a_container_over_its_memory_limit_shows_as_oom_killed() {
    lab::test(|node| {
        let pod = node.pod();
        let container = pod.run_with(&["payload", "allocate"], |config| {
            let limits = api::LinuxContainerResources {
                memory_limit_in_bytes: 16 << 20,
                memory_swap_limit_in_bytes: 16 << 20,
                ..Default::default()
            };
            config.linux.get_or_insert_default().resources = Some(limits);
        });
        let status = container.exited();
        assert_eq!((status.exit_code, status.reason.as_str()), (137, "OOMKilled"));
    });
}

#[test]
fn a_missing_program_is_a_start_error_that_names_it() {
    lab::test(|node| {
        let pod = node.pod();
        let container = pod.create(&["nope"], |_| {}).unwrap();
        assert!(container.start().is_err());
        let status = container.exited();
        assert_eq!((status.exit_code, status.reason.as_str()), (128, "StartError"));
        assert_contains(status.message, "exec: \"nope\": executable file not found in $PATH");
    });
}

#[test]
fn a_handler_works_with_an_options_table_and_under_the_runc_type() {
    lab::test(|node| {
        node.await_cri();
        // containerd 1.6 ignores runtime_path.
        let count = if node.version() == "1.6" { 1 } else { 2 };
        for handler in ["rust-options", "rust-path"].into_iter().take(count) {
            let pod = node
                .try_pod(handler, |config| namespaces(config).set_pid(api::NamespaceMode::Pod))
                .unwrap();
            let container = pod.run_with(
                &[
                    "sh",
                    "-c",
                    "cat /proc/1/comm; payload report | grep keyring && exec payload pause",
                ],
                |config| {
                    // The default profile hides keyrings.
                    lab::cri::security(config).seccomp = None;
                },
            );
            container.wait_for_log("waiting");
            container.stop(60).unwrap();
            assert_eq!(container.exited().exit_code, 0);
            assert!(container.log().starts_with("payload\n"), "{}", container.log());
            // containerd 1.6 does not pass the table on.
            let has_no_new_keyring = handler == "rust-options" && node.version() != "1.6";
            assert_eq!(
                container.log().contains(&container.id),
                !has_no_new_keyring,
                "{}",
                container.log()
            );
        }
    });
}
