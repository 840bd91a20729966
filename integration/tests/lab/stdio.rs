use std::fs;

use lab::streams::Io;
use lab::task::Status;
use lab::{Node, Spec, assert_contains, json, wait_until};

fn with_stdin() -> Io {
    Io { stdin: true, ..Io::default() }
}

fn terminal() -> Io {
    Io { stdin: true, terminal: true, ..Io::default() }
}

fn to(uri: String) -> Io {
    Io { uri: Some(uri), ..Io::default() }
}

fn numbers(last: u32) -> String {
    (1..=last).map(|number| format!("{number}\n")).collect()
}

fn logger(node: &Node, scheme: &str, mode: &str) -> (Io, std::path::PathBuf) {
    let directory = node.scratch().join("two words");
    fs::create_dir(&directory).unwrap();
    let escaped = directory.display().to_string().replace(' ', "%20");
    (
        to(format!(
            "{scheme}://{}/bin/payload?log-to={escaped}&mode={mode}",
            node.tree().display()
        )),
        directory,
    )
}

#[test]
fn much_output_arrives_whole_and_in_order_on_each_stream() {
    lab::test(|node| {
        let output = node.launch(Spec::shell("seq 300000; seq 200000 >&2")).finish();
        assert!(output.stdout == numbers(300_000) && output.stderr == numbers(200_000));
    });
}

#[test]
fn input_ends_with_close_io_and_not_when_a_client_leaves() {
    lab::test(|node| {
        let task = node.draft(Spec::new(&["cat"])).io(with_stdin()).launch();
        task.streams.stdin.write("first\n");
        task.streams.stdout.wait_for("first");
        task.streams.stdin.write(numbers(100_000));
        assert_eq!(task.status(), Status::Running);
        task.close_stdin().unwrap();
        assert!(task.finish().success() == "first\n".to_owned() + &numbers(100_000));
        task.close_stdin().unwrap();
    });
}

#[test]
fn an_exec_takes_close_io_before_it_starts() {
    lab::test(|node| {
        let task = node.launch(Spec::idle());
        let exec = task.add_exec("cat", task.spec.exec(&["wc", "-c"]), with_stdin()).unwrap();
        exec.close_stdin().unwrap();
        exec.start().unwrap();
        assert_eq!(exec.finish().success().trim(), "0");
    });
}

#[test]
fn a_reader_that_comes_after_the_exit_gets_everything() {
    lab::test(|node| {
        let task =
            node.draft(Spec::shell("seq 20000")).io(Io { unread: true, ..Io::default() }).launch();
        assert_eq!(task.wait().unwrap(), 0);
        task.streams.stdout.read();
        task.streams.stderr.read();
        assert!(task.finish().success() == numbers(20_000));
    });
}

#[test]
fn a_stream_that_is_not_connected_is_the_containers_dev_null() {
    lab::test(|node| {
        let task = node.draft(Spec::idle()).io(to(String::new())).launch();
        let inodes = task.output(
            "stat -Lc %d:%i /proc/1/fd/0 /proc/1/fd/1 /proc/1/fd/2 /proc/self/fd/0 /dev/null",
        );
        let inodes: Vec<_> = inodes.lines().collect();
        assert_eq!(inodes, [inodes[4]; 5]);
    });
}

#[test]
fn a_user_can_reopen_the_streams() {
    lab::test(|node| {
        let spec = Spec::shell("echo again >/dev/stdout")
            .set("process.user", json!({"uid": 1000, "gid": 1000}));
        assert_eq!(node.output(spec), "again\n");
    });
}

#[test]
fn a_terminal_is_the_containers_own_and_follows_resizes() {
    lab::test(|node| {
        let script = "tty; stat -c %t /dev/console; stty size; read line; stty size; echo got $line >/dev/tty";
        let spec =
            Spec::shell(script).set("process.consoleSize", json!({"height": 10, "width": 20}));
        let task = node.draft(spec).io(terminal()).launch();
        task.streams.stdout.wait_for("10 20");

        let exec = task
            .try_exec(task.spec.exec(&["sh", "-c", "read line; tty; stty size"]), terminal())
            .unwrap();
        exec.resize(5, 6).unwrap();
        exec.streams.stdin.write("\n");
        assert_eq!(exec.finish().success(), "\r\n/dev/pts/1\r\n5 6\r\n");

        task.resize(30, 100).unwrap();
        task.streams.stdin.write("this\n");
        assert_eq!(
            task.finish().success(),
            "/dev/pts/0\r\n88\r\n10 20\r\nthis\r\n30 100\r\ngot this\r\n"
        );
    });
}

