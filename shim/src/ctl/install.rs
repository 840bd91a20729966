//! `install`: writes the handler, and takes it back if containerd's config shows any other change.

use std::path::{Path, PathBuf};

use serde::Serialize;

use super::Report;
use super::config_file::ConfigFile;
use super::containerd::{Containerd, Location, ShimFile};
use super::distribution::Kind;
use super::dump::{Dump, HANDLER};
use super::form::{self, Form};
use super::fragment::Fragment;
use super::handler::Handler;
use super::receipt::{self, Change, Receipt};
use crate::base::error::{Result, fail};
use crate::base::names;
use crate::bootstrap;
use crate::node::settings;

const NEW_SETTINGS: &str = "\
# Only static pods are refused a missing hostPath. `rust-shimctl audit` shows who else would be.
[hostpath]
missing = \"static\"
";

#[derive(clap::Args)]
pub(super) struct Options {
    #[command(flatten)]
    pub location: Location,
    /// Make it the default handler, which is the only way to protect static pods
    ///
    /// Unless the shim's settings have the key, this also sets missing = "static" there, so that DaemonSets that count on a missing hostPath being made keep working.
    #[arg(long)]
    default: bool,
    /// Give the default back to the handler that had it. Pods move over as they are made anew
    #[arg(long, conflicts_with = "default")]
    no_default: bool,
    /// Register the shim by its path, under runc's runtime type
    ///
    /// A first install chooses this where pods with hostUsers: false or recursive read-only mounts
    /// need it, and says so. Installing again keeps the form that is there.
    #[arg(long)]
    runtime_path: bool,
    /// Register the shim under its own runtime type, io.containerd.rust.v2
    #[arg(long, conflicts_with = "runtime_path")]
    no_runtime_path: bool,
    /// Show the changes without making them
    #[arg(long)]
    pub dry_run: bool,
}

/// Of `install` or `uninstall`.
#[derive(Serialize)]
pub(super) struct Outcome {
    pub dry_run: bool,
    pub files: Vec<PathBuf>,
    pub diff: String,
    pub notes: Vec<String>,
    /// In order, with the receipt's.
    #[serde(skip)]
    pub made: Vec<Change>,
}

pub(super) fn run(options: &Options) -> Result<Outcome> {
    let _turn = receipt::take_turn()?;
    bootstrap::check_kernel()?;
    let containerd = options.location.find()?;
    let main = ConfigFile::read(&containerd.config)?;
    let mut before = containerd.dump()?;
    if before.disables_cri() {
        fail!(
            "{:?} disables CRI, which handlers belong to; take it out of disabled_plugins. ctr and Docker need no handler",
            main.path
        );
    }
    if before.is_name_taken() {
        fail!("containerd already has a handler {HANDLER:?}, for another runtime");
    }

    let fragment = Fragment::if_needed(&containerd, &main)?;
    if fragment
        .as_ref()
        .is_some_and(|it| it.content.original.is_none() && !it.has_handler_by_hand())
    {
        // The generated config may be from before an `uninstall`.
        before.forget_handler();
    }
    let old_form = before.handler(HANDLER).map(Form::of);
    let (form, reason) = match (options.runtime_path, options.no_runtime_path, old_form) {
        (true, ..) => (Form::ByPath, None),
        (_, true, _) => (Form::OwnType, None),
        (.., Some(old)) => (old, None),
        (.., None) => match form::reason_for_path(&containerd, &before) {
            None => (Form::OwnType, None),
            reason => (Form::ByPath, reason),
        },
    };
    let receipt = Receipt::read(&containerd.config)?;
    let earlier_default = receipt.earlier_default.clone();
    let default = match before.default_handler() {
        _ if options.default => HANDLER,
        HANDLER if options.no_default => earlier_default.as_deref().unwrap_or("runc"),
        unchanged => unchanged,
    };
    let wanted = Handler { containerd: &containerd, before: &before, form, default };
    wanted.check()?;
    let is_generated = containerd.distribution.kind == Kind::Plain
        && main.original.as_ref().is_some_and(|text| text.contains("DO NOT EDIT"));
    let is_seen_at_once = fragment.is_none();
    let verify = |after: &Dump| if is_seen_at_once { wanted.verify(after) } else { Ok(()) };
    let mut changes = match fragment {
        Some(fragment) => wanted.changes_in(fragment, &main)?,
        None => wanted.changes(main)?,
    };
    if options.default {
        changes.splice(..0, sparing_other_pods(before.chosen_settings())?);
    }

    let mut outcome = Outcome::new(&changes, options.dry_run);
    if changes.is_empty() {
        verify(&before)?;
        outcome.notes.push(format!("The handler {HANDLER:?} is installed already."));
    } else if !options.dry_run {
        changes.insert(0, note_in_receipt(receipt, &containerd.config, &changes, &before)?);
        receipt::apply(&changes, || verify(&containerd.dump()?))?;
        outcome.made = changes;
        outcome
            .notes
            .push(format!("Now run: {}. Running pods carry on.", containerd.restart_command()));
    }
    outcome.notes.extend(reason.map(|reason| {
        format!("The shim is registered by its path, under runc's type, because {reason}.")
    }));
    if containerd.distribution.kind == Kind::K0s && !is_seen_at_once {
        outcome.notes.push("Warning: k0s 1.36 refuses a drop-in of this version; uninstall before you upgrade to it.".into());
    }
    if is_generated {
        outcome.notes.push(
            "The config is generated: make the same change in its template, or it will be lost."
                .into(),
        );
    }
    outcome.notes.extend(obstacles(&containerd, &before));
    if !options.dry_run {
        let losses = form::losses(&containerd, &containerd.dump()?).into_iter();
        outcome.notes.extend(losses.map(|(loss, cure)| format!("Warning: {loss}; {cure}.")));
    }
    Ok(outcome)
}

/// What would keep a correct config from taking effect.
fn obstacles(containerd: &Containerd, dump: &Dump) -> Vec<String> {
    let mut notes = Vec::new();
    if !containerd.socket(dump).exists() {
        notes.push(format!("No containerd is running with {:?}.", containerd.config));
    }
    if containerd.ignores_runtime_path()
        && let Some(ShimFile { path, is_found: false }) = containerd.find_shim()
    {
        notes.push(format!(
            "containerd 1.6 looks only on its own PATH: make sure that it finds {path:?}."
        ));
    }
    notes
}

/// The default handler gets every pod, and some count on a directory for a missing hostPath.
fn sparing_other_pods(chosen: Option<&Path>) -> Result<Option<Change>> {
    if settings::layers(chosen)?.sets("hostpath", "missing") {
        return Ok(None);
    }
    let mut file = ConfigFile::read(chosen.unwrap_or(Path::new(names::SETTINGS)))?;
    file.set(&["hostpath", "missing"], "static")?;
    let after = if file.original.is_some() { file.text() } else { Some(NEW_SETTINGS.to_owned()) };
    Ok(Some(Change { path: file.path, before: file.original, after }))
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
        Self {
            dry_run,
            files,
            diff: changes.iter().map(Change::diff).collect(),
            notes,
            made: Vec::new(),
        }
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
