//! Pods through CRI, as kubelet makes them.

use std::fs;

pub use k8s_cri::v1 as api;
use k8s_cri::v1::image_service_client::ImageServiceClient;
use k8s_cri::v1::runtime_service_client::RuntimeServiceClient;

use crate::node::{request, unique};
use crate::task::{Output, Result};
use crate::{IMAGE, Node, wait_for, wait_until};

macro_rules! call {
    ($node:expr, $method:ident, $message:ident { $($field:ident: $value:expr),* $(,)? }) => {{
        #[allow(clippy::needless_update)]
        let message = api::$message { $($field: $value.into(),)* ..Default::default() };
        $node.block_on(RuntimeServiceClient::new($node.channel()).$method(request(message))).map(|reply| reply.into_inner())
    }};
}

#[must_use = "dropping it stops and removes it"]
pub struct Pod<'a> {
    node: &'a Node,
    pub id: String,
    config: api::PodSandboxConfig,
}

pub struct Container<'a> {
    node: &'a Node,
    pub id: String,
}

impl Node {
    /// Returns once CRI can run a pod.
    pub fn await_cri(&self) {
        self.import_image();
        wait_until("CRI has the image and a network", || {
            let query = api::ImageStatusRequest { image: Some(image()), verbose: false };
            let found = self.block_on(ImageServiceClient::new(self.channel()).image_status(query));
            let status = call!(self, status, StatusRequest {}).ok().and_then(|reply| reply.status);
            found.is_ok_and(|reply| reply.get_ref().image.is_some())
                && status.is_some_and(|status| {
                    status
                        .conditions
                        .iter()
                        .filter(|c| c.r#type.ends_with("Ready"))
                        .all(|c| c.status)
                })
        });
    }

    /// What kubelet is told that a handler can do.
    pub fn handler_features(&self, name: &str) -> api::RuntimeHandlerFeatures {
        let mut handlers =
            call!(self, status, StatusRequest {}).unwrap().runtime_handlers.into_iter();
        handlers.find(|it| it.name == name).and_then(|it| it.features).unwrap_or_default()
    }

    /// What kubelet is told to use.
    pub fn cgroup_driver(&self) -> api::CgroupDriver {
        call!(self, runtime_config, RuntimeConfigRequest {}).unwrap().linux.unwrap().cgroup_driver()
    }

    /// A pod with `hostUsers: false`, and its map of ids.
    #[track_caller]
    pub fn mapped_pod(&self, handler: &str) -> (Pod<'_>, Vec<api::IdMapping>) {
        let map = vec![api::IdMapping { host_id: 200_000, container_id: 0, length: 65536 }];
        let mode = api::NamespaceMode::Pod.into();
        let users = api::UserNamespace { mode, uids: map.clone(), gids: map.clone() };
        let pod = self.try_pod(handler, |config| {
            namespaces(config).network = mode;
            namespaces(config).userns_options = Some(users);
        });
        (pod.unwrap(), map)
    }

    /// The containers that run, whoever has made them.
    pub fn running_containers(&self) -> Vec<Container<'_>> {
        let listed = call!(self, list_containers, ListContainersRequest {}).unwrap().containers;
        let running =
            listed.into_iter().filter(|it| it.state() == api::ContainerState::ContainerRunning);
        running.map(|container| Container { node: self, id: container.id }).collect()
    }

