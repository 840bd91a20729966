//! One test for each way in which a container runtime has been broken before. SECURITY.md lists
//! them. Whatever a fault could damage here is a scratch file of the test's own.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{OpenOptionsExt, symlink};
use std::path::Path;

use lab::faults::{Mounted, while_swapping};
use lab::streams::Io;
use lab::task::Draft;
use lab::{Node, Spec, assert_contains, json, procs, shell, wait_until};

/// A container whose image has been changed by `script`.
fn with_image<'a>(node: &'a Node, spec: Spec, script: &str) -> Draft<'a> {
    let draft = node.draft(spec);
    shell(&format!("cd {:?}; {script}", draft.upper));
    draft
}

#[track_caller]
fn assert_empty(canary: &Path) {
    assert_eq!(shell(&format!("ls -A {canary:?}")), "");
}

#[test]
fn cve_2016_9962_a_neighbour_cannot_look_into_a_waiting_process() {
    lab::test(|node| {
        let neighbour = node.launch(Spec::idle());
        let spec = Spec::idle().join_namespace("pid", neighbour.pid());
        let waiting = node.draft(spec).create().unwrap();
        let pids = procs::status(waiting.pid(), "NSpid");
        let script = format!(
            "cd /proc/{}; for file in fd/1 exe root/bin/sh mem; do (true <$file) 2>&1; done | grep -c denied",
            pids.split('\t').next_back().unwrap()
        );
        assert_eq!(neighbour.exec(&script).finish().stdout, "4\n");
        let descriptors = shell(&format!("stat -Lc %F /proc/{}/fd/*", waiting.pid()));
        assert_eq!(descriptors, "character special file\nfifo\nfifo\nsocket\n");
    });
}

#[test]
fn cve_2019_5736_the_binary_cannot_be_written_through_a_containers_exe() {
    lab::test(|node| {
        let waiting = node.draft(Spec::idle()).create().unwrap();
        let exe = format!("/proc/{}/exe", waiting.pid());
        let held = File::options().read(true).custom_flags(libc::O_PATH).open(exe).unwrap();
        drop(waiting);
        let reopen =
            || File::options().write(true).open(format!("/proc/self/fd/{}", held.as_raw_fd()));
        // While any of the shim's processes runs it, the kernel refuses writers anyway.
        let refusal = lab::wait_for("the shim is gone", || {
            reopen().unwrap_err().raw_os_error().filter(|errno| *errno != libc::ETXTBSY)
        });
        assert_eq!(refusal, libc::EROFS);
        assert!(
            fs::read(node.shim()).unwrap()
                == fs::read(lab::program("containerd-shim-rust-v2")).unwrap()
        );
    });
}

#[test]
fn cve_2019_16884_nothing_stands_in_for_proc() {
    lab::test(|node| {
        for target in ["/proc", "/proc/sys", "/link", "/link/attr", "/etc/../proc/1"] {
            let spec = Spec::idle().bind(node.scratch(), target, "rbind");
            assert_contains(with_image(node, spec, "ln -s /proc/1 link").refusal(), "inside /proc");
        }
        let file = node.scratch().join("meminfo");
        fs::write(&file, "as lxcfs does").unwrap();
        let spec = Spec::new(&["cat", "/proc/meminfo"]).bind(file, "/proc/meminfo", "bind");
        assert_eq!(node.output(spec), "as lxcfs does");
    });
}

#[test]
fn cve_2019_19921_proc_and_sysfs_go_only_on_real_directories() {
    lab::test(|node| {
        for name in ["proc", "sys"] {
            let draft = with_image(node, Spec::idle(), &format!("mkdir other; ln -s other {name}"));
            assert_contains(draft.refusal(), "must be an ordinary directory");
        }
    });
}

#[test]
fn cve_2021_30465_no_mount_lands_outside_while_its_target_is_swapped() {
    lab::test(|node| {
        let (volume, canary) = (node.scratch(), node.scratch());
        let (real, link) = (volume.join("real"), volume.join("link"));
        fs::create_dir(&real).unwrap();
        symlink(&canary, &link).unwrap();
        fs::create_dir(canary.join("target")).unwrap();
        // With the canary shared, a mount that landed on it would show here.
        let spec = Spec::new(&["true"])
            .set("linux.rootfsPropagation", "rshared")
            .bind(&volume, "/data", "rbind rprivate")
            .mount("tmpfs", "/data/real/target", "")
            .mount("tmpfs", "/data/real/new", "");
        while_swapping(&real, &link, || {
            let starts = || node.draft(spec.clone()).create().is_ok();
            (0..30).for_each(|_| _ = starts());
            wait_until("one starts", starts);
        });
        assert_eq!(
            shell(&format!("ls {canary:?}; grep {canary:?}/ /proc/mounts || true")),
            "target\n"
        );
    });
}

