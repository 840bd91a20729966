//! Pods and execs churn while shims and containerd are killed and calls are cancelled.
//!
//! LAB_SEED seeds the dice, though timing still makes runs differ. LAB_PODS sets a run's length.

use std::collections::BTreeSet;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use fastrand::Rng;
use lab::cri::api::ContainerState;
use lab::events::Events;
use lab::faults::Shortage;
use lab::leaks::Inventory;
use lab::procs::Role;
use lab::streams::Io;
use lab::task::{Result, Task};
use lab::{Node, Spec, cancel_after, procs, wait_for, wait_until};
use nix::sys::signal::{SIGHUP, SIGKILL, SIGTERM};

use super::setting;

const WORKERS: u64 = 3;
const EXECS_PER_POD: u64 = 14;
/// The heap settles at the most it has held, about 100 kB above a shim that never lost containerd.
const SETTLING_KILOBYTES: u64 = 128;

struct Run<'a> {
    node: &'a Node,
    /// Lives through it all, and gets half of the execs.
    bystander: Task<'a>,
    /// One for each life of containerd.
    events: Mutex<Vec<Events>>,
    shims_killed: Mutex<BTreeSet<String>>,
    /// Those whose shim has lost one process.
    recovered: Mutex<BTreeSet<String>>,
    /// Odd while containerd is away.
    epoch: AtomicU64,
    shortages: AtomicU64,
    exits_checked: AtomicU64,
    execs_checked: AtomicU64,
}

impl Run<'_> {
    /// Makes a call, sometimes with a deadline that is too short. It may fail only for a reason.
    fn call<T>(
        &self,
        dice: &mut Rng,
        is_harmed: bool,
        call: impl FnOnce() -> Result<T>,
    ) -> Option<T> {
        if dice.u64(..25) == 0 {
            // On several scales, to reach every stage of a call on a machine of any speed.
            let scale = 8_000 << dice.u64(..5);
            return cancel_after(Duration::from_micros(dice.u64(..scale)), call).ok();
        }
        let epoch = wait_for("containerd is back", || {
            Some(self.epoch.load(Relaxed)).filter(|n| n % 2 == 0)
        });
        let result = call();
        assert!(
            result.is_ok() || is_harmed || self.epoch.load(Relaxed) != epoch,
            "{:?}",
            result.err()
        );
        result.ok()
    }

    fn one_pod(&self, dice: &mut Rng) -> Option<()> {
        let pod = self.call(dice, false, || self.node.try_pod("rust", |_| {}))?;
        let code = dice.u64(..100);
        let script = format!("until [ -e /tmp/end ]; do usleep 5000; done; exit {code}");
        let container = self.call(dice, false, || pod.create(&["sh", "-c", &script], |_| {}))?;
        self.call(dice, false, || container.start())?;

        let (fault_at, mut is_harmed) = (dice.u64(..EXECS_PER_POD / 2), false);
        for round in 0..EXECS_PER_POD / 2 {
            let mut shortage = None;
            match dice.u64(..20) {
                _ if round != fault_at => {}
                0 => self.restart_containerd(dice),
                1..=3 => is_harmed = self.kill_shim(&container.id),
                4..=9 => {
                    let kind = [Shortage::of_processes, Shortage::of_descriptors][dice.usize(..2)];
                    shortage =
                        procs::shim_of(&container.id).map(|shim| kind(shim, dice.usize(..16)));
                    self.shortages.fetch_add(1, Relaxed);
                }
                10..=17 => self.kill_one([&container.id, &pod.id][dice.usize(..2)], dice),
                _ => {}
            }
            let code = dice.u64(..100) as u32;
            let script = format!("echo {code}; exit {code}");
            let args = ["sh", "-c", &script];
            // In a shortage it may fail, but what it returns must be true.
            let may_fail = is_harmed || shortage.is_some();
            let in_pod =
                self.call(dice, may_fail, || container.exec(&args, 0)).filter(|_| !is_harmed);
            drop(shortage);
            let in_bystander = self.exec_in_bystander(dice, &args);
            for output in in_pod.into_iter().chain(in_bystander) {
                assert_eq!((output.status, output.stdout), (code, format!("{code}\n")));
                self.execs_checked.fetch_add(1, Relaxed);
            }
        }

        if !is_harmed {
            let epoch = self.epoch.load(Relaxed) & !1;
            // Init may end before this exec does, so only the container's status counts.
            let status = wait_for("the container exits", || {
                let _ = container.exec(&["touch", "/tmp/end"], 0);
                container
                    .try_status()
                    .ok()
                    .filter(|status| status.state() == ContainerState::ContainerExited)
            });
            // CRI deletes a task before it saves the code, and forgets that if it dies in between.
            if status.exit_code == 255 && self.epoch.load(Relaxed) != epoch {
                let told: Vec<_> = self
                    .events
                    .lock()
                    .unwrap()
                    .iter()
                    .flat_map(|it| it.of(&container.id))
                    .collect();
                let is_inits =
                    |event: &&String| event.starts_with("exit") && event.split(' ').count() == 2;
                assert!(
                    told.iter().find(is_inits).is_none_or(|event| *event == format!("exit {code}")),
                    "{told:?}"
                );
            } else {
                assert_eq!(status.exit_code as u64, code, "{status:?}");
                self.exits_checked.fetch_add(1, Relaxed);
            }
        }
        self.call(dice, is_harmed, || pod.remove())
    }

    fn exec_in_bystander(&self, dice: &mut Rng, args: &[&str]) -> Option<lab::task::Output> {
        let (task, id) = (&self.bystander, format!("exec-{}", dice.u64(..)));
        let exec =
            self.call(dice, false, || task.add_exec(&id, task.spec.exec(args), Io::default()));
        let output =
            exec.filter(|exec| self.call(dice, false, || exec.start()).is_some()).map(|exec| {
                let status = wait_for("the exec ends", || exec.wait().ok());
                lab::task::Output {
                    status,
                    stdout: exec.streams.stdout.all(),
                    stderr: String::new(),
                }
            });
        wait_until("the exec is deleted", || {
            task.delete_exec(&id)
                .err()
                .is_none_or(|error| error.code() == lab::task::Code::NotFound)
        });
        output
    }

    fn kill_shim(&self, id: &str) -> bool {
        self.shims_killed.lock().unwrap().insert(id.to_owned());
        procs::kill_shim(procs::shim_of(id).unwrap());
        true
    }

    /// Nothing may come of it.
    fn kill_one(&self, id: &str, dice: &mut Rng) {
        self.recovered.lock().unwrap().insert(id.to_owned());
        procs::kill_one(id, [Role::Server, Role::Keeper][dice.usize(..2)]);
    }

    fn restart_containerd(&self, dice: &mut Rng) {
        let mut events = self.events.lock().unwrap();
        self.epoch.fetch_add(1, Relaxed);
        self.node.restart_containerd([SIGHUP, SIGTERM, SIGKILL][dice.u64(..3) as usize]);
        events.push(self.node.events());
        self.node.await_cri();
        self.epoch.fetch_add(1, Relaxed);
    }

    /// Once the bystander's shim has no event left to deliver, and so is connected again.
    fn await_delivery(&self) {
        let exec = self.bystander.exec("true");
        let exit = format!("exit {} 0", exec.exec_id);
        exec.finish().success();
        self.events.lock().unwrap().last().unwrap().until(self.bystander.id(), &exit);
    }

    /// A subscriber misses what comes before it, but what it gets is in order, and comes once.
    fn check_events(&self) {
        let killed = self.shims_killed.lock().unwrap();
        for events in self.events.lock().unwrap().iter() {
            for (id, told) in events.by_task().iter().filter(|(id, _)| !killed.contains(*id)) {
                let mut reached = std::collections::BTreeMap::new();
                let mut told = told.clone();
                if self.recovered.lock().unwrap().contains(id) {
                    told.dedup();
                }
                for event in &told {
                    let (process, stage) = match event.split(' ').collect::<Vec<_>>()[..] {
                        ["create"] => ("", 1),
                        ["start"] => ("", 2),
                        ["exit", _] => ("", 3),
                        ["delete"] => ("", 4),
                        ["exec-added", exec] => (exec, 1),
                        ["exec-started", exec] => (exec, 2),
                        ["exit", exec, _] => (exec, 3),
                        _ => panic!("{id}: {event}"),
                    };
                    let is_after_init = !process.is_empty() && reached.get("") >= Some(&3);
                    assert!(
                        reached.insert(process, stage) < Some(stage) && !is_after_init,
                        "{id}: {event} in {told:?}"
                    );
                }
            }
        }
    }
}

