//! Specs drawn at random: whatever runc starts, we start, and the process sees the same.
//!
//! `LAB_SEED` names the first spec and `LAB_SPECS` their number. A failure names its own seed.

use lab::streams::Io;
use lab::{Node, Spec, Value, json};

use super::cases::{MAPPED_ROOT, base};
use super::{Case, Volume, assert_none, case, with_runc};

struct Dice(fastrand::Rng);

impl Dice {
    fn one_in(&mut self, odds: u8) -> bool {
        self.0.u8(..odds) == 0
    }

    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.0.usize(..choices.len())].clone()
    }

    /// About one in `odds` of the words, in any order.
    fn some<'a>(&mut self, odds: u8, words: &'a str) -> Vec<&'a str> {
        let mut chosen: Vec<_> = words.split(' ').filter(|_| self.one_in(odds)).collect();
        self.0.shuffle(&mut chosen);
        chosen
    }

    /// Sets about a third of the fields, each to one of the values that are listed for it.
    fn vary(&mut self, mut spec: Spec, fields: Value) -> Spec {
        for (path, choices) in fields.as_object().unwrap() {
            if self.one_in(3) {
                spec = spec.set(path, self.pick(choices.as_array().unwrap()));
            }
        }
        spec
    }

    fn process(&mut self, spec: Spec) -> Spec {
        let limit = |kind, soft, hard| json!({"type": kind, "soft": soft, "hard": hard});
        let mut spec = self.vary(spec, json!({
            "process.user.uid": [1, 1000, 4242],
            "process.user.gid": [1, 1000],
            "process.user.additionalGids": [[], [0], [9, 8, 9]],
            "process.user.umask": [0, 0o27, 0o777],
            "process.cwd": ["/tmp/", "/new/place", "/etc/.", "//etc", "/etc/../tmp", "/data"],
            "process.env": [null, ["HOME="], ["A=1", "A=2", "HOME=/x"]],
            "process.noNewPrivileges": [true],
            "process.oomScoreAdj": [100, 1000],
            "process.rlimits": [[limit("RLIMIT_NOFILE", 32, 64)], [limit("RLIMIT_CORE", 0, 0), limit("RLIMIT_FSIZE", 0, 0)]],
            "process.scheduler": [{"policy": "SCHED_IDLE"}, {"policy": "SCHED_OTHER", "nice": 7}],
            "process.ioPriority": [{"class": "IOPRIO_CLASS_IDLE", "priority": 0}],
        }));
        if self.one_in(2) {
            let names =
                "CAP_CHOWN CAP_DAC_OVERRIDE CAP_KILL CAP_MKNOD CAP_SETUID CAP_SYS_ADMIN CAP_NOPE";
            let permitted = self.some(2, names).join(" ");
            let mut sets = json!({"bounding": names.split(' ').collect::<Vec<_>>()});
            for set in ["effective", "inheritable", "ambient"] {
                sets[set] = self.some(2, &permitted).into();
            }
            sets["permitted"] = self.some(1, &permitted).into();
            spec = spec.set("process.capabilities", sets);
        }
        spec
    }

    fn mounts(&mut self, mut spec: Spec, volume: &Volume) -> Spec {
        const FLAGS: &str =
            "ro rw nosuid suid nodev dev noexec exec noatime relatime strictatime nodiratime";
        for later in (0..self.0.u8(..4)).rev() {
            let target = self.pick(&[
                "/data",
                "/data/",
                "data",
                "/data/sub",
                "/data/./sub//",
                "/x/../data",
                "/tmp",
            ]);
            let mut options = self.some(6, FLAGS);
            options.extend(self.some(10, "private rprivate slave rslave unbindable"));
            spec = match self.0.u8(..5) {
                0 | 1 => {
                    // runc makes it read-only at the end, or rather whatever covers it by then.
                    options.retain(|word| *word != "ro" || later == 0);
                    options.extend(self.some(4, "size=1m mode=750 uid=5 nr_inodes=99"));
                    spec.mount("tmpfs", target, &options.join(" "))
                }
                2 => {
                    let target =
                        self.pick(&["/etc/group", "/etc/new/", "/etc/deep/er/.", "/data/file"]);
                    spec.bind(volume.0.join("file"), target, &format!("bind {}", options.join(" ")))
                }
                _ => {
                    options
                        .extend(self.some(8, "rro rrw rnosuid rdev rnoexec rnoatime rnodiratime"));
                    options.push(self.pick(&["bind", "rbind"]));
                    spec.bind(&volume.0, target, &options.join(" "))
                }
            };
        }
        for path in self.some(8, "/etc/group /data /data/sub /missing /sys/kernel /home/") {
            spec = spec.push("linux.maskedPaths", path);
        }
        for path in self.some(8, "/etc /data /data/sub/ /missing /tmp /etc/passwd") {
            spec = spec.push("linux.readonlyPaths", path);
        }
        self.vary(
            spec,
            json!({
                "root.readonly": [true],
                // With any other, runc lets the container's mounts reach the host.
            "linux.rootfsPropagation": ["rprivate", "rslave"],
            }),
        )
    }

    fn confinement(&mut self, mut spec: Spec) -> Spec {
        let calls = self.some(2, "acct chroot kcmp mount personality unshare getpgid");
        let profile = json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [
            {"names": calls, "action": self.pick(&["SCMP_ACT_ERRNO", "SCMP_ACT_TRACE"]), "errnoRet": self.0.u8(1..40)}]});
        for _ in 0..self.0.u8(..3) {
            let access = self.pick(&["r", "w", "rw", "rwm"]);
            let (kind, minor) = (self.pick(&["b", "c"]), self.pick(&[None, Some(1), Some(2)]));
            let rule = json!({"allow": true, "type": kind, "major": 240, "minor": minor, "access": access});
            spec = spec.push("linux.resources.devices", rule);
        }
        let zero = json!({"allow": true, "type": "c", "major": 1, "minor": 5, "access": "rwm"});
        spec = spec.push("linux.resources.devices", zero);
        let device = |path, kind| json!([{"path": path, "type": kind, "major": 1, "minor": 5, "fileMode": 0o640, "uid": 3}]);
        self.vary(spec, json!({
            "hostname": ["box"],
            "domainname": ["lab"],
            "linux.seccomp": [profile],
            "linux.devices": [device("/dev/zero", "c"), device("/dev/a/../mine", "u"), [{"path": "/etc/pipe", "type": "p"}]],
            "linux.personality": [{"domain": "LINUX32"}, {"domain": "LINUX"}],
            "linux.resources.memory": [{"limit": 1 << 26}, {"limit": 1 << 26, "swap": -1}, {"limit": -1}, {"reservation": 1 << 25, "swappiness": 5}],
            "linux.resources.cpu": [{"shares": 2}, {"quota": 90_000}, {"period": 50_000}, {"quota": -1, "period": 10_000, "cpus": "0"}],
            "linux.resources.pids": [{"limit": -1}, {"limit": 99}],
        }))
    }
}

