//! Readers that stall or die, and disks that fill.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::process::Stdio;
use std::thread;
use std::time::Duration;

use lab::faults::Mounted;
use lab::streams::Io;
use lab::{Spec, ask, procs, wait_until};
use nix::sys::signal::{SIGKILL, kill};
use nix::unistd::Pid;

fn unread() -> Io {
    Io { unread: true, ..Io::default() }
}

pub fn open_without_reading(fifo: &lab::streams::Fifo) -> File {
    File::options().read(true).custom_flags(libc::O_NONBLOCK).open(&fifo.path).unwrap()
}

#[test]
fn a_stalled_or_absent_reader_delays_neither_the_exit_nor_the_delete() {
    lab::test(|node| {
        for is_stalled in [true, false] {
            let task = node.draft(Spec::new(&["yes"])).io(unread()).launch();
            let _reader = is_stalled.then(|| open_without_reading(&task.streams.stdout));
            procs::await_idle(task.pid());
            procs::await_idle(task.shim_pid());
            assert_eq!(task.kill(SIGKILL).and(task.wait()).and(task.delete()).unwrap(), 137);
        }
    });
}

#[test]
fn a_reader_that_wakes_after_the_delete_still_gets_every_byte() {
    lab::test(|node| {
        let task =
            node.draft(Spec::new(&["head", "-c", "120000", "/dev/zero"])).io(unread()).launch();
        let mut reader = open_without_reading(&task.streams.stdout);
        task.wait().and(task.delete()).unwrap();
        assert_eq!(reader.read_to_end(&mut Vec::new()).unwrap(), 120_000);
    });
}

/// Reads in sips, as `ctr` does for a slow consumer, and stops when `is_over` says that it would.
fn read_slowly(reader: &mut File, is_over: impl Fn() -> bool) -> usize {
    let (mut total, mut sip) = (0, [0; 4096]);
    while !is_over() {
        total += reader.read(&mut sip).unwrap_or(0);
        thread::sleep(Duration::from_millis(2));
    }
    total
}

#[test]
fn an_exit_is_told_once_a_slow_reader_has_read_everything() {
    lab::test(|node| {
        let spec = Spec::new(&["head", "-c", "300000", "/dev/zero"]);
        let task = node.draft(spec).io(unread()).create().unwrap();
        let mut reader = open_without_reading(&task.streams.stdout);
        thread::scope(|scope| {
            let wait = scope.spawn(|| task.start().and_then(|_| task.wait()).unwrap());
            assert_eq!(read_slowly(&mut reader, || wait.is_finished()), 300_000);
        });
    });
}

#[test]
fn a_slow_reader_behind_ctr_gets_all_of_an_execs_output() {
    lab::test(|node| {
        let task = node.launch(Spec::idle());
        for size in [100_000, 2_000_000] {
            let mut exec = node.ctr();
            exec.args([
                "tasks",
                "exec",
                "--exec-id",
                "slow",
                task.id(),
                "head",
                "-c",
                &size.to_string(),
                "/dev/zero",
            ]);
            let mut ctr = exec.stdin(Stdio::null()).stdout(Stdio::piped()).spawn().unwrap();
            let (mut output, mut total) = (ctr.stdout.take().unwrap(), 0);
            while let count @ 1.. = output.read(&mut [0; 4096]).unwrap() {
                total += count;
                thread::sleep(Duration::from_millis(2));
            }
            assert_eq!((ctr.wait().unwrap().success(), total), (true, size));
        }
    });
}

#[test]
fn the_logs_of_jobs_that_end_at_once_are_whole() {
    lab::test(|node| {
        let pod = &node.pod();
        let job = || {
            for _ in 0..5 {
                let container = pod.run("seq 20000");
                container.exited();
                container.wait_for_log("\n20000\n");
            }
        };
        thread::scope(|scope| (0..9).for_each(|_| drop(scope.spawn(job))));
    });
}

#[test]
fn a_file_on_a_disk_that_stalls_at_the_delete_gets_every_byte() {
    lab::test(|node| {
        let (disk, _) = Mounted::disk(node);
        let log = disk.0.join("log");
        let io = Io { uri: Some(format!("file://{}", log.display())), ..Io::default() };
        let task =
            node.draft(Spec::new(&["head", "-c", "200000", "/dev/zero"])).io(io).create().unwrap();
        lab::shell(&format!("fsfreeze --freeze {:?}", disk.0));
        let deleted = task.start().and_then(|_| task.wait()).and_then(|_| task.delete());
        lab::shell(&format!("fsfreeze --unfreeze {:?}", disk.0));
        assert_eq!(deleted.unwrap(), 0);
        wait_until("the file is whole", || log.metadata().unwrap().len() == 200_000);
    });
}

