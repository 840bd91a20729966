//! Everything that a container could leave behind.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::{Node, PATIENCE, procs, run};

/// Parents that are made for containers and shared between them. runc leaves them too.
const SHARED_CGROUPS: &[&str] =
    &["lab", "k8s.io", "docker", "lab.slice", "lab-pods.slice", "containerd-shim-rust-abandoned"];

pub struct Inventory(BTreeSet<String>);

impl Inventory {
    pub fn take(node: &Node) -> Self {
        let mut items = BTreeSet::new();
        let processes =
            procs::all().into_iter().filter(|stat| Some(stat.pid) != node.containerd_pid());
        items.extend(processes.map(|stat| format!("process {} ({})", stat.pid, stat.comm)));

        let mounts = fs::read_to_string("/proc/self/mountinfo").unwrap();
        let mounts = mounts.lines().map(|line| line.split(' ').collect::<Vec<_>>());
        items.extend(mounts.map(|fields| format!("mount {} on {}", fields[0], fields[4])));

        let is_shared = |path: &PathBuf| SHARED_CGROUPS.iter().any(|name| path.ends_with(name));
        // systemd adds its own services to a hierarchy when a scope first needs the controller.
        let is_systemds = |path: &PathBuf| {
            path.ends_with("init.scope") || path.iter().any(|part| part == "system.slice")
        };
        let cgroups = directories(Path::new("/sys/fs/cgroup")).into_iter();
        items.extend(
            cgroups
                .filter(|path| !is_shared(path) && !is_systemds(path))
                .map(|path| format!("cgroup {path:?}")),
        );

        let places = [
            ("socket", "/run/containerd/s".into()),
            ("record", "/run/containerd-shim-rust".into()),
            ("bundle", node.bundles()),
        ];
        for (kind, directory) in places {
            items.extend(entries(&directory).map(|path| format!("{kind} {path:?}")));
        }
        if node.setup.systemd {
            let units = run(Command::new("systemctl").args([
                "list-units",
                "--all",
                "--plain",
                "--no-legend",
                "*.scope",
            ]));
            items.extend(
                units
                    .lines()
                    .filter_map(|line| line.split(' ').next())
                    .map(|unit| format!("unit {unit}")),
            );
        }
        Self(items)
    }

    /// What exists now and did not then.
    pub fn added(&self, node: &Node) -> Vec<String> {
        Self::take(node).0.difference(&self.0).cloned().collect()
    }

    /// A shim exits just after its last answer, so this allows things time to go.
    #[track_caller]
    pub fn assert_nothing_added(&self, node: &Node) {
        self.assert_only_added(node, |_| false);
    }

    #[track_caller]
    pub fn assert_only_added(&self, node: &Node, is_expected: impl Fn(&String) -> bool) {
        await_none(|| self.added(node).into_iter().filter(|item| !is_expected(item)).collect());
    }

    /// Calls `clear` for as long as anything is left.
    #[track_caller]
    pub fn assert_cleared_by(&self, node: &Node, clear: impl Fn()) {
        await_none(|| {
            clear();
            self.added(node)
        });
    }
}

#[track_caller]
fn await_none(left: impl Fn() -> Vec<String>) {
    let start = Instant::now();
    while let Some(left) = Some(left()).filter(|left| !left.is_empty()) {
        assert!(start.elapsed() < PATIENCE, "left behind: {left:#?}");
        sleep(Duration::from_millis(20));
    }
}

fn entries(directory: &Path) -> impl Iterator<Item = PathBuf> {
    // containerd hides a bundle before it removes it, and may be killed in between.
    let all = fs::read_dir(directory).into_iter().flatten().flatten();
    all.filter(|entry| !entry.file_name().to_string_lossy().starts_with('.'))
        .map(|entry| entry.path())
}

fn directories(top: &Path) -> Vec<PathBuf> {
    let children = fs::read_dir(top).into_iter().flatten().flatten();
    let children = children.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    children.flat_map(|entry| directories(&entry.path())).chain([top.to_owned()]).collect()
}
