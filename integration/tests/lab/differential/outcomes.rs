//! Calls and inputs with one right outcome, which runc is held to as well.

use std::fs;

use lab::streams::Io;
use lab::task::Draft;
use lab::{Node, Spec, Value, json, shell};
use nix::sys::signal::SIGKILL;

use super::with_runc;

struct Runtime<'a> {
    node: &'a Node,
    is_stock: bool,
}

impl<'a> Runtime<'a> {
    fn draft(&self, spec: Spec) -> Draft<'a> {
        let draft = self.node.draft(spec);
        if self.is_stock { draft.stock() } else { draft }
    }

    #[track_caller]
    fn output(&self, spec: Spec) -> String {
        self.draft(spec).launch().finish().success()
    }
}

fn under_each(body: impl Fn(&Runtime)) {
    with_runc(|node| {
        for is_stock in [true, false] {
            println!("under {}", if is_stock { "runc" } else { "our shim" });
            body(&Runtime { node, is_stock });
        }
    });
}

fn host_hook(script: &str) -> Value {
    json!({"path": "/usr/bin/sh", "args": ["sh", "-ec", script], "env": ["PATH=/usr/bin:/bin"]})
}

fn denying(names: &[&str]) -> Value {
    let rule = json!({"names": names, "action": "SCMP_ACT_ERRNO"});
    json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [rule]})
}

#[test]
fn paths_are_taken_as_people_write_them() {
    under_each(|runtime| {
        let volume = runtime.node.scratch();
        let file = volume.join("f");
        fs::write(&file, "text\n").unwrap();
        let device = json!({"path": "dev/mine", "type": "c", "major": 1, "minor": 5});
        let spec =
            Spec::shell("cat /etc/group /etc/three /etc/four /v/f; pwd; stat -c %T /dev/mine")
                .bind(&volume, "/v", "rbind ro")
                .push("linux.devices", device)
                .set("process.cwd", "/proc/self/cwd");
        let targets = ["/etc/group/", "/etc/three/", "/etc/four/.", "/v/missing/../f"];
        let spec = targets.iter().fold(spec, |spec, target| spec.bind(&file, target, "bind"));
        assert_eq!(runtime.output(spec), "text\n".repeat(4) + "/\n5\n");
    });
}

#[test]
fn a_mount_may_build_on_earlier_ones_and_have_long_options() {
    under_each(|runtime| {
        let scratch = runtime.node.scratch();
        let deep = scratch.join("x".repeat(200)).join("y".repeat(200));
        shell(&format!("mkdir -p {deep:?}; cd {deep:?}; mkdir a b upper work; touch a/1 b/2"));
        let deep = deep.display();
        let layers =
            format!("lowerdir={deep}/a:{deep}/b upperdir={deep}/upper workdir={deep}/work");
        let spec = Spec::shell("touch /again/3; ls /merged")
            .mount("overlay", "/merged", &layers)
            .bind("rootfs/merged", "/again", "bind");
        assert_eq!(runtime.output(spec), "1\n2\n3\n");
    });
}

#[test]
fn a_hook_can_put_another_tree_in_the_roots_place() {
    under_each(|runtime| {
        let tree = runtime.node.scratch();
        let image = runtime.node.tree();
        shell(&format!(
            "cp -a {image:?}/. {tree:?}; cd {tree:?}; mkdir proc dev; echo other >mark"
        ));
        let script = format!(
            "root=$(pwd); mount --bind {tree:?} {tree:?}; for it in proc dev; do \
             mount --rbind $it {tree:?}/$it; done; mount --rbind {tree:?} $root"
        );
        let spec = Spec::new(&["cat", "/mark"]).push("hooks.createContainer", host_hook(&script));
        assert_eq!(runtime.output(spec), "other\n");
    });
}

#[test]
fn hooks_in_the_container_are_told_its_own_pid_and_have_its_environment() {
    under_each(|runtime| {
        let keep = |file| format!("grep -o '\"pid\":[0-9]*' >{file}");
        let script = keep("/started") + "; echo $WORD >>/started";
        let spec = Spec::new(&["cat", "/created", "/started"])
            .push("process.env", "WORD=inherited")
            .push("hooks.createContainer", host_hook(&keep("created")))
            .push("hooks.startContainer", json!({"path": "/bin/sh", "args": ["sh", "-c", script]}));
        assert_eq!(runtime.output(spec), "\"pid\":1\n\"pid\":1\ninherited\n");
    });
}

