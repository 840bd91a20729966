//! From frames to [`calls`], and errors back to the codes that containerd acts on.
//!
//! Each call runs as a task of its own, which always gets to finish or undo what it began. It is
//! saved until it is answered, and a new server makes it again. So that it finds its work either
//! done and answered or not done, **a call must not await or commit after its last change**.

use std::future::poll_fn;
use std::pin::pin;
use std::rc::{Rc, Weak};
use std::time::Duration;

use futures_util::FutureExt;
use protobuf::Message;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::task::{spawn_local, unconstrained};
use ttrpc::proto::{MESSAGE_LENGTH_MAX, MESSAGE_TYPE_REQUEST};
use ttrpc::{Code, Request, Response, Status, get_status};

use super::connections::Connection;
use super::journal::Frame;
use super::{Shim, calls, upgrade};
use crate::base::error::{Error, Kind, Result};
use crate::keeper::Cause;
use crate::saved::{self, Key, ROOT, Savable, Saved};
use crate::task::caller::{Caller, Deadline};

/// The messages are the same under both names.
const TASK_SERVICES: [&str; 2] = ["containerd.task.v2.Task", "containerd.task.v3.Task"];
/// A call fails once it has crashed so many of the servers that made it again.
const MAX_CRASHES: u8 = 2;

#[derive(Serialize, Deserialize)]
pub(super) struct Call {
    connection: Key,
    stream: u32,
    service: String,
    method: String,
    #[serde(with = "hex")]
    payload: Vec<u8>,
    deadline: Option<Deadline>,
    has_begun: bool,
    /// The server is inside this call. Only one that follows a crash spends commits on saying so.
    is_running: bool,
    crashes: u8,
}

impl Savable for Call {
    const KIND: &str = "call";
}

pub(super) fn take(shim: &Rc<Shim>, connection: &Rc<Connection>, frames: Vec<Frame>) {
    shim.lifetime.client_called();
    for call in decode_all(connection, frames) {
        spawn_local(answer(shim.clone(), call, Rc::downgrade(connection), false));
    }
}

/// Begins again, in their order, the calls that an earlier server has received and not answered.
pub(super) fn replay(shim: &Rc<Shim>, mut calls: Vec<Saved<Call>>, connections: &[Rc<Connection>]) {
    let follows_crash = matches!(shim.post.handover.cause, Cause::ServerCrashed(_));
    for call in calls.iter().filter(|call| call.get().is_running) {
        call.update(|call| {
            (call.is_running, call.crashes) = (false, call.crashes + u8::from(follows_crash));
        });
    }
    for connection in connections {
        calls.extend(decode_all(connection, connection.take_frames()));
    }
    for call in calls {
        let connection = connections.iter().find(|it| it.journal.key() == call.get().connection);
        let connection = connection.map(Rc::downgrade).unwrap_or_default();
        let mut answer = Box::pin(answer(shim.clone(), call, connection, follows_crash));
        // Its first step takes up what it had begun, before that is given up as nobody's.
        if unconstrained(&mut answer).now_or_never().is_none() {
            spawn_local(answer);
        }
    }
}

/// A request that is no call gets its answer here.
fn decode_all(connection: &Connection, frames: Vec<Frame>) -> Vec<Saved<Call>> {
    let mut calls = Vec::new();
    for Frame { header, body } in frames {
        let request = match body {
            _ if header.type_ != MESSAGE_TYPE_REQUEST => continue,
            Some(body) => Request::parse_from_bytes(&body).map_err(|error| error.to_string()),
            None => Err(format!("the request is longer than {MESSAGE_LENGTH_MAX} bytes")),
        };
        match request {
            Ok(request) => calls.push(save(connection.journal.key(), header.stream_id, request)),
            Err(cause) => {
                let refusal = encode(get_status(Code::INVALID_ARGUMENT, cause), Vec::new());
                connection.queue(header.stream_id, &refusal);
            }
        }
    }
    calls
}

