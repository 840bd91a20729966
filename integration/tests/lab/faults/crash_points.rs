//! The shim is killed between every two steps. Only a debug build has the points.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use lab::leaks::Inventory;
use lab::streams::Io;
use lab::task::Result;
use lab::{Node, Spec, program, shell};
use nix::sys::signal::SIGKILL;

use super::CRASH_TRIGGERS;

/// Read from the source, so that a new point is tested too.
fn points() -> BTreeSet<String> {
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/../shim/src");
    let found = shell(&format!("grep -rho 'crash::point(\"[a-z-]*' {source:?} | cut -d'\"' -f2"));
    found.lines().map(str::to_owned).collect()
}

fn whole_life(node: &Node, id: &str, before_exec: impl Fn()) -> Result<u32> {
    let spec = Spec::shell("sleep 1000 & exec payload pause").host_namespace("pid");
    let task = node.draft(spec).with(|draft| draft.id = id.into()).create()?;
    task.start()?;
    before_exec();
    let exec = task.try_exec(task.spec.exec(&["sleep", "1000"]), Io::default())?;
    exec.kill(SIGKILL).and_then(|()| exec.wait()).and_then(|_| exec.delete())?;
    task.kill(SIGKILL).and_then(|()| task.wait()).and_then(|_| task.delete())
}

#[test]
fn wherever_the_shim_dies_nothing_is_left_and_the_id_is_free() {
    lab::test(|node| {
        node.install_shim(&program("debug-shim"));
        fs::create_dir_all(CRASH_TRIGGERS).unwrap();
        let (before, points) = (Inventory::take(node), points());
        assert!(points.len() > 20, "{points:?}");
        // Init and execs pass the same points of a launch.
        let in_exec =
            points.iter().filter(|name| name.starts_with("launch-")).map(|name| (name, true));
        for (name, is_in_exec) in points.iter().map(|name| (name, false)).chain(in_exec) {
            let trigger = Path::new(CRASH_TRIGGERS).join(name);
            let arm = |now: bool| {
                if now {
                    fs::write(&trigger, "").unwrap();
                }
            };
            arm(!is_in_exec);
            let outcome = whole_life(node, "crashing", || arm(is_in_exec));
            assert!(!trigger.exists(), "{name} was not reached: {outcome:?}");
            eprintln!("crashed at {name}");
            before.assert_nothing_added(node);
            node.forget_container("crashing");
            assert_eq!(whole_life(node, "crashing", || {}).unwrap(), 137, "after {name}");
        }
        node.install_shim(&program("containerd-shim-rust-v2"));
    });
}
