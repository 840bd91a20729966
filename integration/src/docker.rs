//! A real dockerd on a [`Node`], with the `daemon.json` that `docs/docker.md` shows.

use std::cell::RefCell;
use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::{env, thread};

use nix::sys::signal::{SIGKILL, SIGTERM, Signal};

use crate::node::SOCKET;
use crate::task::Output;
use crate::{IMAGE, Node, Value, image, procs, run, shell, shipped, sysctls, wait_until};

pub struct Docker<'a> {
    pub node: &'a Node,
    /// The unpacked packages.
    packages: PathBuf,
    home: PathBuf,
    flags: &'a [&'a str],
    daemon: RefCell<Option<Child>>,
}

/// Runs a test with a dockerd that has [`IMAGE`], and then removes every container.
pub fn test(body: impl FnOnce(&Docker)) {
    test_with(&[], body);
}

/// The same with further flags for dockerd. The user `daemon` has the subordinate ids from 100000.
pub fn test_with(flags: &[&str], body: impl FnOnce(&Docker)) {
    let Some(packages) = env::var_os("LAB_DOCKER") else {
        return crate::cannot_run("it needs Docker, which the suite `docker` fetches");
    };
    if env::var_os("LAB_RUNC").is_none() {
        return crate::cannot_run("dockerd needs runc, which micromamba fetches");
    }
    if env::var_os("LAB_ISOLATED").is_some() {
        sysctls::cover();
    }
    crate::test(|node| {
        let docker = Docker {
            node,
            packages: packages.into(),
            home: node.scratch(),
            flags,
            daemon: None.into(),
        };
        fs::write(docker.home.join("daemon.json"), documented_settings()).unwrap();
        shell("echo daemon:100000:65536 | tee /etc/subuid /etc/subgid");
        docker.start_daemon();
        let archive = image::archive(&node.tree(), &node.scratch(), IMAGE);
        run(docker.command(&["load", "--input"]).arg(archive));
        body(&docker);
        for id in docker.output(&["ps", "--all", "--quiet"]).lines() {
            docker.output(&["rm", "--force", id]);
        }
        docker.stop_daemon(SIGTERM);
    });
}

fn documented_settings() -> String {
    let page = fs::read_to_string(shipped("docs/docker.md")).unwrap();
    let (_, rest) = page.split_once("```json\n").expect("the page shows daemon.json");
    rest.split_once("```").unwrap().0.to_owned()
}

impl Docker<'_> {
    /// The client, which knows of no daemon but this one.
    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = Command::new(self.packages.join("docker-cli/usr/bin/docker"));
        command.env_clear().env("HOME", &self.home).env("DOCKER_HOST", self.address());
        command.args(args).stdin(Stdio::null());
        command
    }

    #[track_caller]
    pub fn output(&self, args: &[&str]) -> String {
        run(&mut self.command(args))
    }

    /// For a command that may fail.
    pub fn outcome(&self, args: &[&str]) -> Output {
        let done = self.command(args).output().unwrap();
        let [stdout, stderr] =
            [done.stdout, done.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        Output { status: done.status.code().unwrap().cast_unsigned(), stdout, stderr }
    }

    /// Runs a shell script in a new container, to its end.
    pub fn run(&self, flags: &[&str], script: &str) -> Output {
        self.outcome(&[&["run", "--rm"], flags, &[IMAGE, "sh", "-c", script]].concat())
    }

    /// Starts a shell script in a new container, and returns that container's id.
    #[track_caller]
    pub fn launch(&self, flags: &[&str], script: &str) -> String {
        let args = [&["run", "--detach"], flags, &[IMAGE, "sh", "-c", script]].concat();
        self.output(&args).trim().to_owned()
    }

    /// Runs a shell script that must succeed in a running container.
    #[track_caller]
    pub fn exec(&self, id: &str, script: &str) -> String {
        self.output(&["exec", id, "sh", "-c", script])
    }

    /// `State`, from `docker inspect`.
    #[track_caller]
    pub fn state(&self, id: &str) -> Value {
        self.output(&["inspect", "--format", "{{json .State}}", id]).parse().unwrap()
    }

    #[track_caller]
    pub fn wait_for_log(&self, id: &str, text: &str) {
        wait_until(&format!("the log has {text:?}"), || self.output(&["logs", id]).contains(text));
    }

    pub fn start_daemon(&self) {
        let log = File::options().create(true).append(true).open(self.home.join("log")).unwrap();
        let programs = self.packages.join("docker.io/usr/sbin");
        // Nothing of the machine's, so it can load no module. containerd's PATH still has no runc.
        let path = env::join_paths([&programs, self.node.setup.runc.as_ref().unwrap()]);
        let mut command = Command::new(programs.join("dockerd"));
        command.args([
            "--config-file=daemon.json",
            "--containerd",
            SOCKET,
            "--host",
            &self.address(),
        ]);
        command.arg("--data-root").arg(self.home.join("data"));
        command.args(["--iptables=false", "--ip6tables=false"]).args(self.flags);
        command.env_clear().env("PATH", path.unwrap()).current_dir(&self.home).process_group(0);
        let child = command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(log).spawn();
        self.daemon.replace(Some(child.unwrap()));
        wait_until("dockerd answers", || {
            let ended = self.daemon.borrow_mut().as_mut().unwrap().try_wait().unwrap();
            assert_eq!(ended, None, "dockerd has ended");
            self.outcome(&["version"]).status == 0
        });
    }

    pub fn stop_daemon(&self, signal: Signal) {
        if let Some(mut child) = self.daemon.take()
            && child.try_wait().unwrap().is_none()
        {
            procs::kill(child.id().cast_signed(), signal);
            child.wait().unwrap();
        }
    }

    fn address(&self) -> String {
        format!("unix://{}/socket", self.home.display())
    }
}

impl Drop for Docker<'_> {
    fn drop(&mut self) {
        if thread::panicking() {
            let log = fs::read_to_string(self.home.join("log")).unwrap_or_default();
            let notable: Vec<_> = log.lines().filter(|line| !line.contains("level=info")).collect();
            let last = &notable[notable.len().saturating_sub(8)..];
            eprintln!("dockerd's log ends:\n{}", last.join("\n"));
        }
        self.stop_daemon(SIGKILL);
    }
}
