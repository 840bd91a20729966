//! One containerd, with the shim on its PATH and, unless asked for, no runc.

use std::cell::Cell;
use std::env;
use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{OpenOptionsExt, symlink};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use containerd_client::services::v1::version_client::VersionClient;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::runtime::Runtime;
use tonic::transport::Channel;

use crate::{PATIENCE, Value, config, image, run, wait_for, wait_until};

pub const RUNTIME: &str = "io.containerd.rust.v2";
pub const STOCK_RUNTIME: &str = "io.containerd.runc.v2";
pub const NAMESPACE: &str = "k8s.io";
pub const SOCKET: &str = "/run/containerd/containerd.sock";
pub const SETTINGS: &str = "/etc/containerd-shim-rust/config.toml";
pub const HOME: &str = "/run/lab";

pub struct Setup {
    /// An unpacked containerd package.
    pub containerd: PathBuf,
    /// A directory with runc, for comparisons.
    pub runc: Option<PathBuf>,
    pub crun: Option<PathBuf>,
    /// Whether containers get systemd scopes.
    pub systemd: bool,
}

impl Setup {
    pub fn from_env() -> Self {
        Self {
            containerd: env::var_os("LAB_CONTAINERD").expect("LAB_CONTAINERD is set").into(),
            runc: env::var_os("LAB_RUNC").map(PathBuf::from),
            crun: env::var_os("LAB_CRUN").map(PathBuf::from),
            systemd: env::var_os("LAB_SYSTEMD").is_some(),
        }
    }
}

pub struct Node {
    pub setup: Setup,
    pub(crate) home: PathBuf,
    runtime: Runtime,
    daemon: Mutex<Option<Child>>,
    /// It reconnects by itself.
    channel: OnceLock<Channel>,
    image_imported: OnceLock<()>,
}

/// One of the programs that `make` has built.
pub fn program(name: &str) -> PathBuf {
    Path::new(&env::var_os("LAB_BIN").expect("LAB_BIN is set")).join(name)
}

impl Node {
    pub fn start(setup: Setup) -> Self {
        assert!(env::var_os("LAB_ISOLATED").is_some(), "a node only runs in isolation");
        let home = Path::new(HOME).join(unique("node"));
        fs::create_dir_all(home.join("cni")).unwrap();
        fs::create_dir_all(home.join("bin")).unwrap();
        let shim = "containerd-shim-rust-v2";
        fs::copy(program(shim), home.join("bin").join(shim)).unwrap();
        symlink("/usr/sbin/apparmor_parser", home.join("bin/apparmor_parser")).unwrap();
        // Off the PATH: only a container that names it gets it.
        if let Some(runc) = &setup.runc {
            symlink(runc.join("runc"), home.join("runc")).unwrap();
        }
        image::build_tree(&home.join("image/tree"));
        fs::write(home.join("cni/10-pods.conflist"), config::NETWORK).unwrap();
        fs::write(home.join("config.toml"), config::with_handlers(&home, setup.crun.as_deref()))
            .unwrap();

        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build();
        let node = Self {
            setup,
            home,
            runtime: runtime.unwrap(),
            daemon: Mutex::new(None),
            channel: OnceLock::new(),
            image_imported: OnceLock::new(),
        };
        // In the guest, an earlier run's containerd may still be answering there.
        let _ = fs::remove_file(SOCKET);
        node.start_containerd();
        node
    }

    pub fn start_containerd(&self) {
        self.start_daemon(Command::new(self.containerd()).process_group(0).stdin(Stdio::null()));
    }

    /// As the leader of a session with a terminal, whose master is returned.
    pub fn start_containerd_on_a_terminal(&self) -> OwnedFd {
        let (master, path) = crate::streams::new_terminal();
        let terminal = File::options().read(true).custom_flags(libc::O_NOCTTY).open(path).unwrap();
        self.start_daemon(
            Command::new("/usr/bin/setsid").arg("--ctty").arg(self.containerd()).stdin(terminal),
        );
        master
    }

