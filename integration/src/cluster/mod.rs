//! A one-node Kubernetes, or a kubelet by itself, on a [`Node`].

mod machine;

use std::cell::RefCell;
use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;
use std::{env, thread};

use nix::sys::signal::{SIGKILL, SIGTERM};

use crate::{
    IMAGE, Node, PATIENCE, STOCK_RUNTIME, Value, direct, is_guest, json, run, shell, shipped,
    wait_until, wait_within,
};

pub const NODE: &str = "node1";
pub const MANIFESTS: &str = "/etc/kubernetes/manifests";
pub const KUBELET_CONFIG: &str = "/var/lib/kubelet/config.yaml";
const KUBECONFIG: &str = "/etc/kubernetes/kubeconfig";
const KUBELET_FLAGS: &str = "--node-ip=10.77.0.1 -v=2";
const KEY: &str = "/etc/kubernetes/key";
const CERT: &str = "/etc/kubernetes/cert";

pub struct Cluster<'a> {
    pub node: &'a Node,
    programs: PathBuf,
    logs: PathBuf,
    control_plane: Vec<Child>,
    kubelet: RefCell<Option<Child>>,
}

#[derive(Clone, Copy, PartialEq)]
enum ControlPlane {
    None,
    /// With its etcd. A pod must name its node.
    ApiServer,
    Whole,
}

/// Runs a test on a whole cluster. Its containerd has only what `rust-shimctl install` with these
/// arguments gives it.
pub fn test(install: &[&str], body: impl FnOnce(&Cluster)) {
    with_kubelet(Some(install), ControlPlane::Whole, body);
}

/// The same on a node that has neither the handler nor the binary.
pub fn bare_test(body: impl FnOnce(&Cluster)) {
    with_kubelet(None, ControlPlane::Whole, body);
}

/// The same with static pods only, as on a control plane that is starting.
pub fn standalone_test(body: impl FnOnce(&Cluster)) {
    with_kubelet(Some(&["--default"]), ControlPlane::None, body);
}

/// The same in the guest, with the systemd driver. Of the control plane, only the API server runs.
pub fn guest_test(body: impl FnOnce(&Cluster)) {
    if !is_guest() || env::var_os("LAB_SYSTEMD").is_none() {
        return crate::cannot_run("it needs the guest, which the suite `guest-kubernetes` boots");
    }
    with_kubelet(Some(&[]), ControlPlane::ApiServer, body);
}

/// Kubernetes' programs are slower under emulation than anything else here.
fn patience() -> Duration {
    if is_guest() { PATIENCE * 4 } else { PATIENCE }
}

/// containerd's config before the shim is installed.
fn stock_config(node: &Node) -> String {
    let mut config = "version = 3\n".to_owned() + &node.plain_config(3).concat();
    if node.setup.systemd {
        config += &format!(
            "[plugins.'io.containerd.cri.v1.runtime'.containerd.runtimes.runc]\n\
             runtime_type = '{STOCK_RUNTIME}'\noptions = {{ SystemdCgroup = true }}\n"
        );
    }
    config
}

fn with_kubelet(
    install: Option<&[&str]>,
    control_plane: ControlPlane,
    body: impl FnOnce(&Cluster),
) {
    let Some(programs) = env::var_os("LAB_KUBERNETES") else {
        return crate::cannot_run("it needs Kubernetes: install micromamba, or set LAB_KUBERNETES");
    };
    if env::var_os("LAB_ISOLATED").is_some() {
        machine::prepare();
    }
    crate::test(|node| {
        fs::remove_file(crate::SETTINGS).unwrap();
        fs::write(node.config_file(), stock_config(node)).unwrap();
        match install {
            Some(flags) => drop(run(&mut node.ctl(&[&["install"], flags].concat()))),
            None => fs::remove_file(node.shim()).unwrap(),
        }
        node.restart_containerd(SIGTERM);
        node.await_cri();
        let (programs, logs) = (programs.into(), node.scratch());
        let mut cluster =
            Cluster { node, programs, logs, control_plane: Vec::new(), kubelet: None.into() };
        if control_plane != ControlPlane::None {
            cluster.start_api_server(control_plane);
        }
        if control_plane == ControlPlane::Whole {
            cluster.start_controllers();
        }
        cluster.start_kubelet();
        if control_plane != ControlPlane::None && install.is_some() {
            cluster.kubectl(&[
                "apply",
                "-f",
                shipped("packaging/kubernetes/runtimeclass.yaml").to_str().unwrap(),
            ]);
        }
        if control_plane != ControlPlane::None {
            cluster.await_ready_node();
        }
        if control_plane == ControlPlane::Whole {
            cluster.await_success(&["get", "serviceaccount", "default"]);
        }
        body(&cluster);
        cluster.drain();
        drop(cluster);
        machine::remove_kubelets_cgroups();
    });
}

/// A pod's spec, with one container that runs `script`.
pub fn pod_spec(script: &str) -> Value {
    json!({"terminationGracePeriodSeconds": 30, "containers": [container("main", script)]})
}

