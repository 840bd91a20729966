//! Looking at each path, and doing what the verdict says.

use std::fs::{DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use runtime_spec::hostpath::annotation::Entry;
use runtime_spec::hostpath::{Found, Origin, Pod, Policy, Type, Verdict};

use super::Progress;
use super::origin::Cri;
use super::refusal::Refusal;
use super::symlinks;
use crate::child::Channel;
use crate::engine::Fingerprint;
use crate::error::{Context, Error, Result, Tolerate};
use crate::sys::mount;

const POLL: Duration = Duration::from_millis(50);

pub(super) struct Inspector<'a> {
    pub id: &'a str,
    pub bundle: &'a Path,
    pub pod: Pod<'a>,
    pub parent: &'a Channel,
}

struct Sight {
    fingerprint: Fingerprint,
    origin: Origin,
}

impl Inspector<'_> {
    /// For a static pod's sandbox. It only looks: nothing is created or removed.
    pub fn gate(&self, policy: &Policy, annotated: &[Entry]) -> Result<()> {
        for Entry { path, .. } in annotated {
            let expected = policy.expected(path, annotated, |path| self.resolve(path));
            let found = self.look(path)?.fingerprint.found;
            if matches!(
                policy.foresee(self.pod, expected, found),
                Verdict::Absent | Verdict::WrongType
            ) {
                return Err(Error::failed(Refusal { path, expected, found, origin: Origin::Host }));
            }
        }
        Ok(())
    }

    pub fn admit(&self, policy: &Policy, annotated: &[Entry], sources: &[&Path]) -> Result<()> {
        let expect = |path| policy.expected(path, annotated, |path| self.resolve(path));
        let mut pending: Vec<_> =
            sources.iter().map(|path| Refusal::new(path, expect(path))).collect();
        // Only kubelet starts a container before its files can be expected to exist.
        let patience = if self.pod.is_member() { policy.wait } else { Duration::ZERO };
        let deadline = Instant::now() + patience;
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

    pub fn undo_all(&self, sources: &[&Path]) -> Result<()> {
        for path in sources {
            if self.look(path).is_ok_and(|sight| sight.origin == Origin::MadeForThis) {
                self.undo(path)?;
            }
        }
        Ok(())
    }

    /// Returns whether the source is accepted. If not, `source` says what is wrong so far.
    fn settle(&self, policy: &Policy, source: &mut Refusal) -> Result<bool> {
        let Refusal { path, expected, .. } = *source;
        // An undo, a creation, and the look that accepts it.
        for _ in 0..3 {
            let Sight { fingerprint, origin } = self.look(path)?;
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
                Verdict::Undo => self.undo(path)?,
                Verdict::Create => create(path, expected)?,
                Verdict::Absent => break,
                Verdict::WrongType => return Err(Error::failed(source)),
            }
        }
        Ok(false)
    }

    fn look(&self, path: &Path) -> Result<Sight> {
        self.announce(path);
        let opened = mount::find_source(path).tolerate(Errno::ENOENT);
        let Some(handle) = opened.context(format_args!("hostPath {path:?}"))? else {
            let found = if path.is_symlink() { Found::DanglingSymlink } else { Found::Nothing };
            return Ok(Sight {
                fingerprint: Fingerprint::without_birth(found),
                origin: Origin::Host,
            });
        };
        let origin = self.cri().map_or(Origin::Host, |cri| cri.origin(self.id, path, &handle));
        // Taken last: a directory that its maker has removed meanwhile now shows as nothing.
        Ok(Sight { fingerprint: Fingerprint::of(&handle)?, origin })
    }

    fn undo(&self, path: &Path) -> Result<()> {
        let undone = self.cri().map_or(Ok(()), |cri| cri.remove_made(self.id, path));
        undone.context(format_args!("hostPath {path:?}: remove the directory that containerd made"))
    }

    fn cri(&self) -> Option<Cri> {
        Cri::around(self.bundle).filter(|_| self.pod.is_member())
    }

    fn resolve(&self, path: &Path) -> PathBuf {
        self.announce(path);
        symlinks::resolve(path)
    }

    fn announce(&self, path: &Path) {
        // Without a parent this helper is about to be killed.
        let _ = self.parent.send(&Progress::LookingAt(path.to_owned()), &[]);
    }
}

/// As kubelet does: a directory with its parents, a file only in a directory that exists.
fn create(path: &Path, expected: Option<Type>) -> Result<()> {
    let created = match expected {
        Some(Type::DirectoryOrCreate) => DirBuilder::new().recursive(true).mode(0o755).create(path),
        _ => File::options().write(true).create_new(true).mode(0o644).open(path).map(drop),
    };
    created.tolerate(Errno::EEXIST).map(drop).context(format_args!("hostPath {path:?}: create it"))
}
