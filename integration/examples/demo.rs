//! `make demo`: a pod on a throwaway containerd.

use std::fs;

use lab::cri;
use lab::leaks::Inventory;
use lab::procs::Role;
use lab::static_pods::MkdirWatch;
use lab::{Node, RUNTIME, Setup, json, procs};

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
    let shims = procs::all().into_iter().filter(|process| process.comm == "shim:keep");
    shims.for_each(|shim| show_tree(shim.pid));

    step("Killing each process of a counting container's shim with SIGKILL");
    let [web, sidecar] = &containers;
    count_through_kills(&pod.run("n=0; while usleep 20000; do n=$((n+1)); echo $n; done"));

    step("Killing both processes of web's shim at once");
    procs::kill_shim(procs::shim_of(&web.id).unwrap());
    web.exited();
    println!("    web has ended, and is cleaned up.");
    print!("    {}", sidecar.output("echo sidecar carries on, still as $(cat /proc/1/comm)"));

    step("A static pod whose hostPath file has not been written yet");
    missing_file(&node);

    step("Removing the pod");
    pod.remove().unwrap();
    before.assert_nothing_added(&node);
    println!("    No process, mount, cgroup, socket or record is left.");
}

fn count_through_kills(counter: &lab::cri::Container) {
    let count = || -> Vec<usize> {
        counter.log().lines().filter_map(|line| line.rsplit(' ').next()?.parse().ok()).collect()
    };
    let (pid, mut shown) = (counter.pid(), 0);
    for victim in [Some(Role::Server), Some(Role::Keeper), None] {
        lab::wait_until("it counts on", || count().len() >= shown + 5);
        let numbers = count();
        assert!(numbers.iter().copied().eq(1..=numbers.len()) && counter.pid() == pid);
        println!("    pid {pid} counts {:?}", &numbers[shown..]);
        shown = numbers.len();
        if let Some(role) = victim {
            procs::kill_one(&counter.id, role);
            println!("    The {} is killed.", format!("{role:?}").to_lowercase());
        }
    }
}

fn missing_file(node: &Node) {
    let (home, top) = (node.scratch(), node.scratch());
    let (path, watch) = (top.join("kubeconfig"), MkdirWatch::new(&top));
    let spec = json!({
        "containers": [{"volumeMounts": [{"name": "config", "mountPath": "/kubeconfig"}]}],
        "volumes": [{"name": "config", "hostPath": {"path": path}}],
    });
    let manifest = json!({"kind": "Pod", "metadata": {"name": "manager"}, "spec": spec});
    fs::write(home.join("manager.json"), manifest.to_string()).unwrap();
    fs::write(home.join("kubelet.yaml"), "staticPodPath: manager.json").unwrap();
    node.configure(format!("[hostpath]\nkubelet_config = {:?}", home.join("kubelet.yaml")));

    let refusal = node.try_static_pod("file", "manager-node1").err().unwrap();
    println!("    The shim says: {}", refusal.message().split_once("create failed: ").unwrap().1);
    fs::write(&path, "the real file\n").unwrap();
    let pod = node.try_static_pod("file", "manager-node1").unwrap();
    let reader =
        pod.run_with(&["cat", "/kubeconfig"], |config| cri::mount(config, &path, "/kubeconfig"));
    reader.wait_for_log("\n");
    print!("    Once the node has written it, the next attempt reads: {}", reader.log());
    println!("    Directories made there meanwhile, as a watch saw them: {}", watch.made().len());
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
