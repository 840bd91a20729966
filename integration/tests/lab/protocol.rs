//! The binary's commands and the shim's socket, called directly.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::Command;

use containerd_shim_protos::api::Status;
use containerd_shim_protos::bootstrap_api::{BootstrapParams, Extension};
use containerd_shim_protos::shim::oci::Options;
use containerd_shim_protos::types::introspection::RuntimeInfo;
use lab::direct::{Code, Shim, feed};
use lab::{Spec, Value, ask, assert_contains, procs, wait_until};
use nix::sys::signal::Signal::SIGKILL;
use protobuf::Message;
use protobuf::well_known_types::any::Any;

fn runc_options(options: Options) -> Any {
    Any {
        type_url: "containerd.runc.v1.Options".into(),
        value: options.write_to_bytes().unwrap(),
        ..Any::default()
    }
}

#[test]
fn start_replies_with_a_plain_address_that_serves_both_versions() {
    lab::test(|node| {
        let bundle = node.write_bundle(node.draft(Spec::idle()));
        let mut shim = bundle.start_shim(b"");
        assert_eq!(fs::read_to_string(bundle.file("address")).unwrap(), shim.address);
        let socket = shim.address.strip_prefix("unix://").unwrap();
        assert_eq!(fs::metadata(socket).unwrap().mode() & 0o777, 0o600);

        let pid = shim.launch(&bundle);
        assert_eq!(fs::metadata("/run/containerd-shim-rust").unwrap().mode() & 0o777, 0o700);
        shim.service = "containerd.task.v3.Task";
        let connected =
            ask!(shim, "Connect", ConnectRequest { id: &bundle.id } -> ConnectResponse).unwrap();
        assert_eq!(connected.task_pid, pid as u32);
        shim.remove(&bundle.id);
        ask!(shim, "Shutdown", ShutdownRequest {}).unwrap();
        assert!(!fs::exists(socket).unwrap());
    });
}

#[test]
fn ctr_finds_a_shim_by_its_tasks_id() {
    lab::test(|node| {
        let task = node.launch(Spec::idle());
        let state = lab::run(node.ctr().args(["shim", "--id", task.id(), "state"]));
        assert_eq!(state.parse::<Value>().unwrap()["pid"], task.pid());
    });
}

#[test]
fn start_takes_the_parameters_of_containerd_2_3() {
    lab::test(|node| {
        let (bundle, sockets) = (node.write_bundle(node.draft(Spec::idle())), "/run/other-sockets");
        let params = |binary_name: &str| {
            let options =
                runc_options(Options { binary_name: binary_name.into(), ..Options::default() });
            let params = BootstrapParams {
                instance_id: bundle.id.clone(),
                namespace: "k8s.io".into(),
                socket_dir: Some(sockets.into()),
                extensions: vec![Extension { value: Some(options).into(), ..Extension::default() }],
                ..BootstrapParams::default()
            };
            params.write_to_bytes().unwrap()
        };
        let refused = bundle.command(&["start"], &params("runsc"));
        assert!(!refused.status.success());
        assert_contains(
            String::from_utf8_lossy(&refused.stderr),
            "BinaryName \"runsc\" is not supported",
        );

        let shim = bundle.start_shim(&params("runc"));
        assert!(shim.address.starts_with("unix:///run/other-sockets/"), "{}", shim.address);
        procs::kill_shim(shim.pid());
        wait_until("the shim is dead", || ask!(shim, "Connect", ConnectRequest {}).is_err());
        bundle.delete();
        assert_eq!(fs::read_dir(sockets).unwrap().count(), 0);
    });
}

#[test]
fn info_reports_the_features_and_echoes_the_options() {
    lab::test(|node| {
        let options = runc_options(Options { systemd_cgroup: true, ..Options::default() });
        let output =
            feed(Command::new(node.shim()).arg("-info"), &options.write_to_bytes().unwrap());
        let info = RuntimeInfo::parse_from_bytes(&output.stdout).unwrap();
        assert_eq!((info.name.as_str(), &*info.options), ("io.containerd.rust.v2", &options));
        let features: Value = serde_json::from_slice(&info.features.value).unwrap();
        assert!(features["mountOptions"].as_array().unwrap().contains(&"rro".into()));
        assert_eq!(features["linux"]["intelRdt"]["enabled"], false);
    });
}

