//! What the running containerd says of itself, which may not be what its config files now say.

use std::ffi::{OsStr, OsString};
use std::path::Path;
use std::time::{Duration, SystemTime};

use nix::unistd::Pid;
use protobuf::well_known_types::empty::Empty;
use protobuf::{Message, UnknownValueRef};
use serde_json::Value;
use tokio::net::UnixStream;

use super::dump::{self, Dump, HANDLER};
use crate::base::error::{Context, Error, Result, fail};
use crate::linux::identity::Identity;

const TIMEOUT: Duration = Duration::from_secs(5);
const VERSION: &str = "/containerd.services.version.v1.Version/Version";
const CRI_STATUS: &str = "/runtime.v1.RuntimeService/Status";
/// A `StatusRequest` with `verbose`, which adds CRI's config to the answer.
const VERBOSE: [u8; 2] = [8, 1];

pub(super) struct Running {
    /// Or up to a clock tick later.
    pub started: Option<SystemTime>,
    /// Its PATH, if that can be read.
    pub path: Option<OsString>,
    cri_config: Result<Value>,
}

impl Running {
    pub fn ask(socket: &Path) -> Result<Self> {
        let ask = async {
            let stream = UnixStream::connect(socket).await?;
            let pid = stream.peer_cred()?.pid();
            let (started, path) = (pid.and_then(start_of), pid.and_then(path_of));
            let (client, connection) =
                h2::client::handshake(stream).await.map_err(Error::failed)?;
            tokio::spawn(connection);
            call(&client, VERSION, &[]).await?;
            let status = call(&client, CRI_STATUS, &VERBOSE).await;
            Ok(Self { started, path, cri_config: status.and_then(|status| config_in(&status)) })
        };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let answer = runtime.block_on(async { tokio::time::timeout(TIMEOUT, ask).await });
        answer
            .unwrap_or_else(|_| {
                Err(Error::failed(format_args!("no answer within {} s", TIMEOUT.as_secs())))
            })
            .context(format_args!("it does not answer on {socket:?}"))
    }

    /// Whether it has our handler, or lacks it, just as `dump` does.
    pub fn agrees_with(&self, dump: &Dump) -> Result<()> {
        let config = &self
            .cri_config
            .as_ref()
            .map_err(Error::clone)
            .context("its CRI does not answer")?["containerd"];
        let (loaded, wanted) = (&config["runtimes"][HANDLER], dump.handler(HANDLER));
        if loaded.is_object() != wanted.is_some() {
            let has = if loaded.is_object() { "still has" } else { "lacks" };
            fail!("the running containerd {has} the handler {HANDLER:?}");
        }
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let keys = [("runtimeType", "runtime_type"), ("runtimePath", "runtime_path")];
        let differs = |wanted| {
            keys.iter().any(|(json, toml)| text(&loaded[json]) != dump::text(wanted, toml))
        };
        if wanted.is_some_and(differs) {
            fail!("the running containerd has the handler {HANDLER:?} in another form");
        }
        let default = text(&config["defaultRuntimeName"]);
        if default != dump.default_handler() {
            fail!("the running containerd has {default:?} as its default handler");
        }
        Ok(())
    }
}

/// One unary gRPC call.
async fn call(
    client: &h2::client::SendRequest<bytes::Bytes>,
    method: &str,
    message: &[u8],
) -> Result<Vec<u8>> {
    let request = http::Request::post(format!("http://localhost{method}"))
        .header("content-type", "application/grpc")
        .header("te", "trailers");
    let request = request.body(()).map_err(Error::failed)?;
    let frame = [&[0][..], &(message.len() as u32).to_be_bytes(), message].concat();
    let exchange = async {
        let (response, mut sending) = client.clone().ready().await?.send_request(request, false)?;
        sending.send_data(frame.into(), true)?;
        let ((head, mut body), mut bytes) = (response.await?.into_parts(), Vec::new());
        while let Some(chunk) = body.data().await.transpose()? {
            body.flow_control().release_capacity(chunk.len())?;
            bytes.extend(chunk);
        }
        // A refusal comes without a body, and has its status in the head.
        Ok::<_, h2::Error>((body.trailers().await?.unwrap_or(head.headers), bytes))
    };
    let (status, bytes) = exchange.await.map_err(Error::failed)?;
    let field = |name| status.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
    match (field("grpc-status"), bytes.get(5..)) {
        ("0", Some(message)) => Ok(message.to_vec()),
        _ => fail!(
            "{}",
            percent_encoding::percent_decode_str(field("grpc-message")).decode_utf8_lossy()
        ),
    }
}

/// Field 2 of a `StatusResponse` is a map, and each of its entries has a key and a value.
fn config_in(status: &[u8]) -> Result<Value> {
    for entry in fields(status, 2)? {
        if fields(&entry, 1)?.concat() == b"config" {
            return Ok(serde_json::from_slice(&fields(&entry, 2)?.concat())?);
        }
    }
    fail!("its status has no config")
}

fn fields(message: &[u8], number: u32) -> Result<Vec<Vec<u8>>> {
    let message = Empty::parse_from_bytes(message)?;
    let bytes = |(found, value)| match value {
        UnknownValueRef::LengthDelimited(bytes) if found == number => Some(bytes.to_vec()),
        _ => None,
    };
    Ok(message.special_fields.unknown_fields().iter().filter_map(bytes).collect())
}

fn path_of(pid: i32) -> Option<OsString> {
    procfs::process::Process::new(pid).ok()?.environ().ok()?.remove(OsStr::new("PATH"))
}

fn start_of(pid: i32) -> Option<SystemTime> {
    let ticks = Identity::of(Pid::from_raw(pid)).ok()?.started + 1;
    let after_boot = Duration::from_secs_f64(ticks as f64 / procfs::ticks_per_second() as f64);
    let uptime = nix::time::ClockId::CLOCK_BOOTTIME.now().ok()?;
    Some(SystemTime::now() - Duration::from(uptime) + after_boot)
}
