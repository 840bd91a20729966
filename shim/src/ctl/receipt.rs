//! Changing several files as one, and remembering how to put them back.
//!
//! Later releases must read a receipt: add only optional fields, and never change a meaning.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use serde::{Deserialize, Serialize};

use super::config_file::read_text;
use crate::base::error::{Context, Error, Result, Tolerate, fail};

const FORMAT: u32 = 1;

/// `None` stands for no file.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Change {
    pub path: PathBuf,
    pub before: Option<String>,
    pub after: Option<String>,
}

/// What `install` has done. It is kept beside containerd's config.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Receipt {
    format: u32,
    pub changes: Vec<Change>,
    pub directories: Vec<PathBuf>,
    pub earlier_default: Option<String>,
    /// As it was read.
    #[serde(skip)]
    text: Option<String>,
}

impl Change {
    pub fn diff(&self) -> String {
        let [before, after] = [&self.before, &self.after];
        let name = |text: &Option<String>| {
            if text.is_some() { self.path.to_string_lossy() } else { "/dev/null".into() }
        };
        let texts = [before, after].map(|text| text.as_deref().unwrap_or_default());
        let diff = similar::TextDiff::from_lines(texts[0], texts[1]);
        diff.unified_diff().header(&name(before), &name(after)).to_string()
    }

    /// Those on the way to it that do not exist, deepest first.
    pub fn missing_directories(&self) -> impl Iterator<Item = PathBuf> {
        self.path.ancestors().skip(1).take_while(|path| !path.exists()).map(Path::to_owned)
    }
}

impl Receipt {
    pub fn read(config: &Path) -> Result<Self> {
        let path = hidden_beside(config, "rust-shimctl");
        let Some(text) = read_text(&path, 16 << 20)? else { return Ok(Self::default()) };
        let receipt: Self = serde_json::from_str(&text).context(format_args!("read {path:?}"))?;
        if receipt.format > FORMAT {
            fail!("a newer rust-shimctl wrote {path:?}; use that one");
        }
        Ok(Self { text: Some(text), ..receipt })
    }

    pub fn saving(mut self, config: &Path) -> Result<Change> {
        self.format = FORMAT;
        Ok(Change { after: Some(serde_json::to_string_pretty(&self)?), ..self.removal(config) })
    }

    pub fn removal(&self, config: &Path) -> Change {
        Change {
            path: hidden_beside(config, "rust-shimctl"),
            before: self.text.clone(),
            after: None,
        }
    }
}

/// Makes the changes in order, and takes them all back if one fails, or `verify` does.
pub(super) fn apply(changes: &[Change], verify: impl FnOnce() -> Result<()>) -> Result<()> {
    let directories: Vec<_> = changes.iter().flat_map(Change::missing_directories).collect();
    let mut done = Vec::new();
    let written = changes.iter().try_for_each(|change| {
        write(&change.path, change.after.as_deref()).map(|()| done.push(change))
    });
    let Err(error) = written.and_then(|()| verify()) else { return Ok(()) };
    for change in done.iter().rev() {
        write(&change.path, change.before.as_deref())
            .context(format_args!("{error}, and it could not be undone"))?;
    }
    remove_if_empty(directories);
    Err(Error::failed(format_args!("{error}; nothing was changed")))
}

pub(super) fn remove_if_empty(mut directories: Vec<PathBuf>) {
    directories.sort();
    for path in directories.iter().rev() {
        let _ = fs::remove_dir(path);
    }
}

/// Keeps a second `install` or `uninstall` waiting while the returned file is open.
pub(super) fn take_turn() -> Result<File> {
    let own = File::open("/proc/self/exe")?;
    Ok(own.lock().map(|()| own)?)
}

/// By rename, with the old file's owner and mode. A symlink stays one.
fn write(path: &Path, text: Option<&str>) -> Result<()> {
    let target = path.canonicalize().unwrap_or_else(|_| path.to_owned());
    let (directory, draft) = (target.parent().unwrap_or(&target), hidden_beside(&target, "new"));
    let replace = || -> io::Result<()> {
        let Some(text) = text else {
            return fs::remove_file(path).tolerate(Errno::ENOENT).map(drop);
        };
        fs::create_dir_all(directory)?;
        fs::remove_file(&draft).tolerate(Errno::ENOENT)?;
        // A config can hold registry passwords, and so then does the receipt.
        let mode = if path.extension().is_some_and(|end| end == "toml") && !target.exists() {
            0o644
        } else {
            0o600
        };
        let mut file = File::options().write(true).create_new(true).mode(mode).open(&draft)?;
        if let Ok(old) = fs::metadata(&target) {
            fchown(&file, Some(old.uid()), Some(old.gid()))?;
            file.set_permissions(old.permissions())?;
        }
        file.write_all(text.as_bytes()).and_then(|()| file.sync_all())?;
        fs::rename(&draft, &target).and_then(|()| File::open(directory)?.sync_all())
    };
    replace().inspect_err(|_| drop(fs::remove_file(&draft))).context(format_args!("write {path:?}"))
}

/// Under a name that no `*.toml` import takes in.
fn hidden_beside(path: &Path, ending: &str) -> PathBuf {
    path.with_file_name(format!(".{}.{ending}", path.file_name().unwrap_or_default().display()))
}
