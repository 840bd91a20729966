//! Installing and removing on one node, from a privileged pod in the host's PID namespace.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use nix::errno::Errno;
use nix::sched::{CloneFlags, setns};
use nix::sys::signal::{SIGKILL, killpg};
use nix::unistd::Pid;
use serde_json::json;
use toml_edit::Item;

use super::api::Api;
use super::{retry, say};
use crate::base::error::{Context, Error, Result, Tolerate, fail};
use crate::base::names;
use crate::ctl::config_file::ConfigFile;
use crate::ctl::containerd::{self, Containerd};
use crate::ctl::receipt::{self, Change, Receipt};
use crate::ctl::running::Running;
use crate::ctl::{Report, check, diagnosis, install, uninstall, upgrade};

pub(super) const READY: &str = "io.containerd.rust.v2/ready";
/// The chart keeps its admission policy while any node has this label.
pub(super) const TRUSTING: &str = "io.containerd.rust.v2/trusts-annotation";
const PROGRAMS: [&str; 2] = [names::BINARY, "rust-shimctl"];
/// Holds the uid of an installer that must not try again, and then the reason.
const VETO: &str = "/run/containerd-shim-rust.veto";
/// The changes that containerd has yet to come back with.
const UNPROVEN: &str = "/run/containerd-shim-rust.unproven";
const MISSING: [&str; 2] = ["hostpath", "missing"];
const TRUST: [&str; 2] = ["hostpath", "trust_annotation"];
const TRUST_NOTE: &str = " # The Helm chart sets this while its admission policy is in force.";
/// The API server may be what has just been restarted.
const API_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
#[group(skip)]
pub(super) struct Options {
    #[command(flatten)]
    install: install::Options,
    #[arg(long)]
    node: String,
    #[arg(long)]
    pod_uid: String,
    #[arg(long)]
    bin_directory: PathBuf,
    /// For the host's shell
    #[arg(long)]
    restart_command: Option<String>,
    #[arg(long, value_parser = humantime::parse_duration)]
    restart_timeout: Duration,
    /// The API path of the admission policy's binding
    #[arg(long)]
    policy: Option<String>,
}

pub(super) fn install(options: &Options, api: &Api) -> Result<()> {
    let own = std::env::current_exe()?;
    let programs = PROGRAMS.iter().map(|name| fs::read(own.with_file_name(name)));
    let programs = programs.collect::<Result<Vec<_>, _>>().context("read the image's programs")?;
    enter_host()?;
    let location = &options.install.location;
    let installed = put_in_place(options, api, &programs);
    let findings = check::run(location);
    say(&findings.text());
    // After a failed upgrade, the node may still be fit.
    set_label(options, api, READY, !findings.needs_attention())?;
    installed?;
    if findings.needs_attention() {
        fail!("the check has found a fault, so the node is not labelled");
    }
    Ok(())
}

fn put_in_place(options: &Options, api: &Api, programs: &[Vec<u8>]) -> Result<()> {
    let veto = fs::read_to_string(VETO).unwrap_or_default();
    if let Some(reason) = veto.strip_prefix(&options.pod_uid) {
        fail!("{}; delete the pod to try again", reason.trim());
    }
    for (name, content) in PROGRAMS.iter().zip(programs) {
        put_program(&options.bin_directory.join(name), content)?;
    }
    if let Some(binding) = &options.policy {
        set_label(options, api, TRUSTING, true)?;
        retry(API_TIMEOUT, || api.get(binding)).context("wait for the admission policy")?;
    }
    set_trust(options.policy.is_some())?;
    set_label(options, api, TRUSTING, options.policy.is_some())?;
    configure(options)?;

    let location = options.install.location.clone();
    let upgrades = upgrade::run(&upgrade::Options { dry_run: false, location })?;
    say(&upgrades.text());
    if upgrades.binary != options.bin_directory.join(names::BINARY).canonicalize()? {
        fail!(
            "the handler runs {:?}; remove that file, or set binDirectory to match",
            upgrades.binary
        );
    }
    if upgrades.needs_attention() {
        fail!("some shims could not be upgraded");
    }
    Ok(())
}