#[test]
fn a_copier_that_is_killed_again_and_again_leaves_no_gap() {
    lab::test(|node| {
        for terminal in [false, true] {
            let io = Io { stdin: !terminal, terminal, ..unread() };
            let task = node
                .draft(Spec::new(if terminal { &["seq", "100000"] } else { &["cat"] }))
                .io(io)
                .launch();
            let (shim, mut reader) = (task.shim_pid(), open_without_reading(&task.streams.stdout));
            let text: String = (1..=100_000).map(|number| format!("{number}\n")).collect();
            let expected = if terminal { text.replace('\n', "\r\n") } else { text.clone() };
            let (mut seen, mut killed) = (Vec::new(), 0);
            thread::scope(|scope| {
                scope.spawn(|| (!terminal).then(|| task.streams.stdin.write(&text)));
                wait_until("all has come", || {
                    let is_due = seen.len() > killed * 50_000;
                    for copier in procs::copiers(shim).into_iter().filter(|_| is_due) {
                        killed += usize::from(kill(Pid::from_raw(copier), SIGKILL).is_ok());
                    }
                    let _ = (&mut reader).take(20_000).read_to_end(&mut seen);
                    seen.len() >= expected.len()
                });
            });
            assert!(seen == expected.as_bytes() && killed > 3, "{killed} kills");
        }
    });
}

#[test]
fn a_pipe_that_the_process_has_enlarged_is_passed_on_whole() {
    lab::test(|node| {
        let task = node.draft(Spec::new(&["payload", "fill-stdout"])).io(unread()).launch();
        let mut reader = open_without_reading(&task.streams.stdout);
        task.wait().and(task.delete()).unwrap();
        assert_eq!(reader.read_to_end(&mut Vec::new()).unwrap(), 512 << 10);
    });
}

#[test]
fn a_full_log_disk_stops_neither_the_task_nor_later_lines() {
    lab::test(|node| {
        let disk = Mounted::new(node, "-t tmpfs -o size=64k tmpfs");
        let (log, filler) = (disk.0.join("log"), disk.0.join("filler"));
        fs::write(&filler, [0; 64 << 10]).unwrap();
        let io = Io { uri: Some(format!("file://{}", log.display())), ..Io::default() };
        let script = "seq 500000; touch /tmp/done; while :; do echo later; usleep 1000; done";
        let task = node.draft(Spec::shell(script)).io(io).launch();
        task.output("until [ -e /tmp/done ]; do usleep 1000; done");
        fs::remove_file(filler).unwrap();
        wait_until("lines are written again", || {
            fs::read_to_string(&log).unwrap().contains("later")
        });
    });
}

#[test]
fn a_pod_whose_log_disk_is_full_is_removed() {
    lab::test(|node| {
        node.await_cri();
        let disk = Mounted::new(node, "-t tmpfs -o size=64k tmpfs");
        let pod = node
            .try_pod("rust", |config| config.log_directory = disk.0.display().to_string())
            .unwrap();
        pod.run("seq 20000; exec payload pause");
        node.wait_for_log("no space left");
        pod.remove().unwrap();
    });
}

#[test]
fn a_logger_that_quits_costs_the_task_only_its_output() {
    lab::test(|node| {
        let uri = format!(
            "binary://{}?log-to={}&quit",
            lab::program("payload").display(),
            node.scratch().display()
        );
        let task = node
            .draft(Spec::new(&["seq", "500000"]))
            .io(Io { uri: Some(uri), ..Io::default() })
            .launch();
        assert_eq!(task.wait().unwrap(), 0);
    });
}

#[test]
fn a_shim_whose_own_log_is_full_or_unread_carries_on_and_stays_idle() {
    lab::test(|node| {
        let bundle = node.write_bundle(node.draft(Spec::idle()));
        nix::unistd::mkfifo(&bundle.file("log"), nix::sys::stat::Mode::S_IRWXU).unwrap();
        let address = bundle.command(&["-debug", "start"], b"").stdout;
        let shim = lab::direct::Shim::connect(str::from_utf8(&address).unwrap());
        shim.launch(&bundle);
        // Each is logged, and together they are several times what the fifo holds.
        for _ in 0..3000 {
            ask!(shim, "State", StateRequest { id: &bundle.id }).unwrap();
        }
        procs::await_idle(shim.pid());
        shim.remove(&bundle.id);
    });
}
