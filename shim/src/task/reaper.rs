//! The one place where a server learns of exits. Each is saved before its process is reaped.
//!
//! A process that an earlier server has started is the keeper's child, and the keeper reports its
//! exit. If that keeper has died too, the process is a stranger's, and only the kernel may know.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::rc::Rc;
use std::time::Duration;

use nix::unistd::Pid;
use tokio::io::Interest;
use tokio::time::{Instant, sleep};

use crate::base::crash;
use crate::base::error::Result;
use crate::child::{readable, readable_within};
use crate::cleanup::record::Exit;
use crate::keeper::{Ended, Link};
use crate::saved::{self, Kept};
use crate::sys;
use crate::sys::pidfd::{self, Pidfd};

/// For a stranger to reap a process that has ended. As PID 1 of a container, it may never.
const STRANGER_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) type Handle = Rc<Kept<Pidfd>>;
pub(super) type OnExit = Box<dyn FnOnce(Exit)>;

pub struct Reaper {
    keeper: Link,
    children: RefCell<BTreeMap<Pid, OnExit>>,
    inherited: RefCell<BTreeMap<Pid, (Handle, OnExit)>>,
}

impl Reaper {
    pub fn new(keeper: Link) -> Self {
        Self { keeper, children: RefCell::default(), inherited: RefCell::default() }
    }

    /// `child` must not have been reaped yet.
    pub(super) fn watch(&self, child: Pid, on_exit: OnExit) {
        self.children.borrow_mut().insert(child, on_exit);
    }

    /// On SIGCHLD. Helpers answer on their channels, so their statuses are of no interest.
    pub fn reap(&self) {
        while let Some((pid, status)) = pidfd::look_for_ended(None) {
            let on_exit = self.children.borrow_mut().remove(&pid);
            save(on_exit, Exit::now(status));
            pidfd::reap(pid);
        }
    }

    /// For a process that an earlier server has started. [`Self::await_inherited`] must follow.
    pub(super) fn inherit(&self, process: Handle, on_exit: OnExit) {
        self.inherited.borrow_mut().insert(process.pid, (process, on_exit));
    }

    /// Returns once an inherited process's exit is saved. `name` is for the log.
    pub(super) async fn await_inherited(&self, process: &Pidfd, name: &str) {
        while readable(process.as_fd()).await.is_err() {
            sleep(Duration::from_millis(100)).await;
        }
        let (start, mut pause) = (Instant::now(), Duration::from_millis(1));
        while process.is_unreaped() && start.elapsed() < STRANGER_TIMEOUT {
            sleep(pause).await;
            pause = (pause * 2).min(Duration::from_millis(100));
        }
        // The keeper reports before it reaps.
        self.take_reports();
        let Some((_, on_exit)) = self.inherited.borrow_mut().remove(&process.pid) else { return };
        let exit = process.status_once_reaped().map(Exit::now).unwrap_or_else(|| {
            log::warn!(
                "{name}: its exit status is unknown: it has outlived both a server and a keeper \
                 of its shim, and only Linux 6.15 and later keep the status of such a process"
            );
            Exit::unknown()
        });
        save(Some(on_exit), exit);
    }

    /// Returns only if it fails.
    pub async fn follow_keeper(&self) -> Result<()> {
        let alarm = sys::io::watch_borrowed(self.keeper.alarm(), Interest::READABLE)?;
        loop {
            alarm.readable().await?.clear_ready();
            self.take_reports();
        }
    }

    pub(super) fn take_reports(&self) {
        self.keeper.take_reports(|Ended { pid, status }| {
            let (pid, mut inherited) = (Pid::from_raw(pid), self.inherited.borrow_mut());
            // If it lives, the report is about an earlier process with its pid.
            let has_ended =
                |it: &Handle| readable_within(it.as_fd(), Duration::ZERO).unwrap_or(true);
            if inherited.get(&pid).is_some_and(|(process, _)| has_ended(process)) {
                save(inherited.remove(&pid).map(|(_, on_exit)| on_exit), Exit::now(status));
            }
        });
    }
}

fn save(on_exit: Option<OnExit>, exit: Exit) {
    if let Some(on_exit) = on_exit {
        crash::point("exit-seen");
        on_exit(exit);
        saved::commit();
        crash::point("exit-saved");
    }
}
