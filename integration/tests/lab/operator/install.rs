//! `install`, `uninstall` and `check`.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};

use lab::{Node, assert_contains, run, shell, shipped, wait_until};
use nix::sys::signal::SIGTERM;

use super::{json, outcome};

pub const BY_PATH: &str = "+runtime_type = \"io.containerd.runc.v2\"";

/// As people keep theirs.
pub const COMMENTED: &str = r#"
# Pinned after the incident; ask before changing.
[plugins."io.containerd.grpc.v1.cri".containerd]
  default_runtime_name = "runc"   # not crun
  discard_unpacked_layers = false

  [plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
    runtime_type = 'io.containerd.runc.v2'
    [plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc.options]
      SystemdCgroup = true

#[debug]
#  level = "debug"
[metrics]
  grpc_histogram = true # for the dashboard"#;

pub fn plain(node: &Node, version: u32) -> String {
    let first = if version == 1 { String::new() } else { format!("version = {version}\n") };
    // containerd 2.1 ignores the first version's name for CRI.
    let names = if version == 1 && highest_version(node) == 3 { 3 } else { version };
    first + &node.plain_config(names).concat()
}

pub fn highest_version(node: &Node) -> u32 {
    match &*node.version() {
        "1.6" | "1.7" => 2,
        "2.0" | "2.1" | "2.2" => 3,
        _ => 4,
    }
}

pub fn talos_part(node: &Node) -> String {
    let part = fs::read_to_string(shipped("packaging/talos/10-rust.part")).unwrap();
    shell("mkdir -p /etc/cri/conf.d");
    fs::write("/etc/cri/conf.d/base-spec.json", run(node.ctr().args(["oci", "spec"]))).unwrap();
    // `packages::` runs it with Talos's cgroup for shims.
    let part = part.replace(r#"ShimCgroup = "/podruntime/shim""#, r#"ShimCgroup = """#);
    part.replace("/usr/local/bin/containerd-shim-rust-v2", node.shim().to_str().unwrap())
}

/// Every file that these commands could touch, with its mode and content.
pub fn snapshot(node: &Node) -> String {
    let home = node.config_file().with_file_name("");
    shell(&format!(
        "cd {home:?}; for file in $(find *.toml .[a-z]* conf.d /etc/containerd-shim-rust 2>/dev/null | sort); do
         stat -c '%n %a %F' $file; [ -d $file ] || od -c $file; done"
    ))
}

pub fn start_from(node: &Node, config: Option<&str>) -> String {
    shell(&format!(
        "cd {:?}; rm -rf config.toml conf.d /etc/containerd-shim-rust",
        node.config_file().with_file_name("")
    ));
    config.inspect(|text| fs::write(node.config_file(), text).unwrap());
    snapshot(node)
}

#[track_caller]
fn assert_runs_a_pod(node: &Node, handler: &str) {
    node.restart_containerd(SIGTERM);
    node.await_cri();
    let pod = node.try_pod(handler, |_| {}).unwrap();
    pod.run("echo hello; exec payload pause").wait_for_log("hello");
    let (status, said) = outcome(&mut node.ctl(&["uninstall"]));
    assert!(status == 1 && said.contains("shim(s) are alive"), "{said}");
    drop(pod);
    wait_until("its shims have ended", || {
        outcome(&mut node.ctl(&["uninstall", "--dry-run"])).0 == 0
    });
}

#[test]
fn each_kind_of_config_gets_the_handler_and_is_restored_byte_for_byte() {
    lab::test(|node| {
        let commented = format!("# Managed by hand.\n{}{COMMENTED}", plain(node, 2));
        let inline = plain(node, 2)
            + "containerd = { runtimes = { runc = { runtime_type = 'io.containerd.runc.v2' } } }\n";
        let mut configs = vec![commented.replace('\n', "\r\n"), commented, inline];
        configs.extend((1..=highest_version(node)).map(|version| plain(node, version)));
        let mut flags = vec![&["--default"][..], &[], &["--runtime-path"]];
        if node.version() == "1.6" {
            start_from(node, None);
            let (_, said) = outcome(&mut node.ctl(&["install", flags.pop().unwrap()[0]]));
            assert_contains(said, "ignores runtime_path");
        }
        for (config, flags) in configs.iter().zip(flags.into_iter().cycle()) {
            let before = start_from(node, Some(config));
            let install = |more: &[&str]| run(&mut node.ctl(&[&["install"], flags, more].concat()));
            let planned = install(&["--dry-run"]);
            assert_eq!(snapshot(node), before);
            let (diff, _) = planned.split_once("\nThis was a dry run").unwrap();
            assert_contains(install(&[]), format!("{diff}\nNow run: systemctl restart containerd"));

            let (installed, main) =
                (snapshot(node), fs::read_to_string(node.config_file()).unwrap());
            assert!(
                config
                    .lines()
                    .filter_map(|line| line.split_once('#'))
                    .all(|(_, comment)| main.contains(comment))
            );
            assert_eq!(
                main.matches("\r\n").count(),
                if config.contains('\r') { main.matches('\n').count() } else { 0 }
            );
            let names_driver = highest_version(node) == 2 || diff.contains(BY_PATH);
            assert_eq!(
                diff.contains("+SystemdCgroup = true"),
                names_driver && config.contains("SystemdCgroup")
            );
            assert_eq!(
                diff.contains("conf.d/rust.toml"),
                highest_version(node) > 2 && config.contains("version =")
            );
            assert_contains(install(&[]), "installed already");
            assert_eq!(snapshot(node), installed);

            let is_default = flags.contains(&"--default");
            assert_eq!(
                fs::read_to_string(lab::SETTINGS).is_ok_and(|text| text.contains("\"static\"")),
                is_default
            );
            assert_runs_a_pod(node, if is_default { "" } else { "rust" });
            run(&mut node.ctl(&["check"]));
            run(&mut node.ctl(&["uninstall"]));
            assert_eq!(snapshot(node), before);
        }
    });
}

#[test]
fn no_config_at_all_will_do_and_later_edits_survive_the_uninstall() {
    lab::test(|node| {
        let before = start_from(node, None);
        for command in [&["install"][..], &["install", "--default"], &["uninstall"], &["uninstall"]]
        {
            run(&mut node.ctl(command));
        }
        assert_eq!(snapshot(node), before);

        run(&mut node.ctl(&["install", "--default"]));
        let [keys, tables] = node.plain_config(highest_version(node));
        let made = fs::read_to_string(node.config_file()).unwrap();
        fs::write(node.config_file(), format!("{keys}{made}{tables}")).unwrap();
        node.configure("[hostpath]\nwait = '1s'");
        assert_runs_a_pod(node, "");
        run(&mut node.ctl(&["uninstall"]));
        assert_contains(fs::read_to_string(node.config_file()).unwrap(), tables);
        assert_contains(fs::read_to_string(lab::SETTINGS).unwrap(), "1s");
        let dump = shell(&format!(
            "{:?} --config {:?} config dump",
            node.containerd(),
            node.config_file()
        ));
        assert!(
            !dump.replace("untrusted", "").contains("rust") && dump.contains("runtimes.runc]"),
            "{dump}"
        );
    });
}

#[test]
fn a_change_that_would_do_more_or_less_than_asked_is_taken_back() {
    lab::test(|node| {
        let import = node.config_file().with_file_name("z.toml");
        let main =
            format!("imports = ['conf.d/*.toml', {import:?}]\n{}{COMMENTED}", plain(node, 2));
        let overriding = "version = 2\n[plugins.'io.containerd.grpc.v1.cri'.containerd]\ndefault_runtime_name = 'runc'";
        let mut cases = vec![(main, overriding, "an imported file overrides it")];
        if highest_version(node) == 3 {
            // containerd migrates by the last file's version, which ours would become.
            let main = format!("imports = [{import:?}, 'conf.d/*.toml']\n{}", plain(node, 2));
            cases.push((main, "version = 3", "would also change plugins."));
        }
        for (main, imported, cause) in cases {
            fs::write(&import, imported).unwrap();
            let before = start_from(node, Some(&main));
            let (status, said) = outcome(&mut node.ctl(&["install", "--default"]));
            assert!(
                status == 1 && said.contains(cause) && said.ends_with("nothing was changed\n"),
                "{said}"
            );
            assert_eq!(snapshot(node), before);
        }
    });
}

#[test]
fn a_config_that_cannot_take_the_handler_is_refused_in_one_line() {
    lab::test(|node| {
        let taken =
            plain(node, 2) + "containerd.runtimes.rust.runtime_type = 'io.containerd.kata.v2'";
        for (config, cause) in [
            ("version = 2\n[plugins", "config.toml: line 2: "),
            ("disabled_plugins = ['cri']", "disables CRI"),
            ("version = 2\n[grpc]\nuid = 'root'", "containerd cannot load"),
            (&"#".repeat(2 << 20), "larger than the limit of 1 MiB"),
            (&taken, "for another runtime"),
        ] {
            let before = start_from(node, Some(config));
            let (status, said) = outcome(&mut node.ctl(&["install"]));
            assert!(status == 1 && said.contains(cause) && said.lines().count() == 1, "{said}");
            assert!(snapshot(node) == before);
        }
    });
}

#[test]
fn the_default_is_taken_only_from_plain_runc_with_its_settings_and_can_be_given_back() {
    lab::test(|node| {
        let with = |line: &str| plain(node, 2) + &COMMENTED.replace("SystemdCgroup = true", line);
        start_from(node, Some(&with("BinaryName = '/usr/bin/nvidia-container-runtime'")));
        assert_contains(outcome(&mut node.ctl(&["install", "--default"])).1, "is not plain runc");

        let before = start_from(node, Some(&with("NoPivotRoot = true")));
        assert_contains(run(&mut node.ctl(&["install", "--default"])), "+NoPivotRoot = true");
        assert_contains(outcome(&mut node.ctl(&["check"])).1, "rust, the default");
        run(&mut node.ctl(&["install", "--no-default"]));
        assert_contains(outcome(&mut node.ctl(&["check"])).1, "rust, chosen by RuntimeClass");
        run(&mut node.ctl(&["uninstall"]));
        assert_eq!(snapshot(node), before);
    });
}

#[test]
fn a_handler_that_was_written_by_hand_or_has_gone_stale_is_repaired_and_removed() {
    lab::test(|node| {
        let table = "[plugins.'io.containerd.grpc.v1.cri'.containerd.runtimes.rust]";
        let by_hand =
            format!("{table}\nruntime_type = 'io.containerd.rust.v2'\nruntime_path = '/moved'\n");
        start_from(node, Some(&format!("{}{COMMENTED}\n{by_hand}", plain(node, 2))));
        run(&mut node.ctl(&["install", "--default"]));
        assert_runs_a_pod(node, "");
        run(&mut node.ctl(&["uninstall"]));
        assert!(!fs::read_to_string(node.config_file()).unwrap().contains("rust"));

        if highest_version(node) > 2 {
            start_from(node, Some(&plain(node, 2)));
            run(&mut node.ctl(&["install"]));
            let migrated = shell(&format!(
                "{:?} --config {:?} config migrate",
                node.containerd(),
                node.config_file()
            ));
            fs::write(node.config_file(), migrated).unwrap();
            let loses = outcome(&mut node.ctl(&["check"])).1.contains("loses settings");
            assert_eq!(loses, highest_version(node) < 4);
            run(&mut node.ctl(&["install"]));
            assert_runs_a_pod(node, "rust");
            run(&mut node.ctl(&["check"]));
        }
    });
}

#[test]
fn becoming_the_default_sets_the_mode_unless_that_key_is_set() {
    lab::test(|node| {
        for (settings, mode) in [
            ("# Ours.\r\n[teardown]\r\nabandon_after = 'never'\r\n", "static"),
            ("[[hostpath.rule]]\npath = '/a'\ntype = ''\n", "static"),
            ("hostpath.missing = 'refuse'", "refuse"),
        ] {
            start_from(node, Some(&plain(node, 2)));
            node.configure(settings);
            run(&mut node.ctl(&["install", "--default"]));
            assert_contains(outcome(&mut node.ctl(&["check"])).1, format!("missing = {mode:?}"));
            run(&mut node.ctl(&["uninstall"]));
            assert_eq!(fs::read_to_string(lab::SETTINGS).unwrap(), settings);
        }
    });
}

#[test]
fn a_link_stays_a_link_and_a_private_file_private() {
    lab::test(|node| {
        let real = node.config_file().with_file_name("real.toml");
        start_from(node, None);
        fs::write(&real, plain(node, 2)).unwrap();
        fs::set_permissions(&real, fs::Permissions::from_mode(0o640)).unwrap();
        symlink(&real, node.config_file()).unwrap();
        let before = snapshot(node);
        run(&mut node.ctl(&["install"]));
        assert_contains(snapshot(node), ".config.toml.rust-shimctl 600");
        assert_contains(snapshot(node), "real.toml 640");
        assert_ne!(fs::read_to_string(real).unwrap(), plain(node, 2));
        run(&mut node.ctl(&["uninstall"]));
        assert_eq!(snapshot(node), before);
    });
}

#[test]
fn the_shipped_files_work_as_their_comments_say() {
    lab::test(|node| {
        let read = |path: &str| fs::read_to_string(shipped(path)).unwrap();
        let mut configs = Vec::new();
        if highest_version(node) == 2 {
            configs.push(format!(
                "{}{COMMENTED}\n{}",
                plain(node, 2),
                read("packaging/containerd/version-2.toml").replace("\nversion = 2", "")
            ));
        } else {
            let importing = |version| {
                format!(
                    "imports = [{:?}]\n{}",
                    shipped(&format!("packaging/containerd/version-{version}.toml")),
                    plain(node, version)
                )
            };
            // Talos merges its parts into one file.
            configs.extend([importing(2), importing(3), plain(node, 3) + &talos_part(node)]);
            configs.extend((highest_version(node) == 4).then(|| importing(4)));
        }
        for config in configs {
            start_from(node, Some(&config));
            node.configure(read("packaging/config.toml"));
            assert_runs_a_pod(node, "rust");
        }
    });
}

#[test]
fn check_names_each_fault_with_its_cure() {
    lab::test(|node| {
        let cure_for = |subject: &str, status: &str, part: &str| {
            let found = json(&mut node.ctl(&["check"]))["findings"].take();
            let matches = |it: &&lab::Value| {
                it["subject"] == subject
                    && it["status"] == status
                    && it["detail"].as_str().unwrap().contains(part)
            };
            let finding = found.as_array().unwrap().iter().find(matches);
            finding.unwrap_or_else(|| panic!("no {part:?} in {found:#}"))["cure"]
                .as_str()
                .unwrap()
                .to_owned()
        };
        start_from(node, Some(&plain(node, 2)));
        node.restart_containerd(SIGTERM);
        node.await_cri();
        assert_eq!(outcome(&mut node.ctl(&["check"])).0, 3);
        assert_contains(cure_for("handler", "fault", "no handler"), "rust-shimctl install");
        run(&mut node.ctl(&["install"]));
        assert_contains(cure_for("running", "fault", "lacks the handler"), "restart");
        node.configure("[teardown]\nabandon = '1s'");
        assert_contains(cure_for("settings", "fault", "line 2: unknown field"), "correct it");
        fs::set_permissions(node.shim(), fs::Permissions::from_mode(0o777)).unwrap();
        assert_contains(cure_for("binary", "fault", "others may write"), "755");
        fs::write(node.shim(), "")
            .and_then(|()| fs::set_permissions(node.shim(), fs::Permissions::from_mode(0o755)))
            .unwrap();
        assert_contains(cure_for("binary", "fault", "containerd-shim-rust-v2"), "/usr/local/bin");
    });
}
