//! Broken things for a container to meet, made of the real kernel.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::mpsc::{self, TryRecvError};
use std::thread::{self, JoinHandle};

use nix::fcntl::{AT_FDCWD, OFlag, RenameFlags, renameat2};
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::unistd::pipe2;

use crate::{Node, shell, wait_until};

/// A FUSE mount whose server never answers the look-up of any name but `file`, nor the closing of
/// that. SIGKILL then cannot end the caller. Dropping this wakes them all.
pub struct DeadMount {
    pub path: PathBuf,
    ignored: Arc<AtomicU32>,
    server: Option<(std::os::fd::OwnedFd, JoinHandle<()>)>,
}

impl DeadMount {
    pub fn new(node: &Node) -> Self {
        let (path, ignored) = (node.scratch(), Arc::new(AtomicU32::new(0)));
        let _ = std::process::Command::new("modprobe").args(["-q", "fuse"]).status();
        let device = File::options().read(true).write(true).open("/dev/fuse").unwrap();
        let options =
            format!("fd={},rootmode=40000,user_id=0,group_id=0,allow_other", device.as_raw_fd());
        mount(Some("dead"), &path, Some("fuse"), MsFlags::empty(), Some(&*options)).unwrap();
        let ((stop, stopper), count) = (pipe2(OFlag::O_CLOEXEC).unwrap(), ignored.clone());
        let server = thread::spawn(move || {
            let mut request = vec![0; 1 << 16];
            loop {
                let mut fds =
                    [stop.as_fd(), device.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
                if poll(&mut fds, PollTimeout::NONE).is_err() || fds[0].any() == Some(true) {
                    return;
                }
                if let Ok(length) = (&device).read(&mut request) {
                    serve(&device, &request[..length], &count);
                }
            }
        });
        Self { path, ignored, server: Some((stopper, server)) }
    }

    #[track_caller]
    pub fn await_victims(&self, count: u32) {
        wait_until("a process is stuck", || self.ignored.load(Ordering::Relaxed) >= count);
    }
}

impl Drop for DeadMount {
    fn drop(&mut self) {
        let (stopper, server) = self.server.take().unwrap();
        drop(stopper);
        server.join().unwrap();
        umount2(&self.path, MntFlags::MNT_DETACH).unwrap();
    }
}

/// The layouts are those of `linux/fuse.h`, as 32-bit words.
fn serve(mut device: &File, request: &[u8], ignored: &AtomicU32) {
    const LOOKUP: u8 = 1;
    const FORGET: u8 = 2;
    const GETATTR: u8 = 3;
    const OPEN: u8 = 14;
    const FLUSH: u8 = 25;
    const INIT: u8 = 26;
    const INTERRUPT: u8 = 36;
    const PARALLEL_LOOKUPS: u32 = 1 << 18;
    let attributes = |node: u32| {
        let mut words = [0; 22];
        (words[0], words[15], words[16]) = (node, if node == 1 { 0o40755 } else { 0o100644 }, 1);
        words
    };
    let reply: Result<Vec<u32>, i32> = match request[4] {
        INIT => Ok([&[7, 31, 0, PARALLEL_LOOKUPS, 0, 4096][..], &[0; 10]].concat()),
        GETATTR => Ok([&[0; 4][..], &attributes(request[16].into())].concat()),
        LOOKUP if &request[40..] == b"file\0" => Ok([&[2][..], &[0; 9], &attributes(2)].concat()),
        OPEN => Ok(vec![0; 4]),
        LOOKUP | FLUSH => {
            ignored.fetch_add(1, Ordering::Relaxed);
            return;
        }
        FORGET | INTERRUPT => return,
        _ => Err(-libc::ENOSYS),
    };
    let body: Vec<u8> = reply.iter().flatten().flat_map(|word| word.to_ne_bytes()).collect();
    let header = [(16 + body.len() as i32).to_ne_bytes(), reply.err().unwrap_or(0).to_ne_bytes()];
    let _ = device.write(&[header.as_flattened(), &request[8..16], &body].concat());
}

/// A filesystem that is mounted for as long as this lives.
pub struct Mounted(pub PathBuf);

impl Mounted {
    /// `arguments` are for `mount`.
    pub fn new(node: &Node, arguments: &str) -> Self {
        Self::at(node.scratch(), arguments)
    }

