//! Checking a pod's hostPaths at its sandbox. `kubernetes::static_pods` has it under kubelet.

use std::fs;
use std::path::{Path, PathBuf};

use lab::cri::{self, api};
use lab::static_pods::{MkdirWatch, PodServer};
use lab::{Node, assert_contains, run};

use super::{ANNOTATION, assert_empty, mounting, refusal, try_pod, without_waiting};

/// Gives kubelet a config with these lines. Returns its directory of manifests.
fn kubelet_with(node: &Node, lines: &str) -> PathBuf {
    let home = node.scratch();
    fs::create_dir(home.join("manifests")).unwrap();
    fs::write(home.join("kubelet.yaml"), format!("staticPodPath: manifests/\n{lines}")).unwrap();
    without_waiting(node, &format!("kubelet_config = {:?}", home.join("kubelet.yaml")));
    home.join("manifests")
}

fn manifest(name: &str, path: &Path, kind: &str) -> String {
    format!(
        "apiVersion: v1
kind: Pod
metadata: {{name: {name}}}
spec:
  containers:
  - volumeMounts: [{{name: volume, mountPath: /volume}}]
  volumes:
  - name: volume
    hostPath: {{path: {path:?}, type: '{kind}'}}
"
    )
}

#[track_caller]
fn held_by(node: &Node, source: &str, name: &str) -> String {
    node.try_static_pod(source, name).err().expect("it is held").message().to_owned()
}

#[test]
fn a_static_pod_is_held_by_its_own_manifest_whatever_lies_beside_it() {
    lab::test(|node| {
        let (manifests, top) = (kubelet_with(node, ""), node.scratch());
        let [short, long, other] = ["short", "long", "other"].map(|name| top.join(name));
        for (file, text) in [
            ("web.yaml", manifest("web", &short, "")),
            ("web.yaml~", manifest("web", &short, "")),
            (".web.yaml.swp", manifest("web", &other, "")),
            (
                "web-db",
                format!("\u{feff}# Edited elsewhere.\n{}", manifest("web-db", &long, ""))
                    .replace('\n', "\r\n"),
            ),
            ("README", "These are: static: pods".into()),
        ] {
            fs::write(manifests.join(file), text).unwrap();
        }
        nix::unistd::mkfifo(&manifests.join("fifo"), nix::sys::stat::Mode::S_IRWXU).unwrap();
        for (name, path) in [("web-node1", &short), ("web-db-node1", &long)] {
            assert_contains(
                held_by(node, "file", name),
                format!("hostPath {path:?}: expected an existing"),
            );
            fs::write(path, "").unwrap();
            mounting(&node.try_static_pod("file", name).unwrap(), path).start().unwrap();
        }
        let checked = run(&mut node.ctl(&["check"]));
        assert_contains(&checked, format!("staticPodPath {manifests:?}, from"));
        assert_contains(&checked, "README\": YAML: ");
        assert_contains(&checked, "for flannel: /run/flannel");
    });
}

#[test]
fn a_source_that_cannot_be_read_is_logged_and_leaves_the_pod_to_the_undo() {
    lab::test(|node| {
        let (server, path) = (PodServer::start(), node.scratch().join("file"));
        let falls_back = |source, cause: &str| {
            let pod = node.try_static_pod(source, "web-node1").unwrap();
            node.wait_for_log(cause);
            assert_contains(refusal(&mounting(&pod, &path)), "removed the directory");
        };
        let manifests = kubelet_with(node, &format!("staticPodURL: {}", server.url));
        falls_back("file", "has no manifest of it");
        fs::write(manifests.join("web"), manifest("web", &path, "") + &" ".repeat(10 << 20))
            .unwrap();
        falls_back("file", "is not below the limit of 10 MiB");
        falls_back("http", "shim:manifest did not finish within 5.0 s");
        for (status, body, cause) in [(500, "-", "status 500"), (200, "items: [", "YAML: ")] {
            server.answer(status, body);
            falls_back("http", cause);
        }
        kubelet_with(node, &format!("staticPodURL: {}", server.url.replace("http", "https")));
        falls_back("http", "only plain HTTP on the loopback");
        without_waiting(node, "kubelet_config = '/no/config'");
        falls_back("file", "/no/config");

        kubelet_with(
            node,
            &format!("staticPodURL: {}", server.url.replace("127.0.0.1", "localhost")),
        );
        server.answer(200, &manifest("web", &path, ""));
        assert_contains(held_by(node, "http", "web-node1"), "found nothing");
    });
}

