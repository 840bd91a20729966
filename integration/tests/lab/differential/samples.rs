//! The specs that containerd made for real pods, with their paths pointed at this node.

use std::fs;

use lab::{Node, Spec, Value};

use super::{Case, case, compare, with_runc};

/// `sandbox` is the pid whose namespaces it joins. Without one they are made anew.
fn load(node: &Node, name: &'static str, sandbox: Option<i32>) -> Case {
    let file = format!("{}/../runtime-spec/tests/specs/{name}.json", env!("CARGO_MANIFEST_DIR"));
    let mut spec: Value = serde_json::from_slice(&fs::read(file).unwrap()).unwrap();
    spec["linux"]["cgroupsPath"].take();
    // The stock shim would put all that share a sandbox id in one process.
    spec["annotations"].take();
    for mount in spec["mounts"].as_array_mut().unwrap().iter_mut().filter(|m| m["type"] == "bind") {
        let mut source = node.scratch();
        let destination = mount["destination"].as_str().unwrap();
        if destination.starts_with("/etc/") || destination.ends_with("-log") {
            source.push("file");
            fs::write(&source, "text").unwrap();
        }
        mount["source"] = source.to_str().into();
    }
    for namespace in spec["linux"]["namespaces"].as_array_mut().unwrap() {
        if let Some(path) = namespace["path"].as_str() {
            let file = path.rsplit('/').next().unwrap();
            namespace["path"] = sandbox.map(|pid| format!("/proc/{pid}/ns/{file}")).into();
        }
    }
    let root = spec["linux"]["uidMappings"][0]["hostID"].as_u64();
    let case = case(name, Spec(spec));
    root.into_iter().fold(case, |case, root| case.mapped_to(root as u32))
}

fn compare_pod(node: &Node, sandbox: &'static str, containers: &[&'static str]) {
    let sandbox = load(node, sandbox, None);
    let running = sandbox.draft(node, &["/bin/payload", "pause"], false).launch();
    let containers = containers.iter().map(|name| load(node, name, Some(running.pid())));
    compare(node, containers.chain([sandbox]));
}

#[test]
fn an_ordinary_pod() {
    with_runc(|node| compare_pod(node, "sandbox", &["plain", "restricted-seccomp", "privileged"]));
}

#[test]
fn a_pod_in_the_hosts_namespaces() {
    with_runc(|node| compare_pod(node, "hostnetwork-hostpid-sandbox", &["hostnetwork-hostpid"]));
}

#[test]
fn a_pod_with_a_user_namespace() {
    with_runc(|node| compare_pod(node, "userns-sandbox", &["userns-container"]));
}
