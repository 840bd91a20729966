//! The server: containerd's task service, on one thread that never blocks.
//!
//! Every server starts by resuming from the saved state, the first one from an empty state.

mod calls;
mod connections;
mod forwarder;
mod journal;
mod lifetime;
mod metrics;
pub mod options;
mod router;
pub mod upgrade;

use std::cell::Cell;
use std::io;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use futures_util::FutureExt;
use nix::sys::signal::{SIGCHLD, SIGTERM, SIGUSR1, SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use protobuf::Message;
use protobuf::well_known_types::any::Any;
use tokio::io::Interest;
use tokio::runtime::{Builder, LocalOptions};
use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};

use self::connections::{Connection, Listener};
use self::journal::Journal;
use self::lifetime::Lifetime;
use self::router::Call;
use crate::base::counters::Counter;
use crate::base::crash;
use crate::base::error::{Context, Result};
use crate::child::file_limit;
use crate::keeper::{Cause, Handover, Post};
use crate::saved::{self, ROOT, Saved, strays};
use crate::sys;
use crate::task::host::Host;
use crate::task::shared::Shared;

/// A server that has lasted this long, or has answered a call, has got through its resuming.
const STEADY_AFTER: Duration = Duration::from_millis(10);
/// A new binary must last this long instead, unless whoever has asked for it confirms it.
const TRUSTED_AFTER: Duration = Duration::from_secs(2);

/// What containerd has started the shim with.
pub struct Invocation {
    pub namespace: String,
    pub id: String,
    pub events_address: Option<PathBuf>,
}

/// What every call can reach.
struct Shim {
    host: Rc<Host>,
    lifetime: Lifetime,
    post: &'static Post,
    has_resumed: Cell<bool>,
}

/// All that was saved, before any of it runs.
struct Restored {
    host: Rc<Host>,
    lifetime: Lifetime,
    connections: Vec<Rc<Connection>>,
    calls: Vec<Saved<Call>>,
}

/// Serves until nobody wants this shim any more.
pub fn run(post: &'static Post, invocation: &Invocation) -> Result<()> {
    saved::open(post.handover.state)?;
    let runtime = Builder::new_current_thread()
        .enable_all()
        .max_io_events_per_tick(64)
        .on_thread_park(saved::commit)
        .build_local(LocalOptions::default())?;
    let result = runtime.block_on(serve(post, invocation));
    // Dropping it would kill the helpers that its tasks hold, loggers among them.
    std::mem::forget(runtime);
    result
}

/// Whether this binary could resume from the saved state on its standard input.
pub fn examine(handover: &Handover, invocation: &Invocation) -> Result<()> {
    // Each saved descriptor gets a stand-in.
    file_limit::raise(file_limit::current()?)?;
    saved::examine(io::stdin())?;
    // Its pids are a running shim's.
    Restored::read(handover, invocation).map(std::mem::forget)
}

impl Restored {
    fn read(handover: &Handover, Invocation { namespace, id, .. }: &Invocation) -> Result<Self> {
        let lifetime = Lifetime::restore(handover.listener)?;
        let shared = Shared::restore(namespace.clone(), id.clone(), lifetime.socket(), handover)?;
        Ok(Self {
            host: Host::restore(shared)?,
            lifetime,
            connections: Journal::restore_all()?.into_iter().map(Connection::new).collect(),
            calls: Saved::restore_all(ROOT)?,
        })
    }
}

async fn serve(post: &'static Post, invocation: &Invocation) -> Result<()> {
    let listener = Listener::new(post.handover.listener)?;
    let Restored { host, lifetime, connections, calls } =
        Restored::read(&post.handover, invocation)?;
    saved::forget_unclaimed();
    saved::commit();
    crash::point("server-restored");

    let shim = Rc::new(Shim { host: host.clone(), lifetime, post, has_resumed: false.into() });
    host.resume(post.handover.cause, strays::kill_helpers());
    router::replay(&shim, calls, &connections);
    host.settle();
    let newcomers = listener.stray_clients(&connections);
    strays::close();
    file_limit::leave_reserve().or_warn("keep descriptors for the next server");
    crash::point("server-resumed");
    shim.has_resumed.set(true);
    if !matches!(post.handover.cause, Cause::Start | Cause::Upgrade | Cause::UpgradeFailed) {
        Counter::Recoveries.add(1);
    }

    for connection in connections {
        shim.attend(async { Some(connection) });
    }
    for client in newcomers {
        shim.attend(Connection::admit(client));
    }
    spawn_local(shim.clone().accept(listener));
    spawn_local(forwarder::run(host.shared.clone(), invocation.events_address.clone()));
    let probation = if post.is_on_trial() { TRUSTED_AFTER } else { STEADY_AFTER };
    spawn_local(sleep(probation).map(|()| post.report_steady()));
    tokio::select! {
        failed = shim.follow_signals() => failed,
        failed = host.shared.reaper.follow_keeper() => failed,
        () = shim.lifetime.until_unwanted(&host) => {
            let _ = timeout(Duration::from_secs(5), host.shared.events.flush()).await;
            Ok(())
        }
    }
}

impl Shim {
    fn report_steady(&self) {
        if self.has_resumed.get() {
            self.post.report_steady();
        }
    }

    async fn accept(self: Rc<Self>, listener: Listener) {
        loop {
            self.attend(Connection::admit(listener.next_client().await));
        }
    }

    fn attend(self: &Rc<Self>, client: impl Future<Output = Option<Rc<Connection>>> + 'static) {
        let shim = self.clone();
        shim.lifetime.client_came();
        spawn_local(async move {
            if let Some(connection) = client.await {
                shim.lifetime.client_was_admitted();
                connection.serve(|frames| router::take(&shim, &connection, frames)).await;
            }
            shim.lifetime.client_left();
        });
    }

    /// The keeper has blocked them all, so none has been missed. Returns only if it fails.
    async fn follow_signals(&self) -> Result<()> {
        let wanted = SigSet::from_iter([SIGCHLD, SIGTERM, SIGUSR1, Post::KEEPER_DIED]);
        let signals =
            SignalFd::with_flags(&wanted, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
        let alarm = sys::io::watch_borrowed(signals.as_fd(), Interest::READABLE)?;
        loop {
            while let Some(signal) = signals.read_signal()? {
                match Signal::try_from(signal.ssi_signo as i32)? {
                    SIGCHLD => self.host.shared.reaper.reap(),
                    SIGTERM => self.lifetime.ask_to_terminate(),
                    SIGUSR1 => self.host.log_state(),
                    _ => {}
                }
            }
            if self.post.has_keeper() {
                alarm.readable().await?.clear_ready();
                continue;
            }
            self.post.become_keeper().or_warn("take the keeper's place");
            if let Ok(ready) = timeout(Duration::from_secs(1), alarm.readable()).await {
                ready?.clear_ready();
            }
        }
    }
}

/// With a bare type name: containerd 1.6 cannot resolve the prefix that `Any::pack` adds.
fn any(type_url: &str, message: &impl Message) -> Result<Any> {
    Ok(Any { type_url: type_url.to_owned(), value: message.write_to_bytes()?, ..Any::default() })
}

fn pid_number(pid: impl Into<Option<nix::unistd::Pid>>) -> u32 {
    pid.into().map_or(0, |pid| pid.as_raw().unsigned_abs())
}
