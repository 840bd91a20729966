//! `audit`.

use lab::direct::feed;
use lab::{Node, Value, assert_contains, json};

fn audit(node: &Node, flags: &[&str], input: &str) -> (i32, String) {
    let done = feed(&mut node.ctl(&[&["audit"], flags].concat()), input.as_bytes());
    (done.status.code().unwrap(), String::from_utf8([done.stdout, done.stderr].concat()).unwrap())
}

fn pod(metadata: Value, paths: &[(&str, &str)]) -> Value {
    let volume = |(path, kind): &(&str, &str)| json!({"name": path, "hostPath": {"path": path, "type": kind}});
    let mounted = paths.iter().filter(|(path, _)| *path != "/unmounted");
    let mounts: Vec<_> = mounted.map(|(path, _)| json!({"name": path})).collect();
    let spec = json!({"containers": [{"volumeMounts": mounts}], "volumes": Vec::from_iter(paths.iter().map(volume))});
    json!({"kind": "Pod", "metadata": metadata, "spec": spec})
}

#[test]
fn it_lists_each_workloads_refused_paths_and_its_own_output_admits_them() {
    lab::test(|node| {
        let existing = node.scratch().display().to_string();
        let owned = |name: &str, kind: &str, owner: &str| json!({"name": name, "namespace": "a", "labels": {"pod-template-hash": "5f"}, "ownerReferences": [{"kind": kind, "name": owner}]});
        let harmless = ["/var/run/calico", "/proc", "/var/log", "/state/", "/unmounted"]
            .map(|path| (path, ""));
        let odd = "/a\"b\n[teardown]";
        let items = json!([
            pod(owned("agent-1", "DaemonSet", "agent"), &[&harmless[..], &[("/agent", ""), (&existing, "")]].concat()),
            pod(owned("agent-2", "DaemonSet", "agent"), &[("/agent", ""), ("/typed", "Directory")]),
            pod(owned("web-5f-x", "ReplicaSet", "web-5f"), &[(odd, "")]),
            pod(owned("etcd-node1", "Node", "node1"), &[("/etc/shadow", "")]),
            {"kind": "PersistentVolume", "metadata": {"name": "data"}, "spec": {"hostPath": {"path": "/data"}}},
            {"kind": "PersistentVolume", "metadata": {"name": "nfs"}, "spec": {"nfs": {"path": "/export"}}},
        ]);
        let input =
            format!("\u{feff}{:#}", json!({"kind": "List", "items": items})).replace('\n', "\r\n");
        let found: Value = audit(node, &["--json"], &input).1.parse().unwrap();
        assert_eq!(
            found["workloads"],
            json!([
                {"kind": "PersistentVolume", "namespace": null, "name": "data", "paths": ["/data"]},
                {"kind": "DaemonSet", "namespace": "a", "name": "agent", "paths": ["/agent", existing]},
                {"kind": "Deployment", "namespace": "a", "name": "web", "paths": [odd]},
                {"kind": "static pod", "namespace": "a", "name": "etcd", "paths": ["/etc/shadow"]},
            ])
        );
        let (status, rules) = audit(node, &[], &input);
        assert_eq!(status, 3);
        assert_contains(&rules, "path = \"/etc/shadow\"\ntype = \"FileOrCreate\"");
        node.configure(rules);
        assert_eq!(
            audit(node, &[], &input),
            (0, "# A fresh node would refuse no hostPath.\n".into())
        );
    });
}

#[test]
fn input_of_another_kind_is_refused_in_one_line() {
    lab::test(|node| {
        for (input, cause) in [
            ("", "is not the JSON of"),
            ("kind: List", "is not the JSON of"),
            (r#"{"kind": "DaemonSet"}"#, "\"DaemonSet\""),
        ] {
            let (status, said) = audit(node, &[], input);
            assert!(status == 1 && said.contains(cause) && said.lines().count() == 1, "{said}");
        }
    });
}
