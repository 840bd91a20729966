//! Checking a pod's hostPaths at its sandbox, before containerd can make any.

use std::fs;

use runtime_spec::hostpath::{Found, Pod, Policy, Type, Verdict, Volume};

use super::cri::inode;
use super::inspector::{Inspector, create};
use super::refusal::Refusal;
use super::seen::{self, Seen};
use super::static_pods;
use crate::base::error::{Context, Error, Result};
use crate::child::Helper;

/// What the gate is to check.
#[derive(Default)]
pub(super) struct Listing {
    pub volumes: Vec<Volume>,
    /// How many, from the first, are known to be mounted. No other is ever created.
    mounted: usize,
}

impl Listing {
    /// Empty for a pod whose author may have written its annotation: the gate would tell them
    /// whether any path exists.
    pub fn of(id: &str, pod: Pod, policy: &Policy, annotated: Vec<Volume>) -> Self {
        if !pod.is_static() {
            let trusted = Self { mounted: annotated.len(), volumes: annotated };
            return if policy.trust_annotation { trusted } else { Self::default() };
        }
        let helper = Helper::new(c"shim:manifest").call(|| static_pods::volumes(pod, policy));
        let read = helper.and_then(|helper| helper.answer_blocking(static_pods::TIMEOUT));
        let name = pod.sandbox("name").unwrap_or_default();
        let doing = format_args!(
            "{id}: the hostPaths of static pod {name:?} cannot be checked ahead, so containerd may make a missing one for a moment"
        );
        let mut volumes: Vec<Volume> = read.or_warn(doing).unwrap_or_default();
        let mounted = volumes.len();
        for entry in annotated {
            // It is late if either says so.
            let is_late =
                entry.is_late || volumes.iter().any(|it| it.path == entry.path && it.is_late);
            for same in volumes.iter_mut().filter(|it| it.path == entry.path) {
                same.is_late |= is_late;
            }
            volumes.push(Volume { is_late, ..entry });
        }
        Self { volumes, mounted }
    }
}

impl Inspector<'_> {
    /// It never waits and removes nothing. kubelet tries a refused sandbox again.
    pub fn gate(&self, policy: &Policy, Listing { volumes, mounted }: &Listing) -> Result<()> {
        let expect = |volume: &Volume| self.expected(policy, &volume.path, volumes);
        // kubelet has created these too, but on Talos in a mount namespace of its own.
        let due = volumes[..*mounted].iter().filter(|it| !it.is_late || it.expected.creates());
        let mut creating: Vec<_> = due.map(|it| (&it.path, expect(it))).collect();
        creating.retain(|(_, expected)| expected.is_some_and(Type::creates));
        creating.sort_by_key(|(path, _)| *path);
        for (path, expected) in creating {
            if self.look(path)?.fingerprint.found == Found::Nothing {
                create(path, expected)?;
            }
        }

        let mut seen = Vec::new();
        for volume in volumes {
            let (mut found, mut directory) = (Found::Nothing, None);
            if !volume.is_late {
                let (path, expected, observed) =
                    (&volume.path, expect(volume), self.look(&volume.path)?);
                found = observed.fingerprint.found;
                let verdict = policy.judge_in_advance(self.pod, expected, found, observed.origin);
                if matches!(verdict, Verdict::Absent | Verdict::WrongType) {
                    return Err(Error::failed(Refusal {
                        path,
                        expected,
                        found,
                        origin: observed.origin,
                    }));
                }
                directory = observed
                    .file
                    .filter(fs::Metadata::is_dir)
                    .map(|it| (inode(&it), it.created().ok()));
            }
            seen.push(Seen { volume: volume.clone(), found, directory });
        }
        seen::save(self.bundle, &seen)
    }
}