    pub fn at(path: PathBuf, arguments: &str) -> Self {
        shell(&format!("mkdir -p {path:?}; mount {arguments} {path:?}"));
        Self(path)
    }

    /// ext4 on a loop device, and its image.
    pub fn disk(node: &Node) -> (Self, PathBuf) {
        let image = node.scratch().join("disk");
        if crate::is_guest() {
            // No udev runs there, to load it on demand.
            shell("PATH=$PATH:/usr/sbin modprobe loop");
        }
        shell(&format!("PATH=$PATH:/usr/sbin; mkfs.ext4 -q {image:?} 8M"));
        (Self::new(node, &format!("-o loop {image:?}")), image)
    }
}

impl Drop for Mounted {
    fn drop(&mut self) {
        umount2(&self.0, MntFlags::MNT_DETACH).unwrap();
    }
}

/// While this lives, a process can have only so many more processes or descriptors.
pub enum Shortage {
    /// The cgroup with the limit, and the one that its processes go back to.
    Processes(PathBuf, PathBuf),
    /// The process, and its limit before.
    Descriptors(i32, String),
}

impl Shortage {
    pub fn of_processes(pid: i32, spare: usize) -> Self {
        let top = ["/sys/fs/cgroup/pids", "/sys/fs/cgroup"]
            .map(Path::new)
            .into_iter()
            .find(|it| it.exists());
        let listed = std::fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap_or_default();
        let own = [":pids:/", "0::/"]
            .iter()
            .find_map(|mark| Some(listed.split_once(mark)?.1.lines().next().unwrap_or("")));
        let (full, home) =
            (top.unwrap().join(format!("full-{pid}")), top.unwrap().join(own.unwrap_or("")));
        shell(&format!(
            "mkdir {full:?}; cd {full:?}; echo {} >pids.max; echo {pid} >cgroup.procs || true",
            1 + spare
        ));
        Self::Processes(full, home)
    }

    pub fn of_descriptors(pid: i32, spare: usize) -> Self {
        let before = shell(&format!("prlimit --pid {pid} --nofile --noheadings -o SOFT || true"));
        // The limit is on a descriptor's number.
        let is_free = |number: &usize| !Path::new(&format!("/proc/{pid}/fd/{number}")).is_symlink();
        let limit = (3..).filter(is_free).nth(spare).unwrap();
        shell(&format!("prlimit --pid {pid} --nofile={limit}: || true"));
        Self::Descriptors(pid, before.trim().to_owned())
    }
}

impl Drop for Shortage {
    /// The process may have ended.
    fn drop(&mut self) {
        match self {
            Self::Processes(full, home) => wait_until("the full cgroup is gone", || {
                shell(&format!(
                    "cd {full:?}; echo max >pids.max; for it in $(cat cgroup.procs); do echo $it >{home:?}/cgroup.procs || true; done"
                ));
                std::fs::remove_dir(&full).is_ok()
            }),
            Self::Descriptors(pid, before) => {
                drop(shell(&format!("prlimit --pid {pid} --nofile={before}: || true")))
            }
        }
    }
}

/// Keeps exchanging two names while `race` runs.
pub fn while_swapping(one: &Path, other: &Path, race: impl FnOnce()) {
    thread::scope(|scope| {
        // The sender is dropped by a panic too.
        let (_racing, ended) = mpsc::channel::<()>();
        scope.spawn(move || {
            while ended.try_recv() == Err(TryRecvError::Empty) {
                renameat2(AT_FDCWD, one, AT_FDCWD, other, RenameFlags::RENAME_EXCHANGE).unwrap();
                thread::yield_now();
            }
        });
        race();
    });
}

/// Whether any mount, in any namespace, still uses `image`.
pub fn is_attached(image: &Path) -> bool {
    shell("cat /sys/block/loop*/loop/backing_file 2>/dev/null || true")
        .contains(image.to_str().unwrap())
}
