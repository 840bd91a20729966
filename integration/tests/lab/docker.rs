//! Under a real dockerd, configured as `docs/docker.md` says.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::Path;

use lab::docker::{self, Docker};
use lab::faults::Mounted;
use lab::task::Output;
use lab::{IMAGE, Value, assert_contains, direct, procs, run, streams, wait_for, wait_until};
use nix::fcntl::{OFlag, open};
use nix::sys::signal::{SIGKILL, SIGTERM, SIGUSR1};
use nix::sys::stat::Mode;

const IDLE: &str = "exec payload pause";

fn output(status: u32, stdout: &str, stderr: &str) -> Output {
    Output { status, stdout: stdout.into(), stderr: stderr.into() }
}

fn pid_of(docker: &Docker, id: &str) -> i32 {
    docker.state(id)["Pid"].as_i64().unwrap() as i32
}

#[test]
fn a_container_outlives_each_process_of_its_shim() {
    docker::test(|docker| {
        let id = docker.launch(
            &[],
            "echo before; until [ -e /tmp/end ]; do usleep 2000; done; echo after; exit 42",
        );
        let pid = pid_of(docker, &id);
        for role in [procs::Role::Keeper, procs::Role::Server, procs::Role::Server] {
            procs::kill_one(&id, role);
            assert_eq!(
                (docker.exec(&id, "echo alive").as_str(), pid_of(docker, &id)),
                ("alive\n", pid)
            );
        }
        File::create(format!("/proc/{pid}/root/tmp/end")).unwrap();
        assert_eq!(docker.output(&["wait", &id]), "42\n");
        assert_eq!(docker.output(&["logs", &id]), "before\nafter\n");
    });
}

#[test]
fn run_passes_on_input_output_and_the_status() {
    docker::test(|docker| {
        assert_eq!(docker.run(&[], "echo out; echo err >&2; exit 3"), output(3, "out\n", "err\n"));
        let mut cat = docker.command(&["run", "--rm", "-i", IMAGE, "cat"]);
        assert_eq!(direct::feed(&mut cat, b"typed\n").stdout, b"typed\n");
        let flags = ["--user=user", "--workdir=/made", "--hostname=box", "--env=A=b"];
        let script = "echo $(id -u) $PWD $(hostname) $A $(ls /sys/class/net | grep -x eth0)";
        assert_eq!(docker.run(&flags, script).success(), "1000 /made box b eth0\n");
        let filter = "awk '/^Seccomp:/ { print $2 }' /proc/self/status";
        assert_eq!(docker.run(&[], filter).success(), "2\n");
    });
}

#[test]
fn a_container_is_ours_and_can_be_listed_paused_stopped_and_started_again() {
    docker::test(|docker| {
        let id = docker.launch(&[], IDLE);
        docker.wait_for_log(&id, "waiting");
        let tasks = docker.node.listed_tasks();
        assert_eq!(Vec::from_iter(tasks.iter().map(|task| &task["id"])), [&id]);
        for (verb, status) in
            [("pause", "paused"), ("unpause", "running"), ("stop", "exited"), ("start", "running")]
        {
            docker.output(&[verb, &id]);
            assert_eq!(docker.state(&id)["Status"], status);
            assert_eq!(docker.state(&id)["ExitCode"], 0);
        }
        docker.output(&["kill", &id]);
        assert_eq!(docker.output(&["wait", &id]), "137\n");
    });
}

