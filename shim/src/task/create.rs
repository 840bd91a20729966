//! Create: the shim's side, and the builder's.

use std::cell::Cell;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use runtime_spec::Plan;
use runtime_spec::cgroup_path::CgroupPath;
use runtime_spec::namespaces::Kind as Namespace;
use runtime_spec::resources::Current;
use serde::{Deserialize, Serialize};
use tokio::task::spawn_local;
use tokio::time::timeout;

use super::caller::{Caller, Deadline};
use super::delete::{poststop_of, tear_down};
use super::events::Event;
use super::lifecycle::{Lifecycle, Place};
use super::process::Process;
use super::shared::Shared;
use super::state::INIT;
use super::{BUILD_TIMEOUT, Task};
use crate::base::counters::Counter;
use crate::base::error::{Context, Error, Kind, Result, fail};
use crate::base::logger::{self, Subject};
use crate::base::{crash, names};
use crate::cgroup::oom::OomWatch;
use crate::cgroup::{Cgroup, systemd};
use crate::child::{self, Channel, Helper, readable};
use crate::cleanup::record::{self, Record, RecordFile};
use crate::cleanup::{leftover, teardown};
use crate::engine::snapshot::{self, SnapshotMount};
use crate::engine::{self, Container, Parked, Streams};
use crate::hostpath;
use crate::linux::identity::Identity;
use crate::node::settings;
use crate::saved::{self, Savable, Saved};
use crate::stdio::{Prepared, Targets};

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

/// What the shim saves of the plan, which is too large for its heap.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct PlanSummary {
    pub has_own_pid_namespace: bool,
    pub has_start_hooks: bool,
    pub has_poststart_hooks: bool,
    pub is_from_cri: bool,
}

/// What is saved of a task once its container exists.
#[derive(Serialize, Deserialize)]
pub(super) struct Built {
    pub record: Rc<Record>,
    pub options: engine::Options,
    pub summary: PlanSummary,
    /// That of its Create.
    pub deadline: Option<Deadline>,
}

impl Savable for Built {
    const KIND: &str = "container";
}

/// What the builders of one task may have made.
pub(super) struct Site<'a> {
    shared: &'a Shared,
    file: RecordFile,
    is_touched: Cell<bool>,
    last_builder: Cell<Option<OwnedFd>>,
}

impl<'a> Site<'a> {
    /// `is_touched` says that an earlier server has been at work there.
    pub fn new(shared: &'a Shared, place: &Place, is_touched: bool) -> Self {
        let file = RecordFile::of(&place.bundle, &place.id);
        Self { shared, file, is_touched: is_touched.into(), last_builder: None.into() }
    }

    pub async fn clear(&self) -> Result<()> {
        if !self.is_touched.get() {
            return Ok(());
        }
        // They have been killed, but a mount or mkdir that one has begun would still land.
        let _ = self.shared.has_dying_helpers.subscribe().wait_for(|has| !has).await;
        if let Some(builder) = self.last_builder.take() {
            let _ = timeout(teardown::COMMAND_TIMEOUT, readable(builder.as_fd())).await;
        }
        // A refusal may be about another shim's record, which is not ours to tear down.
        if self.file.owner() != Some(self.shared.identity) {
            return Ok(());
        }
        tear_down(&self.file, self.shared.identity, teardown::DELETE_TIMEOUT).await
    }

    async fn build(
        &self,
        request: &Request,
        io: &Prepared,
    ) -> Result<(Parked, (Record, PlanSummary))> {
        Box::pin(self.clear()).await?;
        self.is_touched.set(true);
        saved::commit();
        let builder = Helper::new(c"shim:create")
            .keep(io.streams().fds())
            .spawn(|_, shim| in_builder(self.shared, request, &self.file, io.streams(), shim))
            .context("fork")?;
        self.last_builder.set(Some(builder.process().as_fd().try_clone_to_owned()?));
        let built = Parked::take_over(builder.receive(BUILD_TIMEOUT).await?)?;
        builder.release();
        Ok(built)
    }
}

