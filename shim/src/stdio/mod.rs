//! A process's input and output, between it and wherever the client wants them.
//!
//! The process only ever gets pipes or a terminal of its own, and the shim relays. So a reader that
//! leaves never causes SIGPIPE, and a child that lingers holds back the end of the output
//! only while it keeps the pipe [locked](relay).

mod closer;
mod loggers;
mod pump;
mod relay;
mod sink;

use std::cell::RefCell;
use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::rc::{Rc, Weak};
use std::time::Duration;

use futures_util::FutureExt;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::unistd;
use tokio::sync::watch;
use tokio::task::spawn_local;
use tokio::time::{Instant, timeout};

use self::loggers::Logger;
use self::relay::Relay;
use self::sink::Sink;
use crate::engine::Streams;
use crate::error::{Context, Result};
use crate::sys;

/// How long the children of an ended process may go on writing to its output.
const LINGER: Duration = Duration::from_secs(1);

/// As the client named them. It reattaches with the very same strings.
#[derive(Debug, Clone, Default)]
pub struct Targets {
    pub stdin: String,
    pub stdout: String,
    pub stderr: String,
    pub terminal: bool,
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Phase {
    Running,
    /// The process has ended, or its terminal is being hung up.
    Ended,
    Deleted,
}

/// Everything opened, for a process that does not exist yet.
pub struct Prepared {
    terminal: bool,
    input: Option<Input>,
    sinks: [Option<Sink>; 2],
    logger: Option<Logger>,
    /// The process's and the shim's ends of the three pipes.
    theirs: [Option<OwnedFd>; 3],
    ours: [Option<OwnedFd>; 3],
}

struct Input {
    fifo: OwnedFd,
    /// While the shim is a writer too, a client that leaves or restarts is no end of input.
    writer: OwnedFd,
}

/// The relays of a live process.
pub struct Io {
    phase: watch::Sender<Phase>,
    /// Each stream of output holds a receiver until it has been passed on.
    flowing: watch::Sender<()>,
    input_writer: RefCell<Option<OwnedFd>>,
    console: Weak<File>,
    logger: RefCell<Option<Logger>>,
}

impl Prepared {
    pub async fn open(targets: &Targets, namespace: &str, id: &str) -> Result<Self> {
        let input = (!targets.stdin.is_empty()).then(|| {
            let opened =
                sink::open_fifo(&targets.stdin).map(|(fifo, writer)| Input { fifo, writer });
            opened.context(format_args!("open stdin {:?}", targets.stdin))
        });
        let input = input.transpose()?;
        let (sinks, logger) = sink::open(targets, namespace, id).await?;
        let (mut theirs, mut ours) = ([None, None, None], [None, None, None]);
        let wanted = [input.is_some(), sinks[0].is_some(), sinks[1].is_some()];
        for stream in (0..3).filter(|stream| wanted[*stream] && !targets.terminal) {
            let (read, write) = unistd::pipe2(OFlag::O_CLOEXEC).context("create a pipe")?;
            let (process_end, shim_end) = if stream == 0 { (read, write) } else { (write, read) };
            (theirs[stream], ours[stream]) = (Some(process_end), Some(shim_end));
        }
        Ok(Self { terminal: targets.terminal, input, sinks, logger, theirs, ours })
    }

    pub fn streams(&self) -> Streams<'_> {
        if self.terminal {
            return Streams::Terminal;
        }
        Streams::Pipes(self.theirs.each_ref().map(|end| end.as_ref().map(AsFd::as_fd)))
    }

