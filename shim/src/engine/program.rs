//! Finding and executing the user's program.
//!
//! The errors are worded as runc's are, because Docker chooses exit codes 126 and 127 by them.

use std::ffi::{CString, OsStr};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use nix::fcntl::{AT_FDCWD, AtFlags, OFlag};
use nix::unistd::{self, AccessFlags};
use runtime_spec::process::Process;
use runtime_spec::seccomp::Program;

use super::root::Root;
use super::seccomp;
use crate::base::error::{Context, Result, fail};
use crate::sys::fork::{Executable, Forked};

/// Must run as the final user, whose rights decide what is executable.
pub(super) fn find(process: &Process, env: Vec<CString>) -> Result<Executable> {
    let name = &process.program;
    let path = if name.as_os_str().as_bytes().contains(&b'/') {
        check_executable(name).context(format_args!("exec: {name:?}"))?;
        name.to_owned()
    } else {
        let directories = process.variable("PATH").unwrap_or_default().split(|byte| *byte == b':');
        // A relative entry would run whatever the working directory happens to hold.
        let mut candidates =
            directories.map(|directory| Path::new(OsStr::from_bytes(directory)).join(name));
        match candidates.find(|path| path.is_absolute() && check_executable(path).is_ok()) {
            Some(path) => path,
            None => fail!("exec: {name:?}: executable file not found in $PATH"),
        }
    };
    Ok(Executable::new(CString::new(path.as_os_str().as_bytes())?, process.args.clone(), env))
}

/// What only the kernel can find wrong, such as a missing interpreter, is the container's own
/// failure and not Start's.
pub(super) fn execute(program: &Executable, filter: Option<&Program>, forked: &Forked) -> ! {
    let loaded = filter.map(seccomp::load).transpose();
    let error = loaded.err().unwrap_or_else(|| program.execute().into());
    let line = format!("exec {}: {error}\n", program.path.to_string_lossy());
    let _ = unistd::write(io::stderr(), line.as_bytes());
    forked.exit(255)
}

fn check_executable(path: &Path) -> Result<()> {
    let file = nix::sys::stat::stat(path).context(format_args!("stat {}", path.display()))?;
    if file.st_mode & libc::S_IFMT == libc::S_IFDIR {
        // Older Dockers know only the second phrase.
        fail!("is a directory: permission denied");
    }
    Ok(unistd::faccessat(AT_FDCWD, path, AccessFlags::X_OK, AtFlags::AT_EACCESS)?)
}

/// The spec's environment, with HOME filled in. As under runc, an empty one stays empty.
pub(super) fn environment(process: &Process) -> Result<Vec<CString>> {
    let mut env = process.env.clone();
    if !env.is_empty() && process.variable("HOME").is_none_or(<[u8]>::is_empty) {
        env.retain(|entry| entry.as_bytes() != b"HOME=");
        let home = home_of(process.user.uid).unwrap_or_else(|| b"/".into());
        env.push(CString::new([b"HOME=", &home[..]].concat())?);
    }
    Ok(env)
}

/// The file is the image's, so it is read directly and within bounds, and never through NSS.
fn home_of(uid: u32) -> Option<Vec<u8>> {
    const MAX_BYTES: u64 = 4 << 20;
    let passwd = Root::current().ok()?.open(Path::new("/etc/passwd"), OFlag::O_NONBLOCK);
    let passwd = File::from(passwd.ok()?);
    // Going by the size also keeps us from reading a file of procfs with root's rights.
    let size = passwd.metadata().ok().filter(std::fs::Metadata::is_file)?.len();
    let uid = uid.to_string();
    let mut lines =
        BufReader::new(passwd.take(size.min(MAX_BYTES))).split(b'\n').map_while(Result::ok);
    lines.find_map(|line| {
        match line.trim_ascii().split(|byte| *byte == b':').collect::<Vec<_>>()[..] {
            [name, _, id, _, _, home, ..] if id == uid.as_bytes() && !name.starts_with(b"#") => {
                (!home.contains(&0) && home.len() < libc::PATH_MAX as usize).then(|| home.to_vec())
            }
            _ => None,
        }
    })
}
