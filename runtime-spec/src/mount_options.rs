//! fstab-style option words, resolved left to right into what the mount calls take.

use libc::{
    MOUNT_ATTR__ATIME, MOUNT_ATTR_NOATIME, MOUNT_ATTR_NODEV, MOUNT_ATTR_NODIRATIME,
    MOUNT_ATTR_NOEXEC, MOUNT_ATTR_NOSUID, MOUNT_ATTR_NOSYMFOLLOW, MOUNT_ATTR_RDONLY,
    MOUNT_ATTR_RELATIME, MOUNT_ATTR_STRICTATIME, MS_DIRSYNC, MS_I_VERSION, MS_LAZYTIME,
    MS_MANDLOCK, MS_NOATIME, MS_NODEV, MS_NODIRATIME, MS_NOEXEC, MS_NOSUID, MS_NOSYMFOLLOW,
    MS_PRIVATE, MS_RDONLY, MS_RELATIME, MS_SHARED, MS_SILENT, MS_SLAVE, MS_STRICTATIME,
    MS_SYNCHRONOUS, MS_UNBINDABLE,
};

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct MountOptions {
    pub bind: Option<Depth>,
    pub idmap: Option<Depth>,
    pub copy_up: bool,
    pub remount: bool,
    /// For the top mount.
    pub flags: Flags,
    /// For every mount in the tree, from `rro` and its family.
    pub recursive_flags: Flags,
    pub propagation: Vec<Propagation>,
    /// Every other word, for the filesystem: one `key` or `key=value` each.
    pub data: Vec<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Depth {
    Top,
    Recursive,
}

/// `MS_*` flags that were switched on, and those that were switched off by name.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Flags {
    pub on: u64,
    pub off: u64,
}

/// The `MOUNT_ATTR_*` masks of `mount_setattr`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Attributes {
    pub set: u64,
    pub clear: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Propagation {
    /// `MS_PRIVATE`, `MS_SLAVE`, `MS_SHARED` or `MS_UNBINDABLE`.
    pub kind: u64,
    pub depth: Depth,
}

/// The word that sets a flag, and the word that clears it.
const FLAG_WORDS: &[(&str, &str, u64)] = &[
    ("ro", "rw", MS_RDONLY),
    ("nosuid", "suid", MS_NOSUID),
    ("nodev", "dev", MS_NODEV),
    ("noexec", "exec", MS_NOEXEC),
    ("nosymfollow", "symfollow", MS_NOSYMFOLLOW),
    ("nodiratime", "diratime", MS_NODIRATIME),
    ("noatime", "atime", MS_NOATIME),
    ("relatime", "norelatime", MS_RELATIME),
    ("strictatime", "nostrictatime", MS_STRICTATIME),
    ("sync", "async", MS_SYNCHRONOUS),
    ("mand", "nomand", MS_MANDLOCK),
    ("lazytime", "nolazytime", MS_LAZYTIME),
    ("iversion", "noiversion", MS_I_VERSION),
    ("silent", "loud", MS_SILENT),
];

const ATTRIBUTES: &[(u64, u64)] = &[
    (MS_RDONLY, MOUNT_ATTR_RDONLY),
    (MS_NOSUID, MOUNT_ATTR_NOSUID),
    (MS_NODEV, MOUNT_ATTR_NODEV),
    (MS_NOEXEC, MOUNT_ATTR_NOEXEC),
    (MS_NOSYMFOLLOW, MOUNT_ATTR_NOSYMFOLLOW),
    (MS_NODIRATIME, MOUNT_ATTR_NODIRATIME),
];

const RESTRICTIONS: u64 = MS_RDONLY | MS_NOSUID | MS_NODEV | MS_NOEXEC | MS_NOSYMFOLLOW;
const ATIME_MODES: u64 = MS_NOATIME | MS_RELATIME | MS_STRICTATIME;
/// The flags that belong to a mount rather than its filesystem. Only these have a recursive form.
const PER_MOUNT: u64 = RESTRICTIONS | ATIME_MODES | MS_NODIRATIME;

pub(crate) const PROPAGATION: &[(&str, Propagation)] = &[
    ("private", Propagation { kind: MS_PRIVATE, depth: Depth::Top }),
    ("rprivate", Propagation { kind: MS_PRIVATE, depth: Depth::Recursive }),
    ("slave", Propagation { kind: MS_SLAVE, depth: Depth::Top }),
    ("rslave", Propagation::RSLAVE),
    ("shared", Propagation { kind: MS_SHARED, depth: Depth::Top }),
    ("rshared", Propagation { kind: MS_SHARED, depth: Depth::Recursive }),
    ("unbindable", Propagation { kind: MS_UNBINDABLE, depth: Depth::Top }),
    ("runbindable", Propagation { kind: MS_UNBINDABLE, depth: Depth::Recursive }),
];

impl Propagation {
    pub const RSLAVE: Self = Self { kind: MS_SLAVE, depth: Depth::Recursive };
}

impl MountOptions {
    pub fn new<S: AsRef<str>>(options: &[S]) -> Self {
        let mut resolved = Self::default();
        options
            .iter()
            .flat_map(|option| words(option.as_ref()))
            .for_each(|word| resolved.add(word));
        resolved
    }

