//! The hostPath promise, through CRI and `ctr`. `kubernetes::hostpath` has it under kubelet.

mod gate;
mod types;
mod undo;
mod undo_trees;

use std::fs;
use std::os::unix::fs::symlink;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

use lab::cri::{self, Container, Pod};
use lab::{Node, shell};

pub const ANNOTATION: &str = "io.containerd.rust.v2/hostpath-types";
pub const TYPES: [&str; 8] = [
    "",
    "File",
    "FileOrCreate",
    "Directory",
    "DirectoryOrCreate",
    "Socket",
    "CharDevice",
    "BlockDevice",
];
pub const KINDS: [&str; 8] =
    ["missing", "file", "directory", "socket", "character", "block", "link", "dangling"];

/// A directory with one thing of each of [`KINDS`], under that name. The link leads to a file.
pub fn specimens(node: &Node) -> PathBuf {
    let top = node.scratch();
    shell(&format!(
        "cd {top:?}; mkdir directory; touch file target; mknod character c 1 3; mknod block b 7 200"
    ));
    UnixListener::bind(top.join("socket")).unwrap();
    symlink("target", top.join("link")).and(symlink("nowhere", top.join("dangling"))).unwrap();
    top
}

/// What `stat -c %F` shows in the container, or `None` if the container must be refused.
pub fn outcome(expected: &str, found: &str) -> Option<&'static str> {
    match (expected, found) {
        ("" | "File" | "FileOrCreate", "file" | "link") | ("FileOrCreate", "missing") => {
            Some("regular empty file")
        }
        ("" | "Directory" | "DirectoryOrCreate", "directory")
        | ("DirectoryOrCreate", "missing") => Some("directory"),
        ("" | "Socket", "socket") => Some("socket"),
        ("" | "CharDevice", "character") => Some("character special file"),
        ("" | "BlockDevice", "block") => Some("block special file"),
        _ => None,
    }
}

fn without_waiting(node: &Node, more: &str) {
    node.await_cri();
    node.configure(format!("[hostpath]\nwait = '0s'\n{more}"));
}

fn try_pod<'a>(node: &'a Node, annotations: &[(&str, &str)]) -> lab::task::Result<Pod<'a>> {
    let pairs = annotations.iter().map(|(key, value)| ((*key).to_owned(), (*value).to_owned()));
    node.try_pod("rust", |config| config.annotations.extend(pairs))
}

/// Created, with `path` at `/volume`.
fn mounting<'a>(pod: &Pod<'a>, path: &Path) -> Container<'a> {
    pod.create(&["payload", "pause"], |config| cri::mount(config, path, "/volume")).unwrap()
}

#[track_caller]
fn refusal(container: &Container) -> String {
    container.start().expect_err("it is refused").message().to_owned()
}

#[track_caller]
fn assert_empty(directory: &Path) {
    assert_eq!(
        fs::read_dir(directory).unwrap().count(),
        0,
        "{}",
        shell(&format!("find {directory:?}"))
    );
}
