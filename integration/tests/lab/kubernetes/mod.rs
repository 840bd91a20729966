//! Under a real kubelet, configured by the shipped files alone.

mod chart;
mod hostpath;
mod reboots;
mod static_pods;
mod systemd;
mod workloads;

use lab::cluster::pod_spec;
use lab::{Value, json};

/// A pod's spec that asks for this runtime.
fn by_class(script: &str) -> Value {
    with(pod_spec(script), json!({"runtimeClassName": "rust"}))
}

/// Adds the members of `more`.
fn with(mut object: Value, more: Value) -> Value {
    object.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    object
}

/// A Deployment or a DaemonSet, whose pods have the label `app=NAME`.
fn controller(kind: &str, name: &str, spec: Value) -> Value {
    let template = json!({"metadata": {"labels": {"app": name}}, "spec": spec});
    let spec = json!({"selector": {"matchLabels": {"app": name}}, "template": template});
    json!({"apiVersion": "apps/v1", "kind": kind, "metadata": {"name": name}, "spec": spec})
}

fn first_status(pod: &Value) -> &Value {
    &pod["status"]["containerStatuses"][0]
}
