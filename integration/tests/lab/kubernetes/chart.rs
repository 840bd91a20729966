//! The Helm chart and the installer image that `make dist` writes, with real Helm.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use lab::cluster::{self, Cluster, NODE};
use lab::{Node, Value, assert_contains, json, procs, program, run, shell, wait_until};
use nix::sys::signal::SIGTERM;

const VERSION: &str = env!("CARGO_PKG_VERSION");
const LABEL: &str = "io.containerd.rust.v2/ready";
/// The chart's restart command makes this file, and waits until it has gone.
const REQUEST: &str = "/run/restart-containerd";

/// The harness is containerd's service manager here.
#[derive(Default)]
struct Manager {
    restarts: AtomicU32,
    /// The next restart leaves containerd stopped.
    fails_once: AtomicBool,
    is_over: AtomicBool,
}

impl Manager {
    fn serve(&self, node: &Node) {
        while !self.is_over.load(Relaxed) {
            if Path::new(REQUEST).exists() {
                if node.containerd_pid().is_some() {
                    node.stop_containerd(SIGTERM);
                }
                if !self.fails_once.swap(false, Relaxed) {
                    node.start_containerd();
                }
                self.restarts.fetch_add(1, Relaxed);
                fs::remove_file(REQUEST).unwrap();
            }
            thread::sleep(Duration::from_millis(20));
        }
    }
}

fn deploy(cluster: &Cluster, flags: &[&str]) {
    let node = cluster.node;
    let values = json!({
        "image": {"repository": "localhost/installer"},
        "binDirectory": node.shim().parent(),
        "apiServer": "https://127.0.0.1:6443",
        "containerd": {
            "config": node.config_file(),
            "program": node.containerd(),
            "restartCommand": format!("touch {REQUEST}; while [ -e {REQUEST} ]; do sleep 0.05; done"),
            "restartTimeout": "8s",
        },
    });
    let (file, chart) = (
        node.scratch().join("values.json"),
        program(&format!("dist/containerd-shim-rust-{VERSION}.tgz")),
    );
    fs::write(&file, values.to_string()).unwrap();
    let mut helm = cluster.helm_command(&["upgrade", "--install", "shim", "--timeout=90s", "-f"]);
    let done = helm.arg(file).arg(chart).args(flags).output().unwrap();
    assert!(done.status.success(), "{done:?}\n{}", installers_log(cluster));
}

fn installers_log(cluster: &Cluster) -> String {
    let args =
        ["logs", "-l", "app.kubernetes.io/name=shim-installer", "-c", "install", "--tail=60"];
    String::from_utf8_lossy(&cluster.kubectl_command(&args).output().unwrap().stdout).into_owned()
}

fn label(cluster: &Cluster) -> Value {
    cluster.get(&format!("node/{NODE}"))["metadata"]["labels"][LABEL].take()
}

fn start_pod(cluster: &Cluster, name: &str, class: Value) -> Value {
    let mut spec = cluster::pod_spec("exec payload pause");
    spec["runtimeClassName"] = class;
    cluster.apply(&cluster::pod(name, spec));
    cluster.await_phase(name, "Running");
    identity(cluster, name)
}

fn identity(cluster: &Cluster, pod: &str) -> Value {
    let exec =
        || cluster.kubectl_command(&["exec", pod, "--", "cat", "/proc/1/stat"]).output().unwrap();
    wait_until("it takes an exec", || exec().status.success());
    let status = &cluster.get(&format!("pod/{pod}"))["status"]["containerStatuses"][0];
    json!([status["containerID"], status["restartCount"]])
}

