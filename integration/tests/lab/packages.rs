//! What `make dist` and `cargo install` produce.

use std::fs;
use std::process::Command;

use lab::{Spec, Value, assert_contains, program, run, shell, wait_until};
use nix::sys::signal::SIGTERM;

fn in_dist(script: &str) -> String {
    shell(&format!("PATH=$PATH:/usr/sbin; cd {:?}; {script}", program("dist")))
}

#[test]
fn the_deb_installs_runs_a_pod_and_goes_only_when_no_shim_lives() {
    life_of_a_package("dpkg -i *.deb", "dpkg --remove containerd-shim-rust");
}

#[test]
fn the_rpm_does_too() {
    // This machine's shell is not in rpm's database.
    let rpm = "rpm --dbpath /var/lib/rpm";
    life_of_a_package(
        &format!("{rpm} -i --nodeps *.rpm"),
        &format!("{rpm} -e containerd-shim-rust"),
    );
}

fn life_of_a_package(install: &str, remove: &str) {
    lab::test(|node| {
        let layer = node.scratch();
        let overlay = format!(
            "-t overlay -o lowerdir=/usr,upperdir={0}/upper,workdir={0}/work overlay",
            layer.display()
        );
        shell(&format!("cd {layer:?}; mkdir upper work"));
        let _usr = lab::faults::Mounted::at("/usr".into(), &overlay);
        // This containerd's PATH is one directory, which stands for /usr/bin.
        let (shim, containerd) = (node.shim(), node.containerd());
        in_dist(&format!(
            "{install}; ln -sf /usr/bin/containerd-shim-rust-v2 {shim:?}; ln -sf {containerd:?} /usr/local/bin
             mkdir -p /etc/containerd; ln -sf {:?} /etc/containerd/config.toml",
            node.config_file()
        ));
        let plain = "version = 3\n".to_owned() + &node.plain_config(3).concat();
        fs::write(node.config_file(), &plain).unwrap();
        assert_contains(shell("/usr/bin/rust-shimctl install"), "restart containerd");
        node.restart_containerd(SIGTERM);

        let pod = node.pod();
        pod.run("echo hello").wait_for_log("hello");
        let remove = || in_dist(&format!("{remove} 2>&1 && echo gone || true"));
        assert_contains(remove(), "drain the node first");
        drop(pod);
        wait_until("the package is removed", || remove().ends_with("gone\n"));
        assert_eq!(fs::read_to_string(node.config_file()).unwrap(), plain);
    });
}

#[test]
fn what_cargo_installs_from_git_runs_a_container() {
    lab::test(|node| {
        node.install_shim(&program("cargo/bin/containerd-shim-rust-v2"));
        let pod = node.pod();
        pod.run("grep Seccomp: /proc/self/status").wait_for_log("2");
        assert_contains(run(Command::new(program("cargo/bin/rust-shimctl")).arg("ps")), "running");
    });
}

#[test]
fn the_tarball_is_static_complete_and_matches_its_checksum() {
    lab::test(|node| {
        let top = node.scratch();
        assert_eq!(in_dist("sha256sum --check SHA256SUMS").matches(": OK").count(), 7);
        in_dist(&format!("tar -xf *.tar.gz -C {top:?}"));
        // There is no library in that root.
        assert_contains(
            in_dist(&format!("chroot {top:?} /bin/rust-shimctl --version")),
            "rust-shimctl ",
        );
        let shim = top.join("bin/containerd-shim-rust-v2");
        assert_eq!(
            shell(&format!("grep -c -e shim-crash -e 'Exit status' {shim:?} || true")),
            "0\n"
        );
        node.install_shim(&shim);
        assert_eq!(node.output(Spec::new(&["echo", "hello"])), "hello\n");
        let notices =
            fs::read_to_string(top.join("share/doc/containerd-shim-rust/THIRD-PARTY-NOTICES"))
                .unwrap();
        ["== glibc ", "GNU LESSER GENERAL PUBLIC LICENSE", "== tokio v"]
            .iter()
            .for_each(|part| assert_contains(&notices, part));
        assert!(top.join("share/man/man8/rust-shimctl.8.gz").exists());
    });
}