impl Task {
    /// Either completes, or leaves nothing. It stops when its caller leaves, or a Delete comes.
    pub(super) async fn create(
        shared: &Rc<Shared>,
        lifecycle: &Rc<Lifecycle>,
        request: Request,
        caller: &Caller,
    ) -> Result<Rc<Self>> {
        let site = Site::new(shared, &lifecycle.place.get(), caller.is_replayed);
        let build = Self::build(shared, lifecycle, request, &site, caller.deadline);
        let created = lifecycle.unless_called_off(INIT, caller, build).await?;
        let created = created.unwrap_or_else(|| Err(Error::failed("the caller gave up")));
        if let Err(error) = &created {
            lifecycle.place.update(|place| place.failure = Some(error.clone()));
            // If this fails, containerd's `delete` finds the record.
            site.clear().await.or_warn("undo a Create");
        }
        created
    }

    async fn build(
        shared: &Rc<Shared>,
        lifecycle: &Rc<Lifecycle>,
        request: Request,
        site: &Site<'_>,
        deadline: Option<Deadline>,
    ) -> Result<Rc<Self>> {
        if let Some(failure) = lifecycle.place.get().failure.clone() {
            return Err(failure);
        }
        let (init, id) = (Process::new(INIT, lifecycle.view(INIT)?, Vec::new()), &request.id);
        // They come first: a reader must not see the streams of an interrupted Create end.
        let io =
            Prepared::open(&request.targets, &shared.namespace, id, id.clone(), init.held.key())
                .await?;
        crash::point("create-streams");
        let (mut parked, (record, summary)) =
            child::persist(async || site.build(&request, &io).await).await?;
        crash::point("create-received");

        let owner = lifecycle.place.key();
        let oom = OomWatch::new(&record.cgroup, owner).context("watch for OOM kills")?;
        let io = io.connect(parked.console.take()).await?;
        init.adopt(parked, io, lifecycle, &shared.reaper)?;
        let Request { bundle, rootfs, targets, options, .. } = request;
        let built = Saved::new(owner, Built { record: record.into(), options, summary, deadline });
        let task = Self::assemble(shared, lifecycle, built, init);
        task.publish(Event::Created { pid: task.init.view.now().pid, bundle, rootfs, targets });
        task.record.introduce();
        crash::point("create-done");
        spawn_local(task.clone().supervise(Some(oom)));
        Ok(task)
    }

    pub(super) fn assemble(
        shared: &Rc<Shared>,
        lifecycle: &Rc<Lifecycle>,
        built: Saved<Built>,
        init: Rc<Process>,
    ) -> Rc<Self> {
        let record = built.get().record.clone();
        Rc::new(Self {
            file: RecordFile::of(&record.bundle, &record.id),
            record,
            init,
            execs: Default::default(),
            lifecycle: lifecycle.clone(),
            shared: shared.clone(),
            built,
            confinement: Default::default(),
            cgroup_turn: Default::default(),
        })
    }
}

