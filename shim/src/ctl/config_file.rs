//! One of containerd's config files, edited so that its comments and line ends survive.

use std::path::{Path, PathBuf};

use nix::errno::Errno;
use toml_edit::{Array, DocumentMut, Item, Table, TableLike, Value};

use super::dump::{CRI_TABLES, HANDLER};
use crate::base::error::{Context, Error, Result, Tolerate, fail};
use crate::linux::files;

pub(super) const MAX_BYTES: usize = 1 << 20;
pub(super) const DROP_IN: &str = "rust.toml";
const BOM: &str = "\u{feff}";

pub(super) struct ConfigFile {
    pub path: PathBuf,
    /// `None` if there is no such file.
    pub original: Option<String>,
    document: DocumentMut,
    is_changed: bool,
}

/// `None` if there is no such file.
pub(super) fn read_text(path: &Path, limit: usize) -> Result<Option<String>> {
    let bytes = files::read_at_most(path, limit + 1).tolerate(Errno::ENOENT);
    match bytes.context(format_args!("read {path:?}"))? {
        Some(bytes) if bytes.len() > limit => {
            fail!("{path:?} is larger than the limit of {} MiB", limit >> 20)
        }
        bytes => {
            bytes.map(String::from_utf8).transpose().or_else(|_| fail!("{path:?} is not UTF-8"))
        }
    }
}

impl ConfigFile {
    pub fn read(path: &Path) -> Result<Self> {
        Self::parse(path, read_text(path, MAX_BYTES)?)
    }

    pub fn parse(path: &Path, original: Option<String>) -> Result<Self> {
        let text =
            original.as_deref().unwrap_or_default().trim_start_matches(BOM).replace("\r\n", "\n");
        let document = text.parse().map_err(|error: toml_edit::TomlError| {
            let before = text.bytes().take(error.span().unwrap_or_default().start);
            let line = 1 + before.filter(|byte| *byte == b'\n').count();
            Error::failed(format_args!("{}: line {line}: {}", path.display(), error.message()))
        })?;
        Ok(Self { path: path.to_owned(), original, document, is_changed: false })
    }

    /// `None` if there is no such file, and nothing has been set.
    pub fn text(&self) -> Option<String> {
        if !self.is_changed {
            return self.original.clone();
        }
        let (original, text) =
            (self.original.as_deref().unwrap_or_default(), self.document.to_string());
        let text = if original.contains("\r\n") { text.replace('\n', "\r\n") } else { text };
        Some(if original.starts_with(BOM) { BOM.to_owned() + &text } else { text })
    }

    pub fn version(&self) -> i64 {
        self.get(&["version"]).and_then(Item::as_integer).unwrap_or(1)
    }

    /// The places that it would import our drop-in from.
    pub fn imported_drop_ins(&self) -> Vec<PathBuf> {
        let patterns = self
            .list(&["imports"])
            .into_iter()
            .map(|entry| self.path.with_file_name("").join(entry));
        let takes_ours = |pattern: &PathBuf| {
            ["*.toml", "rust*.toml", DROP_IN].iter().any(|name| pattern.ends_with(name))
                && !pattern.with_file_name("").to_string_lossy().contains(['*', '?', '['])
        };
        patterns.filter(takes_ours).map(|pattern| pattern.with_file_name(DROP_IN)).collect()
    }

    pub fn is_blank(&self) -> bool {
        self.document.is_empty()
    }

    pub fn list(&self, keys: &[&str]) -> Vec<&str> {
        self.get(keys)
            .and_then(Item::as_array)
            .into_iter()
            .flatten()
            .filter_map(Value::as_str)
            .collect()
    }

    pub fn get(&self, keys: &[&str]) -> Option<&Item> {
        keys.iter().try_fold(self.document.as_item(), |item, key| item.get(key))
    }

    /// Makes the tables on the way. A value that is already right is left as it is written.
    pub fn set(&mut self, keys: &[&str], value: impl Into<Value>) -> Result<()> {
        let Some((key, parents)) = keys.split_last() else { return Ok(()) };
        let mut table: &mut dyn TableLike = self.document.as_table_mut();
        for parent in parents {
            if !table.contains_key(parent) {
                let mut new = Table::new();
                new.set_implicit(true);
                table.insert(parent, new.into());
            }
            let inner = table.get_mut(parent).and_then(Item::as_table_like_mut);
            table = inner.ok_or_else(|| {
                Error::failed(format_args!("{:?}: {parent} is not a table", self.path))
            })?;
        }
        let mut value = value.into();
        match table.get_mut(key).and_then(Item::as_value_mut) {
            Some(old) if meaning(old) == meaning(&value) => return Ok(()),
            Some(old) => {
                *value.decor_mut() = old.decor().clone();
                *old = value;
            }
            None => drop(table.insert(key, value.into())),
        }
        self.is_changed = true;
        Ok(())
    }

    /// Sets a value from containerd's dump.
    pub fn copy(&mut self, keys: &[&str], value: &toml::Value) -> Result<()> {
        match value {
            toml::Value::String(text) => self.set(keys, text),
            toml::Value::Integer(number) => self.set(keys, *number),
            toml::Value::Boolean(switch) => self.set(keys, *switch),
            list => self.set(
                keys,
                Array::from_iter(
                    list.as_array().into_iter().flatten().filter_map(toml::Value::as_str),
                ),
            ),
        }
    }

    /// Gives CRI's table the name that it has in another version.
    pub fn rename_cri(&mut self, name: &str) {
        let plugins = self.document.get_mut("plugins").and_then(Item::as_table_like_mut);
        let Some(plugins) = plugins.filter(|plugins| !plugins.contains_key(name)) else { return };
        if let Some(table) = CRI_TABLES.iter().find_map(|old| plugins.remove(old)) {
            plugins.insert(name, table);
            self.is_changed = true;
        }
    }

    pub fn add_to_list(&mut self, keys: &[&str], entry: &str) -> Result<()> {
        if self.list(keys).contains(&entry) {
            return Ok(());
        }
        let mut list = self.get(keys).and_then(Item::as_array).cloned().unwrap_or_else(Array::new);
        list.push(entry);
        self.set(keys, list)
    }

    /// Takes out our handler, and gives the default back to `earlier_default`.
    pub fn remove_handler(&mut self, earlier_default: Option<&str>) -> Result<()> {
        for cri in CRI_TABLES.into_iter().chain(["cri"]) {
            self.remove(&["plugins", cri, "containerd", "runtimes", HANDLER]);
            let default = ["plugins", cri, "containerd", "default_runtime_name"];
            if self.get(&default).and_then(Item::as_str) == Some(HANDLER) {
                self.set(&default, earlier_default.unwrap_or("runc"))?;
            }
        }
        Ok(())
    }

    pub fn remove(&mut self, keys: &[&str]) {
        let Some((key, parents)) = keys.split_last() else { return };
        let root: &mut dyn TableLike = self.document.as_table_mut();
        let table =
            parents.iter().try_fold(root, |table, key| table.get_mut(key)?.as_table_like_mut());
        self.is_changed |= table.and_then(|table| table.remove(key)).is_some();
    }
}

/// Without its quoting, spaces and comments.
fn meaning(value: &Value) -> Option<toml::Table> {
    format!("value = {value}").parse().ok()
}
