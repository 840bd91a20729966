//! The one image: busybox and the payload. No registry is involved.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::json;
use sha2::{Digest, Sha256};

use crate::{program, run};

pub const IMAGE: &str = "localhost/lab:1";

pub fn build_tree(tree: &Path) {
    for directory in ["bin", "etc", "root", "tmp", "home/user"] {
        fs::create_dir_all(tree.join(directory)).unwrap();
    }
    fs::set_permissions(tree.join("tmp"), fs::Permissions::from_mode(0o1777)).unwrap();
    fs::copy(program("payload"), tree.join("bin/payload")).unwrap();
    fs::copy(program("busybox"), tree.join("bin/busybox")).unwrap();
    for applet in run(Command::new(tree.join("bin/busybox")).arg("--list"))
        .lines()
        .filter(|name| *name != "busybox")
    {
        symlink("busybox", tree.join("bin").join(applet)).unwrap();
    }
    let users = "root:x:0:0::/root:/bin/sh\nuser:x:1000:1000::/home/user:/bin/sh\n";
    fs::write(tree.join("etc/passwd"), users).unwrap();
    fs::write(tree.join("etc/group"), "root:x:0:\nuser:x:1000:\n").unwrap();
}

/// Packs `tree` as `docker save` would. Its default command waits, so it serves as the sandbox too.
pub fn archive(tree: &Path, work: &Path, name: &str) -> PathBuf {
    let tar = |archive: &Path, from: &Path, members: &[&str]| {
        run(Command::new("tar").arg("-cf").arg(archive).arg("-C").arg(from).args(members));
    };
    tar(&work.join("layer.tar"), tree, &["."]);
    let digest = format!("sha256:{:x}", Sha256::digest(fs::read(work.join("layer.tar")).unwrap()));
    let config = json!({
        "architecture": if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" },
        "os": "linux",
        "config": {"Env": ["PATH=/bin"], "Cmd": ["/bin/payload", "pause"]},
        "rootfs": {"type": "layers", "diff_ids": [digest]},
    });
    let manifest = json!([{"Config": "config.json", "RepoTags": [name], "Layers": ["layer.tar"]}]);
    fs::write(work.join("config.json"), config.to_string()).unwrap();
    fs::write(work.join("manifest.json"), manifest.to_string()).unwrap();
    tar(&work.join("image.tar"), work, &["manifest.json", "config.json", "layer.tar"]);
    work.join("image.tar")
}
