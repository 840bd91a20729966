//! The layouts of k3s, RKE2 and k0s, as their source has them, around a real containerd.
//!
//! None of them is booted. What each does with its config at a start is done here by hand.

use std::fs;
use std::path::Path;
use std::process::Command;

use lab::{Node, assert_contains, program, run, shell};
use nix::sys::signal::SIGTERM;

use super::outcome;

const BASE: &str = "{{ template \"base\" . }}";

/// With no flag to say where containerd is.
fn ctl(node: &Node, args: &[&str]) -> Command {
    let mut command = Command::new(program("rust-shimctl"));
    command.env("PATH", node.shim().with_file_name("")).args(args);
    command
}

/// Makes the node's containerd the distribution's, under an active unit.
fn lay_out(node: &Node, binary: &str, config: &str, socket: &str, unit: &str) {
    shell(&format!(
        "mkdir -p $(dirname {binary} {config} {socket}) /run/systemd/units
         ln -sf {:?} {binary}; ln -sf /run/containerd/containerd.sock {socket}
         ln -sf 0 /run/systemd/units/invocation:{unit}.service",
        node.containerd()
    ));
}

fn clear() {
    shell("rm -rf /var/lib/rancher /var/lib/k0s /etc/k0s /run/k3s /run/k0s /run/systemd/units");
}

fn base(node: &Node, imports: &str) -> (u32, String) {
    let version = if node.version().starts_with('1') { 2 } else { 3 };
    (
        version,
        format!("version = {version}\nimports = [{imports}]\n")
            + &node.plain_config(version).concat(),
    )
}

/// `generated` is what the distribution would write to `config` as it starts.
fn restart(node: &Node, config: &str, generated: &str) {
    fs::write(config, generated).and_then(|()| fs::write(node.config_file(), generated)).unwrap();
    node.restart_containerd(SIGTERM);
    node.await_cri();
}

fn assert_works(node: &Node) {
    assert_contains(run(&mut ctl(node, &["check"])), "containerd answers on /run/k");
    assert_contains(run(&mut ctl(node, &["install"])), "installed already");
    let pod = node.pod();
    pod.run("echo hello").wait_for_log("hello");
    assert!(!node.listed_tasks().is_empty());
    pod.remove().unwrap();
    lab::wait_until("its shims have gone", || {
        ctl(node, &["uninstall", "--dry-run"]).output().unwrap().status.success()
    });
}

#[test]
fn k3s_and_rke2_keep_the_handler_across_their_restarts() {
    lab::test(|node| {
        let own = "\r\n# The operator's own.\r\n";
        for (name, binary, unit, has_imports, template) in [
            ("k3s", "data/current/bin", "k3s", false, None),
            ("k3s", "data/current/bin", "k3s-agent", false, Some(format!("{BASE}{own}"))),
            ("rke2", "bin", "rke2-agent", true, None),
        ] {
            let top = format!("/var/lib/rancher/{name}");
            let directory = format!("{top}/agent/etc/containerd");
            let config = format!("{directory}/config.toml");
            lay_out(
                node,
                &format!("{top}/{binary}/containerd"),
                &config,
                "/run/k3s/containerd/containerd.sock",
                unit,
            );
            let imports = if has_imports {
                format!("'{directory}/config-v3.toml.d/*.toml'")
            } else {
                String::new()
            };
            let (version, mut base) = base(node, &imports);
            base += &format!(
                "[plugins.'{}'.containerd.runtimes.runc]\nruntime_type = 'io.containerd.runc.v2'\n",
                ["io.containerd.grpc.v1.cri", "io.containerd.cri.v1.runtime"][version as usize - 2]
            );
            let path =
                format!("{directory}/config{}.toml.tmpl", if version == 3 { "-v3" } else { "" });
            template.iter().for_each(|text| fs::write(&path, text).unwrap());
            let generate = || fs::read_to_string(&path).unwrap_or(BASE.into()).replace(BASE, &base);
            restart(node, &config, &generate());

            let before = generate();
            assert_contains(
                run(&mut ctl(node, &["install"])),
                format!("systemctl restart {unit}."),
            );
            assert_eq!(fs::read_to_string(&config).unwrap(), before);
            let is_drop_in = has_imports && version == 3;
            assert_eq!(
                Path::new(&directory).join("config-v3.toml.d/rust.toml").exists(),
                is_drop_in
            );
            let (status, said) = outcome(&mut ctl(node, &["check"]));
            assert!(status == 3 && said.contains(&format!("`systemctl restart {unit}`")), "{said}");
            if !is_drop_in {
                assert_contains(
                    outcome(&mut ctl(node, &["install", "--default"])).1,
                    "a template cannot change the default",
                );
            }
            restart(node, &config, &generate());
            assert_works(node);
            // The generated config still has the handler then.
            run(&mut ctl(node, &["uninstall"]));
            assert_contains(run(&mut ctl(node, &["install"])), "+runtime_type");

            assert_contains(
                run(&mut ctl(node, &["uninstall"])),
                format!("systemctl restart {unit}."),
            );
            assert_eq!(fs::read_to_string(&path).ok(), template);
            assert!(!Path::new(&directory).join("config-v3.toml.d/rust.toml").exists());
            clear();
        }
    });
}

#[test]
fn k0s_gets_a_drop_in_and_its_managed_file_stays_as_it_is() {
    lab::test(|node| {
        const CONFIG: &str = "/etc/k0s/containerd.toml";
        const DROP_IN: &str = "/etc/k0s/containerd.d/rust.toml";
        lay_out(
            node,
            "/var/lib/k0s/bin/containerd",
            CONFIG,
            "/run/k0s/containerd.sock",
            "k0scontroller",
        );
        // Up to 1.35, with containerd 1.7, k0s merges the drop-ins into one file. Later it imports them.
        let merges = node.version().starts_with('1');
        let (imported, cri) = ("/run/k0s/containerd-cri.toml", node.plain_config(2)[1].clone());
        let managed = "# k0s_managed=true\n".to_owned()
            + &match merges {
                true => {
                    format!("version = 2\nimports = ['{imported}']\n{}", node.plain_config(2)[0])
                }
                false => base(node, "'/etc/k0s/containerd.d/*.toml'").1,
            };
        let start = || {
            let runc = "[plugins.'io.containerd.grpc.v1.cri'.containerd.runtimes.runc]\nruntime_type = 'io.containerd.runc.v2'\n";
            let ours = fs::read_to_string(DROP_IN).unwrap_or("version = 2\n".into());
            fs::write(imported, ours + &cri + runc).unwrap();
            restart(node, CONFIG, &managed);
        };
        start();
        for flags in [&[][..], &["--containerd-config", CONFIG]] {
            assert_contains(
                run(ctl(node, &["install"]).args(flags)),
                "systemctl restart k0scontroller.",
            );
            assert_eq!(fs::read_to_string(CONFIG).unwrap(), managed);
            assert_contains(
                fs::read_to_string(DROP_IN).unwrap(),
                if merges { "version = 2" } else { "version = 3" },
            );
            start();
            assert_works(node);
            run(&mut ctl(node, &["uninstall"]));
            assert!(!Path::new(DROP_IN).exists() && fs::read_to_string(CONFIG).unwrap() == managed);
            start();
        }
        clear();
    });
}
