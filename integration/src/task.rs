//! Containers through containerd's task API.

use std::fs;
use std::ops::Deref;
use std::path::PathBuf;

use containerd_client::services::v1::containers_client::ContainersClient;
use containerd_client::services::v1::tasks_client::TasksClient;
use containerd_client::services::v1::{self as api, container};
pub use containerd_client::types::Mount;
pub use containerd_client::types::v1::Status;
use containerd_client::types::v1::{Process as State, ProcessInfo};
use containerd_shim_protos::shim::oci::Options;
use nix::sys::signal::Signal;
use prost_types::Any;
use serde_json::Value;
pub use tonic::Code;

use crate::node::{request, unique};
use crate::streams::{Io, Streams};
use crate::{Node, RUNTIME, STOCK_RUNTIME, Spec, procs};

pub type Result<T> = std::result::Result<T, tonic::Status>;

macro_rules! call {
    ($node:expr, $method:ident, $message:ident { $($field:ident: $value:expr),* $(,)? }) => {{
        #[allow(clippy::needless_update)]
        let message = api::$message { $($field: $value.into(),)* ..Default::default() };
        $node.block_on(TasksClient::new($node.channel()).$method(request(message))).map(|reply| reply.into_inner())
    }};
}

/// A task yet to be created.
pub struct Draft<'a> {
    node: &'a Node,
    pub id: String,
    pub spec: Spec,
    /// In place of the spec's JSON.
    pub raw_config: Option<Vec<u8>>,
    pub rootfs: Vec<Mount>,
    /// The rootfs's own layer, where a test can put what an image might hold.
    pub upper: PathBuf,
    pub io: Io,
    pub runtime: &'static str,
    pub options: Option<Options>,
}

/// Init or an exec. Dropping it kills and deletes it, as containerd's clients do.
#[must_use = "dropping it kills it"]
pub struct Process<'a> {
    node: &'a Node,
    pub task_id: String,
    pub exec_id: String,
    pub streams: Streams,
}

#[must_use = "dropping it kills it"]
pub struct Task<'a> {
    init: Process<'a>,
    pub spec: Spec,
    _container: Container<'a>,
}

struct Container<'a>(&'a Node, String);

#[derive(Debug, PartialEq, Eq)]
pub struct Output {
    pub status: u32,
    pub stdout: String,
    pub stderr: String,
}

impl Node {
    pub fn draft(&self, spec: Spec) -> Draft<'_> {
        let scratch = self.scratch();
        let [upper, work] = ["upper", "work"].map(|name| scratch.join(name));
        [&upper, &work].iter().for_each(|directory| fs::create_dir(directory).unwrap());
        let layers = [("lowerdir", &self.tree()), ("upperdir", &upper), ("workdir", &work)];
        let options = layers.map(|(key, path)| format!("{key}={}", path.display())).into();
        let overlay = Mount {
            r#type: "overlay".into(),
            source: "overlay".into(),
            options,
            ..Mount::default()
        };
        let (id, io) = (unique("task"), Io::default());
        Draft {
            node: self,
            id,
            spec,
            raw_config: None,
            rootfs: vec![overlay],
            upper,
            io,
            runtime: RUNTIME,
            options: None,
        }
    }

    /// Creates and starts a container.
    #[track_caller]
    pub fn launch(&self, spec: Spec) -> Task<'_> {
        self.draft(spec).launch()
    }

    /// Runs a container that must succeed, and returns its output.
    #[track_caller]
    pub fn output(&self, spec: Spec) -> String {
        self.launch(spec).finish().success()
    }

    /// Returns why a container cannot be created.
    #[track_caller]
    pub fn refusal(&self, spec: Spec) -> String {
        self.draft(spec).refusal()
    }

    /// Removes whatever containerd still knows under this id.
    pub fn forget_container(&self, id: &str) {
        let streams = Streams::new(self, Io { unread: true, ..Io::default() });
        drop(Process { node: self, task_id: id.into(), exec_id: String::new(), streams });
        let is_gone = |error: tonic::Status| error.code() == Code::NotFound;
        crate::wait_until("the task is forgotten", || {
            call!(self, get, GetRequest { container_id: id }).is_err_and(is_gone)
        });
        drop(Container(self, id.into()));
    }

    /// A cgroup path for this node's driver.
    pub fn cgroups_path(&self, id: &str) -> String {
        if self.setup.systemd { format!("lab-pods.slice:lab:{id}") } else { format!("/lab/{id}") }
    }
}

impl<'a> Draft<'a> {
    pub fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    pub fn io(self, io: Io) -> Self {
        Self { io, ..self }
    }

    /// Under the stock shim and runc.
    pub fn stock(mut self) -> Self {
        let options = self.options.get_or_insert_default();
        options.binary_name = self.node.runc().expect("runc is there").display().to_string();
        options.systemd_cgroup = self.node.setup.systemd;
        Self { runtime: STOCK_RUNTIME, ..self }
    }