fn life(cluster: &Cluster, manager: &Manager) {
    let node = cluster.node;
    std::os::unix::fs::symlink(node.runc().unwrap(), node.shim().with_file_name("runc")).unwrap();
    let image = program(&format!("dist/containerd-shim-rust-{VERSION}-installer.oci.tar"));
    run(node.ctr().args(["images", "import", "--base-name", "localhost/installer"]).arg(image));
    run(node.ctr().args([
        "images",
        "tag",
        &format!("localhost/installer:{VERSION}"),
        "localhost/installer:next",
    ]));
    let configs = || {
        shell(&format!(
            "cd {:?}; cat config.toml conf.d/* 2>/dev/null || true",
            node.config_file().with_file_name("")
        ))
    };
    let (stock_config, stock) = (configs(), start_pod(cluster, "stock", Value::Null));
    let restarts = || manager.restarts.load(Relaxed);

    deploy(cluster, &["--wait"]);
    assert_eq!((label(cluster), restarts()), (json!("true"), 1));
    assert_contains(fs::read_to_string(lab::SETTINGS).unwrap(), "trust_annotation = true");
    cluster.get("mutatingadmissionpolicy/hostpath-types");

    // It stands for an earlier release.
    node.install_shim(&program("debug-shim"));
    let ours = start_pod(cluster, "ours", json!("rust"));
    assert_eq!(cluster.get("pod/ours")["spec"]["nodeSelector"][LABEL], "true");
    deploy(cluster, &["--wait", "--set=image.tag=next"]);
    assert!(
        fs::read(node.shim()).unwrap() == fs::read(program("containerd-shim-rust-v2")).unwrap()
    );
    let binaries = node.listed_tasks().into_iter().map(|task| {
        let server = procs::shim_of(task["id"].as_str().unwrap()).unwrap();
        fs::metadata(format!("/proc/{server}/exe")).unwrap().ino()
    });
    assert_eq!(binaries.collect::<Vec<_>>(), [node.shim().metadata().unwrap().ino(); 2]);
    assert_eq!(restarts(), 1);

    let working_config = configs();
    manager.fails_once.store(true, Relaxed);
    deploy(cluster, &["--set=default=true"]);
    wait_until("containerd has been restarted twice", || restarts() == 3);
    wait_until("it is not tried again", || {
        installers_log(cluster).contains("delete the pod to try again")
    });
    assert_eq!((configs(), restarts()), (working_config, 3));
    cluster.kubectl(&["delete", "pod", "-l", "app.kubernetes.io/name=shim-installer"]);
    deploy(cluster, &["--wait", "--set=default=true"]);
    assert_contains(run(&mut node.ctl(&["check"])), "rust, the default");

    // The policy must outlast the trust in it.
    for policies in [1, 0] {
        deploy(cluster, &["--wait", "--set=default=true,admissionPolicy=false"]);
        assert!(!fs::read_to_string(lab::SETTINGS).unwrap().contains("trust_annotation"));
        assert_eq!(
            cluster.get("mutatingadmissionpolicies")["items"].as_array().unwrap().len(),
            policies
        );
    }
    deploy(cluster, &["--wait", "--set=default=true"]);

    let uninstall = || {
        cluster.helm_command(&["uninstall", "shim", "--wait", "--timeout=90s"]).output().unwrap()
    };
    let refused = uninstall();
    assert!(!refused.status.success());
    assert_contains(
        cluster.kubectl(&["logs", "job/shim-installer-recall"]),
        "node1: rust-shimctl: 2 shim(s) are alive",
    );
    assert_eq!(label(cluster), "true");
    assert_eq!(identity(cluster, "ours"), ours);

    cluster.kubectl(&["delete", "pod", "ours"]);
    wait_until("its shims have gone", || {
        node.listed_tasks().is_empty() && procs::all().iter().all(|it| it.comm != "shim:keep")
    });
    let removed = uninstall();
    assert!(removed.status.success(), "{removed:?}");
    assert_eq!((label(cluster), configs()), (Value::Null, stock_config));
    assert!(!node.shim().exists() && !Path::new(lab::SETTINGS).exists());
    assert_eq!(cluster.get("runtimeclasses,mutatingadmissionpolicies")["items"], json!([]));
    assert_eq!(identity(cluster, "stock"), stock);
}

#[test]
fn it_installs_upgrades_and_removes_under_running_pods() {
    if std::env::var_os("LAB_HELM").is_none() {
        return lab::cannot_run("it needs Helm: install micromamba, or set LAB_HELM");
    }
    cluster::bare_test(|cluster| {
        let (manager, node) = (Manager::default(), cluster.node);
        thread::scope(|scope| {
            scope.spawn(|| manager.serve(node));
            let outcome = catch_unwind(AssertUnwindSafe(|| life(cluster, &manager)));
            manager.is_over.store(true, Relaxed);
            outcome.unwrap();
        });
    });
}
