//! Reading static pods' manifests from where kubelet reads them. Any of this can block.

use std::fmt;
use std::io::Read;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use runtime_spec::hostpath::manifest::{self, KubeletConfig, MAX_BYTES, Object};
use runtime_spec::hostpath::{Pod, Policy, Type, Volume};
use serde::de::DeserializeOwned;

use super::symlinks;
use crate::base::error::{Context, Error, Result, fail};
use crate::linux::files;

pub const TIMEOUT: Duration = Duration::from_secs(5);

/// kubeadm's, and Talos's. Asking a running kubelet is no option: any pod can call itself that.
const KUBELET_CONFIGS: [&str; 2] = ["/var/lib/kubelet/config.yaml", "/etc/kubernetes/kubelet.yaml"];

pub enum Source {
    Path(PathBuf),
    Url { url: String, headers: Vec<(String, String)> },
}

/// What a source holds.
#[derive(Default)]
pub struct Manifests {
    pub pods: Vec<Object>,
    /// Of the files that are passed over, as kubelet passes them over.
    pub faults: Vec<Error>,
}

/// The hostPaths that a static pod mounts.
pub(super) fn volumes(pod: Pod, policy: &Policy) -> Result<Vec<Volume>> {
    let (config, sources) = sources(policy)?;
    let is_its = |source: &Source| matches!(source, Source::Path(_)) == pod.is_from_file();
    let Some(source) = sources.into_iter().find(is_its) else {
        fail!("{config:?} has no staticPod{}", if pod.is_from_file() { "Path" } else { "URL" });
    };
    let Manifests { pods, faults } = source.read()?;
    let [namespace, name] =
        ["namespace", "name"].map(|field| pod.sandbox(field).unwrap_or_default());
    let host_name = nix::unistd::gethostname()?;
    let candidates = manifest::candidates(&pods, namespace, name, &host_name.to_string_lossy());
    let mut lists = candidates.iter().map(|pod| pod.volumes(symlinks::resolve));
    let Some(mut volumes) = lists.next() else {
        let faults: String = faults.iter().take(3).map(|fault| format!("; {fault}")).collect();
        fail!("{source} has no manifest of it{faults}");
    };
    for other in lists {
        if other != volumes {
            log::warn!(
                "{source} has several manifests of {namespace}/{name}; only the hostPaths that they share are checked ahead"
            );
        }
        volumes.retain_mut(|volume| {
            let Some(same) = other.iter().find(|it| it.path == volume.path) else { return false };
            if same.expected != volume.expected {
                // Either may be the one that runs, so each may have its way.
                volume.is_late |= same.expected.creates() || volume.expected.creates();
                volume.expected = Type::Any;
            }
            volume.is_late |= same.is_late;
            true
        });
    }
    Ok(volumes)
}

/// kubelet's config file, and the sources that it names.
pub fn sources(policy: &Policy) -> Result<(&Path, Vec<Source>)> {
    let usual = || KUBELET_CONFIGS.iter().map(Path::new).find(|path| path.exists());
    let Some(file) = policy.kubelet_config.as_deref().or_else(usual) else {
        fail!("kubelet's config is in neither {}", KUBELET_CONFIGS.join(" nor "));
    };
    let KubeletConfig { path, url, headers } = read_file(file)?;
    let path = path.filter(|path| !path.as_os_str().is_empty());
    // Without its trailing slash, as it may be a file.
    let path =
        path.map(|path| Source::Path(file.with_file_name("").join(path).components().collect()));
    let headers = headers.into_iter().flatten().map(|(name, values)| (name, values.join(", ")));
    let url = url
        .filter(|url| !url.is_empty())
        .map(|url| Source::Url { url, headers: headers.collect() });
    Ok((file, path.into_iter().chain(url).collect()))
}

impl Source {
    pub fn read(&self) -> Result<Manifests> {
        let mut found = Manifests::default();
        match self {
            Self::Url { url, headers } => {
                found.pods = download(url, headers).context(self)?.into_items()
            }
            Self::Path(file) if file.is_file() => found.pods.push(read_file(file)?),
            Self::Path(directory) => {
                let is_hidden = |path: &Path| {
                    path.file_name().is_some_and(|it| it.as_bytes().starts_with(b"."))
                };
                for file in
                    files::list(directory)?.iter().filter(|it| !is_hidden(it) && it.is_file())
                {
                    match read_file(file) {
                        Ok(pod) => found.pods.push(pod),
                        Err(fault) => found.faults.push(fault),
                    }
                }
            }
        }
        Ok(found)
    }
}

impl fmt::Display for Source {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Path(path) => write!(out, "staticPodPath {path:?}"),
            // A password or a token may come before the host, or after the path.
            Self::Url { url, .. } => {
                let shown = url.split('?').next().and_then(|url| url.rsplit('@').next());
                write!(out, "staticPodURL {:?}", shown.unwrap_or_default())
            }
        }
    }
}

fn read_file<T: DeserializeOwned + Default>(path: &Path) -> Result<T> {
    let bytes = files::read_at_most(path, MAX_BYTES).context(format_args!("read {path:?}"))?;
    manifest::parse(&bytes).context(format_args!("{path:?}"))
}

fn download(url: &str, headers: &[(String, String)]) -> Result<Object> {
    let Some(url) = on_loopback(url) else { fail!("only plain HTTP on the loopback is read") };
    let request = minreq::get(url).with_headers(headers.to_vec()).with_follow_redirects(false);
    let request = request.with_max_status_line_length(1 << 10).with_max_headers_size(64 << 10);
    let response = request.send_lazy().map_err(Error::failed)?;
    if response.status_code != 200 {
        fail!("it answers with status {}", response.status_code);
    }
    let mut body = Vec::new();
    Read::take(response, MAX_BYTES as u64).read_to_end(&mut body)?;
    Ok(manifest::parse(&body)?)
}

/// The same URL with an address for its host, so that no name is ever looked up.
fn on_loopback(url: &str) -> Option<String> {
    let rest = url.strip_prefix("http://")?;
    let (host, path) = rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
    let host = host.replacen("localhost", &Ipv4Addr::LOCALHOST.to_string(), 1);
    let address: SocketAddr = host.parse().or_else(|_| format!("{host}:80").parse()).ok()?;
    IpAddr::is_loopback(&address.ip()).then(|| format!("http://{address}{path}"))
}