    fn start_daemon(&self, command: &mut Command) {
        let log = File::options()
            .create(true)
            .append(true)
            .open(self.home.join("containerd.log"))
            .unwrap();
        let child = command
            .arg("--config")
            .arg(self.config_file())
            .env_clear()
            .env("PATH", self.home.join("bin"))
            .env("TMPDIR", HOME)
            .current_dir("/")
            .stdout(log.try_clone().unwrap())
            .stderr(log)
            .spawn();
        *self.daemon.lock().unwrap() = Some(child.unwrap());
        let connect = || self.block_on(containerd_client::connect(SOCKET)).ok();
        self.channel.get_or_init(|| wait_for("containerd listens", connect));
        wait_for("containerd answers", || {
            self.block_on(VersionClient::new(self.channel()).version(())).ok()
        });
    }

    /// With `None`, it only waits for containerd to end.
    pub fn stop_containerd(&self, signal: impl Into<Option<Signal>>) {
        let child = self.daemon.lock().unwrap().take();
        if let Some(mut child) = child {
            kill(Pid::from_raw(child.id().cast_signed()), signal).unwrap();
            child.wait().unwrap();
        }
    }

    pub fn restart_containerd(&self, signal: Signal) {
        self.stop_containerd(signal);
        self.start_containerd();
    }

    pub fn containerd(&self) -> PathBuf {
        self.setup.containerd.join("usr/bin/containerd")
    }

    pub fn config_file(&self) -> PathBuf {
        self.home.join("config.toml")
    }

    pub fn containerd_pid(&self) -> Option<i32> {
        self.daemon.lock().unwrap().as_ref().map(|child| child.id().cast_signed())
    }

    /// Writes the shim's own settings, for the rest of the test.
    pub fn configure(&self, settings: impl AsRef<[u8]>) {
        fs::create_dir_all(Path::new(SETTINGS).parent().unwrap()).unwrap();
        fs::write(SETTINGS, settings).unwrap();
    }

    /// Replaces the shim by rename, as a package manager does.
    pub fn install_shim(&self, binary: &Path) {
        let draft = self.shim().with_extension("new");
        fs::copy(binary, &draft).and_then(|_| fs::rename(&draft, self.shim())).unwrap();
    }

    /// Where CRI keeps a directory for each container.
    pub fn cri_state(&self) -> PathBuf {
        self.home.join("state/io.containerd.grpc.v1.cri/containers")
    }

    /// Such as `2.1`.
    pub fn version(&self) -> String {
        let full = self
            .block_on(VersionClient::new(self.channel()).version(()))
            .unwrap()
            .into_inner()
            .version;
        full.trim_start_matches('v').split('.').take(2).collect::<Vec<_>>().join(".")
    }

