//! Log lines, in containerd's own format, on standard error.
//!
//! The logger waits for no lock, so a helper child may use it too.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{OnceLock, RwLock};
use std::time::{SystemTime, UNIX_EPOCH};

use log::{Level, LevelFilter, Log, Metadata, Record};
use nix::unistd;

use crate::base::error::{Context, Result};
use crate::base::names;

struct Logger {
    shim_id: String,
}

/// What people call a task. Both are absent unless it comes from CRI.
#[derive(Debug, Clone, Default)]
pub struct Subject {
    /// With its namespace.
    pub pod: Option<String>,
    pub container: Option<String>,
}

static LOGGER: OnceLock<Logger> = OnceLock::new();
/// By task id. A line is about the task whose id it begins with, or else about the shim's first.
static SUBJECTS: RwLock<BTreeMap<String, Subject>> = RwLock::new(BTreeMap::new());
/// A sweeper's lines go to a file.
static IS_SWEEPER: AtomicBool = AtomicBool::new(false);

impl Subject {
    pub fn from_annotations(annotations: &BTreeMap<String, String>) -> Self {
        let name = |key| annotations.get(&format!("io.kubernetes.cri.{key}"));
        let pod = name("sandbox-namespace").zip(name("sandbox-name"));
        let pod = pod.map(|(namespace, pod)| format!("{namespace}/{pod}"));
        Self { pod, container: name("container-name").cloned() }
    }
}

pub fn introduce(id: &str, subject: Subject) {
    if let Ok(mut subjects) = SUBJECTS.try_write() {
        subjects.insert(id.to_owned(), subject);
    }
}

/// The shim's first task is never forgotten.
pub fn forget(id: &str) {
    let is_first = LOGGER.get().is_some_and(|logger| logger.shim_id == id);
    if let Some(mut subjects) = SUBJECTS.try_write().ok().filter(|_| !is_first) {
        subjects.remove(id);
    }
}

pub fn install(shim_id: &str, debug: bool) {
    if log::set_logger(LOGGER.get_or_init(|| Logger { shim_id: shim_id.to_owned() })).is_ok() {
        log::set_max_level(if debug { LevelFilter::Debug } else { LevelFilter::Info });
    }
}

/// For a sweeper. It outlives the bundle's log, and whoever reads its parent's output.
pub fn to_sweep_log() {
    let _ = let_go_of_streams();
    IS_SWEEPER.store(true, Relaxed);
    install("-", false);
}

/// Opened for each line, so that it exists only once there is something to say, and can be rotated.
fn append_to_sweep_log(line: &str) -> io::Result<()> {
    const MAX_BYTES: u64 = 1 << 20;
    let path = Path::new(names::SWEEP_LOG);
    if path.symlink_metadata().is_ok_and(|file| file.len() > MAX_BYTES) {
        fs::rename(path, path.with_extension("log.1"))?;
    }
    // Log collectors can write to its directory, and could put a link or a fifo there.
    let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK | libc::O_NOCTTY;
    let mut file =
        File::options().create(true).append(true).mode(0o600).custom_flags(flags).open(path)?;
    if !file.metadata().is_ok_and(|it| it.is_file() && it.uid() == 0 && it.nlink() == 1) {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    file.write_all(line.as_bytes())
}

/// Lets go of the caller's standard streams, whose end containerd waits for, and logs to the
/// bundle's fifo instead. Being a reader too, and never blocking, it can only ever lose a line.
pub fn detach(bundle: &Path) -> Result<()> {
    redirect(Some(&bundle.join("log")))
}

pub fn let_go_of_streams() -> Result<()> {
    redirect(None)
}

fn redirect(log: Option<&Path>) -> Result<()> {
    let open = |path: &Path| {
        let flags = libc::O_NONBLOCK | libc::O_NOCTTY;
        File::options().read(true).append(true).custom_flags(flags).open(path)
    };
    let null = open(Path::new("/dev/null")).context("open /dev/null")?;
    unistd::dup2_stdin(&null)?;
    unistd::dup2_stdout(&null)?;
    Ok(unistd::dup2_stderr(log.and_then(|log| open(log).ok()).unwrap_or(null))?)
}

impl Logger {
    fn names_for(&self, message: &str) -> Option<String> {
        let (subjects, id) = (SUBJECTS.try_read().ok()?, message.split(':').next()?);
        let Subject { pod, container } = subjects.get(id).or(subjects.get(&self.shim_id))?;
        let container = container.as_deref().unwrap_or("(sandbox)");
        pod.as_ref().map(|pod| format!(" pod={pod:?} container={container:?}"))
    }
}

impl Log for Logger {
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.target().starts_with("shim") || metadata.level() == Level::Error
    }

    fn log(&self, record: &Record) {
        if self.enabled(record.metadata()) {
            let level = record.level().as_str().to_lowercase();
            let (message, id) = (record.args().to_string(), &self.shim_id);
            let time = humantime::format_rfc3339_millis(SystemTime::now().max(UNIX_EPOCH));
            let names = self.names_for(&message).unwrap_or_default();
            let line = format!(
                "time=\"{time}\" level={level} msg={message:?} runtime=rust shim={id}{names}\n"
            );
            if IS_SWEEPER.load(Relaxed) {
                let _ = append_to_sweep_log(&line);
            } else {
                let _ = unistd::write(io::stderr(), line.as_bytes());
            }
        }
    }

    fn flush(&self) {}
}
