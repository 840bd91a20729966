//! The binary's commands, as containerd calls them.

mod delete;
mod flags;
mod info;
mod start;

use std::io::{self, IsTerminal, Read, Write};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::process::ExitCode;

use nix::sys::stat::{Mode, umask};

use self::flags::{Command, Flags};
pub(crate) use self::start::check_kernel;
use crate::base::error::{Context, Result, fail};
use crate::base::logger;
use crate::base::names::{BINARY, RUNTIME, VERSION};
use crate::keeper::{self, Handover};
use crate::node::socket;
use crate::service::{self, Invocation};

pub fn main() -> ExitCode {
    // Cgroups and files get the modes that are meant, whatever containerd runs with.
    umask(Mode::from_bits_truncate(0o022));
    let result = Flags::parse(std::env::args_os().skip(1)).and_then(|flags| match flags.command {
        Command::Describe => print(description().as_bytes()),
        Command::Version => print(format!("{BINARY} {VERSION}\n").as_bytes()),
        Command::Info => print(&info::encode(&read_input()?)?),
        Command::Start => print(start::run(&flags, &read_input()?)?.as_bytes()),
        Command::Delete => delete::run(&flags),
        Command::Serve => serve(flags),
        Command::Examine => examine(flags),
    });
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            // containerd quotes the output of `start` in the middle of a line of its own.
            let end = if std::env::args_os().any(|arg| arg == "start") { "" } else { "\n" };
            let _ = write!(io::stderr(), "{RUNTIME}: {error}{end}");
            ExitCode::FAILURE
        }
    }
}

fn description() -> String {
    format!(
        "{BINARY} {VERSION}\n\n\
         A containerd shim that creates containers itself, without runc.\n\
         containerd runs it; there is nothing to start by hand. With it on containerd's PATH:\n\n  \
         ctr run --rm --runtime {RUNTIME} IMAGE NAME\n\n\
         For Kubernetes, run: rust-shimctl install\n\n  \
         -v     print the version\n  \
         -info  print the supported features, encoded for containerd\n"
    )
}

/// What `start` leaves running, and what a keeper is executed as after that.
fn serve(flags: Flags) -> Result<()> {
    keeper::harmless_signals().thread_set_mask()?;
    let mut handover = match &flags.handover {
        Some(handover) => decode(handover)?,
        None => first_handover()?,
    };
    handover.args = std::env::args().collect();
    handover.args.truncate(handover.args.len() - 2 * usize::from(flags.handover.is_some()));
    logger::install(&flags.id, flags.debug);
    logger::introduce(&flags.id, flags.subject.clone());
    let invocation = invocation(flags);
    keeper::run(handover, &|post| service::run(post, &invocation))
}

/// The listening socket is the standard input.
fn first_handover() -> Result<Handover> {
    let listener = io::stdin().as_fd().try_clone_to_owned()?.into();
    socket::Socket::of(&listener).context("only the start command may run serve")?;
    logger::detach(".".as_ref())?;
    // Its first bundle can go before it does.
    std::env::set_current_dir("/")?;
    Handover::first(listener)
}

fn examine(flags: Flags) -> Result<()> {
    let Some(handover) = &flags.handover else { fail!("only a running shim may run examine") };
    service::examine(&decode(handover)?, &invocation(flags))
}

fn decode(handover: &str) -> Result<Handover> {
    serde_json::from_str(handover).context("-handover")
}

fn invocation(Flags { namespace, id, .. }: Flags) -> Invocation {
    let events = std::env::var("TTRPC_ADDRESS").ok().filter(|address| !address.is_empty());
    let events_address = events.map(|address| PathBuf::from(address.trim_start_matches("unix://")));
    Invocation { namespace, id, events_address }
}

fn read_input() -> Result<Vec<u8>> {
    const MAX_BYTES: usize = 1 << 20;
    let mut bytes = Vec::new();
    if !io::stdin().is_terminal() {
        io::stdin()
            .take(MAX_BYTES as u64 + 1)
            .read_to_end(&mut bytes)
            .context("read the runtime options")?;
    }
    if bytes.len() > MAX_BYTES {
        fail!("the runtime options are larger than the limit of 1 MiB");
    }
    Ok(bytes)
}

fn print(bytes: &[u8]) -> Result<()> {
    io::stdout().write_all(bytes).and_then(|()| io::stdout().flush()).context("write the reply")
}