#[test]
fn unknown_ids_and_unsupported_calls_get_their_codes() {
    lab::test(|node| {
        let mut bundle = node.write_bundle(node.draft(Spec::idle()));
        let shim = bundle.start_shim(b"");
        // Every request starts with the task's id, and those about a process go on with its id.
        let about_a_process = ["State", "Start", "Wait", "Kill", "Delete", "ResizePty", "CloseIO"];
        for method in
            about_a_process.iter().chain(&["Pids", "Pause", "Resume", "Update", "Stats", "Exec"])
        {
            let request = containerd_shim_protos::api::PidsRequest {
                id: bundle.id.clone(),
                ..Default::default()
            };
            let error =
                shim.call::<containerd_shim_protos::api::Empty>(method, &request).unwrap_err();
            assert_eq!(
                (error.code(), error.message()),
                (Code::NOT_FOUND, "container not created"),
                "{method}"
            );
        }
        assert_eq!(
            ask!(shim, "Connect", ConnectRequest { id: &bundle.id } -> ConnectResponse)
                .unwrap()
                .task_pid,
            0
        );

        shim.launch(&bundle);
        for method in about_a_process {
            let request = containerd_shim_protos::api::StateRequest {
                id: bundle.id.clone(),
                exec_id: "x".into(),
                ..Default::default()
            };
            let error =
                shim.call::<containerd_shim_protos::api::Empty>(method, &request).unwrap_err();
            assert_eq!(
                (error.code(), error.message()),
                (Code::NOT_FOUND, "process does not exist x"),
                "{method}"
            );
        }
        assert_eq!(
            ask!(shim, "Checkpoint", CheckpointTaskRequest { id: &bundle.id }).unwrap_err().code(),
            Code::UNIMPLEMENTED
        );
        assert_eq!(
            ask!(shim, "Kill", KillRequest { id: &bundle.id, signal: 65_u32 }).unwrap_err().code(),
            Code::INVALID_ARGUMENT
        );
        ask!(shim, "ResizePty", ResizePtyRequest { id: &bundle.id, width: 1_u32 }).unwrap();
        let add_exec = || ask!(shim, "Exec", ExecProcessRequest { id: &bundle.id, exec_id: "x" });
        assert_eq!(add_exec().and(add_exec()).unwrap_err().code(), Code::ALREADY_EXISTS);

        shim.remove(&bundle.id);
        assert_eq!(
            ask!(shim, "Delete", DeleteRequest { id: &bundle.id }).unwrap_err().code(),
            Code::NOT_FOUND
        );
        bundle.request.checkpoint = "/image".into();
        assert_eq!(shim.create(&bundle).unwrap_err().code(), Code::UNIMPLEMENTED);
        ask!(shim, "Shutdown", ShutdownRequest {}).unwrap();
    });
}

#[test]
fn a_duplicate_id_is_refused_and_the_first_task_is_unharmed() {
    lab::test(|node| {
        let (bundle, other) = (
            node.write_bundle(node.draft(Spec::idle())),
            node.write_bundle(node.draft(Spec::idle())),
        );
        let (shim, other_shim) = (bundle.start_shim(b""), other.start_shim(b""));
        let pid = shim.launch(&bundle);
        for shim in [&shim, &other_shim] {
            let error = shim.create(&bundle).unwrap_err();
            assert_eq!(error.code(), Code::ALREADY_EXISTS);
            assert_contains(error.message(), format!("task {} already exists", bundle.id));
        }
        assert!(!bundle.command(&["start"], b"").status.success());
        assert!(procs::is_alive(pid));
        shim.remove(&bundle.id);
        [shim, other_shim]
            .iter()
            .for_each(|shim| drop(ask!(shim, "Shutdown", ShutdownRequest {}).unwrap()));
    });
}