    pub fn config(&self) -> Spec {
        let mut spec = self.spec.clone().set("process.terminal", self.io.terminal);
        if spec.0["linux"]["cgroupsPath"].is_null() {
            spec = spec.set("linux.cgroupsPath", self.node.cgroups_path(&self.id));
        }
        spec
    }

    pub fn create(self) -> Result<Task<'a>> {
        let (node, id, spec) = (self.node, self.id.clone(), self.config());
        let config = self.raw_config.unwrap_or_else(|| spec.0.to_string().into());
        let options = self.options.map(|options| Any {
            type_url: "containerd.runc.v1.Options".into(),
            value: protobuf::Message::write_to_bytes(&options).unwrap(),
        });
        let container = api::Container {
            id: id.clone(),
            runtime: Some(container::Runtime { name: self.runtime.into(), options }),
            spec: Some(oci("Spec", config)),
            ..Default::default()
        };
        let message = request(api::CreateContainerRequest { container: Some(container) });
        node.block_on(ContainersClient::new(node.channel()).create(message))?;
        let container = Container(node, id.clone());

        let streams = Streams::new(node, self.io);
        let [stdin, stdout, stderr] = streams.names();
        call!(
            node,
            create,
            CreateTaskRequest {
                container_id: &id,
                rootfs: self.rootfs,
                terminal: streams.io.terminal,
                stdin: stdin,
                stdout: stdout,
                stderr: stderr,
            }
        )?;
        Ok(Task {
            init: Process { node, task_id: id, exec_id: String::new(), streams },
            spec,
            _container: container,
        })
    }

    #[track_caller]
    pub fn launch(self) -> Task<'a> {
        let task = self.create().unwrap();
        task.start().unwrap();
        task
    }

    #[track_caller]
    pub fn refusal(self) -> String {
        let message = self.create().err().expect("the container is refused").message().to_owned();
        assert!(!message.contains('\n'), "not one line: {message:?}");
        message
    }
}

impl Process<'_> {
    pub fn start(&self) -> Result<i32> {
        call!(
            self.node,
            start,
            StartRequest { container_id: &self.task_id, exec_id: &self.exec_id }
        )
        .map(|reply| reply.pid.cast_signed())
    }

    pub fn state(&self) -> Result<State> {
        call!(self.node, get, GetRequest { container_id: &self.task_id, exec_id: &self.exec_id })
            .map(|reply| reply.process.unwrap())
    }

    #[track_caller]
    pub fn status(&self) -> Status {
        self.state().unwrap().status()
    }

    #[track_caller]
    pub fn pid(&self) -> i32 {
        self.state().unwrap().pid.cast_signed()
    }

    pub fn wait(&self) -> Result<u32> {
        call!(self.node, wait, WaitRequest { container_id: &self.task_id, exec_id: &self.exec_id })
            .map(|reply| reply.exit_status)
    }

    pub fn kill(&self, signal: Signal) -> Result<()> {
        self.signal(signal as u32, false)
    }

    pub fn signal(&self, signal: u32, all: bool) -> Result<()> {
        call!(
            self.node,
            kill,
            KillRequest {
                container_id: &self.task_id,
                exec_id: &self.exec_id,
                signal: signal,
                all: all
            }
        )
    }

    /// Returns the exit status.
    pub fn delete(&self) -> Result<u32> {
        let reply = match self.exec_id.as_str() {
            "" => call!(self.node, delete, DeleteTaskRequest { container_id: &self.task_id }),
            exec_id => call!(
                self.node,
                delete_process,
                DeleteProcessRequest { container_id: &self.task_id, exec_id: exec_id }
            ),
        };
        reply.map(|reply| reply.exit_status)
    }

    pub fn close_stdin(&self) -> Result<()> {
        call!(
            self.node,
            close_io,
            CloseIoRequest { container_id: &self.task_id, exec_id: &self.exec_id, stdin: true }
        )
    }

    pub fn resize(&self, rows: u32, columns: u32) -> Result<()> {
        call!(
            self.node,
            resize_pty,
            ResizePtyRequest {
                container_id: &self.task_id,
                exec_id: &self.exec_id,
                height: rows,
                width: columns,
            }
        )
    }

    /// Waits for the process and for the end of its output.
    #[track_caller]
    pub fn finish(&self) -> Output {
        let status = self.wait().unwrap();
        let stderr =
            if self.streams.io.terminal { String::new() } else { self.streams.stderr.all() };
        Output { status, stdout: self.streams.stdout.all(), stderr }
    }
}

impl<'a> Task<'a> {
    pub fn id(&self) -> &str {
        &self.task_id
    }

