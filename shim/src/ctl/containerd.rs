//! The node's containerd, and what it makes of its config.

use std::collections::BTreeMap;
use std::fmt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, SystemTime};

use toml::{Table, Value};

use super::diagnosis;
use crate::error::{Context, Error, Result, fail};
use crate::names;

pub(super) const HANDLER: &str = "rust";
pub(super) const STOCK_RUNTIME: &str = "io.containerd.runc.v2";
/// CRI's table, in config versions 2 and 3.
pub(super) const CRI_TABLES: [&str; 2] =
    ["io.containerd.grpc.v1.cri", "io.containerd.cri.v1.runtime"];
/// The PATH that systemd gives a service.
const SERVICE_PATH: [&str; 6] =
    ["/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin"];

#[derive(clap::Args)]
pub(super) struct Location {
    /// containerd's main config file, which need not exist
    #[arg(long, value_name = "FILE", default_value = "/etc/containerd/config.toml")]
    containerd_config: PathBuf,
    /// The containerd program, if it is not on the PATH
    #[arg(long, value_name = "FILE")]
    containerd: Option<PathBuf>,
}

pub(super) struct Containerd {
    program: PathBuf,
    pub config: PathBuf,
    pub version: Version,
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) struct Version(pub [u32; 3]);

/// The config after imports, migrations and defaults.
pub(super) struct Dump(Table);

impl Location {
    pub fn config(&self) -> Result<PathBuf> {
        std::path::absolute(&self.containerd_config).context("--containerd-config")
    }

    pub fn find(&self) -> Result<Containerd> {
        let Some(program) = self.containerd.clone().or_else(|| find_program("containerd", None))
        else {
            fail!("containerd is not on the PATH; name it with --containerd FILE");
        };
        let said = output(Command::new(&program).arg("--version"))?;
        let Some(version) = said.split_whitespace().find_map(Version::parse) else {
            fail!("{program:?} names no version in {:?}", said.trim());
        };
        if version < Version([1, 6, 0]) {
            fail!("containerd 1.6 or newer is needed, and this is {version}");
        }
        Ok(Containerd { program, config: self.config()?, version })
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

    pub fn ignores_runtime_path(&self) -> bool {
        self.version < Version([1, 7, 0])
    }

    /// Whether it asks only runtimes of runc's type for their features.
    pub fn hides_features(&self) -> bool {
        matches!(self.version.0, [2, 0 | 1, _] | [2, 2, ..7] | [2, 3, ..4])
    }

    /// When a containerd that runs with this config was started, or up to a clock tick later.
    pub fn started(&self) -> Option<SystemTime> {
        let reads_it = |args: Vec<String>| {
            let args: Vec<_> = args.iter().flat_map(|arg| arg.splitn(2, '=')).collect();
            let named =
                args.windows(2).find(|pair| matches!(pair[0], "-c" | "-config" | "--config"));
            Path::new(named.map_or("/etc/containerd/config.toml", |pair| pair[1])) == self.config
        };
        let started = diagnosis::processes().find_map(|process| {
            let stat = process.stat().ok().filter(|stat| stat.comm == "containerd")?;
            reads_it(process.cmdline().ok()?).then_some(stat.starttime)
        })?;
        let after_boot =
            Duration::from_secs_f64((started + 1) as f64 / procfs::ticks_per_second() as f64);
        let uptime = nix::time::ClockId::CLOCK_BOOTTIME.now().ok()?;
        Some(SystemTime::now() - Duration::from(uptime) + after_boot)
    }

    /// The shim, and whether containerd would find it without being told.
    pub fn find_shim(&self) -> Option<(PathBuf, bool)> {
        let own = std::env::current_exe().ok();
        let shim = find_program(names::BINARY, own.as_deref().and_then(Path::parent))?;
        let mut searched = SERVICE_PATH.iter().map(Path::new).chain(self.program.parent());
        let is_found = searched.any(|directory| shim.parent() == Some(directory));
        Some((shim, is_found))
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

    fn list(&self, key: &str) -> impl Iterator<Item = &str> {
        self.0.get(key).and_then(Value::as_array).into_iter().flatten().filter_map(Value::as_str)
    }

    pub fn handlers(&self) -> impl Iterator<Item = &Value> {
        self.handler_table().into_iter().flat_map(Table::values)
    }

    pub fn handler_table(&self) -> Option<&Table> {
        self.runtime_settings()?.get("runtimes")?.as_table()
    }

    pub fn handler(&self, name: &str) -> Option<&Value> {
        self.handler_table()?.get(name)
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

pub(super) fn uses_systemd(handler: &Value) -> bool {
    option(handler, "SystemdCgroup").and_then(Value::as_bool) == Some(true)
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
