//! `check`: whether this node can run pods on the shim, with a cure for whatever is amiss.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use runtime_spec::cgroup_path::CgroupPath;
use runtime_spec::hostpath::Pattern;
use toml::Value;

use super::config_file::ConfigFile;
use super::containerd::{self, Containerd, Location, ShimFile};
use super::dump::{self, Dump, HANDLER};
use super::findings::{Findings, Status};
use super::handler::ANNOTATIONS;
use super::running::Running;
use super::{diagnosis, docker, form, ps};
use crate::base::names;
use crate::bootstrap;
use crate::cgroup::Cgroup;

const INSTALL: &str = "run `rust-shimctl install`";

pub(super) fn run(location: &Location) -> Findings {
    let mut found = Findings::default();
    found.judge("kernel", bootstrap::check_kernel(), String::clone, "upgrade the kernel");
    found.cgroups();
    let dump = found.containerd(location);
    match docker::dropped_options() {
        Ok(None) => {}
        Ok(Some(loss)) => found.add(Status::Warning, "docker", loss, "remove them"),
        Err(error) => found.add(Status::Warning, "docker", error.to_string(), "correct it"),
    }
    found.hostpath(dump.as_ref().and_then(Dump::chosen_settings), dump.as_ref());
    found.tasks();
    found
}

impl Findings {
    fn cgroups(&mut self) {
        let root = Cgroup::locate(&CgroupPath::Absolute(PathBuf::new()));
        let version = |root: &Cgroup| format!("{:?}", root.version()).to_lowercase();
        let cure = "mount the cgroup filesystem, as systemd does";
        let Some(root) = self.judge("cgroups", root, version, cure) else { return };
        for name in ["cpu", "memory", "pids"] {
            if matches!(root.has_controller(name), Ok(false)) {
                let detail = format!(
                    "the {name} controller is missing, so a pod with that limit is refused"
                );
                let cure = format!("boot with cgroup_enable={name}");
                self.add(Status::Warning, "cgroups", detail, cure);
            }
        }
    }

    /// Returns its config, if it can load that.
    fn containerd(&mut self, location: &Location) -> Option<Dump> {
        let version = |it: &Containerd| it.version.to_string();
        let cure = "install containerd 1.6 or newer";
        let containerd = self.judge("containerd", location.find(), version, cure)?;

        let load = || Ok((ConfigFile::read(&containerd.config)?, containerd.dump()?));
        let path = |_: &_| containerd.config.display().to_string();
        let cure = "correct it before containerd is restarted";
        let Some((main, dump)) = self.judge("config", load(), path, cure) else {
            self.binary(&containerd, None);
            return None;
        };
        let handler = self.handler(&containerd, &main, &dump);
        self.copied_handlers(&dump);
        self.running(&containerd, &main, &dump, handler.is_some());
        self.binary(&containerd, handler);
        Some(dump)
    }

