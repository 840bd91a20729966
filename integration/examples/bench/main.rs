//! `make bench`: this shim beside the stock one, an earlier commit's and the floor, in one run.
//! `docs/performance.md` gives the method.
//!
//! Arguments name the parts to run: pods, logging, output, mount-count, exec-count, pod-count and bounds.

mod bounds;
mod measures;
mod report;

use std::fs;
use std::os::unix::fs::symlink;

use lab::{Node, Setup};
use nix::sys::signal::Signal;

use self::measures::Measure;
use self::report::Table;

/// The handlers, in the order of the table's columns.
const RUNTIMES: [&str; 5] = ["rust", "runc", "crun", "earlier", "floor"];
/// The first so many are this shim and the stock one. The next one runs containers too.
const WITH_STOCK: usize = 3;
const WITH_EARLIER: usize = 4;
const ALL: usize = RUNTIMES.len();

fn main() {
    let setup = Setup::from_env();
    if setup.runc.is_none() || setup.crun.is_none() {
        eprintln!(
            "The benchmark needs runc and crun: install micromamba, or set LAB_RUNC and LAB_CRUN."
        );
        std::process::exit(1);
    }
    let node = Node::start(setup);
    install_shims(&node);
    node.await_cri();
    println!(
        "containerd {}, cgroup {}",
        node.version(),
        if node.is_cgroup_v2() { "v2" } else { "v1" }
    );

    // Each with its number of rounds, and of runtimes. Those take turns within a round.
    let parts: [(&str, usize, usize, Measure); 6] = [
        ("pods", 60, ALL, measures::pod_life),
        ("logging", 1, WITH_EARLIER, measures::logging),
        ("output", 3, WITH_STOCK, measures::output),
        ("mount-count", 15, ALL, measures::mount_count),
        ("exec-count", 3, WITH_EARLIER, measures::exec_count),
        ("pod-count", 1, WITH_STOCK, measures::pod_count),
    ];
    let wanted: Vec<_> = std::env::args().skip(1).collect();
    let (mut table, begun) = (Table::default(), std::time::Instant::now());
    for (name, rounds, runtimes, measure) in parts {
        if !wanted.is_empty() && !wanted.iter().any(|it| it == name) {
            continue;
        }
        eprintln!("Measuring {name}, at {} s", begun.elapsed().as_secs());
        for round in 0..rounds {
            for turn in 0..runtimes {
                let column = (turn + round) % runtimes;
                measure(&node, RUNTIMES[column], &mut |row, value| table.add(row, column, value));
            }
        }
        // So that a run that is cut short still leaves its figures.
        fs::write(lab::program("performance.md"), table.markdown()).unwrap();
        fs::write(lab::program("performance.svg"), table.chart()).unwrap();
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

/// From disk, as the stock shim and the runtimes are, and not from the node's tmpfs.
fn install_shims(node: &Node) {
    fs::remove_file(node.shim()).unwrap();
    symlink(lab::program("containerd-shim-rust-v2"), node.shim()).unwrap();
    // It ends with the table of handlers.
    let mut config = fs::read_to_string(node.config_file()).unwrap();
    for name in ["earlier", "floor"] {
        let binary = node.shim().with_file_name(format!("containerd-shim-{name}-v2"));
        symlink(lab::program(name), binary).unwrap();
        config += &format!("{name} = {{ runtime_type = \"io.containerd.{name}.v2\" }}\n");
    }
    fs::write(node.config_file(), config).unwrap();
    node.restart_containerd(Signal::SIGTERM);
}
