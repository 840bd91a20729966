//! Delivers events to containerd: in order, one at a time, for as long as it takes.

use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use containerd_shim_protos::events::task as wire;
use containerd_shim_protos::shim::event::Envelope;
use containerd_shim_protos::{api, topics};
use protobuf::Message;
use tokio::net::UnixStream;
use ttrpc::asynchronous::Client;

use super::any;
use crate::base::crash;
use crate::base::error::{Context, Result};
use crate::saved;
use crate::task::events::{Entry, Event};
use crate::task::shared::Shared;

const CALL_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) async fn run(shared: Rc<Shared>, address: Option<PathBuf>) {
    let mut client = None;
    loop {
        let entry = shared.events.next().await;
        let request = encode(&entry.get(), &shared.namespace).or_warn("encode an event");
        drop(entry);
        // What containerd has been told must hold for the next server too.
        saved::commit();
        if let Some((address, request)) = address.as_ref().zip(request) {
            let mut pause = Duration::from_millis(10);
            while let Err(error) = forward(&mut client, address, request.clone()).await {
                log::debug!("an event has to wait: {error}");
                tokio::time::sleep(pause).await;
                pause = (pause * 2).min(Duration::from_secs(1));
            }
        }
        crash::point("event-forwarded");
        shared.events.done();
    }
}

/// Fails only if trying again could help. The connection is kept only after an answer.
async fn forward(kept: &mut Option<Client>, address: &Path, payload: Vec<u8>) -> Result<()> {
    let client = match kept.take() {
        Some(client) => client,
        // ttrpc's own `connect` would block.
        None => Client::new(UnixStream::connect(address).await?.into()),
    };
    let request = ttrpc::Request {
        service: "containerd.services.events.ttrpc.v1.Events".to_owned(),
        method: "Forward".to_owned(),
        timeout_nano: CALL_TIMEOUT.as_nanos() as i64,
        payload,
        ..Default::default()
    };
    match client.request(request).await {
        Err(ttrpc::Error::RpcStatus(status)) if status.code() == ttrpc::Code::INVALID_ARGUMENT => {
            log::warn!("containerd refused an event: {}", status.message);
        }
        answer => drop(answer?),
    }
    *kept = Some(client);
    Ok(())
}

fn encode(entry: &Entry, namespace: &str) -> Result<Vec<u8>> {
    macro_rules! event {
        ($topic:ident, $name:ident { $($field:ident: $value:expr),* $(,)? }) => {{
            let message = wire::$name { container_id: entry.task_id.clone(), $($field: $value,)* ..Default::default() };
            (topics::$topic, any(concat!("containerd.events.", stringify!($name)), &message)?)
        }};
    }
    let pid_number = |pid: Option<i32>| pid.map_or(0, i32::unsigned_abs);
    let (topic, event) = match &entry.event {
        Event::Created { pid, bundle, rootfs, targets } => {
            let mounts = rootfs.iter().cloned().map(|mount| api::Mount {
                type_: mount.kind,
                source: mount.source,
                target: mount.target,
                options: mount.options,
                ..Default::default()
            });
            let crate::stdio::Targets { stdin, stdout, stderr, terminal } = targets.clone();
            event!(
                TASK_CREATE_EVENT_TOPIC,
                TaskCreate {
                    pid: pid_number(*pid),
                    bundle: bundle.to_string_lossy().into_owned(),
                    rootfs: mounts.collect(),
                    io: Some(wire::TaskIO {
                        stdin,
                        stdout,
                        stderr,
                        terminal,
                        ..Default::default()
                    })
                    .into(),
                }
            )
        }
        Event::Started { pid } => {
            event!(TASK_START_EVENT_TOPIC, TaskStart { pid: pid_number(*pid) })
        }
        Event::ExecAdded { exec_id } => {
            event!(TASK_EXEC_ADDED_EVENT_TOPIC, TaskExecAdded { exec_id: exec_id.clone() })
        }
        Event::ExecStarted { exec_id, pid } => {
            event!(
                TASK_EXEC_STARTED_EVENT_TOPIC,
                TaskExecStarted { exec_id: exec_id.clone(), pid: pid_number(*pid) }
            )
        }
        Event::Paused => event!(TASK_PAUSED_EVENT_TOPIC, TaskPaused {}),
        Event::Resumed => event!(TASK_RESUMED_EVENT_TOPIC, TaskResumed {}),
        Event::Oom => event!(TASK_OOM_EVENT_TOPIC, TaskOOM {}),
        Event::Exited { id, pid, exit } => event!(
            TASK_EXIT_EVENT_TOPIC,
            TaskExit {
                id: id.clone(),
                pid: pid_number(*pid),
                exit_status: exit.status,
                exited_at: Some(exit.at.into()).into(),
            }
        ),
        Event::Deleted { pid, exit } => event!(
            TASK_DELETE_EVENT_TOPIC,
            TaskDelete {
                pid: pid_number(*pid),
                exit_status: exit.status,
                exited_at: Some(exit.at.into()).into(),
            }
        ),
    };
    let envelope = Envelope {
        timestamp: Some(entry.at.into()).into(),
        namespace: namespace.to_owned(),
        topic: topic.to_owned(),
        event: Some(event).into(),
        ..Default::default()
    };
    Ok(api::ForwardRequest { envelope: Some(envelope).into(), ..Default::default() }
        .write_to_bytes()?)
}
