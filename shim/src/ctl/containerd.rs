//! The node's containerd: its program, its version, and what that version does.

use std::fmt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use toml::Value;

use super::distribution::Distribution;
use super::dump::{Dump, text};
use crate::base::error::{Context, Result, fail};
use crate::base::names;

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

/// The shim's binary on this node.
pub(super) struct ShimFile {
    pub path: PathBuf,
    /// Whether containerd would find it without being told.
    pub is_found: bool,
}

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
        Dump::parse(&output(&mut command).context(doing)?).context("read containerd's dump")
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

    pub fn find_shim(&self) -> Option<ShimFile> {
        let own = std::env::current_exe().ok();
        let path = find_program(names::BINARY, own.as_deref().and_then(Path::parent))?;
        let mut searched = SERVICE_PATH.iter().map(Path::new).chain(self.program.parent());
        let is_found = searched.any(|directory| path.parent() == Some(directory));
        Some(ShimFile { path, is_found })
    }

    /// The same, unless `handler` names a binary.
    pub fn shim_for(&self, handler: Option<&Value>) -> Option<ShimFile> {
        let named = handler.map_or("", |handler| text(handler, "runtime_path"));
        if named.is_empty() || self.ignores_runtime_path() {
            return self.find_shim();
        }
        Some(ShimFile { path: named.into(), is_found: true })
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