#[test]
fn the_talos_extension_is_an_image_with_the_layout_that_talos_reads() {
    lab::test(|node| {
        let archive = program("dist").join(in_dist("ls *talos-a*.oci.tar").trim());
        let index: Value = shell(&format!("tar -xOf {archive:?} index.json")).parse().unwrap();
        let platform = &index["manifests"][0]["platform"];
        assert!(
            platform["os"] == "linux"
                && platform["architecture"] == shell("dpkg --print-architecture").trim()
        );
        let label = "SCHILY.xattr.security.selinux=system_u:object_r:containerd_exec_t:s0";
        assert_eq!(shell(&format!("grep -ac {label} {archive:?}")), "1\n");
        assert_eq!(in_dist("grep -ac '^options = . ShimCgroup' *talos-1.13-*.tar || true"), "0\n");
        run(node.ctr().args(["images", "import", "--base-name", "localhost/talos"]).arg(archive));
        let (name, top) =
            (format!("localhost/talos:{}", env!("CARGO_PKG_VERSION")), node.scratch());
        run(node.ctr().args(["images", "mount", &name]).arg(&top));
        let files =
            shell(&format!("cd {top:?}; find . -type f -printf '%P %m\\n' | LC_ALL=C sort"));
        let [manifest, part] = ["manifest.yaml", "rootfs/etc/cri/conf.d/10-rust.part"]
            .map(|file| fs::read_to_string(top.join(file)).unwrap());
        run(node.ctr().args(["images", "unmount"]).arg(&top));

        let expected = [
            "manifest.yaml 644",
            "rootfs/etc/cri/conf.d/10-rust.part 644",
            "rootfs/usr/local/bin/containerd-shim-rust-v2 755",
            "rootfs/usr/local/bin/rust-shimctl 755",
            "rootfs/usr/local/etc/containerd-shim-rust/config.toml 644",
            "rootfs/usr/local/share/doc/containerd-shim-rust/LICENSE 644",
            "rootfs/usr/local/share/doc/containerd-shim-rust/THIRD-PARTY-NOTICES 644",
        ];
        assert_eq!(files.lines().collect::<Vec<_>>(), expected);
        assert_contains(
            manifest,
            format!("  version: {}\n", Value::from(env!("CARGO_PKG_VERSION"))),
        );
        assert!(!part.contains("version"));

        // As Talos has them.
        shell("mkdir -p /etc/cri/conf.d; for top in /sys/fs/cgroup /sys/fs/cgroup/*; do
                 [ ! -e $top/cgroup.procs ] || [ -e $top/../cgroup.procs ] || mkdir -p $top/podruntime/shim; done
               for file in cpus mems; do for below in podruntime podruntime/shim; do
                 cat /sys/fs/cgroup/cpuset/cpuset.$file >/sys/fs/cgroup/cpuset/$below/cpuset.$file || true; done; done");
        fs::write("/etc/cri/conf.d/base-spec.json", run(node.ctr().args(["oci", "spec"]))).unwrap();
        let part =
            part.replace("/usr/local/bin/containerd-shim-rust-v2", node.shim().to_str().unwrap());
        fs::write(
            node.config_file(),
            "version = 3\n".to_owned() + &node.plain_config(3).concat() + &part,
        )
        .unwrap();
        node.restart_containerd(SIGTERM);
        let pod = node.pod();
        pod.run("echo hello").wait_for_log("hello");
        assert_contains(
            shell(&format!("cat /proc/{}/cgroup", lab::procs::shim_of(&pod.id).unwrap())),
            "/podruntime/shim",
        );
        pod.remove().unwrap();
        wait_until("the shims have gone", || {
            shell("find /sys/fs/cgroup -depth -path '*/podruntime*' -type d -delete 2>&1 || true")
                .is_empty()
        });
    });
}
