//! `upgrade`: asks each running shim in turn to move to the installed binary.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use serde::Serialize;
use tokio::net::UnixStream;
use ttrpc::asynchronous::Client;

use super::Report;
use super::containerd::{self, Location, ShimFile};
use super::table::{self, or_dash};
use crate::base::error::{Context, Error, Result, fail};
use crate::base::names;
use crate::cleanup::record::{Record, RecordFile};
use crate::service::upgrade::{METHOD, Order, Outcome};

/// Longer than a shim gives a binary to prove itself, to take over, and to be replaced again.
const CALL_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub(super) struct Options {
    /// Only have each shim try whether the binary can read its state
    #[arg(long)]
    pub dry_run: bool,
    #[command(flatten)]
    pub location: Location,
}

#[derive(Serialize)]
pub(super) struct Upgrades {
    pub binary: PathBuf,
    shims: Vec<Shim>,
    /// Each record that cannot be read. Its shim may not have been asked.
    unreadable: Vec<String>,
}

#[derive(Serialize)]
struct Shim {
    namespace: String,
    tasks: Vec<String>,
    pod: Option<String>,
    from: String,
    to: Option<String>,
    result: Verdict,
    reason: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
enum Verdict {
    Upgraded,
    WouldUpgrade,
    Current,
    EndsWithItsPod,
    Gone,
    Failed,
}

pub(super) fn run(options: &Options) -> Result<Upgrades> {
    super::require_root("upgrade shims")?;
    let order = Order { binary: installed_binary(&options.location)?, dry_run: options.dry_run };
    let (mut by_shim, mut unreadable) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
    for file in RecordFile::all()? {
        match file.recover() {
            Ok(Some(record)) => {
                by_shim.entry((record.shim.started, record.shim.pid)).or_default().push(record);
            }
            Ok(None) => {}
            Err(error) => unreadable.push(error.to_string()),
        }
    }
    let shims = by_shim.values().filter_map(|records| upgrade(records, &order)).collect();
    Ok(Upgrades { binary: order.binary, shims, unreadable })
}

/// The one that containerd would start for a new task.
fn installed_binary(location: &Location) -> Result<PathBuf> {
    let containerd = location.find()?;
    let dump = containerd.dump()?;
    let Some(ShimFile { path: binary, .. }) = containerd.shim_for(dump.our_handler()) else {
        fail!("{} is not on the PATH", names::BINARY);
    };
    if containerd::others_may_write(&binary) {
        fail!("{binary:?} would run as root, and others may write it");
    }
    binary.canonicalize().context(format_args!("find {binary:?}"))
}

/// `records` are those of one shim's tasks.
fn upgrade(records: &[Record], order: &Order) -> Option<Shim> {
    let record = records.first()?;
    let is_alive = || record.shim.has_live_group();
    let (result, to, reason) = match record.server.map(|_| ask_and_confirm(record, order)) {
        Some(Ok(Outcome::MovedTo(version))) => (Verdict::Upgraded, Some(version), None),
        Some(Ok(Outcome::WouldMoveTo(version))) => (Verdict::WouldUpgrade, Some(version), None),
        Some(Ok(Outcome::Current)) => (Verdict::Current, None, None),
        _ if !is_alive() || !RecordFile::of(&record.bundle, &record.id).exists() => {
            (Verdict::Gone, None, None)
        }
        Some(Err(error)) => (Verdict::Failed, None, Some(error.to_string())),
        // Its calls are in its heap alone, and would be lost.
        None => (Verdict::EndsWithItsPod, None, None),
    };
    Some(Shim {
        namespace: record.namespace.clone(),
        tasks: records.iter().map(|record| record.id.clone()).collect(),
        pod: record.pod.clone(),
        from: record.shim_version.clone(),
        to,
        result,
        reason,
    })
}

/// The new binary must also take a new connection, while it can still be replaced.
fn ask_and_confirm(record: &Record, order: &Order) -> Result<Outcome> {
    let outcome = ask(record, order)?;
    if let Outcome::MovedTo(_) = outcome {
        let look = Order { binary: order.binary.clone(), dry_run: true };
        if !matches!(ask(record, &look)?, Outcome::Current) {
            fail!("the new binary did not take over for good");
        }
    }
    Ok(outcome)
}

fn ask(record: &Record, order: &Order) -> Result<Outcome> {
    let request = ttrpc::Request {
        service: METHOD.0.to_owned(),
        method: METHOD.1.to_owned(),
        timeout_nano: CALL_TIMEOUT.as_nanos() as i64,
        payload: serde_json::to_vec(order)?,
        ..Default::default()
    };
    let call = async {
        let stream = UnixStream::connect(&record.socket).await.context("connect to the shim")?;
        match Client::new(stream.into()).request(request).await {
            Ok(response) => Ok(serde_json::from_slice(&response.payload)?),
            Err(ttrpc::Error::RpcStatus(status)) => Err(Error::failed(status.message)),
            Err(error) => Err(error).context("the shim has not answered"),
        }
    };
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(call)
}

impl Shim {
    fn cells(&self) -> [String; 5] {
        let (to, reason) = (or_dash(self.to.as_ref()), or_dash(self.reason.as_ref()));
        let result = match self.result {
            Verdict::Upgraded => format!("upgraded to {to}"),
            Verdict::WouldUpgrade => format!("would be upgraded to {to}"),
            Verdict::Current => "runs this binary already".to_owned(),
            Verdict::EndsWithItsPod => "cannot be upgraded, and ends with its pod".to_owned(),
            Verdict::Gone => "has ended".to_owned(),
            Verdict::Failed => format!("stays as it is: {reason}"),
        };
        let tasks: Vec<_> = self.tasks.iter().map(|id| table::short_id(id)).collect();
        [
            self.namespace.clone(),
            or_dash(self.pod.as_ref()),
            tasks.join(","),
            self.from.clone(),
            result,
        ]
    }
}

impl Report for Upgrades {
    fn text(&self) -> String {
        let titles = ["NAMESPACE", "POD", "ID", "VERSION", "RESULT"];
        let notes = self.unreadable.iter().map(|error| format!("cannot {error}\n"));
        let shims = match self.shims.is_empty() {
            true => "No shim is running.\n".to_owned(),
            false => table::render(titles, self.shims.iter().map(Shim::cells)),
        };
        format!("The installed binary is {:?}.\n{shims}{}", self.binary, notes.collect::<String>())
    }

    fn needs_attention(&self) -> bool {
        !self.unreadable.is_empty() || self.shims.iter().any(|shim| shim.result == Verdict::Failed)
    }
}
