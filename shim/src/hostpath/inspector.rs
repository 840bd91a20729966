//! Looking at each path, and doing what the verdict says.

use std::fs::{DirBuilder, File, Metadata};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;
use std::rc::Rc;
use std::thread::sleep;
use std::time::{Duration, Instant, SystemTime};

use nix::errno::Errno;
use runtime_spec::check_id;
use runtime_spec::hostpath::{Found, Origin, Pod, Policy, Type, Verdict, Volume};

use super::cri::Cri;
use super::origin::{Tracer, Tree};
use super::refusal::Refusal;
use super::seen::{self, Seen};
use super::{NO_WINDOW, Progress, symlinks};
use crate::base::error::{Context, Error, Result, Tolerate};
use crate::child::Channel;
use crate::engine::Fingerprint;
use crate::sys::mount;

const POLL: Duration = Duration::from_millis(50);
/// How long an undo waits for another container's shim to settle a directory within its own.
const LINGER: Duration = Duration::from_secs(1);

pub(super) struct Inspector<'a> {
    id: &'a str,
    pub bundle: &'a Path,
    pub pod: Pod<'a>,
    parent: &'a Channel,
    cri: Option<Cri>,
    pod_began: Option<SystemTime>,
    seen: Vec<Seen>,
}

pub(super) struct Observation {
    pub fingerprint: Fingerprint,
    pub origin: Origin,
    pub file: Option<Metadata>,
}

impl<'a> Inspector<'a> {
    pub fn new(id: &'a str, bundle: &'a Path, pod: Pod<'a>, parent: &'a Channel) -> Self {
        let sandbox = pod.sandbox("id").filter(|id| pod.is_member() && check_id("id", id).is_ok());
        let sandbox = sandbox.map(|id| bundle.with_file_name(id));
        let seen = sandbox.as_deref().map(seen::load).transpose();
        Self {
            id,
            bundle,
            pod,
            parent,
            cri: Cri::around(bundle).filter(|_| pod.is_member() || pod.is_sandbox()),
            pod_began: sandbox
                .and_then(|it| it.join("config.json").metadata().ok()?.modified().ok()),
            seen: seen
                .or_warn(format_args!("{id}: read its pod's hostPaths"))
                .flatten()
                .unwrap_or_default(),
        }
    }

    pub fn admit(&self, policy: &Policy, annotated: &[Volume], sources: &[&Path]) -> Result<()> {
        let has_window = |cri: &Cri| cri.window(self.id.as_ref()).is_some();
        if self.pod.is_member() && policy.undoes() && !self.cri.as_ref().is_some_and(has_window) {
            log::warn!("{}: {NO_WINDOW}", self.id);
        }
        let listed = self.seen.iter().map(|seen| &seen.volume).chain(annotated);
        let volumes: Vec<_> = listed.cloned().collect();
        let expect = |path| self.expected(policy, path, &volumes);
        let mut pending: Vec<_> =
            sources.iter().map(|path| Refusal::new(path, expect(path))).collect();
        // Only kubelet starts a container before its files can be expected to exist.
        let max_wait = if self.pod.is_member() { policy.wait } else { Duration::ZERO };
        let deadline = Instant::now() + max_wait;
        loop {
            // Every source gets its turn before any is refused, so that each undo is done.
            let mut failure = None;
            pending.retain_mut(|source| match self.settle(policy, source) {
                Ok(is_accepted) => !is_accepted,
                Err(error) => {
                    failure.get_or_insert(error);
                    false
                }
            });
            match (failure, pending.first()) {
                (Some(error), _) => return Err(error),
                (None, None) => return Ok(()),
                (None, Some(first)) if Instant::now() >= deadline => {
                    return Err(Error::failed(first));
                }
                (None, Some(_)) => sleep(POLL),
            }
        }
    }

