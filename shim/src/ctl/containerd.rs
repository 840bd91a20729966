//! The node's containerd, and what it makes of its config.

use std::collections::BTreeMap;
use std::fmt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use toml::{Table, Value};

use super::distribution::Distribution;
use crate::base::error::{Context, Error, Result, fail};
use crate::base::names;
use crate::cgroup::systemd;

pub(super) const HANDLER: &str = "rust";
pub(super) const STOCK_RUNTIME: &str = "io.containerd.runc.v2";
/// CRI's table, in config version 2 and in later ones.
pub(super) const CRI_TABLES: [&str; 2] =
    ["io.containerd.grpc.v1.cri", "io.containerd.cri.v1.runtime"];
/// The PATH that systemd gives a service.
const SERVICE_PATH: [&str; 6] =
    ["/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin"];

#[derive(Clone, clap::Args)]
pub(super) struct Location {
    /// containerd's main config file, which need not exist
    ///
    /// The default is that of k3s, RKE2 or k0s where one of them runs, and otherwise /etc/containerd/config.toml.
    #[arg(long, value_name = "FILE")]
    containerd_config: Option<PathBuf>,
    /// The containerd program, if it is not on the PATH
    #[arg(long, value_name = "FILE")]
    containerd: Option<PathBuf>,
}

pub(super) struct Containerd {
    program: PathBuf,
    pub config: PathBuf,
    pub version: Version,
    pub distribution: Distribution,
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) struct Version(pub [u32; 3]);

/// The config after imports, migrations and defaults.
pub(super) struct Dump(Table);

impl Location {
    pub fn distribution(&self) -> Result<Distribution> {
        let Some(config) = &self.containerd_config else {
            return Ok(Distribution::of_this_node(find_program("containerd", None).is_some()));
        };
        std::path::absolute(config).map(Distribution::with_config).context("--containerd-config")
    }

    pub fn find(&self) -> Result<Containerd> {
        let distribution = self.distribution()?;
        let program =
            self.containerd.clone().or(distribution.program.clone().filter(|it| it.exists()));
        let Some(program) = program.or_else(|| find_program("containerd", None)) else {
            fail!("containerd is not on the PATH; name it with --containerd FILE");
        };
        let said = output(Command::new(&program).arg("--version"))?;
        let Some(version) = said.split_whitespace().find_map(Version::parse) else {
            fail!("{program:?} names no version in {:?}", said.trim());
        };
        if version < Version([1, 6, 0]) {
            fail!("containerd 1.6 or newer is needed, and this is {version}");
        }
        Ok(Containerd { program, config: distribution.config.clone(), version, distribution })
    }
}

impl Containerd {
    pub fn dump(&self) -> Result<Dump> {
        let mut command = Command::new(&self.program);
        // 1.x takes only its usual config to be optional.
        let config = if self.config.exists() { &self.config } else { Path::new("/dev/null") };
        // As under systemd: 1.6 resolves a relative import against this.
        command.current_dir("/").arg("--config").arg(config).args(["config", "dump"]);
        let doing = format_args!("containerd cannot load {:?}", self.config);
        let table = output(&mut command).context(doing)?.parse::<Table>();
        table
            .map(Dump)
            .map_err(|error| Error::failed(error.message()))
            .context("read containerd's dump")
    }

    /// Before 2.0, an imported file replaces the whole table of each plugin that it mentions.
    pub fn merges_by_key(&self) -> bool {
        self.version >= Version([2, 0, 0])
    }

    /// Whether a drop-in of that config version loses settings. From 2.3 on, each file is migrated by itself.
    pub fn misreads_drop_in(&self, its_version: i64, mains_version: i64) -> bool {
        its_version > mains_version
            || its_version < mains_version && self.version < Version([2, 3, 0])
    }

    pub fn ignores_runtime_path(&self) -> bool {
        self.version < Version([1, 7, 0])
    }

