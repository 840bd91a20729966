//! Recognising a directory that containerd has made, by when it was born.
//!
//! containerd makes one directory of its own just before it makes a container's missing sources,
//! and another just after. What was born between the two is almost certainly its work.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Window {
    pub opened: SystemTime,
    pub closed: SystemTime,
    /// That of the directory that opened it, if its filesystem numbers files in order.
    pub first: Option<Inode>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Inode {
    pub device: u64,
    pub number: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Directory {
    /// Some filesystems do not keep it.
    pub born: Option<SystemTime>,
    pub modified: SystemTime,
    pub inode: Inode,
    pub uid: u32,
    pub mode: u32,
}

/// How far a container has got.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    /// No shim has heard of it.
    Created,
    /// Its shim is judging its sources, or about to.
    Starting,
    /// Its sources have been accepted.
    Running,
    /// It has ended without ever running.
    Failed,
    Exited,
}

/// What one container's shim knows of a directory that looks like containerd's work.
#[derive(Debug, Clone, Default)]
pub struct Evidence {
    /// It was born in this container's window, or stands where the gate saw something else.
    pub is_ours: bool,
    /// The other containers in whose windows it was born, but for those known not to mount it.
    pub witnesses: Vec<Stage>,
    pub is_newer_than_pod: bool,
    /// A running container mounts it, or something in it.
    pub is_mounted: bool,
    /// The gate of some pod has accepted it.
    pub was_seen: bool,
}

/// Whose a directory is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Claim {
    Hosts,
    /// containerd made it, and a container runs with it.
    Mounted,
    /// It was made for this container, or for one that will never run.
    Ours,
    /// It may be for a container that has not been started. That can do without, so it can go.
    Unstarted,
    /// It may be for a container whose shim is to decide.
    Contested,
}

impl Evidence {
    pub fn claim(&self) -> Claim {
        let has = |stage| self.witnesses.contains(&stage);
        match () {
            () if self.was_seen => Claim::Hosts,
            () if self.is_mounted && (self.is_ours || has(Stage::Running)) => Claim::Mounted,
            () if self.is_mounted => Claim::Hosts,
            () if self.is_ours => Claim::Ours,
            () if has(Stage::Starting) => Claim::Contested,
            // kubelet makes a pod's directories before its sandbox, perhaps in a stranger's window.
            () if has(Stage::Created) && self.is_newer_than_pod => Claim::Unstarted,
            () if has(Stage::Created) => Claim::Contested,
            () if has(Stage::Failed) && self.is_newer_than_pod => Claim::Ours,
            () => Claim::Hosts,
        }
    }
}

impl Window {
    /// The bounds count, because file times move in ticks that are longer than most windows.
    pub fn saw_birth_of(self, directory: &Directory) -> bool {
        let Inode { device, number } = directory.inode;
        directory.born.is_some_and(|born| (self.opened..=self.closed).contains(&born))
            && self.first.is_none_or(|first| first.device != device || first.number < number)
    }
}

impl Directory {
    /// Whether it has the owner and mode that containerd, under `umask`, gives. A default ACL takes
    /// the umask's place, and can withhold any permission.
    pub fn looks_made(&self, umask: u32, has_default_acl: impl Fn() -> bool) -> bool {
        let mode = self.mode & 0o777;
        self.uid == 0
            && ([0o755, 0o755 & !umask].contains(&mode) || mode & !0o755 == 0 && has_default_acl())
    }

    pub fn is_untouched(&self) -> bool {
        self.born == Some(self.modified)
    }
}
