//! The same spec under the stock shim with runc and under ours, as init and as an exec. Whatever
//! the payload sees must be the same, unless [`KNOWN`] says why not.

mod cases;
mod generated;
mod mounts;
mod outcomes;
mod samples;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use containerd_shim_protos::shim::oci::Options;
use containerd_shim_protos::{cgroups, cgroups_v2};
use lab::streams::Io;
use lab::task::{Draft, Task};
use lab::{Node, Spec, json};

/// A key of the report, and why it differs.
const KNOWN: &[(&str, &str)] = &[
    (
        "file /dev/mqueue",
        "in a user namespace runc leaves it with the host's group, which is unmapped",
    ),
    ("status SigIgn", "runc passes on a real-time signal that containerd ignored"),
    (
        "mount /sys/fs/cgroup (tmpfs)",
        "on v1 runc leaves this tmpfs writable although `ro` is asked for",
    ),
];

type Report = BTreeMap<String, String>;

struct Case {
    name: &'static str,
    spec: Spec,
    io: Io,
    options: Options,
    /// Further options for the rootfs's overlay.
    rootfs_options: Vec<String>,
}

fn case(name: &'static str, spec: Spec) -> Case {
    Case { name, spec, io: Io::default(), options: Options::default(), rootfs_options: Vec::new() }
}

impl Case {
    /// Shifts the owners of the rootfs and the pipes, as containerd has it done for a user namespace.
    fn mapped_to(mut self, host_id: u32) -> Self {
        (self.options.io_uid, self.options.io_gid) = (host_id, host_id);
        let maps = ["uidmap", "gidmap"].map(|key| format!("{key}=0:{host_id}:65536"));
        Self { rootfs_options: maps.into(), ..self }
    }

    fn draft<'a>(&self, node: &'a Node, args: &[&str], stock: bool) -> Draft<'a> {
        let mut draft = node.draft(self.spec.clone().set("process.args", args)).io(self.io.clone());
        draft.options = Some(self.options.clone());
        draft.rootfs[0].options.extend(self.rootfs_options.clone());
        if let Some(root) = self.spec.0["linux"]["uidMappings"][0]["hostID"].as_u64() {
            let root = Some(root as u32);
            std::os::unix::fs::chown(&draft.upper, root, root).unwrap();
        }
        if stock { draft.stock() } else { draft }
    }

    /// As init, and as an exec.
    fn reports(&self, node: &Node, stock: bool) -> [Report; 2] {
        let args = ["/bin/payload", "report", "/", "/data", "/data/sub", "/etc"];
        let parse = |task: &Task, text: String| {
            serde_json::from_str(&text.replace(task.id(), "ID")).unwrap()
        };
        let start = |args: &[&str]| {
            let task = self.draft(node, args, stock).create();
            let task = task.unwrap_or_else(|error| panic!("{} ({stock}): {error}", self.name));
            task.start().map(|_| task).unwrap()
        };
        let first = start(&args);
        let as_init = parse(&first, first.finish().success());
        drop(first);
        let second = start(&["/bin/payload", "pause"]);
        let exec = second.try_exec(second.spec.exec(&args), self.io.clone());
        let exec = exec.unwrap_or_else(|error| panic!("{} ({stock}): {error}", self.name));
        [as_init, parse(&second, exec.finish().success())]
    }

    /// Each with the role in which it shows.
    fn differences(&self, node: &Node) -> Vec<(String, String)> {
        let (theirs, ours) = (self.reports(node, true), self.reports(node, false));
        let mut found = Vec::new();
        for ((role, theirs), ours) in ["init", "exec"].into_iter().zip(theirs).zip(ours) {
            assert!(theirs.len() > 50, "the report is short: {theirs:?}");
            for key in theirs.keys().chain(ours.keys()).collect::<BTreeSet<_>>() {
                let (theirs, ours) = (theirs.get(key), ours.get(key));
                if theirs != ours && !KNOWN.iter().any(|(known, _)| key == known) {
                    let difference = format!("{key}: runc {theirs:?}, ours {ours:?}");
                    found.push((difference, format!("{} as {role}", self.name)));
                }
            }
        }
        found
    }
}

pub fn with_runc(body: impl FnOnce(&Node)) {
    lab::test(|node| match node.runc() {
        Some(_) => body(node),
        None => lab::cannot_run("it needs runc 1.4, which micromamba fetches"),
    });
}

