//! Static pods' manifests are read as kubelet reads them.

#![allow(clippy::unwrap_used, reason = "test helpers")]

use std::path::Path;

use runtime_spec::hostpath::manifest::{self, Object};
use runtime_spec::hostpath::{Type, Volume};

const CLEAN: &str = "apiVersion: v1
kind: Pod
metadata:
  name: web
spec:
  initContainers:
  - volumeMounts:
    - {name: writable}
    - {name: read-only, readOnly: true}
  containers:
  - volumeMounts: [{name: late}, {name: early}, {name: writable}, {name: empty}]
  volumes:
  - {name: writable, hostPath: {path: /w, type: DirectoryOrCreate}}
  - {name: read-only, hostPath: {path: /r}}
  - {name: late, hostPath: {path: /w/file, type: ''}}
  - {name: early, hostPath: {path: /r/file, type: File}}
  - {name: unused, hostPath: {path: /unused}}
  - {name: empty, emptyDir: {}}
";

fn volumes(bytes: impl AsRef<[u8]>) -> Vec<Volume> {
    manifest::parse::<Object>(bytes.as_ref()).unwrap().volumes(Path::to_owned)
}

#[test]
fn only_what_is_mounted_counts_and_what_an_earlier_container_can_make_is_late() {
    let expected = [
        ("/w", Type::DirectoryOrCreate, false),
        ("/r", Type::Any, false),
        ("/w/file", Type::Any, true),
        ("/r/file", Type::File, false),
    ];
    assert_eq!(
        volumes(CLEAN),
        expected.map(|(path, expected, is_late)| Volume { path: path.into(), expected, is_late })
    );
}

#[test]
fn a_manifest_as_people_save_it_reads_like_a_clean_one() {
    let value: serde_json::Value = manifest::parse(CLEAN.as_bytes()).unwrap();
    let anchored = CLEAN
        .replace("spec:", "x-file: &file {path: /r/file}\nspec:")
        .replace("{path: /r/file, type: File}", "{<<: *file, type: File}");
    for saved in [
        format!("\u{feff}# A comment.\n---\n{CLEAN}").replace('\n', "\r\n"),
        format!("{CLEAN}---\nkind: Service\n"),
        format!("spec: {{}}\n{CLEAN}status: null\n"),
        CLEAN.replace("readOnly: true", "readOnly: yes"),
        CLEAN.replace(
            "name: web",
            "name: web\n  labels: {version: 1.10}\n  creationTimestamp: null",
        ),
        value.to_string().replace('/', "\\/"),
        format!("{value:#}").replace("  ", "\t"),
        anchored,
    ] {
        assert_eq!(volumes(&saved), volumes(CLEAN), "{saved}");
    }
    let utf16 =
        format!("\u{feff}{CLEAN}").encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>();
    assert_eq!(volumes(utf16), volumes(CLEAN));
    assert_eq!(volumes(""), []);
}

#[test]
fn a_broken_or_explosive_manifest_is_refused_in_one_line() {
    let level = |n: u32| format!("a{n}: &a{n} [{}]\n", format!("*a{},", n - 1).repeat(9));
    let explosive = "a0: &a0 x\n".to_owned() + &(1..12).map(level).collect::<String>();
    for text in ["spec: [", "spec: {volumes: 7}", "\0", &explosive, &"[".repeat(100_000)] {
        let error = manifest::parse::<Object>(text.as_bytes()).unwrap_err().to_string();
        assert!(!error.contains('\n'), "{error}");
    }
}

#[test]
fn a_pod_is_matched_by_its_namespace_and_its_name_without_the_nodes() {
    let list = "kind: PodList\nitems: [{metadata: {name: web}}, {metadata: {name: web-db}}, {metadata: {name: dns, namespace: a}}]";
    let pods = manifest::parse::<Object>(list.as_bytes()).unwrap().into_items();
    for (namespace, name, host, expected) in [
        ("default", "web-db-node1", "Node1.example", Some("web-db")),
        ("default", "web-db-node1", "db-node1", Some("web")),
        ("default", "web-db-node1", "overridden", Some("web-db")),
        ("default", "web-gone-node1", "node1", None),
        ("default", "webby-node1", "node1", None),
        ("default", "dns-node1", "node1", None),
        ("a", "dns-node1", "node1", Some("dns")),
    ] {
        let found = manifest::candidates(&pods, namespace, name, host);
        assert_eq!(
            Vec::from_iter(found.iter().map(|it| &*it.metadata.name)),
            Vec::from_iter(expected)
        );
    }
}
