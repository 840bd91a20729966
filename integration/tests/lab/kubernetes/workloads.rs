//! What people do with pods.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::Stdio;

use lab::cluster::{self, Cluster, NODE, container, pod};
use lab::{Value, assert_contains, json, procs, run, shipped, wait_until};
use nix::sys::signal::SIGTERM;

use super::{by_class, controller, first_status, with};

fn await_ready(cluster: &Cluster, app: &str) -> Value {
    let is_ready = |pods: &Value| first_status(&pods["items"][0])["ready"] == true;
    cluster.await_object(&format!("pods -l app={app}"), "is ready", is_ready)["items"][0].take()
}

#[test]
fn controllers_run_their_pods_and_survive_an_upgrade() {
    cluster::test(&[], |cluster| {
        let node = cluster.node;
        node.import_image_as("busybox:latest");
        cluster.kubectl(&[
            "apply",
            "-f",
            shipped("packaging/kubernetes/pod.yaml").to_str().unwrap(),
        ]);
        cluster.apply(&controller("Deployment", "web", by_class("exec payload pause")));
        cluster.apply(&controller("DaemonSet", "agent", by_class("exec payload pause")));
        let template =
            json!({"spec": with(by_class("echo done"), json!({"restartPolicy": "Never"}))});
        cluster.apply(&json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "once"}, "spec": {"template": template}}));

        cluster.await_object("job/once", "succeeds", |job| job["status"]["succeeded"] == 1);
        assert_eq!(cluster.kubectl(&["logs", "job/once"]), "done\n");
        cluster.await_phase("hello-rust", "Succeeded");
        assert_eq!(
            cluster.kubectl(&["logs", "hello-rust"]),
            lab::shell("head -n1 /etc/os-release")
        );
        let pods = ["web", "agent"].map(|app| await_ready(cluster, app));
        assert_contains(
            run(&mut node.ctl(&["ps"])),
            format!("default/{}", pods[0]["metadata"]["name"].as_str().unwrap()),
        );

        let pids = || {
            node.running_containers()
                .iter()
                .map(|it| it.pid())
                .collect::<std::collections::BTreeSet<_>>()
        };
        let before = pids();
        node.install_shim(&lab::program("debug-shim"));
        node.restart_containerd(SIGTERM);
        node.await_cri();
        assert_eq!((pids(), before.len()), (before, 2));
        let exec = || {
            cluster
                .kubectl_command(&["exec", "deployment/web", "--", "echo", "still"])
                .output()
                .unwrap()
        };
        wait_until("kubelet has reconnected", || exec().stdout == b"still\n");
        // So that the new binary has to clean up after an old shim.
        let orphan = &node.running_containers()[0];
        procs::kill_shim(procs::shim_of(&orphan.id).unwrap());
        orphan.exited();
    });
}

#[test]
fn killing_the_server_of_every_task_restarts_nothing() {
    cluster::test(&["--default"], |cluster| {
        let (node, mut spec) = (cluster.node, cluster::pod_spec("exec payload pause"));
        let probe = json!({"exec": {"command": ["true"]}, "periodSeconds": 1, "timeoutSeconds": 10, "failureThreshold": 1});
        spec["containers"][0]["livenessProbe"] = probe;
        spec["containers"]
            .as_array_mut()
            .unwrap()
            .push(cluster::container("other", "exec payload pause"));
        let names = ["one", "two"];
        names.iter().for_each(|name| cluster.apply(&cluster::pod(name, spec.clone())));
        names.iter().for_each(|name| drop(cluster.await_phase(name, "Running")));
        // A pause task's id is its sandbox's.
        let tasks = || -> Vec<_> {
            node.listed_tasks()
                .iter()
                .map(|it| (it["id"].as_str().unwrap().to_owned(), it["pid"].clone()))
                .collect()
        };
        wait_until("all run", || {
            node.listed_tasks().iter().filter(|it| it["state"] == "running").count() == 6
        });
        let before = tasks();
        for role in [procs::Role::Server, procs::Role::Keeper, procs::Role::Server] {
            before.iter().for_each(|(id, _)| _ = procs::kill_one(id, role));
        }
        // By the time that kubelet has told of a new pod, it has looked at the others again.
        cluster.apply(&cluster::pod("later", cluster::pod_spec("true")));
        cluster.await_object("pod/later", "has run", |pod| {
            let status = &pod["status"]["containerStatuses"][0];
            status["state"]["terminated"].is_object()
                || status["lastState"]["terminated"].is_object()
        });
        for name in names {
            assert_eq!(
                cluster.kubectl(&["exec", name, "-c", "other", "--", "echo", "alive"]),
                "alive\n"
            );
            let statuses = &cluster.get(&format!("pod/{name}"))["status"]["containerStatuses"];
            assert_eq!([0, 1].map(|index| statuses[index]["restartCount"].as_u64()), [Some(0); 2]);
        }
        let after = tasks();
        assert!(before.iter().all(|task| after.contains(task)), "{before:?} became {after:?}");
    });
}

