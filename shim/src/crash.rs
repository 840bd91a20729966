//! Fault injection: places at which a test can have the shim killed. Release builds have none.

#[cfg(not(debug_assertions))]
pub fn point(_name: &str) {}

/// Kills the shim if the file `/run/containerd-shim-crash/NAME` exists, which is then removed.
/// If the file says `stop`, the shim is only stopped.
/// A helper carries on until its parent's death reaches it, as it would in earnest.
#[cfg(debug_assertions)]
pub fn point(name: &str) {
    use std::fs;
    use std::sync::OnceLock;

    use nix::sys::signal::{SIGKILL, SIGSTOP, kill};
    use nix::unistd::Pid;

    // The first point is passed in the shim itself, and helpers inherit the answer.
    static SHIM: OnceLock<Pid> = OnceLock::new();
    let shim = *SHIM.get_or_init(Pid::this);
    let trigger = format!("/run/containerd-shim-crash/{name}");
    if let Ok(wish) = fs::read(&trigger).and_then(|wish| fs::remove_file(trigger).map(|()| wish)) {
        let _ = kill(shim, if wish == b"stop" { SIGSTOP } else { SIGKILL });
    }
}
