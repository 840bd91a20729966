//! The hostPath promise.

use std::fs;
use std::path::Path;

use lab::cluster::{self, container, pod, pod_spec};
use lab::{IMAGE, Value, assert_contains, json, shipped, wait_until};
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};

use super::{by_class, with};
use crate::hostpath::{ANNOTATION, KINDS, TYPES, outcome, specimens};

/// With `path` as an untyped hostPath at `/volume`.
fn mounting(mut spec: Value, path: &Path) -> Value {
    spec["containers"][0]["volumeMounts"] = json!([{"name": "volume", "mountPath": "/volume"}]);
    with(spec, json!({"volumes": [{"name": "volume", "hostPath": {"path": path}}]}))
}

fn manager(path: &Path) -> Value {
    let spec = with(pod_spec("cat /volume; exec payload pause"), json!({"hostNetwork": true}));
    pod("manager", mounting(spec, path))
}

/// By rename, as the node's own writer does. That fails if a directory is there.
fn write_file(path: &Path) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path.with_extension("new"), "the real thing\n").unwrap();
    fs::rename(path.with_extension("new"), path).unwrap();
}

#[test]
fn a_static_pod_whose_file_comes_late_leaves_no_directory_and_then_starts() {
    cluster::standalone_test(|cluster| {
        fs::remove_file(lab::SETTINGS).unwrap();
        let top = cluster.node.scratch();
        let path = top.join("secrets/kubernetes/kube-controller-manager/kubeconfig");
        cluster.add_static_pod(&manager(&path));
        wait_until("all four are removed", || cluster.node.log().matches("born at").count() >= 4);
        assert!(!top.join("secrets").exists());
        write_file(&path);
        wait_until("the pod has the file", || {
            cluster.log_on_disk("manager").contains("the real thing")
        });
    });
}

#[test]
fn with_the_annotation_the_directory_never_exists() {
    cluster::standalone_test(|cluster| {
        let top = cluster.node.scratch();
        let watch = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC).unwrap();
        watch.add_watch(&top, AddWatchFlags::IN_CREATE).unwrap();
        let path = top.join("kubeconfig");
        let mut pod = manager(&path);
        pod["metadata"]["annotations"] = json!({ANNOTATION: format!("{}=File", path.display())});
        cluster.add_static_pod(&pod);
        wait_until("the pod is refused", || {
            cluster.node.log().contains("expected a file, found nothing")
        });
        write_file(&path);
        wait_until("the pod has the file", || {
            cluster.log_on_disk("manager").contains("the real thing")
        });
        let created: Vec<_> =
            watch.read_events().unwrap().into_iter().map(|event| event.name.unwrap()).collect();
        assert_eq!(created, ["kubeconfig.new"]);
    });
}

#[test]
fn every_type_meets_every_kind_and_a_refusal_is_one_line_of_describe() {
    cluster::test(&[], |cluster| {
        cluster.node.configure("[hostpath]\nwait = '0s'");
        let tops = TYPES.map(|_| specimens(cluster.node));
        for (index, (expected, top)) in TYPES.iter().zip(&tops).enumerate() {
            let mounts = |name| json!({"volumeMounts": [{"name": name, "mountPath": "/volume"}]});
            let spec = json!({
                "restartPolicy": "Never",
                "hostNetwork": true,
                "containers": KINDS.map(|kind| with(container(kind, "stat -c %F /volume"), mounts(kind))),
                "volumes": KINDS.map(|kind| json!({"name": kind, "hostPath": {"path": top.join(kind)}})),
            });
            let mut pod = pod(&format!("type-{index}"), with(by_class(""), spec));
            let types = KINDS.map(|kind| format!("{}={expected}", top.join(kind).display()));
            pod["metadata"]["annotations"] = json!({ANNOTATION: types.join("\n")});
            cluster.apply(&pod);
        }
        for (index, expected) in TYPES.iter().enumerate() {
            // containerd itself refuses a dangling link, and kubelet keeps trying.
            let is_settled = |it: &Value| {
                it["state"]["terminated"].is_object()
                    || it["state"]["waiting"]["reason"] == "CreateContainerError"
            };
            let statuses = |pod: &Value| {
                pod["status"]["containerStatuses"].as_array().cloned().unwrap_or_default()
            };
            let name = format!("pod/type-{index}");
            let pod = cluster.await_object(&name, "has settled", |pod| {
                statuses(pod).iter().filter(|it| is_settled(it)).count() == 8
            });
            for status in statuses(&pod) {
                let (found, end) =
                    (status["name"].as_str().unwrap(), &status["state"]["terminated"]);
                match outcome(expected, found) {
                    Some(shown) => {
                        assert_eq!(cluster.kubectl(&["logs", &name, found]).trim(), shown)
                    }
                    None if found == "dangling" => assert!(end.is_null()),
                    None => assert_contains(
                        end["message"].as_str().unwrap_or_default(),
                        "\": expected ",
                    ),
                }
            }
            assert_eq!(tops[index].join("missing").exists(), expected.ends_with("OrCreate"));
        }
        let line = format!(
            "hostPath {:?}: expected a file, found a socket; replace it on the node, or correct the type\n",
            tops[1].join("socket")
        );
        assert_contains(cluster.kubectl(&["describe", "pod/type-1"]), line);
    });
}