/// containerd 2.0.3 runs `start`, Shutdown and `delete` for the sandbox alone. For each container
/// it dials the sandbox's shim anew, and sends a bundle and options that the shim has never seen.
#[test]
fn one_shim_hosts_a_whole_pod_as_containerd_2_0_3_asks() {
    lab::test(|node| {
        let events = node.events();
        let sandbox = node.write_bundle(node.draft(Spec::idle()));
        let shim = sandbox.start_shim(b"");
        let sandbox_pid = shim.launch(&sandbox);

        let members = [true, false].map(|no_new_keyring| {
            let spec = Spec::shell("payload report >/tmp/report; exec payload pause")
                .join_namespace("network", sandbox_pid);
            let mut bundle = node.write_bundle(node.draft(spec));
            bundle.request.options =
                Some(runc_options(Options { no_new_keyring, ..Options::default() })).into();
            let connection = Shim::connect(&shim.address);
            let pid = connection.launch(&bundle);
            wait_until("it has reported", || procs::command_line(pid) == "payload pause");
            let report = fs::read_to_string(format!("/proc/{pid}/root/tmp/report")).unwrap();
            assert_eq!(report.contains(&format!("_ses.{}", bundle.id)), !no_new_keyring);
            (bundle, connection, pid)
        });
        // A Shutdown meant for one task must not end the others.
        ask!(shim, "Shutdown", ShutdownRequest {}).unwrap();
        for (bundle, connection, pid) in members {
            assert_eq!(procs::stat(pid).unwrap().ppid, shim.pid());
            connection.remove(&bundle.id);
            assert_eq!(
                events.until(&bundle.id, "delete"),
                ["create", "start", "exit 137", "delete"]
            );
            let state =
                ask!(shim, "State", StateRequest { id: &sandbox.id } -> StateResponse).unwrap();
            assert_eq!(state.status(), Status::RUNNING);
        }
        shim.remove(&sandbox.id);
        ask!(shim, "Shutdown", ShutdownRequest {}).unwrap();
        sandbox.delete();
    });
}

#[test]
fn delete_for_the_sandbox_cleans_all_that_its_dead_shim_hosted() {
    lab::test(|node| {
        let bystander = node.launch(Spec::idle());
        let bundles = [Spec::shell("exit 5"), Spec::idle(), Spec::idle()]
            .map(|spec| node.write_bundle(node.draft(spec)));
        let shim = bundles[0].start_shim(b"");
        let pids = bundles.each_ref().map(|bundle| shim.launch(bundle));
        ask!(shim, "Wait", WaitRequest { id: &bundles[0].id }).unwrap();
        procs::kill_shim(shim.pid());
        wait_until("the shim is dead", || ask!(shim, "Connect", ConnectRequest {}).is_err());

        let reply = bundles[0].delete();
        assert_eq!((reply.pid, reply.exit_status), (pids[0] as u32, 5));
        assert!(!pids.into_iter().any(procs::is_alive));
        bundles[0].delete();
        assert_eq!(bystander.output("echo fine"), "fine\n");
    });
}

#[test]
fn events_wait_in_order_for_a_containerd_that_is_away() {
    lab::test(|node| {
        let bundle = node.write_bundle(node.draft(Spec::shell("exit 4")));
        let shim = bundle.start_shim(b"");
        node.stop_containerd(SIGKILL);
        shim.launch(&bundle);
        assert_eq!(
            ask!(shim, "Wait", WaitRequest { id: &bundle.id } -> WaitResponse).unwrap().exit_status,
            4
        );

        // Held still, so that it cannot deliver before there is a subscriber.
        let pid = shim.pid();
        procs::kill(pid, nix::sys::signal::SIGSTOP);
        node.start_containerd();
        let events = node.events();
        procs::kill(pid, nix::sys::signal::SIGCONT);
        assert_eq!(events.until(&bundle.id, "exit 4"), ["create", "start", "exit 4"]);
        shim.remove(&bundle.id);
        ask!(shim, "Shutdown", ShutdownRequest {}).unwrap();
    });
}
