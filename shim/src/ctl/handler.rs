//! The handler, in the form and the place that this containerd takes safely.

use std::path::{Path, PathBuf};

use runtime_spec::hostpath::{SOURCE_ANNOTATION, annotation};
use toml::Value;
use toml_edit::Item;

use super::config_file::{ConfigFile, DROP_IN};
use super::containerd::{self, Containerd, ShimFile};
use super::distribution::Kind;
use super::dump::{
    self, CRI_IN_V2, CRI_IN_V3, Dump, HANDLER, STOCK_RUNTIME, has_stock_type, is_plain_runtime,
    option, text,
};
use super::form::{self, Form};
use super::fragment::Fragment;
use super::receipt::Change;
use crate::base::error::{Result, fail};
use crate::base::names;

/// The highest config version that k0s takes in a drop-in.
const K0S_VERSION: i64 = 3;
pub(super) const ANNOTATIONS: [&str; 2] = [annotation::KEY, SOURCE_ANNOTATION];

/// What is taken over from the default handler, so that a pod notices no difference.
const INHERITED: [&str; 9] = [
    "base_runtime_spec",
    "cgroup_writable",
    "cni_conf_dir",
    "cni_max_conf_num",
    "container_annotations",
    "pod_annotations",
    "privileged_without_host_devices",
    "privileged_without_host_devices_all_devices_allowed",
    "snapshotter",
];

pub(super) struct Handler<'a> {
    pub containerd: &'a Containerd,
    pub before: &'a Dump,
    pub form: Form,
    /// The handler that is to be the default.
    pub default: &'a str,
}