    /// Whether it asks only runtimes of runc's type for their features.
    pub fn hides_features(&self) -> bool {
        matches!(self.version.0, [2, 0 | 1, _] | [2, 2, ..7] | [2, 3, ..4])
    }

    /// Whether it offers user namespaces under our own type, and then fails to start such a pod if
    /// the handler has an options table, which it takes for runc's.
    pub fn misreads_options(&self) -> bool {
        self.merges_by_key() && !self.hides_features()
    }

    pub fn config_version(&self) -> i64 {
        match self.version.0 {
            [..2, ..] => 2,
            [2, ..3, _] => 3,
            _ => 4,
        }
    }

    pub fn socket(&self, dump: &Dump) -> PathBuf {
        self.distribution
            .socket
            .or(dump.address())
            .unwrap_or("/run/containerd/containerd.sock")
            .into()
    }

    pub fn restart_command(&self) -> String {
        format!("systemctl restart {}", self.distribution.unit())
    }

    /// The shim, and whether containerd would find it without being told.
    pub fn find_shim(&self) -> Option<(PathBuf, bool)> {
        let own = std::env::current_exe().ok();
        let shim = find_program(names::BINARY, own.as_deref().and_then(Path::parent))?;
        let mut searched = SERVICE_PATH.iter().map(Path::new).chain(self.program.parent());
        let is_found = searched.any(|directory| shim.parent() == Some(directory));
        Some((shim, is_found))
    }

    /// The same, unless `handler` names a binary.
    pub fn shim_for(&self, handler: Option<&Value>) -> Option<(PathBuf, bool)> {
        let named = handler.map(|handler| text(handler, "runtime_path"));
        let named = named.filter(|path| !path.is_empty() && !self.ignores_runtime_path());
        named.map(|path| (path.into(), true)).or_else(|| self.find_shim())
    }
}

impl Version {
    /// From the likes of `v2.1.9`, `1.6.20~ds1` and `2.2.0-rc.1`.
    fn parse(word: &str) -> Option<Self> {
        let mut numbers = word.trim_start_matches('v').split(|c: char| !c.is_ascii_digit());
        let mut next = || numbers.next()?.parse().ok();
        Some(Self([next()?, next()?, next()?]))
    }
}

impl fmt::Display for Version {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}.{}.{}", self.0[0], self.0[1], self.0[2])
    }
}

impl Dump {
    pub fn disables_cri(&self) -> bool {
        let is_cri = |name: &str| name == "cri" || CRI_TABLES.contains(&name);
        self.list("disabled_plugins").any(is_cri)
    }

    fn address(&self) -> Option<&str> {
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
        let handler = self.handler(HANDLER).filter(|it| is_ours(it) && !has_stock_type(it))?;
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

pub(super) fn others_may_write(program: &Path) -> bool {
    let others = |group| if group == 0 { 0o002 } else { 0o022 };
    program.metadata().is_ok_and(|file| file.uid() != 0 || file.mode() & others(file.gid()) != 0)
}

fn find_program(name: &str, also_in: Option<&Path>) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let directories = std::env::split_paths(&path).filter(|directory| directory.is_absolute());
    let directories =
        directories.chain(SERVICE_PATH.map(PathBuf::from)).chain(also_in.map(Path::to_owned));
    let is_program = |file: std::fs::Metadata| file.is_file() && file.mode() & 0o111 != 0;
    directories
        .map(|directory| directory.join(name))
        .find(|path| path.metadata().is_ok_and(is_program))
}

/// What a program prints, or else its last complaint.
pub(super) fn output(command: &mut Command) -> Result<String> {
    let done = command.output().context(format_args!("run {:?}", command.get_program()))?;
    if !done.status.success() {
        let complaints = String::from_utf8_lossy(&done.stderr);
        fail!(
            "{} ({})",
            complaints.trim().lines().next_back().unwrap_or("it said nothing"),
            done.status
        );
    }
    Ok(String::from_utf8_lossy(&done.stdout).into_owned())
}