pub fn container(name: &str, script: &str) -> Value {
    json!({"name": name, "image": IMAGE, "imagePullPolicy": "Never", "command": ["sh", "-c", script]})
}

pub fn pod(name: &str, spec: Value) -> Value {
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec})
}

impl Cluster<'_> {
    pub fn kubectl_command(&self, args: &[&str]) -> Command {
        let mut command = Command::new(self.programs.join("kubectl"));
        command.env_clear().env("HOME", &self.logs).env("KUBECONFIG", KUBECONFIG).args(args);
        command
    }

    pub fn helm_command(&self, args: &[&str]) -> Command {
        let mut command = Command::new(Path::new(&env::var_os("LAB_HELM").unwrap()).join("helm"));
        command.env_clear().env("HOME", &self.logs).env("KUBECONFIG", KUBECONFIG).args(args);
        command
    }

    #[track_caller]
    pub fn kubectl(&self, args: &[&str]) -> String {
        run(&mut self.kubectl_command(args))
    }

    #[track_caller]
    pub fn apply(&self, object: &Value) {
        let done = direct::feed(
            &mut self.kubectl_command(&["apply", "-f", "-"]),
            object.to_string().as_bytes(),
        );
        assert!(done.status.success(), "{}", String::from_utf8_lossy(&done.stderr));
    }

    /// `what` is such as `pod/name`, or `pods -l app=name`.
    #[track_caller]
    pub fn get(&self, what: &str) -> Value {
        let args: Vec<_> = ["get", "-o", "json"].into_iter().chain(what.split(' ')).collect();
        serde_json::from_str(&self.kubectl(&args)).unwrap()
    }

    /// Returns the object once `holds` is true of it.
    #[track_caller]
    pub fn await_object(&self, what: &str, state: &str, holds: impl Fn(&Value) -> bool) -> Value {
        wait_within(patience(), &format!("{what} {state}"), || Some(self.get(what)).filter(&holds))
    }

    #[track_caller]
    pub fn await_phase(&self, pod: &str, phase: &str) -> Value {
        self.await_object(&format!("pod/{pod}"), phase, |pod| pod["status"]["phase"] == phase)
    }

    pub fn add_static_pod(&self, pod: &Value) {
        // kubelet passes over a name that starts with a dot.
        let [draft, path] = [".draft", pod["metadata"]["name"].as_str().unwrap()]
            .map(|name| Path::new(MANIFESTS).join(name));
        fs::write(&draft, pod.to_string()).and_then(|()| fs::rename(draft, path)).unwrap();
    }

    /// Without an API server too.
    pub fn log_on_disk(&self, pod: &str) -> String {
        shell(&format!("cat /var/log/pods/default_{pod}*/*/*.log 2>/dev/null || true"))
    }

    pub fn start_kubelet(&self) {
        let mut args = format!("--config={KUBELET_CONFIG} {KUBELET_FLAGS}");
        if !self.control_plane.is_empty() {
            args += &format!(" --kubeconfig={KUBECONFIG}");
        }
        self.kubelet.replace(Some(self.daemon("kubelet", &args)));
    }

    /// As on Talos: its config is elsewhere, its pods come from `url`, and it sees an empty directory of
    /// its own in place of `hidden`.
    pub fn restart_kubelet_apart(&self, url: &str, hidden: &Path) {
        const CONFIG: &str = "/etc/kubernetes/kubelet.yaml";
        self.stop_kubelet();
        let mut config: Value = serde_json::from_slice(&fs::read(KUBELET_CONFIG).unwrap()).unwrap();
        (config["staticPodPath"], config["staticPodURL"]) = ("".into(), url.into());
        fs::write(CONFIG, config.to_string()).and(fs::remove_file(KUBELET_CONFIG)).unwrap();
        let (script, kubelet) = (self.logs.join("apart.sh"), self.programs.join("kubelet"));
        let lines = format!(
            "mount -t tmpfs tmpfs {hidden:?}\nexec {kubelet:?} --config={CONFIG} {KUBELET_FLAGS}"
        );
        fs::write(&script, lines).unwrap();
        let args = format!("--mount --propagation slave sh -e {}", script.display());
        self.kubelet.replace(Some(self.daemon("/usr/bin/unshare", &args)));
    }

    pub fn stop_kubelet(&self) {
        self.kubelet.take().iter_mut().for_each(end);
    }

    /// Every process of the node's: all but the harness and the control plane.
    pub fn node_processes(&self) -> Vec<i32> {
        let own = std::process::id().cast_signed();
        let is_control_plane =
            |pid: i32| self.control_plane.iter().any(|it| it.id().cast_signed() == pid);
        let all =
            crate::procs::all().into_iter().filter(|stat| stat.state != 'Z').map(|stat| stat.pid);
        all.filter(|pid| *pid > own && !is_control_plane(*pid)).collect()
    }

    /// Kills what is left of the node, forgets what a boot forgets, and starts it again.
    pub fn reboot(&self) {
        self.stop_kubelet();
        self.node.stop_containerd(SIGKILL);
        wait_until("every process is dead", || {
            let alive = self.node_processes();
            alive.iter().for_each(|pid| {
                _ = nix::sys::signal::kill(nix::unistd::Pid::from_raw(*pid), SIGKILL)
            });
            alive.is_empty()
        });
        machine::forget_volatile_state(&self.node.home);
        self.node.start_containerd();
        self.node.await_cri();
        self.start_kubelet();
    }

    fn start_api_server(&mut self, control_plane: ControlPlane) {
        machine::write_credentials(KUBECONFIG);
        let etcd = self.daemon("etcd", "--data-dir=/run/etcd --unsafe-no-fsync");
        let mut server = format!(
            "--etcd-servers=http://127.0.0.1:2379 --tls-cert-file={CERT} --tls-private-key-file={KEY}
             --token-auth-file=/etc/kubernetes/tokens --authorization-mode=RBAC --allow-privileged
             --service-account-key-file={KEY} --service-account-signing-key-file={KEY}
             --service-account-issuer=lab --service-cluster-ip-range=10.96.0.0/24
             --advertise-address=10.77.0.1 --kubelet-preferred-address-types=InternalIP
             --feature-gates=MutatingAdmissionPolicy=true,ImageVolume=true
             --runtime-config=admissionregistration.k8s.io/v1beta1=true"
        );
        if control_plane == ControlPlane::ApiServer {
            // These leave work for the controllers, without which no pod would run.
            server += " --disable-admission-plugins=ServiceAccount,TaintNodesByCondition";
        }
        self.control_plane.extend([etcd, self.daemon("kube-apiserver", &server)]);
        self.await_success(&["get", "--raw", "/readyz"]);
    }

    fn start_controllers(&mut self) {
        let client = format!("--kubeconfig={KUBECONFIG} --leader-elect=false --secure-port=0");
        let manager = format!(
            "{client} --service-account-private-key-file={KEY} --root-ca-file={CERT} --flex-volume-plugin-dir=/run/flex"
        );
        self.control_plane.extend([
            self.daemon("kube-controller-manager", &manager),
            self.daemon("kube-scheduler", &client),
        ]);
    }

    fn daemon(&self, name: &str, args: &str) -> Child {
        let log = self.logs.join(Path::new(name).file_name().unwrap());
        let log = File::options().create(true).append(true).open(log).unwrap();
        let mut command = Command::new(self.programs.join(name));
        command
            .args(args.split_whitespace())
            .env_clear()
            .env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin");
        command
            .process_group(0)
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(log)
            .spawn()
            .unwrap()
    }

    #[track_caller]
    fn await_success(&self, args: &[&str]) {
        wait_within(patience(), &format!("kubectl {args:?} succeeds"), || {
            self.kubectl_command(args).output().unwrap().status.success().then_some(())
        });
    }

    /// No pod exists yet, so a kubelet that dies is no fault of ours. Its unit would restart it too.
    fn await_ready_node(&self) {
        const READY: &str = "jsonpath={.items[*].status.conditions[?(@.type=='Ready')].status}";
        wait_within(patience(), "the node is ready", || {
            let ended = self.kubelet.borrow_mut().as_mut().unwrap().try_wait().unwrap();
            if let Some(status) = ended {
                crate::report(&format!("kubelet ended as it started ({status}), and runs again"));
                self.start_kubelet();
            }
            let nodes = self.kubectl_command(&["get", "nodes", "-o", READY]).output().unwrap();
            (nodes.stdout == b"True").then_some(())
        });
    }

    /// Has kubelet remove every pod.
    fn drain(&self) {
        shell(&format!("rm -f {MANIFESTS}/*"));
        if !self.control_plane.is_empty() {
            self.kubectl(&["delete", "deployments,daemonsets,jobs,pods", "--all", "--wait=false"]);
            self.await_object("pods", "are gone", |pods| pods["items"] == json!([]));
        }
        wait_until("no task is left", || {
            run(self.node.ctr().args(["tasks", "ls", "-q"])).is_empty()
        });
        wait_until("kubelet has cleaned up", machine::has_no_pods);
        self.stop_kubelet();
        // kubelet collects stopped sandboxes only once a minute.
        drop(self.node.pods());
    }
}

impl Drop for Cluster<'_> {
    fn drop(&mut self) {
        if thread::panicking() {
            let logs = &self.logs;
            let errors = "grep -sE '^([EF][0-9]|panic|fatal)' kube* | tail -n 8";
            eprintln!("{}", shell(&format!("cd {logs:?}; {errors}")));
            for args in [["events", "--types=Warning"], ["get", "nodes"]] {
                let output = self.kubectl_command(&args).output().unwrap();
                eprintln!("{}", String::from_utf8_lossy(&output.stdout));
            }
        }
        self.stop_kubelet();
        self.control_plane.iter_mut().for_each(end);
    }
}

fn end(daemon: &mut Child) {
    daemon.kill().and_then(|()| daemon.wait()).unwrap();
}
