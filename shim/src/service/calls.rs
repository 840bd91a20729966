//! The task service's calls. They translate, and leave every decision to the task.

use std::path::PathBuf;

use containerd_shim_protos::api::{self, Empty};
use containerd_shim_protos::shim::oci::ProcessDetails;
use protobuf::Message;

use super::options::Options;
use super::{Shim, any, metrics, pid_number};
use crate::base::error::{Context, Error, Kind, Result};
use crate::base::names;
use crate::engine::snapshot::SnapshotMount;
use crate::stdio::Targets;
use crate::task::caller::Caller;
use crate::task::state::Status;
use crate::{hostpath, task};

macro_rules! methods {
    ($($name:literal => $handler:ident,)*) => {
        pub(super) async fn dispatch(shim: &Shim, method: &str, payload: &[u8], caller: &Caller) -> Result<Vec<u8>> {
            match method {
                // Boxed, so that a Wait does not hold the memory that a Create needs.
                $($name => {
                    let reply = Box::pin($handler(shim, Message::parse_from_bytes(payload)?, caller));
                    Ok(reply.await?.write_to_bytes()?)
                })*
                _ => Err(Error::new(Kind::Unimplemented, format_args!("{method} is not supported"))),
            }
        }
    };
}

methods! {
    "Checkpoint" => checkpoint,
    "CloseIO" => close_io,
    "Connect" => connect,
    "Create" => create,
    "Delete" => delete,
    "Exec" => exec,
    "Kill" => kill,
    "Pause" => pause,
    "Pids" => pids,
    "ResizePty" => resize_pty,
    "Resume" => resume,
    "Shutdown" => shutdown,
    "Start" => start,
    "State" => state,
    "Stats" => stats,
    "Update" => update,
    "Wait" => wait,
}

async fn create(
    shim: &Shim,
    request: api::CreateTaskRequest,
    caller: &Caller,
) -> Result<api::CreateTaskResponse> {
    let api::CreateTaskRequest { id, bundle, rootfs, terminal, stdin, stdout, stderr, .. } =
        request;
    let bundle = PathBuf::from(bundle);
    if !bundle.is_absolute() {
        return Err(Error::new(
            Kind::Invalid,
            format_args!("the bundle {bundle:?} is not an absolute path"),
        ));
    }
    let options = match request.checkpoint.is_empty() {
        true => Options::decode(&request.options).context("runtime options"),
        false => Err(Error::new(Kind::Unimplemented, "restoring a checkpoint is not supported")),
    };
    if options.is_err() && shim.host.task(&id).is_err() {
        hostpath::undo_in_helper(&id, &bundle, None).await;
    }
    let options = options?;
    let mount = |mount: api::Mount| SnapshotMount {
        kind: mount.type_,
        source: mount.source,
        target: mount.target,
        options: mount.options,
    };
    let request = task::Request {
        id,
        bundle,
        rootfs: rootfs.into_iter().map(mount).collect(),
        targets: Targets { stdin, stdout, stderr, terminal },
        options: options.engine,
        prefers_systemd: options.systemd_cgroup,
        config_path: options.config_path,
    };
    let task = shim.host.create(request, caller).await?;
    Ok(api::CreateTaskResponse { pid: pid_number(task.init.pid()), ..Default::default() })
}

async fn start(
    shim: &Shim,
    request: api::StartRequest,
    caller: &Caller,
) -> Result<api::StartResponse> {
    let pid = shim.host.task(&request.id)?.start(&request.exec_id, caller).await?;
    Ok(api::StartResponse { pid: pid_number(pid), ..Default::default() })
}

async fn state(shim: &Shim, request: api::StateRequest, _: &Caller) -> Result<api::StateResponse> {
    let task = shim.host.task(&request.id)?;
    let process = task.process(&request.exec_id)?;
    task.end_if_discarded(&process).await;
    let (status, Targets { stdin, stdout, stderr, terminal }) = task.describe(&request.exec_id)?;
    let status = match status {
        Status::Created => api::Status::CREATED,
        Status::Running => api::Status::RUNNING,
        Status::Paused => api::Status::PAUSED,
        Status::Stopped => api::Status::STOPPED,
    };
    Ok(api::StateResponse {
        // containerd shows this as the process's own id.
        id: if request.exec_id.is_empty() { request.id } else { request.exec_id.clone() },
        exec_id: request.exec_id,
        bundle: task.record.bundle.to_string_lossy().into_owned(),
        pid: pid_number(process.pid()),
        status: status.into(),
        stdin,
        stdout,
        stderr,
        terminal,
        exit_status: process.exit().map_or(0, |exit| exit.status),
        exited_at: process.exit().map(|exit| exit.at.into()).into(),
        ..Default::default()
    })
}

