//! The node goes down, and the control plane, which would be elsewhere, stays.

use lab::cluster::{self, Cluster};
use lab::{Value, procs, wait_until};
use nix::sys::signal::SIGTERM;

use super::{by_class, controller, first_status};

/// As kubelet's graceful shutdown does. A container that got no SIGTERM would end with 137.
fn stop_pods(cluster: &Cluster) {
    cluster.stop_kubelet();
    cluster.node.running_containers().iter().for_each(|container| container.stop(30).unwrap());
}

/// As systemd does: the services first, and then every process that is left.
fn terminate_everything(cluster: &Cluster) {
    cluster.stop_kubelet();
    cluster.node.stop_containerd(SIGTERM);
    let is_shim = |pid: &i32| procs::stat(*pid).is_some_and(|stat| stat.comm == "containerd-shim");
    let (shims, others): (Vec<_>, Vec<_>) = cluster.node_processes().into_iter().partition(is_shim);
    for pid in shims.into_iter().chain(others) {
        let _ = nix::sys::signal::kill(nix::unistd::Pid::from_raw(pid), SIGTERM);
    }
    wait_until("nothing delays the reboot", || cluster.node_processes().is_empty());
    let agent = cluster.node.listed_tasks().into_iter().find(|task| task["container"] == "main");
    assert_eq!(agent.unwrap()["exit_status"], 143);
}

#[test]
fn a_daemon_set_returns_after_each_of_ten_reboots() {
    cluster::test(&[], |cluster| {
        let script = "trap 'exit 143' TERM; touch /tmp/ready; while :; do sleep 1000 & wait; done";
        let mut spec = by_class(script);
        spec["containers"][0]["readinessProbe"] =
            lab::json!({"exec": {"command": ["test", "-e", "/tmp/ready"]}, "periodSeconds": 1});
        cluster.apply(&controller("DaemonSet", "agent", spec));
        let await_life = |count: u64| {
            let is_back = |pods: &Value| {
                let status = first_status(&pods["items"][0]);
                status["ready"] == true && status["restartCount"] == count
            };
            let pods =
                cluster.await_object("pods -l app=agent", &format!("is in life {count}"), is_back);
            let states: Vec<_> =
                cluster.node.listed_tasks().iter().map(|task| task["state"].clone()).collect();
            assert_eq!(states, ["running"; 2]);
            first_status(&pods["items"][0])["lastState"]["terminated"]["exitCode"].clone()
        };
        await_life(0);

        // CRI reports 255 for an exit that it was not there to see.
        let ways = [(stop_pods as fn(&Cluster), 143), (|_| {}, 255), (terminate_everything, 255)];
        for (life, (shut_down, code)) in (1..=10).zip(ways.into_iter().cycle()) {
            shut_down(cluster);
            cluster.reboot();
            assert_eq!(await_life(life), code);
        }
    });
}
