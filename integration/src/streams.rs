//! The client's ends of a process's fifos, opened in the background as containerd's clients do.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::thread;

use nix::fcntl::OFlag;
use nix::pty;
use nix::sys::stat::Mode;

use crate::{Node, wait_for, wait_until};

/// How a process's streams are connected.
#[derive(Clone, Default)]
pub struct Io {
    pub stdin: bool,
    pub terminal: bool,
    /// Nobody opens the output until [`Fifo::read`].
    pub unread: bool,
    /// In place of the output fifos. An empty one connects nothing.
    pub uri: Option<String>,
}

pub struct Streams {
    pub io: Io,
    pub stdin: Fifo,
    pub stdout: Fifo,
    pub stderr: Fifo,
}

pub struct Fifo {
    pub path: PathBuf,
    /// What has been read, and whether that was all.
    seen: Arc<Mutex<(Vec<u8>, bool)>>,
}

impl Streams {
    pub fn new(node: &Node, io: Io) -> Self {
        let directory = node.scratch();
        let [stdin, stdout, stderr] =
            ["stdin", "stdout", "stderr"].map(|name| Fifo::new(&directory.join(name)));
        if !io.unread && io.uri.is_none() {
            stdout.read();
            stderr.read();
        }
        Self { io, stdin, stdout, stderr }
    }

    /// For a request: standard input, output and error.
    pub fn names(&self) -> [String; 3] {
        let name = |fifo: &Fifo| fifo.path.display().to_string();
        let output = |fifo| self.io.uri.clone().unwrap_or_else(|| name(fifo));
        [
            if self.io.stdin { name(&self.stdin) } else { String::new() },
            output(&self.stdout),
            output(&self.stderr),
        ]
    }
}

impl Fifo {
    fn new(path: &Path) -> Self {
        nix::unistd::mkfifo(path, Mode::S_IRWXU).unwrap();
        Self { path: path.to_owned(), seen: Arc::default() }
    }

    /// Starts reading.
    pub fn read(&self) {
        let (path, seen) = (self.path.clone(), self.seen.clone());
        thread::spawn(move || {
            let (mut fifo, mut buffer) = (File::open(path).unwrap(), vec![0; 64 << 10]);
            while let Ok(count @ 1..) = fifo.read(&mut buffer) {
                seen.lock().unwrap().0.extend(&buffer[..count]);
            }
            seen.lock().unwrap().1 = true;
        });
    }

    /// Opens the fifo, writes and closes it again.
    pub fn write(&self, text: impl AsRef<[u8]>) {
        File::options().write(true).open(&self.path).unwrap().write_all(text.as_ref()).unwrap();
    }

    pub fn so_far(&self) -> String {
        String::from_utf8_lossy(&self.seen.lock().unwrap().0).into_owned()
    }

    #[track_caller]
    pub fn wait_for(&self, text: &str) {
        wait_until(&format!("the output has {text:?}"), || self.so_far().contains(text));
    }

    /// Everything, once the shim has closed it.
    #[track_caller]
    pub fn all(&self) -> String {
        wait_for("the output ends", || {
            let ended = self.seen.lock().unwrap().1;
            ended.then(|| self.so_far())
        })
    }
}

impl Drop for Fifo {
    /// Releases a reader that is still waiting for a writer.
    fn drop(&mut self) {
        let _ = File::options().write(true).custom_flags(libc::O_NONBLOCK).open(&self.path);
    }
}

/// Its master, and the path of its other end.
pub fn new_terminal() -> (OwnedFd, String) {
    let master = pty::posix_openpt(OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC).unwrap();
    pty::unlockpt(&master).unwrap();
    let path = pty::ptsname_r(&master).unwrap();
    (master.into(), path)
}
