//! When the shim exits: never with a task that someone may ask for, and soon without one.

use std::cell::Cell;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use crate::base::error::Result;
use crate::node::socket::Socket;
use crate::saved::{self, ROOT, Savable, Saved};
use crate::sys::table::Fixed;
use crate::task::host::Host;

const SECOND: Duration = Duration::from_secs(1);

pub(super) struct Lifetime {
    saved: Saved<History>,
    clients: Cell<usize>,
    has_been_called: Cell<bool>,
    changes: watch::Sender<()>,
}

#[derive(Serialize, Deserialize)]
struct History {
    socket: Socket,
    milestones: Milestones,
}

impl Savable for History {
    const KIND: &str = "lifetime";
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Milestones {
    had_client: bool,
    had_task: bool,
    asked_to_shut_down: bool,
    asked_to_terminate: bool,
}

impl Lifetime {
    pub fn restore(listener: Fixed) -> Result<Self> {
        let saved = match Saved::restore(ROOT)? {
            Some(saved) => saved,
            None => {
                let socket = Socket::of(&listener.as_fd().try_clone_to_owned()?.into())?;
                Saved::new(ROOT, History { socket, milestones: Milestones::default() })
            }
        };
        Ok(Self {
            saved,
            clients: 0.into(),
            has_been_called: false.into(),
            changes: watch::Sender::new(()),
        })
    }

    pub fn socket(&self) -> PathBuf {
        self.saved.get().socket.path.clone()
    }

    pub fn client_came(&self) {
        self.clients.update(|count| count + 1);
    }

    pub fn client_was_admitted(&self) {
        self.note(|milestones| milestones.had_client = true);
    }

    /// A probe of the socket is a client too, but sends nothing.
    pub fn client_called(&self) {
        if !self.has_been_called.replace(true) {
            self.saved.get().socket.remove_link();
        }
    }

    pub fn client_left(&self) {
        self.clients.update(|count| count - 1);
        self.changes.send_replace(());
    }

    pub fn ask_to_terminate(&self) {
        self.note(|milestones| milestones.asked_to_terminate = true);
    }

    /// containerd runs `delete` and publishes its own events as soon as this is answered.
    pub async fn ask_to_shut_down(&self, host: &Host) {
        if host.is_empty() {
            let _ = tokio::time::timeout(2 * SECOND, host.shared.events.flush()).await;
        }
        if host.is_empty() {
            self.saved.get().socket.remove();
        }
        self.note(|milestones| milestones.asked_to_shut_down = true);
    }

    pub async fn until_unwanted(&self, host: &Host) {
        let (mut changes, mut tasks, mut looks) = (self.changes.subscribe(), host.changes(), 0);
        loop {
            changes.mark_unchanged();
            let (milestones, is_alone) = (self.saved.get().milestones, self.clients.get() == 0);
            if milestones.asked_to_terminate && is_alone && !host.has_live_process() {
                break;
            }
            let max_wait = match host.is_empty() {
                // containerd may come back without some of our tasks.
                false if is_alone => Some(2 * SECOND),
                // It may have had one killed. One that it keeps should cost next to nothing.
                false => host.has_stopped_task().then(|| SECOND * (2 << looks.min(8))),
                true if is_alone && milestones.had_client => break,
                true if milestones.asked_to_shut_down => Some(SECOND),
                // The Shutdown never came, or the client.
                true if milestones.had_task || is_alone => Some(5 * SECOND),
                // The Create never came.
                true => Some(60 * SECOND),
            };
            tokio::select! {
                _ = changes.changed() => {}
                _ = tasks.changed() => {
                    self.note(|milestones| milestones.had_task = true);
                    looks = 0;
                }
                () = tokio::time::sleep(max_wait.unwrap_or_default()), if max_wait.is_some() => {
                    if host.is_empty() {
                        break;
                    }
                    looks += u32::from(!is_alone);
                    Box::pin(host.delete_forgotten()).await;
                }
            }
        }
        saved::commit();
        self.saved.get().socket.remove();
    }

    fn note(&self, change: impl FnOnce(&mut Milestones)) {
        self.saved.update(|history| change(&mut history.milestones));
        self.changes.send_replace(());
    }
}
