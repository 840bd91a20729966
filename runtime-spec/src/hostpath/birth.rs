//! Recognising a directory that containerd has made, by when it was born.
//!
//! containerd makes one directory of its own just before it makes a container's missing sources,
//! and another just after. What was born between the two is almost certainly its work.

use std::time::SystemTime;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Window {
    pub opened: SystemTime,
    pub closed: SystemTime,
    /// That of the directory that opened it, if its filesystem numbers files in order.
    pub first: Option<Inode>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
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

impl Window {
    /// The bounds count, because file times move in ticks that are longer than most windows.
    pub fn saw_birth_of(self, directory: &Directory) -> bool {
        let Inode { device, number } = directory.inode;
        directory.born.is_some_and(|born| (self.opened..=self.closed).contains(&born))
            && self.first.is_none_or(|first| first.device != device || first.number < number)
    }
}

impl Directory {
    /// Whether it has the owner and mode that containerd, under `umask`, gives.
    pub fn looks_made(&self, umask: u32) -> bool {
        self.uid == 0 && [0o755, 0o755 & !umask].contains(&(self.mode & 0o777))
    }

    pub fn is_untouched(&self) -> bool {
        self.born == Some(self.modified)
    }
}
