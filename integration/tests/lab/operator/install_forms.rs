//! Whichever way the handler is registered, pods get every feature, or `check` says what they lose.

use std::fs;

use lab::{Node, assert_contains, run};
use nix::sys::signal::SIGTERM;

use super::install::{BY_PATH, COMMENTED, highest_version, plain, start_from, talos_part};
use super::outcome;

const OWN_HANDLER: &str = "\n[plugins.'io.containerd.grpc.v1.cri'.containerd.runtimes.rust]
runtime_type = 'io.containerd.rust.v2'\n";

fn with_runc_option(node: &Node, line: &str) -> String {
    plain(node, 2) + &COMMENTED.replace("SystemdCgroup = true", line)
}

/// Whether this containerd asks only runc's type for its features.
fn hides_features(node: &Node) -> bool {
    start_from(node, Some(&(with_runc_option(node, "") + OWN_HANDLER)));
    node.restart_containerd(SIGTERM);
    node.await_cri();
    !node.handler_features("rust").user_namespaces
}

#[track_caller]
fn assert_every_feature(node: &Node) {
    node.restart_containerd(SIGTERM);
    node.await_cri();
    let features = node.handler_features("rust");
    assert!(features.user_namespaces && features.recursive_read_only_mounts);
    let (pod, _) = node.mapped_pod("rust");
    pod.run("cat /proc/self/uid_map; exec payload pause").wait_for_log("200000");
}

#[test]
fn a_plain_install_gives_every_feature_whatever_options_runc_has() {
    lab::test(|node| {
        // Neither feature exists before containerd 2.
        if highest_version(node) == 2 {
            start_from(node, Some(&with_runc_option(node, "")));
            return assert!(!run(&mut node.ctl(&["install"])).contains(BY_PATH));
        }
        let hides_features = hides_features(node);
        for line in ["", "SystemdCgroup = true", "NoNewKeyring = true"] {
            start_from(node, Some(&with_runc_option(node, line)));
            let said = run(&mut node.ctl(&["install"]));
            let needs_path = hides_features || line.contains("Keyring");
            assert_eq!(
                [BY_PATH, "under runc's type, because"].map(|it| said.contains(it)),
                [needs_path; 2]
            );
            assert_every_feature(node);
            assert_contains(run(&mut node.ctl(&["install"])), "installed already");
            assert!(!run(&mut node.ctl(&["check"])).contains("hostUsers"));
            fs::remove_file(node.config_file().with_file_name(".config.toml.rust-shimctl"))
                .unwrap();
        }
        start_from(node, Some(&(plain(node, 3) + &talos_part(node))));
        assert_every_feature(node);
    });
}

#[test]
fn the_form_changes_only_when_asked_and_takes_its_options_along() {
    lab::test(|node| {
        if highest_version(node) == 2 {
            return;
        }
        let hides_features = hides_features(node);
        let before = start_from(node, Some(&with_runc_option(node, "SystemdCgroup = true")));
        let drop_in =
            || fs::read_to_string(node.config_file().with_file_name("conf.d/rust.toml")).unwrap();
        for flag in ["--no-runtime-path", "--runtime-path", "--no-runtime-path"] {
            let said = run(&mut node.ctl(&["install", flag]));
            let is_by_path = flag == "--runtime-path";
            assert_eq!(said.contains("Warning: kubelet refuses"), hides_features && !is_by_path);
            assert_contains(run(&mut node.ctl(&["install"])), "installed already");
            let written = ["io.containerd.runc.v2", "options", "SystemdCgroup"]
                .map(|it| drop_in().contains(it));
            assert_eq!(written, [is_by_path; 3], "{}", drop_in());
        }
        run(&mut node.ctl(&["uninstall"]));
        assert_eq!(super::install::snapshot(node), before);

        if !hides_features {
            start_from(node, Some(&with_runc_option(node, "NoPivotRoot = true")));
            let (status, said) = outcome(&mut node.ctl(&["install", "--no-runtime-path"]));
            assert!(status == 1 && said.contains("NoPivotRoot would fail pods"), "{said}");
        }
    });
}

#[test]
fn a_change_of_form_keeps_the_driver_that_kubelet_is_told() {
    lab::test(|node| {
        if highest_version(node) == 2 {
            return;
        }
        let config =
            with_runc_option(node, "SystemdCgroup = true").replace("= \"runc\"", "= \"rust\"");
        start_from(node, Some(&format!("{config}{OWN_HANDLER}options.NoPivotRoot = true\n")));
        run(&mut node.ctl(&["install", "--runtime-path"]));
        node.restart_containerd(SIGTERM);
        node.await_cri();
        assert_eq!(node.cgroup_driver(), lab::cri::api::CgroupDriver::Systemd);
    });
}

#[test]
fn check_names_options_that_are_dropped_or_break_a_feature() {
    lab::test(|node| {
        let is_strict = highest_version(node) > 2 && !hides_features(node);
        let check = |options: &str| {
            let config =
                format!("{}{OWN_HANDLER}options = {{ {options} }}\n", with_runc_option(node, ""));
            start_from(node, Some(&config));
            outcome(&mut node.ctl(&["check"])).1
        };
        let dropped = check("ConfigPath = '/a.toml', BinaryName = 'runsc'");
        assert!(dropped.lines().any(|line| line.ends_with(": BinaryName")), "{dropped}");
        assert_eq!(
            check("NoPivotRoot = true").contains("not pass these options"),
            node.version() == "1.6"
        );

        // As release 0.1.0 wrote it.
        assert_eq!(check("SystemdCgroup = true").contains("hostUsers: false fail"), is_strict);
        run(&mut node.ctl(&["install"]));
        if is_strict {
            assert_every_feature(node);
        }

        let docker = lab::faults::Mounted::at("/etc/docker".into(), "-t tmpfs tmpfs");
        let runtime = lab::json!({"runtimeType": lab::RUNTIME, "options": {"NoPivotRoot": true}});
        let daemon = lab::json!({"runtimes": {"rust": runtime}});
        fs::write(docker.0.join("daemon.json"), daemon.to_string()).unwrap();
        assert_contains(outcome(&mut node.ctl(&["check"])).1, "daemon.json: [\"NoPivotRoot\"]");
    });
}
