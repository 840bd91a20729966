//! Everything that a process can see of its confinement, as flat JSON for comparing runtimes.

use std::fs::{self, File};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use nix::sys::stat::{Mode, SFlag, makedev, mknod};
use serde_json::{Map, Value};

use crate::sys;

#[derive(Default)]
struct Report(Map<String, Value>);

/// `paths` are further files and directories to describe.
pub fn gather(paths: &[&str]) -> Value {
    let mut report = Report::default();
    report.descriptors();
    report.process();
    report.mounts();
    report.cgroup_files();
    report.permissions();
    for path in ["/dev", "/dev/pts"].iter().chain(paths).map(Path::new) {
        report.file(path);
        children(path).iter().for_each(|child| report.file(child));
    }
    report.0.into()
}

impl Report {
    fn add(&mut self, key: impl Into<String>, value: impl ToString) {
        self.0.insert(key.into(), value.to_string().into());
    }

    fn descriptors(&mut self) {
        for path in children(Path::new("/proc/self/fd")) {
            // The listing's own descriptor is closed again by now.
            if let (Ok(target), Ok(file)) = (fs::read_link(&path), fs::metadata(&path)) {
                let target = target.display().to_string();
                let kind = target.split(':').next().unwrap_or_default();
                self.add(
                    format!("fd {}", name(&path)),
                    format!("{kind} {}:{}", file.uid(), file.gid()),
                );
            }
        }
    }

    fn process(&mut self) {
        const FIELDS: &[&str] = &[
            "Umask",
            "Uid",
            "Gid",
            "Groups",
            "SigBlk",
            "CapInh",
            "CapPrm",
            "CapEff",
            "CapBnd",
            "CapAmb",
            "NoNewPrivs",
            "Seccomp",
            "Seccomp_filters",
            "Speculation_Store_Bypass",
            "Cpus_allowed_list",
            "Mems_allowed_list",
            "SigIgn",
        ];
        for (key, value) in
            read("/proc/self/status").lines().filter_map(|line| line.split_once(':'))
        {
            if FIELDS.contains(&key) {
                self.add(format!("status {key}"), value.trim());
            }
        }
        for line in read("/proc/self/limits").lines().skip(1) {
            self.add(
                format!("limit {}", line[..25].trim()),
                line[25..].split_whitespace().collect::<Vec<_>>().join(" "),
            );
        }
        for file in [
            "oom_score_adj",
            "uid_map",
            "gid_map",
            "setgroups",
            "cgroup",
            "attr/current",
            "timens_offsets",
            "personality",
        ] {
            self.add(file, read(format!("/proc/self/{file}")));
        }
        self.add(
            "memory policy",
            read("/proc/self/numa_maps").split(' ').nth(1).unwrap_or_default(),
        );
        for (index, (name, value)) in std::env::vars().enumerate() {
            self.add(format!("env {index}"), format!("{name}={value}"));
        }
        self.add("cwd", std::env::current_dir().unwrap().display());
        self.add("is pid 1", std::process::id() == 1);
        self.add("leads its session", nix::unistd::getsid(None) == Ok(nix::unistd::getpid()));
        self.add("has a controlling terminal", File::open("/dev/tty").is_ok());
        self.add("scheduler", sys::query(libc::SYS_sched_getscheduler, [0, 0]));
        self.add("priority", sys::query(libc::SYS_getpriority, [0, 0]));
        self.add("io priority", sys::query(libc::SYS_ioprio_get, [1, 0]));
        self.add("secure bits", sys::query(libc::SYS_prctl, [libc::PR_GET_SECUREBITS.into(), 0]));
        self.add("dumpable", sys::query(libc::SYS_prctl, [libc::PR_GET_DUMPABLE.into(), 0]));
        self.add("keyring", sys::session_keyring());
        self.add("names", read("/proc/sys/kernel/hostname") + &read("/proc/sys/kernel/domainname"));
        for interface in children(Path::new("/sys/class/net")) {
            self.add(format!("interface {}", name(&interface)), read(interface.join("flags")));
        }
    }

