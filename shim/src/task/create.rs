//! Create: the shim's side, and the builder's.

use std::cell::OnceCell;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Instant;

use runtime_spec::cgroup_path::CgroupPath;
use runtime_spec::namespaces::Kind as Namespace;
use runtime_spec::resources::Current;
use runtime_spec::{Plan, hooks};
use serde::{Deserialize, Serialize};
use tokio::task::spawn_local;
use tokio::time::timeout;

use super::events::Event;
use super::host::{Caller, Host};
use super::process::Process;
use super::record::{self, Identity, Poststop, Record, RecordFile};
use super::{BUILD_LIMIT, Task, leftover, teardown};
use crate::cgroup::Cgroup;
use crate::cgroup::oom::OomWatch;
use crate::child::{Channel, Helper, readable};
use crate::engine::snapshot::{self, SnapshotMount};
use crate::engine::{self, Container, Parked, Streams};
use crate::error::{Context, Error, Kind, Result};
use crate::stdio::{Prepared, Targets};
use crate::{crash, hostpath, names, settings};

pub struct Request {
    pub id: String,
    pub bundle: PathBuf,
    pub rootfs: Vec<SnapshotMount>,
    pub targets: Targets,
    pub options: engine::Options,
    /// Matters only when the spec names no cgroup.
    pub prefers_systemd: bool,
    pub config_path: Option<PathBuf>,
}

/// All that the shim keeps of the plan, which never enters its heap.
#[derive(Serialize, Deserialize)]
pub(super) struct Traits {
    pub has_own_pid_namespace: bool,
    pub has_start_hooks: bool,
    pub has_poststart_hooks: bool,
    pub is_from_cri: bool,
}

impl Task {
    /// Either completes, or leaves nothing. It stops when its caller leaves, or a Delete comes.
    pub(super) async fn create(
        host: &Rc<Host>,
        request: Request,
        [caller, deleter]: [&Caller; 2],
    ) -> Result<Rc<Self>> {
        let file = RecordFile::of(&request.bundle, &request.id);
        let builder = OnceCell::new();
        let build = Self::build(host, request, &file, &builder);
        let created = caller.while_waiting(deleter.while_waiting(build)).await;
        if let Some(builder) = builder.get().filter(|_| created.is_err()) {
            // It has been killed, but a mount or mkdir that it has begun would still land.
            let _ = timeout(teardown::COMMAND_LIMIT, readable(builder.as_fd())).await;
        }
        // A refusal may be about another shim's record, which is not ours to tear down.
        if created.is_err() && file.owner() == Some(host.identity) {
            teardown::in_helper(&file, teardown::DELETE_LIMIT).await;
        }
        created.inspect(|task| task.remove_unless_started(caller))
    }

    async fn build(
        host: &Rc<Host>,
        request: Request,
        file: &RecordFile,
        builder_pidfd: &OnceCell<OwnedFd>,
    ) -> Result<Rc<Self>> {
        let io = Prepared::open(&request.targets, &host.namespace, &request.id).await?;
        crash::point("create-streams");
        let builder = Helper::new(c"shim:create")
            .keep(io.streams().fds())
            .spawn(|forked, shim| {
                forked.use_arena();
                in_builder(host, &request, file, io.streams(), shim)
            })
            .context("fork")?;
        let _ = builder_pidfd.set(builder.process().as_fd().try_clone_to_owned()?);
        let (parked, (record, traits)): (_, (Record, _)) =
            Parked::take_over(builder.receive(BUILD_LIMIT).await?)?;
        builder.release();
        crash::point("create-received");

        let oom = OomWatch::new(&record.cgroup).context("watch for OOM kills")?;
        let Request { rootfs, targets, options, .. } = request;
        let init = Process::new(targets.clone(), Vec::new());
        let reaped = init.adopt(parked, io, &host.reaper)?;
        let task = Rc::new(Self {
            record,
            init,
            host: host.clone(),
            file: file.clone(),
            options,
            traits,
            execs: Default::default(),
            paused: Default::default(),
            is_silenced: Default::default(),
            doomed: Default::default(),
            changing: Default::default(),
        });
        task.publish(Event::Created {
            pid: task.init.pid(),
            bundle: task.record.bundle.clone(),
            rootfs,
            targets,
        });
        crash::point("create-done");
        spawn_local(task.clone().supervise(reaped, oom));
        Ok(task)
    }
}

