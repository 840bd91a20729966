//! `install`: the handler, in the form and the place that this containerd takes safely.

use std::path::{Path, PathBuf};

use runtime_spec::hostpath::{SOURCE_ANNOTATION, annotation};
use serde::Serialize;

use super::Report;
use super::config_file::ConfigFile;
use super::containerd::{self, CRI_TABLES, Containerd, Dump, HANDLER, Location, STOCK_RUNTIME};
use super::receipt::{self, Change, Receipt};
use crate::error::{Error, Result, fail};
use crate::{bootstrap, names};

pub(super) const DROP_IN: &str = "rust.toml";
pub(super) const ANNOTATIONS: [&str; 2] = [annotation::KEY, SOURCE_ANNOTATION];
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
    let wanted = Handler {
        containerd: &containerd,
        before: &before,
        under_stock_type,
        is_default: options.default,
    };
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
        changes.insert(0, note_in_receipt(&containerd.config, &changes, &before)?);
        receipt::apply(&changes, || wanted.verify(&containerd.dump()?))?;
        outcome.notes.push("Now run: systemctl restart containerd. Running pods carry on.".into());
    }
    if containerd.hides_features() && !under_stock_type {
        let version = containerd.version;
        outcome.notes.push(format!(
            "On containerd {version}, {FEATURES} need: rust-shimctl install --runtime-path"
        ));
    }
    Ok(outcome)
}

struct Handler<'a> {
    containerd: &'a Containerd,
    before: &'a Dump,
    under_stock_type: bool,
    is_default: bool,
}

impl Handler<'_> {
    /// A drop-in comes before the file that imports it.
    fn changes(&self, mut main: ConfigFile) -> Result<Vec<Change>> {
        let merges = self.containerd.merges_by_key();
        if main.is_blank() {
            main.set(&["version"], if merges { 3 } else { 2 })?;
        }
        let cri = match main.version() {
            ..=1 if !merges => "cri",
            2 => CRI_TABLES[0],
            // 2.x takes a file without a version for one of its own.
            _ => CRI_TABLES[1],
        };
        let is_in_main = main.get(&["plugins", cri, "containerd", "runtimes", HANDLER]).is_some();
        let mut drop_in = None;
        if merges && main.version() >= 2 && !is_in_main {
            let file = drop_in.insert(ConfigFile::read(&import_drop_in(&mut main)?)?);
            // With two versions about, containerd silently loses the CRI settings of one.
            if file.version() != main.version() {
                file.remove_handler(None)?;
                file.set(&["version"], main.version())?;
            }
            self.write_into(file, cri)?;
        } else {
            self.keep_built_in_handlers(&mut main, cri)?;
            self.write_into(&mut main, cri)?;
        }
        let change = |file: ConfigFile| Change {
            after: file.text(),
            path: file.path,
            before: file.original,
        };
        Ok(drop_in
            .into_iter()
            .chain([main])
            .map(change)
            .filter(|it| it.before != it.after)
            .collect())
    }

    fn write_into(&self, file: &mut ConfigFile, cri: &str) -> Result<()> {
        let Some((shim, is_found)) = self.containerd.find_shim() else {
            fail!("{} is not on the PATH; install it in /usr/local/bin first", names::BINARY);
        };
        let key = |keys: &[&'static str]| {
            [&["plugins", cri, "containerd", "runtimes", HANDLER], keys].concat()
        };
        file.set(
            &key(&["runtime_type"]),
            if self.under_stock_type { STOCK_RUNTIME } else { names::RUNTIME },
        )?;
        if self.under_stock_type || !is_found {
            let path = shim
                .to_str()
                .ok_or_else(|| Error::failed(format_args!("{shim:?} is not UTF-8")))?;
            file.set(&key(&["runtime_path"]), path)?;
        }
        ANNOTATIONS
            .iter()
            .try_for_each(|name| file.add_to_list(&key(&["pod_annotations"]), name))?;

        // A pod should notice no difference, and containerd tells kubelet the default's cgroup driver.
        let model =
            self.before.handler(HANDLER).or(self.before.handler(self.before.default_handler()));
        for name in ["base_runtime_spec", "snapshotter"] {
            if let Some(value) =
                model.map(|model| containerd::text(model, name)).filter(|it| !it.is_empty())
            {
                file.set(&key(&[name]), value)?;
            }
        }
        if model.is_some_and(containerd::uses_systemd) {
            file.set(&key(&["options", "SystemdCgroup"]), true)?;
        }
        if self.is_default {
            file.set(&["plugins", cri, "containerd", "default_runtime_name"], HANDLER)?;
        }
        Ok(())
    }

    /// To containerd 1.x, a file that names one handler names them all.
    fn keep_built_in_handlers(&self, main: &mut ConfigFile, cri: &str) -> Result<()> {
        let runtimes = ["plugins", cri, "containerd", "runtimes"];
        if self.containerd.merges_by_key() || main.get(&runtimes).is_some() {
            return Ok(());
        }
        for (keys, value) in self.before.handlers().map(containerd::leaves).unwrap_or_default() {
            // Whatever else is set, the comparison of the dumps reports.
            if let Some(text) = value.as_str() {
                main.set(&[&runtimes[..], &keys].concat(), text)?;
            }
        }
        Ok(())
    }

    fn verify(&self, after: &Dump) -> Result<()> {
        let default = if self.is_default { HANDLER } else { self.before.default_handler() };
        if let Some(key) = self.before.other_change(after) {
            fail!(
                "with the handler added, containerd would also change {key}; give the config and all its imports one version"
            );
        }
        if !after.handler(HANDLER).is_some_and(containerd::is_ours)
            || after.default_handler() != default
        {
            fail!(
                "containerd would not see the change, because an imported file overrides it; name that file with --containerd-config"
            );
        }
        Ok(())
    }
}

/// Returns where the drop-in goes, having made sure that `main` imports it.
fn import_drop_in(main: &mut ConfigFile) -> Result<PathBuf> {
    if let Some(path) = imported_drop_ins(main).into_iter().next() {
        return Ok(path);
    }
    // Files that lie there unread must stay so. A pattern, unlike a name, may match nothing.
    let directory = main.path.with_file_name("conf.d");
    let is_unused = std::fs::read_dir(&directory).into_iter().flatten().next().is_none();
    let pattern = directory.join(if is_unused { "*.toml" } else { "rust*.toml" });
    main.add_to_list(&["imports"], &pattern.to_string_lossy())?;
    Ok(directory.join(DROP_IN))
}

/// The places where `main` would import our drop-in from.
pub(super) fn imported_drop_ins(main: &ConfigFile) -> Vec<PathBuf> {
    let patterns =
        main.list(&["imports"]).into_iter().map(|entry| main.path.with_file_name("").join(entry));
    let takes_ours = |pattern: &PathBuf| {
        ["*.toml", "rust*.toml", DROP_IN].iter().any(|name| pattern.ends_with(name))
            && !pattern.with_file_name("").to_string_lossy().contains(['*', '?', '['])
    };
    patterns.filter(takes_ours).map(|pattern| pattern.with_file_name(DROP_IN)).collect()
}

fn note_in_receipt(config: &Path, changes: &[Change], before: &Dump) -> Result<Change> {
    let mut receipt = Receipt::read(config)?;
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
