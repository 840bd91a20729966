//! Kubernetes' own objects, as far as they speak of hostPaths.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_saphyr::DuplicateKeyPolicy;

use super::{Type, Volume};
use crate::error::{Result, invalid};

/// kubelet reads nothing as large as this.
pub const MAX_BYTES: usize = 10 << 20;

/// A Pod, a PersistentVolume, or a list.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Object {
    #[serde(alias = "Kind")]
    pub kind: String,
    pub metadata: Metadata,
    pub spec: Spec,
    items: Option<Vec<Object>>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    pub name: String,
    namespace: Option<String>,
    labels: Option<BTreeMap<String, serde_json::Value>>,
    annotations: Option<BTreeMap<String, serde_json::Value>>,
    pub owner_references: Option<Vec<Reference>>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Reference {
    pub kind: String,
    pub name: String,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Spec {
    init_containers: Option<Vec<Container>>,
    containers: Option<Vec<Container>>,
    volumes: Option<Vec<PodVolume>>,
    /// A PersistentVolume's.
    host_path: Option<HostPath>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Container {
    volume_mounts: Option<Vec<VolumeMount>>,
    security_context: Option<SecurityContext>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct SecurityContext {
    privileged: Option<bool>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct VolumeMount {
    name: String,
    read_only: Option<bool>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodVolume {
    name: String,
    host_path: Option<HostPath>,
}

#[derive(Debug, Deserialize)]
struct HostPath {
    path: PathBuf,
    r#type: Option<Type>,
}

/// Where kubelet gets its static pods.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct KubeletConfig {
    #[serde(rename = "staticPodPath")]
    pub path: Option<PathBuf>,
    #[serde(rename = "staticPodURL")]
    pub url: Option<String>,
    #[serde(rename = "staticPodURLHeader")]
    pub headers: Option<BTreeMap<String, Vec<String>>>,
}

/// Reads YAML or JSON as kubelet does: the first document, and of a repeated key the last.
pub fn parse<T: DeserializeOwned + Default>(mut bytes: &[u8]) -> Result<T> {
    if bytes.len() >= MAX_BYTES {
        let reason = format_args!("is not below the limit of {} MiB", MAX_BYTES >> 20);
        return Err(invalid("its size", reason));
    }
    let options = serde_saphyr::options! { duplicate_keys: DuplicateKeyPolicy::LastWins, with_snippet: false };
    let one_line = |error: &dyn ToString| error.to_string().replace(char::is_control, " ");
    // By way of a value, so that the parser is compiled only once.
    let first = serde_saphyr::read_with_options(&mut bytes, options).next().transpose();
    let first = first.map_err(|error| invalid("YAML", one_line(&error)))?;
    let object = first.map(serde_json::from_value).transpose();
    object.map(Option::unwrap_or_default).map_err(|error| invalid("a field", one_line(&error)))
}

impl Object {
    /// A list's items, or else itself. The items of a `PodList` need not give their kind.
    pub fn into_items(mut self) -> Vec<Self> {
        let Some(kind) = self.kind.strip_suffix("List") else { return vec![self] };
        let mut items = self.items.take().unwrap_or_default();
        items.iter_mut().filter(|it| it.kind.is_empty()).for_each(|it| it.kind = kind.to_owned());
        items
    }

    pub fn namespace(&self) -> &str {
        self.metadata.namespace.as_deref().filter(|name| !name.is_empty()).unwrap_or("default")
    }

    pub fn label(&self, key: &str) -> Option<&str> {
        self.metadata.labels.as_ref()?.get(key)?.as_str()
    }

    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.metadata.annotations.as_ref()?.get(key)?.as_str()
    }

    /// Each hostPath that gets mounted. `resolve` follows a path's symlinks.
    pub fn volumes(&self, resolve: impl Fn(&Path) -> PathBuf) -> Vec<Volume> {
        let Spec { init_containers, containers, volumes, host_path } = &self.spec;
        let named =
            |name: &str| volumes.iter().flatten().find(|it| it.name == name)?.host_path.as_ref();
        let volume = |source: &HostPath, is_late| Volume {
            path: source.path.clone(),
            expected: source.r#type.unwrap_or(Type::Any),
            is_late,
        };
        let mut found = Vec::from_iter(host_path.iter().map(|source| volume(source, false)));
        let mut writable_earlier = Vec::<PathBuf>::new();
        let inits = init_containers.iter().flatten().map(|it| (it, true));
        for (container, is_init) in inits.chain(containers.iter().flatten().map(|it| (it, false))) {
            // Such as one that loads a module, whose device the next mounts.
            let is_privileged =
                container.security_context.as_ref().is_some_and(|it| it.privileged == Some(true));
            let mut writable =
                Vec::from_iter((is_init && is_privileged).then(|| PathBuf::from("/")));
            for mount in container.volume_mounts.iter().flatten() {
                let Some(source) = named(&mount.name).filter(|it| it.path.is_absolute()) else {
                    continue;
                };
                let place = resolve(&source.path);
                let is_late =
                    writable_earlier.iter().any(|top| place.starts_with(top) && place != *top);
                let new = volume(source, is_late);
                if !found.iter().any(|old| old.path == new.path && old.expected == new.expected) {
                    found.push(new);
                }
                writable.extend((mount.read_only != Some(true)).then_some(place));
            }
            writable_earlier.extend(writable);
        }
        found
    }
}

/// The manifests that may be that of the static pod `name`. There are several if one is a backup of
/// another, and then kubelet runs now this and now that.
///
/// kubelet has added the node's name to the manifest's. That is `host_name` unless it is overridden,
/// and then the longest name that fits is taken.
pub fn candidates<'a>(
    pods: &'a [Object],
    namespace: &str,
    name: &str,
    host_name: &str,
) -> Vec<&'a Object> {
    let first_label = |name: &str| name.split('.').next().map(str::to_lowercase);
    let rank = |pod: &Object| {
        let node = name.strip_prefix(&pod.metadata.name)?.strip_prefix('-')?;
        let fits = pod.kind == "Pod" && pod.namespace() == namespace;
        fits.then(|| (first_label(node) == first_label(host_name), pod.metadata.name.len()))
    };
    // If the name ends in the host's, a shorter manifest that happens to fit is another pod's.
    let is_on_host = name.ends_with(&format!("-{}", host_name.to_lowercase()));
    let best = pods.iter().filter_map(rank).max().filter(|(has_host, _)| *has_host || !is_on_host);
    pods.iter().filter(|pod| best.is_some() && rank(pod) == best).collect()
}