#[test]
fn a_profile_need_not_allow_what_only_our_set_up_uses() {
    const OURS: &[&str] = &[
        "setresuid",
        "setresgid",
        "personality",
        "fsopen",
        "fsmount",
        "move_mount",
        "open_tree",
        "mount_setattr",
        "clone3",
        "pidfd_open",
        "sendmsg",
        "recvmsg",
        "poll",
        "ppoll",
        "setsid",
    ];
    under_each(|runtime| {
        for no_new_privileges in [false, true] {
            let also: &[_] = if no_new_privileges { &["capset", "read"] } else { &[] };
            let spec = Spec::idle()
                .set("linux.seccomp", denying(&[OURS, also].concat()))
                .set("process.user", json!({"uid": 1000, "gid": 1000}))
                .set("process.noNewPrivileges", no_new_privileges);
            let task =
                runtime.draft(spec.clone().set("process.args", json!(["sleep", "1000"]))).launch();
            assert_eq!(task.output("echo exec"), "exec\n");
        }
    });
}

#[test]
fn a_denied_call_can_kill_or_trap() {
    under_each(|runtime| {
        for action in ["KILL", "KILL_PROCESS", "TRAP"] {
            let mut profile = denying(&["chroot"]);
            profile["syscalls"][0]["action"] = format!("SCMP_ACT_{action}").into();
            let spec = Spec::shell("chroot / true; echo $?").set("linux.seccomp", profile);
            assert_eq!(runtime.output(spec), format!("{}\n", 128 + libc::SIGSYS), "{action}");
        }
    });
}

#[test]
fn an_exec_takes_from_init_only_what_runc_gives_it() {
    under_each(|runtime| {
        let spec = Spec::idle()
            .set("process.noNewPrivileges", true)
            .set("process.user.umask", 0o27)
            .set("process.oomScoreAdj", 300);
        // It has not been started.
        let task = runtime.draft(spec).create().unwrap();
        let script = "grep -E 'NoNew|CapEff' /proc/self/status; umask; cat /proc/self/oom_score_adj; \
            ionice -p $$";
        let kill = ["CAP_KILL"];
        let process = json!({
            "args": ["/bin/sh", "-c", script], "cwd": "/", "env": ["PATH=/bin"],
            "user": {"umask": 0o77}, "oomScoreAdj": 400, "ioPriority": {"class": "IOPRIO_CLASS_BE", "priority": 3},
            "capabilities": {"bounding": kill, "permitted": kill, "effective": kill},
        });
        assert_eq!(
            task.try_exec(process, Io::default()).unwrap().finish().success(),
            "CapEff:\t0000000000000020\nNoNewPrivs:\t0\n0027\n300\nbest-effort: prio 3\n"
        );
    });
}

#[test]
fn an_exec_without_output_needs_nothing_of_the_containers_dev() {
    under_each(|runtime| {
        for damage in ["rm /dev/null; touch /dev/null", "mount -t tmpfs tmpfs /dev"] {
            let spec = Spec::shell(&format!("{damage}; exec payload pause"));
            let task = runtime.draft(spec.add_capability("SYS_ADMIN")).launch();
            task.streams.stdout.wait_for("waiting");
            let process = task.spec.exec(&["sh", "-c", "echo lost; exit 7"]);
            let exec =
                task.try_exec(process, Io { uri: Some(String::new()), ..Io::default() }).unwrap();
            assert_eq!(exec.wait().unwrap(), 7, "{damage}");
        }
    });
}

#[test]
fn odd_calls_succeed() {
    under_each(|runtime| {
        let task = runtime.draft(Spec::idle()).launch();
        let pid_file = runtime.node.bundle(task.id()).join("init.pid");
        assert_eq!(fs::read_to_string(pid_file).unwrap(), task.pid().to_string());

        let namesake = task.add_exec(task.id(), task.spec.exec(&["false"]), Io::default()).unwrap();
        assert_eq!(namesake.start().and_then(|_| namesake.wait()).unwrap(), 1);
        drop(namesake);

        let pages = json!([{"pageSize": "16KB", "limit": 0}]);
        task.update(json!({"hugepageLimits": pages, "network": {"classID": 7}})).unwrap();

        task.kill(SIGKILL).and_then(|()| task.wait()).unwrap();
        task.signal(SIGKILL as u32, true).unwrap();
    });
}

#[test]
fn a_scopes_name_is_a_directorys_where_no_systemd_runs() {
    under_each(|runtime| {
        if std::path::Path::new("/run/systemd/system").exists() {
            return;
        }
        let spec = Spec::shell("grep -c '/a.slice:prefix:name$' /proc/self/cgroup");
        assert_ne!(runtime.output(spec.set("linux.cgroupsPath", "a.slice:prefix:name")), "0\n");
    });
}

#[test]
fn a_directory_or_program_that_only_a_capability_opens_can_be_used() {
    under_each(|runtime| {
        let spec = Spec::new(&["/private/echo", "ran"]).set("process.cwd", "/private");
        let draft = runtime.draft(spec);
        shell(&format!(
            "cd {:?}; mkdir private; cp {:?}/bin/busybox private/echo; chown -R 7:7 private; chmod -R 700 private",
            draft.upper,
            runtime.node.tree()
        ));
        assert_eq!(draft.launch().finish().success(), "ran\n");
    });
}