    fn handler<'a>(
        &mut self,
        containerd: &Containerd,
        main: &ConfigFile,
        dump: &'a Dump,
    ) -> Option<&'a Value> {
        let default = dump.default_handler();
        if dump.disables_cri() && !diagnosis::is_running("kubelet") {
            self.pass(
                "handler",
                "none is needed, as CRI is disabled: Docker and ctr name the runtime".into(),
            );
            return None;
        } else if dump.disables_cri() {
            self.add(Status::Fault, "config", "CRI is disabled", "take it out of disabled_plugins");
        } else if dump.handler(default).is_none() {
            let detail =
                format!("the default handler {default:?} is not defined, so CRI cannot load");
            self.add(
                Status::Fault,
                "config",
                detail,
                "define it; on containerd 1.x, a drop-in replaces CRI's whole table",
            );
        }
        let drop_ins = main.imported_drop_ins();
        for file in drop_ins.iter().filter_map(|path| ConfigFile::read(path).ok()) {
            if file.original.is_some()
                && containerd.misreads_drop_in(file.version(), main.version())
            {
                let detail = format!(
                    "{:?} has version {} and the main file {}, which loses settings",
                    file.path,
                    file.version(),
                    main.version()
                );
                self.add(Status::Fault, "config", detail, INSTALL);
            }
        }
        let Some(handler) = dump.our_handler() else {
            let cure = format!("{INSTALL}, and then `{}`", containerd.restart_command());
            self.add(
                Status::Fault,
                "handler",
                format!("containerd has no handler {HANDLER:?} for this shim"),
                cure,
            );
            return None;
        };
        let role = if default == HANDLER {
            "the default"
        } else {
            "chosen by RuntimeClass; static pods do not use it"
        };
        self.pass("handler", format!("{HANDLER}, {role}"));

        let passed = handler.get("pod_annotations").and_then(Value::as_array).into_iter().flatten();
        let passed: Vec<_> = passed
            .filter_map(|glob| Pattern::try_from(format!("/{}", glob.as_str()?)).ok())
            .collect();
        for name in ANNOTATIONS {
            if !passed.iter().any(|glob| glob.matches(&Path::new("/").join(name))) {
                self.add(
                    Status::Warning,
                    "handler",
                    format!("pod_annotations does not pass {name} on"),
                    INSTALL,
                );
            }
        }
        for (loss, cure) in form::losses(containerd, dump) {
            self.add(Status::Warning, "handler", loss, cure);
        }
        Some(handler)
    }

    /// `nvidia-ctk` makes its handler from a copy of the default one.
    fn copied_handlers(&mut self, dump: &Dump) {
        for (name, handler) in dump.handler_table().into_iter().flatten() {
            let program = dump::option(handler, "BinaryName").and_then(Value::as_str);
            let is_other = |program: &&str| !dump::is_plain_runtime(program);
            if let Some(program) = program.filter(is_other).filter(|_| dump::is_ours(handler)) {
                let detail = format!(
                    "the handler {name:?} uses this shim with BinaryName {program:?}, so its pods are refused"
                );
                let cure = "give it runc's runtime_type and no runtime_path, or give pods their GPUs through CDI";
                self.add(Status::Fault, "handler", detail, cure);
            }
        }
    }

    fn running(
        &mut self,
        containerd: &Containerd,
        main: &ConfigFile,
        dump: &Dump,
        has_handler: bool,
    ) {
        let (socket, restart) =
            (containerd.socket(dump), format!("run `{}`", containerd.restart_command()));
        let ask = || {
            let running = Running::ask(&socket)?;
            if has_handler {
                running.agrees_with(dump)?;
            }
            Ok(running)
        };
        let answers = |_: &_| format!("containerd answers on {}", socket.display());
        let cure = if nix::unistd::geteuid().is_root() { &restart } else { "run this as root" };
        let Some(running) = self.judge("running", ask(), answers, cure) else { return };
        let searches = |shim: &Path| {
            running
                .path
                .as_ref()
                .is_none_or(|path| env::split_paths(path).any(|it| shim.parent() == Some(&it)))
        };
        if has_handler
            && let Some(ShimFile { path: shim, is_found: false }) =
                containerd.shim_for(dump.handler(HANDLER))
            && !searches(&shim)
        {
            self.add(
                Status::Fault,
                "running",
                format!("{shim:?} is not on its PATH"),
                "move it to /usr/local/bin",
            );
        }
        let files = main.imported_drop_ins().into_iter().chain([main.path.clone()]);
        let changed = files.filter_map(|path| path.metadata().ok()?.modified().ok()).max();
        if running.started.is_some() && changed > running.started {
            self.add(
                Status::Warning,
                "running",
                "its config has changed since it started",
                restart,
            );
        }
    }

    fn binary(&mut self, containerd: &Containerd, handler: Option<&Value>) {
        let cure = format!("install {} {} in /usr/local/bin", names::BINARY, names::VERSION);
        let Some(ShimFile { path: shim, is_found }) = containerd.shim_for(handler) else {
            return self.add(
                Status::Fault,
                "binary",
                format!("{} is not on the PATH", names::BINARY),
                cure,
            );
        };
        let said = containerd::output(Command::new(&shim).arg("-v"));
        let Some(said) = self.judge("binary", said, |_| shim.display().to_string(), &cure) else {
            return;
        };
        if !said.split_whitespace().any(|word| word == names::VERSION) {
            self.add(
                Status::Warning,
                "binary",
                format!("it is another release: {}", said.trim()),
                &cure,
            );
        }
        if !is_found && handler.is_some() {
            self.add(
                Status::Warning,
                "binary",
                "it is not on the PATH that systemd gives containerd",
                &cure,
            );
        }
        if containerd::others_may_write(&shim) {
            self.add(
                Status::Fault,
                "binary",
                "it runs as root, and others may write it",
                "give it to root, with mode 755",
            );
        }
    }

    fn tasks(&mut self) {
        let listed = match ps::run() {
            Ok(listed) => listed,
            Err(error) => {
                return self.add(Status::Warning, "tasks", error.to_string(), "run this as root");
            }
        };
        let stuck = listed.tasks.iter().filter(|task| task.stuck.is_some()).count();
        let cure = "`rust-shimctl ps` says why";
        match stuck + listed.unreadable.len() {
            0 => self.pass("tasks", format!("{}, none stuck", listed.tasks.len())),
            count => self.add(Status::Fault, "tasks", format!("{count} stuck"), cure),
        }
    }
}
