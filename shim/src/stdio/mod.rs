//! A process's input and output, between it and wherever the client wants them.
//!
//! The process only ever gets pipes or a terminal of its own, and a [`copier`] moves the bytes. So a
//! reader that leaves causes no SIGPIPE, and nothing that the process does can block the shim.

mod copier;
mod custody;
mod file_logger;
mod lane;
mod loggers;
mod sink;

use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use nix::fcntl::OFlag;
use nix::unistd;
use serde::{Deserialize, Serialize};
use tokio::task::spawn_local;
use tokio::time::{Instant, timeout};

use self::custody::{Custody, Streams as Held};
use self::lane::{Kind, Lane};
use self::loggers::Logger;
use self::sink::Sink;
use crate::base::error::{Context, Result};
use crate::engine::Streams;
use crate::saved::{Kept, Key, Saved};
use crate::sys;

const READY_TIMEOUT: Duration = Duration::from_secs(30);

/// As the client named them. It reattaches with the very same strings.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Targets {
    pub stdin: String,
    pub stdout: String,
    pub stderr: String,
    pub terminal: bool,
}

/// Everything opened, for a process that does not exist yet.
pub struct Prepared {
    io: Io,
    ends: Ends,
}

enum Ends {
    /// The process's.
    Pipes([Option<OwnedFd>; 3]),
    /// The client's input and output, until there is a terminal to join them to.
    Terminal(Option<OwnedFd>, Option<Sink>),
}

/// The streams of a live process. Dropping this closes them.
pub struct Io {
    custody: Rc<Custody>,
    logger: Option<Rc<Logger>>,
}

impl Prepared {
    /// `name` is the process's, for the log. They are saved under `owner`.
    pub async fn open(
        targets: &Targets,
        namespace: &str,
        id: &str,
        name: String,
        owner: Key,
    ) -> Result<Self> {
        let input = (!targets.stdin.is_empty()).then(|| sink::open_fifo(&targets.stdin));
        let input = input.transpose().context(format_args!("open stdin {:?}", targets.stdin))?;
        let (input, input_writer) = input.unzip();
        let (sinks, logger) = sink::open(targets, namespace, id).await?;
        let held = Held {
            name,
            fifos: sinks.each_ref().map(|sink| sink.as_ref()?.fifo.clone()),
            input_writer: input_writer.map(Kept::new),
            ..Held::default()
        };
        let held = Saved::new(owner, held);
        let logger = logger.map(|logger| Logger::new(Saved::new(held.key(), logger)));
        if let Some(logger) = &logger {
            logger.resume();
        }
        let io = Io { custody: Custody::new(held), logger };
        let [stdout, stderr] = sinks;
        if targets.terminal {
            return Ok(Self { io, ends: Ends::Terminal(input, stdout) });
        }

        let pipe = || unistd::pipe2(OFlag::O_CLOEXEC).context("create a pipe");
        let (mut theirs, mut lanes) = ([None, None, None], [None, None, None]);
        if let Some(fifo) = input {
            let (read, write) = pipe()?;
            (theirs[0], lanes[0]) = (Some(read), Some(Lane::new(fifo, Some(write), Kind::Input)?));
        }
        for (index, sink) in [(1, stdout), (2, stderr)] {
            if sink.is_some() {
                let (read, write) = pipe()?;
                (theirs[index], lanes[index]) = (Some(write), Some(output_lane(read, sink)?));
            }
        }
        // The copier starts while the process is being built.
        io.start(lanes);
        Ok(Self { io, ends: Ends::Pipes(theirs) })
    }

    pub fn streams(&self) -> Streams<'_> {
        match &self.ends {
            Ends::Pipes(theirs) => {
                Streams::Pipes(theirs.each_ref().map(|end| end.as_ref().map(AsFd::as_fd)))
            }
            Ends::Terminal(..) => Streams::Terminal,
        }
    }

    /// Returns once the streams need no further fork. `console` is the master of the terminal.
    pub async fn connect(self, console: Option<OwnedFd>) -> Result<Io> {
        let Self { io, ends } = self;
        match (ends, console) {
            (Ends::Terminal(input, sink), Some(master)) => {
                let terminal = sys::io::open_terminal_peer(&master)?;
                let input =
                    input.map(|fifo| Lane::new(fifo, Some(master.try_clone()?), Kind::Input));
                let lanes =
                    [input.transpose()?, Some(output_lane(master.try_clone()?, sink)?), None];
                let ends = (Some(Kept::new(master)), Some(Kept::new(terminal)));
                io.custody.held.update(|held| (held.console, held.terminal) = ends);
                io.start(lanes);
            }
            (theirs, _) => drop(theirs),
        }
        let mut outcome = io.custody.outcome.subscribe();
        let started = timeout(READY_TIMEOUT, outcome.wait_for(Option::is_some)).await;
        let started = started.ok().and_then(|outcome| outcome.ok()?.clone());
        started.unwrap_or(Err(nix::errno::Errno::ETIMEDOUT.into())).context("start its copier")?;
        io.custody.look_for_reader();
        Ok(io)
    }
}

