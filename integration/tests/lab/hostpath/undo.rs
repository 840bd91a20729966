//! The directory that containerd makes for a missing source.

use std::sync::Barrier;
use std::{fs, thread};

use lab::faults::{DeadMount, Mounted};
use lab::{IMAGE, RUNTIME, assert_contains, cri, procs, shell, wait_until};

use super::{ANNOTATION, assert_empty, mounting, refusal, try_pod, without_waiting};

const STATIC: (&str, &str) = ("kubernetes.io/config.source", "file");

#[test]
fn it_is_removed_with_its_parents_and_the_refusal_says_what_to_do() {
    lab::test(|node| {
        without_waiting(node, "");
        let (pod, top) = (node.pod(), node.scratch());
        let path = top.join("secrets/manager/kubeconfig");
        let container = mounting(&pod, &path);
        assert!(path.is_dir());
        assert_contains(
            refusal(&container),
            format!(
                "hostPath {path:?}: expected an existing path, found nothing (no such file or directory) and \
                 removed the directory that containerd made there; create it on the node"
            ),
        );
        assert_empty(&top);
        wait_until("each removal is logged", || {
            node.log().matches("with mode 755, born at").count() == 3
        });
    });
}

#[test]
fn a_file_that_comes_in_time_is_mounted_and_the_wait_holds_up_nobody() {
    lab::test(|node| {
        node.configure("[hostpath]\nwait = '80s'");
        let (pod, path) = (node.pod(), node.scratch().join("late"));
        let container = mounting(&pod, &path);
        thread::scope(|scope| {
            let start = scope.spawn(|| container.start());
            wait_until("the directory is gone", || !path.exists());
            pod.run("exec payload pause").stop(0).unwrap();
            assert!(!start.is_finished());
            fs::write(&path, "at last").unwrap();
            start.join().unwrap().unwrap();
        });
        assert_eq!(container.output("cat /volume"), "at last");
    });
}

#[test]
fn each_mode_treats_ordinary_static_and_ruled_paths_as_documented() {
    lab::test(|node| {
        for (mode, starts) in [
            ("refuse", [false; 3]),
            ("static", [true, false, false]),
            ("warn", [true; 3]),
            ("allow", [true; 3]),
        ] {
            let top = node.scratch();
            let rule = format!("[[hostpath.rule]]\npath = '{}/r*'\ntype = ''", top.display());
            without_waiting(node, &format!("missing = '{mode}'\n{rule}"));
            let cases = [("ordinary", &[][..]), ("static", &[STATIC]), ("ruled", &[])];
            for ((name, annotations), starts) in cases.into_iter().zip(starts) {
                let (pod, path) = (try_pod(node, annotations).unwrap(), top.join(name));
                assert_eq!(
                    [mounting(&pod, &path).start().is_ok(), path.is_dir()],
                    [starts; 2],
                    "{mode}, {name}"
                );
                let warning = format!("{}\\\" was missing", path.display());
                wait_until("the warning is as it should be", || {
                    node.log().contains(&warning) == (starts && mode != "allow")
                });
            }
        }
    });
}

#[test]
fn a_create_that_fails_for_another_reason_still_removes_it() {
    lab::test(|node| {
        without_waiting(node, "");
        let (pod, top) = (node.pod(), node.scratch());
        let unsupported = pod.create(&["true"], |config| {
            cri::mount(config, top.join("a"), "/volume");
            cri::security(config).masked_paths = vec!["a\0b".into()];
        });
        assert_contains(refusal(&unsupported.unwrap()), "NUL");
        node.configure("\n[hostpath]\nmising = 'warn'");
        let message = refusal(&mounting(&pod, &top.join("b")));
        assert_contains(
            message,
            "/etc/containerd-shim-rust/config.toml: line 3: unknown field `mising`",
        );
        assert_empty(&top);
        // Nor does the broken file stop a teardown.
        pod.remove().unwrap();
    });
}

#[test]
fn what_the_host_has_made_stays_and_so_does_what_has_no_birth_time() {
    lab::test(|node| {
        without_waiting(node, "");
        let (pod, ramfs) = (node.pod(), Mounted::new(node, "-t ramfs ramfs"));
        for path in (0..10).map(|_| node.scratch()).chain([ramfs.0.join("missing")]) {
            mounting(&pod, &path).start().unwrap();
            assert!(path.is_dir());
        }
        pod.remove().unwrap();
    });
}

