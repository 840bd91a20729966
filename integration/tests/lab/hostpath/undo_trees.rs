//! The undo, when containerd has made several containers' paths, or a start has gone wrong.

use std::os::unix::fs::PermissionsExt;
use std::sync::Barrier;
use std::{fs, thread};

use lab::cri::{self, Pod};
use lab::{assert_contains, run, shell};

use super::{assert_empty, mounting, refusal, without_waiting};

const PAIRS: [[&str; 2]; 4] = [["x", "x/f"], ["x/f", "x"], ["x/f", "x/g"], ["x/a/f", "x/b/c/g"]];

#[test]
fn nested_and_sibling_paths_all_go_in_either_order() {
    lab::test(|node| {
        without_waiting(node, "");
        let pods = [node.pod(), node.pod()];
        for (names, order) in PAIRS.into_iter().flat_map(|it| [(it, [0, 1]), (it, [1, 0])]) {
            let top = node.scratch();
            let containers = [0, 1].map(|index| mounting(&pods[index], &top.join(names[index])));
            for index in order {
                assert!(containers[index].start().is_err(), "{names:?} {order:?}");
                containers[index].remove().unwrap();
            }
            assert_empty(&top);
        }
    });
}

#[test]
fn nested_and_sibling_paths_all_go_when_their_containers_start_at_once() {
    lab::test(|node| {
        without_waiting(node, "");
        let (pods, together) = ([node.pod(), node.pod()], Barrier::new(2));
        let rounds: Vec<_> =
            PAIRS.iter().cycle().take(60).map(|names| (node.scratch(), names)).collect();
        let attempts = |pod: &Pod, index: usize| {
            let starts = rounds.iter().filter(|(top, names)| {
                together.wait();
                let created =
                    pod.create(&["true"], |it| cri::mount(it, top.join(names[index]), "/volume"));
                together.wait();
                created.is_ok_and(|it| [it.start().is_ok(), it.remove().is_err()] != [false; 2])
            });
            starts.count()
        };
        let started = thread::scope(|scope| {
            let other = scope.spawn(|| attempts(&pods[1], 1));
            [attempts(&pods[0], 0), other.join().unwrap()]
        });
        assert_eq!(started, [0, 0]);
        rounds.iter().for_each(|(top, _)| assert_empty(top));
    });
}

#[test]
fn a_container_that_may_have_its_directory_gets_it_though_anothers_undo_has_taken_it() {
    lab::test(|node| {
        let top = node.scratch();
        without_waiting(node, "missing = 'static'");
        let strict = node.try_static_pod("file", "strict-node1").unwrap();
        let lenient = node.pod();
        let (first, second) =
            (mounting(&strict, &top.join("x/f")), mounting(&lenient, &top.join("x/g")));
        refusal(&first);
        second.start().unwrap();
        assert_eq!(shell(&format!("ls {top:?}/x")), "g\n");
    });
}

#[test]
fn a_directory_that_a_container_runs_with_stays_whoever_it_was_made_for() {
    lab::test(|node| {
        let (pod, parent) = (node.pod(), node.scratch().join("parent"));
        let strict = mounting(&pod, &parent.join("file"));
        node.configure("[hostpath]\nmissing = 'allow'");
        let lenient = mounting(&pod, &parent);
        lenient.start().unwrap();
        without_waiting(node, "");
        refusal(&strict);
        assert_eq!(lenient.output("touch /volume/new; ls /volume"), "new\n");
    });
}

#[test]
fn what_was_made_for_a_container_that_is_never_started_goes_at_the_next_attempt() {
    lab::test(|node| {
        without_waiting(node, "");
        let (pod, top) = (node.pod(), node.scratch());
        let _never_started = mounting(&pod, &top.join("parent/file"));
        refusal(&mounting(&pod, &top.join("parent/file")));
        assert_empty(&top);
    });
}

#[test]
fn a_default_acl_does_not_disguise_it() {
    lab::test(|node| {
        without_waiting(node, "");
        let (pod, top) = (node.pod(), node.scratch());
        shell(&format!("setfacl -d -m u::rwx,g::rx,o::- {top:?}"));
        let container = mounting(&pod, &top.join("parent/file"));
        assert_eq!(top.join("parent/file").metadata().unwrap().permissions().mode() & 0o777, 0o750);
        assert_contains(refusal(&container), "removed the directory");
        assert_empty(&top);
    });
}

#[test]
fn it_goes_whichever_step_refuses_the_container() {
    lab::test(|node| {
        without_waiting(node, "");
        let (pod, top) = (node.pod(), node.scratch());
        let oversized = pod.create(&["true"], |config| {
            cri::mount(config, top.join("a"), "/volume");
            config
                .envs
                .push(cri::api::KeyValue { key: "A".into(), value: "\u{1}".repeat(1 << 20) });
        });
        assert_contains(refusal(&oversized.unwrap()), "limit");
        assert_empty(&top);

        // There the shim cannot even make its socket.
        let container = mounting(&pod, &top.join("b"));
        let full =
            lab::faults::Mounted::at("/run/containerd/s".into(), "-t tmpfs -o nr_inodes=1 tmpfs");
        assert_contains(refusal(&container), "no space left");
        drop(full);
        assert_empty(&top);
    });
}

#[test]
fn what_was_made_for_a_start_that_never_reached_a_shim_goes_at_the_next_attempt() {
    lab::test(|node| {
        without_waiting(node, "");
        let (pod, top) = (node.pod(), node.scratch());
        let (path, away) = (top.join("parent/file"), node.shim().with_extension("away"));
        let first = mounting(&pod, &path);
        fs::rename(node.shim(), &away).unwrap();
        refusal(&first);
        fs::rename(away, node.shim()).unwrap();
        assert!(path.is_dir());
        assert_contains(refusal(&mounting(&pod, &path)), "removed the directory");
        assert_empty(&top);
    });
}

#[test]
fn the_log_and_check_say_so_when_containerd_shows_no_window() {
    lab::test(|node| {
        const WORDS: &str = "do not show when it created a container";
        without_waiting(node, "");
        let pod = node.pod();
        mounting(&pod, &node.scratch()).start().unwrap();
        assert!(!(run(&mut node.ctl(&["check"])) + &node.log()).contains(WORDS));

        // A pod's container, of which CRI's directories have no trace.
        let member = lab::json!({"io.kubernetes.cri.container-type": "container", "io.kubernetes.cri.container-name": "a"});
        let spec = lab::Spec::idle().bind(node.scratch(), "/volume", "rbind");
        let _task = node.launch(spec.set("annotations", member));
        node.wait_for_log(WORDS);
        assert_contains(run(&mut node.ctl(&["check"])), WORDS);
    });
}
