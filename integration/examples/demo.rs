//! `make demo`: a pod on a throwaway containerd.

use std::fs;

use lab::cri::{self, Pod};
use lab::leaks::Inventory;
use lab::{Node, RUNTIME, Setup, procs};
use nix::sys::signal::SIGKILL;

fn main() {
    let node = Node::start(Setup::from_env());
    let before = Inventory::take(&node);
    let cgroups = if node.is_cgroup_v2() { "v2" } else { "v1" };
    step(&format!(
        "containerd {} is running in private namespaces, on cgroup {cgroups}, without runc",
        node.version()
    ));

    step(&format!("A pod with two containers, through CRI and {RUNTIME}"));
    let pod = node.pod();
    let containers = ["web", "sidecar"].map(|name| {
        let container = pod
            .run(&format!("echo Hello from {name}, PID $$ of its namespace; exec payload pause"));
        container.wait_for_log("Hello");
        println!("    {}", container.log().lines().next().unwrap());
        container
    });
    print!(
        "    {}",
        containers[0].output("echo An exec sees $(ls -d /proc/[0-9]* | wc -l) processes")
    );

    step("Each task has a shim of its own");
    let shims = procs::all().into_iter().filter(|process| process.comm == "containerd-shim");
    shims.for_each(|shim| show_tree(shim.pid));

    step("Killing web's shim with SIGKILL");
    let [web, sidecar] = &containers;
    procs::kill(procs::shim_of(&web.id).unwrap(), SIGKILL);
    web.exited();
    println!("    web has ended, and is cleaned up.");
    print!("    {}", sidecar.output("echo sidecar carries on, still as $(cat /proc/1/comm)"));

    step("A container whose hostPath file has not been written yet");
    missing_file(&node, &pod);

    step("Removing the pod");
    pod.remove().unwrap();
    before.assert_nothing_added(&node);
    println!("    No process, mount, cgroup, socket or record is left.");
}

fn missing_file(node: &Node, pod: &Pod) {
    let (secrets, script) = (node.scratch().join("secrets"), "cat /kubeconfig");
    let path = secrets.join("kubeconfig");
    let create =
        || pod.create(&["sh", "-c", script], |config| cri::mount(config, &path, "/kubeconfig"));
    node.configure("[hostpath]\nwait = '0s'");
    let early = create().unwrap();
    println!("    Has containerd made a directory there? {}", path.is_dir());
    let refusal = early.start().unwrap_err();
    println!("    The shim says: {}", refusal.message().split_once("create failed: ").unwrap().1);
    println!("    Is it, or its parent, still there? {}", secrets.exists());

    fs::create_dir(secrets).and_then(|()| fs::write(&path, "the real file\n")).unwrap();
    let retry = create().unwrap();
    retry.start().unwrap();
    retry.wait_for_log("\n");
    print!("    Once the node has written it, the next attempt reads: {}", retry.log());
}

fn step(title: &str) {
    println!("\n==> {title}");
}

fn show_tree(shim: i32) {
    let (threads, memory) = (procs::status(shim, "Threads"), procs::anonymous_kilobytes(shim));
    println!(
        "    {shim:>5} containerd-shim-rust-v2  ({threads} thread, {memory} kB of anonymous memory)"
    );
    for child in procs::all().iter().filter(|process| process.ppid == shim) {
        println!("    {:>5}  `- {}", child.pid, procs::command_line(child.pid));
    }
}