    /// Every pod that CRI knows.
    pub fn pods(&self) -> Result<Vec<Pod<'_>>> {
        let listed = call!(self, list_pod_sandbox, ListPodSandboxRequest {})?.items.into_iter();
        Ok(listed.map(|pod| Pod { node: self, id: pod.id, config: Default::default() }).collect())
    }

    /// A pod on the host's network, which is quicker to make than one with its own.
    #[track_caller]
    pub fn pod(&self) -> Pod<'_> {
        self.await_cri();
        self.try_pod("rust", |_| {}).unwrap()
    }

    /// The sandbox of a static pod. `source` is `file` or `http`, and `name` ends in the node's.
    pub fn try_static_pod(&self, source: &str, name: &str) -> Result<Pod<'_>> {
        self.try_pod("rust", |config| {
            config.annotations.insert("kubernetes.io/config.source".into(), source.into());
            config.metadata.get_or_insert_default().name = name.into();
        })
    }

    /// Call [`Self::await_cri`] first.
    pub fn try_pod(
        &self,
        handler: &str,
        change: impl FnOnce(&mut api::PodSandboxConfig),
    ) -> Result<Pod<'_>> {
        let name = unique("pod");
        let namespaces = api::NamespaceOption {
            network: api::NamespaceMode::Node.into(),
            pid: api::NamespaceMode::Container.into(),
            ..Default::default()
        };
        let security = api::LinuxSandboxSecurityContext {
            namespace_options: Some(namespaces),
            seccomp: Some(api::SecurityProfile::default()),
            ..Default::default()
        };
        let mut config = api::PodSandboxConfig {
            metadata: Some(api::PodSandboxMetadata {
                name: name.clone(),
                uid: name,
                namespace: "default".into(),
                attempt: 0,
            }),
            log_directory: self.scratch().display().to_string(),
            linux: Some(api::LinuxPodSandboxConfig {
                cgroup_parent: if self.setup.systemd {
                    "/lab.slice/lab-pods.slice"
                } else {
                    "/lab"
                }
                .into(),
                security_context: Some(security),
                ..Default::default()
            }),
            ..Default::default()
        };
        change(&mut config);
        let reply = call!(
            self,
            run_pod_sandbox,
            RunPodSandboxRequest { config: config.clone(), runtime_handler: handler }
        )?;
        Ok(Pod { node: self, id: reply.pod_sandbox_id, config })
    }
}

pub fn namespaces(config: &mut api::PodSandboxConfig) -> &mut api::NamespaceOption {
    config
        .linux
        .get_or_insert_default()
        .security_context
        .get_or_insert_default()
        .namespace_options
        .get_or_insert_default()
}

pub fn security(config: &mut api::ContainerConfig) -> &mut api::LinuxContainerSecurityContext {
    config.linux.get_or_insert_default().security_context.get_or_insert_default()
}

/// As kubelet passes a hostPath volume.
pub fn mount(
    config: &mut api::ContainerConfig,
    host_path: impl AsRef<std::path::Path>,
    container_path: &str,
) {
    let host_path = host_path.as_ref().display().to_string();
    config.mounts.push(api::Mount {
        host_path,
        container_path: container_path.into(),
        ..Default::default()
    });
}

impl<'a> Pod<'a> {
    /// Starts a container that runs a shell script.
    #[track_caller]
    pub fn run(&self, script: &str) -> Container<'a> {
        self.run_with(&["sh", "-c", script], |_| {})
    }

    #[track_caller]
    pub fn run_with(
        &self,
        command: &[&str],
        change: impl FnOnce(&mut api::ContainerConfig),
    ) -> Container<'a> {
        let container = self.create(command, change).unwrap();
        container.start().unwrap();
        container
    }

    /// It has the runtime's default seccomp profile.
    pub fn create(
        &self,
        command: &[&str],
        change: impl FnOnce(&mut api::ContainerConfig),
    ) -> Result<Container<'a>> {
        let name = unique("container");
        let mut config = api::ContainerConfig {
            log_path: format!("{name}.log"),
            metadata: Some(api::ContainerMetadata { name, attempt: 0 }),
            image: Some(image()),
            command: command.iter().map(|word| (*word).to_owned()).collect(),
            ..Default::default()
        };
        security(&mut config).namespace_options =
            Some(namespaces(&mut self.config.clone()).clone());
        security(&mut config).seccomp = Some(api::SecurityProfile::default());
        change(&mut config);
        let reply = call!(
            self.node,
            create_container,
            CreateContainerRequest {
                pod_sandbox_id: &self.id,
                config: config,
                sandbox_config: self.config.clone(),
            }
        )?;
        Ok(Container { node: self.node, id: reply.container_id })
    }

    #[track_caller]
    pub fn pid(&self) -> i32 {
        let reply = call!(
            self.node,
            pod_sandbox_status,
            PodSandboxStatusRequest { pod_sandbox_id: &self.id, verbose: true }
        );
        pid_in(&reply.unwrap().info["info"])
    }

    pub fn remove(&self) -> Result<()> {
        call!(self.node, stop_pod_sandbox, StopPodSandboxRequest { pod_sandbox_id: &self.id })?;
        call!(self.node, remove_pod_sandbox, RemovePodSandboxRequest { pod_sandbox_id: &self.id })
            .map(drop)
    }
}

