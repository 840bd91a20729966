//! From a filter's rules to one binary search for each architecture. A test holds its verdicts to
//! libseccomp's, which is what runc uses.

use std::collections::BTreeMap;

use super::bpf::{self, Code};
use super::syscalls::{self, Abi, UNKNOWN, X32_BIT};
use super::{Action, Condition, Filter, Operator};
use crate::error::{Result, invalid};

/// The kernel's `BPF_MAXINSNS`.
const MAX_INSTRUCTIONS: usize = 4096;
const ENOSYS: Action = Action::Errno(libc::ENOSYS as u16);
/// For a call through an ABI that the profile does not list.
const FOREIGN: Action = Action::KillThread;

/// The rules for one call.
type Choices = Vec<(Action, Vec<Condition>)>;

/// What is done with each number. An entry lasts until the next.
type Ranges = BTreeMap<u32, Code>;

impl Filter {
    pub fn compile(&self) -> Result<Code> {
        let mut architectures = BTreeMap::<u32, Ranges>::new();
        for abi in &self.abis {
            let unlisted = || Ranges::from([(0, bpf::verdict(FOREIGN))]);
            let ranges = architectures.entry(abi.architecture()).or_insert_with(unlisted);
            ranges.extend(self.ranges(*abi)?);
        }
        let cases = architectures.into_iter().map(|(architecture, ranges)| {
            // The time that the kernel takes to load a program grows with its length.
            let mut ranges = Vec::from_iter(ranges);
            ranges.dedup_by(|next, earlier| next.1 == earlier.1);
            (architecture, bpf::by_number(&ranges))
        });
        let code = bpf::by_architecture(cases.collect(), bpf::verdict(FOREIGN));
        check_length(code.len()).map(|()| code)
    }

    fn ranges(&self, abi: Abi) -> Result<Ranges> {
        let (calls, default) = (self.calls(abi)?, bpf::verdict(self.default_action));
        let mut ranges = Ranges::from([(abi.first_number(), default.clone())]);
        for (start, action) in self.newer_calls(abi, calls.keys().last().copied()) {
            ranges.insert(start, bpf::verdict(action));
        }
        for (number, choices) in calls {
            ranges.insert(number, self.decide(choices, abi));
            ranges.entry(number + 1).or_insert_with(|| default.clone());
        }
        if abi == Abi::X86_64 {
            // x32's own ranges come later, and replace this.
            ranges.insert(X32_BIT, bpf::verdict(FOREIGN));
        }
        // A tracer skips a call by giving it this number.
        ranges.insert(u32::MAX, default);
        Ok(ranges)
    }

    fn calls(&self, abi: Abi) -> Result<BTreeMap<u32, Choices>> {
        let (mut calls, mut conditional) = (BTreeMap::<u32, Choices>::new(), 0);
        for rule in &self.rules {
            for name in &rule.names {
                if let Some(number) = abi.number(name) {
                    calls.entry(number).or_default().push((rule.action, rule.conditions.clone()));
                    conditional += usize::from(!rule.conditions.is_empty());
                    // Before a huge profile has cost much memory.
                    check_length(conditional)?;
                }
                if let Some((number, selector)) = abi.multiplexed(name) {
                    // The selector takes the first argument's place, as in libseccomp.
                    let (op, value) = (Operator::ScmpCmpEq, selector.into());
                    let mut conditions = vec![Condition { index: 0, op, value, value_two: 0 }];
                    conditions.extend(rule.conditions.iter().filter(|it| it.index != 0));
                    calls.entry(number).or_default().push((rule.action, conditions));
                }
            }
        }
        Ok(calls)
    }

    /// As under runc, a rule that repeats the default action is skipped, and the first rule
    /// without conditions overrides all others. Of several that hold, the strictest wins.
    fn decide(&self, mut choices: Choices, abi: Abi) -> Code {
        choices.retain(|(action, _)| *action != self.default_action);
        if let Some((action, _)) = choices.iter().find(|(_, conditions)| conditions.is_empty()) {
            return bpf::verdict(*action);
        }
        choices.sort_by_key(|(action, _)| *action);
        let rules = choices.iter().flat_map(|(action, conditions)| {
            bpf::rule(conditions, *action, abi.has_wide_arguments())
        });
        rules.chain(bpf::verdict(self.default_action)).collect()
    }

    /// The ranges that make some calls without a rule seem not to exist.
    fn newer_calls(&self, abi: Abi, last_named: Option<u32>) -> Vec<(u32, Action)> {
        // A libc falls back to an older call on ENOSYS, and gives up on EPERM. So that is the
        // answer to the calls that are newer than a strict profile.
        if self.default_action < Action::Notify {
            return Vec::from_iter(last_named.map(|last| (last + 1, ENOSYS)));
        }
        // A name that we do not know may be a newer call's, and its denial must hold all the same.
        let denials = self.rules.iter().filter(|rule| rule.action < Action::Log);
        if denials.flat_map(|rule| &rule.names).all(|name| syscalls::is_known(name)) {
            return Vec::new();
        }
        let first = abi.first_number();
        vec![(first + UNKNOWN.start, ENOSYS), (first + UNKNOWN.end, self.default_action)]
    }
}

fn check_length(instructions: usize) -> Result<()> {
    if instructions > MAX_INSTRUCTIONS {
        let reason = format_args!("needs more than the kernel's {MAX_INSTRUCTIONS} instructions");
        return Err(invalid("linux.seccomp", reason));
    }
    Ok(())
}
