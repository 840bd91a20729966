//! The handler, in the form and the place that this containerd takes safely.

use std::path::{Path, PathBuf};

use runtime_spec::hostpath::{SOURCE_ANNOTATION, annotation};
use toml::Value;

use super::config_file::ConfigFile;
use super::containerd::{self, CRI_TABLES, Containerd, Dump, HANDLER, STOCK_RUNTIME, option, text};
use super::receipt::Change;
use crate::error::{Result, fail};
use crate::names;

pub(super) const DROP_IN: &str = "rust.toml";
pub(super) const ANNOTATIONS: [&str; 2] = [annotation::KEY, SOURCE_ANNOTATION];

/// What is taken over from the default handler, so that a pod notices no difference.
const INHERITED: [&str; 15] = [
    "base_runtime_spec",
    "cgroup_writable",
    "cni_conf_dir",
    "cni_max_conf_num",
    "container_annotations",
    "pod_annotations",
    "privileged_without_host_devices",
    "privileged_without_host_devices_all_devices_allowed",
    "snapshotter",
    "options.IoGid",
    "options.IoUid",
    "options.NoNewKeyring",
    "options.NoPivotRoot",
    "options.ShimCgroup",
    "options.SystemdCgroup",
];

pub(super) struct Handler<'a> {
    pub containerd: &'a Containerd,
    pub before: &'a Dump,
    pub under_stock_type: bool,
    /// The handler that is to be the default.
    pub default: &'a str,
}

impl Handler<'_> {
    /// Refuses what would load without complaint, and then harm pods.
    pub fn check(&self) -> Result<()> {
        let (before, old_name) = (self.before, self.before.default_handler());
        if self.under_stock_type && self.containerd.ignores_runtime_path() {
            fail!(
                "containerd 1.6 ignores runtime_path, and would run runc; leave out --runtime-path"
            );
        }
        let config_path =
            before.handler(HANDLER).and_then(|own| option(own, "ConfigPath")?.as_str());
        if self.under_stock_type && config_path.is_some_and(|path| !path.is_empty()) {
            fail!(
                "under runc's type, containerd drops the option ConfigPath; use {} instead",
                names::SETTINGS
            );
        }
        let Some(old) =
            before.handler(old_name).filter(|_| self.default == HANDLER && old_name != HANDLER)
        else {
            return Ok(());
        };
        let program = option(old, "BinaryName")
            .and_then(Value::as_str)
            .and_then(|name| name.rsplit('/').next());
        if text(old, "runtime_type") != STOCK_RUNTIME
            || !matches!(program, None | Some("" | "runc" | "crun"))
        {
            fail!(
                "the default handler {old_name:?} is not plain runc, so pods would lose what it gives them; leave out --default"
            );
        }
        // Unless the default has runc's type, containerd tells kubelet the driver of another.
        let differs = |other: &Value| {
            text(other, "runtime_type") == STOCK_RUNTIME
                && other.get("options").is_some()
                && containerd::uses_systemd(other) != containerd::uses_systemd(old)
        };
        if self.containerd.merges_by_key()
            && !self.under_stock_type
            && before.handlers().any(differs)
        {
            fail!(
                "the handlers disagree on SystemdCgroup, so kubelet's cgroup driver could change; add --runtime-path"
            );
        }
        Ok(())
    }

    /// A drop-in comes before the file that imports it.
    pub fn changes(&self, mut main: ConfigFile) -> Result<Vec<Change>> {
        let merges = self.containerd.merges_by_key();
        if main.is_blank() {
            main.set(&["version"], if merges { 3 } else { 2 })?;
        }
        let cri = match main.version() {
            ..=1 if !merges && main.get(&["plugins", CRI_TABLES[0]]).is_none() => "cri",
            version if !merges || version == 2 => CRI_TABLES[0],
            // 2.x takes a file without a version for one of its own.
            _ => CRI_TABLES[1],
        };
        let is_in_main = main.get(&["plugins", cri, "containerd", "runtimes", HANDLER]).is_some()
            && !imported_drop_ins(&main).iter().any(|path| path.exists());
        let mut drop_in = None;
        if merges && main.version() >= 2 && !is_in_main {
            let file = drop_in.insert(ConfigFile::read(&import_drop_in(&mut main)?)?);
            // With two versions about, containerd silently loses the CRI settings of one.
            file.set(&["version"], main.version())?;
            file.rename_cri(cri);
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

    pub fn verify(&self, after: &Dump) -> Result<()> {
        if let Some(key) = self.before.other_change(after) {
            fail!(
                "with the handler added, containerd would also change {key}; give the config and all its imports one version"
            );
        }
        if !after.handler(HANDLER).is_some_and(containerd::is_ours)
            || after.default_handler() != self.default
        {
            fail!(
                "containerd would not see the change, as an imported file overrides it; move that file's CRI settings into the main one"
            );
        }
        Ok(())
    }

    fn write_into<'a>(&'a self, file: &mut ConfigFile, cri: &'a str) -> Result<()> {
        let key = |keys: &[&'a str]| {
            [&["plugins", cri, "containerd", "runtimes", HANDLER], keys].concat()
        };
        file.set(
            &key(&["runtime_type"]),
            if self.under_stock_type { STOCK_RUNTIME } else { names::RUNTIME },
        )?;
        if let Some(path) = self.runtime_path()? {
            file.set(&key(&["runtime_path"]), &*path.to_string_lossy())?;
        }
        let model = self
            .before
            .handler(self.before.default_handler())
            .filter(|_| self.before.handler(HANDLER).is_none());
        let model = model
            .filter(|model| text(model, "runtime_type") == STOCK_RUNTIME)
            .and_then(Value::as_table);
        for (keys, value) in model.map(containerd::leaves).unwrap_or_default() {
            if INHERITED.contains(&&*keys.join(".")) {
                file.copy(&key(&keys), value)?;
            }
        }
        ANNOTATIONS
            .iter()
            .try_for_each(|name| file.add_to_list(&key(&["pod_annotations"]), name))?;
        let default = ["plugins", cri, "containerd", "default_runtime_name"];
        if self.default != self.before.default_handler() {
            file.set(&default, self.default)?;
        }
        Ok(())
    }

    /// `None` if containerd finds the shim by itself.
    fn runtime_path(&self) -> Result<Option<PathBuf>> {
        let old = self
            .before
            .handler(HANDLER)
            .map(|old| text(old, "runtime_path"))
            .filter(|path| !path.is_empty());
        let still_there =
            old.map(Path::new).filter(|path| path.is_file()).map(|path| (path.into(), false));
        let Some((shim, is_found)) = still_there.or_else(|| self.containerd.find_shim()) else {
            fail!("{} is not on the PATH; install it in /usr/local/bin first", names::BINARY);
        };
        if containerd::others_may_write(&shim) {
            fail!(
                "{shim:?} would run as root, and others may write it; install it in /usr/local/bin, as root's"
            );
        }
        Ok((self.under_stock_type || !is_found || old.is_some()).then_some(shim))
    }

    /// To containerd 1.x, a file that names one handler names them all.
    fn keep_built_in_handlers(&self, main: &mut ConfigFile, cri: &str) -> Result<()> {
        let runtimes = ["plugins", cri, "containerd", "runtimes"];
        if self.containerd.merges_by_key() || main.get(&runtimes).is_some() {
            return Ok(());
        }
        let mut settings =
            self.before.handler_table().map(containerd::leaves).unwrap_or_default().into_iter();
        settings
            .try_for_each(|(keys, value)| main.copy(&[&runtimes[..], &keys].concat(), value))?;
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
