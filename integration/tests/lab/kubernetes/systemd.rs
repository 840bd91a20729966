//! The usual node: cgroup v2, and kubelet and containerd with the systemd driver.

use lab::cluster::{self, Cluster, NODE, container, pod};
use lab::{Value, assert_contains, json, procs, shell, wait_until};
use nix::sys::signal::{SIGCONT, SIGSTOP};

use super::{by_class, first_status, with};

fn limited(container: Value, memory: &str) -> Value {
    with(container, json!({"resources": {"limits": {"memory": memory}}}))
}

/// No scheduler runs here.
fn add_pod(cluster: &Cluster, name: &str, spec: Value) {
    cluster.apply(&pod(name, with(with(by_class(""), json!({"nodeName": NODE})), spec)));
}

fn status_of<'a>(pod: &'a Value, container: &str) -> &'a Value {
    let all = pod["status"]["containerStatuses"].as_array().into_iter().flatten();
    all.into_iter().find(|status| status["name"] == container).unwrap_or(&Value::Null)
}

fn id_of(status: &Value) -> &str {
    status["containerID"].as_str().unwrap().trim_start_matches("containerd://")
}

fn scope_of(status: &Value) -> String {
    format!("cri-containerd-{}.scope", id_of(status))
}

fn a_pod_is_probed_and_resized(cluster: &Cluster) {
    let probe =
        |how| with(how, json!({"periodSeconds": 5, "timeoutSeconds": 60, "failureThreshold": 60}));
    let has = |file| json!({"exec": {"command": ["test", "-e", file]}});
    let probes = json!({
        "startupProbe": probe(has("/tmp/index.html")),
        "readinessProbe": probe(json!({"httpGet": {"port": 80}})),
        "livenessProbe": with(probe(has("/tmp/index.html")), json!({"failureThreshold": 1})),
    });
    let script = "echo served >/tmp/index.html; httpd -h /tmp; exec payload pause";
    let server = limited(with(container("main", script), probes), "64Mi");
    add_pod(cluster, "web", json!({"containers": [server]}));
    let web = cluster.await_object("pod/web", "is ready", |pod| first_status(pod)["ready"] == true);

    let scope = scope_of(first_status(&web));
    let show = |property| shell(&format!("systemctl show --value -p {property} {scope}"));
    let cgroup = show("ControlGroup");
    assert_contains(&cgroup, "/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod");
    let limits = || shell(&format!("cd /sys/fs/cgroup{}; cat memory.max", cgroup.trim()));
    assert_eq!(limits(), "67108864\n");

    let patch = json!({"spec": {"containers": [limited(json!({"name": "main"}), "96Mi")]}});
    cluster.kubectl(&["patch", "pod/web", "--subresource=resize", "-p", &patch.to_string()]);
    let web = cluster.await_object("pod/web", "is resized", |pod| {
        first_status(pod)["resources"]["limits"]["memory"] == "96Mi"
    });
    assert_eq!(first_status(&web)["restartCount"], 0);
    // systemd would put back a limit that it had not been told of.
    shell("systemctl daemon-reload");
    assert_eq!([limits(), show("MemoryMax")], ["100663296\n"; 2]);

    cluster.kubectl(&["exec", "web", "--", "rm", "/tmp/index.html"]);
    cluster.await_object("pod/web", "is restarted", |pod| first_status(pod)["restartCount"] == 1);
    cluster.kubectl(&["delete", "pod/web", "--wait=false"]);
}

fn only_the_container_that_ran_out_of_memory_is_oom_killed(cluster: &Cluster) {
    // Each goes on at SIGTERM, so that both run before the kill and the sibling ends after it.
    let greedy = limited(container("greedy", "payload pause; exec payload allocate"), "32Mi");
    let sibling = container("sibling", "payload pause; exit 137");
    add_pod(cluster, "pair", json!({"containers": [sibling, greedy], "restartPolicy": "Never"}));
    let pair = cluster.await_object("pod/pair", "runs", |pod| {
        ["sibling", "greedy"].iter().all(|name| status_of(pod, name)["ready"] == true)
    });
    wait_until("both wait", || cluster.log_on_disk("pair").matches("waiting").count() == 2);
    // The shell is the container's init, which a signal without a handler does not reach.
    let release = |name| shell(&format!("systemctl kill {}", scope_of(status_of(&pair, name))));
    let assert_reason = |name, reason| {
        let end = |pod: &Value| status_of(pod, name)["state"]["terminated"].clone();
        let end = end(&cluster.await_object("pod/pair", "has an exit", |pod| !end(pod).is_null()));
        assert_eq!([&end["exitCode"], &end["reason"]], [&json!(137), &json!(reason)], "{name}");
    };
    release("greedy");
    assert_reason("greedy", "OOMKilled");

    // The hard case: systemd removes the scope, and its count of kills, before the shim can look.
    let sibling = status_of(&pair, "sibling");
    let shim = procs::shim_of(id_of(sibling)).unwrap();
    procs::kill(shim, SIGSTOP);
    release("sibling");
    let find = format!("find /sys/fs/cgroup -name {} 2>&1 || true", scope_of(sibling));
    wait_until("the scope is gone", || shell(&find).is_empty());
    procs::kill(shim, SIGCONT);
    assert_reason("sibling", "Error");
}

fn a_pod_has_a_user_namespace(cluster: &Cluster) {
    let script = "echo $(stat -c %u /bin/busybox /etc/hosts) $(cat /proc/self/uid_map)";
    let spec = json!({"containers": [container("main", script)], "hostUsers": false, "restartPolicy": "Never"});
    add_pod(cluster, "mapped", spec);
    cluster.await_phase("mapped", "Succeeded");
    let log = cluster.kubectl(&["logs", "mapped"]);
    let numbers: Vec<u32> = log.split_whitespace().map(|word| word.parse().unwrap()).collect();
    assert!(matches!(numbers[..], [0, 0, 0, (65536..), 65536]), "{log}");
}

/// One test, because an API server takes minutes to start under emulation.
#[test]
fn pods_are_probed_resized_oom_killed_mapped_and_removed() {
    cluster::guest_test(|cluster| {
        a_pod_is_probed_and_resized(cluster);
        only_the_container_that_ran_out_of_memory_is_oom_killed(cluster);
        a_pod_has_a_user_namespace(cluster);
    });
}