fn draw(seed: u64, volume: &Volume) -> Case {
    let mut dice = Dice(fastrand::Rng::with_seed(seed));
    let spec = dice.process(base().new_namespace("cgroup"));
    let spec = dice.mounts(spec, volume);
    let spec = dice.confinement(spec);
    let name = format!("seed {seed}").leak();
    let case = if dice.one_in(4) {
        case(name, spec.user_namespace(MAPPED_ROOT)).mapped_to(MAPPED_ROOT)
    } else {
        case(name, dice.some(5, "pid ipc network").into_iter().fold(spec, Spec::host_namespace))
    };
    let terminal = dice.one_in(5);
    Case { io: Io { terminal, stdin: terminal, ..Io::default() }, ..case }
}

fn runs_under_runc(node: &Node, case: &Case) -> bool {
    let created = case.draft(node, &["/bin/true"], true).create();
    created.is_ok_and(|task| task.start().and_then(|_| task.wait()).is_ok_and(|status| status == 0))
}

#[test]
fn whatever_runc_starts_is_the_same_here() {
    let number = |name, usual| std::env::var(name).map_or(usual, |text| text.parse().unwrap());
    let (first, count): (u64, u64) = (number("LAB_SEED", 0), number("LAB_SPECS", 40));
    with_runc(|node| {
        // A container may write to its volume.
        let cases = (first..first + count).filter_map(|seed| {
            let volume = Volume::new(node);
            let case = draw(seed, &volume);
            runs_under_runc(node, &case).then(|| case.differences(node))
        });
        let compared: Vec<_> = cases.collect();
        assert!(compared.len() as u64 * 2 >= count, "runc started only {}", compared.len());
        assert_none(compared.concat());
    });
}
