//! From a filter's rules to one binary search for each architecture. A test holds its verdicts to
//! libseccomp's, which is what runc uses.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::ops::Range;

use super::bpf::{self, Code};
use super::syscalls::{self, Abi, UNKNOWN, X32_BIT};
use super::{Action, Condition, Filter, Operator, Rule};
use crate::error::{Result, invalid};

/// The kernel's `BPF_MAXINSNS`.
const MAX_INSTRUCTIONS: usize = 4096;
const ENOSYS: Action = Action::Errno(libc::ENOSYS as u16);
/// For a call through an ABI that the profile does not list.
const FOREIGN: Action = Action::KillThread;

/// A rule that applies to a call's number.
struct Choice<'a> {
    number: u32,
    /// If that number is a multiplexer's: the first argument that selects the rule's call.
    selector: Option<NonZeroU32>,
    rule: &'a Rule,
}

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
        let (choices, default) = (self.choices(abi)?, bpf::verdict(self.default_action));
        let mut ranges = Ranges::from([(abi.first_number(), default.clone())]);
        for (start, action) in self.newer_calls(abi, choices.last().map(|it| it.number)) {
            ranges.insert(start, bpf::verdict(action));
        }
        // Most calls share their code with the one before.
        let mut runs = Vec::<(Range<u32>, Code)>::new();
        for choices in choices.chunk_by(|one, next| one.number == next.number) {
            let (number, code) = (choices[0].number, self.decide(choices, abi));
            match runs.last_mut() {
                Some((numbers, same)) if numbers.end == number && *same == code => numbers.end += 1,
                _ => runs.push((number..number + 1, code)),
            }
        }
        for (numbers, code) in runs {
            ranges.insert(numbers.start, code);
            ranges.entry(numbers.end).or_insert_with(|| default.clone());
        }
        if abi == Abi::X86_64 {
            // x32's own ranges come later, and replace this.
            ranges.insert(X32_BIT, bpf::verdict(FOREIGN));
        }
        // A tracer skips a call by giving it this number.
        ranges.insert(u32::MAX, default);
        Ok(ranges)
    }

    /// By number, and for each number in the profile's order.
    fn choices(&self, abi: Abi) -> Result<Vec<Choice<'_>>> {
        let (mut choices, mut conditional) = (Vec::with_capacity(UNKNOWN.end as usize), 0);
        for rule in &self.rules {
            for name in &rule.names {
                if let Some(number) = abi.number(name) {
                    choices.push(Choice { number, selector: None, rule });
                    conditional += usize::from(!rule.conditions.is_empty());
                    // Before a huge profile has cost much memory.
                    check_length(conditional)?;
                }
                if let Some((number, selector)) = abi.multiplexed(name) {
                    choices.push(Choice { number, selector: NonZeroU32::new(selector), rule });
                }
            }
        }
        choices.sort_by_key(|choice| choice.number);
        Ok(choices)
    }

    /// As under runc, a rule that repeats the default action is skipped, and the first rule
    /// without conditions overrides all others. Of several that hold, the strictest wins.
    fn decide(&self, choices: &[Choice], abi: Abi) -> Code {
        let mut conditional = Vec::new();
        for choice in choices.iter().filter(|it| it.rule.action != self.default_action) {
            let conditions = choice.conditions();
            if conditions.is_empty() {
                return bpf::verdict(choice.rule.action);
            }
            conditional.push((choice.rule.action, conditions));
        }
        conditional.sort_by_key(|(action, _)| *action);
        let rules = conditional.iter().flat_map(|(action, conditions)| {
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

impl Choice<'_> {
    fn conditions(&self) -> Vec<Condition> {
        let Some(selector) = self.selector else { return self.rule.conditions.clone() };
        // The selector takes the first argument's place, as in libseccomp.
        let (op, value) = (Operator::ScmpCmpEq, selector.get().into());
        let mut conditions = vec![Condition { index: 0, op, value, value_two: 0 }];
        conditions.extend(self.rule.conditions.iter().filter(|it| it.index != 0));
        conditions
    }
}

fn check_length(instructions: usize) -> Result<()> {
    if instructions > MAX_INSTRUCTIONS {
        let reason = format_args!("needs more than the kernel's {MAX_INSTRUCTIONS} instructions");
        return Err(invalid("linux.seccomp", reason));
    }
    Ok(())
}