#[test]
fn cve_2021_43784_odd_bytes_in_a_field_are_refused_or_arrive_intact() {
    lab::test(|node| {
        let with_nul = Spec::idle().mount("tmpfs", "/data", "size=1m\0,exec");
        assert_contains(node.refusal(with_nul), "NUL");
        let long = "\"}\n".repeat(30_000);
        let spec = Spec::shell("printf %s \"$LONG\"").push("process.env", format!("LONG={long}"));
        assert!(node.output(spec) == long);
        // An error that quotes more than a message can hold still arrives as that error.
        let refusal = node.refusal(Spec::new(&[&"x".repeat(200_000)]));
        assert_contains(refusal, "executable file not found");
    });
}

#[test]
fn cve_2022_29162_no_capability_is_inheritable_unless_the_config_says_so() {
    lab::test(|node| {
        let task = node.launch(Spec::idle());
        let none = "CapInh:\t0000000000000000\n";
        assert_eq!(task.output("grep -h CapInh /proc/1/status /proc/self/status"), none.repeat(2));
    });
}

#[test]
fn cve_2023_25809_a_read_only_cgroup_mount_is_so_throughout() {
    lab::test(|node| {
        let spec = Spec::shell(
            "awk '$5 ~ \"^/sys/fs/cgroup\" { print substr($6, 1, 2) }' /proc/self/mountinfo | sort -u",
        );
        let draft =
            node.draft(spec.mount("cgroup", "/sys/fs/cgroup", "ro").user_namespace(100_000));
        shell(&format!("chown 100000:100000 {:?}", draft.upper));
        assert_eq!(draft.launch().finish().success(), "ro\n");
    });
}

#[test]
fn cve_2024_21626_no_descriptor_leads_back_to_the_host() {
    lab::test(|node| {
        let task = node.launch(Spec::idle());
        let exec = task.exec("exec payload pause");
        for process in [&*task, &exec] {
            process.streams.stdout.wait_for("waiting");
            assert_eq!(shell(&format!("ls /proc/{}/fd", process.pid())), "0\n1\n2\n");
        }
        for number in 3..32 {
            let link = format!("/proc/self/fd/{number}");
            // Any directory would do: the process would start in it, or be found below it.
            let in_link = Spec::idle().set("process.cwd", &*link);
            assert!(task.try_exec(in_link.exec(&["true"]), Io::default()).is_err(), "{link}");
            node.refusal(in_link);
            let through_link = Spec::new(&[&format!("{link}/.")]);
            let refusals = [
                task.try_exec(through_link.0["process"].clone(), Io::default())
                    .err()
                    .unwrap()
                    .to_string(),
                node.refusal(through_link),
            ];
            assert!(refusals.iter().all(|text| !text.contains("is a directory")), "{refusals:?}");
        }
    });
}

#[test]
fn cve_2024_21626_a_link_to_the_hosts_view_of_the_root_is_no_working_directory() {
    lab::test(|node| {
        let task = node.launch(Spec::idle().host_namespace("pid"));
        let rootfs = node.bundle(task.id()).join("rootfs");
        task.output(&format!("ln -s /proc/{}/root{rootfs:?} /work", std::process::id()));
        let exec = Spec::idle().set("process.cwd", "/work").exec(&["true"]);
        let refusal = task.try_exec(exec, Io::default()).err().expect("it is refused");
        assert_contains(refusal.message(), "outside the container");
    });
}

#[test]
fn cve_2024_45310_nothing_is_created_outside_the_root() {
    lab::test(|node| {
        let canary = node.scratch();
        let file = node.scratch().join("file");
        fs::write(&file, "").unwrap();
        let spec = Spec::shell(&format!("ls {canary:?} | xargs"))
            .mount("tmpfs", "/absolute/directory", "")
            .bind(file, "/climbing/file", "bind")
            .mount("tmpfs", &format!("/{}{}/dots", "../".repeat(12), canary.display()), "")
            .set("process.cwd", "/absolute/cwd");
        let links =
            format!("ln -s {canary:?} absolute; ln -s {}{canary:?} climbing", "../".repeat(12));
        let output = with_image(node, spec, &links).create().map(|task| {
            task.start().unwrap();
            task.finish().success()
        });
        assert_empty(&canary);
        assert_eq!(output.unwrap(), "cwd directory dots file\n");
    });
}

#[test]
fn cve_2025_31133_a_mask_is_the_real_null_device_or_nothing_starts() {
    lab::test(|node| {
        for fake in ["ln -s /etc/passwd null", "echo text >null", "mknod null c 1 5", "true"] {
            let dev = node.scratch();
            shell(&format!("cd {dev:?}; {fake}"));
            let spec = Spec::idle().unmount("/dev").bind(dev, "/dev", "rbind");
            // With a stream left unconnected, /dev/null would be checked for that first.
            let draft = node.draft(spec).io(Io { stdin: true, ..Io::default() });
            assert_contains(draft.refusal(), "mask \"/proc/");
        }
    });
}

