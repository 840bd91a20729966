//! From a filter to classic BPF.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{Read, Seek};

use libseccomp::{
    ScmpAction, ScmpArch, ScmpArgCompare, ScmpCompareOp, ScmpFilterContext, ScmpSyscall,
};
use nix::sys::memfd::{MFdFlags, memfd_create};
use runtime_spec::seccomp::{Action, Condition, Filter, Operator, Rule};
use runtime_spec::seccomp_program::{allow_ranges, enosys_guard};

use crate::error::{Context, Result};

pub(super) fn compile(filter: &Filter) -> Result<Vec<u8>> {
    let mut architectures = vec![ScmpArch::native()];
    for name in &filter.architectures {
        let architecture = name.parse()?;
        architectures.extend(Some(architecture).filter(|new| !architectures.contains(new)));
    }
    compile_with(filter, &architectures, &plainly_allowed(filter, &architectures))
}

/// The calls that are allowed whatever their arguments, under a number of their own.
fn plainly_allowed<'a>(filter: &'a Filter, architectures: &[ScmpArch]) -> BTreeSet<&'a String> {
    // libseccomp gives these numbers to the calls that 32-bit x86 reaches through another.
    const MULTIPLEXED: std::ops::Range<i32> = -10_000..0;
    let is_plain = |rule: &&Rule| rule.action == Action::Allow && rule.conditions.is_empty();
    let (plain, others): (Vec<_>, Vec<_>) = filter.rules.iter().partition(is_plain);
    let others: BTreeSet<_> = others.iter().flat_map(|rule| &rule.names).collect();
    let is_direct = |name: &String, arch: &ScmpArch| {
        audit_number(*arch).is_some()
            && !number(name, *arch).is_some_and(|it| MULTIPLEXED.contains(&it))
    };
    let names = plain.iter().flat_map(|rule| &rule.names);
    names
        .filter(|name| !others.contains(name) && !["ipc", "socketcall"].contains(&name.as_str()))
        .filter(|name| architectures.iter().all(|arch| is_direct(name, arch)))
        .collect()
}

/// `plain` go into ranges, and the rest to libseccomp.
fn compile_with(
    filter: &Filter,
    architectures: &[ScmpArch],
    plain: &BTreeSet<&String>,
) -> Result<Vec<u8>> {
    const BINARY_TREE: u32 = 2;
    let mut front = Vec::new();
    for (arch, audit) in architectures.iter().filter_map(|arch| Some((*arch, audit_number(*arch)?)))
    {
        // A call that the architecture lacks has a negative number.
        let real = |name: &String| u32::try_from(number(name, arch)?).ok();
        front.extend(allow_ranges(audit, &plain.iter().copied().filter_map(real).collect()));
        let highest = filter.rules.iter().flat_map(|rule| &rule.names).filter_map(real).max();
        front.extend(
            highest
                .filter(|_| filter.hides_newer_calls())
                .iter()
                .flat_map(|it| enosys_guard(audit, *it)),
        );
    }

    let mut context = ScmpFilterContext::new(action(filter.default_action))?;
    // Up to 2.5.3, libseccomp gets a tree without rules wrong.
    if filter.rules.iter().flat_map(|rule| &rule.names).filter(|name| !plain.contains(name)).count()
        > 32
    {
        context.set_ctl_optimize(BINARY_TREE)?;
    }
    for architecture in &architectures[1..] {
        context.add_arch(*architecture)?;
    }
    for rule in &filter.rules {
        let conditions: Vec<_> = rule.conditions.iter().map(comparison).collect();
        for name in rule.names.iter().filter(|name| !plain.contains(name)) {
            // Profiles name calls of other architectures and of newer kernels.
            if let Ok(call) = ScmpSyscall::from_name(name) {
                context
                    .add_rule_conditional(action(rule.action), call, &conditions)
                    .context(name)?;
            }
        }
    }
    let mut code = front.into_flattened();
    let mut exported = File::from(memfd_create(c"seccomp", MFdFlags::MFD_CLOEXEC)?);
    context.export_bpf(&exported)?;
    exported.rewind()?;
    exported.read_to_end(&mut code)?;
    Ok(code)
}

fn number(name: &str, architecture: ScmpArch) -> Option<i32> {
    ScmpSyscall::from_name_by_arch(name, architecture).ok().map(i32::from)
}

fn audit_number(architecture: ScmpArch) -> Option<u32> {
    match architecture {
        ScmpArch::X8664 | ScmpArch::X32 => Some(0xc000_003e),
        ScmpArch::X86 => Some(0x4000_0003),
        ScmpArch::Aarch64 => Some(0xc000_00b7),
        ScmpArch::Arm => Some(0x4000_0028),
        _ => None,
    }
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

#[cfg(test)]
mod tests {
    use runtime_spec::Plan;

    use super::*;

    fn run(code: &[u8], data: [u32; 16]) -> u32 {
        let (mut next, mut held) = (0, 0);
        loop {
            let [c0, c1, if_true, if_false, value @ ..] = code.as_chunks::<8>().0[next];
            let value = u32::from_ne_bytes(value);
            let jump = |holds: bool| usize::from(if holds { if_true } else { if_false });
            next += 1;
            match u16::from_ne_bytes([c0, c1]) {
                0x20 => held = data[value as usize / 4],
                0x54 => held &= value,
                0x05 => next += value as usize,
                0x15 => next += jump(held == value),
                0x25 => next += jump(held > value),
                0x35 => next += jump(held >= value),
                0x06 => return value,
                other => unreachable!("instruction {other:#x}"),
            }
        }
    }

    #[test]
    fn the_ranges_decide_every_call_as_libseccomp_alone_does() {
        let config = include_bytes!("../../../../runtime-spec/tests/specs/restricted-seccomp.json");
        let profile = Plan::new(config, "/".as_ref()).unwrap().seccomp.unwrap();
        let mut all =
            [ScmpArch::X8664, ScmpArch::X86, ScmpArch::X32, ScmpArch::Aarch64, ScmpArch::Arm];
        all.sort_by_key(|arch| *arch != ScmpArch::native());
        // Thinned out, it has more ranges than one block takes.
        for (architectures, is_thin) in [(&all[..], false), (&all[..1], false), (&all[..], true)] {
            let mut filter = profile.plan().unwrap().unwrap().filter;
            if is_thin {
                let odd = (1..450)
                    .step_by(2)
                    .filter_map(|number| ScmpSyscall::from(number).get_name().ok());
                filter.rules[0].names = odd.collect();
            }
            let [short, long] = [plainly_allowed(&filter, architectures), BTreeSet::new()]
                .map(|plain| compile_with(&filter, architectures, &plain).unwrap());
            assert!(is_thin || short.len() < long.len() / 2);
            let numbers = [0, 1 << 30, 0xf0000, u32::MAX - 599]
                .into_iter()
                .flat_map(|base| base..=base + 599);
            for (number, audit) in
                numbers.flat_map(|it| all.iter().map(move |arch| (it, audit_number(*arch))))
            {
                for argument in [0, 1, 8, 40, 0x1000_0000] {
                    let mut data = [0; 16];
                    (data[0], data[1], data[4]) = (number, audit.unwrap(), argument);
                    assert_eq!(run(&short, data), run(&long, data), "{data:x?}");
                }
            }
        }
    }
}
