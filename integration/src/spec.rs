//! An OCI config, edited as JSON so that a test can also write a wrong one.

use std::path::Path;

use serde_json::{Value, json};

#[derive(Clone)]
pub struct Spec(pub Value);

impl Spec {
    /// What containerd gives an ordinary container.
    pub fn new(args: &[&str]) -> Self {
        let capabilities = [
            "CHOWN",
            "DAC_OVERRIDE",
            "FSETID",
            "FOWNER",
            "MKNOD",
            "NET_RAW",
            "SETGID",
            "SETUID",
            "SETFCAP",
            "SETPCAP",
            "NET_BIND_SERVICE",
            "SYS_CHROOT",
            "KILL",
            "AUDIT_WRITE",
        ];
        let namespaces =
            ["pid", "ipc", "uts", "mount", "network"].map(|kind| json!({"type": kind}));
        Self(json!({
            "ociVersion": "1.1.0",
            "process": {"args": args, "env": ["PATH=/bin"], "cwd": "/", "user": {"uid": 0, "gid": 0}},
            "root": {"path": "rootfs"},
            "linux": {
                "namespaces": namespaces,
                "resources": {"devices": [{"allow": false, "access": "rwm"}]},
                "maskedPaths": ["/proc/acpi", "/proc/kcore", "/proc/keys", "/proc/timer_list", "/sys/firmware"],
                "readonlyPaths": ["/proc/bus", "/proc/fs", "/proc/irq", "/proc/sys", "/proc/sysrq-trigger"],
            },
        }))
        .capabilities(&capabilities)
        .mount("proc", "/proc", "nosuid noexec nodev")
        .mount("tmpfs", "/dev", "nosuid strictatime mode=755 size=65536k")
        .mount("devpts", "/dev/pts", "nosuid noexec newinstance ptmxmode=0666 mode=0620 gid=5")
        .mount("tmpfs", "/dev/shm", "nosuid noexec nodev mode=1777 size=65536k")
        .mount("mqueue", "/dev/mqueue", "nosuid noexec nodev")
        .mount("sysfs", "/sys", "nosuid noexec nodev ro")
    }

    pub fn shell(script: &str) -> Self {
        Self::new(&["sh", "-c", script])
    }

    /// A container that waits until it is told to stop.
    pub fn idle() -> Self {
        Self::new(&["payload", "pause"])
    }

    /// Sets the member at a path such as `process.user.uid`, making the objects on the way.
    pub fn set(mut self, path: &str, value: impl Into<Value>) -> Self {
        *self.at(path) = value.into();
        self
    }

    pub fn push(mut self, path: &str, value: impl Into<Value>) -> Self {
        match self.at(path) {
            Value::Array(items) => items.push(value.into()),
            absent => *absent = json!([value.into()]),
        }
        self
    }

    /// Names are without their `CAP_`.
    pub fn capabilities(self, names: &[&str]) -> Self {
        let names: Vec<_> = names.iter().map(|name| format!("CAP_{name}")).collect();
        self.set(
            "process.capabilities",
            json!({"bounding": names, "effective": names, "permitted": names}),
        )
    }

    pub fn add_capability(self, name: &str) -> Self {
        let sets = ["bounding", "effective", "permitted"];
        sets.iter().fold(self, |spec, set| {
            spec.push(&format!("process.capabilities.{set}"), format!("CAP_{name}"))
        })
    }

    pub fn mount(self, kind: &str, destination: &str, options: &str) -> Self {
        self.push("mounts", mount(kind, Path::new(kind), destination, options))
    }

    pub fn bind(self, source: impl AsRef<Path>, destination: &str, options: &str) -> Self {
        self.push("mounts", mount("bind", source.as_ref(), destination, options))
    }

    /// Removes the mounts at `destination` and below.
    pub fn unmount(mut self, destination: &str) -> Self {
        let is_below = |mount: &Value| {
            Path::new(mount["destination"].as_str().unwrap()).starts_with(destination)
        };
        self.at("mounts").as_array_mut().unwrap().retain(|mount| !is_below(mount));
        self
    }

    /// Shares the host's namespace of that kind.
    pub fn host_namespace(mut self, kind: &str) -> Self {
        self.at("linux.namespaces").as_array_mut().unwrap().retain(|entry| entry["type"] != kind);
        self
    }

    pub fn new_namespace(self, kind: &str) -> Self {
        self.host_namespace(kind).push("linux.namespaces", json!({"type": kind}))
    }

    pub fn join_namespace(self, kind: &str, pid: i32) -> Self {
        let file = kind.replace("network", "net").replace("mount", "mnt");
        let entry = json!({"type": kind, "path": format!("/proc/{pid}/ns/{file}")});
        self.host_namespace(kind).push("linux.namespaces", entry)
    }

    /// A new user namespace whose root is `host_id`.
    pub fn user_namespace(self, host_id: u32) -> Self {
        let map = json!([{"containerID": 0, "hostID": host_id, "size": 65536}]);
        self.new_namespace("user")
            .set("linux.uidMappings", map.clone())
            .set("linux.gidMappings", map)
    }

    /// The spec's process with other arguments, as clients make one for an exec.
    pub fn exec(&self, args: &[&str]) -> Value {
        self.clone().set("process.args", args).0["process"].take()
    }

    fn at(&mut self, path: &str) -> &mut Value {
        path.split('.').fold(&mut self.0, |value, key| &mut value[key])
    }
}

fn mount(kind: &str, source: &Path, destination: &str, options: &str) -> Value {
    let options: Vec<_> = options.split_whitespace().collect();
    json!({"type": kind, "source": source, "destination": destination, "options": options})
}