    /// For a container that will not run.
    pub fn undo_all(&self, sources: &[&Path]) -> Result<()> {
        let (deadline, mut sources) = (Instant::now() + LINGER, sources.to_vec());
        loop {
            let doing = format_args!("{}: undo what containerd made", self.id);
            sources.retain(|path| self.undo(path).or_warn(doing) == Some(Tree::Contested));
            if sources.is_empty() || Instant::now() >= deadline {
                return Ok(());
            }
            sleep(POLL / 10);
        }
    }

    pub fn expected(&self, policy: &Policy, path: &Path, volumes: &[Volume]) -> Option<Type> {
        policy.expected(self.pod, path, volumes, |path| {
            self.announce(path);
            symlinks::resolve(path)
        })
    }

    /// Returns whether the source is accepted. If not, `source` says what is wrong so far.
    fn settle(&self, policy: &Policy, source: &mut Refusal) -> Result<bool> {
        let Refusal { path, expected, .. } = *source;
        // An undo, a creation, and the look that accepts it.
        for _ in 0..3 {
            let Observation { fingerprint, origin, .. } = self.look(path)?;
            source.note(fingerprint.found, origin);
            match policy.judge(self.pod, expected, fingerprint.found, origin) {
                verdict @ (Verdict::Mount | Verdict::Warn) => {
                    if verdict == Verdict::Warn {
                        let id = self.id;
                        log::warn!(
                            "{id}: hostPath {path:?} was missing, and the directory that containerd made in its place is mounted"
                        );
                    }
                    self.parent.send(&Progress::Accepted(path.to_owned(), fingerprint), &[])?;
                    return Ok(true);
                }
                Verdict::Undo => drop(self.undo(path)?),
                Verdict::Create => create(path, expected)?,
                Verdict::Absent => break,
                Verdict::WrongType => return Err(Error::failed(source)),
            }
        }
        Ok(false)
    }

    pub fn look(&self, path: &Path) -> Result<Observation> {
        self.announce(path);
        let opened = mount::find_source(path).tolerate(Errno::ENOENT);
        let Some(handle) = opened.context(format_args!("hostPath {path:?}"))? else {
            let found = if path.is_symlink() { Found::DanglingSymlink } else { Found::Nothing };
            let fingerprint = Fingerprint::without_birth(found);
            return Ok(Observation { fingerprint, origin: Origin::Host, file: None });
        };
        let handle = Rc::new(File::from(handle));
        let origin = self.tracer().map_or(Origin::Host, |tracer| tracer.origin(path, &handle));
        // Taken last: a directory that its maker has removed meanwhile now shows as nothing.
        let fingerprint = Fingerprint::of(&*handle)?;
        Ok(Observation { fingerprint, origin, file: Some(handle.metadata()?) })
    }

    fn undo(&self, path: &Path) -> Result<Tree> {
        self.announce(path);
        let undone = self.tracer().map_or(Ok(Tree::InUse), |tracer| tracer.remove_made(path));
        undone.context(format_args!("hostPath {path:?}: remove the directory that containerd made"))
    }

    fn tracer(&self) -> Option<Tracer<'_>> {
        Some(Tracer::new(self.cri.as_ref()?, self.id, self.pod_began, &self.seen))
    }

    fn announce(&self, path: &Path) {
        // Without a parent this helper is about to be killed.
        let _ = self.parent.send(&Progress::LookingAt(path.to_owned()), &[]);
    }
}

/// As kubelet does: a directory with its parents, a file only in a directory that exists.
pub(super) fn create(path: &Path, expected: Option<Type>) -> Result<()> {
    let created = match expected {
        Some(Type::FileOrCreate) => {
            File::options().write(true).create_new(true).mode(0o644).open(path).map(drop)
        }
        _ => DirBuilder::new().recursive(true).mode(0o755).create(path),
    };
    created.tolerate(Errno::EEXIST).map(drop).context(format_args!("hostPath {path:?}: create it"))
}
