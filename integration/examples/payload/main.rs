//! What runs inside test containers when busybox will not do.

mod report;
#[allow(unsafe_code)]
mod sys;

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::net::UnixStream;

use nix::fcntl::{FcntlArg, SpliceFFlags, fcntl, splice};
use nix::sys::signal::{SigSet, Signal};

fn main() {
    let args: Vec<String> = std::env::args().skip(1).collect();
    match args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["pause"] => pause(),
        ["witness"] => witness(),
        ["leave-main-thread"] => {
            std::thread::spawn(pause);
            sys::try_syscall(libc::SYS_exit, &[]);
        }
        ["allocate"] => allocate(),
        ["write", size, count] => {
            let block = vec![b'\n'; size.parse().unwrap()];
            (0..count.parse().unwrap())
                .for_each(|_| _ = nix::unistd::write(io::stdout(), &block).unwrap());
        }
        ["lock-stdout", ref how @ ..] => lock_stdout(how == ["silently"]),
        ["lock-stdin"] => lock_stdin(),
        ["fill-stdout"] => {
            fcntl(io::stdout(), FcntlArg::F_SETPIPE_SZ(512 << 10)).unwrap();
            io::stdout().write_all(&vec![b'\n'; 512 << 10]).unwrap();
        }
        ["report", ref paths @ ..] => println!("{:#}", report::gather(paths)),
        ["syscall", ref numbers @ ..] => {
            let numbers: Vec<_> = numbers.iter().map(|number| number.parse().unwrap()).collect();
            println!("{}", sys::try_syscall(numbers[0], &numbers[1..]));
        }
        ["log-to", path, ref rest @ ..] => logger(path, rest),
        _ => panic!("unknown command {args:?}"),
    }
}

fn pause() {
    let signals = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT]);
    signals.thread_block().unwrap();
    println!("waiting");
    while signals.wait().is_err() {}
}

/// Tells of every signal that it can catch.
fn witness() {
    SigSet::all().thread_block().unwrap();
    println!("waiting");
    loop {
        if let Ok(signal) = SigSet::all().wait() {
            println!("got {signal}");
        }
    }
}

fn allocate() {
    loop {
        std::hint::black_box(vec![1_u8; 1 << 20]).leak();
    }
}

/// After SIGTERM. A splice keeps its pipe locked while it waits, here for a socket's peer.
fn lock_stdout(is_silent: bool) {
    let (socket, _silent) = UnixStream::pair().unwrap();
    pause();
    if !is_silent {
        println!("last words");
    }
    splice(&socket, None, io::stdout(), None, 1, SpliceFFlags::empty()).unwrap();
}

/// Once there is input.
fn lock_stdin() {
    let (mut socket, _deaf) = UnixStream::pair().unwrap();
    socket.set_nonblocking(true).unwrap();
    while socket.write(&[0; 4096]).is_ok() {}
    socket.set_nonblocking(false).unwrap();
    splice(io::stdin(), None, &socket, None, 1, SpliceFFlags::empty()).unwrap();
}

/// A `binary://` logger, which keeps each stream and its own environment in `directory`.
fn logger(directory: &str, rest: &[&str]) {
    let [out, err, mut ready] = sys::inherited_files();
    let env: Vec<_> = std::env::vars().map(|(name, value)| format!("{name}={value}\n")).collect();
    fs::write(format!("{directory}/env"), env.concat()).unwrap();
    if !rest.contains(&"silent") {
        ready.write_all(b"!").unwrap();
    }
    drop(ready);
    if rest.contains(&"quit") {
        return;
    }
    let stubborn = rest.contains(&"stubborn");
    if stubborn {
        SigSet::all().thread_block().unwrap();
    }
    std::thread::scope(|scope| {
        for (name, mut from) in [("stdout", out), ("stderr", err)] {
            let mut to = File::create(format!("{directory}/{name}")).unwrap();
            scope.spawn(move || io::copy(&mut from, &mut to));
        }
    });
    if stubborn {
        loop {
            std::thread::park();
        }
    }
}
