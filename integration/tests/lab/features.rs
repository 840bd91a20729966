//! What the comparison with runc cannot see from inside one container.

use std::fs;
use std::io::IoSliceMut;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixListener;

use containerd_shim_protos::shim::oci::Options;
use lab::cri::api;
use lab::{Spec, Value, assert_contains, json, procs, shell};
use nix::sys::socket::{ControlMessageOwned, MsgFlags, recvmsg};

#[test]
fn mounts_propagate_in_the_directions_asked_for() {
    lab::test(|node| {
        for (word, expected) in
            [("rprivate", [false, false]), ("rslave", [true, false]), ("rshared", [true, true])]
        {
            let volume = node.scratch();
            let spec = Spec::idle().add_capability("SYS_ADMIN").bind(
                &volume,
                "/data",
                &format!("rbind {word}"),
            );
            let task =
                node.launch(spec.set("linux.rootfsPropagation", word.replace("rprivate", "")));
            shell(&format!("cd {volume:?}; mkdir in out; mount -t tmpfs tmpfs in; touch in/file"));
            let seen_inside =
                task.output("cd /data; mount -t tmpfs tmpfs out; touch out/file; ls in");
            assert_eq!(
                [seen_inside == "file\n", volume.join("out/file").exists()],
                expected,
                "{word}"
            );
            shell(&format!("cd {volume:?}; umount in; ! mountpoint -q out || umount out"));
        }
    });
}

#[test]
fn a_seccomp_agent_gets_the_listener_of_init_and_of_each_exec() {
    lab::test(|node| {
        let socket = node.scratch().join("agent");
        let agent = UnixListener::bind(&socket).unwrap();
        let profile = json!({"defaultAction": "SCMP_ACT_ALLOW", "listenerPath": socket, "listenerMetadata": "hello",
            "syscalls": [{"names": ["chroot", "sendmsg"], "action": "SCMP_ACT_NOTIFY"}]});
        let task =
            node.launch(Spec::idle().set("linux.seccomp", profile).set("annotations.team", "blue"));
        // The second is built from what the shim has kept of the first's plan.
        let execs =
            [(); 2].map(|()| task.exec(&format!("exec payload syscall {}", libc::SYS_chroot)));
        for pid in [task.pid(), execs[0].pid(), execs[1].pid()] {
            let (connection, _) = agent.accept().unwrap();
            let (mut bytes, mut control) = ([0; 4096], nix::cmsg_space!(RawFd));
            let mut parts = [IoSliceMut::new(&mut bytes)];
            let received = recvmsg::<()>(
                connection.as_raw_fd(),
                &mut parts,
                Some(&mut control),
                MsgFlags::empty(),
            )
            .unwrap();
            let Some(ControlMessageOwned::ScmRights(fds)) = received.cmsgs().unwrap().next() else {
                panic!("no descriptor")
            };
            let length = received.bytes;
            let message: Value = serde_json::from_slice(&bytes[..length]).unwrap();
            assert_eq!(
                json!([
                    message["pid"],
                    message["metadata"],
                    message["fds"],
                    message["state"]["id"],
                    message["state"]["annotations"]["team"]
                ]),
                json!([pid, "hello", ["seccompFd"], task.id(), "blue"])
            );
            assert_eq!(
                fs::read_link(format!("/proc/self/fd/{}", fds[0])).unwrap().to_str(),
                Some("anon_inode:seccomp notify")
            );
            nix::unistd::close(fds[0]).unwrap();
        }
        // This is the kernel's answer for an agent that has left.
        for exec in execs {
            assert_eq!(exec.finish().success(), "ENOSYS\n");
        }
    });
}

#[test]
fn a_network_device_moves_in_with_its_address_under_its_new_name() {
    lab::test(|node| {
        shell("ip link add lent type veth peer name kept; ip address add 10.9.8.7/24 dev lent");
        let task =
            node.launch(Spec::idle().set("linux.netDevices", json!({"lent": {"name": "net7"}})));
        let shown = task.output("ip address show net7");
        assert_contains(&shown, "10.9.8.7/24");
        assert_contains(&shown, ",UP");
        assert!(!shell("ip link").contains(": lent@"));
        shell("ip link delete kept");
        assert_contains(
            node.refusal(Spec::idle().set("linux.netDevices", json!({"lent": {}}))),
            "\"lent\"",
        );
    });
}

#[test]
fn the_shim_takes_its_cgroup_and_an_oom_score_just_above_containerds() {
    lab::test(|node| {
        let home = if node.is_cgroup_v2() {
            "/sys/fs/cgroup/shims"
        } else {
            "/sys/fs/cgroup/memory/shims"
        };
        let options = Options { shim_cgroup: "/shims".into(), ..Options::default() };
        let draft = || node.draft(Spec::idle()).with(|draft| draft.options = Some(options.clone()));
        assert_contains(draft().refusal(), "ShimCgroup \"/shims\": no such cgroup");

        fs::create_dir(home).unwrap();
        let task = draft().launch();
        let shim = task.shim_pid();
        procs::await_helpers(shim, task.pid());
        assert_eq!(
            shell(&format!("cat {home}/cgroup.procs")),
            format!("{}\n{shim}\n{}\n", procs::keeper_of(shim).unwrap(), procs::copiers(shim)[0])
        );
        let score =
            |pid| shell(&format!("cat /proc/{pid}/oom_score_adj")).trim().parse::<i32>().unwrap();
        assert_eq!(score(shim), score(node.containerd_pid().unwrap()) + 1);
        drop(task);
        lab::wait_until("the cgroup is empty", || fs::remove_dir(home).is_ok());
    });
}

#[test]
fn a_pod_with_a_user_namespace_owns_its_image_and_volumes() {
    lab::test(|node| {
        node.await_cri();
        let ((pod, map), volume) = (node.mapped_pod("rust-path"), node.scratch());
        let container = pod.run_with(&["payload", "pause"], |config| {
            config.mounts.push(api::Mount {
                container_path: "/data".into(),
                host_path: volume.display().to_string(),
                uid_mappings: map.clone(),
                gid_mappings: map.clone(),
                ..Default::default()
            });
        });
        assert_eq!(
            container
                .output("touch /data/new /new >/dev/stdout; stat -c %u /bin/payload /data/new"),
            "0\n0\n"
        );
        assert_eq!(shell(&format!("stat -c %u {volume:?}/new")), "0\n");
        assert_contains(procs::status(container.pid(), "Uid"), "200000");
    });
}

#[test]
fn a_label_that_the_host_cannot_enforce_is_refused() {
    lab::test(|node| {
        for field in ["process.selinuxLabel", "linux.mountLabel"] {
            let refusal = node.refusal(Spec::idle().set(field, "system_u:system_r:container_t:s0"));
            assert_contains(refusal, format!("{field} is set, but SELinux is not enabled"));
        }
        assert_contains(
            node.refusal(Spec::idle().set("process.apparmorProfile", "absent")),
            "AppArmor",
        );
    });
}
