//! The task events that containerd passes on to its subscribers.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use containerd_client::events as wire;
use containerd_client::services::v1::events_client::EventsClient;
use containerd_client::services::v1::{PublishRequest, SubscribeRequest};
use containerd_client::types::Envelope;
use prost::Message;

use crate::node::{request, unique};
use crate::{Node, wait_until};

pub struct Events(Arc<Mutex<Vec<Envelope>>>);

impl Node {
    /// Collects events from now until containerd stops.
    pub fn events(&self) -> Events {
        let seen = Arc::new(Mutex::new(Vec::new()));
        let (mut client, collected) = (EventsClient::new(self.channel()), seen.clone());
        self.spawn(async move {
            let Ok(stream) = client.subscribe(request(SubscribeRequest::default())).await else {
                return;
            };
            let mut stream = stream.into_inner();
            while let Ok(Some(envelope)) = stream.message().await {
                collected.lock().unwrap().push(envelope);
            }
        });
        // Nothing confirms a subscription but an event coming through it.
        let topic = unique("/lab/probe");
        let event =
            prost_types::Any { type_url: "containerd.events.TaskOOM".into(), value: Vec::new() };
        wait_until("the subscription works", || {
            let probe =
                request(PublishRequest { topic: topic.clone(), event: Some(event.clone()) });
            self.block_on(EventsClient::new(self.channel()).publish(probe)).unwrap();
            seen.lock().unwrap().iter().any(|envelope| envelope.topic == topic)
        });
        Events(seen)
    }
}

impl Events {
    /// One task's events so far, as `start`, `exec-started e1`, `exit e1 0`, `exit 137` and so on.
    pub fn of(&self, task_id: &str) -> Vec<String> {
        self.by_task().remove(task_id).unwrap_or_default()
    }

    /// The same for every task.
    pub fn by_task(&self) -> BTreeMap<String, Vec<String>> {
        let mut all = BTreeMap::<_, Vec<_>>::new();
        for (task_id, event) in self.0.lock().unwrap().iter().filter_map(describe) {
            all.entry(task_id).or_default().push(event);
        }
        all
    }

    /// One task's events, once `last` is among them.
    #[track_caller]
    pub fn until(&self, task_id: &str, last: &str) -> Vec<String> {
        let start = std::time::Instant::now();
        wait_until("the event comes", || {
            let told = self.of(task_id);
            assert!(start.elapsed() < crate::PATIENCE, "no {last:?} in {told:?}");
            told.iter().any(|event| event == last)
        });
        self.of(task_id)
    }
}

fn describe(envelope: &Envelope) -> Option<(String, String)> {
    let (name, bytes) =
        (envelope.topic.strip_prefix("/tasks/")?, &envelope.event.as_ref()?.value[..]);
    // Every task event begins with the task's id, which is all that this one has.
    let task_id = wire::TaskOom::decode(bytes).unwrap().container_id;
    let event = match name {
        "exec-added" | "exec-started" => {
            format!("{name} {}", wire::TaskExecAdded::decode(bytes).unwrap().exec_id)
        }
        "exit" => match wire::TaskExit::decode(bytes).unwrap() {
            exit if exit.id == task_id => format!("exit {}", exit.exit_status),
            exit => format!("exit {} {}", exit.id, exit.exit_status),
        },
        _ => name.to_owned(),
    };
    Some((task_id, event))
}