#[test]
fn no_ordinary_volume_is_refused_and_the_policy_passes_types_on() {
    cluster::test(&[], |cluster| {
        cluster.kubectl(&[
            "apply",
            "-f",
            shipped("packaging/kubernetes/admission-policy.yaml").to_str().unwrap(),
        ]);
        cluster.kubectl(&["create", "configmap", "data", "--from-literal=key=map"]);
        cluster.kubectl(&["create", "secret", "generic", "data", "--from-literal=key=secret"]);
        let (top, empty) = (cluster.node.scratch(), cluster.node.scratch());
        let ramfs = lab::faults::Mounted::new(cluster.node, "-t ramfs ramfs");
        let host = |path: &Path, kind: &str| json!({"hostPath": {"path": path, "type": kind}});
        let volumes = [
            ("new-directory", host(&top.join("a/b"), "DirectoryOrCreate")),
            ("new-file", host(&top.join("file"), "FileOrCreate")),
            ("top", host(&top, "")),
            ("old", host(&empty, "")),
            ("by-init", host(&top.join("by-init"), "")),
            ("no-birth", host(&ramfs.0.join("missing"), "")),
            ("empty", json!({"emptyDir": {}})),
            ("map", json!({"configMap": {"name": "data"}})),
            ("secret", json!({"secret": {"secretName": "data"}})),
            ("projected", json!({"projected": {"sources": [{"configMap": {"name": "data"}}]}})),
            ("image", json!({"image": {"reference": IMAGE, "pullPolicy": "Never"}})),
        ];
        let mount = |name: &str| json!({"name": name, "mountPath": format!("/v/{name}")});
        let mut mounts: Vec<_> = volumes.iter().map(|(name, _)| mount(name)).collect();
        mounts.extend([("top", "sub"), ("map", "key")].map(
            |(name, part)| json!({"name": name, "mountPath": format!("/{part}"), "subPath": part}),
        ));
        let script = "cd /v; cat map/key secret/key projected/key /key; ls -d /sub/. by-init/. image/bin/sh | wc -l";
        let spec = json!({
            "restartPolicy": "Never",
            "initContainers": [with(container("init", "mkdir /v/top/by-init"), json!({"volumeMounts": [mount("top")]}))],
            "containers": [with(container("main", script), json!({"volumeMounts": mounts}))],
            "volumes": volumes.map(|(name, source)| with(source, json!({"name": name}))),
        });
        let ordinary = pod("volumes", with(by_class(""), spec));

        let admitted = |pod: &Value| {
            let mut command =
                cluster.kubectl_command(&["create", "--dry-run=server", "-o", "json", "-f", "-"]);
            let reply = lab::direct::feed(&mut command, pod.to_string().as_bytes());
            serde_json::from_slice::<Value>(&reply.stdout).unwrap()["metadata"]["annotations"]
                [ANNOTATION]
                .take()
        };
        let types = format!("{0}/a/b=DirectoryOrCreate,{0}/file=FileOrCreate", top.display());
        wait_until("the policy is in force", || admitted(&ordinary) == types);
        let mut by_hand = ordinary.clone();
        by_hand["metadata"]["annotations"] = json!({ANNOTATION: "/own=File"});
        assert_eq!(admitted(&by_hand), "/own=File");
        assert!(
            [by_class(""), mounting(by_class(""), &top)]
                .into_iter()
                .all(|spec| admitted(&pod("plain", spec)).is_null())
        );

        cluster.apply(&ordinary);
        cluster.await_phase("volumes", "Succeeded");
        assert_eq!(cluster.kubectl(&["logs", "volumes", "main"]), "mapsecretmapmap3\n");
        assert!(!cluster.node.log().contains("born at"));
        cluster.kubectl(&["delete", "pod/volumes"]);
    });
}
