//! From ttrpc to [`calls`], and errors back to the codes that containerd acts on.
//!
//! ttrpc drops a handler at its deadline, or when the client leaves. So each call runs as a task of
//! its own, which always gets to finish or undo what it began.

use std::collections::HashMap;
use std::rc::Rc;
use std::time::Duration;

use async_trait::async_trait;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::spawn_local;
use tokio::time::Instant;
use ttrpc::asynchronous::{MethodHandler, Service, TtrpcContext};
use ttrpc::{Code, Request, Response, get_status};

use super::{Shim, calls};
use crate::error::{Kind, Result};
use crate::task::host::Caller;

/// The messages are the same under both names.
const SERVICES: [&str; 2] = ["containerd.task.v2.Task", "containerd.task.v3.Task"];

struct Call {
    request: Request,
    caller: Caller,
    reply: oneshot::Sender<Result<Vec<u8>>>,
}

/// ttrpc wants handlers that any thread could run. This one only passes the call to ours.
struct Handler(mpsc::UnboundedSender<Box<Call>>);

pub(super) fn services(shim: Rc<Shim>) -> HashMap<String, Service> {
    let (sender, mut receiver) = mpsc::unbounded_channel::<Box<Call>>();
    spawn_local(async move {
        while let Some(call) = receiver.recv().await {
            spawn_local(answer(shim.clone(), *call));
        }
    });
    let service = || {
        let handler = || Box::new(Handler(sender.clone())) as Box<dyn MethodHandler + Send + Sync>;
        let methods = calls::METHODS.iter().map(|method| ((*method).to_owned(), handler()));
        Service { methods: methods.collect(), streams: HashMap::new() }
    };
    SERVICES.iter().map(|name| ((*name).to_owned(), service())).collect()
}

async fn answer(shim: Rc<Shim>, Call { request, caller, reply }: Call) {
    let result = calls::dispatch(&shim, &request.method, &request.payload, &caller).await;
    match &result {
        Ok(_) => log::debug!("{}: done", request.method),
        Err(error) => log::debug!("{}: {error}", request.method),
    }
    let _ = reply.send(result);
}

#[async_trait]
impl MethodHandler for Handler {
    async fn handler(&self, _: TtrpcContext, request: Request) -> ttrpc::Result<Response> {
        let ((_present, presence), (reply, answer)) = (watch::channel(()), oneshot::channel());
        let deadline = match request.timeout_nano {
            0 => None,
            // It is negative if it had passed when the call was sent.
            nanos => Instant::now().checked_add(Duration::from_nanos(nanos.max(0).unsigned_abs())),
        };
        let _ =
            self.0.send(Box::new(Call { request, caller: Caller { presence, deadline }, reply }));
        let (status, payload) = match answer.await.map_err(|_| ttrpc::Error::LocalClosed)? {
            Ok(payload) => (get_status(Code::OK, ""), payload),
            Err(error) => (get_status(code(error.kind), error), Vec::new()),
        };
        Ok(Response { status: Some(status).into(), payload, ..Response::default() })
    }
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
