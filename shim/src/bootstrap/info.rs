//! `-info`: what containerd 2 asks before it advertises a feature to Kubernetes.

use containerd_shim_protos::types::introspection::{RuntimeInfo, RuntimeVersion};
use protobuf::Message;
use protobuf::well_known_types::any::Any;

use crate::base::error::{Context, Result};
use crate::base::names::{RUNTIME, VERSION};

const FEATURES: &str = "types.containerd.io/opencontainers/runtime-spec/1/features/Features";

pub(super) fn encode(options: &[u8]) -> Result<Vec<u8>> {
    let options = (!options.is_empty()).then(|| Any::parse_from_bytes(options));
    let features = serde_json::to_vec(&runtime_spec::features::document())?;
    let info = RuntimeInfo {
        name: RUNTIME.to_owned(),
        version: Some(RuntimeVersion { version: VERSION.to_owned(), ..Default::default() }).into(),
        options: options.transpose().context("runtime options")?.into(),
        features: Some(Any { type_url: FEATURES.to_owned(), value: features, ..Any::default() })
            .into(),
        ..Default::default()
    };
    Ok(info.write_to_bytes()?)
}