#[test]
fn run_and_exec_give_a_terminal_of_the_clients_size() {
    docker::test(|docker| {
        let id = docker.launch(&[], IDLE);
        // The client sends its size only once the process runs.
        let script = "until [ \"$(stty size 2>&1)\" = '33 77' ]; do usleep 10000; done
                      tty; read line; echo got $line; exit 4";
        for start in [&["run", "--rm", "-it", IMAGE][..], &["exec", "-it", &id]] {
            let (master, path) = streams::new_terminal();
            let terminal =
                open(&*path, OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC, Mode::empty());
            let terminal = File::from(terminal.unwrap());
            let copy = || terminal.try_clone().unwrap();
            run(std::process::Command::new("stty")
                .args(["rows", "33", "cols", "77"])
                .stdin(copy()));
            let args = [start, &["sh", "-c", script]].concat();
            let mut client = docker.command(&args).stdin(copy()).stdout(copy()).spawn().unwrap();

            nix::fcntl::fcntl(&master, nix::fcntl::F_SETFL(OFlag::O_NONBLOCK)).unwrap();
            let (master, mut screen) = (File::from(master), Vec::new());
            let mut await_text = |text: &str| {
                wait_until(&format!("the screen has {text:?}"), || {
                    let _ = (&master).read_to_end(&mut screen);
                    String::from_utf8_lossy(&screen).contains(text)
                });
            };
            await_text("/dev/pts/0\r\n");
            (&master).write_all(b"this\r").unwrap();
            await_text("this\r\ngot this\r\n");
            assert_eq!(wait_for("the client ends", || client.try_wait().unwrap()).code(), Some(4));
        }
    });
}

#[test]
fn exec_has_its_own_user_streams_and_status() {
    docker::test(|docker| {
        let id = docker.launch(&["--hostname=box"], IDLE);
        let script = "echo $(id -u) $PWD $(hostname); echo err >&2; exit 5";
        let args = ["exec", "--user=user", "--workdir=/tmp", &id, "sh", "-c", script];
        assert_eq!(docker.outcome(&args), output(5, "1000 /tmp box\n", "err\n"));
        let mut cat = docker.command(&["exec", "-i", &id, "cat"]);
        assert_eq!(direct::feed(&mut cat, b"typed\n").stdout, b"typed\n");
        for (program, status) in [("/etc/passwd", 126), ("absent", 127)] {
            let outcome = docker.outcome(&["exec", &id, program]);
            assert_eq!(outcome.status, status, "{outcome:?}");
        }
    });
}

#[test]
fn logs_keep_every_line_of_both_streams() {
    docker::test(|docker| {
        let id = docker.launch(&[], "seq 50000; echo err >&2");
        assert_eq!(docker.output(&["wait", &id]), "0\n");
        let numbers: String = (1..=50_000).map(|number| format!("{number}\n")).collect();
        assert!(docker.outcome(&["logs", &id]) == output(0, &numbers, "err\n"));
    });
}

#[test]
fn cp_copies_into_and_out_of_a_running_container() {
    docker::test(|docker| {
        let (id, file) = (docker.launch(&[], IDLE), docker.node.scratch().join("file"));
        fs::write(&file, "there").unwrap();
        docker.output(&["cp", file.to_str().unwrap(), &format!("{id}:/tmp/in")]);
        docker.exec(&id, "echo $(cat /tmp/in) and back >/tmp/out");
        docker.output(&["cp", &format!("{id}:/tmp/out"), file.to_str().unwrap()]);
        assert_eq!(fs::read_to_string(file).unwrap(), "there and back\n");
    });
}

#[test]
fn update_changes_the_limits_that_it_names_and_stats_show_them() {
    docker::test(|docker| {
        let id = docker.launch(&["--memory=64m", "--cpus=0.5", "--pids-limit=20"], IDLE);
        let files = match docker.node.is_cgroup_v2() {
            true => "memory.max cpu.max pids.max",
            false => "memory/memory.limit_in_bytes cpu*/cpu.cfs_quota_us pids/pids.max",
        };
        let read = format!("cd /sys/fs/cgroup; cut -d' ' -f1 {files} | uniq | xargs");
        assert_eq!(docker.exec(&id, &read), "67108864 50000 20\n");
        docker.output(&["update", "--memory=256m", "--memory-swap=256m", "--cpus=0.25", &id]);
        assert_eq!(docker.exec(&id, &read), "268435456 25000 20\n");
        docker.output(&["update", "--pids-limit=-1", &id]);
        assert_eq!(docker.exec(&id, &read), "268435456 25000 max\n");
        let stats = ["stats", "--no-stream", "--format={{.MemUsage}}, {{.PIDs}}", &id];
        assert_contains(docker.output(&stats), "iB / 256MiB, 1\n");
    });
}

