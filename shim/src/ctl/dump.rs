//! What containerd makes of its config, as `containerd config dump` prints it.

use std::collections::BTreeMap;
use std::path::Path;

use toml::{Table, Value};

use crate::base::error::{Error, Result};
use crate::base::names;
use crate::cgroup::systemd;

pub(super) const HANDLER: &str = "rust";
pub(super) const STOCK_RUNTIME: &str = "io.containerd.runc.v2";
/// CRI's table in config version 2, and from version 3 on.
pub(super) const CRI_IN_V2: &str = "io.containerd.grpc.v1.cri";
pub(super) const CRI_IN_V3: &str = "io.containerd.cri.v1.runtime";
pub(super) const CRI_TABLES: [&str; 2] = [CRI_IN_V2, CRI_IN_V3];

/// The config after imports, migrations and defaults.
pub(super) struct Dump(Table);

impl Dump {
    pub fn parse(text: &str) -> Result<Self> {
        text.parse::<Table>().map(Self).map_err(|error| Error::failed(error.message()))
    }

    pub fn disables_cri(&self) -> bool {
        let is_cri = |name: &str| name == "cri" || CRI_TABLES.contains(&name);
        self.list("disabled_plugins").any(is_cri)
    }

    pub fn address(&self) -> Option<&str> {
        // Config version 4 has made a plugin of it.
        let tables = [
            self.0.get("plugins").and_then(|it| it.get("io.containerd.server.v1.grpc")),
            self.0.get("grpc"),
        ];
        tables.into_iter().flatten().map(|table| text(table, "address")).find(|it| !it.is_empty())
    }

    /// Empty if it is absent.
    pub fn text(&self, key: &str) -> &str {
        self.0.get(key).and_then(Value::as_str).unwrap_or_default()
    }

    /// Our handler's `ConfigPath`, which containerd drops under runc's type.
    pub fn chosen_settings(&self) -> Option<&Path> {
        let handler = self.our_handler().filter(|it| !has_stock_type(it))?;
        Some(Path::new(option(handler, "ConfigPath")?.as_str()?)).filter(|path| path.is_absolute())
    }

    fn list(&self, key: &str) -> impl Iterator<Item = &str> {
        self.0.get(key).and_then(Value::as_array).into_iter().flatten().filter_map(Value::as_str)
    }

    /// Whether containerd 2 tells kubelet to use the systemd driver.
    pub fn has_systemd_driver(&self) -> bool {
        self.driver_among(self.default_handler(), |_| true)
    }

    /// The same, if our handler were the default, under our own type.
    pub fn would_have_systemd_driver(&self) -> bool {
        self.driver_among(HANDLER, |name| name != HANDLER)
    }

    /// The first handler with runc's type and options decides: the default, and then by name.
    fn driver_among(&self, default: &str, counts: impl Fn(&str) -> bool) -> bool {
        let handlers = self.handler_table().into_iter().flatten();
        let deciding = handlers
            .filter(|(name, it)| counts(name) && has_stock_type(it) && it.get("options").is_some())
            .min_by_key(|(name, _)| (*name != default, *name));
        deciding.map_or_else(systemd::is_running, |(_, handler)| {
            option(handler, "SystemdCgroup").and_then(Value::as_bool) == Some(true)
        })
    }

    pub fn handler_table(&self) -> Option<&Table> {
        self.runtime_settings()?.get("runtimes")?.as_table()
    }

    pub fn handler(&self, name: &str) -> Option<&Value> {
        self.handler_table()?.get(name)
    }

    /// The handler of our name, if it runs this shim.
    pub fn our_handler(&self) -> Option<&Value> {
        self.handler(HANDLER).filter(|handler| is_ours(handler))
    }

    /// Whether a handler of our name runs another runtime.
    pub fn is_name_taken(&self) -> bool {
        self.handler(HANDLER).is_some_and(|handler| !is_ours(handler))
    }

    pub fn forget_handler(&mut self) {
        for cri in CRI_TABLES {
            let keys = [cri, "containerd", "runtimes"];
            let table = self
                .0
                .get_mut("plugins")
                .and_then(|all| keys.iter().try_fold(all, |it, key| it.get_mut(key)));
            table.and_then(Value::as_table_mut).map(|table| table.remove(HANDLER));
        }
    }

    pub fn default_handler(&self) -> &str {
        self.runtime_settings().map_or("", |settings| text(settings, "default_runtime_name"))
    }

    /// The first setting that differs, other than our handler and the choice of the default.
    pub fn other_change(&self, later: &Self) -> Option<String> {
        let [before, after] = [self, later].map(Self::settings);
        let is_ours = |key: &[&str]| {
            matches!(key, ["imports" | "version"] | [.., "containerd", "default_runtime_name"])
                || key.windows(2).any(|pair| pair == ["runtimes", HANDLER])
        };
        let mut keys = before.keys().chain(after.keys());
        keys.find(|key| !is_ours(key) && before.get(*key) != after.get(*key))
            .map(|key| key.join("."))
    }

    fn runtime_settings(&self) -> Option<&Value> {
        CRI_TABLES.iter().rev().find_map(|name| self.0.get("plugins")?.get(name)?.get("containerd"))
    }

    fn settings(&self) -> BTreeMap<Vec<&str>, &Value> {
        leaves(&self.0).into_iter().collect()
    }
}

/// Each value that is set, with its keys. To Go, a zero is the same as nothing.
pub(super) fn leaves(table: &Table) -> Vec<(Vec<&str>, &Value)> {
    let mut found = Vec::new();
    for (key, value) in table {
        match value {
            Value::Table(inner) => found.extend(
                leaves(inner)
                    .into_iter()
                    .map(|(keys, leaf)| ([&[&**key], &keys[..]].concat(), leaf)),
            ),
            Value::Boolean(false) | Value::Integer(0) => {}
            Value::String(text) if text.is_empty() => {}
            Value::Array(items) if items.is_empty() => {}
            _ => found.push((vec![key], value)),
        }
    }
    found
}

/// Empty if it is absent.
pub(super) fn text<'a>(table: &'a Value, key: &str) -> &'a str {
    table.get(key).and_then(Value::as_str).unwrap_or_default()
}

pub(super) fn is_ours(handler: &Value) -> bool {
    text(handler, "runtime_type") == names::RUNTIME
        || Path::new(text(handler, "runtime_path")).ends_with(names::BINARY)
}

pub(super) fn option<'a>(handler: &'a Value, name: &str) -> Option<&'a Value> {
    handler.get("options")?.get(name)
}

/// The names of the options that are set.
pub(super) fn option_names(handler: &Value) -> Vec<&str> {
    let options = handler.get("options").and_then(Value::as_table).map(leaves);
    options.into_iter().flatten().map(|(keys, _)| keys[0]).collect()
}

/// Whether a `BinaryName` gives a pod nothing that this shim would not.
pub(super) fn is_plain_runtime(program: &str) -> bool {
    matches!(program.rsplit('/').next(), Some("" | "runc" | "crun"))
}

pub(super) fn has_stock_type(handler: &Value) -> bool {
    text(handler, "runtime_type") == STOCK_RUNTIME
}