    /// containerd's log, which includes the shims'.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.home.join("containerd.log")).unwrap()).into_owned()
    }

    /// So that a test does not find there what an earlier one has caused.
    pub(crate) fn clear_log(&self) {
        fs::write(self.home.join("containerd.log"), "").unwrap();
    }

    #[track_caller]
    pub fn wait_for_log(&self, text: &str) {
        wait_until(&format!("the log has {text:?}"), || self.log().contains(text));
    }

    pub fn ctr(&self) -> Command {
        let mut command = Command::new(self.setup.containerd.join("usr/bin/ctr"));
        command.args(["--namespace", NAMESPACE]).env_remove("CONTAINERD_ADDRESS");
        command
    }

    /// `rust-shimctl`, which finds this node's shim and containerd.
    pub fn ctl(&self, args: &[&str]) -> Command {
        let path = env::join_paths([self.home.join("bin"), self.setup.containerd.join("usr/bin")]);
        let mut command = Command::new(program("rust-shimctl"));
        command.env("PATH", path.unwrap()).args(args);
        if matches!(args.first(), Some(&("install" | "uninstall" | "check" | "upgrade"))) {
            command.arg("--containerd-config").arg(self.config_file());
        }
        command
    }

    /// The rows of `rust-shimctl ps`.
    #[track_caller]
    pub fn listed_tasks(&self) -> Vec<Value> {
        let listed: Value = run(&mut self.ctl(&["ps", "--json"])).parse().unwrap();
        listed["tasks"].as_array().unwrap().clone()
    }

    /// Makes [`crate::IMAGE`] available to `ctr` and CRI.
    pub fn import_image(&self) {
        self.image_imported.get_or_init(|| self.import_image_as(image::IMAGE));
    }

    pub fn import_image_as(&self, name: &str) {
        let archive = image::archive(&self.tree(), &self.scratch(), name);
        run(self.ctr().args(["images", "import"]).arg(archive));
    }

    /// The image's files, unpacked.
    pub fn tree(&self) -> PathBuf {
        self.home.join("image/tree")
    }

    /// The installed shim.
    pub fn shim(&self) -> PathBuf {
        self.home.join("bin/containerd-shim-rust-v2")
    }

    /// The runc to compare with, if there is one.
    pub fn runc(&self) -> Option<PathBuf> {
        self.setup.runc.as_ref().map(|_| self.home.join("runc"))
    }

    /// A new, empty directory.
    pub fn scratch(&self) -> PathBuf {
        let directory = self.home.join(unique("scratch"));
        fs::create_dir(&directory).unwrap();
        directory
    }

    pub fn bundle(&self, id: &str) -> PathBuf {
        self.bundles().join(id)
    }

    pub fn bundles(&self) -> PathBuf {
        self.home.join("state/io.containerd.runtime.v2.task").join(NAMESPACE)
    }

    pub fn is_cgroup_v2(&self) -> bool {
        Path::new("/sys/fs/cgroup/cgroup.controllers").exists()
    }

    pub fn channel(&self) -> Channel {
        self.channel.get().unwrap().clone()
    }

    pub fn block_on<T>(&self, future: impl Future<Output = T>) -> T {
        let limited = async { tokio::time::timeout(PATIENCE * 2, future).await };
        self.runtime.block_on(limited).expect("the call returns")
    }

    pub(crate) fn spawn(&self, future: impl Future<Output = ()> + Send + 'static) {
        self.runtime.spawn(future);
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = self.log();
            let mut notable: Vec<_> =
                log.lines().filter(|line| !line.contains("level=info")).collect();
            // A call that is tried again and again would crowd out its cause.
            notable.dedup_by_key(|line| line.split_once(" level=").map_or(*line, |parts| parts.1));
            eprintln!(
                "containerd's log ends:\n{}",
                notable[notable.len().saturating_sub(15)..].join("\n")
            );
        }
        self.daemon.clear_poison();
        self.stop_containerd(Signal::SIGKILL);
    }
}

thread_local!(static DEADLINE: Cell<Option<Duration>> = const { Cell::new(None) });

/// Has each call to containerd that `calls` makes cancelled after `limit`.
pub fn cancel_after<T>(limit: Duration, calls: impl FnOnce() -> T) -> T {
    DEADLINE.set(Some(limit));
    let result = calls();
    DEADLINE.set(None);
    result
}

/// Wraps a message for containerd's API.
pub fn request<T>(message: T) -> tonic::Request<T> {
    let mut request = tonic::Request::new(message);
    request.metadata_mut().insert("containerd-namespace", NAMESPACE.parse().unwrap());
    DEADLINE.get().into_iter().for_each(|limit| request.set_timeout(limit));
    request
}

pub fn unique(prefix: &str) -> String {
    static COUNT: AtomicU32 = AtomicU32::new(0);
    format!("{prefix}{}-{}", std::process::id(), COUNT.fetch_add(1, Ordering::Relaxed))
}