fn in_builder(
    host: &Host,
    request: &Request,
    file: &RecordFile,
    streams: Streams,
    shim: &Channel,
) -> Result<()> {
    let Request { id, bundle, options, .. } = request;
    let settings = settings::read(request.config_path.as_deref());
    let policy = settings.as_ref().ok().map(|settings| &settings.hostpath);
    let plan = crate::bundle::read_plan(bundle);
    if plan.is_err() || policy.is_none() {
        hostpath::undo(id, bundle, policy, None);
    }
    let (plan, settings) = (plan?, settings?);
    let sources = hostpath::check(id, bundle, &plan, &settings.hostpath)?;
    let cgroup = Cgroup::locate(&cgroup_path(&plan, request)?)?;
    let limits =
        plan.resources.writes(cgroup.version(), &Current::default()).context("config.json")?;
    clear_the_way(file, id)?;
    leftover::await_clear_of(bundle, &cgroup)?;
    cgroup.check_unused()?;

    // Up to here nothing exists. From here on, the record names each thing before it does.
    let container = Container { id, bundle, plan: &plan, cgroup: &cgroup, options: *options };
    let name = |key| plan.annotations.get(&format!("io.kubernetes.cri.{key}"));
    let mut record = Record {
        format: record::FORMAT,
        shim_version: names::VERSION.to_owned(),
        namespace: host.namespace.clone(),
        id: id.clone(),
        bundle: bundle.clone(),
        shim: host.identity,
        pid_namespace: record::own_pid_namespace(),
        socket: host.socket.clone(),
        cgroup: cgroup.clone(),
        rootfs: (!request.rootfs.is_empty()).then(|| bundle.join("rootfs")),
        poststop: (!plan.hooks.poststop.is_empty()).then(|| Poststop {
            hooks: plan.hooks.poststop.clone(),
            state: container.state(hooks::Status::Stopped, None),
        }),
        abandon_after: settings.teardown.abandon_after,
        pod: name("sandbox-namespace")
            .zip(name("sandbox-name"))
            .map(|(space, pod)| format!("{space}/{pod}")),
        container: name("container-name").cloned(),
        init: None,
        mount_namespace: None,
        exit: None,
    };
    file.save(&record)?;
    crash::point("create-recorded");

    snapshot::mount_all(&request.rootfs, &bundle.join("rootfs"))?;
    crash::point("create-rootfs");
    let parked = engine::create(&container, &limits, &sources, streams)?;
    crash::point("create-parked");
    let pid = parked.process.get().pid;
    record.init = Some(Identity::of(pid)?);
    let namespace = std::fs::metadata(format!("/proc/{pid}/ns/mnt")).ok();
    record.mount_namespace =
        namespace.filter(|_| plan.namespaces.creates(Namespace::Mount)).map(|file| file.ino());
    file.save(&record)?;
    crash::point("create-identified");

    let traits = Traits {
        has_own_pid_namespace: plan.namespaces.creates(Namespace::Pid),
        has_start_hooks: !plan.hooks.start_container.is_empty(),
        has_poststart_hooks: !plan.hooks.poststart.is_empty(),
        is_from_cri: name("container-type").is_some(),
    };
    parked.hand_over(shim, (Record { poststop: None, ..record }, traits))
}

/// Where runc would put a container whose spec does not say.
fn cgroup_path(plan: &Plan, request: &Request) -> Result<CgroupPath> {
    Ok(match &plan.cgroup {
        Some(path) => path.clone(),
        None if request.prefers_systemd => CgroupPath::new(&format!(":runc:{}", request.id))?,
        None => CgroupPath::new(&request.id)?,
    })
}

/// An earlier task of the same name is either someone's, or was left by a shim that died.
fn clear_the_way(file: &RecordFile, id: &str) -> Result<()> {
    match file.load()? {
        Some(earlier) if earlier.shim.is_alive() => {
            let message = format_args!("task {id} already exists, in shim {}", earlier.shim.pid);
            Err(Error::new(Kind::Exists, message))
        }
        Some(earlier) => {
            teardown::run(file, &earlier, Instant::now() + teardown::DELETE_LIMIT);
            leftover::keep(file);
            Ok(())
        }
        None => Ok(()),
    }
}