async fn wait(
    shim: &Shim,
    request: api::WaitRequest,
    caller: &Caller,
) -> Result<api::WaitResponse> {
    let process = shim.host.task(&request.id)?.process(&request.exec_id)?;
    let exit = caller.while_waiting(process.stopped()).await?;
    Ok(api::WaitResponse {
        exit_status: exit.status,
        exited_at: Some(exit.at.into()).into(),
        ..Default::default()
    })
}

async fn kill(shim: &Shim, request: api::KillRequest, caller: &Caller) -> Result<Empty> {
    let task = shim.host.task(&request.id)?;
    match task.kill(&request.exec_id, request.signal, request.all) {
        // This very call may be what has ended the process.
        Err(error) if caller.is_replayed && error.kind == Kind::NotFound => Ok(Empty::new()),
        result => result.map(empty),
    }
}

async fn delete(
    shim: &Shim,
    request: api::DeleteRequest,
    caller: &Caller,
) -> Result<api::DeleteResponse> {
    let (pid, exit) = match request.exec_id.as_str() {
        "" => shim.host.delete(&request.id).await?,
        exec_id => shim.host.task(&request.id)?.delete_exec(exec_id, caller).await?,
    };
    Ok(api::DeleteResponse {
        pid: pid_number(pid),
        exit_status: exit.status,
        exited_at: Some(exit.at.into()).into(),
        ..Default::default()
    })
}

async fn exec(shim: &Shim, request: api::ExecProcessRequest, caller: &Caller) -> Result<Empty> {
    let api::ExecProcessRequest { id, exec_id, terminal, stdin, stdout, stderr, spec, .. } =
        request;
    let targets = Targets { stdin, stdout, stderr, terminal };
    shim.host
        .task(&id)?
        .add_exec(&exec_id, targets, spec.unwrap_or_default().value, caller)
        .await
        .map(empty)
}

async fn pids(shim: &Shim, request: api::PidsRequest, _: &Caller) -> Result<api::PidsResponse> {
    let describe = |(pid, exec_id): (_, Option<String>)| {
        let details = exec_id.map(|exec_id| ProcessDetails { exec_id, ..Default::default() });
        let info = details.map(|details| any("containerd.runc.v1.ProcessDetails", &details));
        Ok(api::ProcessInfo {
            pid: pid_number(pid),
            info: info.transpose()?.into(),
            ..Default::default()
        })
    };
    let processes = shim.host.task(&request.id)?.pids()?.into_iter().map(describe);
    Ok(api::PidsResponse { processes: processes.collect::<Result<_>>()?, ..Default::default() })
}

async fn pause(shim: &Shim, request: api::PauseRequest, _: &Caller) -> Result<Empty> {
    shim.host.task(&request.id)?.pause().await.map(empty)
}

async fn resume(shim: &Shim, request: api::ResumeRequest, _: &Caller) -> Result<Empty> {
    shim.host.task(&request.id)?.resume().await.map(empty)
}

async fn update(shim: &Shim, request: api::UpdateTaskRequest, _: &Caller) -> Result<Empty> {
    shim.host.task(&request.id)?.update(&request.resources.value).await.map(empty)
}

async fn stats(shim: &Shim, request: api::StatsRequest, _: &Caller) -> Result<api::StatsResponse> {
    crate::base::crash::point("stats-asked");
    let stats = metrics::collect(&shim.host.task(&request.id)?.record.cgroup)?;
    Ok(api::StatsResponse { stats: Some(stats).into(), ..Default::default() })
}

async fn resize_pty(shim: &Shim, request: api::ResizePtyRequest, _: &Caller) -> Result<Empty> {
    let [rows, columns] =
        [request.height, request.width].map(|size| size.try_into().unwrap_or(u16::MAX));
    shim.host.task(&request.id)?.process(&request.exec_id)?.resize(rows, columns).map(empty)
}

async fn close_io(shim: &Shim, request: api::CloseIORequest, _: &Caller) -> Result<Empty> {
    let task = shim.host.task(&request.id)?;
    match request.stdin {
        true => task.close_input(&request.exec_id).map(empty),
        false => task.process(&request.exec_id).map(|_| Empty::new()),
    }
}

async fn checkpoint(_: &Shim, _: api::CheckpointTaskRequest, _: &Caller) -> Result<Empty> {
    Err(Error::new(Kind::Unimplemented, "checkpoints are not supported"))
}

async fn connect(
    shim: &Shim,
    request: api::ConnectRequest,
    _: &Caller,
) -> Result<api::ConnectResponse> {
    crate::base::crash::point("pid-asked");
    Ok(api::ConnectResponse {
        shim_pid: std::process::id(),
        task_pid: pid_number(shim.host.task(&request.id).ok().and_then(|task| task.init.pid())),
        version: names::VERSION.to_owned(),
        ..Default::default()
    })
}

async fn shutdown(shim: &Shim, _: api::ShutdownRequest, _: &Caller) -> Result<Empty> {
    shim.lifetime.ask_to_shut_down(&shim.host).await;
    Ok(Empty::new())
}

fn empty((): ()) -> Empty {
    Empty::new()
}
