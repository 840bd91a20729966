//! `start`: leaves a shim running for one task, and prints its address.

use std::env;
use std::ffi::CString;
use std::fs::{self, File};
use std::os::unix::ffi::OsStringExt;
use std::path::Path;

use containerd_shim_protos::bootstrap_api::{BootstrapParams, LogLevel};
use nix::fcntl::AtFlags;
use nix::unistd;
use protobuf::Message;
use protobuf::well_known_types::any::Any;
use runtime_spec::cgroup_path::CgroupPath;

use super::flags::Flags;
use crate::base::error::{Context, Result, fail, unless_gone};
use crate::base::logger::Subject;
use crate::base::names;
use crate::cgroup::Cgroup;
use crate::child::Helper;
use crate::cleanup::leftover;
use crate::cleanup::record::RecordFile;
use crate::linux::identity::{OWN_BINARY, read_only_binary};
use crate::node::socket;
use crate::service::options::Options;
use crate::{hostpath, sys};

/// The first with `cgroup.kill`, and so with every other call that the engine is built on.
const OLDEST_KERNEL: (u32, u32) = (5, 14);

/// What the shim is started with, whichever way containerd said it.
struct Parameters {
    options: Options,
    debug: bool,
    events_address: Option<String>,
    socket_directory: Option<String>,
}

pub(super) fn run(flags: &Flags, input: &[u8]) -> Result<String> {
    runtime_spec::check_id("-namespace", &flags.namespace)?;
    runtime_spec::check_id("-id", &flags.id)?;
    let bundle = env::current_dir().context("find the bundle")?;
    if let Some(record) =
        RecordFile::of(&bundle, &flags.id).recover()?.filter(|record| record.shim.has_live_group())
    {
        fail!("task {} already exists, in shim {}", flags.id, record.shim.pid);
    }
    // Its error would only crowd out the cause, in the one line that containerd shows.
    leave_shim(flags, input, &bundle)
        .inspect_err(|_| drop(hostpath::undo(&flags.id, &bundle, None)))
}

fn leave_shim(flags: &Flags, input: &[u8], bundle: &Path) -> Result<String> {
    check_kernel()?;
    check_real_root()?;
    let parameters = Parameters::decode(flags, input).context("runtime options")?;
    let directory = Path::new(parameters.socket_directory.as_deref().unwrap_or(names::SOCKETS));
    let bundles = bundle.parent().unwrap_or(bundle);

    // Another task's trouble must not stop this one. These come first because they probe the sockets
    // of dead shims: a new shim of the same name would take that for its client's leaving.
    let _ = leftover::resume_all(bundles);
    let _ = socket::sweep(directory, bundles);

    let conventional = socket::path_in(directory, &flags.address, &flags.namespace, &flags.id);
    let path = socket::choose(conventional, bundle, &flags.id);
    // The plain form is the one that every containerd takes, and gets each task its own `delete`.
    let address = format!("unix://{}", path.display());
    fs::write("address", &address).context("write the bundle's address file")?;
    spawn_shim(flags, &parameters, &path, bundle)?;
    Ok(address)
}

impl Parameters {
    /// containerd 2.3 sends `BootstrapParams`; earlier ones send the options alone. Each decodes
    /// as the other without error, so only the content tells them apart.
    fn decode(flags: &Flags, input: &[u8]) -> Result<Self> {
        let is_for_us = |params: &BootstrapParams| {
            params.instance_id == flags.id && params.namespace == flags.namespace
        };
        let Some(params) = BootstrapParams::parse_from_bytes(input).ok().filter(is_for_us) else {
            let options = Options::decode(&Any::parse_from_bytes(input)?)?;
            return Ok(Self {
                options,
                debug: flags.debug,
                events_address: None,
                socket_directory: None,
            });
        };
        let extensions = params.extensions.iter().map(|extension| &*extension.value);
        let options =
            extensions.filter(|any| any.type_url.ends_with("Options")).map(Options::decode).next();
        Ok(Self {
            options: options.transpose()?.unwrap_or_default(),
            debug: flags.debug || params.log_level.value() <= LogLevel::LOG_LEVEL_DEBUG as i32,
            events_address: Some(params.containerd_ttrpc_address)
                .filter(|address| !address.is_empty()),
            socket_directory: params.socket_dir.filter(|directory| !directory.is_empty()),
        })
    }
}

