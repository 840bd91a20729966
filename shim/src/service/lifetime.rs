//! When the shim exits: never with a task that someone may ask for, and soon without one.

use std::time::Duration;

use tokio::sync::watch;

use super::connections::Clients;
use crate::bootstrap::socket::Socket;
use crate::task::host::Host;

const SECOND: Duration = Duration::from_secs(1);

pub(super) struct Lifetime {
    socket: Socket,
    clients: watch::Receiver<Clients>,
    asked: watch::Sender<Asked>,
}

#[derive(Clone, Copy, Default)]
struct Asked {
    to_shut_down: bool,
    to_terminate: bool,
}

impl Lifetime {
    pub fn new(socket: Socket, clients: watch::Receiver<Clients>) -> Self {
        Self { socket, clients, asked: watch::Sender::default() }
    }

    pub fn ask_to_terminate(&self) {
        self.asked.send_modify(|asked| asked.to_terminate = true);
    }

    /// containerd runs `delete` and publishes its own events as soon as this is answered.
    pub async fn ask_to_shut_down(&self, host: &Host) {
        if host.is_empty() {
            host.events.flush(2 * SECOND).await;
        }
        if host.is_empty() {
            self.socket.remove();
        }
        self.asked.send_modify(|asked| asked.to_shut_down = true);
    }

    pub async fn until_unwanted(&self, host: &Host) {
        let (mut clients, mut asked, mut tasks) =
            (self.clients.clone(), self.asked.subscribe(), host.changes());
        let mut was_used = false;
        loop {
            let (now, wish) = (*clients.borrow_and_update(), *asked.borrow_and_update());
            let is_alone = now.connected == 0;
            if wish.to_terminate && is_alone && !host.has_live_process() {
                break;
            }
            let patience = match host.is_empty() {
                // containerd may come back without some of our tasks, or have had one killed.
                false => (is_alone || host.has_stopped_task()).then_some(2 * SECOND),
                true if is_alone && now.ever => break,
                true if wish.to_shut_down => Some(SECOND),
                // The Shutdown never came, or the client.
                true if was_used || is_alone => Some(5 * SECOND),
                // The Create never came.
                true => Some(60 * SECOND),
            };
            tokio::select! {
                _ = clients.changed() => {}
                _ = asked.changed() => {}
                _ = tasks.changed() => was_used = true,
                () = tokio::time::sleep(patience.unwrap_or_default()), if patience.is_some() => {
                    if host.is_empty() {
                        break;
                    }
                    Box::pin(host.delete_forgotten()).await;
                }
            }
        }
        self.socket.remove();
    }
}