impl Handler<'_> {
    /// Refuses what would load without complaint, and then harm pods.
    pub fn check(&self) -> Result<()> {
        let (before, old_name) = (self.before, self.before.default_handler());
        if self.form == Form::ByPath && self.containerd.ignores_runtime_path() {
            fail!(
                "containerd 1.6 ignores runtime_path, and would run runc; leave out --runtime-path"
            );
        }
        let config_path =
            before.handler(HANDLER).and_then(|own| option(own, "ConfigPath")?.as_str());
        if self.form == Form::ByPath && config_path.is_some_and(|path| !path.is_empty()) {
            fail!(
                "under runc's type, containerd drops the option ConfigPath; use {} instead",
                names::SETTINGS
            );
        }
        let options = before.handler(HANDLER).or(before.handler(old_name));
        let options = options.filter(|it| has_stock_type(it)).map(dump::option_names);
        if let Some(name) = options.into_iter().flatten().find(|name| form::OPTIONS.contains(name))
            && self.form == Form::OwnType
            && self.containerd.misreads_options()
        {
            fail!(
                "under our own type, the option {name} would fail pods with hostUsers: false; leave out --no-runtime-path"
            );
        }
        if self.containerd.merges_by_key()
            && self.form == Form::OwnType
            && self.default == HANDLER
            && before.has_systemd_driver() != before.would_have_systemd_driver()
        {
            fail!(
                "the handlers disagree on SystemdCgroup, so kubelet's cgroup driver would change; use --runtime-path"
            );
        }
        let Some(old) =
            before.handler(old_name).filter(|_| self.default == HANDLER && old_name != HANDLER)
        else {
            return Ok(());
        };
        let program = option(old, "BinaryName").and_then(Value::as_str);
        if !has_stock_type(old) || !program.is_none_or(is_plain_runtime) {
            fail!(
                "the default handler {old_name:?} is not plain runc, so pods would lose what it gives them; leave out --default"
            );
        }
        Ok(())
    }

    pub fn changes_in(&self, mut fragment: Fragment, main: &ConfigFile) -> Result<Vec<Change>> {
        if fragment.is_template() && self.default != self.before.default_handler() {
            fail!(
                "a template cannot change the default handler; upgrade to a k3s or RKE2 whose config imports config-v3.toml.d"
            );
        }
        if fragment.has_handler_by_hand() {
            return Ok(Vec::new());
        }
        let version =
            if main.is_blank() { self.containerd.config_version() } else { main.version() };
        if !fragment.is_template() {
            fragment.content.set(&["version"], version.min(K0S_VERSION))?;
        }
        self.write_into(&mut fragment.content, if version > 2 { CRI_IN_V3 } else { CRI_IN_V2 })?;
        Ok(Vec::from_iter(Some(fragment.saving()).filter(|it| it.before != it.after)))
    }

    /// A drop-in comes before the file that imports it.
    pub fn changes(&self, mut main: ConfigFile) -> Result<Vec<Change>> {
        let merges = self.containerd.merges_by_key();
        if main.is_blank() {
            main.set(&["version"], self.containerd.config_version())?;
        }
        let cri = match main.version() {
            ..=1 if !merges && main.get(&["plugins", CRI_IN_V2]).is_none() => "cri",
            version if !merges || version == 2 => CRI_IN_V2,
            // 2.x takes a file without a version for one of its own.
            _ => CRI_IN_V3,
        };
        let is_in_main = main.get(&["plugins", cri, "containerd", "runtimes", HANDLER]).is_some()
            && !main.imported_drop_ins().iter().any(|path| path.exists());
        let mut drop_in = None;
        if merges && main.version() >= 2 && !is_in_main {
            let file = drop_in.insert(ConfigFile::read(&import_drop_in(&mut main)?)?);
            // With two versions about, containerd silently loses the CRI settings of one.
            let is_k0s = self.containerd.distribution.kind == Kind::K0s;
            file.set(
                &["version"],
                if is_k0s { main.version().min(K0S_VERSION) } else { main.version() },
            )?;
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
        if after.our_handler().is_none() || after.default_handler() != self.default {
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
        let runtime = if self.form == Form::ByPath { STOCK_RUNTIME } else { names::RUNTIME };
        file.set(&key(&["runtime_type"]), runtime)?;
        match self.runtime_path()? {
            Some(path) => file.set(&key(&["runtime_path"]), &*path.to_string_lossy())?,
            None => file.remove(&key(&["runtime_path"])),
        }
        for (keys, value) in self.inherited() {
            file.copy(&key(&keys), value)?;
        }
        match self.systemd_cgroup() {
            Some(is_on) => file.set(&key(&["options", "SystemdCgroup"]), is_on)?,
            // Even an empty table breaks user namespaces, at the latest when containerd is upgraded.
            None if self.form == Form::OwnType && self.containerd.merges_by_key() => {
                file.remove(&key(&["options", "SystemdCgroup"]));
                let options = file.get(&key(&["options"])).and_then(Item::as_table_like);
                if options.is_some_and(|table| table.is_empty()) {
                    file.remove(&key(&["options"]));
                }
            }
            None => {}
        }
        for name in ANNOTATIONS {
            file.add_to_list(&key(&["pod_annotations"]), name)?;
        }
        let default = ["plugins", cri, "containerd", "default_runtime_name"];
        if self.default != self.before.default_handler() {
            file.set(&default, self.default)?;
        }
        Ok(())
    }

    /// The default handler's settings that a new handler takes over.
    fn inherited(&self) -> Vec<(Vec<&str>, &Value)> {
        let model = self.before.handler(self.before.default_handler());
        let model = model.filter(|model| has_stock_type(model)).and_then(Value::as_table);
        let model = model.filter(|_| self.before.handler(HANDLER).is_none());
        let mut settings = model.map(dump::leaves).unwrap_or_default();
        settings.retain(|(keys, _)| match keys[..] {
            ["options", name] => form::OPTIONS.contains(&name),
            [name] => INHERITED.contains(&name),
            _ => false,
        });
        settings
    }

    /// The value to write, if any. Under runc's type, containerd may tell kubelet this handler's.
    fn systemd_cgroup(&self) -> Option<bool> {
        let is_new = self.before.handler(HANDLER).map(Form::of) != Some(self.form);
        let takes_default = self.default == HANDLER && self.before.default_handler() != HANDLER;
        let is_on = self.before.has_systemd_driver();
        match self.form {
            Form::ByPath => (is_new || takes_default).then_some(is_on),
            Form::OwnType => (is_new && is_on && !self.containerd.merges_by_key()).then_some(true),
        }
    }

    /// `None` if containerd finds the shim by itself.
    fn runtime_path(&self) -> Result<Option<PathBuf>> {
        let keeps_path = |old: &&Value| self.form == Form::ByPath || Form::of(old) == self.form;
        let old_handler = self.before.handler(HANDLER).filter(keeps_path);
        let old = old_handler.map_or("", |handler| text(handler, "runtime_path"));
        let found = match Path::new(old).is_file() {
            true => Some(ShimFile { path: old.into(), is_found: false }),
            false => self.containerd.find_shim(),
        };
        let Some(ShimFile { path: shim, is_found }) = found else {
            fail!("{} is not on the PATH; install it in /usr/local/bin first", names::BINARY);
        };
        if containerd::others_may_write(&shim) {
            fail!(
                "{shim:?} would run as root, and others may write it; install it in /usr/local/bin, as root's"
            );
        }
        Ok((self.form == Form::ByPath || !is_found || !old.is_empty()).then_some(shim))
    }

    /// To containerd 1.x, a file that names one handler names them all.
    fn keep_built_in_handlers(&self, main: &mut ConfigFile, cri: &str) -> Result<()> {
        let runtimes = ["plugins", cri, "containerd", "runtimes"];
        if self.containerd.merges_by_key() || main.get(&runtimes).is_some() {
            return Ok(());
        }
        for (keys, value) in self.before.handler_table().map(dump::leaves).unwrap_or_default() {
            main.copy(&[&runtimes[..], &keys].concat(), value)?;
        }
        Ok(())
    }
}

/// Returns where the drop-in goes, having made sure that `main` imports it.
fn import_drop_in(main: &mut ConfigFile) -> Result<PathBuf> {
    // `config migrate` puts the usual directory in front of the config's own.
    let rank = |path: &PathBuf| (!path.exists(), !path.starts_with(main.path.with_file_name("")));
    if let Some(path) = main.imported_drop_ins().into_iter().min_by_key(rank) {
        return Ok(path);
    }
    // Files that lie there unread must stay so. A pattern, unlike a name, may match nothing.
    let directory = main.path.with_file_name("conf.d");
    let is_unused = std::fs::read_dir(&directory).into_iter().flatten().next().is_none();
    let pattern = directory.join(if is_unused { "*.toml" } else { "rust*.toml" });
    main.add_to_list(&["imports"], &pattern.to_string_lossy())?;
    Ok(directory.join(DROP_IN))
}
