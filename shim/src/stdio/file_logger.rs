//! Appending a pipe's bytes to a file, so that a logger's death loses none and doubles none.
//!
//! A splice straight to the file would hold the pipe's lock while the disk stalls. So each batch
//! goes by splice to a stage in memory, which the shim holds too, and stays there until it is written.

use std::cell::RefCell;
use std::fs::{DirBuilder, File};
use std::io::Write;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::fcntl::{SpliceFFlags, splice};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::SigSet;
use serde::{Deserialize, Serialize};

use crate::base::error::{Context, Result};
use crate::base::{crash, names};
use crate::child::{self, Channel, Child, Helper};
use crate::linux::files::through;
use crate::saved::{self, Kept};
use crate::sys::pidfd::Pidfd;

/// The stage begins with one more than the file's length before the batch, or with zero if the
/// writing has not begun.
const HEAD: usize = size_of::<u64>();
const BATCH: usize = 64 << 10;

#[derive(Serialize, Deserialize)]
pub(super) struct FileLog {
    pub path: PathBuf,
    /// A handle on what the first logger has opened. By now the path may lead anywhere.
    file: RefCell<Option<Kept>>,
    create: bool,
    pipe: Kept,
    stage: Kept<File>,
}

impl FileLog {
    pub fn new(path: &Path, create: bool, pipe: OwnedFd) -> Result<Self> {
        let (pipe, stage) = (Kept::new(pipe), Kept::new(saved::memory_file(c"log")?));
        Ok(Self { path: path.to_owned(), file: None.into(), create, pipe, stage })
    }

    /// A logger that has opened the file, and waits for a message.
    pub async fn open(&self, max_wait: Duration) -> Result<(Pidfd, Channel)> {
        let child = self.spawn()?;
        let ((), mut handle) = child.receive(max_wait).await?;
        if self.file.borrow().is_none() {
            let handle = handle.pop().ok_or(nix::errno::Errno::EMFILE)?;
            self.file.replace(Some(Kept::new(handle)));
        }
        Ok(child.release())
    }

    /// It ends with its input, so it outlives the shim only to finish writing.
    fn spawn(&self) -> nix::Result<Child> {
        let known = self.file.borrow();
        let helper = Helper::new(names::FILE_LOGGER)
            .on_parent_death(None)
            .keep(known.as_ref().map(AsFd::as_fd));
        helper.keep([self.pipe.as_fd(), self.stage.as_fd()]).spawn(|_, shim| {
            // It lasts, and must not be taken for the shim.
            let _ = child::show_as(names::FILE_LOGGER.to_bytes());
            SigSet::all().thread_block()?;
            if let Some(directory) = self.path.parent().filter(|_| self.create && known.is_none()) {
                DirBuilder::new().recursive(true).mode(0o755).create(directory)?;
            }
            let mut options = File::options();
            options.append(true).create(self.create).mode(0o644).custom_flags(libc::O_NOCTTY);
            let file =
                options.open(known.as_ref().map_or(self.path.clone(), |it| through(&**it)))?;
            // Closing this kind of handle waits for no disk.
            let handle =
                File::options().read(true).custom_flags(libc::O_PATH).open(through(&file))?;
            shim.send(&(), &[handle.as_fd()])?;
            shim.await_signal()?;
            self.append_all(&file)
        })
    }

    /// Whether a logger that has ended has left work undone.
    pub fn has_more(&self) -> bool {
        let mut pipe = [PollFd::new(self.pipe.as_fd(), PollFlags::POLLIN)];
        let _ = poll(&mut pipe, PollTimeout::ZERO);
        pipe[0].revents() != Some(PollFlags::POLLHUP)
            || self.stage.metadata().is_ok_and(|stage| stage.len() > 0)
    }

    /// What cannot be written is dropped. A full disk must not stop the container.
    fn append_all(&self, mut file: &File) -> Result<()> {
        let (mut staged, mut was_failing) = (vec![0; HEAD + BATCH], false);
        loop {
            let length = self.stage.read_at(&mut staged, 0)?;
            let Some((head, batch)) = staged[..length].split_first_chunk::<HEAD>() else {
                let (to, flags) = (Some(&mut (HEAD as i64)), SpliceFFlags::empty());
                match splice(&self.pipe, None, &self.stage, to, BATCH, flags)? {
                    0 => return Ok(()),
                    _ => continue,
                }
            };
            let done = match u64::from_ne_bytes(*head).checked_sub(1) {
                Some(start) => already_written(file, start, batch),
                None => {
                    let start = file.metadata().map_or(0, |file| file.len());
                    self.stage.write_all_at(&(start + 1).to_ne_bytes(), 0).map(|()| 0)?
                }
            };
            crash::point("log-staged");
            let written = file.write_all(&batch[done..]);
            crash::point("log-written");
            if !std::mem::replace(&mut was_failing, written.is_err()) {
                written.or_warn(format_args!("dropping output for {:?}", self.path));
            }
            self.stage.set_len(0)?;
        }
    }
}

/// How much of `batch` an earlier logger has put in `file`, from `start` on.
fn already_written(file: &File, start: u64, batch: &[u8]) -> usize {
    let mut there = vec![0; batch.len()];
    let is_regular = file.metadata().is_ok_and(|file| file.is_file());
    let read = is_regular.then(|| File::open(through(file))?.read_at(&mut there, start));
    let length = read.and_then(Result::ok).unwrap_or(0);
    if batch.starts_with(&there[..length]) { length } else { 0 }
}
