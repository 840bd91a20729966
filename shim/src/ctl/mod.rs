//! `rust-shimctl`, the operator's command. Only `upgrade` talks to a shim, which may be the stuck part.

mod audit;
mod check;
mod check_hostpath;
mod config_file;
mod containerd;
mod diagnosis;
mod distribution;
mod docker;
mod dump;
mod findings;
mod fleet;
mod form;
mod fragment;
mod handler;
mod install;
mod metrics;
mod ps;
mod receipt;
mod running;
mod sweep;
mod table;
mod uninstall;
mod upgrade;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use nix::errno::Errno;
use nix::sys::stat::{Mode, umask};
use serde::Serialize;

use self::containerd::Location;
use crate::base::error::{Context, Error, Result, Tolerate};

/// Install, examine and remove the containerd runtime io.containerd.rust.v2
#[derive(Parser)]
#[command(name = "rust-shimctl", version, max_term_width = 100, after_help = AFTER_HELP)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// Print JSON, for scripts
    #[arg(long, global = true)]
    json: bool,
}

const AFTER_HELP: &str = "\
Getting started, as root:
  rust-shimctl install --dry-run     see what would change
  rust-shimctl install               add the handler \"rust\"
  systemctl restart containerd       running pods carry on
  rust-shimctl check
Then apply the RuntimeClass, and give a pod \"runtimeClassName: rust\".

Exit status:
  0  done
  1  failed, and nothing was changed
  2  the command line is wrong
  3  something needs attention: check found a fault, audit a path, or sweep or upgrade could not finish";

#[derive(Subcommand)]
enum Command {
    /// Add the handler "rust" to containerd's config
    ///
    /// Writes a drop-in where containerd merges one safely, and otherwise edits the main file and
    /// keeps its comments. If "containerd config dump" then shows any other change, everything is
    /// put back. Running it again changes nothing. It does not restart containerd.
    Install(install::Options),
    /// Take the handler out of containerd's config again
    ///
    /// A file that nobody has changed since is restored byte for byte. It refuses while any shim is
    /// alive: drain the node first, then uninstall, restart containerd, and remove the binary last.
    Uninstall(uninstall::Options),
    /// Examine the kernel, cgroups, the binary, both configs, the running containerd and the tasks
    ///
    /// It says how to cure each fault, and exits with 3 if there is one.
    Check(Location),
    /// List the hostPaths in a cluster that a fresh node would refuse, and the rules that admit them
    ///
    /// Use it as: kubectl get pods,pv -A -o json | rust-shimctl audit
    ///
    /// It goes by this machine's rules, as if missing were "refuse". What it prints is TOML, which
    /// you can review and add to the settings.
    Audit,
    /// List tasks, and say why one is stuck
    ///
    /// It reads the tasks' records and /proc, so it works while containerd is down or a shim is frozen.
    Ps,
    /// Print tasks, stuck tasks, leftovers, refusals and recoveries as Prometheus text
    ///
    /// For node-exporter's textfile collector, write it to a file and rename that to NAME.prom.
    Metrics,
    /// Finish the teardowns that were cut short, and those of tasks whose shim is dead
    ///
    /// A task whose shim is alive is never touched.
    Sweep {
        /// Only list them
        #[arg(long)]
        dry_run: bool,
    },
    /// Move the running shims to the installed binary, one at a time
    ///
    /// Containers keep running, and containerd notices nothing. A shim stays as it is if the binary is
    /// broken or cannot read its state. Shims of 0.1.0 cannot move, and end with their pods.
    Upgrade(upgrade::Options),
    /// Print the completions for a shell
    Completions { shell: clap_complete::Shell },
    /// Print the manual page, in roff
    Man,
    /// What the Helm chart's pods run
    #[command(hide = true)]
    Fleet(fleet::Options),
}

/// What a command has to say, to a person or as JSON.
trait Report: Serialize {
    fn text(&self) -> String;

    fn needs_attention(&self) -> bool {
        false
    }
}

pub fn main() -> ExitCode {
    // What it writes decides what runs as root.
    umask(Mode::from_bits_truncate(0o022));
    let Arguments { command, json } = Arguments::parse();
    let outcome = match command {
        Command::Install(options) => show(install::run(&options), json),
        Command::Uninstall(options) => show(uninstall::run(&options), json),
        Command::Check(location) => show(Ok(check::run(&location)), json),
        Command::Audit => show(audit::run(), json),
        Command::Ps => show(ps::run(), json),
        Command::Metrics => show(metrics::run(), json),
        Command::Fleet(options) => fleet::run(options).map(|()| ExitCode::SUCCESS),
        Command::Sweep { dry_run } => show(sweep::run(dry_run), json),
        Command::Upgrade(options) => show(upgrade::run(&options), json),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "rust-shimctl", &mut script);
            print(&script)
        }
        Command::Man => manual().map_err(Error::from).and_then(|page| print(&page)),
    };
    outcome.unwrap_or_else(|error| {
        let _ = writeln!(io::stderr(), "rust-shimctl: {error}");
        ExitCode::FAILURE
    })
}

fn show(report: Result<impl Report>, json: bool) -> Result<ExitCode> {
    let report = report?;
    let text = if json { serde_json::to_string_pretty(&report)? + "\n" } else { report.text() };
    print(text.as_bytes()).map(|done| if report.needs_attention() { 3.into() } else { done })
}

fn print(bytes: &[u8]) -> Result<ExitCode> {
    io::stdout().write_all(bytes).tolerate(Errno::EPIPE).context("write the output")?;
    Ok(ExitCode::SUCCESS)
}

/// One page, with a section for each command.
fn manual() -> io::Result<Vec<u8>> {
    let (top, mut page) = (Arguments::command(), Vec::new());
    let man = clap_mangen::Man::new(top.clone()).section("8");
    man.render_title(&mut page)?;
    man.render_name_section(&mut page)?;
    man.render_synopsis_section(&mut page)?;
    man.render_options_section(&mut page)?;
    for command in top.get_subcommands().filter(|command| !command.is_hide_set()) {
        let (man, mut part) = (clap_mangen::Man::new(command.clone()), Vec::new());
        man.render_description_section(&mut part)?;
        man.render_options_section(&mut part)?;
        let title = format!(".SH {}", command.get_name().to_uppercase());
        let part = String::from_utf8_lossy(&part).replace(".SH DESCRIPTION", &title);
        page.extend(part.replace(".SH OPTIONS", ".PP").bytes());
    }
    writeln!(page, ".SH USAGE\n.nf\n{}\n.fi", AFTER_HELP.replace('-', "\\-"))?;
    Ok(page)
}

/// The records are root's, and without them every node would look idle.
fn require_root(action: &str) -> Result<()> {
    match nix::unistd::geteuid().is_root() {
        true => Ok(()),
        false => Err(Error::failed(format_args!("only root can {action}"))),
    }
}
