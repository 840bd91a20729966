//! Static pods with no annotation and no settings: no directory is ever made for them.

use std::fs;
use std::path::Path;

use lab::cluster::{self, Cluster, container, pod, pod_spec};
use lab::static_pods::{MkdirWatch, PodServer};
use lab::{Value, json, shell, wait_until};

use super::with;

/// With each path and type as a hostPath, at `/v0`, `/v1` and so on.
pub fn mounting(mut spec: Value, paths: &[(&Path, &str)]) -> Value {
    let (mounts, volumes): (Vec<_>, Vec<_>) = (paths.iter().enumerate())
        .map(|(index, (path, kind))| {
            let name = format!("v{index}");
            (
                json!({"name": name, "mountPath": format!("/{name}")}),
                json!({"name": name, "hostPath": {"path": path, "type": kind}}),
            )
        })
        .unzip();
    spec["containers"][0]["volumeMounts"] = mounts.into();
    with(spec, json!({"volumes": volumes}))
}

/// By rename, as the node's own writer does. That fails if a directory is there.
pub fn write_file(path: &Path) {
    fs::write(path.with_extension("new"), "the real thing\n").unwrap();
    fs::rename(path.with_extension("new"), path).unwrap();
}

fn reader(name: &str, paths: &[(&Path, &str)]) -> Value {
    let spec = with(pod_spec("cat /v0; exec payload pause"), json!({"hostNetwork": true}));
    pod(name, mounting(spec, paths))
}

#[track_caller]
fn await_refusals(cluster: &Cluster, paths: &[&Path]) {
    paths
        .iter()
        .for_each(|path| cluster.node.wait_for_log(&format!("{}\\\": expected", path.display())));
}

/// kubelet numbers a container's logs by its restarts.
#[track_caller]
fn await_first_run(name: &str, output: &str) {
    let logs = format!("/var/log/pods/default_{name}-{}_*/main", cluster::NODE);
    wait_until(&format!("{name} has run"), || {
        shell(&format!("cat {logs}/0.log 2>&1 || true")).contains(output)
    });
    assert_eq!(shell(&format!("ls {logs}")), "0.log\n");
}

#[test]
fn from_files_each_waits_for_its_path_and_then_starts_by_itself() {
    cluster::standalone_test(|cluster| {
        fs::remove_file(lab::SETTINGS).unwrap();
        let top = cluster.node.scratch();
        let watch = MkdirWatch::new(&top);
        let [deep, alike, once, guarded, made, unused] =
            ["secrets/manager/kubeconfig", "alike", "once", "guarded", "by-init", "unused"]
                .map(|it| top.join(it));

        let mut never = reader("never", &[(&once, "")]);
        never["spec"]["restartPolicy"] = "Never".into();
        // Its CreateContainer fails, after containerd would have made the directory.
        let mut failing = reader("failing", &[(&guarded, "")]);
        failing["spec"]["containers"][0]["securityContext"] =
            json!({"seccompProfile": {"type": "Localhost", "localhostProfile": "late.json"}});
        let mut initialised = reader("initialised", &[(&made, ""), (&top, ""), (&unused, "")]);
        initialised["spec"]["containers"][0]["volumeMounts"].as_array_mut().unwrap().pop();
        let writes = json!({"volumeMounts": [{"name": "v1", "mountPath": "/top"}]});
        initialised["spec"]["initContainers"] =
            json!([with(container("init", "echo by init >/top/by-init"), writes)]);
        let pods = [
            reader("manager", &[(&deep, "")]),
            reader("manager-2", &[(&alike, "")]),
            never,
            failing,
            initialised,
        ];
        pods.iter().for_each(|pod| cluster.add_static_pod(pod));

        await_refusals(cluster, &[&deep, &alike, &once, &guarded]);
        await_first_run("initialised", "by init");
        assert!(watch.made().is_empty());
        fs::create_dir_all(deep.parent().unwrap()).unwrap();
        [&deep, &alike, &once, &guarded].into_iter().for_each(|path| write_file(path));
        cluster.node.wait_for_log("late.json");
        shell(
            "cd /var/lib/kubelet; mkdir seccomp; echo '{\"defaultAction\": \"SCMP_ACT_ALLOW\"}' >new; mv new seccomp/late.json",
        );
        ["manager", "manager-2", "never", "failing"]
            .iter()
            .for_each(|name| await_first_run(name, "the real thing"));
        assert_eq!(watch.made(), ["secrets"]);
        assert!(!cluster.node.log().contains("born at"));
    });
}

#[test]
fn from_a_url_under_a_kubelet_that_cannot_see_the_hosts_paths() {
    cluster::standalone_test(|cluster| {
        fs::remove_file(lab::SETTINGS).unwrap();
        let (top, server) = (cluster.node.scratch(), PodServer::start());
        let watch = MkdirWatch::new(&top);
        let [late, file, directory] = ["late", "file", "directory"].map(|name| top.join(name));
        let mut creating =
            reader("creating", &[(&file, "FileOrCreate"), (&directory, "DirectoryOrCreate")]);
        creating["spec"]["containers"][0]["command"][2] =
            "stat -c %F /v0 /v1 | xargs; exec payload pause".into();
        let list = |pods: Value| format!("kind: PodList\nitems: {pods}\napiversion: v1\n");
        server.answer(200, &list(json!([reader("manager", &[(&late, "")]), creating])));
        cluster.restart_kubelet_apart(&server.url, &top);

        await_refusals(cluster, &[&late]);
        await_first_run("creating", "regular empty file directory");
        write_file(&late);
        await_first_run("manager", "the real thing");
        assert_eq!(watch.made(), ["directory"]);
        assert!(!cluster.node.log().contains("born at"));
        server.answer(200, &list(json!([])));
    });
}