impl Io {
    /// Those that an earlier server has saved under `owner`.
    pub fn restore(owner: Key) -> Result<Option<Self>> {
        let Some(held) = Saved::<Held>::restore(owner)? else { return Ok(None) };
        let logger = Saved::restore(held.key())?.map(Logger::new);
        Ok(Some(Self { custody: Custody::new(held), logger }))
    }

    pub fn resume(&self) {
        if let Some(logger) = &self.logger {
            logger.resume();
        }
        let held = self.custody.held.get();
        if held.lanes.iter().any(Option::is_some) || held.copier.is_some() || held.console.is_some()
        {
            spawn_local(self.custody.clone().keep_copying());
        }
    }

    /// Lets bytes flow, once the process is saved. Until then input stays in the client's fifo,
    /// where it is still there for a process that is built again.
    pub fn begin(&self) {
        self.custody.wish(|wish| wish.begin = true);
    }

    /// The process sees the end of its input once the client has closed its end too.
    pub fn close_input(&self) {
        if self.custody.held.get().input_writer.is_some() {
            self.custody.held.update(|held| held.input_writer = None);
        }
    }

    pub fn resize(&self, rows: u16, columns: u16) -> Result<()> {
        let Some(console) = &self.custody.held.get().console else { return Ok(()) };
        sys::io::set_terminal_size(console, rows, columns).context("resize the terminal")
    }

    /// The process has ended, and its output ends with what it has written.
    pub fn finish(&self) {
        self.custody.held.update(|held| held.terminal = None);
        self.close_input();
        self.custody.wish(|wish| (wish.has_ended, wish.finish) = (true, true));
    }

    /// The process has ended, and its children may write on, for as long as someone reads.
    pub fn follow_children(&self) {
        // As under runc, a terminal goes with its process.
        if self.custody.held.get().terminal.is_some() {
            self.finish();
        }
        self.custody.look_for_reader();
        self.custody.wish(|wish| (wish.has_ended, wish.follows_reader) = (true, true));
    }

    /// Ends the output for its reader. For `time`, children that write on get no SIGPIPE.
    pub fn cut_off(&self, time: Duration) {
        if !self.custody.held.get().wish.finish {
            self.custody.wish(|wish| wish.swallow_for = Some(time));
        }
        self.finish();
    }

    /// Output that has no reader may never end.
    pub fn lacks_reader(&self) -> bool {
        self.custody.has_reader() == Some(false)
    }

    /// Its client has removed the fifos.
    pub fn is_discarded(&self) -> bool {
        let is_gone = |fifo: &PathBuf| matches!(fifo.try_exists(), Ok(false));
        self.custody.held.get().fifos.iter().flatten().next().is_some_and(is_gone)
    }

    pub async fn output_ended(&self) {
        let _ = self.custody.outcome.subscribe().wait_for(|_| !self.custody.has_output()).await;
    }

    /// Returns once the client has read all output, has no reader, or has read nothing for `stall`.
    pub async fn output_read(&self, stall: Duration) {
        let (mut changes, fifos) =
            (self.custody.outcome.subscribe(), self.custody.held.get().fifos.clone());
        let (mut last, mut since, mut pause) =
            ([None; 2], Instant::now(), Duration::from_millis(1));
        loop {
            let unread = fifos.each_ref().map(|fifo| fifo.as_deref().map_or(Some(0), sink::unread));
            let is_pending = |index: usize| {
                unread[index].is_some_and(|count| count > 0 || self.custody.is_flowing(index + 1))
            };
            if unread != last {
                (last, since) = (unread, Instant::now());
            }
            if !(0..2).any(is_pending) || since.elapsed() > stall {
                return;
            }
            // The kernel has no event for a pipe that has been emptied.
            let _ = timeout(pause, changes.changed()).await;
            pause = (pause * 2).min(Duration::from_millis(50));
        }
    }

    /// Closes whatever is still open, and gives the logger `max_wait` to end.
    pub async fn close(&self, max_wait: Duration) {
        self.release();
        if let Some(logger) = &self.logger {
            logger.stop(max_wait).await;
        }
    }

    fn start(&self, lanes: copier::Lanes) {
        if lanes.iter().all(Option::is_none) {
            self.custody.outcome.send_replace(Some(Ok(())));
            return;
        }
        self.custody.held.update(|held| held.lanes = lanes);
        spawn_local(self.custody.clone().keep_copying());
    }

    fn release(&self) {
        self.finish();
        self.custody.wish(|wish| wish.close = true);
    }
}

impl Drop for Io {
    fn drop(&mut self) {
        if !self.custody.held.get().wish.begin
            && let Some(logger) = &self.logger
        {
            logger.kill_program();
        }
        self.release();
    }
}

fn output_lane(from: OwnedFd, sink: Option<Sink>) -> Result<Lane> {
    let is_fifo = sink.as_ref().is_some_and(|sink| sink.fifo.is_some());
    Lane::new(
        from,
        sink.map(|sink| sink.writer),
        if is_fifo { Kind::ToFifo } else { Kind::ToLogger },
    )
}
