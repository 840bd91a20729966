//! One error type: a line for a person, and a kind for containerd.

use std::fmt::Display;
use std::io;

use nix::errno::Errno;
use serde::{Deserialize, Serialize};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, Clone, thiserror::Error, Serialize, Deserialize)]
#[error("{message}")]
pub struct Error {
    pub kind: Kind,
    message: String,
    /// If a system call is the cause.
    errno: Option<i32>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    Failed,
    Invalid,
    /// Only for a task or process. containerd takes it as leave to forget one.
    NotFound,
    Exists,
    WrongState,
    Unimplemented,
}

/// A message quotes its input, so it is cut: the start says what failed and the end says why.
const MAX_MESSAGE: usize = 2048;

impl Error {
    pub fn new(kind: Kind, message: impl Display) -> Self {
        let text = message.to_string();
        let mut chars: Vec<_> =
            text.chars().map(|c| if c.is_control() { ' ' } else { c }).collect();
        if chars.len() > MAX_MESSAGE {
            chars.splice(MAX_MESSAGE / 2..chars.len() - MAX_MESSAGE / 2 + 3, ['.'; 3]);
        }
        Self { kind, message: chars.into_iter().collect(), errno: None }
    }

    pub fn failed(message: impl Display) -> Self {
        Self::new(Kind::Failed, message)
    }

    /// For a helper that has ended without a word.
    pub fn helper_lost(message: impl Display) -> Self {
        Self { errno: Some(libc::EOWNERDEAD), ..Self::failed(message) }
    }

    /// The same error, with what was being done in front.
    pub fn during(self, doing: impl Display) -> Self {
        Self { errno: self.errno, ..Self::new(self.kind, format_args!("{doing}: {self}")) }
    }

    pub fn is_helper_lost(&self) -> bool {
        self.is(Errno::EOWNERDEAD)
    }

    pub fn is(&self, errno: Errno) -> bool {
        self.errno == Some(errno as i32)
    }

    /// Whether the node lacked a process, a descriptor or memory, which may soon be there again.
    pub fn is_shortage(&self) -> bool {
        [Errno::EAGAIN, Errno::EMFILE, Errno::ENFILE, Errno::ENOMEM]
            .into_iter()
            .any(|it| self.is(it))
    }
}

/// Returns a failure, formatted as `format!` does.
macro_rules! fail {
    ($($format:tt)*) => { return Err($crate::base::error::Error::failed(format_args!($($format)*))) };
}
pub(crate) use fail;

/// In lower case, which is what Docker looks for when it chooses between exit codes 126 and 127.
impl From<Errno> for Error {
    fn from(errno: Errno) -> Self {
        Self { errno: Some(errno as i32), ..Self::failed(errno.desc().to_lowercase()) }
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        error.raw_os_error().map_or_else(|| Self::failed(error), |raw| Errno::from_raw(raw).into())
    }
}

impl From<procfs::ProcError> for Error {
    fn from(error: procfs::ProcError) -> Self {
        let errno = match &error {
            procfs::ProcError::NotFound(_) => Some(libc::ENOENT),
            procfs::ProcError::Io(error, _) => error.raw_os_error(),
            _ => None,
        };
        Self { errno, ..Self::failed(error) }
    }
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        if error.is_io() { io::Error::from(error).into() } else { Self::failed(error) }
    }
}

macro_rules! convert {
    ($($source:ty => $kind:ident,)*) => {$(
        impl From<$source> for Error {
            fn from(error: $source) -> Self {
                Self::new(Kind::$kind, error)
            }
        }
    )*};
}

convert! {
    protobuf::Error => Invalid,
    runtime_spec::Error => Invalid,
    std::ffi::NulError => Invalid,
    ttrpc::Error => Failed,
    zvariant::Error => Failed,
}

pub trait Context<T> {
    /// Puts what was being done in front of why it failed.
    fn context(self, doing: impl Display) -> Result<T>;

    /// For a step whose failure must not stop the next one.
    fn or_warn(self, doing: impl Display) -> Option<T>
    where
        Self: Sized,
    {
        self.context(doing).inspect_err(|error| log::warn!("{error}")).ok()
    }
}

impl<T, E: Into<Error>> Context<T> for Result<T, E> {
    fn context(self, doing: impl Display) -> Result<T> {
        self.map_err(|error| error.into().during(doing))
    }
}

pub trait Tolerate<T, E> {
    /// Turns one expected errno into `None`.
    fn tolerate(self, expected: Errno) -> Result<Option<T>, E>;
}

impl<T> Tolerate<T, Errno> for nix::Result<T> {
    fn tolerate(self, expected: Errno) -> nix::Result<Option<T>> {
        self.map(Some).or_else(|errno| if errno == expected { Ok(None) } else { Err(errno) })
    }
}

impl<T> Tolerate<T, io::Error> for io::Result<T> {
    fn tolerate(self, expected: Errno) -> io::Result<Option<T>> {
        let is_expected = |error: &io::Error| error.raw_os_error() == Some(expected as i32);
        self.map(Some).or_else(|error| if is_expected(&error) { Ok(None) } else { Err(error) })
    }
}

/// Only "it does not exist" becomes `None`. A process or cgroup that goes while its file is open
/// says that with ESRCH or ENODEV.
pub fn unless_gone<T>(result: Result<T, impl Into<Error>>) -> Result<Option<T>> {
    match result.map_err(Into::into) {
        Ok(value) => Ok(Some(value)),
        Err(error)
            if [Errno::ENOENT, Errno::ESRCH, Errno::ENODEV].iter().any(|it| error.is(*it)) =>
        {
            Ok(None)
        }
        Err(error) => Err(error),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_is_one_bounded_line_that_keeps_both_ends() {
        let input = format!("mount\n{}", "é".repeat(100_000));
        let message = Err::<(), _>(Errno::ENOENT).context(input).unwrap_err().to_string();
        assert!(message.starts_with("mount é"), "{message}");
        assert!(message.ends_with("é: no such file or directory"), "{message}");
        assert_eq!(message.chars().count(), MAX_MESSAGE);
    }
}