fn save(connection: Key, stream: u32, request: Request) -> Saved<Call> {
    let Request { service, method, payload, timeout_nano, .. } = request;
    // It is negative if it had passed when the call was sent.
    let time = Duration::from_nanos(timeout_nano.max(0).unsigned_abs());
    let deadline = (timeout_nano != 0).then(|| Deadline::after(time));
    let (has_begun, is_running, crashes) = Default::default();
    let call = Call {
        connection,
        stream,
        service,
        method,
        payload,
        deadline,
        has_begun,
        is_running,
        crashes,
    };
    Saved::new(ROOT, call)
}

async fn answer(shim: Rc<Shim>, call: Saved<Call>, connection: Weak<Connection>, is_suspect: bool) {
    let presence = connection.upgrade().map(|it| it.presence.subscribe());
    let caller = Caller {
        presence: presence.unwrap_or_else(|| watch::channel(()).1),
        is_replayed: call.update(|call| std::mem::replace(&mut call.has_begun, true)),
        deadline: call.get().deadline,
    };
    let result = match is_suspect {
        true => Box::pin(under_watch(&call, dispatch(&shim, &call, &caller))).await,
        false => dispatch(&shim, &call, &caller).await,
    };
    let is_overdue = caller.deadline.is_some_and(|deadline| deadline.left().is_zero());
    let response = match result {
        Ok(payload) => encode(get_status(Code::OK, ""), payload),
        Err(error) if is_overdue => encode(get_status(Code::DEADLINE_EXCEEDED, error), Vec::new()),
        Err(error) => encode(get_status(code(error.kind), error), Vec::new()),
    };
    let stream = call.get().stream;
    drop(call);
    match connection.upgrade() {
        Some(connection) => {
            connection.queue(stream, &response);
            connection.flush();
        }
        None => saved::commit(),
    }
    if !shim.post.is_on_trial() {
        shim.report_steady();
    }
}

async fn dispatch(shim: &Shim, call: &Saved<Call>, caller: &Caller) -> Result<Vec<u8>> {
    let (is_task, is_upgrade, method, payload) = {
        let Call { service, method, payload, crashes, .. } = &*call.get();
        if *crashes >= MAX_CRASHES {
            log::error!("a {method} call keeps crashing this shim's server, so it fails");
            return Err(Error::failed(format_args!("{method} keeps crashing the shim's server")));
        }
        let is_upgrade = (service.as_str(), method.as_str()) == upgrade::METHOD;
        (TASK_SERVICES.contains(&service.as_str()), is_upgrade, method.clone(), payload.clone())
    };
    let result = match (is_task, is_upgrade) {
        (true, _) => calls::dispatch(shim, &method, &payload, caller).await,
        (_, true) => Box::pin(upgrade::answer(shim, &payload, caller)).await,
        _ => Err(Error::new(Kind::Unimplemented, "the service is not supported")),
    };
    match &result {
        Ok(_) => log::debug!("{method}: done"),
        Err(error) => log::debug!("{method}: {error}"),
    }
    result
}

/// Lets the next server see whether this one has crashed inside `work`.
async fn under_watch<T>(call: &Saved<Call>, work: impl Future<Output = T>) -> T {
    let mark = |is_running| {
        call.update(|call| call.is_running = is_running);
        saved::commit();
    };
    let mut work = pin!(work);
    poll_fn(|context| {
        mark(true);
        let poll = work.as_mut().poll(context);
        if poll.is_pending() {
            mark(false);
        }
        poll
    })
    .await
}

fn encode(status: Status, payload: Vec<u8>) -> Vec<u8> {
    let response = Response { status: Some(status).into(), payload, ..Response::default() };
    // Only a message of gigabytes has no encoding.
    response.write_to_bytes().unwrap_or_default()
}

fn code(kind: Kind) -> Code {
    match kind {
        Kind::Failed => Code::UNKNOWN,
        Kind::Invalid => Code::INVALID_ARGUMENT,
        Kind::NotFound => Code::NOT_FOUND,
        Kind::Exists => Code::ALREADY_EXISTS,
        Kind::WrongState => Code::FAILED_PRECONDITION,
        Kind::Unimplemented => Code::UNIMPLEMENTED,
    }
}