    /// Starts relaying. `console` is the master of the process's terminal, if it has one.
    pub fn connect(self, console: Option<OwnedFd>) -> Result<Io> {
        let (phase, _) = watch::channel(Phase::Running);
        if let Some(master) = &console {
            // A process may close its terminal and open it again. Meanwhile the master would end.
            let (held, phase) = (sys::io::open_terminal_peer(master)?, phase.subscribe());
            spawn_local(async move {
                reached(&phase, Phase::Ended).await;
                drop(held);
            });
        }
        let console = console.map(non_blocking).transpose()?;
        let [stdin, stdout, stderr] = self.ours.map(|end| end.map(non_blocking).transpose());
        let [out_sink, err_sink] = self.sinks;

        let is_terminal = console.is_some();
        let mut input_writer = None;
        if let Some((input, to)) = self.input.zip(console.clone().or(stdin?)) {
            let relay = Relay::new(non_blocking(input.fifo)?, Some(to.clone()));
            let relaying = relay_input(relay, phase.clone(), is_terminal);
            spawn_local(relaying.then(|()| closer::close(vec![to])));
            input_writer = Some(input.writer);
        }
        let weak_console = console.as_ref().map(Rc::downgrade).unwrap_or_default();
        let (flowing, _) = watch::channel(());
        for (from, sink) in [(console.or(stdout?), out_sink), (stderr?, err_sink)] {
            if let Some(from) = from {
                let relaying = relay_output(
                    from.clone(),
                    sink,
                    phase.subscribe(),
                    flowing.subscribe(),
                    is_terminal,
                );
                spawn_local(relaying.then(|()| closer::close_soon(from)));
            }
        }
        Ok(Io {
            phase,
            flowing,
            input_writer: input_writer.into(),
            console: weak_console,
            logger: self.logger.into(),
        })
    }
}

impl Io {
    /// The process sees the end of its input once the client has closed its end too.
    pub fn close_input(&self) {
        self.input_writer.take();
    }

    pub fn resize(&self, rows: u16, columns: u16) -> Result<()> {
        let Some(console) = self.console.upgrade() else { return Ok(()) };
        sys::io::set_terminal_size(&*console, rows, columns).context("resize the terminal")
    }

    pub fn process_ended(&self) {
        end(&self.phase);
    }

    pub async fn output_passed_on(&self) {
        self.flowing.closed().await;
    }

    /// Hands over what can be handed over without waiting for a reader, and stops the logger.
    pub async fn close(&self, limit: Duration) {
        self.close_input();
        self.phase.send_replace(Phase::Deleted);
        let start = Instant::now();
        // A relay may be waiting for a pipe that a leftover child keeps locked.
        let _ = timeout(limit / 2, self.phase.closed()).await;
        if let Some(logger) = self.logger.take() {
            logger.stop(limit.saturating_sub(start.elapsed())).await;
        }
    }
}

impl Drop for Io {
    fn drop(&mut self) {
        self.phase.send_replace(Phase::Deleted);
    }
}

fn end(phase: &watch::Sender<Phase>) {
    if *phase.borrow() == Phase::Running {
        phase.send_replace(Phase::Ended);
    }
}

async fn reached(phase: &watch::Receiver<Phase>, wanted: Phase) {
    let _ = phase.clone().wait_for(|phase| *phase >= wanted).await;
}

fn non_blocking(fd: OwnedFd) -> Result<Rc<File>> {
    fcntl(&fd, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
    Ok(Rc::new(fd.into()))
}

async fn relay_input(mut relay: Relay, phase: watch::Sender<Phase>, is_terminal: bool) {
    let watcher = phase.subscribe();
    tokio::select! {
        () = relay.run_while_writable() => {}
        () = reached(&watcher, Phase::Ended) => {}
    }
    // A terminal has no end of input but a hang-up, which closing its master gives.
    if is_terminal && relay.is_at_end() {
        end(&phase);
    }
}

async fn relay_output(
    from: Rc<File>,
    sink: Option<Sink>,
    phase: watch::Receiver<Phase>,
    flowing: watch::Receiver<()>,
    is_terminal: bool,
) {
    let mut relay = Relay::new(from, sink.as_ref().map(Sink::end));
    let deleted = async || reached(&phase, Phase::Deleted).await;
    let lingered = async {
        reached(&phase, Phase::Ended).await;
        let _ = timeout(LINGER, deleted()).await;
    };
    tokio::select! {
        () = relay.run() => {}
        () = lingered => {}
    }
    relay.finish(&deleted).await;
    relay.disconnect();
    drop(flowing);
    if let Some(sink) = sink {
        sink.close(deleted()).await;
    }
    // Delete waits for every watcher, and must not wait for leftover children.
    drop(phase);
    if !is_terminal {
        relay.discard().await;
    }
}
