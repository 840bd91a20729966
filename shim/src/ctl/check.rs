//! `check`: whether this node can run pods on the shim, with a cure for whatever is amiss.

use std::path::{Path, PathBuf};
use std::process::Command;

use runtime_spec::cgroup_path::CgroupPath;
use runtime_spec::hostpath::Pattern;
use serde::Serialize;
use toml::Value;

use super::config_file::ConfigFile;
use super::containerd::{self, Containerd, Dump, HANDLER, Location, STOCK_RUNTIME, text};
use super::handler::{ANNOTATIONS, imported_drop_ins};
use super::install::FEATURES;
use super::{Report, ps, table};
use crate::cgroup::Cgroup;
use crate::error::Result;
use crate::{bootstrap, names, settings};

const INSTALL: &str = "run `rust-shimctl install`";

#[derive(Default, Serialize)]
pub(super) struct Findings {
    findings: Vec<Finding>,
}

#[derive(Serialize)]
struct Finding {
    subject: &'static str,
    status: Status,
    detail: String,
    cure: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    Ok,
    Warning,
    Fault,
}

pub(super) fn run(location: &Location) -> Findings {
    let mut found = Findings::default();
    found.judge(
        "kernel",
        bootstrap::check_kernel().map(|release| ((), release)),
        "upgrade the kernel",
    );
    found.cgroups();
    let containerd =
        location.find().map(|it| (it.version.to_string(), it)).map(|(version, it)| (it, version));
    let mut chosen_settings = None;
    if let Some(containerd) =
        found.judge("containerd", containerd, "install containerd 1.6 or newer")
    {
        let dump =
            ConfigFile::read(&containerd.config).and_then(|main| Ok((main, containerd.dump()?)));
        let dump = dump.map(|loaded| (loaded, containerd.config.display().to_string()));
        let loaded = found.judge("config", dump, "correct it before containerd is restarted");
        let handler =
            loaded.as_ref().and_then(|(main, dump)| found.handler(&containerd, main, dump));
        found.binary(&containerd, handler);
        // Under runc's type, containerd drops the option.
        let handler = handler.filter(|handler| text(handler, "runtime_type") != STOCK_RUNTIME);
        let options = handler.and_then(|handler| handler.get("options"));
        chosen_settings =
            options.map(|it| PathBuf::from(text(it, "ConfigPath"))).filter(|it| it.is_absolute());
    }
    found.settings(chosen_settings.as_deref());
    found.tasks();
    found
}

impl Findings {
    fn cgroups(&mut self) {
        let cgroup = Cgroup::locate(&CgroupPath::Absolute(PathBuf::new()));
        let cgroup = cgroup.map(|root| (format!("{:?}", root.version()).to_lowercase(), root));
        let cure = "mount the cgroup filesystem, as systemd does";
        let Some(root) = self.judge("cgroups", cgroup.map(|(name, root)| (root, name)), cure)
        else {
            return;
        };
        for controller in
            ["cpu", "memory", "pids"].into_iter().filter(|name| !root.has_controller(name))
        {
            let cure = format!("boot with cgroup_enable={controller}");
            self.add(
                Status::Warning,
                "cgroups",
                format!(
                    "the {controller} controller is missing, so a pod with that limit is refused"
                ),
                cure,
            );
        }
    }

