//! `metrics`: what `ps` knows and what the shims have counted, as Prometheus text.

use std::collections::BTreeMap;

use serde::Serialize;

use super::{Report, ps};
use crate::base::counters::Counter;
use crate::base::error::Result;

const PREFIX: &str = "containerd_shim_rust_";

type Labels = Vec<(&'static str, String)>;

#[derive(Serialize)]
pub(super) struct Metrics {
    metrics: Vec<Metric>,
}

#[derive(Serialize)]
struct Metric {
    name: String,
    help: &'static str,
    samples: Vec<Sample>,
}

#[derive(Serialize)]
struct Sample {
    labels: BTreeMap<&'static str, String>,
    value: u64,
}

pub(super) fn run() -> Result<Metrics> {
    let ps::Tasks { tasks, unreadable } = ps::run()?;
    let (leftovers, live): (Vec<_>, Vec<_>) =
        tasks.iter().partition(|task| task.state == "leftover");
    let stuck: Vec<_> = live.iter().filter(|task| task.stuck.is_some()).collect();
    let recovered = live.iter().filter(|task| task.recoveries > 0);
    let kind = |task: &ps::Task| {
        vec![("state", task.state.clone()), ("version", task.shim_version.clone())]
    };
    let total = |value: u64| [(Labels::new(), value)];
    let metrics = vec![
        Metric::new(
            "tasks",
            "Tasks, by state and by the version of their shim.",
            live.iter().map(|task| (kind(task), 1)),
        ),
        Metric::new(
            "stuck_tasks",
            "Tasks that are stuck. rust-shimctl ps says why.",
            total(stuck.len() as u64),
        ),
        Metric::new(
            "task_stuck",
            "One for each task that is stuck.",
            stuck.iter().map(|task| (names(task), 1)),
        ),
        Metric::new(
            "task_recoveries",
            "How often a task's shim has recovered, if it has.",
            recovered.map(|task| (names(task), task.recoveries.into())),
        ),
        Metric::new("leftovers", "Teardowns that are not finished.", total(leftovers.len() as u64)),
        Metric::new(
            "unreadable_records",
            "Records that are damaged or missing.",
            total(unreadable.len() as u64),
        ),
        Metric::new(
            "hostpath_refusals_total",
            "Tasks refused for a hostPath since the node booted.",
            total(Counter::HostPathRefusals.read()?),
        ),
        Metric::new(
            "abandoned_processes_total",
            "Processes left behind because SIGKILL could not end them, since the node booted.",
            total(Counter::AbandonedProcesses.read()?),
        ),
        Metric::new(
            "recoveries_total",
            "Shim processes that have died and been replaced since the node booted.",
            total(Counter::Recoveries.read()?),
        ),
    ];
    Ok(Metrics { metrics })
}

/// A scrape of node-exporter has labels of its own called `namespace`, `pod` and `container`.
fn names(task: &ps::Task) -> Labels {
    let [pod, container] =
        [&task.pod, &task.container].map(|name| name.clone().unwrap_or_default());
    vec![("task_id", task.id.clone()), ("task_pod", pod), ("task_container", container)]
}

impl Metric {
    /// Samples with the same labels are added up.
    fn new(
        name: &str,
        help: &'static str,
        samples: impl IntoIterator<Item = (Labels, u64)>,
    ) -> Self {
        let mut sums = BTreeMap::<Labels, u64>::new();
        for (labels, value) in samples {
            *sums.entry(labels).or_default() += value;
        }
        let sample =
            |(labels, value): (Labels, _)| Sample { labels: labels.into_iter().collect(), value };
        Self {
            name: format!("{PREFIX}{name}"),
            help,
            samples: sums.into_iter().map(sample).collect(),
        }
    }
}

impl Report for Metrics {
    fn text(&self) -> String {
        let mut text = String::new();
        for Metric { name, help, samples } in &self.metrics {
            let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
            text += &format!("# HELP {name} {help}\n# TYPE {name} {kind}\n");
            for Sample { labels, value } in samples {
                let labels: Vec<_> = labels
                    .iter()
                    .map(|(key, value)| format!("{key}=\"{}\"", escape(value)))
                    .collect();
                let labels = if labels.is_empty() {
                    String::new()
                } else {
                    format!("{{{}}}", labels.join(","))
                };
                text += &format!("{name}{labels} {value}\n");
            }
        }
        text
    }
}

/// The format has just these three escapes.
fn escape(value: &str) -> String {
    value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n")
}