/// The pod's uid is that of the node's installer.
pub(super) fn remove(options: &Options, api: &Api) -> Result<()> {
    enter_host()?;
    let (location, dry_run) = (&options.install.location, options.install.dry_run);
    let uninstall =
        |dry_run| uninstall::run(&uninstall::Options { location: location.clone(), dry_run });
    uninstall(true)?;
    if dry_run {
        return Ok(());
    }
    veto(options, "the runtime has been removed from this node")?;
    set_label(options, api, READY, false)?;
    let receipt = Receipt::read(&location.distribution()?.config)?;
    let outcome = uninstall(false)?;
    say(&outcome.diff);
    set_trust(false)?;
    // `uninstall` has left it if the trust has changed since.
    if receipt.changes.iter().any(|change| change.path == Path::new(names::SETTINGS)) {
        let mut file = ConfigFile::read(names::SETTINGS.as_ref())?;
        if file.get(&MISSING).and_then(Item::as_str) == Some("static") {
            file.remove(&MISSING);
            save_settings(file)?;
        }
    }
    receipt::remove_if_empty(vec![Path::new(names::SETTINGS).with_file_name("")]);
    set_label(options, api, TRUSTING, false)?;
    note_unproven(&[])?;
    // A node without containerd has only the binaries.
    if let Ok(containerd) = location.find()
        && (!outcome.files.is_empty() || is_loaded(&containerd, false).is_err())
    {
        restart(options, &containerd, false)?;
    }
    if !diagnosis::live_shims().is_empty() {
        fail!(
            "a pod has started on this runtime meanwhile, so the binaries stay; delete it, and try again"
        );
    }
    for path in PROGRAMS.map(|name| options.bin_directory.join(name)) {
        fs::remove_file(&path).tolerate(Errno::ENOENT).context(format_args!("remove {path:?}"))?;
    }
    Ok(())
}

fn veto(options: &Options, reason: &str) -> Result<()> {
    fs::write(VETO, format!("{} {reason}", options.pod_uid)).context(VETO)
}

fn note_unproven(changes: &[Change]) -> Result<()> {
    let after = (!changes.is_empty()).then(|| serde_json::to_string(changes)).transpose()?;
    receipt::apply(&[Change { path: UNPROVEN.into(), before: None, after }], || Ok(()))
}

fn enter_host() -> Result<()> {
    let enter =
        || Ok::<_, std::io::Error>(setns(File::open("/proc/1/ns/mnt")?, CloneFlags::CLONE_NEWNS)?);
    enter().context("enter the node's mount namespace")
}

/// By rename, and only if it differs: running shims know their binary by its inode.
fn put_program(path: &Path, content: &[u8]) -> Result<()> {
    if fs::read(path).is_ok_and(|old| old == content) {
        return Ok(());
    }
    let draft = path.with_extension("new");
    let put = || -> Result<()> {
        fs::create_dir_all(path.with_file_name(""))?;
        fs::remove_file(&draft).tolerate(Errno::ENOENT)?;
        let mut file = File::options().write(true).create_new(true).mode(0o755).open(&draft)?;
        file.write_all(content).and_then(|()| file.sync_all())?;
        drop(file);
        containerd::output(Command::new(&draft).arg("--version"))?;
        Ok(fs::rename(&draft, path)?)
    };
    put()
        .inspect_err(|_| drop(fs::remove_file(&draft)))
        .context(format_args!("install {path:?}"))?;
    say(&format!("Installed {}.", path.display()));
    Ok(())
}

/// A value that an operator has written stays as it is.
fn set_trust(is_in_force: bool) -> Result<()> {
    let mut file = ConfigFile::read(names::SETTINGS.as_ref())?;
    let is_ours = file.get(&TRUST).map(|value| value.to_string().contains(TRUST_NOTE.trim()));
    match (is_ours, is_in_force) {
        (None, true) => {
            file.set(&TRUST, toml_edit::Value::from(true).decorated(" ", TRUST_NOTE))?
        }
        (Some(true), false) => file.remove(&TRUST),
        _ => return Ok(()),
    }
    save_settings(file)
}

