//! The long-lived shim: containerd's task service, on one thread that never blocks.

mod calls;
mod connections;
mod forwarder;
mod lifetime;
mod metrics;
mod router;

use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use protobuf::Message;
use protobuf::well_known_types::any::Any;
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGTERM};
use tokio::net::UnixStream;
use tokio::runtime::{Builder, LocalOptions};
use tokio::task::spawn_local;
use ttrpc::asynchronous::Server;

use self::lifetime::Lifetime;
use crate::bootstrap::socket::Socket;
use crate::error::{Context, Result};
use crate::task::host::Host;

/// What every call can reach.
struct Shim {
    host: Rc<Host>,
    lifetime: Lifetime,
}

/// Serves until nobody wants this shim any more.
pub fn run(
    listener: UnixListener,
    namespace: String,
    id: String,
    events_address: Option<PathBuf>,
) -> Result<()> {
    nix::sys::prctl::set_child_subreaper(true)?;
    crate::child::file_limit::raise().or_warn("raise the limit on open files");
    let runtime = Builder::new_current_thread()
        .enable_all()
        .max_io_events_per_tick(64)
        .build_local(LocalOptions::default())?;
    let result = runtime.block_on(serve(listener, namespace, id, events_address));
    // Dropping it would kill the helpers that its tasks hold, loggers among them.
    std::mem::forget(runtime);
    result
}

async fn serve(
    listener: UnixListener,
    namespace: String,
    id: String,
    events_address: Option<PathBuf>,
) -> Result<()> {
    let socket = Socket::of(&listener)?;
    let host = Host::new(namespace, id, socket.path.clone())?;
    let (listener, clients) = connections::accept(listener)?;
    let shim = Rc::new(Shim { host: host.clone(), lifetime: Lifetime::new(socket, clients) });

    on_signals(&[SIGCHLD], &shim, |shim| shim.host.reaper.reap())?;
    on_signals(&[SIGTERM], &shim, |shim| shim.lifetime.ask_to_terminate())?;
    on_signals(&[SIGHUP, SIGINT], &shim, |_| {})?;
    spawn_local(forwarder::run(host.clone(), events_address));
    let mut server =
        Server::new().add_listener(listener).register_service(router::services(shim.clone()));
    server.start().await.context("start the task service")?;

    shim.lifetime.until_unwanted(&host).await;
    host.events.flush(Duration::from_secs(1)).await;
    Ok(())
}

fn on_signals(signals: &[i32], shim: &Rc<Shim>, react: fn(&Shim)) -> Result<()> {
    let (alarm, bell) = UnixStream::pair()?;
    let bell = bell.into_std()?;
    for signal in signals {
        signal_hook::low_level::pipe::register(*signal, bell.try_clone()?)?;
    }
    let shim = shim.clone();
    spawn_local(async move {
        while alarm.readable().await.is_ok() {
            if alarm.try_read(&mut [0; 64]).is_ok() {
                react(&shim);
            }
        }
    });
    Ok(())
}

/// With a bare type name: containerd 1.6 cannot resolve the prefix that `Any::pack` adds.
fn any(type_url: &str, message: &impl Message) -> Result<Any> {
    Ok(Any { type_url: type_url.to_owned(), value: message.write_to_bytes()?, ..Any::default() })
}

fn pid_number(pid: impl Into<Option<nix::unistd::Pid>>) -> u32 {
    pid.into().map_or(0, |pid| pid.as_raw().unsigned_abs())
}
