//! `install`: writes the handler, and takes it back if containerd's config shows any other change.

use std::path::{Path, PathBuf};

use serde::Serialize;

use super::Report;
use super::config_file::ConfigFile;
use super::containerd::{self, Dump, HANDLER, Location, STOCK_RUNTIME};
use super::handler::Handler;
use super::receipt::{self, Change, Receipt};
use crate::error::{Result, fail};
use crate::{bootstrap, names};

pub(super) const FEATURES: &str = "pods with hostUsers: false or recursive read-only mounts";

const DEFAULT_SETTINGS: &str = "\
# Only static pods are refused a missing hostPath. Some DaemonSets rely on getting a directory.
[hostpath]
missing = \"static\"
";

#[derive(clap::Args)]
pub(super) struct Options {
    #[command(flatten)]
    location: Location,
    /// Make it the default handler, which is the only way to protect static pods
    ///
    /// Unless /etc/containerd-shim-rust/config.toml exists, this also writes it with missing =
    /// "static", so that DaemonSets that count on a missing hostPath being made keep working.
    #[arg(long)]
    default: bool,
    /// Give the default back to the handler that had it. Pods move over as they are made anew
    #[arg(long, conflicts_with = "default")]
    no_default: bool,
    /// Register the shim by its path, under runc's runtime type
    ///
    /// containerd 2.0 to 2.2.6 and 2.3.0 to 2.3.3 ask no other type for its features. There, kubelet
    /// otherwise refuses pods with hostUsers: false or recursive read-only mounts.
    #[arg(long)]
    runtime_path: bool,
    /// Show the changes without making them
    #[arg(long)]
    dry_run: bool,
}

/// Of `install` or `uninstall`.
#[derive(Serialize)]
pub(super) struct Outcome {
    pub dry_run: bool,
    pub files: Vec<PathBuf>,
    pub diff: String,
    pub notes: Vec<String>,
}

pub(super) fn run(options: &Options) -> Result<Outcome> {
    let _turn = receipt::take_turn()?;
    bootstrap::check_kernel()?;
    let containerd = options.location.find()?;
    let main = ConfigFile::read(&containerd.config)?;
    let before = containerd.dump()?;
    if before.disables_cri() {
        fail!(
            "{:?} disables CRI, which handlers belong to; take it out of disabled_plugins. ctr and Docker need no handler",
            main.path
        );
    }
    if before.handler(HANDLER).is_some_and(|handler| !containerd::is_ours(handler)) {
        fail!("containerd already has a handler {HANDLER:?}, for another runtime");
    }

    let under_stock_type = options.runtime_path
        || before
            .handler(HANDLER)
            .is_some_and(|old| containerd::text(old, "runtime_type") == STOCK_RUNTIME);
    let receipt = Receipt::read(&containerd.config)?;
    let earlier_default = receipt.earlier_default.clone();
    let default = match before.default_handler() {
        _ if options.default => HANDLER,
        HANDLER if options.no_default => earlier_default.as_deref().unwrap_or("runc"),
        unchanged => unchanged,
    };
    let wanted = Handler { containerd: &containerd, before: &before, under_stock_type, default };
    wanted.check()?;
    let is_generated = main.original.as_ref().is_some_and(|text| text.contains("DO NOT EDIT"));
    let mut changes = wanted.changes(main)?;
    if options.default && Path::new(names::SETTINGS).symlink_metadata().is_err() {
        let after = Some(DEFAULT_SETTINGS.to_owned());
        changes.insert(0, Change { path: names::SETTINGS.into(), before: None, after });
    }

    let mut outcome = Outcome::new(&changes, options.dry_run);
    if changes.is_empty() {
        wanted.verify(&before)?;
        outcome.notes.push(format!("The handler {HANDLER:?} is installed already."));
    } else if !options.dry_run {
        changes.insert(0, note_in_receipt(receipt, &containerd.config, &changes, &before)?);
        receipt::apply(&changes, || wanted.verify(&containerd.dump()?))?;
        outcome.notes.push("Now run: systemctl restart containerd. Running pods carry on.".into());
    }
    if is_generated {
        outcome.notes.push(
            "The config is generated: make the same change in its template, or it will be lost."
                .into(),
        );
    }
    if containerd.started().is_none() {
        outcome.notes.push(format!("No containerd is running with {:?}.", containerd.config));
    }
    if let Some((shim, false)) =
        containerd.find_shim().filter(|_| containerd.ignores_runtime_path())
    {
        outcome.notes.push(format!(
            "containerd 1.6 looks only on its own PATH: make sure that it finds {shim:?}."
        ));
    }
    if containerd.hides_features() && !under_stock_type {
        let version = containerd.version;
        outcome.notes.push(format!(
            "On containerd {version}, {FEATURES} need: rust-shimctl install --runtime-path"
        ));
    }
    Ok(outcome)
}

fn note_in_receipt(
    mut receipt: Receipt,
    config: &Path,
    changes: &[Change],
    before: &Dump,
) -> Result<Change> {
    if before.default_handler() != HANDLER {
        receipt.earlier_default = Some(before.default_handler().to_owned());
    }
    for change in changes {
        receipt.directories.extend(change.missing_directories());
        match receipt.changes.iter_mut().find(|earlier| earlier.path == change.path) {
            Some(earlier) if earlier.after == change.before => {
                earlier.after.clone_from(&change.after)
            }
            // Someone has edited it since, so `uninstall` must edit it too.
            Some(_) => {}
            None => receipt.changes.push(change.clone()),
        }
    }
    receipt.saving(config)
}

impl Outcome {
    pub fn new(changes: &[Change], dry_run: bool) -> Self {
        let files = changes.iter().map(|change| change.path.clone()).collect();
        let notes =
            Vec::from_iter(dry_run.then(|| "This was a dry run: nothing was changed.".to_owned()));
        Self { dry_run, files, diff: changes.iter().map(Change::diff).collect(), notes }
    }
}

impl Report for Outcome {
    fn text(&self) -> String {
        format!(
            "{}{}{}\n",
            self.diff,
            if self.diff.is_empty() { "" } else { "\n" },
            self.notes.join("\n")
        )
    }
}
