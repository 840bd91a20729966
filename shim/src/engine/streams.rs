//! The process's standard streams: pipes, `/dev/null`, or a terminal of the container's own.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use nix::fcntl::OFlag;
use nix::sys::statfs::{DEVPTS_SUPER_MAGIC, fstatfs};
use nix::unistd::{self, Gid, Uid};
use runtime_spec::id_map::IdMaps;
use runtime_spec::mount_options::Depth;

use super::root::{Make, Root};
use super::{Launch, Request, Role, Streams, ask, ask_for_fd};
use crate::base::error::{Context, Result, fail};
use crate::child::Channel;
use crate::sys;
use crate::sys::mount::Mount;

/// In the builder. Only a pipe that its root owns can be passed on to a user in a user namespace.
pub(super) fn give_to_container(launch: &Launch, maps: Option<&IdMaps>) -> Result<()> {
    let options = launch.container.options;
    let choose = |asked: u32, root: Option<u32>| if asked == 0 { root.unwrap_or(0) } else { asked };
    let uid = Uid::from_raw(choose(options.io_uid, maps.and_then(|maps| maps.uids.to_host(0))));
    let gid = Gid::from_raw(choose(options.io_gid, maps.and_then(|maps| maps.gids.to_host(0))));
    for pipe in launch.streams.fds() {
        unistd::fchown(pipe, Some(uid), Some(gid)).context("chown the pipes")?;
    }
    Ok(())
}

/// In the joiner, so that the process never holds the shim's log. Until [`finish`], a stream
/// without a pipe is the host's `/dev/null`, which is the shim's standard input.
pub(super) fn connect_pipes(streams: Streams) -> Result<()> {
    let pipes = if let Streams::Pipes(pipes) = streams { pipes } else { [None; 3] };
    let null = io::stdin();
    for (number, pipe) in pipes.into_iter().enumerate().rev() {
        install(number, pipe.unwrap_or(null.as_fd()))?;
    }
    Ok(())
}

/// Inside the root. Afterwards no stream is an inode of the host's.
pub(super) fn finish(launch: &Launch, root: &Root, builder: &Channel) -> Result<()> {
    let Streams::Pipes(pipes) = launch.streams else {
        return connect_terminal(launch, root, builder);
    };
    for (number, _) in pipes.iter().enumerate().filter(|(_, pipe)| pipe.is_none()) {
        let null = match root.open_device("/dev/null", OFlag::O_RDWR, (1, 3)) {
            // A container that has spoilt its /dev/null can still be probed.
            Err(_) => ask_for_fd(builder, Request::OpenNull)?,
            Ok(null) => null,
        };
        install(number, null.as_fd())?;
    }
    Ok(())
}

fn connect_terminal(launch: &Launch, root: &Root, builder: &Channel) -> Result<()> {
    let master = open_master(root).context("create a terminal")?;
    let terminal = sys::io::open_terminal_peer(&master).context("open the terminal")?;
    if let Some((rows, columns)) = launch.process.console_size {
        sys::io::set_terminal_size(&master, rows, columns)?;
    }
    if let Role::Init(_) = launch.role {
        let console = root.make(Path::new("/dev/console"), Make::File);
        let bound =
            console.and_then(|console| Mount::bind_fd(&terminal, Depth::Top)?.attach(console));
        bound.context("mount the terminal on /dev/console")?;
    }
    ask(builder, Request::Console, &[master.as_fd()])?;
    for number in 0..3 {
        install(number, terminal.as_fd())?;
    }
    sys::io::take_controlling_terminal(&terminal).context("take the terminal")
}

/// From the container's own devpts, or `ttyname` would fail there. Any other file in its place
/// would be bound on `/dev/console`, writable (CVE-2025-52565).
fn open_master(root: &Root) -> Result<OwnedFd> {
    let master = root.open_device("/dev/pts/ptmx", OFlag::O_RDWR, (5, 2))?;
    if fstatfs(&master)?.filesystem_type() != DEVPTS_SUPER_MAGIC {
        fail!("the container's /dev/pts/ptmx is not on devpts");
    }
    Ok(master)
}

fn install(number: usize, fd: BorrowedFd) -> nix::Result<()> {
    match number {
        0 => unistd::dup2_stdin(fd),
        1 => unistd::dup2_stdout(fd),
        _ => unistd::dup2_stderr(fd),
    }
}
