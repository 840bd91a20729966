//! What static pods are made of, and a witness to the directories that get made for them.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::thread;

use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};

/// Serves a `staticPodURL` on the loopback, until the test's process ends.
pub struct PodServer {
    pub url: String,
    reply: Arc<Mutex<String>>,
}

impl PodServer {
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let reply = Arc::<Mutex<String>>::default();
        let shared = reply.clone();
        thread::spawn(move || {
            let mut unanswered = Vec::new();
            for mut client in listener.incoming().flatten() {
                BufReader::new(&client).lines().map_while(Result::ok).find(String::is_empty);
                match &*shared.lock().unwrap() {
                    reply if reply.is_empty() => unanswered.push(client),
                    reply => drop(client.write_all(reply.as_bytes())),
                }
            }
        });
        Self { url, reply }
    }

    /// In one chunk. Until this is called, no request is answered.
    pub fn answer(&self, status: u32, body: &str) {
        let head =
            format!("HTTP/1.1 {status} -\r\nConnection: close\r\nTransfer-Encoding: chunked");
        *self.reply.lock().unwrap() =
            format!("{head}\r\n\r\n{:x}\r\n{body}\r\n0\r\n\r\n", body.len());
    }
}

/// Sees each directory that is made in another, however short its life.
pub struct MkdirWatch(Inotify);

impl MkdirWatch {
    pub fn new(parent: &Path) -> Self {
        let watch = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC).unwrap();
        watch.add_watch(parent, AddWatchFlags::IN_CREATE).unwrap();
        Self(watch)
    }

    /// Their names, sorted, since the last call.
    pub fn made(&self) -> Vec<String> {
        let events = std::iter::from_fn(|| self.0.read_events().ok()).flatten();
        let directories = events.filter(|event| event.mask.contains(AddWatchFlags::IN_ISDIR));
        let mut names: Vec<_> =
            directories.map(|it| it.name.unwrap().into_string().unwrap()).collect();
        names.sort();
        names
    }
}
