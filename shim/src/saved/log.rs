//! The saved state's bytes: a line with the format's number, and then a line for each commit.
//!
//! It lives in memory that only a descriptor leads to. A commit is one `write`, and a line without
//! its end was cut short by its writer's death, so it does not count.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::fs::File;
use std::io::Write;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;

use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::{stat, uio};
use nix::unistd;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::base::error::{Context, Result, fail};
use crate::sys::table::Fixed;

/// Raise it with any change that an earlier release would misread. A release reads every earlier
/// format, and refuses a later one.
/// A server on trial must write the format that it has inherited, which its fallback can read.
const FORMAT: u32 = 1;
/// How much the log may outgrow twice the state before it is written afresh.
const SLACK: u64 = 4 << 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Key(pub(super) u64);

#[derive(Serialize, Deserialize)]
pub(super) struct Entry {
    pub owner: Key,
    pub kind: String,
    pub value: Box<RawValue>,
}

/// `None` removes the key's entry.
pub(super) type Commit = Vec<(Key, Option<Entry>)>;

#[derive(Serialize, Deserialize)]
struct Head {
    format: u32,
}

pub(super) struct Log {
    file: Fixed,
    length: u64,
    /// When it was last written afresh.
    first_length: u64,
}

pub fn memory_file(name: &CStr) -> Result<File> {
    Ok(memfd_create(name, MFdFlags::MFD_CLOEXEC).context("make a file in memory")?.into())
}

/// A log with nothing in it.
pub fn new_log() -> Result<File> {
    let mut file = memory_file(c"state")?;
    file.write_all(&line(&Head { format: FORMAT })?)?;
    Ok(file)
}

/// The entries that its commits add up to, and the length of its whole lines.
pub(super) fn read(file: impl AsFd) -> Result<(BTreeMap<Key, Entry>, u64)> {
    let mut bytes = vec![0; stat::fstat(&file)?.st_size as usize];
    let length = uio::pread(&file, &mut bytes, 0)?;
    let whole = bytes[..length].iter().rposition(|byte| *byte == b'\n').map_or(0, |end| end + 1);
    let mut lines = bytes[..whole].split_inclusive(|byte| *byte == b'\n');
    let Head { format } = serde_json::from_slice(lines.next().unwrap_or_default())?;
    if format > FORMAT {
        fail!("it has format {format}, and this release reads only up to {FORMAT}");
    }
    let mut entries = BTreeMap::new();
    for line in lines {
        for (key, entry) in serde_json::from_slice::<Commit>(line)? {
            entries.remove(&key);
            entries.extend(entry.map(|entry| (key, entry)));
        }
    }
    Ok((entries, whole as u64))
}

impl Log {
    /// `length` is what [`read`] has found.
    pub fn resume(file: Fixed, length: u64) -> Result<Self> {
        unistd::ftruncate(file, length as i64)?;
        Ok(Self { file, length, first_length: 0 })
    }

    pub fn append(&mut self, commit: &Commit) -> Result<()> {
        let line = line(commit)?;
        if uio::pwrite(self.file, &line, self.length as i64)? < line.len() {
            fail!("only a part of it was written");
        }
        self.length += line.len() as u64;
        Ok(())
    }

    pub fn is_overgrown(&self) -> bool {
        self.length > 2 * self.first_length + SLACK
    }

    /// `all` is the whole state.
    pub fn start_afresh(&mut self, all: &Commit) -> Result<()> {
        let (file, line) = (new_log()?, line(all)?);
        let head = file.metadata()?.len();
        file.write_all_at(&line, head)?;
        crate::base::crash::point("state-rewritten");
        self.file.replace(&file)?;
        self.length = head + line.len() as u64;
        self.first_length = self.length;
        Ok(())
    }
}

fn line(value: &impl Serialize) -> Result<Vec<u8>> {
    let mut line = serde_json::to_vec(value)?;
    line.push(b'\n');
    Ok(line)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn commit(changes: &[(u64, Option<String>)]) -> Commit {
        let entry = |text| {
            let value = serde_json::value::to_raw_value(text).unwrap();
            Entry { owner: Key(0), kind: "text".into(), value }
        };
        changes.iter().map(|(key, text)| (Key(*key), text.as_ref().map(entry))).collect()
    }

    fn texts(file: Fixed) -> (BTreeMap<u64, String>, u64) {
        let (entries, length) = read(file).unwrap();
        let text = |entry: Entry| serde_json::from_str(entry.value.get()).unwrap();
        (entries.into_iter().map(|(key, entry)| (key.0, text(entry))).collect(), length)
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, failure_persistence: None, ..Default::default() })]

        #[test]
        fn a_commit_counts_whole_or_not_at_all(
            history in prop::collection::vec(
                (prop::collection::vec((1..6_u64, prop::option::of("(?s).{0,200}")), 1..4), 0..40_u64),
                0..40,
            )
        ) {
            let file = Fixed::new(new_log().unwrap());
            let (mut log, mut expected) = (Log::resume(file, texts(file).1).unwrap(), BTreeMap::new());
            for (changes, cut) in history {
                log.append(&commit(&changes)).unwrap();
                if (1..8).contains(&cut) {
                    unistd::ftruncate(file, (log.length - cut) as i64).unwrap();
                    log = Log::resume(file, texts(file).1).unwrap();
                } else {
                    for (key, text) in changes {
                        expected.remove(&key);
                        expected.extend(text.map(|text| (key, text)));
                    }
                }
                if log.is_overgrown() {
                    let all: Vec<_> = expected.iter().map(|(key, text)| (*key, Some(text.clone()))).collect();
                    log.start_afresh(&commit(&all)).unwrap();
                }
                prop_assert_eq!(&texts(file).0, &expected);
            }
        }
    }

    #[test]
    fn a_later_format_is_refused_by_its_number() {
        let mut file = memory_file(c"state").unwrap();
        file.write_all(b"{\"format\":2}\nanything\n").unwrap();
        let error = read(file).err().unwrap().to_string();
        assert_eq!(error, "it has format 2, and this release reads only up to 1");
    }
}