#[test]
fn the_end_of_a_terminals_input_hangs_it_up() {
    lab::test(|node| {
        let task = node.launch(Spec::idle());
        let exec = task.try_exec(task.spec.exec(&["sleep", "1000"]), terminal()).unwrap();
        exec.close_stdin().unwrap();
        assert_eq!(exec.finish().status, 129);
    });
}

#[test]
fn each_stream_waits_for_its_own_late_reader() {
    lab::test(|node| {
        let task =
            node.draft(Spec::new(&["echo", "hello"])).io(Io { unread: true, ..Io::default() });
        let task = task.create().unwrap();
        task.start().and(task.wait()).unwrap();
        task.streams.stderr.read();
        task.streams.stderr.all();
        task.streams.stdout.read();
        assert_eq!(task.streams.stdout.all(), "hello\n");
    });
}

#[test]
fn a_terminal_can_be_closed_and_opened_again() {
    lab::test(|node| {
        let script =
            "exec <&- >&- 2>&-; touch /tmp/closed; until [ -e /tmp/go ]; do usleep 1000; done
            echo back >/dev/console";
        let task = node.draft(Spec::shell(script)).io(terminal()).launch();
        task.output("until [ -e /tmp/closed ]; do usleep 1000; done");
        let _go = task.exec("touch /tmp/go");
        assert_eq!(task.finish().success(), "back\r\n");
    });
}

#[test]
fn a_terminal_loses_none_of_its_last_output() {
    lab::test(|node| {
        let task = node.draft(Spec::shell("seq 50000")).io(terminal()).launch();
        assert!(task.finish().success() == numbers(50_000).replace('\n', "\r\n"));
    });
}

#[test]
fn a_file_gets_both_streams_appended() {
    lab::test(|node| {
        let path = node.scratch().join("new/dir/out log");
        for _ in 0..2 {
            let uri = format!("file://{}", path.display()).replace(' ', "%20");
            let task = node.draft(Spec::shell("echo out; echo err >&2")).io(to(uri)).launch();
            assert_eq!(task.wait().and(task.delete()).unwrap(), 0);
        }
        let text = fs::read_to_string(path).unwrap();
        let mut lines: Vec<_> = text.lines().collect();
        lines.sort_unstable();
        assert_eq!(lines, ["err", "err", "out", "out"]);
    });
}

#[test]
fn a_logging_program_gets_each_stream_and_only_its_two_variables() {
    lab::test(|node| {
        for (scheme, mode) in
            [("binary", "silent"), ("binary", "confirm"), ("binary-v2", "confirm")]
        {
            let (io, directory) = logger(node, scheme, mode);
            let task = node.draft(Spec::shell("seq 50000; echo err >&2")).io(io).launch();
            assert_eq!(task.wait().and(task.delete()).unwrap(), 0);
            let read = |name| fs::read_to_string(directory.join(name)).unwrap();
            assert!(read("stdout") == numbers(50_000));
            assert_eq!(read("stderr"), "err\n");
            assert_eq!(
                read("env"),
                format!("CONTAINER_ID={}\nCONTAINER_NAMESPACE=k8s.io\n", task.id())
            );
        }
    });
}

#[test]
fn a_logger_that_ignores_the_end_and_sigterm_is_killed() {
    lab::test(|node| {
        let (io, directory) = logger(node, "binary", "stubborn");
        let task = node.draft(Spec::shell("echo out")).io(io).launch();
        wait_until("it has logged", || {
            fs::read(directory.join("stdout")).is_ok_and(|text| text == b"out\n")
        });
        assert_eq!(task.wait().and(task.delete()).unwrap(), 0);
    });
}

#[test]
fn an_unusable_destination_is_named() {
    lab::test(|node| {
        for (io, cause) in [
            (logger(node, "binary-v2", "silent").0, "closed its readiness pipe without confirming"),
            (
                to("binary:///no/logger".into()),
                "\"binary:///no/logger\": run the logger: no such file or directory",
            ),
            (to("file:///proc/version/log".into()), "open stdout \"file:///proc/version/log\""),
            (to("/no/fifo".into()), "open stdout \"/no/fifo\": no such file or directory"),
            (to("ttrpc+unix:///x".into()), "the scheme \"ttrpc+unix\" is not supported"),
        ] {
            assert_contains(node.draft(Spec::idle()).io(io).refusal(), cause);
        }
    });
}