#[test]
fn of_two_pods_that_name_one_missing_path_neither_ever_runs() {
    lab::test(|node| {
        without_waiting(node, "");
        let (pods, together) = ([node.pod(), node.pod()], Barrier::new(2));
        let paths: Vec<_> = (0..200).map(|_| node.scratch().join("parent/file")).collect();
        let attempts = |pod| {
            let attempt = |path| {
                together.wait();
                // containerd's own mkdir can lose its parent to the other's undo.
                let created =
                    cri::Pod::create(pod, &["true"], |config| cri::mount(config, path, "/volume"));
                created.is_ok_and(|container| {
                    [container.start().is_ok(), container.remove().is_err()] != [false; 2]
                })
            };
            paths.iter().filter(|path| attempt(*path)).count()
        };
        let started = thread::scope(|scope| {
            pods.each_ref().map(|pod| scope.spawn(|| attempts(pod))).map(|it| it.join().unwrap())
        });
        assert_eq!(started, [0, 0]);
        assert_eq!(paths.iter().filter(|path| path.exists()).count(), 0);
    });
}

#[test]
fn a_pod_that_would_take_the_directory_waits_for_its_makers_verdict() {
    lab::test(|node| {
        for (own, types) in [("parent/file", "=DirectoryOrCreate"), ("parent", "=")] {
            without_waiting(node, "");
            let top = node.scratch();
            let annotation = format!("{}{types}", top.join(own).display());
            let (maker, other) = (node.pod(), try_pod(node, &[(ANNOTATION, &annotation)]).unwrap());
            let first = mounting(&maker, &top.join("parent/file"));
            assert_contains(
                refusal(&mounting(&other, &top.join(own))),
                "made for another container",
            );
            refusal(&first);
            assert_empty(&top);
        }
    });
}

#[test]
fn a_static_pod_is_held_at_the_gate_and_no_other_is() {
    lab::test(|node| {
        without_waiting(node, "");
        let path = node.scratch().join("kubeconfig");
        let types = format!("\u{feff} {}/ = file,\r\n", path.display());
        let error = try_pod(node, &[STATIC, (ANNOTATION, &types)]).err().unwrap();
        assert_contains(
            error.message(),
            format!("hostPath {path:?}: expected a file, found nothing"),
        );
        drop(try_pod(node, &[(ANNOTATION, &types)]).unwrap());
        fs::write(&path, "").unwrap();
        drop(try_pod(node, &[STATIC, (ANNOTATION, &types)]).unwrap());
    });
}

#[test]
fn a_source_on_a_hung_mount_fails_at_a_deadline() {
    lab::test(|node| {
        let dead = DeadMount::new(node);
        let spec = lab::Spec::idle().bind(dead.path.join("x"), "/volume", "rbind");
        assert_contains(node.refusal(spec), "its filesystem did not answer within 10 s");
        // The directory above it is healthy.
        mounting(&node.pod(), dead.path.parent().unwrap()).start().unwrap();
    });
}

#[test]
fn calling_off_a_create_ends_its_wait() {
    lab::test(|node| {
        node.configure("[hostpath]\nwait = '80s'");
        let member = lab::json!({"io.kubernetes.cri.container-type": "container"});
        let spec = lab::Spec::idle().bind(node.scratch().join("never"), "/volume", "rbind");
        let bundle = node.write_bundle(node.draft(spec.set("annotations", member)));
        let (shim, id) = (bundle.start_shim(b""), &bundle.id);
        thread::scope(|scope| {
            let create = scope.spawn(|| shim.create(&bundle));
            wait_until("it waits", || procs::all().iter().any(|stat| stat.comm == "shim:hostpath"));
            lab::ask!(shim, "Kill", KillRequest { id: id, signal: 9_u32 }).unwrap_err();
            lab::ask!(shim, "Delete", DeleteRequest { id: id }).unwrap_err();
            assert_contains(create.join().unwrap().unwrap_err().message, "gave up");
        });
    });
}

#[test]
fn through_ctr_a_missing_source_is_an_error_and_nothing_is_made() {
    lab::test(|node| {
        node.import_image();
        let top = node.scratch();
        let mount = format!("type=bind,src={}/a/b,dst=/volume,options=rbind", top.display());
        let done = node
            .ctr()
            .args([
                "run",
                "--rm",
                "--runtime",
                RUNTIME,
                "--mount",
                &mount,
                IMAGE,
                "missing",
                "true",
            ])
            .output()
            .unwrap();
        assert_contains(
            String::from_utf8_lossy(&done.stderr),
            "/a/b\": expected an existing path, found nothing",
        );
        assert_eq!((done.status.success(), shell(&format!("ls {top:?}"))), (false, String::new()));
    });
}
