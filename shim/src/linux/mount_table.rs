//! A `mountinfo` file. The procfs crate's parser leaves escapes in, and wants UTF-8.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

#[derive(Debug, PartialEq)]
pub struct Entry {
    pub device: (u64, u64),
    /// The directory of its filesystem that it shows.
    pub root: PathBuf,
    pub point: PathBuf,
    pub kind: String,
    pub source: PathBuf,
    /// The superblock's.
    pub options: String,
}

pub fn read(path: impl AsRef<Path>) -> io::Result<Vec<Entry>> {
    fs::read(path).map(|bytes| parse(&bytes))
}

pub fn parse(bytes: &[u8]) -> Vec<Entry> {
    bytes.split(|byte| *byte == b'\n').filter_map(Entry::parse).collect()
}

/// The mount that `path` lies on.
pub fn holding<'a>(mounts: &'a [Entry], path: &Path) -> Option<&'a Entry> {
    let around = mounts.iter().filter(|mount| path.starts_with(&mount.point));
    around.max_by_key(|mount| mount.point.as_os_str().len())
}

impl Entry {
    pub fn is_writable_disk(&self) -> bool {
        // These can span several disks, and so show the number of none.
        let is_pooled = ["bcachefs", "btrfs", "zfs"].contains(&&*self.kind);
        (self.device.0 != 0 || is_pooled) && self.has_option("rw")
    }

    pub fn has_option(&self, name: &str) -> bool {
        self.options.split(',').any(|option| option == name)
    }

    fn parse(line: &[u8]) -> Option<Self> {
        let fields: Vec<_> = line.split(|byte| *byte == b' ').collect();
        let separator = 6 + fields.get(6..)?.iter().position(|field| *field == b"-")?;
        let [kind, source, options] = fields[separator + 1..].first_chunk()?;
        let (major, minor) = str::from_utf8(fields[2]).ok()?.split_once(':')?;
        Some(Self {
            device: (major.parse().ok()?, minor.parse().ok()?),
            root: unescape(fields[3]),
            point: unescape(fields[4]),
            kind: String::from_utf8_lossy(kind).into_owned(),
            source: unescape(source),
            options: String::from_utf8_lossy(options).into_owned(),
        })
    }
}

/// The kernel writes a space, tab, newline or backslash as a backslash and three octal digits.
fn unescape(mut field: &[u8]) -> PathBuf {
    let mut bytes = Vec::with_capacity(field.len());
    loop {
        field = match field {
            [b'\\', high @ b'0'..=b'3', middle, low, rest @ ..] => {
                bytes.push((high & 7) << 6 | (middle & 7) << 3 | low & 7);
                rest
            }
            [byte, rest @ ..] => {
                bytes.push(*byte);
                rest
            }
            [] => return OsString::from_vec(bytes).into(),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::ffi::OsStrExt;

    use super::*;

    #[test]
    fn a_path_may_hold_spaces_and_any_bytes() {
        let table = b"1 0 0:9 / / rw - overlay overlay rw\n2 1 8:16 /v /a\\040b\xff ro shared:1 - ext4 /dev/sdb rw,x\n";
        let mounts = parse(table);
        let found =
            holding(&mounts, std::ffi::OsStr::from_bytes(b"/a b\xff/file").as_ref()).unwrap();
        assert_eq!((found.device, found.is_writable_disk()), ((8, 16), true));
        assert!(!holding(&mounts, Path::new("/a")).unwrap().is_writable_disk());
    }

    #[test]
    fn a_filesystem_that_spans_disks_is_a_disk() {
        for kind in ["zfs", "btrfs", "bcachefs"] {
            let line = format!("2 1 0:50 / /data rw - {kind} tank/data rw,xattr");
            assert!(parse(line.as_bytes())[0].is_writable_disk(), "{kind}");
        }
    }
}
