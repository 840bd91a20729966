//! The time bounds of `docs/guarantees.md`, each measured in the case that takes longest.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use lab::faults::DeadMount;
use lab::leaks::Inventory;
use lab::procs::Role;
use lab::streams::Io;
use lab::task::Task;
use lab::{Node, Spec, cancel_after, json, procs, wait_until, wait_within};
use nix::sys::signal::{SIGKILL, SIGTERM, SIGUSR1};

const SECOND: Duration = Duration::from_secs(1);
const RECOVERY: Duration = Duration::from_millis(100);

/// What is timed, its bound in seconds, and how.
type Bound = (&'static str, u32, fn(&Node) -> Duration);

const BOUNDS: [Bound; 14] = [
    ("Both processes of a shim are killed, and its task is cleaned up", 3, killed_shim),
    ("A shim dies in Create, and nothing is left", 3, shim_killed_in_create),
    ("After SIGTERM, a shim follows its last process", 1, terminated_shim),
    ("State, Kill, Pids and Stats answer for a stuck task", 1, queries),
    ("Delete, with a hook that hangs", 8, delete),
    ("An exit is told although the reader reads nothing", 3, |node| exit(node, false)),
    ("An exit is told although the reader crawls", 11, |node| exit(node, true)),
    ("A probe that timed out has lost its children", 1, timed_out_probe),
    ("A probe ends although its child holds its output", 2, lingering_probe),
    ("A stuck init is reported, `abandon_after` being 1 s", 2, stuck_init),
    ("So is one that exits with a stuck child", 3, stuck_child),
    ("A task that CRI has lost goes, after its deadline", 11, lost_task),
    ("A shim whose task has gone exits", 6, |node| unwanted_shim(node, true)),
    ("A shim that never had a task exits", 61, |node| unwanted_shim(node, false)),
];

/// Returns a table, and whether every bound held.
pub fn measure(node: &Node) -> (String, bool) {
    node.configure("[teardown]\nabandon_after = '1s'");
    let (mut table, mut all_held) =
        ("| Case | Bound, s | Took, s |\n|---|---|---|\n".to_owned(), true);
    for (case, bound, measure) in BOUNDS {
        let took = measure(node);
        let held = took <= bound * SECOND;
        let remark = if held { "" } else { ", too long" };
        table += &format!("| {case} | {bound} | {:.3}{remark} |\n", took.as_secs_f64());
        all_held &= held;
    }
    for role in [Role::Server, Role::Keeper] {
        let took = recovery(node, role);
        let remark = if took <= RECOVERY { "" } else { ", too long" };
        let (role, bound) = (format!("{role:?}").to_lowercase(), RECOVERY.as_secs_f64());
        table += &format!(
            "| A killed {role}'s shim answers again, 99th percentile | {bound} | {:.3}{remark} |\n",
            took.as_secs_f64()
        );
        all_held &= took <= RECOVERY;
    }
    (table, all_held)
}

fn recovery(node: &Node, role: Role) -> Duration {
    const KILLS: usize = 500;
    let bundle = node.write_bundle(node.draft(Spec::idle()));
    let client = bundle.start_shim(b"");
    client.launch(&bundle);
    let kill = |_| {
        let server = client.pid();
        let victim = if role == Role::Server { server } else { procs::keeper_of(server).unwrap() };
        timed(|| {
            procs::kill(victim, SIGKILL);
            while client.pid() == server {}
        })
    };
    let mut times: Vec<_> = (0..KILLS).map(kill).collect();
    client.remove(&bundle.id);
    times.sort();
    times[KILLS * 99 / 100]
}

fn killed_shim(node: &Node) -> Duration {
    let (events, before) = (node.events(), Inventory::take(node));
    let task = node.launch(Spec::idle());
    let shim = task.shim_pid();
    timed(|| {
        procs::kill_shim(shim);
        events.until(task.id(), "exit 137");
        wait_until("nothing is left", || before.added(node).is_empty());
    })
}

fn shim_killed_in_create(node: &Node) -> Duration {
    let before = Inventory::take(node);
    let draft = node.draft(Spec::idle().push("hooks.createRuntime", hanging_hook()));
    let id = draft.id.clone();
    thread::scope(|scope| {
        scope.spawn(|| draft.refusal());
        wait_until("the hook runs", has_sleeper);
        timed(|| {
            procs::kill_shim(procs::shim_of(&id).unwrap());
            wait_until("nothing is left", || before.added(node).is_empty());
        })
    })
}

fn terminated_shim(node: &Node) -> Duration {
    let bundle = node.write_bundle(node.draft(Spec::idle()));
    let client = bundle.start_shim(b"");
    let (init, shim) = (client.launch(&bundle), client.pid());
    drop(client);
    procs::kill(shim, SIGTERM);
    procs::kill(init, SIGKILL);
    let took = time_to_end(shim);
    bundle.delete();
    took
}

fn queries(node: &Node) -> Duration {
    with_stuck_process(node, "exec ls /dead/x", |task| {
        task.state().and(task.pids()).unwrap();
        task.metrics::<containerd_shim_protos::api::Empty>();
        task.kill(SIGKILL).unwrap();
    })
}

fn stuck_init(node: &Node) -> Duration {
    with_stuck_process(node, "exec ls /dead/x", |task| {
        _ = task.kill(SIGKILL).and(task.wait()).unwrap()
    })
}

fn stuck_child(node: &Node) -> Duration {
    let script = "trap 'exit 7' USR1; ls /dead/x & wait";
    with_stuck_process(node, script, |task| _ = task.kill(SIGUSR1).and(task.wait()).unwrap())
}

fn with_stuck_process(node: &Node, script: &str, work: fn(&Task)) -> Duration {
    let dead = DeadMount::new(node);
    let task = node.launch(Spec::shell(script).bind(&dead.path, "/dead", "rbind"));
    dead.await_victims(1);
    let took = timed(|| work(&task));
    drop(dead);
    took
}

fn delete(node: &Node) -> Duration {
    let task = node.launch(Spec::new(&["true"]).push("hooks.poststop", hanging_hook()));
    task.wait().unwrap();
    timed(|| _ = task.delete().unwrap())
}

fn exit(node: &Node, reads: bool) -> Duration {
    let task = node.draft(Spec::new(&["yes"])).io(Io { unread: true, ..Io::default() }).launch();
    let fifo = &task.streams.stdout.path;
    let mut reader = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(fifo).unwrap();
    procs::await_idle(task.pid());
    thread::scope(|scope| {
        let told = scope.spawn(|| timed(|| _ = task.kill(SIGKILL).and(task.wait()).unwrap()));
        while reads && !told.is_finished() {
            let _ = reader.read(&mut [0; 64]);
            sleep(SECOND / 10);
        }
        told.join().unwrap()
    })
}

fn timed_out_probe(node: &Node) -> Duration {
    let pod = node.pod();
    pod.run("exec payload pause").exec(&["sh", "-c", "sleep 1000; true"], 1).unwrap_err();
    timed(|| wait_until("its child has gone", || !has_sleeper()))
}

fn lingering_probe(node: &Node) -> Duration {
    let pod = node.pod();
    let container = pod.run("exec payload pause");
    let probe = || container.exec(&["sh", "-c", "sleep 1000 &"], 30);
    timed(|| _ = cancel_after(30 * SECOND, probe).unwrap())
}

fn lost_task(node: &Node) -> Duration {
    let mark = json!({"io.kubernetes.cri.container-type": "container"});
    let (events, draft) = (node.events(), node.draft(Spec::idle().set("annotations", mark)));
    let took = timed(|| {
        let task = cancel_after(SECOND, || draft.create()).unwrap();
        events.until(task.id(), "exit 137");
    });
    took - SECOND
}

fn unwanted_shim(node: &Node, had_a_task: bool) -> Duration {
    let bundle = node.write_bundle(node.draft(Spec::idle()));
    let shim = bundle.start_shim(b"");
    let pid = shim.pid();
    if had_a_task {
        shim.launch(&bundle);
        shim.remove(&bundle.id);
    }
    time_to_end(pid)
}

fn hanging_hook() -> lab::Value {
    json!({"path": "/bin/sleep", "args": ["sleep", "1000"]})
}

fn has_sleeper() -> bool {
    procs::all().iter().any(|stat| stat.comm == "sleep" && stat.state != 'Z')
}

fn time_to_end(pid: i32) -> Duration {
    timed(|| wait_within(120 * SECOND, "it ends", || (!procs::is_alive(pid)).then_some(())))
}

fn timed(work: impl FnOnce()) -> Duration {
    let start = Instant::now();
    work();
    start.elapsed()
}