#[test]
fn only_a_container_over_its_memory_limit_is_oom_killed() {
    docker::test(|docker| {
        for (script, is_oom_killed) in [("exec payload allocate", true), ("exit 137", false)] {
            let id = docker.launch(&["--memory=16m", "--memory-swap=16m"], script);
            assert_eq!(docker.output(&["wait", &id]), "137\n");
            assert_eq!(docker.state(&id)["OOMKilled"], is_oom_killed);
        }
    });
}

#[test]
fn a_healthcheck_passes_fails_and_is_ended_when_it_hangs() {
    docker::test(|docker| {
        let flags = ["--health-interval=100ms", "--health-timeout=3s", "--health-retries=1"];
        let flags = [&flags[..], &["--health-cmd=. /tmp/check"]].concat();
        let id = docker.launch(&flags, IDLE);
        for (check, status, said) in [
            ("echo fine", "healthy", "fine\n"),
            ("echo ill; false", "unhealthy", "ill\n"),
            ("exec sleep 1000", "unhealthy", "exceeded timeout"),
            ("echo better", "healthy", "better\n"),
        ] {
            docker.exec(&id, &format!("echo '{check}' >/tmp/new; mv /tmp/new /tmp/check"));
            wait_until(&format!("it is {status} after {check:?}"), || {
                let health = docker.state(&id)["Health"].take();
                let last =
                    health["Log"].as_array().and_then(|log| log.last()).unwrap_or(&Value::Null);
                health["Status"] == status
                    && last["Output"].as_str().is_some_and(|text| text.contains(said))
            });
        }
        wait_until("the hung check is gone", || procs::all().iter().all(|it| it.comm != "sleep"));
    });
}

#[test]
fn with_live_restore_containers_outlive_the_daemons() {
    docker::test(|docker| {
        let lasting = docker.launch(&[], "exec payload witness");
        docker.wait_for_log(&lasting, "waiting");
        let pid = pid_of(docker, &lasting);
        for (signal, lines) in [(SIGTERM, 1), (SIGKILL, 2)] {
            let brief = docker.launch(&[], "trap 'exit 7' USR1; echo ready; sleep 1000 & wait");
            docker.wait_for_log(&brief, "ready");
            let briefs = pid_of(docker, &brief);
            docker.stop_daemon(signal);
            docker.node.stop_containerd(signal);
            [pid, briefs].into_iter().for_each(|pid| procs::kill(pid, SIGUSR1));
            wait_until("the brief one ends", || !procs::is_alive(briefs));
            docker.node.start_containerd();
            docker.start_daemon();

            assert_eq!(docker.output(&["wait", &brief]), "7\n", "{signal}");
            assert_eq!(pid_of(docker, &lasting), pid);
            docker.wait_for_log(&lasting, &"got SIGUSR1\n".repeat(lines));
            assert_eq!(docker.exec(&lasting, "echo still here"), "still here\n");
        }
    });
}

#[test]
fn a_container_that_cannot_start_gives_125_126_or_127() {
    docker::test(|docker| {
        for (args, status, cause) in [
            (&["--sysctl=net.ipv4.ip_forward=x", IMAGE][..], 125, "ip_forward"),
            (&[IMAGE, "/etc/passwd"], 126, "permission denied"),
            (&[IMAGE, "/etc"], 126, "is a directory"),
            (&[IMAGE, "absent"], 127, "executable file not found"),
            (&[IMAGE, "/bin/absent"], 127, "no such file or directory"),
        ] {
            let outcome = docker.outcome(&[&["run", "--rm"], args].concat());
            assert_eq!(outcome.status, status, "{args:?}: {outcome:?}");
            assert_contains(outcome.stderr, cause);
        }
    });
}