/// Without a table or a file that has become empty.
fn save_settings(mut file: ConfigFile) -> Result<()> {
    if file.get(&TRUST[..1]).and_then(Item::as_table_like).is_some_and(|it| it.is_empty()) {
        file.remove(&TRUST[..1]);
    }
    let after = file.text().filter(|_| !file.is_blank());
    receipt::apply(&[Change { path: file.path, before: file.original, after }], || Ok(()))
}

fn configure(options: &Options) -> Result<()> {
    let outcome = install::run(&options.install)?;
    say(if outcome.diff.is_empty() { "The config is as it should be." } else { &outcome.diff });
    // An earlier try may have ended before it had restarted containerd.
    let earlier = fs::read(UNPROVEN).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok());
    let mut made: Vec<Change> = earlier.unwrap_or_default();
    made.extend(outcome.made);
    note_unproven(&made)?;
    let containerd = options.install.location.find()?;
    let has_changed = outcome.files.iter().any(|path| path != Path::new(names::SETTINGS));
    if !has_changed && is_loaded(&containerd, true).is_ok() {
        return note_unproven(&[]);
    }
    let Err(error) = restart(options, &containerd, true) else { return note_unproven(&[]) };
    veto(options, "containerd did not come back after this pod's first try")
        .or_warn("note the failure");
    if made.is_empty() {
        return Err(error);
    }
    let undo = |it: Change| Change { path: it.path, before: it.after, after: it.before };
    let undoing: Vec<_> = made.into_iter().rev().map(undo).collect();
    receipt::apply(&undoing, || note_unproven(&[]))
        .context(format_args!("{error}, and the config could not be restored"))?;
    let restarted = run_restart(options, &containerd).and_then(|()| {
        retry(options.restart_timeout, || Running::ask(&containerd.socket(&containerd.dump()?)))
    });
    match restarted {
        Ok(_) => fail!("{error}; the config is restored, and containerd runs again"),
        Err(again) => fail!("{error}; the config is restored, but {again}"),
    }
}

fn restart(options: &Options, containerd: &Containerd, with_handler: bool) -> Result<()> {
    run_restart(options, containerd)?;
    retry(options.restart_timeout, || is_loaded(containerd, with_handler))
        .context("containerd did not come back")
}

fn run_restart(options: &Options, containerd: &Containerd) -> Result<()> {
    let command = options.restart_command.clone().unwrap_or_else(|| containerd.restart_command());
    say(&format!("Running: {command}"));
    let mut shell = Command::new("/bin/sh")
        .args(["-c", &command])
        .process_group(0)
        .spawn()
        .context(&command)?;
    // systemctl waits for as long as a unit takes to start, which may be for ever.
    let ended = retry(options.restart_timeout, || {
        shell.try_wait()?.ok_or_else(|| Error::failed("it has not finished"))
    });
    if ended.is_err() {
        let _ = killpg(Pid::from_raw(shell.id() as i32), SIGKILL);
    }
    match ended.context(&command)? {
        status if status.success() => Ok(()),
        status => fail!("{command}: {status}"),
    }
}

fn is_loaded(containerd: &Containerd, with_handler: bool) -> Result<()> {
    let dump = containerd.dump()?;
    if dump.our_handler().is_some() != with_handler {
        fail!("its config has not been generated anew");
    }
    Running::ask(&containerd.socket(&dump))?.agrees_with(&dump)
}

fn set_label(options: &Options, api: &Api, label: &str, is_set: bool) -> Result<()> {
    let patch = json!({"metadata": {"labels": {label: is_set.then_some("true")}}});
    retry(API_TIMEOUT, || api.patch(&format!("/api/v1/nodes/{}", options.node), &patch)).map(drop)
}
