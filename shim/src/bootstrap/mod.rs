//! The binary's commands, as containerd calls them.

pub(crate) mod delete;
mod flags;
mod info;
pub(crate) mod options;
pub(crate) mod socket;
mod start;

use std::io::{self, IsTerminal, Read, Write};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::process::ExitCode;

use self::flags::{Command, Flags};
pub(crate) use self::start::check_kernel;
use crate::error::{Context, Result, fail};
use crate::names::{BINARY, RUNTIME, VERSION};
use crate::{logger, service};

pub fn main() -> ExitCode {
    let result = Flags::parse(std::env::args_os().skip(1)).and_then(|flags| match flags.command {
        Command::Describe => print(description().as_bytes()),
        Command::Version => print(format!("{BINARY} {VERSION}\n").as_bytes()),
        Command::Info => print(&info::encode(&read_input()?)?),
        Command::Start => print(start::run(&flags, &read_input()?)?.as_bytes()),
        Command::Delete => delete::run(&flags),
        Command::Serve => serve(flags),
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

/// What `start` leaves running. The listening socket is its standard input.
fn serve(flags: Flags) -> Result<()> {
    // The kernel names a program run from a descriptor after the descriptor's number.
    nix::sys::prctl::set_name(c"containerd-shim")?;
    let listener = io::stdin().as_fd().try_clone_to_owned()?.into();
    socket::Socket::of(&listener).context("only the start command may run serve")?;
    logger::detach(".".as_ref())?;
    logger::install(&flags.id, flags.debug);
    // Its first bundle can go before it does.
    std::env::set_current_dir("/")?;
    let events = std::env::var("TTRPC_ADDRESS").ok().filter(|address| !address.is_empty());
    let events = events.map(|address| PathBuf::from(address.trim_start_matches("unix://")));
    service::run(listener, flags.namespace, flags.id, events)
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
