//! Readers that stall or die, and disks that fill.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::time::{Duration, Instant};

use lab::faults::Mounted;
use lab::streams::{Io, Streams};
use lab::{Spec, ask, procs, wait_until};
use nix::sys::signal::{SIGCONT, SIGKILL, SIGSTOP, SIGTERM};

fn unread() -> Io {
    Io { unread: true, ..Io::default() }
}

fn open_without_reading(fifo: &lab::streams::Fifo) -> File {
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

#[test]
fn an_exit_is_told_after_the_last_output_unless_that_takes_long() {
    lab::test(|node| {
        for _ in 0..10 {
            let mut bundle = node.write_bundle(node.draft(Spec::shell("payload pause; echo last")));
            let streams = Streams::new(node, unread());
            [_, bundle.request.stdout, _] = streams.names();
            let (shim, mut reader) =
                (bundle.start_shim(b""), open_without_reading(&streams.stdout));
            let (init, pid) = (shim.launch(&bundle), shim.pid());
            let mut seen = Vec::new();
            let mut has = |text: &str| {
                let _ = reader.read_to_end(&mut seen);
                seen.ends_with(text.as_bytes())
            };
            wait_until("it waits", || has("waiting\n"));
            procs::await_helpers(pid, init);

            // The shim then learns of both at once.
            procs::kill(pid, SIGSTOP);
            procs::kill(procs::all().iter().find(|it| it.ppid == init).unwrap().pid, SIGTERM);
            super::await_end(init);
            let start = Instant::now();
            procs::kill(pid, SIGCONT);
            ask!(shim, "Wait", WaitRequest { id: &bundle.id }).unwrap();
            assert!(has("last\n") || start.elapsed() >= Duration::from_millis(250));
            ask!(shim, "Delete", DeleteRequest { id: &bundle.id }).unwrap();
            ask!(shim, "Shutdown", ShutdownRequest {}).unwrap();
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