#[track_caller]
fn compare(node: &Node, cases: impl IntoIterator<Item = Case>) {
    assert_none(cases.into_iter().flat_map(|case| case.differences(node)).collect());
}

#[track_caller]
fn assert_none(differences: Vec<(String, String)>) {
    let found = BTreeMap::from_iter(differences);
    let lines: Vec<_> =
        found.iter().map(|(what, case)| format!("{what} (last in {case})")).collect();
    assert!(lines.is_empty(), "{}", lines.join("\n"));
}

/// A host directory with a file, and a tmpfs mounted inside. Dropping it unmounts that.
struct Volume(PathBuf);

impl Volume {
    fn new(node: &Node) -> Self {
        let path = node.scratch();
        lab::shell(&format!(
            "cd {path:?}; echo text >file; chown 5:6 file; mkdir sub; mount -t tmpfs -o nodev tmpfs sub"
        ));
        Self(path)
    }
}

impl Drop for Volume {
    fn drop(&mut self) {
        nix::mount::umount(&self.0.join("sub")).unwrap();
    }
}

#[test]
fn stats_agree_on_every_field_that_cri_reads() {
    with_runc(|node| {
        let script = "dd if=/dev/zero of=/dev/shm/x bs=1M count=8; cat /bin/busybox >/tmp/x; \
            for i in $(seq 3000); do :; done; exec payload pause";
        let spec = Spec::shell(script)
            .set("linux.resources.memory", json!({"limit": 1 << 26, "swap": 1 << 27}))
            .set("linux.resources.cpu", json!({"quota": 50_000, "period": 100_000}))
            .set("linux.resources.pids.limit", 30);
        // A stopped task answers from its cgroup's path. So a stock task that has ended, and one of
        // ours that has then taken its place, report on the very same processes.
        let stock = node.draft(spec.clone().set("process.args", ["true"].as_slice())).stock();
        let path = node.cgroups_path(&stock.id);
        let stock = stock.launch();
        stock.wait().unwrap();
        if node.setup.systemd {
            lab::wait_until("systemd drops the scope", || !stock.cgroup("pids").exists());
        }
        let ours = node.launch(spec.set("linux.cgroupsPath", path));
        ours.streams.stdout.wait_for("waiting");
        ours.pause().unwrap();

        let figures = |task: &Task| match node.is_cgroup_v2() {
            true => v2_figures(task.metrics()),
            false => v1_figures(task.metrics()),
        };
        // The kernel gathers some counts lazily, so both readings must fall between two changes.
        let (theirs, ours) = lab::wait_for("the figures are still", || {
            let [before, theirs, after] = [&ours, &stock, &ours].map(figures);
            (before == after).then_some((theirs, after))
        });
        assert_eq!(theirs, ours);
        assert!(ours.iter().filter(|(_, value)| *value > 0).count() > 10, "{ours:?}");
    });
}

macro_rules! figures {
    ($metrics:ident: $($($field:ident).+),* $(,)?) => {
        vec![$((stringify!($($field).+), $metrics.$($field).+)),*]
    };
}

fn v1_figures(m: cgroups::metrics::Metrics) -> Vec<(&'static str, u64)> {
    figures![m: cpu.usage.total, cpu.usage.user, cpu.usage.kernel, cpu.throttling.periods,
        cpu.throttling.throttled_periods, cpu.throttling.throttled_time, memory.usage.usage,
        memory.usage.limit, memory.usage.max, memory.usage.failcnt, memory.swap.usage,
        memory.swap.limit, memory.kernel.usage, memory.total_inactive_file, memory.total_active_file,
        memory.total_rss, memory.total_cache, memory.total_mapped_file, memory.total_pg_fault,
        memory.total_pg_maj_fault, memory_oom_control.oom_kill, pids.current, pids.limit]
}

fn v2_figures(m: cgroups_v2::metrics::Metrics) -> Vec<(&'static str, u64)> {
    figures![m: cpu.usage_usec, cpu.user_usec, cpu.system_usec, cpu.nr_periods, cpu.nr_throttled,
        cpu.throttled_usec, cpu.psi.some.total, memory.usage, memory.usage_limit, memory.swap_usage,
        memory.swap_limit, memory.inactive_file, memory.active_file, memory.anon, memory.file,
        memory.file_mapped, memory.kernel_stack, memory.pgfault, memory.pgmajfault,
        memory.psi.some.total, io.psi.some.total, memory_events.oom_kill, pids.current, pids.limit]
}