    /// Registers an exec, without starting it.
    pub fn add_exec(&self, exec_id: &str, mut process: Value, io: Io) -> Result<Process<'a>> {
        process["terminal"] = io.terminal.into();
        let streams = Streams::new(self.node, io);
        let [stdin, stdout, stderr] = streams.names();
        call!(
            self.node,
            exec,
            ExecProcessRequest {
                container_id: self.id(),
                exec_id: exec_id,
                spec: oci("Process", process.to_string().into()),
                terminal: streams.io.terminal,
                stdin: stdin,
                stdout: stdout,
                stderr: stderr,
            }
        )?;
        Ok(Process {
            node: self.node,
            task_id: self.task_id.clone(),
            exec_id: exec_id.into(),
            streams,
        })
    }

    pub fn try_exec(&self, process: Value, io: Io) -> Result<Process<'a>> {
        let exec = self.add_exec(&unique("exec"), process, io)?;
        exec.start().map(|_| exec)
    }

    /// Starts a shell script as an exec.
    #[track_caller]
    pub fn exec(&self, script: &str) -> Process<'a> {
        self.try_exec(self.spec.exec(&["sh", "-c", script]), Io::default()).unwrap()
    }

    /// Runs a shell script that must succeed, and returns its output.
    #[track_caller]
    pub fn output(&self, script: &str) -> String {
        self.exec(script).finish().success()
    }

    pub fn delete_exec(&self, exec_id: &str) -> Result<()> {
        call!(
            self.node,
            delete_process,
            DeleteProcessRequest { container_id: self.id(), exec_id: exec_id }
        )
        .map(drop)
    }

    pub fn pause(&self) -> Result<()> {
        call!(self.node, pause, PauseTaskRequest { container_id: self.id() })
    }

    pub fn resume(&self) -> Result<()> {
        call!(self.node, resume, ResumeTaskRequest { container_id: self.id() })
    }

    pub fn update(&self, resources: Value) -> Result<()> {
        let resources = oci("LinuxResources", resources.to_string().into());
        call!(
            self.node,
            update,
            UpdateTaskRequest { container_id: self.id(), resources: resources }
        )
    }

    pub fn pids(&self) -> Result<Vec<ProcessInfo>> {
        call!(self.node, list_pids, ListPidsRequest { container_id: self.id() })
            .map(|reply| reply.processes)
    }

    #[track_caller]
    pub fn metrics<M: protobuf::Message>(&self) -> M {
        M::parse_from_bytes(&self.raw_metrics().unwrap().remove(0)).unwrap()
    }

    /// containerd answers with none if the shim's call has failed.
    pub fn raw_metrics(&self) -> Result<Vec<Vec<u8>>> {
        let filter = format!("id=={}", self.id());
        let metrics = call!(self.node, metrics, MetricsRequest { filters: vec![filter] })?.metrics;
        Ok(metrics.into_iter().map(|metric| metric.data.unwrap().value).collect())
    }

    pub fn shim_pid(&self) -> i32 {
        procs::shim_of(self.id()).expect("the task has a shim")
    }

    /// The directory that holds a controller's files.
    pub fn cgroup(&self, controller: &str) -> PathBuf {
        let path = self.spec.0["linux"]["cgroupsPath"].as_str().unwrap();
        let path = match path.strip_prefix("lab-pods.slice:lab:") {
            Some(id) => format!("lab.slice/lab-pods.slice/lab-{id}.scope"),
            None => path.to_owned(),
        };
        format!("/sys/fs/cgroup/{}/{path}", if self.node.is_cgroup_v2() { "" } else { controller })
            .into()
    }

    /// A cgroup file such as `pids.max`.
    #[track_caller]
    pub fn read_cgroup(&self, file: &str) -> String {
        let path = self.cgroup(file.split('.').next().unwrap()).join(file);
        fs::read_to_string(&path)
            .unwrap_or_else(|error| panic!("{path:?}: {error}"))
            .trim()
            .to_owned()
    }
}

impl<'a> Deref for Task<'a> {
    type Target = Process<'a>;

    fn deref(&self) -> &Process<'a> {
        &self.init
    }
}

impl Drop for Process<'_> {
    fn drop(&mut self) {
        if self.node.containerd_pid().is_some() && !std::thread::panicking() {
            if self
                .signal(Signal::SIGKILL as u32, true)
                .err()
                .is_none_or(|error| error.code() == Code::NotFound)
            {
                let _ = self.wait();
            }
            // The check for leaks says whether this worked.
            let _ = self.delete();
        }
    }
}

impl Drop for Container<'_> {
    fn drop(&mut self) {
        if self.0.containerd_pid().is_some() {
            let message = request(api::DeleteContainerRequest { id: self.1.clone() });
            let _ = self.0.block_on(ContainersClient::new(self.0.channel()).delete(message));
        }
    }
}

impl Output {
    #[track_caller]
    pub fn success(self) -> String {
        assert_eq!(self.status, 0, "{self:#?}");
        self.stdout
    }
}

fn oci(kind: &str, value: Vec<u8>) -> Any {
    Any { type_url: format!("types.containerd.io/opencontainers/runtime-spec/1/{kind}"), value }
}
