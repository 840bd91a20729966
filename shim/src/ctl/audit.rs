//! `audit`: the hostPaths in a cluster that a fresh node would refuse, and the rules to admit them.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, IsTerminal, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use runtime_spec::hostpath::manifest::Object;
use runtime_spec::hostpath::{Found, Pattern, Pod, Policy, Type, annotation, usual};
use serde::Serialize;

use super::Report;
use crate::base::error::{Context, Result, fail};
use crate::node::settings;

const MAX_BYTES: u64 = 1 << 30;
const USAGE: &str = "kubectl get pods,pv -A -o json | rust-shimctl audit";

/// Any node with a kubelet has these, and whatever the kernel puts in `/proc` and `/sys`.
const ALWAYS_THERE: &str = "/ /dev /dev/null /dev/shm /etc /etc/group /etc/hosts /etc/os-release \
    /etc/passwd /run /tmp /usr /var /var/lib /var/lib/kubelet /var/lib/kubelet/plugins \
    /var/lib/kubelet/plugins_registry /var/lib/kubelet/pods /var/log /var/run";

#[derive(Serialize)]
pub(super) struct Audit {
    workloads: Vec<Workload>,
    rules: Vec<Rule>,
}

#[derive(Serialize)]
struct Workload {
    kind: String,
    /// Absent for a PersistentVolume.
    namespace: Option<String>,
    name: String,
    paths: BTreeSet<PathBuf>,
}

#[derive(Serialize)]
struct Rule {
    path: String,
    r#type: Type,
}

pub(super) fn run() -> Result<Audit> {
    // Only its rules count. Whatever the mode is now, the question is what `refuse` would do.
    let policy = settings::read(None)?.hostpath;
    let mut workloads = BTreeMap::<_, BTreeSet<_>>::new();
    for object in read_input()? {
        let refused = refused_paths(&object, &policy);
        if !refused.is_empty() {
            workloads.entry(workload_of(&object)).or_default().extend(refused);
        }
    }
    let paths: BTreeSet<_> = workloads.values().flatten().collect();
    let rules = paths.into_iter().filter_map(|path| rule_for(path)).collect();
    let workloads = workloads.into_iter().map(|((namespace, kind, name), paths)| Workload {
        kind,
        namespace,
        name,
        paths,
    });
    Ok(Audit { workloads: workloads.collect(), rules })
}

fn read_input() -> Result<Vec<Object>> {
    if io::stdin().is_terminal() {
        fail!("it reads pods and volumes from its standard input: {USAGE}");
    }
    let mut text = String::new();
    let length = io::stdin().take(MAX_BYTES + 1).read_to_string(&mut text);
    if length.context("read the input as UTF-8")? as u64 > MAX_BYTES {
        fail!("the input is larger than the limit of 1 GiB; audit one namespace at a time");
    }
    let parsed = serde_json::from_str::<Object>(text.trim_start_matches('\u{feff}'));
    let objects =
        parsed.context(format_args!("the input is not the JSON of `{USAGE}`"))?.into_items();
    if let Some(other) = objects.iter().find(|it| !["Pod", "PersistentVolume"].contains(&&*it.kind))
    {
        fail!(
            "the input holds an object of kind {:?}, and only pods and PersistentVolumes are read: {USAGE}",
            other.kind
        );
    }
    Ok(objects)
}

/// Those that containerd would make. kubelet itself creates or refuses a path that has a type.
fn refused_paths(object: &Object, policy: &Policy) -> Vec<PathBuf> {
    let mut annotations =
        BTreeMap::from([("io.kubernetes.cri.container-type".into(), "container".into())]);
    annotations.extend(
        object
            .annotation(annotation::KEY)
            .map(|text| (annotation::KEY.to_owned(), text.to_owned())),
    );
    let pod = Pod(&annotations);
    let annotated = pod.annotated().unwrap_or_default();
    let (typed, untyped): (Vec<_>, Vec<_>) =
        object.volumes(Path::to_owned).into_iter().partition(|it| it.expected != Type::Any);
    let is_refused = |path: &PathBuf| {
        // This machine's own links may not be a node's.
        let expected = policy.expected(pod, path, &annotated, usual::resolve);
        let is_there = ["/proc", "/sys"].iter().any(|top| path.starts_with(top))
            || ALWAYS_THERE.split(' ').any(|it| path == Path::new(it))
            || typed.iter().any(|other| other.path.starts_with(path));
        !is_there && !expected.is_some_and(Type::creates)
    };
    untyped.into_iter().map(|volume| volume.path).filter(is_refused).collect()
}

/// Its namespace, kind and name.
fn workload_of(object: &Object) -> (Option<String>, String, String) {
    let namespace = (object.kind == "Pod").then(|| object.namespace().to_owned());
    let own_name = object.metadata.name.as_str();
    let (kind, name) = match object.metadata.owner_references.iter().flatten().next() {
        Some(owner) if owner.kind == "Node" => {
            ("static pod", own_name.strip_suffix(&format!("-{}", owner.name)).unwrap_or(own_name))
        }
        Some(owner) => {
            let hash = object.label("pod-template-hash").filter(|_| owner.kind == "ReplicaSet");
            let deployment = hash.and_then(|hash| owner.name.strip_suffix(&format!("-{hash}")));
            deployment.map_or((&*owner.kind, &*owner.name), |name| ("Deployment", name))
        }
        None => (&*object.kind, own_name),
    };
    (namespace, kind.to_owned(), name.to_owned())
}

/// `None` if no rule could make what this machine has there, or could name just that path.
fn rule_for(path: &Path) -> Option<Rule> {
    let r#type = match path.metadata().map(|file| Found::of_mode(file.mode())) {
        Ok(Found::File) => Type::FileOrCreate,
        Ok(Found::Directory) | Err(_) => Type::DirectoryOrCreate,
        Ok(_) => return None,
    };
    let path = path.to_str().filter(|text| !text.contains('*') && text.trim() == *text)?;
    Pattern::try_from(path.to_owned()).ok().map(|_| Rule { path: path.to_owned(), r#type })
}

/// All of it is TOML, so that it can be added to the settings.
impl Report for Audit {
    fn text(&self) -> String {
        if self.workloads.is_empty() {
            return "# A fresh node would refuse no hostPath.\n".into();
        }
        let mut text = "# A node that lacks one of these hostPaths refuses its pod.\n".to_owned();
        for Workload { kind, namespace, name, paths } in &self.workloads {
            let namespace = namespace.as_ref().map_or(String::new(), |it| format!("{it}/"));
            text += &format!("#\n# {}\n", format!("{kind} {namespace}{name}").escape_debug());
            text.extend(paths.iter().map(|path| format!("#   {path:?}\n")));
        }
        text += "\n# These rules have them made. Keep only those for which something empty will do:\n\
                 # a rule for a file that the node writes later brings the fault back.\n";
        for Rule { path, r#type } in &self.rules {
            let path = toml_edit::Value::from(path);
            text += &format!("\n[[hostpath.rule]]\npath = {path}\ntype = \"{type:?}\"\n");
        }
        if text.len() > runtime_spec::settings::MAX_BYTES {
            text += "\n# This is more than the settings may hold. Shorten it, with * and **.\n";
        }
        text
    }

    fn needs_attention(&self) -> bool {
        !self.workloads.is_empty()
    }
}
