//! An upgrade needs the new binary to read what a released one has saved.

#![allow(clippy::unwrap_used, reason = "test helpers")]

use std::collections::BTreeSet;
use std::io::{Seek, Write};
use std::process::{Command, Output};

use serde_json::Value;

/// From a live shim of 0.2.0. Its task has execs with fifos, a file and a terminal, one that is not
/// started, a Wait without an answer, and an event that containerd has not taken.
const STATE: &str = include_str!("released/state-1.jsonl");
const HANDOVER: &str = r#"{"shim":{"pid":9,"started":1},"listener":3,"state":4,
    "link":{"keepers_end":5,"servers_end":6},"file_limit":[1024,4096],"recoveries":0,"cause":"Start",
    "unsteady_starts":0,"predecessor":null,"fallback":null}"#;

fn examine(state: &str) -> Output {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(state.as_bytes()).and_then(|()| file.rewind()).unwrap();
    let mut shim = Command::new(env!("CARGO_BIN_EXE_containerd-shim-rust-v2"));
    shim.args(["-handover", HANDOVER, "examine"]).stdin(file).output().unwrap()
}

/// Each line after the first is a commit: a list of keys, each with its entry or `null`.
fn change_entries(mut change: impl FnMut(&mut Value)) -> String {
    let (head, commits) = STATE.split_once('\n').unwrap();
    let mut state = format!("{head}\n");
    for line in commits.lines() {
        let mut commit: Vec<(u64, Option<Value>)> = serde_json::from_str(line).unwrap();
        commit.iter_mut().filter_map(|(_, entry)| entry.as_mut()).for_each(&mut change);
        state += &(serde_json::to_string(&commit).unwrap() + "\n");
    }
    state
}

#[test]
fn a_released_state_is_read_whole() {
    let mut kinds = BTreeSet::new();
    let unchanged = change_entries(|entry| {
        kinds.insert(entry["kind"].as_str().unwrap().to_owned());
    });
    for state in [STATE, &unchanged] {
        let output = examine(state);
        assert!(output.status.success(), "{output:?}");
    }
    assert_eq!(kinds.len(), 11);

    // A kind that is no longer looked for would be dropped without a word.
    for kind in kinds {
        let damaged = change_entries(|entry| {
            if entry["kind"] == kind {
                entry["value"] = 0.into();
            }
        });
        let said = String::from_utf8(examine(&damaged).stderr).unwrap();
        assert!(said.contains(&format!("read the saved {kind}")), "{kind}: {said:?}");
    }
}
