//! Types, from rules and from the annotation.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::symlink;

use lab::faults::while_swapping;
use lab::{Spec, assert_contains, wait_until};

use super::{
    ANNOTATION, KINDS, TYPES, assert_empty, mounting, outcome, refusal, specimens, try_pod,
    without_waiting,
};

fn rule(path: &std::path::Path, kind: &str) -> String {
    format!("[[hostpath.rule]]\npath = {path:?}\ntype = '{kind}'\n")
}

fn showing(source: &std::path::Path) -> Spec {
    Spec::new(&["stat", "-c", "%F", "/volume"]).bind(source, "/volume", "rbind")
}

#[test]
fn every_type_admits_its_own_kind_and_no_other() {
    lab::test(|node| {
        for expected in TYPES {
            let top = specimens(node);
            node.configure(rule(&top.join("**"), expected));
            for found in KINDS {
                let spec = showing(&top.join(found));
                match outcome(expected, found) {
                    Some(shown) => assert_eq!(node.output(spec).trim(), shown),
                    None => assert_contains(node.refusal(spec), format!("{found}\": expected ")),
                }
            }
            assert_eq!(top.join("missing").exists(), expected.ends_with("OrCreate"));
            assert!(!top.join("nowhere").exists());
        }
    });
}

#[test]
fn a_source_that_is_swapped_is_never_mounted_as_the_wrong_type() {
    lab::test(|node| {
        let top = specimens(node);
        let file = top.join("file");
        node.configure(rule(&file, "File"));
        let kinds =
            ["regular empty file", "was replaced after", "expected a file, found a directory"];
        let attempt = || {
            let outcome = match node.draft(showing(&file)).create() {
                Ok(task) => task.start().map(|_| task.finish().stdout).unwrap(),
                Err(error) => error.message().to_owned(),
            };
            kinds.into_iter().find(|kind| outcome.contains(kind)).expect(&outcome)
        };
        while_swapping(&file, &top.join("directory"), || {
            let mut seen: BTreeSet<_> = (0..100).map(|_| attempt()).collect();
            wait_until("each outcome has been seen", || {
                seen.insert(attempt());
                seen.len() == kinds.len()
            });
        });
    });
}

#[test]
fn an_annotation_cannot_loosen_a_rule_and_a_mistake_in_it_is_named() {
    lab::test(|node| {
        let top = node.scratch();
        let path = top.join("kubeconfig");
        without_waiting(node, &rule(&path, "File"));
        for (kind, cause) in [
            ("DirectoryOrCreate", "expected a file"),
            ("Flie", "unknown type \"Flie\"; the types are File"),
        ] {
            let types = format!("{}={kind}", path.display());
            let message = match try_pod(node, &[(ANNOTATION, &types)]) {
                Ok(pod) => refusal(&mounting(&pod, &path)),
                Err(error) => error.message().to_owned(),
            };
            assert_contains(message, cause);
            assert_empty(&top);
        }
    });
}

#[test]
fn an_annotation_neither_makes_nor_removes_nor_reveals_a_path_that_the_pod_does_not_mount() {
    lab::test(|node| {
        without_waiting(node, "");
        let (top, volume) = (specimens(node), node.scratch());
        // As if the pod had put them in a volume of its own.
        let name = volume.file_name().unwrap();
        symlink(top.join("directory/../..").join(name), volume.join("probe")).unwrap();
        symlink(format!("/proc/1/root{}", volume.display()), volume.join("pid")).unwrap();
        let (host, own) = (top.display(), volume.display());
        let types = format!(
            "{host}/missing=DirectoryOrCreate, {host}/new=FileOrCreate, {host}/directory=File, {host}/absent=,
             {own}/probe=Socket, {own}/pid=Socket, /etc/resolv.conf=Socket, /etc/hosts=Socket"
        );
        let pod = try_pod(node, &[(ANNOTATION, &types)]).unwrap();
        pod.run("true");
        mounting(&pod, &volume).start().unwrap();
        assert_eq!(
            ["missing", "new", "directory"].map(|name| top.join(name).exists()),
            [false, false, true]
        );
    });
}

#[test]
fn a_type_follows_the_link_that_containerd_has_resolved() {
    lab::test(|node| {
        without_waiting(node, "");
        let link = specimens(node).join("link");
        let pod = try_pod(node, &[(ANNOTATION, &format!("{}=Socket", link.display()))]).unwrap();
        assert_contains(
            refusal(&mounting(&pod, &link)),
            "expected a socket, found a file; replace it",
        );
    });
}

#[test]
fn a_handlers_config_path_takes_the_place_of_the_nodes_file() {
    lab::test(|node| {
        without_waiting(node, "");
        fs::write("/run/lab/chosen.toml", "\u{feff}[hostpath]\r\nmissing = ' Allow'\r\n").unwrap();
        let pod = node.try_pod("rust-configured", |_| {}).unwrap();
        mounting(&pod, &node.scratch().join("missing")).start().unwrap();
    });
}
