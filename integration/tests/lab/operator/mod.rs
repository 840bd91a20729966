//! `rust-shimctl`.

mod audit;
mod diagnose;
mod distributions;
mod install;
mod install_forms;
mod monitoring;
mod upgrade;

use std::process::Command;

use lab::{Value, assert_contains, run};

/// The exit status, and both outputs.
fn outcome(command: &mut Command) -> (i32, String) {
    let done = command.output().unwrap();
    (
        done.status.code().unwrap(),
        String::from_utf8_lossy(&[done.stdout, done.stderr].concat()).into_owned(),
    )
}

fn json(command: &mut Command) -> Value {
    serde_json::from_slice(&command.arg("--json").output().unwrap().stdout).unwrap()
}

#[test]
fn it_explains_itself() {
    lab::test(|node| {
        assert_contains(run(&mut node.ctl(&["--help"])), "Exit status");
        assert_contains(run(&mut node.ctl(&["man"])), ".SH SWEEP");
        let script = run(&mut node.ctl(&["completions", "bash"])) + "complete -p rust-shimctl";
        assert_contains(run(Command::new("bash").args(["-c", &script])), "-F _rust");
        assert_eq!(outcome(&mut node.ctl(&["instal"])).0, 2);
    });
}
