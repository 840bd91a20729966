//! One spec for each thing that a mount can ask for.

use containerd_shim_protos::shim::oci::Options;
use lab::streams::Io;
use lab::{json, shell};

use super::cases::{MAPPED_ROOT, base, set};
use super::{Case, Volume, case, compare, with_runc};

#[test]
fn binds_and_filesystems() {
    with_runc(|node| {
        let volume = Volume::new(node);
        let bind = |name, options| case(name, base().bind(&volume.0, "/data", options));
        let propagating = |name, word| {
            case(
                name,
                base()
                    .bind(&volume.0, "/data", &format!("rbind {word}"))
                    .set("linux.rootfsPropagation", word),
            )
        };
        let no_pivot = Options { no_pivot_root: true, ..Options::default() };
        compare(
            node,
            [
                bind("bind", "bind"),
                bind("read-only rbind", "rbind rprivate ro nosuid"),
                bind("recursive flags", "rbind rro rnoexec rnoatime"),
                bind("access times", "rbind noatime nodiratime nosymfollow"),
                propagating("propagation to the container", "rslave"),
                propagating("propagation both ways", "rshared"),
                case("file bind", base().bind(volume.0.join("file"), "/data/sub/file", "rbind ro")),
                case(
                    "tmpfs",
                    base().mount("tmpfs", "/data", "ro size=1m").mount("tmpfs", "/tmp", "noexec"),
                ),
                case("tmpcopyup", base().mount("tmpfs", "/etc", "tmpcopyup")),
                set("read-only root", "root.readonly", true),
                case(
                    "masks",
                    base()
                        .push("linux.maskedPaths", "/etc/group")
                        .push("linux.readonlyPaths", "/etc"),
                ),
                Case { options: no_pivot, ..case("no pivot", base()) },
            ],
        );
    });
}

#[test]
fn flags_that_a_source_has_already() {
    with_runc(|node| {
        let volume = Volume::new(node);
        let source = volume.0.join("sub");
        shell(&format!("mount -o remount,bind,ro,nosuid,nodev,noatime,nodiratime {source:?}"));
        let bind = |options| base().bind(&source, "/data", options);
        let cases = [
            "bind",
            "bind ro",
            "bind rw",
            "bind noexec",
            "bind dev",
            "bind relatime",
            "bind diratime",
        ];
        compare(node, cases.map(|options| case(options, bind(options))));
        // There the kernel has locked them.
        let mapped = |options| case(options, bind(options).user_namespace(MAPPED_ROOT));
        compare(
            node,
            ["bind", "bind ro", "bind ro noexec"].map(|it| mapped(it).mapped_to(MAPPED_ROOT)),
        );
        let recursive = [
            "rbind rrelatime",
            "rbind rstrictatime",
            "rbind ratime rdiratime",
            "rbind rrw rsuid rdev",
        ];
        compare(
            node,
            recursive.map(|options| case(options, base().bind(&volume.0, "/data", options))),
        );
    });
}

#[test]
fn places_and_what_they_inherit() {
    with_runc(|node| {
        let volume = Volume::new(node);
        shell(&format!(
            "cd {:?}; ln -s made/here dangling; mkdir -m 2775 shared; chgrp 9 shared; mkdir -p closed/open; chmod 700 closed",
            volume.0
        ));
        let (file, with_volume) =
            (volume.0.join("file"), || base().bind(&volume.0, "/data", "rbind"));
        let terminal = Io { terminal: true, stdin: true, ..Io::default() };
        let closed = base().bind(volume.0.join("closed/open"), "/data", "bind");
        let device = |path, kind, major, minor| json!([{"path": path, "type": kind, "major": major, "minor": minor}]);
        let read_only_dev = base().unmount("/dev").mount("tmpfs", "/dev", "ro mode=755");
        let read_only_dev = read_only_dev.mount("devpts", "/dev/pts", "newinstance ptmxmode=0666");
        compare(
            node,
            [
                case("tmpfs on a directory", base().mount("tmpfs", "/etc", "")),
                case("relative destination", base().mount("tmpfs", "data", "")),
                case("relative source", base().bind("rootfs/etc", "/data", "bind")),
                case("dangling link", with_volume().bind(&file, "/data/dangling", "bind")),
                case("below set-group-id", with_volume().bind(&file, "/data/shared/a/b", "bind")),
                case(
                    "remount",
                    base().mount("tmpfs", "/data", "").mount(
                        "tmpfs",
                        "/data",
                        "remount noexec size=1m",
                    ),
                ),
                case("below a closed directory", closed.user_namespace(MAPPED_ROOT))
                    .mapped_to(MAPPED_ROOT),
                Case { io: terminal, ..case("read-only /dev", read_only_dev) },
                set("ptmx as a device", "linux.devices", device("/dev/ptmx", "c", 5, 2)),
                set("a fifo as a device", "linux.devices", device("/dev/pipe", "p", 0, 0)),
                set("shared root", "linux.rootfsPropagation", "shared"),
                set("unbindable root", "linux.rootfsPropagation", "unbindable"),
            ],
        );
    });
}

#[test]
fn id_maps_of_a_mounts_own() {
    with_runc(|node| {
        let volume = Volume::new(node);
        let mapped = |options| {
            let mut spec = base().bind(&volume.0, "/data", options);
            let mount = spec.0["mounts"].as_array_mut().unwrap().last_mut().unwrap();
            let map = json!([{"containerID": 0, "hostID": 700, "size": 100}]);
            (mount["uidMappings"], mount["gidMappings"]) = (map.clone(), map);
            case(options, spec)
        };
        compare(node, ["bind", "rbind", "rbind idmap", "rbind ridmap"].map(mapped));
    });
}
