//! What is measured, once, for one runtime.

use std::fs;
use std::path::{Path, PathBuf};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use lab::cri::{self, Container, Pod};
use lab::streams::Io;
use lab::{Node, Spec, cancel_after, procs, wait_until};
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};

pub type Note<'a> = &'a mut dyn FnMut(&str, f64);
pub type Measure = fn(&Node, &str, Note);

pub const HEADLINES: [&str; 4] = [
    "Pod start, ms",
    "ExecSync `true`, ms",
    "Stop and remove, ms",
    "Memory per pod that logs, PSS, kB",
];
/// Back to back, the kernel's grace periods would overlap, as they never do for probes.
const GAP: Duration = Duration::from_millis(30);

pub fn pod_life(node: &Node, runtime: &str, note: Note) {
    sleep(GAP);
    let ((pod, container), start) = timed(|| start_pod(node, runtime, |_| {}));
    note(HEADLINES[0], start);
    let is_real = runtime != "floor";
    if is_real {
        container.wait_for_log("waiting");
    }
    let before = cpu_in_milliseconds("");
    for _ in 0..10 {
        sleep(GAP);
        note(HEADLINES[1], timed(|| exec(&container)).1);
    }
    sleep(GAP);
    note("CPU per exec, containerd's included, ms", (cpu_in_milliseconds("") - before) / 10.0);
    if is_real {
        note("ContainerStats, ms", timed(|| container.stats()).1);
    }
    note(HEADLINES[2], timed(|| pod.remove().unwrap()).1);
    await_no_shims();
}

/// Each pod logs a line a second on both streams.
pub fn logging(node: &Node, runtime: &str, note: Note) {
    const PODS: usize = 50;
    let start = |_| {
        let pod = node.try_pod(runtime, |_| {}).unwrap();
        pod.run("while sleep 1; do echo out; echo error >&2; done");
        pod
    };
    let pods: Vec<_> = (0..PODS).map(start).collect();
    sleep(Duration::from_secs(20));
    let per_pod =
        |pids: Vec<i32>| pids.iter().map(proportional_kilobytes).sum::<f64>() / PODS as f64;
    note(HEADLINES[3], per_pod(shims()));
    note("Of that, the copiers', kB", per_pod(named(&["shim:copy"])));
    note("Of that, the keepers', kB", per_pod(named(&["shim:keep"])));
    drop(pods);
    await_no_shims();
}

/// From the container to its fifo. CRI's own parsing of the log would hide the shim's share.
pub fn output(node: &Node, runtime: &str, note: Note) {
    for (size, count) in [(65_536, 8192), (100, 1_000_000)] {
        let spec = Spec::new(&["payload", "write", &size.to_string(), &count.to_string()]);
        let path = node.scratch().join("fifo");
        nix::unistd::mkfifo(&path, nix::sys::stat::Mode::S_IRWXU).unwrap();
        let mut fifo = fs::File::options().read(true).write(true).open(&path).unwrap();
        let io = Io { uri: Some(path.display().to_string()), ..Io::default() };
        let mut draft = node.draft(spec).io(io);
        if runtime != "rust" {
            draft = draft.stock();
        }
        let task = draft.create().unwrap();
        let meter = cpu_accounts().join("meter");
        fs::create_dir(&meter).unwrap();
        // Until it starts, init has a helper's name.
        for pid in shims().into_iter().filter(|pid| *pid != task.pid()) {
            let _ = fs::write(meter.join("cgroup.procs"), pid.to_string());
        }

        let cpu = || cpu_in_milliseconds("meter");
        let (before, mut buffer) = (cpu(), vec![0; 64 << 10]);
        task.start().unwrap();
        let read_all = || {
            let mut left = (size * count) as usize;
            while left > 0 {
                left -= std::io::Read::read(&mut fifo, &mut buffer).unwrap();
            }
        };
        let (elapsed, mebibytes) =
            (timed(read_all).1, f64::from(size * count) / f64::from(1 << 20));
        note(
            &format!("Output in writes of {size} bytes, ms per 100 MiB"),
            elapsed * 100.0 / mebibytes,
        );
        note(&format!("Shim's CPU for that ({size}), ms"), (cpu() - before) * 100.0 / mebibytes);
        drop(task);
        wait_until("the shim has ended", || fs::remove_dir(&meter).is_ok());
        await_no_shims();
    }
}

pub fn mount_count(node: &Node, runtime: &str, note: Note) {
    for count in [10, 100] {
        let sources: Vec<_> = (0..count).map(|_| node.scratch()).collect();
        sleep(GAP);
        let mount_all = |config: &mut _| {
            sources
                .iter()
                .enumerate()
                .for_each(|(index, source)| cri::mount(config, source, &format!("/v/{index}")));
        };
        note(
            &format!("Pod start with {count} hostPath mounts, ms"),
            timed(|| start_pod(node, runtime, mount_all)).1,
        );
        await_no_shims();
    }
}

pub fn exec_count(node: &Node, runtime: &str, note: Note) {
    let (pod, container) = start_pod(node, runtime, |_| {});
    for count in [20, 200] {
        sleep(GAP);
        // One that is never answered must not end the run. It shows in that round's time.
        let one = || {
            if let Err(error) =
                cancel_after(Duration::from_secs(20), || container.exec(&["true"], 0))
            {
                eprintln!("Under {runtime}, an exec failed: {}", error.message());
            }
        };
        let all = || thread::scope(|scope| (0..count).for_each(|_| drop(scope.spawn(one))));
        note(&format!("{count} execs at once, ms per exec"), timed(all).1 / f64::from(count));
    }
    drop(pod);
    await_no_shims();
}

