//! What `check` finds about the settings, and about each layer of the hostPath promise.

use std::path::Path;

use runtime_spec::hostpath::{Policy, usual};

use super::dump::{Dump, HANDLER};
use super::findings::{Findings, Status};
use crate::base::error::Result;
use crate::child::Helper;
use crate::cleanup::record::RecordFile;
use crate::hostpath::cri::Cri;
use crate::hostpath::{NO_WINDOW, static_pods};
use crate::node::settings;

impl Findings {
    /// `chosen` is the runtime option `ConfigPath`.
    pub fn hostpath(&mut self, chosen: Option<&Path>, dump: Option<&Dump>) {
        let Some(policy) = self.settings(chosen) else { return };
        for (users, paths) in usual::DIRECTORIES {
            self.pass("made if missing", format!("for {users}: {}", paths.join(" ")));
        }
        let Some(dump) = dump else { return };
        self.static_pods(&policy, dump.default_handler() == HANDLER);
        if policy.undoes() && !shows_windows(dump) {
            let cure =
                "keep containerd's root on a filesystem with birth times, and set trust_annotation";
            self.add(Status::Warning, "hostpath", NO_WINDOW, cure);
        }
    }

    fn settings(&mut self, chosen: Option<&Path>) -> Option<Policy> {
        if let Some(path) = chosen.filter(|path| !path.exists()) {
            let detail = format!("ConfigPath {path:?} does not exist");
            self.add(Status::Warning, "settings", detail, "create it, or remove the option");
        }
        let describe = |policy: &Policy| {
            let files = settings::paths(chosen).into_iter().filter(|path| path.exists());
            let files: Vec<_> = files.map(|path| path.to_string_lossy()).collect();
            let source = if files.is_empty() { "the defaults".into() } else { files.join(", ") };
            let Policy { missing, rules, trust_annotation, .. } = policy;
            let mode = format!("{missing:?}").to_lowercase();
            let trust = if *trust_annotation { ", the annotation is trusted" } else { "" };
            format!("{source}: missing = {mode:?}, {} rule(s){trust}", rules.len())
        };
        let policy = settings::read(chosen).map(|settings| settings.hostpath);
        self.judge("settings", policy, describe, "correct it; until then, no container starts")
    }

    fn static_pods(&mut self, policy: &Policy, is_default: bool) {
        const SUBJECT: &str = "static pods";
        let mut complain = |detail: String, cure: &str| match is_default {
            true => self.add(Status::Warning, SUBJECT, detail, cure),
            false => self.pass(SUBJECT, format!("{detail}; they do not use this handler")),
        };
        let (config, sources) = match static_pods::sources(policy) {
            Ok(found) => found,
            Err(error) => {
                return complain(error.to_string(), "name it with kubelet_config, in the settings");
            }
        };
        let mut found = Vec::new();
        for source in &sources {
            let survey = || -> Result<(usize, Vec<String>)> {
                let read = source.read()?;
                let pods = read.pods.iter().filter(|it| it.kind == "Pod").count();
                Ok((pods, read.faults.iter().map(ToString::to_string).collect()))
            };
            let helper = Helper::new(c"shim:manifest").call(survey);
            match helper
                .and_then(|it| it.answer_blocking::<(usize, Vec<String>)>(static_pods::TIMEOUT))
            {
                Ok((pods, faults)) => {
                    found.push(format!("{source}, from {config:?}: {pods} manifest(s)"));
                    for fault in faults {
                        complain(fault, "correct it, or move it away");
                    }
                }
                Err(error) => complain(
                    error.to_string(),
                    "correct it, or their hostPaths are not checked ahead",
                ),
            }
        }
        if sources.is_empty() {
            found.push(format!("{config:?} names no source of them"));
        }
        for detail in found {
            self.pass(SUBJECT, detail);
        }
    }
}

/// Going by containerd's filesystems, and by the containers that CRI has created.
fn shows_windows(dump: &Dump) -> bool {
    let keeps_births = |key| {
        let nearest = Path::new(dump.text(key)).ancestors().find_map(|path| path.metadata().ok());
        nearest.is_some_and(|directory| directory.created().is_ok())
    };
    let records = RecordFile::all().into_iter().flatten().filter_map(|file| file.load().ok()?);
    let mut members = records.filter(|record| record.container.is_some() && record.bundle.exists());
    ["root", "state"].into_iter().any(keeps_births)
        && members.all(|it| {
            Cri::around(&it.bundle).is_some_and(|cri| cri.window(it.id.as_ref()).is_some())
        })
}