    fn add(&mut self, word: &str) {
        let recursive = word.strip_prefix('r').and_then(flag).filter(|(f, _)| f & PER_MOUNT != 0);
        if let Some((flag, on)) = flag(word) {
            self.flags.switch(flag, on);
        } else if let Some((flag, on)) = recursive {
            self.recursive_flags.switch(flag, on);
        } else if let Some((_, propagation)) = PROPAGATION.iter().find(|(name, _)| *name == word) {
            self.propagation.push(*propagation);
        } else {
            match word {
                "" | "defaults" => {}
                "bind" => self.bind = self.bind.or(Some(Depth::Top)),
                "rbind" => self.bind = Some(Depth::Recursive),
                "idmap" => self.idmap = Some(Depth::Top),
                "ridmap" => self.idmap = Some(Depth::Recursive),
                "tmpcopyup" => self.copy_up = true,
                "remount" => self.remount = true,
                "dirsync" => self.flags.switch(MS_DIRSYNC, true),
                _ => self.data.push(word.to_owned()),
            }
        }
    }

    /// The value of the last `key=value` in the data.
    pub fn value(&self, key: &str) -> Option<&str> {
        self.data.iter().rev().find_map(|word| word.strip_prefix(key)?.strip_prefix('='))
    }

    /// Removes `key` and `key=value` from the data, and returns the last value.
    pub fn take(&mut self, key: &str) -> Option<String> {
        let is_key = |word: &mut String| word.split('=').next() == Some(key);
        let last = self.data.extract_if(.., is_key).last()?;
        Some(last.split_once('=').map_or("", |(_, value)| value).to_owned())
    }
}

impl Flags {
    pub const READ_ONLY: Self = Self { on: MS_RDONLY, off: 0 };

    fn switch(&mut self, flag: u64, on: bool) {
        let (to, from) =
            if on { (&mut self.on, &mut self.off) } else { (&mut self.off, &mut self.on) };
        *to |= flag;
        *from &= !flag;
    }

    pub fn is_empty(self) -> bool {
        self.on | self.off == 0
    }

    pub fn read_only(self) -> bool {
        self.on & MS_RDONLY != 0
    }

    pub fn writable(self) -> Self {
        Self { on: self.on & !MS_RDONLY, ..self }
    }

    /// Changes what was named and leaves the rest.
    pub fn attributes(self) -> Attributes {
        let translate = |flags: u64| {
            ATTRIBUTES.iter().filter(|(flag, _)| flags & flag != 0).map(|(_, bit)| bit).sum()
        };
        let mut attributes = Attributes { set: translate(self.on), clear: translate(self.off) };
        if (self.on | self.off) & ATIME_MODES != 0 {
            // The atime mode is a number, not a set of bits, and mount(2) ranks the modes so.
            attributes.clear |= MOUNT_ATTR__ATIME;
            attributes.set |= match self.on {
                on if on & MS_STRICTATIME != 0 => MOUNT_ATTR_STRICTATIME,
                on if on & MS_NOATIME != 0 => MOUNT_ATTR_NOATIME,
                _ => MOUNT_ATTR_RELATIME,
            };
        }
        attributes
    }

    /// As `mount -o remount,bind` reads them: whatever was not asked for is switched off, except
    /// that the atime flags stay unless one of them was asked for.
    pub fn replacing(self) -> Self {
        let atime = ATIME_MODES | MS_NODIRATIME;
        let replaced = if self.on & atime == 0 { RESTRICTIONS } else { RESTRICTIONS | atime };
        Self { on: self.on, off: replaced & !self.on }
    }

    /// What is left of [`Self::replacing`] where a user namespace has locked the source's flags.
    pub fn despite_locks(self) -> Self {
        Self { on: self.on, off: (self.off & !ATIME_MODES | MS_NOSYMFOLLOW) & !self.on }
    }

    /// The words that `fsconfig` takes for the flags that belong to the filesystem.
    pub fn superblock_words(self) -> impl Iterator<Item = &'static str> {
        let words = [
            (MS_RDONLY, "ro"),
            (MS_SYNCHRONOUS, "sync"),
            (MS_DIRSYNC, "dirsync"),
            (MS_MANDLOCK, "mand"),
            (MS_LAZYTIME, "lazytime"),
        ];
        words.into_iter().filter(move |(flag, _)| self.on & flag != 0).map(|(_, word)| word)
    }
}

fn flag(word: &str) -> Option<(u64, bool)> {
    let row = FLAG_WORDS.iter().find(|(on, off, _)| word == *on || word == *off);
    row.map(|(on, _, flag)| (*flag, word == *on))
}

/// Splits at commas, except inside quotes (an SELinux context) or before a digit (a list of nodes).
fn words(option: &str) -> Vec<&str> {
    let (mut words, mut start, mut quoted) = (Vec::new(), 0, false);
    for (at, byte) in option.bytes().enumerate() {
        quoted ^= byte == b'"';
        if byte == b',' && !quoted && !option[at + 1..].starts_with(|c: char| c.is_ascii_digit()) {
            words.push(&option[start..at]);
            start = at + 1;
        }
    }
    words.push(&option[start..]);
    words
}

/// Every word that is not filesystem data.
pub(crate) fn known_words() -> Vec<String> {
    let singles =
        ["bind", "rbind", "defaults", "dirsync", "idmap", "remount", "ridmap", "tmpcopyup"];
    let mut words: Vec<_> = singles.map(str::to_owned).into();
    words.extend(PROPAGATION.iter().map(|(name, _)| (*name).to_owned()));
    for (on, off, flag) in FLAG_WORDS {
        words.extend([(*on).to_owned(), (*off).to_owned()]);
        if flag & PER_MOUNT != 0 {
            words.extend([format!("r{on}"), format!("r{off}")]);
        }
    }
    words.sort();
    words
}
