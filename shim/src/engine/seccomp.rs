//! Compiling, caching and loading a seccomp profile.

use std::fs::{self, DirBuilder, File};
use std::io::{Read, Seek, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::net::UnixStream;
use std::path::Path;

use libseccomp::{
    ScmpAction, ScmpArch, ScmpArgCompare, ScmpCompareOp, ScmpFilterContext, ScmpSyscall,
    ScmpVersion,
};
use nix::sys::memfd::{MFdFlags, memfd_create};
use runtime_spec::hooks::Status;
use runtime_spec::seccomp::{Action, Condition, Filter, Operator, Seccomp, enosys_guard};

use super::{Launch, Role};
use crate::child::send_with_fds;
use crate::error::{Context, Result, fail};
use crate::sys::pidfd::Pidfd;
use crate::{names, sys};

pub(super) struct Program {
    code: Vec<u8>,
    flags: u32,
}

impl Program {
    /// Compiling takes longer than the rest of a container's start, so programs are kept on disk.
    pub fn new(seccomp: &Seccomp) -> Result<Self> {
        let source = format!("{} {} {:?}", names::VERSION, ScmpVersion::current()?, seccomp.filter);
        let key = names::digest(source.as_bytes());
        // Two digits choose the file, which bounds the cache without any eviction.
        let slot = Path::new(names::SECCOMP_CACHE).join(&key[..2]);
        let cached =
            fs::read(&slot).ok().and_then(|file| Some(file.strip_prefix(key.as_bytes())?.to_vec()));
        let code = match cached {
            Some(code) => code,
            None => {
                let code = compile(&seccomp.filter).context("compile linux.seccomp")?;
                store(&slot, &[key.as_bytes(), &code].concat()).or_warn("cache a seccomp program");
                code
            }
        };
        Ok(Self { code, flags: seccomp.flags })
    }

    pub fn load(&self) -> Result<Option<OwnedFd>> {
        sys::security::load_seccomp(self.code.as_chunks().0, self.flags)
            .context("load linux.seccomp")
    }
}

fn store(slot: &Path, content: &[u8]) -> Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(names::SECCOMP_CACHE)?;
    let draft = slot.with_extension(std::process::id().to_string());
    let stored = fs::write(&draft, content).and_then(|()| fs::rename(&draft, slot));
    Ok(stored.inspect_err(|_| drop(fs::remove_file(&draft)))?)
}

fn compile(filter: &Filter) -> Result<Vec<u8>> {
    const BINARY_TREE: u32 = 2;
    let mut context = ScmpFilterContext::new(action(filter.default_action))?;
    context.set_ctl_optimize(BINARY_TREE)?;
    let mut architectures = vec![ScmpArch::native()];
    for name in &filter.architectures {
        let architecture = name.parse()?;
        if !architectures.contains(&architecture) {
            context.add_arch(architecture)?;
            architectures.push(architecture);
        }
    }
    for rule in &filter.rules {
        let conditions: Vec<_> = rule.conditions.iter().map(comparison).collect();
        for name in &rule.names {
            // Profiles name calls of other architectures and of newer kernels.
            if let Ok(call) = ScmpSyscall::from_name(name) {
                context
                    .add_rule_conditional(action(rule.action), call, &conditions)
                    .context(name)?;
            }
        }
    }

    let mut code = Vec::new();
    if filter.hides_newer_calls() {
        code.extend(
            architectures.iter().filter_map(|arch| guard(filter, *arch)).flatten().flatten(),
        );
    }
    let mut exported = File::from(memfd_create(c"seccomp", MFdFlags::MFD_CLOEXEC)?);
    context.export_bpf(&exported)?;
    exported.rewind()?;
    exported.read_to_end(&mut code)?;
    Ok(code)
}

fn guard(filter: &Filter, architecture: ScmpArch) -> Option<[[u8; 8]; 6]> {
    let audit_arch = match architecture {
        ScmpArch::X8664 | ScmpArch::X32 => 0xc000_003e,
        ScmpArch::X86 => 0x4000_0003,
        ScmpArch::Aarch64 => 0xc000_00b7,
        ScmpArch::Arm => 0x4000_0028,
        _ => return None,
    };
    let names = filter.rules.iter().flat_map(|rule| &rule.names);
    let calls = names.filter_map(|name| ScmpSyscall::from_name_by_arch(name, architecture).ok());
    // libseccomp gives a negative number to a call that the architecture lacks.
    let highest = calls.filter_map(|call| u32::try_from(i32::from(call)).ok()).max()?;
    Some(enosys_guard(audit_arch, highest))
}

fn action(action: Action) -> ScmpAction {
    match action {
        Action::Allow => ScmpAction::Allow,
        Action::Errno(errno) => ScmpAction::Errno(errno.into()),
        Action::KillProcess => ScmpAction::KillProcess,
        Action::KillThread => ScmpAction::KillThread,
        Action::Log => ScmpAction::Log,
        Action::Notify => ScmpAction::Notify,
        Action::Trace(data) => ScmpAction::Trace(data),
        Action::Trap => ScmpAction::Trap,
    }
}

fn comparison(condition: &Condition) -> ScmpArgCompare {
    let (op, operand) = match condition.op {
        Operator::ScmpCmpNe => (ScmpCompareOp::NotEqual, condition.value),
        Operator::ScmpCmpLt => (ScmpCompareOp::Less, condition.value),
        Operator::ScmpCmpLe => (ScmpCompareOp::LessOrEqual, condition.value),
        Operator::ScmpCmpEq => (ScmpCompareOp::Equal, condition.value),
        Operator::ScmpCmpGe => (ScmpCompareOp::GreaterEqual, condition.value),
        Operator::ScmpCmpGt => (ScmpCompareOp::Greater, condition.value),
        Operator::ScmpCmpMaskedEq => {
            (ScmpCompareOp::MaskedEqual(condition.value), condition.value_two)
        }
    };
    ScmpArgCompare::new(condition.index.into(), op, operand)
}

/// In the builder: passes the process's listener on to the agent that will answer for it.
pub(super) fn send_listener(launch: &Launch, process: &Pidfd, fd: i32) -> Result<()> {
    let Some(agent) = launch.plan.seccomp.as_ref().and_then(|seccomp| seccomp.listener.as_ref())
    else {
        fail!("linux.seccomp has no listener");
    };
    let state = match launch.role {
        Role::Init { .. } => launch.container.state(Status::Creating, Some(process.pid)),
        Role::Exec { init } => launch.container.state(Status::Running, Some(init.pid)),
    };
    let message = serde_json::to_vec(&serde_json::json!({
        "ociVersion": runtime_spec::OCI_VERSION,
        "fds": ["seccompFd"],
        "pid": process.pid.as_raw(),
        "metadata": agent.metadata,
        "state": state,
    }))?;
    let listener = process.get_fd(fd).context("fetch the seccomp listener")?;
    let send = || -> Result<()> {
        let mut socket = UnixStream::connect(&agent.socket)?;
        let sent = send_with_fds(socket.as_fd(), &message, &[listener.as_fd()])?;
        Ok(socket.write_all(&message[sent..])?)
    };
    send().context(format_args!("reach the seccomp agent at {:?}", agent.socket))
}
