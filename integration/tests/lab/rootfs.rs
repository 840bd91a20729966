//! Snapshots, mounts, devices and masks.

use std::fs;
use std::path::Path;

use containerd_shim_protos::shim::oci::Options;
use lab::task::Mount;
use lab::{Spec, json, shell};

/// Prints the per-mount options of each mount point that it is given.
const FLAGS: &str = "flags() { for m; do awk -v m=$m '$5 == m { f = $6 } END { print f }' /proc/self/mountinfo; done; };";

fn snapshot(kind: &str, source: impl AsRef<Path>, target: &str, options: &[&str]) -> Mount {
    let options = options.iter().map(|option| (*option).to_owned()).collect();
    Mount {
        r#type: kind.into(),
        source: source.as_ref().display().to_string(),
        target: target.into(),
        options,
    }
}

#[test]
fn an_overlay_of_more_layers_than_fit_a_page_is_mounted_in_order() {
    lab::test(|node| {
        let layers: Vec<_> = (0..300)
            .map(|number| {
                let layer = node.scratch().join(format!("snapshots-{number}-{}", "x".repeat(60)));
                fs::create_dir(&layer).unwrap();
                fs::write(layer.join("top"), number.to_string()).unwrap();
                fs::write(layer.join(format!("layer-{number}")), "").unwrap();
                layer.display().to_string()
            })
            .collect();
        let lower = format!("lowerdir={}:{}", layers.join(":"), node.tree().display());
        let draft = node
            .draft(Spec::shell("cat /top; echo; ls /layer-* | wc -l"))
            .with(|draft| draft.rootfs[0].options[0] = lower);
        assert_eq!(draft.launch().finish().success(), "0\n300\n");
    });
}

#[test]
fn a_snapshot_may_be_a_read_only_bind_with_further_mounts_inside() {
    lab::test(|node| {
        let (tree, extra) = (node.scratch(), node.scratch());
        shell(&format!(
            "cp -a {:?}/. {tree:?}; cd {tree:?}; mkdir proc dev sys data; ln -s /data link; echo hi >{extra:?}/file",
            node.tree()
        ));
        let mounts = vec![
            snapshot("bind", &tree, "", &["rbind", "ro"]),
            snapshot("bind", &extra, "link", &["rbind"]),
        ];
        let draft = node
            .draft(Spec::shell("cat /data/file; touch /x 2>&1 || true"))
            .with(|draft| draft.rootfs = mounts);
        assert_eq!(draft.launch().finish().success(), "hi\ntouch: /x: Read-only file system\n");
    });
}

#[test]
fn a_snapshot_may_be_an_image_file() {
    lab::test(|node| {
        let image = node.scratch().join("image");
        shell(&format!("PATH=$PATH:/usr/sbin; mkfs.ext4 -q -d {:?} {image:?} 32M", node.tree()));
        let draft = node.draft(Spec::shell("awk '$2 == \"/\" { print $3 }' /proc/mounts"));
        let draft =
            draft.with(|draft| draft.rootfs = vec![snapshot("ext4", &image, "", &["loop"])]);
        assert_eq!(draft.launch().finish().success(), "ext4\n");
        lab::wait_until("the loop device is free again", || !lab::faults::is_attached(&image));
    });
}

#[test]
fn a_rootfs_that_came_ready_is_used_and_left_mounted() {
    lab::test(|node| {
        let root = node.scratch();
        shell(&format!("mount -t tmpfs tmpfs {root:?}; cp -a {:?}/. {root:?}", node.tree()));
        let spec = Spec::shell("echo made >/file").set("root.path", root.to_str());
        node.draft(spec).with(|draft| draft.rootfs.clear()).launch().finish().success();
        assert_eq!(shell(&format!("cat {root:?}/file; umount {root:?}")), "made\n");
    });
}

#[test]
fn mounts_nest_in_order_with_their_flags() {
    lab::test(|node| {
        let host = node.scratch();
        fs::write(host.join("file"), "from the host\n").unwrap();
        let script = format!("{FLAGS} cat /a/deep/file; echo back >/rw/new; flags / /a /a/ro /rw");
        let spec = Spec::shell(&script)
            .set("root.readonly", true)
            .mount("tmpfs", "/a", "ro noexec noatime")
            .bind(host.join("file"), "/a/deep/file", "bind")
            .bind(&host, "/a/ro", "rbind rw nosuid ro")
            .bind(&host, "/rw", "rbind ro rw");
        let flags = "ro,relatime\nro,noexec,noatime\nro,nosuid,relatime\nrw,relatime\n";
        assert_eq!(node.output(spec), format!("from the host\n{flags}"));
        assert_eq!(fs::read_to_string(host.join("new")).unwrap(), "back\n");
    });
}

#[test]
fn a_target_behind_symlinks_is_made_where_they_lead_inside_the_root() {
    lab::test(|node| {
        let draft = node.draft(Spec::shell("grep -o ' /[a-z/]*volume' /proc/mounts").mount(
            "tmpfs",
            "/first/volume",
            "",
        ));
        shell(&format!(
            "cd {:?}; ln -s etc/../second first; ln -s /../../not/yet second",
            draft.upper
        ));
        assert_eq!(draft.launch().finish().success(), " /not/yet/volume\n");
    });
}

