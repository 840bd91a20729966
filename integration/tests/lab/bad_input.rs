//! Each refusal is one line that names the cause. `lab::test` checks that it left nothing.

use lab::streams::Io;
use lab::task::Status;
use lab::{Spec, assert_contains, json};

#[test]
fn a_missing_or_unusable_program_is_worded_for_docker() {
    lab::test(|node| {
        let running = node.launch(Spec::idle());
        for (program, cause) in [
            ("nope", "exec: \"nope\": executable file not found in $PATH"),
            ("/bin/nope", "exec: \"/bin/nope\": stat /bin/nope: no such file or directory"),
            ("/etc/passwd", "exec: \"/etc/passwd\": permission denied"),
            ("/etc", "exec: \"/etc\": is a directory"),
        ] {
            assert_contains(
                node.refusal(Spec::new(&[program])),
                format!("OCI runtime create failed: {cause}"),
            );
            let exec = running.add_exec("e", running.spec.exec(&[program]), Io::default()).unwrap();
            assert_contains(
                exec.start().unwrap_err().message(),
                format!("OCI runtime exec failed: {cause}"),
            );
            assert!(exec.wait().is_ok(), "a failed start releases its waiters");
        }
        assert_eq!(running.status(), Status::Running);
    });
}

#[test]
fn what_only_execve_can_find_is_the_containers_own_failure() {
    lab::test(|node| {
        let draft = node.draft(Spec::new(&["/script"]));
        lab::shell(&format!(
            "cd {:?}; echo '#!/no/interpreter' >script; chmod +x script",
            draft.upper
        ));
        let output = draft.launch().finish();
        assert_eq!(
            (output.status, output.stderr.as_str()),
            (255, "exec /script: no such file or directory\n")
        );
    });
}

#[test]
fn a_broken_or_oversized_config_is_refused() {
    lab::test(|node| {
        // containerd itself reads the config first, so these go straight to a shim.
        let bundle = node.write_bundle(node.draft(Spec::idle()));
        let (shim, config) = (bundle.start_shim(b""), bundle.file("config.json"));
        let refusal = || shim.create(&bundle).unwrap_err().message;
        for (text, cause) in [
            ("", "config.json: not valid JSON: EOF while parsing a value at line 1 column 0"),
            (
                "{\n\"process\": }",
                "config.json: not valid JSON: expected value at line 2 column 12",
            ),
            ("[]", "config.json: top level: must be an object"),
            (
                "{\"process\": {\"args\": \"sh\"}}",
                "config.json: process.args: invalid type: string \"sh\"",
            ),
            (&"[".repeat(100_000), "recursion limit exceeded"),
        ] {
            std::fs::write(&config, text).unwrap();
            assert_contains(refusal(), cause);
        }
        std::fs::File::create(&config).unwrap().set_len(1 << 40).unwrap();
        assert_contains(refusal(), "config.json: larger than the limit of 4 MiB");
        std::fs::remove_file(&config).unwrap();
        assert_contains(refusal(), "config.json\": no such file or directory");
        lab::ask!(shim, "Shutdown", ShutdownRequest {}).unwrap();
    });
}

#[test]
fn an_unusable_mount_is_named_and_its_source_is_not_created() {
    lab::test(|node| {
        let missing = node.scratch().join("missing");
        for (spec, cause) in [
            (
                Spec::idle().bind(&missing, "/mnt", "rbind"),
                format!(
                    "{missing:?}: expected an existing path, found nothing (no such file or directory)"
                ),
            ),
            (
                Spec::idle().bind(node.scratch(), "/etc/passwd", "rbind"),
                "on \"/etc/passwd\": not a directory".into(),
            ),
            (
                Spec::idle().mount("nofs", "/mnt", ""),
                "mount \"nofs\" on \"/mnt\": this kernel has no filesystem".into(),
            ),
            (
                Spec::idle().mount("tmpfs", "/mnt", "colour=red"),
                "Unknown parameter 'colour'".into(),
            ),
            (
                Spec::idle().bind("/etc", "/mnt", "rbind size=1"),
                "a bind mount has no option \"size=1\"".into(),
            ),
        ] {
            assert_contains(node.refusal(spec), cause);
        }
        assert!(!missing.exists());

        let no_layer = node
            .draft(Spec::idle())
            .with(|draft| draft.rootfs[0].options[0] = "lowerdir=/no/layer".into());
        assert_contains(
            no_layer.refusal(),
            "mount the rootfs (overlay \"overlay\"): no such file or directory",
        );
    });
}

#[test]
fn a_setting_that_cannot_be_applied_is_refused_by_name() {
    lab::test(|node| {
        let host_net = Spec::idle().join_namespace("network", 1);
        for (spec, cause) in [
            (
                Spec::idle().set("linux.intelRdt", json!({"closID": "gold"})),
                "linux.intelRdt is not supported",
            ),
            (
                Spec::idle().set("linux.sysctl", json!({"vm.swappiness": "1"})),
                "is not in a separate kernel namespace",
            ),
            (
                host_net.set("linux.sysctl", json!({"net.ipv4.ip_forward": "1"})),
                "not allowed in the host's network namespace",
            ),
            (
                Spec::idle().set("linux.sysctl", json!({"net.nope": "1"})),
                "set sysctl \"net.nope\" to \"1\"",
            ),
            (Spec::idle().host_namespace("mount"), "root: needs a mount namespace"),
            (
                Spec::idle().join_namespace("ipc", 999_999),
                "open the ipc namespace \"/proc/999999/ns/ipc\"",
            ),
            (
                Spec::idle().set("process.cwd", "/etc/passwd"),
                "chdir to process.cwd \"/etc/passwd\": not a directory",
            ),
            (Spec::idle().set("linux.resources.cpu.cpus", "8000"), "set cpuset.cpus to \"8000\""),
        ] {
            assert_contains(node.refusal(spec), cause);
        }
    });
}

#[test]
fn a_cgroup_that_is_in_use_is_refused_and_its_owner_unharmed() {
    lab::test(|node| {
        let owner = node.launch(Spec::idle());
        let intruder = Spec::idle().set("linux.cgroupsPath", node.cgroups_path(owner.id()));
        assert_contains(node.refusal(intruder), "already holds 1 process(es)");
        assert_eq!(owner.output("echo fine"), "fine\n");
    });
}
