//! The hostPath promise.

use std::path::Path;

use lab::cluster::{self, Cluster, container, pod};
use lab::static_pods::MkdirWatch;
use lab::{IMAGE, Value, assert_contains, json, shipped, wait_until};

use super::static_pods::{mounting, write_file};
use super::{by_class, first_status, with};
use crate::hostpath::{ANNOTATION, KINDS, TYPES, outcome, specimens};

const POLICY: &str = "packaging/kubernetes/admission-policy.yaml";

/// The annotation that the API server would give it.
fn admitted(cluster: &Cluster, pod: &Value) -> Value {
    let mut command =
        cluster.kubectl_command(&["create", "--dry-run=server", "-o", "json", "-f", "-"]);
    let reply = lab::direct::feed(&mut command, pod.to_string().as_bytes());
    assert!(reply.status.success(), "{}", String::from_utf8_lossy(&reply.stderr));
    serde_json::from_slice::<Value>(&reply.stdout).unwrap()["metadata"]["annotations"][ANNOTATION]
        .take()
}

fn apply_policy(cluster: &Cluster) {
    cluster.kubectl(&["apply", "-f", shipped(POLICY).to_str().unwrap()]);
    let probe = pod("probe", mounting(by_class(""), &[("/a".as_ref(), "")]));
    wait_until("the policy is in force", || admitted(cluster, &probe) == "/a=");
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
fn no_ordinary_volume_is_refused_when_the_policy_is_trusted() {
    cluster::test(&[], |cluster| {
        apply_policy(cluster);
        cluster.node.configure("[hostpath]\ntrust_annotation = true");
        cluster.kubectl(&["create", "configmap", "data", "--from-literal=key=map"]);
        cluster.kubectl(&["create", "secret", "generic", "data", "--from-literal=key=secret"]);
        let (top, empty) = (cluster.node.scratch(), cluster.node.scratch());
        let host = |path: &Path, kind: &str| json!({"hostPath": {"path": path, "type": kind}});
        let volumes = [
            ("new-directory", host(&top.join("a/b"), "DirectoryOrCreate")),
            ("new-file", host(&top.join("file"), "FileOrCreate")),
            ("top", host(&top, "")),
            ("old", host(&empty, "")),
            ("by-init", host(&top.join("by-init"), "")),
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

        cluster.apply(&ordinary);
        cluster.await_phase("volumes", "Succeeded");
        assert_eq!(cluster.kubectl(&["logs", "volumes", "main"]), "mapsecretmapmap3\n");
        assert!(!cluster.node.log().contains("born at"));
        cluster.kubectl(&["delete", "pod/volumes"]);
    });
}

#[test]
fn the_policy_lists_what_is_mounted_whatever_the_author_writes_and_the_gate_holds_the_pod() {
    cluster::test(&[], |cluster| {
        apply_policy(cluster);
        let forging = |spec| {
            let mut pod = pod("forger", spec);
            pod["metadata"]["annotations"] = json!({ANNOTATION: "/secret="});
            pod
        };
        let paths = [
            ("/a/", ""),
            ("/b", "File"),
            ("/c,/secret", ""),
            ("/secret ", ""),
            ("/d e", ""),
            ("/unused", ""),
        ];
        let mut spec = mounting(by_class(""), &paths.map(|(path, kind)| (Path::new(path), kind)));
        spec["containers"][0]["volumeMounts"].as_array_mut().unwrap().pop();
        assert_eq!(admitted(cluster, &forging(spec)), "/a/=,/b=File,/d e=");
        assert_eq!(admitted(cluster, &forging(by_class(""))), "");
        assert!(admitted(cluster, &pod("plain", by_class(""))).is_null());
        for (is_read_only, expected) in [(false, "/a=,/a/f=:late,/ab="), (true, "/a=,/a/f=,/ab=")] {
            let mut spec =
                mounting(by_class(""), &["/a", "/a/f", "/ab"].map(|path| (Path::new(path), "")));
            let mount = json!([{"name": "v0", "mountPath": "/v", "readOnly": is_read_only}]);
            spec["initContainers"] =
                json!([with(container("init", "true"), json!({"volumeMounts": mount}))]);
            assert_eq!(admitted(cluster, &pod("nested", spec.clone())), expected);
            spec["initContainers"][0]["securityContext"] = json!({"privileged": true});
            assert_eq!(admitted(cluster, &pod("nested", spec)), "/a=,/a/f=:late,/ab=:late");
        }
        cluster.apply(&pod("unbound", with(by_class(""), json!({"schedulerName": "none"}))));
        let metadata = json!({"name": "unbound", "annotations": {ANNOTATION: "/secret="}});
        let binding = json!({"apiVersion": "v1", "kind": "Binding", "metadata": metadata, "target": {"name": cluster::NODE}});
        wait_until("a Binding cannot bring the annotation", || {
            let mut create = cluster.kubectl_command(&["create", "--dry-run=server", "-f", "-"]);
            let said = lab::direct::feed(&mut create, binding.to_string().as_bytes()).stderr;
            String::from_utf8_lossy(&said).contains("a Binding may not set")
        });

        cluster.node.configure("[hostpath]\ntrust_annotation = true");
        let top = cluster.node.scratch();
        let (path, watch) = (top.join("file"), MkdirWatch::new(&top));
        let spec = with(by_class("cat /v0"), json!({"restartPolicy": "Never"}));
        cluster.apply(&forging(mounting(spec, &[(&path, "")])));
        cluster.node.wait_for_log("expected an existing path, found nothing");
        let patch = json!({"metadata": {"annotations": {ANNOTATION: "/secret="}}}).to_string();
        for more in [&[][..], &["--subresource=status"]] {
            cluster.kubectl(&[&["patch", "pod/forger", "-p", &patch], more].concat());
            assert_eq!(
                cluster.get("pod/forger")["metadata"]["annotations"][ANNOTATION],
                format!("{}=", path.display())
            );
        }

        let listed = cluster.kubectl(&["get", "pods,pv", "-A", "-o", "json"]);
        let audit = lab::direct::feed(&mut cluster.node.ctl(&["audit"]), listed.as_bytes());
        assert_contains(
            String::from_utf8_lossy(&audit.stdout),
            format!("# Pod default/forger\n#   {path:?}\n"),
        );

        write_file(&path);
        assert_eq!(first_status(&cluster.await_phase("forger", "Succeeded"))["restartCount"], 0);
        assert!(watch.made().is_empty());
    });
}

/// No API server at hand serves `v1`.
#[test]
fn the_two_policies_differ_only_in_their_version() {
    let [beta, stable] = [POLICY, &POLICY.replace(".yaml", "-v1.yaml")].map(|file| {
        let text = std::fs::read_to_string(shipped(file)).unwrap();
        text[text.find("apiVersion").unwrap()..].to_owned()
    });
    assert_ne!(beta, stable);
    assert_eq!(beta.replace("/v1beta1", "/v1"), stable);
}