fn in_builder(
    shared: &Shared,
    request: &Request,
    file: &RecordFile,
    streams: Streams,
    shim: &Channel,
) -> Result<()> {
    let Request { id, bundle, options, .. } = request;
    let mut plan = crate::node::bundle::read_plan(bundle)?;
    let subject = Subject::from_annotations(&plan.annotations);
    logger::introduce(id, subject.clone());
    let settings = settings::read(request.config_path.as_deref())?;
    if is_from_docker(shared, id, &plan) {
        // dockerd asks only runc whether it knows `rro`, and sends any other runtime `ro` for it.
        plan.make_read_only_recursive();
    }
    let sources = hostpath::check(id, bundle, &plan, &settings.hostpath)
        .inspect_err(|_| Counter::HostPathRefusals.add(1))?;
    let cgroup = Cgroup::locate(&cgroup_path(&plan, request)?)?;
    let limits =
        plan.resources.writes(cgroup.version(), &Current::default()).context("config.json")?;
    clear_the_way(file, id)?;
    leftover::await_clear_of(bundle, &cgroup)?;
    cgroup.check_unused()?;

    // Up to here nothing exists. From here on, the record names each thing before it does.
    let container = Container {
        id,
        bundle,
        annotations: &plan.annotations,
        cgroup: &cgroup,
        options: *options,
    };
    let mut record = Record {
        format: record::FORMAT,
        shim_version: names::VERSION.to_owned(),
        namespace: shared.namespace.clone(),
        id: id.clone(),
        bundle: bundle.clone(),
        shim: shared.identity,
        server: Some(shared.server),
        recoveries: shared.recoveries,
        pid_namespace: record::own_pid_namespace(),
        socket: shared.socket.clone(),
        cgroup: cgroup.clone(),
        rootfs: (!request.rootfs.is_empty()).then(|| bundle.join("rootfs")),
        poststop: poststop_of(&container, &plan),
        abandon_after: settings.teardown.abandon_after,
        pod: subject.pod,
        container: subject.container,
        init: None,
        mount_namespace: None,
        exit: None,
        has_left_cgroup: false,
    };
    file.save(&record)?;
    file.mark()?;
    crash::point("create-recorded");

    snapshot::mount_all(&request.rootfs, &bundle.join("rootfs"))?;
    crash::point("create-rootfs");
    let parked = engine::create(&container, &plan, &limits, &sources, streams)?;
    crash::point("create-parked");
    let pid = parked.process.get().pid;
    record.init = Some(Identity::of(pid)?);
    let namespace = std::fs::metadata(format!("/proc/{pid}/ns/mnt")).ok();
    record.mount_namespace =
        namespace.filter(|_| plan.namespaces.creates(Namespace::Mount)).map(|file| file.ino());
    file.save(&record)?;
    crate::node::bundle::write_init_pid(bundle, pid)?;
    crash::point("create-identified");

    let summary = PlanSummary {
        has_own_pid_namespace: plan.namespaces.creates(Namespace::Pid),
        has_start_hooks: !plan.hooks.start_container.is_empty(),
        has_poststart_hooks: !plan.hooks.poststart.is_empty(),
        is_from_cri: plan.annotations.contains_key("io.kubernetes.cri.container-type"),
    };
    parked.hand_over(shim, (Record { poststop: None, ..record }, summary))
}

fn cgroup_path(plan: &Plan, request: &Request) -> Result<CgroupPath> {
    // Where runc would put a container whose spec does not say.
    let usual = if request.prefers_systemd { ":runc:" } else { "" }.to_owned() + &request.id;
    let with_systemd = request.prefers_systemd || systemd::is_running();
    Ok(CgroupPath::new(plan.cgroups_path.as_ref().unwrap_or(&usual), with_systemd)?)
}

/// By its usual namespaces, or by the files that it keeps for each container.
fn is_from_docker(shared: &Shared, id: &str, plan: &Plan) -> bool {
    let hostname = Path::new("containers").join(id).join("hostname");
    shared.namespace.split('-').next() == Some("moby")
        || plan.bind_sources().any(|source| source.ends_with(&hostname))
}

/// An earlier task of the same name is either someone's, or was left by a shim that died.
fn clear_the_way(file: &RecordFile, id: &str) -> Result<()> {
    match file.recover()? {
        Some(earlier) if earlier.shim.has_live_group() => {
            let message = format_args!("task {id} already exists, in shim {}", earlier.shim.pid);
            Err(Error::new(Kind::Exists, message))
        }
        Some(earlier) => {
            leftover::hand_over_and_wait(&[(file.clone(), earlier)]);
            if file.exists() {
                fail!("the earlier task {id} could not be cleared away");
            }
            Ok(())
        }
        None => Ok(()),
    }
}