#[test]
fn every_exit_is_true_and_no_bystander_is_harmed() {
    lab::test(|node| {
        let (seed, pods): (u64, u64) = (setting("LAB_SEED", 1), setting("LAB_PODS", 90));
        node.await_cri();
        let bystander = node.launch(Spec::new(&["payload", "witness"]));
        let (init, shim) = (bystander.pid(), bystander.shim_pid());
        let before = Inventory::take(node);
        let run = Run {
            node,
            bystander,
            events: Mutex::new(vec![node.events()]),
            shims_killed: Mutex::default(),
            recovered: Mutex::default(),
            epoch: AtomicU64::new(0),
            shortages: AtomicU64::new(0),
            exits_checked: AtomicU64::new(0),
            execs_checked: AtomicU64::new(0),
        };
        let churn = |phase: u64, count: u64| {
            let work = |worker: u64| {
                let mut dice = Rng::with_seed(seed << 16 | phase << 8 | worker);
                (0..count.div_ceil(WORKERS)).for_each(|_| _ = run.one_pod(&mut dice));
            };
            thread::scope(|scope| {
                (0..WORKERS).for_each(|worker| drop(scope.spawn(move || work(worker))))
            });
            // Listing pods removes them. One whose creation was cancelled can turn up late.
            let has_no_pods = || node.pods().unwrap().is_empty();
            before.assert_cleared_by(node, || _ = has_no_pods());
            wait_until("every pod is removed", has_no_pods);
            run.await_delivery();
            let descriptors = procs::settled_fd_count(shim, init);
            (procs::anonymous_kilobytes(shim), descriptors)
        };
        let (warm, last) = (churn(0, pods / 3), churn(1, pods - pods / 3));

        run.check_events();
        assert_eq!(
            (run.bystander.pid(), run.bystander.streams.stdout.so_far()),
            (init, "waiting\n".into())
        );
        let (exits, execs) = (run.exits_checked.load(Relaxed), run.execs_checked.load(Relaxed));
        lab::report(&format!(
            "seed {seed}: {pods} pods, {exits} exits and {execs} execs checked, {} shims killed, {} recovered, {} shortages, {} restarts of containerd; \
             a long-lived shim went from {} kB and {} descriptors to {} kB and {}",
            run.shims_killed.lock().unwrap().len(),
            run.recovered.lock().unwrap().len(),
            run.shortages.load(Relaxed),
            run.epoch.load(Relaxed) / 2,
            warm.0,
            warm.1,
            last.0,
            last.1
        ));
        assert!(exits > pods / 3 && execs > pods * EXECS_PER_POD / 3);
        assert!(last.1 == warm.1 && last.0 <= warm.0 + SETTLING_KILOBYTES, "the shim has grown");
    });
}