#[test]
fn the_manifests_types_hold_for_each_later_container() {
    lab::test(|node| {
        let (manifests, top) = (kubelet_with(node, ""), node.scratch());
        let (path, watch) = (top.join("file"), MkdirWatch::new(&top));
        fs::write(manifests.join("web"), manifest("web", &path, "FileOrCreate")).unwrap();
        let pod = node.try_static_pod("file", "web-node1").unwrap();
        mounting(&pod, &path).start().unwrap();
        assert!(path.is_file() && watch.made().is_empty());

        fs::remove_file(&path).and(fs::remove_file(manifests.join("web"))).unwrap();
        mounting(&pod, &path).start().unwrap();
        fs::remove_file(&path).unwrap();
        std::os::unix::net::UnixListener::bind(&path).unwrap();
        assert_contains(refusal(&mounting(&pod, &path)), "expected a file, found a socket");
    });
}

#[test]
fn a_directory_in_place_of_what_the_gate_saw_goes_though_its_container_has_left_no_trace() {
    lab::test(|node| {
        let (manifests, top) = (kubelet_with(node, ""), node.scratch());
        let path = top.join("file");
        fs::write(manifests.join("web"), manifest("web", &path, ""))
            .and(fs::write(&path, ""))
            .unwrap();
        let pod = node.try_static_pod("file", "web-node1").unwrap();
        fs::remove_file(&path).unwrap();
        let failed = pod.create(&["true"], |config| {
            cri::mount(config, &path, "/volume");
            let profile_type = api::security_profile::ProfileType::Localhost.into();
            cri::security(config).seccomp =
                Some(api::SecurityProfile { profile_type, localhost_ref: "/none".into() });
        });
        assert!(failed.is_err() && path.is_dir());
        assert_contains(refusal(&mounting(&pod, &path)), "removed the directory");
        assert_empty(&top);
    });
}

#[test]
fn a_directory_that_the_gate_saw_stays_though_it_was_born_in_a_window() {
    lab::test(|node| {
        without_waiting(node, "trust_annotation = true");
        let top = node.scratch();
        let parent = top.join("parent");
        // To the undo, this now looks like the work of a container that never ran.
        let stranger = node.pod();
        node.configure("[hostpath]\nmissing = 'allow'");
        let failed =
            stranger.create(&["/missing"], |config| cri::mount(config, &parent, "/volume"));
        refusal(&failed.unwrap());

        without_waiting(node, "trust_annotation = true");
        let gated = try_pod(node, &[(ANNOTATION, &format!("{}=", parent.display()))]).unwrap();
        for pod in [&gated, &stranger] {
            refusal(&mounting(pod, &parent.join("file")));
            assert_empty(&parent);
        }
    });
}

#[test]
fn another_pod_is_held_only_if_its_annotation_is_trusted() {
    lab::test(|node| {
        let top = node.scratch();
        let types =
            format!("{0}/file=, {0}/made=DirectoryOrCreate, {0}/later=File:late", top.display());
        without_waiting(node, "");
        drop(try_pod(node, &[(ANNOTATION, &types)]).unwrap());
        assert_empty(&top);

        without_waiting(node, "trust_annotation = true");
        let held = try_pod(node, &[(ANNOTATION, &types)]).err().unwrap();
        assert_contains(held.message(), "file\": expected an existing path, found nothing");
        fs::write(top.join("file"), "").unwrap();
        let pod = try_pod(node, &[(ANNOTATION, &types)]).unwrap();
        assert!(top.join("made").is_dir());
        assert_contains(refusal(&mounting(&pod, &top.join("later"))), "expected a file");
    });
}

#[test]
fn the_directories_that_daemonsets_count_on_are_made_unless_a_rule_says_otherwise() {
    lab::test(|node| {
        without_waiting(node, "[[hostpath.rule]]\npath = '/run/promtail'\ntype = ''");
        let (pod, slashed) = (node.pod(), node.scratch().join("state/"));
        for (path, starts) in [
            (Path::new("/run/flannel"), true),
            (Path::new("/run/flannel/subnet.env"), false),
            (Path::new("/var/run/calico"), true),
            (Path::new("/run/promtail"), false),
            (Path::new("/run/flannel2"), false),
            (&slashed, true),
        ] {
            assert_eq!(
                [mounting(&pod, path).start().is_ok(), path.is_dir()],
                [starts; 2],
                "{path:?}"
            );
        }
        pod.remove().unwrap();
        fs::remove_dir("/run/flannel").and(fs::remove_dir("/run/calico")).unwrap();
    });
}