#[test]
fn dev_has_the_standard_nodes_and_the_specs_own() {
    lab::test(|node| {
        let device = json!({"path": "/dev/sub/mine", "type": "b", "major": 240, "minor": 3, "fileMode": 0o640, "uid": 5, "gid": 6});
        let script = "cd /dev; ls | grep -v core | xargs; stat -c '%A %u:%g %t:%T' null sub/mine; readlink ptmx";
        let names =
            "fd full mqueue null ptmx pts random shm stderr stdin stdout sub tty urandom zero";
        let expected = format!("{names}\ncrw-rw-rw- 0:0 1:3\nbrw-r----- 5:6 f0:3\npts/ptmx\n");
        assert_eq!(node.output(Spec::shell(script).push("linux.devices", device)), expected);
    });
}

#[test]
fn masked_paths_are_empty_and_read_only_paths_refuse_writes() {
    lab::test(|node| {
        let script = "wc -c </etc/group; ls -A /home /sys/firmware | xargs; touch /home/x /root/x 2>&1; echo 1 2>&1 >/proc/sys/kernel/shmmni";
        let spec = ["/etc/group", "/home", "/absent"]
            .into_iter()
            .fold(Spec::shell(script), |spec, path| spec.push("linux.maskedPaths", path));
        let output = node
            .launch(
                spec.push("linux.readonlyPaths", "/root").push("linux.readonlyPaths", "/absent"),
            )
            .finish();
        assert!(output.stdout.starts_with("0\n/home: /sys/firmware:\n"), "{output:?}");
        assert_eq!(output.stdout.matches("Read-only file system").count(), 3, "{output:?}");
    });
}

#[test]
fn none_of_the_hosts_mounts_is_visible_with_or_without_a_pivot() {
    lab::test(|node| {
        for (no_pivot_root, propagation) in [(false, ""), (true, ""), (true, "rshared")] {
            let options = Options { no_pivot_root, ..Options::default() };
            let spec = Spec::idle().set("linux.rootfsPropagation", propagation);
            let on_host = fs::read_to_string("/proc/self/mountinfo").unwrap().lines().count();
            let task = node.draft(spec).with(|draft| draft.options = Some(options)).launch();
            assert_eq!(
                task.output("cut -d' ' -f5 /proc/self/mountinfo | cut -d/ -f2 | sort -u | xargs"),
                "dev proc sys\n"
            );
            assert_eq!(
                fs::read_to_string("/proc/self/mountinfo").unwrap().lines().count(),
                on_host + 1,
                "only the rootfs"
            );
        }
    });
}

#[test]
fn the_root_can_be_a_read_only_path_and_cannot_be_masked() {
    lab::test(|node| {
        let spec = Spec::shell("touch /dev/shm/x; touch /x 2>&1 || true");
        let said = node.output(spec.push("linux.readonlyPaths", "/"));
        assert_eq!(said, "touch: /x: Read-only file system\n");
        let refusal = node.refusal(Spec::idle().push("linux.maskedPaths", "/"));
        lab::assert_contains(refusal, "it is the container's root");
    });
}

#[test]
fn a_snapshot_may_be_one_that_a_fuse_helper_mounts() {
    lab::test(|node| {
        for helper in ["/usr/sbin/mount.fuse3", "/usr/bin/fuse-overlayfs"].map(Path::new) {
            if !helper.exists() {
                return lab::cannot_run("it needs fuse3 and fuse-overlayfs");
            }
            let on_the_path = node.shim().with_file_name(helper.file_name().unwrap());
            std::os::unix::fs::symlink(helper, on_the_path).unwrap();
        }
        let mut draft = node.draft(Spec::idle());
        draft.rootfs[0].r#type = "fuse3.fuse-overlayfs".into();
        let kind = draft.launch().output("touch /new; awk '$2 == \"/\" { print $3 }' /proc/mounts");
        assert_eq!(kind, "fuse.fuse-overlayfs\n");
    });
}

/// As Kubernetes passes a raw block volume.
#[test]
fn a_device_can_have_another_name_in_a_user_namespace() {
    lab::test(|node| {
        let device = json!({"path": "/dev/volume", "type": "c", "major": 1, "minor": 5, "fileMode": 0o600, "uid": 7});
        let spec = Spec::shell("stat -c '%t:%T %a %u' /dev/volume; head -c 3 /dev/volume | wc -c");
        let mut draft = node.draft(spec.push("linux.devices", device).user_namespace(100_000));
        draft.rootfs[0]
            .options
            .extend(["uidmap", "gidmap"].map(|key| format!("{key}=0:100000:65536")));
        std::os::unix::fs::chown(&draft.upper, Some(100_000), Some(100_000)).unwrap();
        assert_eq!(draft.launch().finish().success(), "1:5 600 7\n3\n");
    });
}
