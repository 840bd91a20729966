//! The six kinds of OCI hook.

use std::fs;
use std::path::Path;

use lab::{Node, Spec, Value, assert_contains, json};

const KINDS: [&str; 6] =
    ["prestart", "createRuntime", "createContainer", "startContainer", "poststart", "poststop"];

/// A startContainer hook runs inside the container, and the others on the host.
fn hook(kind: &str, script: &str) -> Value {
    let path = if kind == "startContainer" { "/bin/sh" } else { "/usr/bin/sh" };
    json!({"path": path, "args": ["sh", "-c", script], "env": ["PATH=/usr/bin:/bin", format!("KIND={kind}")]})
}

fn with_hook(spec: Spec, kind: &str, hook: Value) -> Spec {
    spec.push(&format!("hooks.{kind}"), hook)
}

/// The directory is at the same path in the container.
fn sharing(node: &Node) -> (Spec, String) {
    let directory = node.scratch().display().to_string();
    (Spec::idle().bind(&directory, &directory, "rbind"), directory)
}

#[test]
fn each_kind_runs_in_its_turn_and_place_with_the_state() {
    lab::test(|node| {
        let (spec, directory) = sharing(node);
        let script = format!(
            "pwd >{directory}/$KIND.pwd; cd {directory}; cat >$KIND; echo $KIND $(hostname) >>order"
        );
        let spec = KINDS.iter().fold(spec, |spec, kind| with_hook(spec, kind, hook(kind, &script)));
        let task = node.launch(spec.set("hostname", "box").set("annotations", json!({"a": "b"})));
        let (id, pid) = (task.id().to_owned(), task.pid());
        drop(task);

        let read = |name: &str| fs::read_to_string(Path::new(&directory).join(name)).unwrap();
        let order = read("order");
        assert_eq!(
            order.lines().map(|line| line.split(' ').next().unwrap()).collect::<Vec<_>>(),
            KINDS
        );
        assert_eq!(order.matches(" box").count(), 1);
        assert_contains(order, "startContainer box");
        for kind in ["prestart", "createRuntime", "poststart", "poststop"] {
            assert_eq!(Path::new(read(&format!("{kind}.pwd")).trim()), node.bundle(&id), "{kind}");
        }
        let statuses = ["creating", "creating", "creating", "created", "running", "stopped"];
        for (kind, status) in KINDS.into_iter().zip(statuses) {
            let state: Value = serde_json::from_str(&read(kind)).unwrap();
            let pid = match kind {
                "poststop" => Value::Null,
                "createContainer" | "startContainer" => 1.into(),
                _ => pid.into(),
            };
            assert_eq!(
                json!([
                    state["id"],
                    state["status"],
                    state["pid"],
                    state["bundle"],
                    state["annotations"]
                ]),
                json!([id, status, pid, node.bundle(&id), {"a": "b"}]),
                "{kind}"
            );
        }
    });
}

#[test]
fn a_hook_that_fails_or_overruns_ends_the_container_and_says_why() {
    lab::test(|node| {
        for kind in &KINDS[..5] {
            for (script, timeout, cause) in [
                ("echo no gpu >&2; exit 3", 60, "3: no gpu"),
                ("sleep 1000 & sleep 1000", 1, "timed out after 1 s"),
            ] {
                let (spec, directory) = sharing(node);
                let mut failing = hook(kind, script);
                failing["timeout"] = timeout.into();
                let spec = with_hook(
                    spec,
                    "poststop",
                    hook("poststop", &format!("touch {directory}/cleaned")),
                );
                let started = node
                    .draft(with_hook(spec, kind, failing))
                    .create()
                    .and_then(|task| task.start());
                let error = started.unwrap_err();
                assert_contains(error.message(), format!("{kind} hook"));
                assert_contains(error.message(), cause);
                assert!(Path::new(&directory).join("cleaned").exists(), "{kind}");
            }
        }
    });
}

#[test]
fn a_poststop_hook_that_fails_or_hangs_does_not_stop_the_delete() {
    lab::test(|node| {
        let (spec, directory) = sharing(node);
        let scripts =
            ["exit 1".to_owned(), format!("touch {directory}/ran"), "sleep 1000".to_owned()];
        let spec = scripts
            .iter()
            .fold(spec, |spec, script| with_hook(spec, "poststop", hook("poststop", script)));
        let task = node.launch(spec.set("process.args", json!(["true"])));
        assert_eq!(task.wait().and(task.delete()).unwrap(), 0);
        assert!(Path::new(&directory).join("ran").exists());
    });
}

/// As the hooks that bring a GPU do.
#[test]
fn a_hook_can_add_mounts_before_the_pivot_and_say_much() {
    lab::test(|node| {
        let script = "head -c 1000000 /dev/zero; mkdir driver; mount -t tmpfs tmpfs driver; echo 535 >driver/version";
        let spec = Spec::new(&["cat", "/driver/version"]).set("root.readonly", true);
        assert_eq!(
            node.output(with_hook(spec, "createContainer", hook("createContainer", script))),
            "535\n"
        );
    });
}
