//! `delete`: containerd's clean-up after every task. It has work only if the shim could not do it.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use containerd_shim_protos::api::DeleteResponse;
use protobuf::Message;

use super::flags::Flags;
use crate::base::error::{Context, Result};
use crate::base::{logger, names};
use crate::cleanup::leftover;
use crate::cleanup::record::{Exit, RecordFile};
use crate::node::socket;

pub(super) fn run(flags: &Flags) -> Result<()> {
    runtime_spec::check_id("-id", &flags.id)?;
    let bundle =
        flags.bundle.clone().map_or_else(std::env::current_dir, Ok).context("find the bundle")?;
    let file = RecordFile::of(&bundle, &flags.id);
    let socket = file.recover()?.map_or_else(|| socket_of(&bundle, flags), |record| record.socket);
    // This waits for a dying shim, so the record is read after its last word.
    let shim_is_dead = socket::is_abandoned(&socket);
    let record = file.recover()?;
    let exit = record.as_ref().map_or_else(|| Exit::left_in(&bundle), |record| record.exit);
    let exit = exit.unwrap_or(Exit::now(Exit::KILLED));
    let reply = DeleteResponse {
        pid: record
            .as_ref()
            .and_then(|record| record.init)
            .map_or(0, |init| init.pid.unsigned_abs()),
        exit_status: exit.status,
        exited_at: Some(exit.at.into()).into(),
        ..Default::default()
    };

    // A helper that gets stuck must not hold the output, whose end containerd waits for.
    let mut output = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    logger::detach(&bundle)?;
    logger::install(&flags.id, flags.debug);

    let mut tasks = Vec::from_iter(record.map(|record| (file.clone(), record)));
    if shim_is_dead {
        // No `delete` will come for the other tasks that the dead shim hosted.
        let all = RecordFile::all().or_warn("find the shim's other tasks").unwrap_or_default();
        for other in all.into_iter().filter(|other| !other.is(&file)) {
            if let Ok(Some(record)) = other.load()
                && record.socket == socket
                && !record.shim.has_live_group()
            {
                tasks.push((other, record));
            }
        }
        socket::remove(&socket).or_warn("remove the socket");
    }
    leftover::hand_over_and_wait(&tasks);
    if file.recover().is_ok_and(|record| record.is_none()) {
        // The shim may have died while writing its first record.
        file.remove().or_warn("remove a half-written record");
    }
    Ok(output.write_all(&reply.write_to_bytes()?)?)
}

fn socket_of(bundle: &Path, flags: &Flags) -> PathBuf {
    let address = fs::read_to_string(bundle.join("address")).unwrap_or_default();
    match address.strip_prefix("unix://") {
        Some(path) => path.into(),
        None => {
            socket::path_in(names::SOCKETS.as_ref(), &flags.address, &flags.namespace, &flags.id)
        }
    }
}
