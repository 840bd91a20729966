//! `make bench`: this shim beside the stock one, in one run. `docs/performance.md` gives the method.
//!
//! Arguments name the parts to run: pods, logging, output, mount-count, exec-count, pod-count and bounds.

mod bounds;
mod measures;
mod report;

use lab::{Node, Setup};

use self::measures::Measure;
use self::report::Table;

/// The handlers. Ratios are the first to the last.
const RUNTIMES: [&str; 3] = ["rust", "runc", "crun"];

fn main() {
    let setup = Setup::from_env();
    if setup.runc.is_none() || setup.crun.is_none() {
        eprintln!(
            "The benchmark needs runc and crun: install micromamba, or set LAB_RUNC and LAB_CRUN."
        );
        std::process::exit(1);
    }
    let node = Node::start(setup);
    // From disk, as the stock shim and the runtimes are, and not from the node's tmpfs.
    std::fs::remove_file(node.shim()).unwrap();
    std::os::unix::fs::symlink(lab::program("containerd-shim-rust-v2"), node.shim()).unwrap();
    node.await_cri();
    println!(
        "containerd {}, cgroup {}",
        node.version(),
        if node.is_cgroup_v2() { "v2" } else { "v1" }
    );

    // Each with its number of rounds. The runtimes take turns within a round.
    let parts: [(&str, u32, Measure); 6] = [
        ("pods", 40, measures::pod_life),
        ("logging", 1, measures::logging),
        ("output", 3, measures::output),
        ("mount-count", 15, measures::mount_count),
        ("exec-count", 3, measures::exec_count),
        ("pod-count", 1, measures::pod_count),
    ];
    let wanted: Vec<_> = std::env::args().skip(1).collect();
    let (mut table, begun) = (Table::default(), std::time::Instant::now());
    for (name, rounds, measure) in parts {
        if !wanted.is_empty() && !wanted.iter().any(|it| it == name) {
            continue;
        }
        eprintln!("Measuring {name}, at {} s", begun.elapsed().as_secs());
        for round in 0..rounds {
            for turn in 0..RUNTIMES.len() {
                let column = (turn + round as usize) % RUNTIMES.len();
                measure(&node, RUNTIMES[column], &mut |row, value| table.add(row, column, value));
            }
        }
        // So that a run that is cut short still leaves its figures.
        std::fs::write(lab::program("performance.md"), table.markdown()).unwrap();
        std::fs::write(lab::program("performance.svg"), table.chart()).unwrap();
    }
    print!("\n{}", table.markdown());
    if wanted.is_empty() {
        let (median, longest) = measures::directory_lifetime(&node);
        println!(
            "\nA directory made for a missing hostPath lasted {median:.1} ms (at most {longest:.1})."
        );
        println!("The chart is in {}", lab::program("performance.svg").display());
    }
    if wanted.is_empty() || wanted.iter().any(|it| it == "bounds") {
        let (table, all_held) = bounds::measure(&node);
        print!("\n{table}");
        if !all_held {
            drop(node);
            eprintln!("A bound of docs/guarantees.md was exceeded.");
            std::process::exit(1);
        }
    }
}
