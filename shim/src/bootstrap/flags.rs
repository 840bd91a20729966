//! The command line, in the style of Go's `flag` package.

use std::ffi::OsString;
use std::path::PathBuf;

use crate::base::error::{Error, Result, fail};
use crate::base::logger::Subject;

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub(super) enum Command {
    #[default]
    Describe,
    Version,
    Info,
    Start,
    Delete,
    Serve,
    Examine,
}

#[derive(Debug, Default)]
pub(super) struct Flags {
    pub command: Command,
    pub namespace: String,
    pub id: String,
    /// containerd's own socket. It goes into the name of ours, and shows in `ps`.
    pub address: String,
    pub bundle: Option<PathBuf>,
    pub debug: bool,
    /// What `start` has found out about the task, for the log.
    pub subject: Subject,
    /// From the process that this one replaces, or may replace.
    pub handover: Option<String>,
}

impl Flags {
    pub fn parse(args: impl Iterator<Item = OsString>) -> Result<Self> {
        let args = args.map(|arg| {
            arg.into_string().map_err(|arg| Error::failed(format!("{arg:?} is not UTF-8")))
        });
        let mut args = args.collect::<Result<Vec<_>>>()?.into_iter();
        let mut flags = Self::default();
        while let Some(arg) = args.next() {
            let flag = arg.strip_prefix("--").or(arg.strip_prefix('-'));
            let (name, inline) = match flag.and_then(|flag| flag.split_once('=')) {
                Some((name, value)) => (Some(name), Some(value.to_owned())),
                None => (flag, None),
            };
            let mut value = || {
                let missing = || Error::failed(format_args!("{arg} needs a value"));
                inline.clone().or_else(|| args.next()).ok_or_else(missing)
            };
            match (name, arg.as_str()) {
                (Some("namespace"), _) => flags.namespace = value()?,
                (Some("id"), _) => flags.id = value()?,
                (Some("address"), _) => flags.address = value()?,
                (Some("handover"), _) => flags.handover = Some(value()?),
                (Some("pod"), _) => flags.subject.pod = Some(value()?),
                (Some("container"), _) => flags.subject.container = Some(value()?),
                (Some("bundle"), _) => flags.bundle = Some(value()?.into()),
                (Some("publish-binary" | "socket" | "debug-socket"), _) => drop(value()?),
                (Some("debug"), _) => flags.debug = inline.as_deref() != Some("false"),
                (Some("h" | "help"), _) => return Ok(Self::default()),
                (Some("v" | "version"), _) => flags.command = Command::Version,
                (Some("info"), _) => flags.command = Command::Info,
                (None, "start") => flags.command = Command::Start,
                (None, "delete") => flags.command = Command::Delete,
                (None, "serve") => flags.command = Command::Serve,
                (None, "examine") => flags.command = Command::Examine,
                _ => fail!("unknown argument {arg:?}; see -help"),
            }
        }
        Ok(flags)
    }
}
