//! Fault injection: places at which a test can have the shim killed. Release builds have none.

use nix::unistd::Pid;

#[cfg(not(debug_assertions))]
pub fn set_roles(_keeper: Pid, _server: Option<Pid>) {}

#[cfg(not(debug_assertions))]
pub fn point(_name: &str) {}

#[cfg(debug_assertions)]
thread_local! {
    static ROLES: std::cell::Cell<[Option<Pid>; 2]> = const { std::cell::Cell::new([None; 2]) };
}

/// Helpers inherit them.
#[cfg(debug_assertions)]
pub fn set_roles(keeper: Pid, server: Option<Pid>) {
    ROLES.set([Some(keeper), server]);
}

/// Does what the symlink `/run/containerd-shim-crash/NAME` says, and removes it. It is a link
/// because the keeper may open no file.
///
/// | Target | Effect |
/// |---|---|
/// | `server`, `keeper`, `both` | kills those |
/// | `self` | kills whichever process is there, a helper too |
/// | `stop` | stops the server |
/// | `abort-once` | aborts the process that is there |
/// | `abort` | does that each time: the link stays |
///
/// A helper carries on until its parent's death reaches it, as it would in earnest.
#[cfg(debug_assertions)]
pub fn point(name: &str) {
    use std::fs;

    use nix::sys::signal::{SIGABRT, SIGKILL, SIGSTOP, kill};

    let trigger = format!("/run/containerd-shim-crash/{name}");
    let Ok(wish) = fs::read_link(&trigger) else { return };
    let [keeper, server] = ROLES.get();
    let (victim, signal) = match wish.to_str() {
        Some("abort") => std::process::abort(),
        Some("server") => (server, SIGKILL),
        Some("keeper") => (keeper, SIGKILL),
        Some("self") => (Some(Pid::this()), SIGKILL),
        Some("abort-once") => (Some(Pid::this()), SIGABRT),
        Some("stop") => (server, SIGSTOP),
        // The process group is theirs alone. One signal leaves neither time to replace the other.
        _ => (nix::unistd::getpgid(keeper).ok().map(|it| Pid::from_raw(-it.as_raw())), SIGKILL),
    };
    if let Some(victim) = fs::remove_file(trigger).ok().and(victim) {
        let _ = kill(victim, signal);
    }
}
