//! `make demo`: a pod on a throwaway containerd.

use lab::leaks::Inventory;
use lab::{Node, RUNTIME, Setup, procs};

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
        print!("    {}", container.log());
        container
    });
    print!(
        "    {}",
        containers[0].output("echo An exec sees $(ls -d /proc/[0-9]* | wc -l) processes")
    );

    step("Each task has a shim of its own");
    let shims = procs::all().into_iter().filter(|process| process.comm == "containerd-shim");
    shims.for_each(|shim| show_tree(shim.pid));

    step("Removing the pod");
    pod.remove().unwrap();
    before.assert_nothing_added(&node);
    println!("    No process, mount, cgroup, socket or record is left.");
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
