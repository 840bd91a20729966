//! The process that moves one process's streams, with a thread for each.
//!
//! A container can hold a pipe's lock for as long as it likes, by a `splice` or `sendfile` from
//! something silent. To read, write, measure or close the last copy of that pipe then blocks, and no
//! signal ends the wait. So the shim only holds such pipes, and always lets go before the copier.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{OnceLock, mpsc};
use std::time::Duration;
use std::{io, thread};

use nix::sys::signal::{SIGCONT, SigSet};
use serde::{Deserialize, Serialize};

use super::lane::{Kind, Lane};
use crate::base::error::{Context, Result};
use crate::base::names;
use crate::child::{self, Channel, Child, Helper};
use crate::sys::fork::Forked;
use crate::sys::process;

/// For passing on what it holds, once its shim has gone.
const LAST_WORDS: Duration = Duration::from_secs(1);
const STACK: usize = 64 << 10;

/// Standard input, output and error.
pub(super) type Lanes = [Option<Lane>; 3];

#[derive(Serialize, Deserialize)]
pub(super) enum Order {
    /// The shim has saved this copier and its lanes. Until then it moves no byte, which a new server
    /// would not find. Each order may come again.
    Begin,
    /// Each output ends with what its source holds now.
    Finish,
    /// After the shim has let go, drop further output for this long instead of closing the pipes.
    SwallowFor(Duration),
    /// The shim has closed its copy of the process's input.
    CloseInput,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) enum Report {
    /// It needs no further process or thread.
    Ready,
    Ended(usize),
}

/// `name` is the process's, for the log.
pub(super) fn spawn(name: &str, lanes: &Lanes) -> Result<Child> {
    // It outlives the shim to finish, and so must not stay stopped.
    let helper = Helper::new(names::COPIER).on_parent_death(Some(SIGCONT));
    let copier = helper.keep(fds(lanes)).spawn(|forked, shim| {
        // It lasts, and must not be taken for the shim.
        let _ = child::show_as(names::COPIER.to_bytes());
        // Neither SIGPIPE nor the SIGTERM of a shutdown may cut its work short.
        SigSet::all().thread_block()?;
        // Copies of its own, which its threads can close one by one.
        let mut own = Lanes::default();
        for (own, lane) in own.iter_mut().zip(lanes) {
            *own = lane.as_ref().map(Lane::try_clone).transpose()?;
        }
        forked.close_all_except(&fds(&own).chain([shim.as_fd()]).collect::<Vec<_>>())?;
        // Every container has one, and these two save it about 11 kB.
        process::share_heap_among_threads();
        process::trim_heap();
        run(name, &mut own, forked, shim)
    });
    copier.context("fork")
}

fn fds(lanes: &Lanes) -> impl Iterator<Item = BorrowedFd<'_>> {
    lanes.iter().flatten().flat_map(Lane::fds)
}

fn run(name: &str, lanes: &mut Lanes, forked: &Forked, shim: &Channel) -> Result<()> {
    // Each of these three tells by the dropping of its sender.
    let (finish, finisher) = io::pipe()?;
    let (input_closer, input_closed) = mpsc::channel::<()>();
    let (working, all_done) = mpsc::channel::<()>();
    let (never, _silent) = io::pipe()?;
    let begun = OnceLock::new();
    let (swallows, mut input_closed) = (AtomicBool::new(false), Some(input_closed));
    // The shim starts another, which takes over where this one stops.
    let give_up = |error| {
        shim.send_error(error);
        forked.exit(1)
    };

    thread::scope(|scope| {
        for (index, lane) in lanes.iter_mut().enumerate() {
            let Some(lane) = lane else { continue };
            let input_closed = input_closed.take_if(|_| lane.kind == Kind::Input);
            let working = input_closed.is_none().then(|| working.clone());
            let finish = if input_closed.is_some() { never.as_fd() } else { finish.as_fd() };
            let (begun, swallows) = (&begun, &swallows);
            let work = move || -> Result<()> {
                let _working = working;
                begun.wait();
                lane.copy(finish)?;
                // The client sees the end as soon as the shim has closed its copy too.
                let input = lane.to.take().filter(|_| input_closed.is_some());
                let _ = shim.send(&Report::Ended(index), &[]);
                if let Some(closed) = input_closed {
                    let _ = closed.recv();
                    drop(input);
                } else if swallows.load(SeqCst) {
                    lane.swallow(|| {
                        log::warn!("{name} has ended, so its children's output is discarded")
                    })?;
                }
                Ok(())
            };
            let builder = thread::Builder::new().stack_size(STACK);
            let spawned = builder.spawn_scoped(scope, move || work().unwrap_or_else(give_up));
            spawned.map(drop).context("start a thread").unwrap_or_else(give_up);
        }
        drop(working);
        let _ = shim.send(&Report::Ready, &[]);

        let (mut finisher, mut input_closer, mut grace) =
            (Some(finisher), Some(input_closer), LAST_WORDS);
        while let Ok(Some((order, _))) = shim.receive() {
            match order {
                Order::Begin => drop(begun.set(())),
                Order::Finish => drop(finisher.take()),
                Order::CloseInput => drop(input_closer.take()),
                Order::SwallowFor(time) => {
                    swallows.store(true, SeqCst);
                    grace = time;
                }
            }
        }
        drop(finisher);
        if begun.get().is_some() {
            let _ = all_done.recv_timeout(grace);
        }
        forked.exit(0)
    })
}
