//! `tmpcopyup`: filling a tmpfs with what it is about to cover. No symlink is ever followed.

use std::ffi::CStr;
use std::fs::File;
use std::io;
use std::os::fd::AsFd;

use nix::dir::Dir;
use nix::fcntl::{self, AtFlags, OFlag};
use nix::sys::stat::{self, FchmodatFlags, Mode, SFlag};
use nix::unistd::{self, Gid, Uid};

use crate::base::error::{Context, Result, fail};
use crate::engine::root::file_type;

const MAX_DEPTH: u32 = 128;
const SAFELY: OFlag =
    OFlag::O_NOFOLLOW.union(OFlag::O_NONBLOCK).union(OFlag::O_NOCTTY).union(OFlag::O_CLOEXEC);

/// `to` must be a mount that nobody else can reach yet.
pub(super) fn copy(from: &impl AsFd, to: &impl AsFd) -> Result<()> {
    copy_directory(from, to, c".", 0)
}

fn copy_directory(from: &dyn AsFd, to: &dyn AsFd, name: &CStr, depth: u32) -> Result<()> {
    if depth > MAX_DEPTH {
        fail!("directories are nested more than {MAX_DEPTH} deep");
    }
    let open = |parent| Dir::openat(parent, name, SAFELY | OFlag::O_DIRECTORY, Mode::empty());
    let (mut from, to) = (open(from)?, open(to)?);
    let names = from
        .iter()
        .map(|entry| Ok(entry?.file_name().to_owned()))
        .collect::<nix::Result<Vec<_>>>()?;
    for name in names.iter().filter(|name| !matches!(name.to_bytes(), b"." | b"..")) {
        copy_entry(&from, &to, name, depth).context(name.to_string_lossy())?;
    }
    Ok(())
}

fn copy_entry(from: &Dir, to: &Dir, name: &CStr, depth: u32) -> Result<()> {
    let file = stat::fstatat(from, name, AtFlags::AT_SYMLINK_NOFOLLOW)?;
    let (kind, mode) = (file_type(&file), Mode::from_bits_truncate(file.st_mode));
    match kind {
        SFlag::S_IFDIR => {
            stat::mkdirat(to, name, Mode::S_IRWXU)?;
            copy_directory(from, to, name, depth + 1)?;
        }
        SFlag::S_IFLNK => unistd::symlinkat(fcntl::readlinkat(from, name)?.as_os_str(), to, name)?,
        SFlag::S_IFREG => {
            let source = File::from(fcntl::openat(from, name, SAFELY, Mode::empty())?);
            let create = SAFELY | OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL;
            let mut copy = File::from(fcntl::openat(to, name, create, Mode::S_IRUSR)?);
            // Bounded, in case it has been swapped for something endless.
            io::copy(&mut io::Read::take(source, file.st_size.unsigned_abs()), &mut copy)?;
        }
        _ => stat::mknodat(to, name, kind, mode, file.st_rdev)?,
    }
    let (uid, gid) = (Uid::from_raw(file.st_uid), Gid::from_raw(file.st_gid));
    unistd::fchownat(to, name, Some(uid), Some(gid), AtFlags::AT_SYMLINK_NOFOLLOW)?;
    // After the chown, which clears the set-id bits.
    if kind != SFlag::S_IFLNK {
        stat::fchmodat(to, name, mode, FchmodatFlags::FollowSymlink)?;
    }
    Ok(())
}
