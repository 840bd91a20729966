//! The two ways to register the shim, and which of them gives pods every feature.

use toml::Value;

use super::containerd::Containerd;
use super::dump::{Dump, HANDLER, has_stock_type, option_names};

pub(super) const FEATURES: &str = "pods with hostUsers: false or recursive read-only mounts";

/// The options of runc's handler that this shim acts on too. It takes the cgroup driver from each
/// container's cgroup path, so `SystemdCgroup` is not among them.
pub(super) const OPTIONS: [&str; 5] =
    ["IoGid", "IoUid", "NoNewKeyring", "NoPivotRoot", "ShimCgroup"];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Form {
    OwnType,
    /// runc's type, with the shim as its `runtime_path`.
    ByPath,
}

impl Form {
    pub fn of(handler: &Value) -> Self {
        if has_stock_type(handler) { Self::ByPath } else { Self::OwnType }
    }
}

/// Why a new handler needs [`Form::ByPath`], if it does.
pub(super) fn reason_for_path(containerd: &Containerd, dump: &Dump) -> Option<String> {
    let version = containerd.version;
    if containerd.hides_features() {
        return Some(format!("containerd {version} otherwise has kubelet refuse {FEATURES}"));
    }
    if !containerd.misreads_options() {
        return None;
    }
    let model = dump.handler(dump.default_handler()).filter(|it| has_stock_type(it))?;
    match option_names(model).into_iter().find(|name| OPTIONS.contains(name)) {
        Some(name) => Some(format!(
            "it takes over the option {name}, with which containerd {version} otherwise fails pods with hostUsers: false"
        )),
        None => (dump.has_systemd_driver() != dump.would_have_systemd_driver()).then(|| {
            "the handlers disagree on SystemdCgroup, and this one must name its own".into()
        }),
    }
}

/// What pods lose through the way that the handler is written, and the cure.
pub(super) fn losses(containerd: &Containerd, dump: &Dump) -> Vec<(String, &'static str)> {
    const BY_PATH: &str = "run `rust-shimctl install --runtime-path`";
    let Some(handler) = dump.handler(HANDLER) else { return Vec::new() };
    let (mut losses, mut options) = (Vec::new(), option_names(handler));
    let names_settings = options.contains(&"ConfigPath");
    options.retain(|name| !["ConfigPath", "SystemdCgroup"].contains(name));
    if Form::of(handler) == Form::ByPath {
        if names_settings {
            let loss = "under runc's type, containerd drops the option ConfigPath".into();
            losses.push((loss, "remove it, and keep the settings in their usual place"));
        }
        return losses;
    }
    if containerd.hides_features() {
        losses.push((format!("kubelet refuses {FEATURES}"), BY_PATH));
    }
    if containerd.misreads_options() && handler.get("options").is_some() {
        let cure = match (names_settings, options.is_empty()) {
            (true, _) => {
                "remove ConfigPath, keep the settings in their usual place, and run `rust-shimctl install`"
            }
            (false, true) => "run `rust-shimctl install`",
            (false, false) => BY_PATH,
        };
        losses.push(("pods with hostUsers: false fail, as the handler has options".into(), cure));
    }
    let options = options.join(", ");
    if !options.is_empty() && containerd.ignores_runtime_path() {
        let loss = format!("containerd 1.6 does not pass these options on: {options}");
        losses.push((loss, "upgrade containerd, or remove them"));
    } else if !options.is_empty() && names_settings {
        let loss = format!("beside ConfigPath, containerd drops these options: {options}");
        losses.push((loss, "remove them, or remove ConfigPath"));
    }
    losses
}