impl Drop for Pod<'_> {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            // The check for leaks says whether this worked.
            let _ = self.remove();
        }
    }
}

impl Container<'_> {
    pub fn start(&self) -> Result<()> {
        call!(self.node, start_container, StartContainerRequest { container_id: &self.id })
            .map(drop)
    }

    pub fn stop(&self, grace_seconds: i64) -> Result<()> {
        call!(
            self.node,
            stop_container,
            StopContainerRequest { container_id: &self.id, timeout: grace_seconds }
        )
        .map(drop)
    }

    pub fn try_status(&self) -> Result<api::ContainerStatus> {
        call!(self.node, container_status, ContainerStatusRequest { container_id: &self.id })
            .map(|reply| reply.status.unwrap())
    }

    #[track_caller]
    pub fn status(&self) -> api::ContainerStatus {
        self.try_status().unwrap()
    }

    pub fn remove(&self) -> Result<()> {
        call!(self.node, remove_container, RemoveContainerRequest { container_id: &self.id })
            .map(drop)
    }

    #[track_caller]
    pub fn pid(&self) -> i32 {
        let reply = call!(
            self.node,
            container_status,
            ContainerStatusRequest { container_id: &self.id, verbose: true }
        );
        pid_in(&reply.unwrap().info["info"])
    }

    #[track_caller]
    pub fn exited(&self) -> api::ContainerStatus {
        let has_exited =
            |status: &api::ContainerStatus| status.state() == api::ContainerState::ContainerExited;
        wait_for("the container exits", || Some(self.status()).filter(has_exited))
    }

    /// What `kubectl logs` would show.
    pub fn log(&self) -> String {
        let text = fs::read_to_string(self.status().log_path).unwrap_or_default();
        text.lines()
            .filter_map(|line| Some(line.splitn(4, ' ').nth(3)?.to_owned() + "\n"))
            .collect()
    }

    #[track_caller]
    pub fn wait_for_log(&self, text: &str) {
        wait_until(&format!("the log has {text:?}"), || self.log().contains(text));
    }

    /// As an exec probe runs. A timeout of 0 is none.
    pub fn exec(&self, command: &[&str], timeout_seconds: i64) -> Result<Output> {
        let command: Vec<_> = command.iter().map(|word| (*word).to_owned()).collect();
        let reply = call!(
            self.node,
            exec_sync,
            ExecSyncRequest { container_id: &self.id, cmd: command, timeout: timeout_seconds }
        )?;
        let [stdout, stderr] =
            [reply.stdout, reply.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        Ok(Output { status: reply.exit_code.cast_unsigned(), stdout, stderr })
    }

    #[track_caller]
    pub fn output(&self, script: &str) -> String {
        self.exec(&["sh", "-c", script], 0).unwrap().success()
    }

    #[track_caller]
    pub fn stats(&self) -> api::ContainerStats {
        call!(self.node, container_stats, ContainerStatsRequest { container_id: &self.id })
            .unwrap()
            .stats
            .unwrap()
    }

    pub fn update(&self, resources: api::LinuxContainerResources) -> Result<()> {
        call!(
            self.node,
            update_container_resources,
            UpdateContainerResourcesRequest { container_id: &self.id, linux: resources }
        )
        .map(drop)
    }
}

fn image() -> api::ImageSpec {
    api::ImageSpec { image: IMAGE.into(), ..Default::default() }
}

fn pid_in(info: &str) -> i32 {
    serde_json::from_str::<serde_json::Value>(info).unwrap()["pid"].as_i64().unwrap() as i32
}
