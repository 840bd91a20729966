//! The one place where the shim waits for children. As a subreaper it also gets their orphans.

use std::cell::RefCell;
use std::collections::BTreeMap;

use nix::unistd::Pid;
use tokio::sync::oneshot;

use super::record::Exit;
use crate::sys::pidfd;

#[derive(Default)]
pub struct Reaper {
    watched: RefCell<BTreeMap<Pid, oneshot::Sender<Exit>>>,
}

impl Reaper {
    /// `pid` must not have been reaped yet.
    pub fn watch(&self, pid: Pid) -> oneshot::Receiver<Exit> {
        let (sender, receiver) = oneshot::channel();
        self.watched.borrow_mut().insert(pid, sender);
        receiver
    }

    /// On SIGCHLD. Helpers answer on their channels, so their statuses are of no interest.
    pub fn reap(&self) {
        while let Some((pid, status)) = pidfd::reap_any() {
            if let Some(watcher) = self.watched.borrow_mut().remove(&pid) {
                let _ = watcher.send(Exit::now(status));
            }
        }
    }
}
