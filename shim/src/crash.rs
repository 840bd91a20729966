//! Fault injection: places at which a test can have the shim killed. Release builds have none.

#[cfg(not(debug_assertions))]
pub fn point(_name: &str) {}

/// Kills the shim if the file `/run/containerd-shim-crash/NAME` exists, which is then removed.
/// A helper carries on until its parent's death reaches it, as it would in earnest.
#[cfg(debug_assertions)]
pub fn point(name: &str) {
    use std::sync::OnceLock;

    use nix::sys::signal::{SIGKILL, kill};
    use nix::unistd::Pid;

    // The first point is passed in the shim itself, and helpers inherit the answer.
    static SHIM: OnceLock<Pid> = OnceLock::new();
    let shim = *SHIM.get_or_init(Pid::this);
    if std::fs::remove_file(format!("/run/containerd-shim-crash/{name}")).is_ok() {
        let _ = kill(shim, SIGKILL);
    }
}