#[test]
fn a_pod_can_be_probed_entered_reached_resized_and_measured() {
    cluster::test(&["--runtime-path"], |cluster| {
        let limit = |size: &str| json!({"resources": {"limits": {"memory": size}}});
        let server = json!({
            "stdin": true,
            "startupProbe": {"exec": {"command": ["test", "-e", "/tmp/index.html"]}, "periodSeconds": 1, "failureThreshold": 60},
            "readinessProbe": {"httpGet": {"port": 80}, "periodSeconds": 1},
        });
        let script = "trap exit TERM; echo served >/tmp/index.html; httpd -h /tmp; while read line; do echo got $line; done";
        let spec = json!({
            "containers": [with(with(container("main", script), server), limit("64Mi"))],
            "initContainers": [with(container("sidecar", "exec payload pause"), json!({"restartPolicy": "Always"}))],
        });
        cluster.apply(&with(
            pod("", with(by_class(""), spec)),
            json!({"metadata": {"name": "web", "labels": {"app": "web"}}}),
        ));
        let mut greedy = with(by_class("exec payload allocate"), json!({"restartPolicy": "Never"}));
        greedy["containers"][0]["resources"] = limit("16Mi")["resources"].take();
        cluster.apply(&pod("greedy", greedy));
        let mut sick = by_class("exec payload pause");
        sick["containers"][0]["livenessProbe"] =
            json!({"exec": {"command": ["false"]}, "periodSeconds": 1, "failureThreshold": 1});
        cluster.apply(&pod("sick", sick));
        cluster.apply(&pod(
            "mapped",
            with(
                by_class("cat /proc/self/uid_map"),
                json!({"hostUsers": false, "restartPolicy": "Never"}),
            ),
        ));

        await_ready(cluster, "web");
        assert_eq!(cluster.kubectl(&["logs", "web", "sidecar"]), "waiting\n");
        let (_master, path) = lab::streams::new_terminal();
        let terminal = nix::fcntl::open(
            &*path,
            nix::fcntl::OFlag::O_RDWR | nix::fcntl::OFlag::O_NOCTTY,
            nix::sys::stat::Mode::empty(),
        );
        assert_contains(
            run(cluster
                .kubectl_command(&["exec", "-it", "web", "--", "tty"])
                .stdin(terminal.unwrap())),
            "/dev/pts/0",
        );

        let converse = |args: &[&str], input: &str, then: &dyn Fn(String)| {
            let mut child = cluster
                .kubectl_command(args)
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .stderr(Stdio::null())
                .spawn()
                .unwrap();
            child.stdin.as_ref().unwrap().write_all(input.as_bytes()).unwrap();
            let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
            then(lines.next().unwrap().unwrap());
            child.kill().and_then(|()| child.wait()).unwrap();
        };
        converse(&["attach", "-i", "web"], "this\n", &|line| assert_eq!(line, "got this"));
        converse(&["port-forward", "web", "8080:80"], "", &|_| {
            let (mut socket, mut page) =
                (TcpStream::connect("127.0.0.1:8080").unwrap(), String::new());
            socket
                .write_all(b"GET / HTTP/1.0\r\n\r\n")
                .and_then(|()| socket.read_to_string(&mut page))
                .unwrap();
            assert_contains(page, "served");
        });

        let patch = json!({"spec": {"containers": [with(limit("96Mi"), json!({"name": "main"}))]}});
        cluster.kubectl(&["patch", "pod/web", "--subresource=resize", "-p", &patch.to_string()]);
        let read =
            "cd /sys/fs/cgroup; cat memory.max 2>/dev/null || cat memory/memory.limit_in_bytes";
        wait_until("the limit has grown", || {
            cluster.kubectl(&["exec", "web", "--", "sh", "-c", read]) == "100663296\n"
        });
        assert_eq!(first_status(&cluster.get("pod/web"))["restartCount"], 0);

        wait_until("kubelet has its figures", || {
            let summary = cluster.kubectl(&[
                "get",
                "--raw",
                &format!("/api/v1/nodes/{NODE}/proxy/stats/summary"),
            ]);
            let summary: Value = serde_json::from_str(&summary).unwrap();
            let web = summary["pods"]
                .as_array()
                .into_iter()
                .flatten()
                .find(|pod| pod["podRef"]["name"] == "web");
            let used = |pointer| {
                web.and_then(|pod| pod["containers"][0].pointer(pointer)?.as_u64()) > Some(0)
            };
            used("/memory/workingSetBytes") && used("/cpu/usageCoreNanoSeconds")
        });
        assert_eq!(
            first_status(&cluster.await_phase("greedy", "Failed"))["state"]["terminated"]["reason"],
            "OOMKilled"
        );
        cluster.await_object("pod/sick", "is restarted", |pod| {
            first_status(pod)["restartCount"].as_u64() > Some(0)
        });
        cluster.await_phase("mapped", "Succeeded");
        assert_contains(cluster.kubectl(&["logs", "mapped"]), " 65536\n");
    });
}
