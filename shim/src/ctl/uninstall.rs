//! `uninstall`: the reverse of `install`, or of the same done by hand.

use std::path::Path;

use super::config_file::{ConfigFile, DROP_IN};
use super::containerd::Location;
use super::diagnosis;
use super::distribution::{Distribution, Kind};
use super::dump::HANDLER;
use super::fragment::{self, Fragment, K0S_DROP_IN};
use super::install::Outcome;
use super::receipt::{self, Change, Receipt};
use crate::base::error::{Result, fail};

#[derive(clap::Args)]
pub(super) struct Options {
    #[command(flatten)]
    pub location: Location,
    /// Show the changes without making them
    #[arg(long)]
    pub dry_run: bool,
}

pub(super) fn run(options: &Options) -> Result<Outcome> {
    let _turn = receipt::take_turn()?;
    // Without its handler a pod takes no exec, and without its binary it would be started twice.
    if let shims @ [first, ..] = &diagnosis::live_shims()[..] {
        fail!(
            "{} shim(s) are alive, such as pid {first}; drain the node first, and if this is the default handler, see `install --no-default`. `rust-shimctl ps` lists their tasks",
            shims.len()
        );
    }
    let distribution = options.location.distribution()?;
    let config = distribution.config.clone();
    let receipt = Receipt::read(&config)?;
    // containerd may be gone already, or unable to load the very thing that is to be removed.
    let before = options.location.find().and_then(|found| Ok((found.dump()?, found))).ok();
    let is_anothers = before.as_ref().is_some_and(|(dump, _)| dump.is_name_taken());
    let mut changes = if is_anothers { Vec::new() } else { changes(&distribution, &receipt)? };
    // The generated config changes only when the distribution starts again.
    let is_fragment =
        |it: &Change| fragment::is_template(&it.path) || it.path == Path::new(K0S_DROP_IN);
    let is_seen_at_once = !changes.iter().any(is_fragment);

    let mut outcome = Outcome::new(&changes, options.dry_run);
    let verify = || {
        let Some((before, containerd)) =
            before.as_ref().filter(|_| !is_anothers && is_seen_at_once)
        else {
            return Ok(());
        };
        let after = containerd.dump()?;
        if let Some(key) = before.other_change(&after) {
            fail!(
                "with the handler removed, containerd would also change {key}; remove it by hand"
            );
        }
        if after.handler(HANDLER).is_some() || after.default_handler() == HANDLER {
            fail!("an imported file names the handler too; take it out of that file first");
        }
        Ok(())
    };
    if !options.dry_run {
        changes.push(receipt.removal(&config));
        receipt::apply(&changes, verify)?;
        receipt::remove_if_empty(receipt.directories);
    }
    if outcome.files.is_empty() {
        outcome.notes.push(format!("The handler {HANDLER:?} is not installed."));
    } else if !options.dry_run {
        let unit = distribution.unit();
        outcome
            .notes
            .push(format!("Now run: systemctl restart {unit}. Remove the binary after that."));
    }
    Ok(outcome)
}

fn changes(distribution: &Distribution, receipt: &Receipt) -> Result<Vec<Change>> {
    let config = distribution.config.as_path();
    let main = ConfigFile::read(config)?;
    let is_generated = Fragment::for_generated(distribution.kind, &main)?.is_some();
    let mut paths = Vec::from_iter((!is_generated).then(|| config.to_owned()));
    let mut drop_ins = main.imported_drop_ins();
    drop_ins.extend((distribution.kind == Kind::K0s).then(|| K0S_DROP_IN.into()));
    for path in receipt.changes.iter().map(|change| change.path.clone()).chain(drop_ins) {
        if !paths.contains(&path) && !fragment::is_template(&path) {
            paths.push(path);
        }
    }
    let mut changes: Vec<_> =
        Fragment::all_beside(config)?.into_iter().map(Fragment::removal).collect();
    for path in &paths {
        let installed = receipt.changes.iter().find(|change| change.path == *path);
        let file = match ConfigFile::read(path) {
            // The shim's own settings, which someone has made their own.
            Err(_) if path == Path::new(crate::base::names::SETTINGS) => continue,
            file => file?,
        };
        // Others may have come to rely on the import that we added.
        let can_restore =
            |it: &&Change| it.after == file.original && (path != config || !has_strangers(&file));
        let text = installed.filter(can_restore).map_or(&file.original, |change| &change.before);
        // It may have had a handler before, written by hand.
        let mut restored = ConfigFile::parse(path, text.clone())?;
        restored.remove_handler(receipt.earlier_default.as_deref())?;
        changes.push(Change { path: path.clone(), before: file.original, after: restored.text() });
    }
    changes.retain(|change| change.before != change.after);
    Ok(changes)
}

/// Whether another's drop-in lies beside ours, in a directory that `main` imports as a whole.
fn has_strangers(main: &ConfigFile) -> bool {
    let directory = main.path.with_file_name("conf.d");
    let is_imported =
        main.list(&["imports"]).iter().any(|entry| directory.join("*.toml") == Path::new(entry));
    let mut files = std::fs::read_dir(directory).into_iter().flatten().flatten();
    is_imported && files.any(|file| file.file_name() != DROP_IN)
}