#[test]
fn cve_2025_52565_a_terminal_comes_from_devpts() {
    lab::test(|node| {
        let terminal = Io { terminal: true, ..Io::default() };
        for (fake, cause) in
            [("echo text >ptmx", "not the character device"), ("mknod ptmx c 5 2", "not on devpts")]
        {
            // A node opens a terminal of whichever devpts is mounted beside it.
            let pts = node.scratch();
            let _foreign = Mounted::at(pts.join("pts"), "-t devpts devpts");
            shell(&format!("cd {pts:?}; {fake}"));
            let spec = Spec::idle().unmount("/dev/pts").bind(pts, "/dev/pts", "rbind");
            assert_contains(node.draft(spec).io(terminal.clone()).refusal(), cause);
        }
        let console = node.draft(Spec::new(&["stat", "-c", "%t", "/dev/console"])).io(terminal);
        assert_eq!(console.launch().finish().success(), format!("{:x}\r\n", 136));
    });
}

#[test]
fn cve_2025_52881_a_write_to_proc_cannot_be_diverted() {
    lab::test(|node| {
        let canary = node.scratch().join("canary");
        fs::write(&canary, "untouched").unwrap();
        let busybox = node.tree().join("bin/busybox");
        let cover =
            json!({"path": busybox, "args": ["mount", "--bind", canary, "proc/sys/kernel/shmmni"]});
        let spec = Spec::shell("cat /proc/sys/kernel/shmmni; echo; cat /real/sys/kernel/shmmni")
            .mount("proc", "/real", "")
            .set("linux.sysctl", json!({"kernel.shmmni": "123"}))
            .push("hooks.createContainer", cover);
        assert_eq!(node.output(spec), "untouched\n123\n");
    });
}

#[test]
fn cve_2026_41579_a_dev_that_is_a_link_changes_nothing_outside() {
    lab::test(|node| {
        let canary = node.scratch();
        fs::write(canary.join("ptmx"), "untouched").unwrap();
        let spec = Spec::shell("readlink /dev/ptmx").unmount("/dev");
        let created = with_image(node, spec, &format!("ln -s {canary:?} dev")).create();
        assert_eq!(shell(&format!("cd {canary:?}; ls; cat ptmx || true")), "ptmx\nuntouched");
        let task = created.unwrap();
        task.start().unwrap();
        assert_eq!(task.finish().success(), "pts/ptmx\n");
    });
}

#[test]
fn cve_2026_30892_a_process_has_exactly_the_ids_it_asked_for_or_does_not_run() {
    lab::test(|node| {
        let task = node.launch(Spec::idle());
        let exec = |user| {
            task.try_exec(Spec::idle().set("process.user", user).exec(&["id"]), Io::default())
        };
        for id in [json!(u32::MAX), json!(-1), json!(1_u64 << 32), json!("1000"), json!(1.5)] {
            assert!(exec(json!({"uid": id, "gid": 1})).is_err(), "uid {id}");
            assert!(exec(json!({"uid": 1, "gid": id})).is_err(), "gid {id}");
        }
        let output = exec(json!({"uid": u32::MAX - 1, "gid": 1})).unwrap().finish().success();
        assert_eq!(output.trim(), "uid=4294967294 gid=1");
    });
}

#[test]
fn an_id_or_cgroup_path_cannot_climb() {
    lab::test(|node| {
        let bundle = node.write_bundle(node.draft(Spec::idle()));
        let shim = bundle.start_shim(b"");
        for id in ["..", "../escape", "a b", "a\nb", ""] {
            let request = containerd_shim_protos::api::CreateTaskRequest {
                id: id.into(),
                ..bundle.request.clone()
            };
            let refusal =
                shim.call::<containerd_shim_protos::api::Empty>("Create", &request).unwrap_err();
            assert_contains(refusal.message, "is not a name");
        }
        let climbing = Spec::shell("cut -d: -f3 /proc/self/cgroup | sort -u");
        let path = node.output(climbing.set("linux.cgroupsPath", "/../../lab/a/../climber"));
        assert_eq!(path, "/lab/climber\n");
        let scope = node.setup.systemd.then_some("lab.slice:../a:b");
        for path in ["/lab/..", "/..", "a/../.."].into_iter().chain(scope) {
            assert_contains(
                node.refusal(Spec::idle().set("linux.cgroupsPath", path)),
                "linux.cgroupsPath",
            );
        }
    });
}

#[test]
fn a_passwd_file_that_is_a_fifo_or_huge_is_passed_over() {
    lab::test(|node| {
        let huge = "truncate -s 64M etc/passwd; printf '\\nroot:x:0:0::/late:\\n' >>etc/passwd";
        for spoil in ["mkfifo etc/passwd", "ln -s /dev/zero etc/passwd", huge] {
            let spec = Spec::shell("echo $HOME")
                .set("linux.resources.memory", json!({"limit": 1 << 25, "swap": 1 << 25}));
            let draft = with_image(node, spec, &format!("mkdir etc; {spoil}"));
            assert_eq!(draft.launch().finish().success(), "/\n", "{spoil}");
        }
    });
}
