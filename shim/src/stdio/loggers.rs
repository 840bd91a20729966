//! The processes behind `file://` and `binary://`. A disk can stall, so even a file gets one.

use std::ffi::CString;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use nix::fcntl::OFlag;
use nix::sys::signal::SIGTERM;
use nix::unistd::{self, Pid};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};

use super::file_logger::FileLog;
use crate::base::error::{Context, Error, Result, fail};
use crate::child::{self, Helper, readable};
use crate::saved::{self, Kept, Savable, Saved};
use crate::sys;
use crate::sys::pidfd::Pidfd;

const START_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a logger has to end by itself once its input has, before it is asked to.
const GRACE: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_millis(200);

pub(super) struct Logger {
    running: Saved<Running>,
    has_ended: watch::Sender<bool>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Running {
    process: Rc<Kept<Pidfd>>,
    role: Role,
}

impl Savable for Running {
    const KIND: &str = "logger";
}

#[derive(Serialize, Deserialize)]
enum Role {
    /// It is never killed: it ends with its input, however long its disk stalls.
    File(Option<Rc<FileLog>>),
    /// With the pipe whose closing sends it SIGTERM, so that it outlives a server but not the shim.
    Program(Kept),
}

/// The logger, and the pipes for standard output and error.
type Started = (Running, [OwnedFd; 2]);

impl Logger {
    pub fn new(running: Saved<Running>) -> Rc<Self> {
        Rc::new(Self { running, has_ended: watch::Sender::new(false) })
    }

    pub fn resume(self: &Rc<Self>) {
        spawn_local(self.clone().supervise());
    }

    /// After its pipes are closed. A program is killed once `max_wait` has passed.
    pub async fn stop(&self, max_wait: Duration) {
        let ends_within = async |max_wait| {
            timeout(max_wait, self.has_ended.subscribe().wait_for(|ended| *ended)).await.is_ok()
        };
        if matches!(self.running.get().role, Role::File(_)) {
            ends_within(max_wait / 2).await;
        } else if !ends_within(GRACE.min(max_wait)).await {
            let _ = self.running.get().process.signal(libc::SIGTERM);
            ends_within(max_wait.saturating_sub(GRACE)).await;
        }
        self.kill_program();
    }

    pub fn kill_program(&self) {
        if let Running { process, role: Role::Program(_) } = &*self.running.get() {
            process.kill_group();
        }
    }

    async fn supervise(self: Rc<Self>) {
        loop {
            let process = self.running.get().process.clone();
            let _ = readable(process.as_fd()).await;
            let log = match &self.running.get().role {
                Role::File(Some(log)) if log.has_more() => log.clone(),
                _ => break,
            };
            match self.start_again(&log).await {
                Ok(()) => log::warn!("the logger for {:?} was killed, and is replaced", log.path),
                Err(error) if error.is_shortage() || error.is_helper_lost() => sleep(RETRY).await,
                Err(error) => {
                    // Its pipe then has no reader, which keeps the container from blocking.
                    log::warn!("dropping output for {:?}: {error}", log.path);
                    self.running.update(|running| running.role = Role::File(None));
                }
            }
        }
        self.has_ended.send_replace(true);
    }

    /// Two must never write at once, so it begins only when it is saved.
    async fn start_again(&self, log: &FileLog) -> Result<()> {
        let (process, channel) = log.open(Duration::MAX).await?;
        self.running.update(|running| running.process = Rc::new(Kept::new(process)));
        saved::commit();
        channel.send(&(), &[]).map_err(Error::helper_lost)
    }
}

pub(super) async fn file(path: &Path, create: bool) -> Result<Started> {
    let (output, input) = pipe()?;
    let log = FileLog::new(path, create, output)?;
    let (process, channel) = child::persist(async || log.open(START_TIMEOUT).await).await?;
    let _ = channel.send(&(), &[]);
    let (process, role) = (Rc::new(Kept::new(process)), Role::File(Some(Rc::new(log))));
    Ok((Running { process, role }, [input.try_clone()?, input]))
}

/// Runs a logging program by containerd's convention: output on descriptor 3, errors on 4, and 5
/// to write to or close once it is ready.
pub(super) async fn binary(
    path: &Path,
    query: &str,
    namespace: &str,
    id: &str,
    must_confirm: bool,
) -> Result<Started> {
    let mut args = vec![CString::new(path.as_os_str().as_bytes())?];
    for (key, value) in form_urlencoded::parse(query.as_bytes()) {
        args.extend([CString::new(&*key)?, CString::new(&*value)?]);
    }
    let env = [
        CString::new(format!("CONTAINER_ID={id}"))?,
        CString::new(format!("CONTAINER_NAMESPACE={namespace}"))?,
    ];
    let ((its_out, out), (its_err, err), (ready, its_ready)) = (pipe()?, pipe()?, pipe()?);
    let (its_lifeline, lifeline) = pipe()?;

    let handed = [&its_out, &its_err, &its_ready, &its_lifeline].map(AsFd::as_fd);
    let helper = Helper::new(c"shim:logger").keep(handed).on_parent_death(None);
    let child = helper.spawn(|forked, _| {
        unistd::dup2_stderr(std::io::stdin())?;
        sys::io::signal_at_hang_up(&its_lifeline, Pid::this(), SIGTERM)?;
        forked.hand_down(&handed)?;
        let Err(errno) = unistd::execve(&args[0], &args, &env);
        Err(errno).context("run the logger")
    })?;
    drop(its_ready);

    let started = async {
        // Its channel closes when the program is executed, or brings the reason why not.
        readable(child.channel.as_fd()).await?;
        child.channel.receive::<()>()?;
        readable(ready.as_fd()).await
    };
    timeout(START_TIMEOUT, started)
        .await
        .map_err(|_| Error::failed("the logger did not become ready"))??;
    if unistd::read(&ready, &mut [0])? == 0 && must_confirm {
        fail!("the logger closed its readiness pipe without confirming");
    }
    let (process, role) = (Kept::new(child.release().0), Role::Program(Kept::new(lifeline)));
    Ok((Running { process: Rc::new(process), role }, [out, err]))
}

fn pipe() -> Result<(OwnedFd, OwnedFd)> {
    unistd::pipe2(OFlag::O_CLOEXEC).context("create a pipe")
}
