//! The keeper: the server's parent, which shares its descriptors and starts another when it dies.
//!
//! It opens nothing while it has a server, never blocks but for a signal, and knows nothing of tasks.
//! When the keeper dies instead, the server [takes its place](Post::become_keeper).

mod handover;
mod link;
mod post;

use std::thread::sleep;
use std::time::{Duration, Instant};

use nix::sys::prctl;
use nix::sys::signal::{SIGABRT, SIGALRM, SIGBUS, SIGKILL, SIGSEGV, SigSet, Signal, kill, killpg};
use nix::unistd::{Pid, alarm, getsid};

pub use self::handover::{Cause, Handover};
use self::link::Note;
pub use self::link::{Ended, Link};
pub use self::post::Post;
use crate::base::error::{Context, Result, fail};
use crate::base::{crash, names};
use crate::child;
use crate::linux::files::through;
use crate::sys::{fork, pidfd};

/// How long a new binary has to take over.
const UPGRADE_TIMEOUT: Duration = Duration::from_secs(5);
/// So many servers in a row start at once, and later ones after a pause.
const QUICK_STARTS: u32 = 8;
/// After so many, of which none became steady, the shim ends. That takes 10 s.
const MAX_STARTS: u32 = QUICK_STARTS + 100;
const PAUSE: Duration = Duration::from_millis(100);
const KILLED: u32 = 128 + SIGKILL as u32;

struct Keeper {
    handover: Handover,
}

/// Returns once a server has left of its own accord. `serve` runs in each.
pub fn run(handover: Handover, serve: &dyn Fn(&'static Post) -> Result<()>) -> Result<()> {
    harmless_signals().thread_set_mask()?;
    prctl::set_child_subreaper(true)?;
    child::file_limit::raise(handover.file_limit).or_warn("raise the limit on open files");
    // So that a kill by the shim's name or command line reaches only servers.
    prctl::set_name(names::KEEPER)?;
    let _ = child::show_as(names::KEEPER.to_bytes());
    crash::set_roles(Pid::this(), None);
    if handover.cause == Cause::Upgrade {
        crash::point("upgrade-executed");
    }
    let mut keeper = Keeper { handover };
    loop {
        let server = keeper.start_server(serve)?;
        match keeper.watch(server)? {
            0 => return Ok(()),
            KILLED => keeper.handover.recover(Cause::ServerKilled),
            status => {
                keeper.fall_back();
                keeper.handover.recover(Cause::ServerCrashed(status));
            }
        }
        crash::point("keeper-alone");
    }
}

/// A stray signal must not end a shim's process. Those of a crash keep their effect.
pub fn harmless_signals() -> SigSet {
    let mut signals = SigSet::all();
    for signal in [SIGABRT, SIGSEGV, SIGBUS] {
        signals.remove(signal);
    }
    signals
}

impl Keeper {
    fn start_server(&mut self, serve: &dyn Fn(&'static Post) -> Result<()>) -> Result<Pid> {
        self.handover.unsteady_starts += 1;
        if self.handover.unsteady_starts > QUICK_STARTS {
            self.fall_back();
            if self.handover.unsteady_starts > MAX_STARTS {
                log::error!("its server cannot stay up, so this shim ends, and its tasks with it");
                fail!("the server cannot stay up");
            }
            sleep(PAUSE);
        }
        let keeper = Pid::this();
        let body = |forked: &_| {
            let served = Post::take(forked, &self.handover, keeper).and_then(serve);
            served.or_warn("serve").map_or(1, |()| 0)
        };
        // A shortage of processes passes, and the containers run on meanwhile.
        loop {
            match fork::fork_sharing_descriptors(&body) {
                Ok(server) => return Ok(server),
                Err(_) => sleep(PAUSE),
            }
            // A zombie counts against the limit too.
            self.report_exits(None);
        }
    }

    /// Returns the server's exit status.
    fn watch(&mut self, server: Pid) -> Result<u32> {
        crash::set_roles(Pid::this(), Some(server));
        let (started, mut has_hung) = (Instant::now(), false);
        loop {
            let ended = pidfd::look_for_ended(Some(server));
            self.read_notes(server);
            if let Some((_, status)) = ended {
                pidfd::reap(server);
                if has_hung {
                    self.fall_back();
                }
                return Ok(status);
            }
            let is_on_trial = self.handover.fallback.is_some();
            if is_on_trial && started.elapsed() > UPGRADE_TIMEOUT {
                has_hung = kill(server, SIGKILL).is_ok();
            }
            if !self.report_exits(Some(server)) || is_on_trial {
                alarm::set(1);
            }
            SigSet::from_iter([Signal::SIGCHLD, post::DOORBELL, SIGALRM]).wait()?;
        }
    }

    /// A dead server's children are the keeper's. Returns false if some have to wait.
    fn report_exits(&self, server: Option<Pid>) -> bool {
        while let Some((pid, status)) =
            pidfd::look_for_ended(None).filter(|it| Some(it.0) != server)
        {
            if self.handover.link.report(&Ended { pid: pid.as_raw(), status }).is_err() {
                return false;
            }
            crash::point("keeper-reported");
            // A helper that has died with its server may have left a hook's children behind.
            if status == KILLED && getsid(Some(pid)) == getsid(None) {
                let _ = killpg(pid, SIGKILL);
            }
            pidfd::reap(pid);
        }
        true
    }

    fn read_notes(&mut self, server: Pid) {
        while let Some(note) = self.handover.link.next_note(server.as_raw()) {
            match note {
                Note::Steady => self.handover.settle(),
                Note::Upgrade { next, fallback, server: old } => {
                    crash::point("upgrade-asked");
                    let (predecessor, fallback) = (Some(old), Some(fallback));
                    let handover = self.handover.clone();
                    let handover =
                        Handover { cause: Cause::Upgrade, predecessor, fallback, ..handover };
                    handover.execute(&through(&next)).or_warn("upgrade");
                    // Its successor tells the caller.
                    let _ = kill(server, SIGKILL);
                }
            }
        }
    }

    /// Goes back to the binary from before an upgrade, if the new one is still on trial.
    fn fall_back(&mut self) {
        if let Some(binary) = self.handover.fallback.take() {
            self.handover.go_back_to(binary).or_warn("go back to the earlier binary");
        }
    }
}
