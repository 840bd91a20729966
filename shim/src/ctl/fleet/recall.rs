//! Taking the runtime off every node, by a pod on each that is made from the installer's own.

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::{Value, json};

use super::api::Api;
use super::node::{READY, TRUSTING};
use super::{retry, say};
use crate::base::error::{Context, Error, Result, fail};

/// So many nodes restart their containerd at once.
const BATCH: usize = 10;
const POD_TIMEOUT: Duration = Duration::from_secs(300);

struct Recall<'a> {
    api: &'a Api,
    name: &'a str,
    pods: String,
    /// The DaemonSet's.
    template: Value,
}

pub(super) fn run(daemon_set: &str, api: &Api) -> Result<()> {
    let namespace = &api.namespace;
    let set = api.get(&format!("/apis/apps/v1/namespaces/{namespace}/daemonsets/{daemon_set}"))?;
    let pods = format!("/api/v1/namespaces/{namespace}/pods");
    let listed = api.get(&format!("{pods}?labelSelector=app.kubernetes.io/name%3D{daemon_set}"))?;
    let mut nodes = BTreeMap::new();
    // These include nodes that the DaemonSet no longer selects.
    for label in [READY, TRUSTING] {
        let labelled = items(api.get(&format!("/api/v1/nodes?labelSelector={label}"))?);
        nodes.extend(
            labelled
                .iter()
                .filter_map(|it| Some((text(&it["metadata"]["name"])?, "none".to_owned()))),
        );
    }
    nodes.extend(
        items(listed)
            .iter()
            .filter_map(|pod| text(&pod["spec"]["nodeName"]).zip(text(&pod["metadata"]["uid"]))),
    );
    let nodes = Vec::from_iter(nodes);
    let recall =
        Recall { api, name: daemon_set, pods, template: set["spec"]["template"]["spec"].clone() };

    recall.on_all(&nodes, &["--dry-run"]).context("nothing was removed")?;
    recall.on_all(&nodes, &[]).context("only the other nodes are clear")?;
    say(&format!("The runtime is removed from {} node(s).", nodes.len()));
    Ok(())
}

fn items(mut list: Value) -> Vec<Value> {
    serde_json::from_value(list["items"].take()).unwrap_or_default()
}

fn text(value: &Value) -> Option<String> {
    value.as_str().map(str::to_owned)
}

impl Recall<'_> {
    /// Each node comes with the uid of its installer.
    fn on_all(&self, nodes: &[(String, String)], flags: &[&str]) -> Result<()> {
        let mut failures = Vec::new();
        for batch in nodes.chunks(BATCH) {
            let started: Vec<_> =
                batch.iter().map(|(node, uid)| self.start(node, uid, flags)).collect();
            for ((node, _), pod) in batch.iter().zip(started) {
                failures.extend(pod.and_then(|pod| self.finish(&pod)).context(node).err());
            }
        }
        for failure in &failures {
            say(&failure.to_string());
        }
        match failures.len() {
            0 => Ok(()),
            count => fail!("{count} node(s) have refused"),
        }
    }

    /// Returns the pod's path.
    fn start(&self, node: &str, installer: &str, flags: &[&str]) -> Result<String> {
        let mut spec = self.template.clone();
        let Some(spec) = spec.as_object_mut() else { fail!("the DaemonSet has no pod template") };
        let mut container =
            spec.remove("initContainers").and_then(|all| all.get(0).cloned()).unwrap_or_default();
        let Some([_, _, rest @ ..]) = container["args"].as_array().map(Vec::as_slice) else {
            fail!("the DaemonSet is not the installer");
        };
        let own = ["fleet", "remove"].iter().chain(flags).map(|arg| json!(arg));
        container["args"] = own.chain(rest.iter().cloned()).collect();
        for variable in container["env"].as_array_mut().into_iter().flatten() {
            if variable["name"] == "POD_UID" {
                *variable = json!({"name": "POD_UID", "value": installer});
            }
        }
        spec.remove("nodeSelector");
        spec.extend(
            [
                ("containers", json!([container])),
                ("nodeName", json!(node)),
                ("restartPolicy", json!("Never")),
            ]
            .map(|(key, value)| (key.to_owned(), value)),
        );
        let metadata = json!({"generateName": format!("{}-remove-", self.name)});
        let pod = self.api.create(&self.pods, &json!({"metadata": metadata, "spec": spec}))?;
        Ok(format!("{}/{}", self.pods, pod["metadata"]["name"].as_str().unwrap_or_default()))
    }

    fn finish(&self, pod: &str) -> Result<()> {
        let ended = retry(POD_TIMEOUT, || {
            let status = self.api.get(pod)?["status"].take();
            let has_ended = status["phase"] == "Succeeded" || status["phase"] == "Failed";
            has_ended.then_some(status).ok_or_else(|| Error::failed("its pod has not run"))
        });
        let deleted = self.api.delete(pod);
        let status = ended?;
        if status["phase"] == "Failed" {
            let said = status["containerStatuses"][0]["state"]["terminated"]["message"].as_str();
            let said = said
                .or(status["message"].as_str())
                .and_then(|text| text.trim_end().lines().next_back());
            fail!("{}", said.unwrap_or("its pod has failed"));
        }
        deleted.map(drop)
    }
}
