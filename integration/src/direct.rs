//! Calling a shim's binary and socket in containerd's place, for what the containerds at hand never
//! send, and to see the shim's own answers. Its events still go to the node's containerd.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::time::Duration;

use containerd_shim_protos::api;
use protobuf::Message;
pub use ttrpc::Code;

use crate::node::{NAMESPACE, SOCKET};
use crate::task::Draft;
use crate::{Node, PATIENCE};

pub type Result<T> = std::result::Result<T, ttrpc::Status>;

/// Sends one request, written as a struct literal, and returns the reply.
#[macro_export]
macro_rules! ask {
    ($shim:expr, $method:literal, $message:ident { $($field:ident: $value:expr),* $(,)? } $(-> $reply:ident)?) => {{
        #[allow(unused_imports)]
        use containerd_shim_protos::api::*;
        let request = $message { $($field: $value.into(),)* ..Default::default() };
        $shim.call::<$crate::ask!(@reply $($reply)?)>($method, &request)
    }};
    (@reply) => { Empty };
    (@reply $reply:ident) => { $reply };
}

/// A bundle of the test's own.
pub struct Bundle<'a> {
    node: &'a Node,
    pub id: String,
    pub path: PathBuf,
    pub request: api::CreateTaskRequest,
}

pub struct Shim {
    client: ttrpc::Client,
    pub address: String,
    pub service: &'static str,
    /// For each call.
    pub limit: Duration,
}

impl Node {
    pub fn write_bundle(&self, draft: Draft) -> Bundle<'_> {
        let path = self.scratch();
        fs::create_dir(path.join("rootfs")).unwrap();
        fs::write(path.join("config.json"), draft.config().0.to_string()).unwrap();
        let mount = |mount: crate::task::Mount| api::Mount {
            type_: mount.r#type,
            source: mount.source,
            target: mount.target,
            options: mount.options,
            ..Default::default()
        };
        let request = api::CreateTaskRequest {
            id: draft.id.clone(),
            bundle: path.display().to_string(),
            rootfs: draft.rootfs.into_iter().map(mount).collect(),
            ..Default::default()
        };
        Bundle { node: self, id: draft.id, path, request }
    }
}

impl Bundle<'_> {
    /// Runs the binary with containerd's flags and environment.
    pub fn command(&self, last_args: &[&str], input: &[u8]) -> Output {
        let mut command = Command::new(self.node.shim());
        command.args([
            "-namespace",
            NAMESPACE,
            "-address",
            SOCKET,
            "-publish-binary",
            "/bin/false",
            "-id",
            &self.id,
        ]);
        command
            .args(last_args)
            .current_dir(&self.path)
            .env("TTRPC_ADDRESS", format!("{SOCKET}.ttrpc"));
        feed(&mut command, input)
    }

    #[track_caller]
    pub fn start_shim(&self, input: &[u8]) -> Shim {
        let output = self.command(&["start"], input);
        assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
        Shim::connect(&String::from_utf8(output.stdout).unwrap())
    }

    #[track_caller]
    pub fn delete(&self) -> api::DeleteResponse {
        let output = self.command(&["-bundle", self.path.to_str().unwrap(), "delete"], b"");
        assert!(output.status.success(), "{output:?}");
        api::DeleteResponse::parse_from_bytes(&output.stdout).unwrap()
    }

    pub fn file(&self, name: impl AsRef<Path>) -> PathBuf {
        self.path.join(name)
    }
}

impl Shim {
    pub fn connect(address: &str) -> Self {
        let client = ttrpc::Client::connect(address).unwrap();
        Self {
            client,
            address: address.to_owned(),
            service: "containerd.task.v2.Task",
            limit: PATIENCE,
        }
    }

    pub fn call<R: Message>(&self, method: &str, message: &impl Message) -> Result<R> {
        let request = ttrpc::Request {
            service: self.service.into(),
            method: method.into(),
            payload: message.write_to_bytes().unwrap(),
            timeout_nano: self.limit.as_nanos() as i64,
            ..Default::default()
        };
        match self.client.request(request) {
            Ok(response) => Ok(R::parse_from_bytes(&response.payload).unwrap()),
            Err(ttrpc::Error::RpcStatus(status)) => Err(status),
            Err(other) => Err(ttrpc::get_status(Code::UNAVAILABLE, other)),
        }
    }

    /// Returns init's pid.
    pub fn create(&self, bundle: &Bundle) -> Result<i32> {
        self.call("Create", &bundle.request)
            .map(|reply: api::CreateTaskResponse| reply.pid.cast_signed())
    }

    #[track_caller]
    pub fn launch(&self, bundle: &Bundle) -> i32 {
        let pid = self.create(bundle).unwrap();
        ask!(self, "Start", StartRequest { id: &bundle.id }).unwrap();
        pid
    }

    /// Kills and deletes a task.
    #[track_caller]
    pub fn remove(&self, id: &str) {
        let _ = ask!(self, "Kill", KillRequest { id: id, signal: 9_u32 });
        ask!(self, "Wait", WaitRequest { id: id }).unwrap();
        ask!(self, "Delete", DeleteRequest { id: id }).unwrap();
    }

    #[track_caller]
    pub fn pid(&self) -> i32 {
        ask!(self, "Connect", ConnectRequest {} -> ConnectResponse).unwrap().shim_pid.cast_signed()
    }
}

/// Runs a command with `input` on its standard input.
pub fn feed(command: &mut Command, input: &[u8]) -> Output {
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    // It may rightly stop reading early.
    let _ = child.stdin.take().unwrap().write_all(input);
    child.wait_with_output().unwrap()
}