    fn mounts(&mut self) {
        for line in read("/proc/self/mountinfo").lines() {
            let (mount, filesystem) = line.split_once(" - ").unwrap();
            let (mount, filesystem): (Vec<_>, Vec<_>) =
                (mount.split(' ').collect(), filesystem.split(' ').collect());
            let propagation: Vec<_> =
                mount[6..].iter().filter_map(|tag| tag.split(':').next()).collect();
            // The layers' paths differ between containers, and a mask's limits between runc's releases.
            let options = filesystem[2].replace(",size=4k,nr_inodes=1", "");
            let options: Vec<_> = options.split(',').filter(|it| !it.contains("dir=")).collect();
            let mut key = format!("mount {} ({})", mount[4], filesystem[0]);
            while self.0.contains_key(&key) {
                key.push('+');
            }
            self.add(
                key,
                format!("{} {} {propagation:?} {}", mount[3], mount[5], options.join(",")),
            );
        }
    }

    fn cgroup_files(&mut self) {
        const SETTINGS: &[&str] = &[
            ".max",
            ".min",
            ".low",
            ".high",
            ".weight",
            ".shares",
            "limit_in_bytes",
            "_us",
            ".cpus",
            ".mems",
            ".burst",
            ".idle",
            ".swappiness",
            "oom.group",
            "devices.list",
            "bps_device",
            "iops_device",
        ];
        let top = Path::new("/sys/fs/cgroup");
        self.file(top);
        let nested = children(top).into_iter().filter(|_| !top.join("cgroup.controllers").exists());
        for file in nested.flat_map(|directory| children(&directory)).chain(children(top)) {
            if SETTINGS.iter().any(|end| name(&file).ends_with(end)) {
                let mut lines: Vec<_> = read(&file).lines().map(str::to_owned).collect();
                lines.sort();
                self.add(format!("cgroup {}", file.display()), lines.join("; "));
            }
        }
    }

    /// Harmless calls, most with arguments that the kernel refuses after the filter has spoken.
    fn permissions(&mut self) {
        for (name, number, args) in [
            ("acct", libc::SYS_acct, [1, 0]),
            ("chroot", libc::SYS_chroot, [1, 0]),
            ("clone3", libc::SYS_clone3, [0, 0]),
            ("getpgid 0", libc::SYS_getpgid, [0, 0]),
            ("getpgid 99999", libc::SYS_getpgid, [99999, 0]),
            ("kcmp", libc::SYS_kcmp, [0, 0]),
            ("mount", libc::SYS_mount, [1, 1]),
            ("personality", libc::SYS_personality, [0xffff_ffff, 0]),
            ("socket vsock", libc::SYS_socket, [40, 99]),
            ("unshare", libc::SYS_unshare, [0, 0]),
            ("of a future kernel", 2000, [0, 0]),
        ] {
            self.add(format!("syscall {name}"), sys::try_syscall(number, &args));
        }
        // None of these does anything on being opened. Number 240 is set aside for local use.
        for (kind, major, minor) in [
            (SFlag::S_IFCHR, 1, 3),
            (SFlag::S_IFCHR, 240, 1),
            (SFlag::S_IFCHR, 240, 2),
            (SFlag::S_IFBLK, 240, 1),
        ] {
            let node = format!("/dev/probe{}", std::process::id());
            let made = mknod(&*node, kind, Mode::S_IRWXU, makedev(major, minor));
            let open = |write: bool| {
                let opened = File::options()
                    .read(!write)
                    .write(write)
                    .custom_flags(libc::O_NONBLOCK)
                    .open(&node);
                opened.map(drop).map_err(|error| error.raw_os_error())
            };
            self.add(
                format!("device {kind:?} {major}:{minor}"),
                format!("{made:?} {:?} {:?}", open(false), open(true)),
            );
            let _ = fs::remove_file(node);
        }
    }

    fn file(&mut self, path: &Path) {
        let Ok(file) = fs::symlink_metadata(path) else { return };
        let detail = match file.file_type() {
            kind if kind.is_symlink() => fs::read_link(path).unwrap().display().to_string(),
            kind if kind.is_char_device() || kind.is_block_device() => format!("{:x}", file.rdev()),
            kind if kind.is_file() && file.len() <= 4096 => read(path),
            _ => String::new(),
        };
        self.add(
            format!("file {}", path.display()),
            format!("{:o} {}:{} {detail}", file.mode(), file.uid(), file.gid()),
        );
    }
}

fn read(path: impl AsRef<Path>) -> String {
    fs::read(path).map_or_else(
        |error| error.to_string(),
        |bytes| String::from_utf8_lossy(&bytes).into_owned(),
    )
}

fn children(directory: &Path) -> Vec<PathBuf> {
    fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}

fn name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}