#[test]
fn a_file_on_a_directory_or_the_reverse_gives_125_and_dockers_hint() {
    docker::test(|docker| {
        let directory = docker.node.scratch();
        let file = directory.join("file");
        fs::write(&file, "").unwrap();
        for (source, target) in [(&file, "/etc"), (&directory, "/etc/passwd")] {
            let outcome = docker.run(&["-v", &format!("{}:{target}", source.display())], "true");
            assert_eq!(outcome.status, 125, "{outcome:?}");
            assert_contains(outcome.stderr, "Are you trying to mount a directory onto a file");
        }
    });
}

/// Which of a volume at `/data` and its submount take a write.
fn writable(docker: &Docker, flags: &[&str]) -> Output {
    let script =
        "for it in /data /data/sub; do if touch $it/new 2>/dev/null; then echo $it; fi; done";
    docker.run(flags, &format!("test -e /data/sub/mounted || exit 9; {script}"))
}

fn with_submount(volume: &Path) -> Mounted {
    let mounted = Mounted::at(volume.join("sub"), "-t tmpfs tmpfs");
    fs::write(mounted.0.join("mounted"), "").unwrap();
    mounted
}

#[test]
fn a_read_only_volume_is_so_in_its_submounts_too() {
    docker::test(|docker| {
        let volume = docker.node.scratch();
        let _submount = with_submount(&volume);
        let short = format!("--volume={}:/data", volume.display());
        let long = format!("--mount=type=bind,src={},dst=/data,readonly", volume.display());
        assert_eq!(writable(docker, &[&short]).success(), "/data\n/data/sub\n");
        for flag in [format!("{short}:ro"), format!("{long},bind-recursive=writable"), long.clone()]
        {
            assert_eq!(writable(docker, &[&flag]).success(), "", "{flag}");
        }
        fs::write(volume.join("sub/by-the-host"), "").unwrap();
        let own = format!("--volume={}/sub:/data/sub", volume.display());
        assert_eq!(writable(docker, &[&long, &own]).success(), "/data/sub\n");
        let alone = format!("{long},bind-recursive=disabled");
        assert_eq!(docker.run(&[&alone], "ls /data/sub").success(), "");

        let forced = format!("{long},bind-recursive=readonly,bind-propagation=rprivate");
        let outcome = writable(docker, &[&forced]);
        assert_eq!(outcome.status, 125, "{outcome:?}");
        assert_contains(outcome.stderr, "rro is not supported");
    });
}

#[test]
fn under_userns_remap_the_ids_are_mapped_and_a_read_only_volume_is_still_so_throughout() {
    docker::test_with(&["--userns-remap=daemon"], |docker| {
        let script = "xargs </proc/self/uid_map >/dev/stdout";
        assert_eq!(docker.run(&[], script).success(), "0 100000 65536\n");
        let volume = docker.node.scratch();
        let _submount = with_submount(&volume);
        let flag = format!("--volume={}:/data", volume.display());
        assert_eq!(writable(docker, &[&flag]).success(), "/data/sub\n");
        assert_eq!(writable(docker, &[&format!("{flag}:ro")]).success(), "");
    });
}

#[test]
fn the_legacy_builder_runs_its_steps_here() {
    docker::test(|docker| {
        let context = docker.node.scratch();
        fs::write(context.join("Dockerfile"), format!("FROM {IMAGE}\nRUN echo built >/made\n"))
            .unwrap();
        // containerd has no runc to fall back on.
        run(docker.command(&["build", "--tag=built"]).arg(context).env("DOCKER_BUILDKIT", "0"));
        assert_eq!(docker.output(&["run", "--rm", "built", "cat", "/made"]), "built\n");
    });
}