fn spawn_shim(flags: &Flags, parameters: &Parameters, socket: &Path, bundle: &Path) -> Result<()> {
    let mut args = vec![
        names::BINARY,
        "-namespace",
        &flags.namespace,
        "-id",
        &flags.id,
        "-address",
        &flags.address,
    ];
    let Subject { pod, container } = crate::node::bundle::read_subject(".".as_ref());
    // Kubernetes' own names are short and plain. Any other must not stop the task.
    let is_plain = |name: &&str| name.len() <= 512 && !name.contains('\0');
    for (flag, name) in [("-pod", &pod), ("-container", &container)] {
        args.extend(name.as_deref().filter(is_plain).into_iter().flat_map(|name| [flag, name]));
    }
    args.extend(parameters.debug.then_some("-debug").into_iter().chain(["serve"]));
    let args = args.into_iter().map(CString::new).collect::<Result<Vec<_>, _>>()?;
    let events =
        parameters.events_address.iter().map(|address| ("TTRPC_ADDRESS".into(), address.into()));
    let env = events
        .chain(env::vars_os())
        .map(|(name, value)| CString::new([name.into_vec(), value.into_vec()].join(&b'=')));
    let env = env.collect::<Result<Vec<_>, _>>()?;

    let shim = Helper::new(c"containerd-shim").on_parent_death(None).spawn(|_, _| {
        apply_shim_options(&parameters.options)?;
        let binary =
            read_only_binary(OWN_BINARY.as_ref()).context("bind the shim's binary read-only")?;
        // containerd waits for the end of this command's output.
        let null = File::options().write(true).open("/dev/null")?;
        unistd::dup2_stdout(&null)?;
        unistd::dup2_stderr(&null)?;
        // Here, and not in the parent: containerd kills that if its client leaves, and runs no `delete`.
        let listener = socket::listen(socket, bundle)?;
        let Err(errno) = unistd::dup2_stdin(listener)
            .and_then(|()| unistd::execveat(&binary, c"", &args, &env, AtFlags::AT_EMPTY_PATH));
        let _ = socket::remove(socket);
        Err(errno).context("execute the shim")
    })?;
    // The channel closes when the shim is executed, or brings the reason why not.
    shim.channel.receive::<()>()?;
    shim.release();
    Ok(())
}

fn apply_shim_options(options: &Options) -> Result<()> {
    if env::var_os("SCHED_CORE").is_some_and(|value| !value.is_empty()) {
        sys::process::create_core_scheduling_cookie().context("enable core scheduling")?;
    }
    let name = &options.shim_cgroup;
    if !name.is_empty() {
        let enter = || {
            Cgroup::locate(&CgroupPath::Absolute(name.trim_start_matches('/').into()))?
                .enter_existing()
        };
        enter().context(format_args!("ShimCgroup {name:?}"))?;
    }
    Ok(())
}

/// The engine makes devices and mounts that only the host's own root may.
fn check_real_root() -> Result<()> {
    let map = unless_gone(fs::read_to_string("/proc/self/uid_map"))?;
    let is_mapped = map.is_some_and(|map| map.split_whitespace().ne(["0", "0", "4294967295"]));
    if is_mapped || !unistd::geteuid().is_root() {
        fail!(
            "rootless containerd, or one inside a user namespace, is not supported; use runc there"
        );
    }
    Ok(())
}

/// Returns its release.
pub fn check_kernel() -> Result<String> {
    let release = nix::sys::utsname::uname()?.release().to_string_lossy().into_owned();
    check_release(&release).map(|()| release)
}

fn check_release(release: &str) -> Result<()> {
    let mut numbers =
        release.split(|c: char| !c.is_ascii_digit()).map(|number| number.parse().ok());
    let version = numbers.next().flatten().zip(numbers.next().flatten());
    if version.is_some_and(|version| version < OLDEST_KERNEL) {
        fail!(
            "Linux {}.{} or newer is needed, and this is {release}",
            OLDEST_KERNEL.0,
            OLDEST_KERNEL.1
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::check_release;

    #[test]
    fn an_old_kernel_is_named() {
        for release in ["5.14.0-70.el9.x86_64", "6.1.0-59-amd64", "10.0"] {
            assert!(check_release(release).is_ok(), "{release}");
        }
        let error = check_release("5.4.0-200-generic").unwrap_err();
        assert_eq!(
            error.to_string(),
            "Linux 5.14 or newer is needed, and this is 5.4.0-200-generic"
        );
    }
}