/// What one more pod costs, with that many running. The floor is measured beside the same pods, so
/// the difference leaves out containerd's own growth.
pub fn pod_count(node: &Node, runtime: &str, note: Note) {
    let mut running = Vec::new();
    for count in [25, 250] {
        running.resize_with(count, || start_pod(node, runtime, |_| {}));
        for _ in 0..20 {
            let [own, floor] = [runtime, "floor"].map(|runtime| short_life(node, runtime));
            for (index, step) in ["pod start", "ExecSync", "stop and remove"].iter().enumerate() {
                let row = format!("Beside {count} pods: {step} above the floor, ms");
                note(&row, own[index] - floor[index]);
            }
        }
        sleep(Duration::from_secs(2));
        let shims = shims();
        let memory: f64 = shims.iter().map(proportional_kilobytes).sum();
        note(&format!("With {count} pods: memory per pod, kB"), memory / count as f64);
        let wakings = || shims.iter().map(wakings_of).sum::<f64>();
        let before = wakings();
        sleep(Duration::from_secs(10));
        note(&format!("With {count} idle pods: shims' wake-ups in 10 s"), wakings() - before);
    }
    drop(running);
    await_no_shims();
}

/// The times of a pod's start, an exec, and the pod's removal.
fn short_life(node: &Node, runtime: &str) -> [f64; 3] {
    sleep(GAP);
    let ((pod, container), start) = timed(|| start_pod(node, runtime, |_| {}));
    sleep(GAP);
    let exec = timed(|| exec(&container)).1;
    sleep(GAP);
    [start, exec, timed(|| pod.remove().unwrap()).1]
}

/// From containerd's mkdir to the shim's rmdir, with the start straight after the creation.
pub fn directory_lifetime(node: &Node) -> (f64, f64) {
    node.configure("[hostpath]\nwait = '0s'");
    let (pod, top, watch) =
        (node.pod(), node.scratch(), Inotify::init(InitFlags::IN_CLOEXEC).unwrap());
    watch.add_watch(&top, AddWatchFlags::IN_CREATE | AddWatchFlags::IN_DELETE).unwrap();
    let once = |_| {
        sleep(GAP);
        thread::scope(|scope| {
            let create =
                || pod.create(&["true"], |config| cri::mount(config, top.join("file"), "/file"));
            scope.spawn(move || create().unwrap().start().unwrap_err());
            let is_gone = watch.read_events().unwrap().len() == 2;
            timed(|| is_gone || watch.read_events().is_ok()).1
        })
    };
    let mut times: Vec<_> = (0..100).map(once).collect();
    times.sort_by(f64::total_cmp);
    (times[49], times[99])
}

fn start_pod<'a>(
    node: &'a Node,
    runtime: &str,
    change: impl FnOnce(&mut cri::api::ContainerConfig),
) -> (Pod<'a>, Container<'a>) {
    let pod = node.try_pod(runtime, |_| {}).unwrap();
    let container = pod.run_with(&["payload", "pause"], change);
    (pod, container)
}

fn exec(container: &Container) {
    container.exec(&["true"], 0).unwrap().success();
}

/// In milliseconds.
fn timed<T>(work: impl FnOnce() -> T) -> (T, f64) {
    let start = Instant::now();
    (work(), start.elapsed().as_secs_f64() * 1e3)
}

/// With all their helpers.
fn shims() -> Vec<i32> {
    named(&["containerd-shim", "shim:"])
}

fn named(prefixes: &[&str]) -> Vec<i32> {
    let is_named = |stat: &procfs::process::Stat| {
        prefixes.iter().any(|prefix| stat.comm.starts_with(prefix)) && stat.state != 'Z'
    };
    procs::all().into_iter().filter(is_named).map(|stat| stat.pid).collect()
}

/// With a server's files in memory, which nothing maps.
fn proportional_kilobytes(pid: &i32) -> f64 {
    let text = fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).unwrap_or_default();
    let line = text.lines().find_map(|line| line.strip_prefix("Pss:"));
    let is_server = procs::stat(*pid).is_some_and(|it| it.comm == "containerd-shim");
    let files = if is_server { procs::memory_file_bytes(*pid) } else { 0 };
    line.map_or(0.0, |line| line.trim_end_matches("kB").trim().parse().unwrap())
        + files as f64 / 1024.0
}

fn await_no_shims() {
    wait_until("the shims have ended", || shims().is_empty());
}

/// How often its threads have got a CPU.
fn wakings_of(pid: &i32) -> f64 {
    let entries = fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
    let texts = entries.filter_map(|entry| fs::read_to_string(entry.path().join("schedstat")).ok());
    texts.map(|text| text.split_whitespace().nth(2).unwrap().parse::<f64>().unwrap()).sum()
}

fn cpu_accounts() -> PathBuf {
    let places = ["cpuacct", "cpu,cpuacct", ""].map(|name| Path::new("/sys/fs/cgroup").join(name));
    places.into_iter().find(|place| place.exists()).unwrap()
}

/// Of a cgroup. The empty name is for everything in these namespaces.
fn cpu_in_milliseconds(cgroup: &str) -> f64 {
    let read = |file: &str| fs::read_to_string(cpu_accounts().join(cgroup).join(file));
    let number = |text: &str, word: usize| {
        text.split_whitespace().nth(word).unwrap().parse::<f64>().unwrap()
    };
    match read("cpuacct.usage") {
        Ok(nanoseconds) => number(&nanoseconds, 0) / 1e6,
        Err(_) => number(&read("cpu.stat").unwrap(), 1) / 1e3,
    }
}
