//! The processes behind `file://` and `binary://`. A disk can stall, so even a file gets one.

use std::ffi::CString;
use std::fs::{DirBuilder, File};
use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;
use std::time::Duration;

use nix::fcntl::OFlag;
use nix::sys::signal::SIGTERM;
use nix::unistd;
use tokio::time::timeout;

use crate::child::{Helper, KillOnDrop, readable};
use crate::error::{Context, Error, Result, fail};

const START_LIMIT: Duration = Duration::from_secs(30);
/// How long a logger has to end by itself once its input has, before it is asked to.
const GRACE: Duration = Duration::from_secs(1);

pub(super) struct Logger(KillOnDrop);

/// The logger, and the pipes for standard output and error.
type Started = (Logger, [OwnedFd; 2]);

impl Logger {
    /// After its pipes are closed. It is killed once `limit` has passed.
    pub async fn stop(self, limit: Duration) {
        let process = self.0.get();
        if timeout(GRACE.min(limit), readable(process.as_fd())).await.is_err() {
            let _ = process.signal(libc::SIGTERM);
            let _ = timeout(limit.saturating_sub(GRACE), readable(process.as_fd())).await;
        }
    }
}

pub(super) async fn file(path: &Path, create: bool) -> Result<Started> {
    let (output, input) = pipe()?;
    // It ends with its input, so it outlives the shim only to finish writing.
    let helper = Helper::new(c"shim:log").keep([output.as_fd()]).on_parent_death(None);
    let child = helper.spawn(|_, channel| {
        if let Some(directory) = path.parent().filter(|_| create) {
            DirBuilder::new().recursive(true).mode(0o755).create(directory)?;
        }
        let file = File::options()
            .append(true)
            .create(create)
            .mode(0o644)
            .custom_flags(libc::O_NOCTTY)
            .open(path)?;
        channel.send(&(), &[])?;
        append_all(File::from(output.try_clone()?), file, path)
    })?;
    child.receive::<()>(START_LIMIT).await?;
    Ok((Logger(KillOnDrop::new(child.release().0)), [input.try_clone()?, input]))
}

/// What cannot be written is dropped. A full disk must not stop the container.
fn append_all(mut from: File, mut to: File, path: &Path) -> Result<()> {
    let (mut buffer, mut was_failing) = (vec![0; 64 << 10], false);
    while let count @ 1.. = from.read(&mut buffer)? {
        let written = to.write_all(&buffer[..count]);
        if !std::mem::replace(&mut was_failing, written.is_err()) {
            written.or_warn(format_args!("dropping output for {path:?}"));
        }
    }
    Ok(())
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

    let handed = [its_out.as_fd(), its_err.as_fd(), its_ready.as_fd()];
    let helper = Helper::new(c"shim:logger").keep(handed).on_parent_death(Some(SIGTERM));
    let child = helper.spawn(|forked, _| {
        unistd::dup2_stderr(std::io::stdin())?;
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
    timeout(START_LIMIT, started)
        .await
        .map_err(|_| Error::failed("the logger did not become ready"))??;
    if unistd::read(&ready, &mut [0])? == 0 && must_confirm {
        fail!("the logger closed its readiness pipe without confirming");
    }
    Ok((Logger(KillOnDrop::new(child.release().0)), [out, err]))
}

fn pipe() -> Result<(OwnedFd, OwnedFd)> {
    unistd::pipe2(OFlag::O_CLOEXEC).context("create a pipe")
}