    fn handler<'a>(
        &mut self,
        containerd: &Containerd,
        main: &ConfigFile,
        dump: &'a Dump,
    ) -> Option<&'a Value> {
        let default = dump.default_handler();
        if dump.disables_cri() {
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
        let drop_ins = imported_drop_ins(main);
        for file in drop_ins.iter().filter_map(|path| ConfigFile::read(path).ok()) {
            if file.original.is_some() && file.version() != main.version() {
                let detail = format!(
                    "{:?} has version {} and the main file {}, which loses settings",
                    file.path,
                    file.version(),
                    main.version()
                );
                self.add(Status::Fault, "config", detail, INSTALL);
            }
        }
        let Some(handler) = dump.handler(HANDLER).filter(|handler| containerd::is_ours(handler))
        else {
            self.add(
                Status::Fault,
                "handler",
                format!("containerd has no handler {HANDLER:?} for this shim"),
                INSTALL,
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
        if containerd.hides_features() && text(handler, "runtime_type") != STOCK_RUNTIME {
            self.add(
                Status::Warning,
                "handler",
                format!("kubelet refuses {FEATURES}"),
                "if you need them, run `rust-shimctl install --runtime-path`",
            );
        }
        let changed = drop_ins
            .iter()
            .chain([&main.path])
            .filter_map(|path| path.metadata().ok()?.modified().ok());
        match containerd.started() {
            None => self.add(
                Status::Warning,
                "containerd",
                "it is not running with this config",
                "run `systemctl start containerd`",
            ),
            Some(start) if changed.max() > Some(start) => {
                self.add(
                    Status::Warning,
                    "containerd",
                    "its config has changed since it started",
                    "run `systemctl restart containerd`",
                );
            }
            Some(_) => {}
        }
        Some(handler)
    }

    fn binary(&mut self, containerd: &Containerd, handler: Option<&Value>) {
        let cure = format!("install {} {} in /usr/local/bin", names::BINARY, names::VERSION);
        let named = handler.map(|handler| text(handler, "runtime_path"));
        let named = named.filter(|path| !path.is_empty() && !containerd.ignores_runtime_path());
        let Some((shim, is_found)) =
            named.map(|path| (path.into(), true)).or_else(|| containerd.find_shim())
        else {
            return self.add(
                Status::Fault,
                "binary",
                format!("{} is not on the PATH", names::BINARY),
                cure,
            );
        };
        let said = containerd::output(Command::new(&shim).arg("-v"));
        let Some(said) =
            self.judge("binary", said.map(|said| (said, shim.display().to_string())), &cure)
        else {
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

    fn settings(&mut self, chosen: Option<&Path>) {
        let path = chosen.unwrap_or(Path::new(names::SETTINGS));
        let read = settings::read(chosen).map(|settings| {
            let source =
                if path.exists() { path.display().to_string() } else { "the defaults".into() };
            let mode = format!("{:?}", settings.hostpath.missing).to_lowercase();
            ((), format!("{source}: missing = {mode:?}, {} rule(s)", settings.hostpath.rules.len()))
        });
        self.judge("settings", read, "correct it; until then, no container starts");
        if chosen.is_some_and(|path| !path.exists()) {
            self.add(
                Status::Warning,
                "settings",
                format!("ConfigPath {path:?} does not exist"),
                "create it, or remove the option",
            );
        }
    }

    fn tasks(&mut self) {
        match ps::run() {
            Ok(listed) => match listed.tasks.iter().filter(|task| task.stuck.is_some()).count()
                + listed.unreadable.len()
            {
                0 => self.pass("tasks", format!("{}, none stuck", listed.tasks.len())),
                stuck => self.add(
                    Status::Warning,
                    "tasks",
                    format!("{stuck} stuck"),
                    "`rust-shimctl ps` says why",
                ),
            },
            Err(error) => self.add(Status::Warning, "tasks", error.to_string(), "run this as root"),
        }
    }

    /// `result` holds what was found, and how to say so.
    fn judge<T>(
        &mut self,
        subject: &'static str,
        result: Result<(T, String)>,
        cure: &str,
    ) -> Option<T> {
        let result =
            result.inspect_err(|error| self.add(Status::Fault, subject, error.to_string(), cure));
        let (value, detail) = result.ok()?;
        self.pass(subject, detail);
        Some(value)
    }

    fn pass(&mut self, subject: &'static str, detail: String) {
        self.findings.push(Finding { subject, status: Status::Ok, detail, cure: None });
    }

    fn add(
        &mut self,
        status: Status,
        subject: &'static str,
        detail: impl Into<String>,
        cure: impl Into<String>,
    ) {
        self.findings.push(Finding {
            subject,
            status,
            detail: detail.into(),
            cure: Some(cure.into()),
        });
    }
}

impl Report for Findings {
    fn text(&self) -> String {
        let rows = self.findings.iter().flat_map(|Finding { subject, status, detail, cure }| {
            let first =
                [format!("{status:?}").to_lowercase(), (*subject).to_owned(), detail.clone()];
            [first].into_iter().chain(
                cure.iter().map(|cure| [String::new(), String::new(), format!("cure: {cure}")]),
            )
        });
        table::render(["STATUS", "SUBJECT", "FINDING"], rows)
    }

    fn needs_attention(&self) -> bool {
        self.findings.iter().any(|finding| finding.status == Status::Fault)
    }
}
