//! Our filters decide every call as libseccomp's do, and that is what runc loads.

#![allow(clippy::unwrap_used, clippy::panic, reason = "test helpers")]

use std::io::Read;
use std::path::Path;

use libseccomp::{
    ScmpAction, ScmpArch, ScmpArgCompare, ScmpCompareOp, ScmpFilterContext, ScmpSyscall,
};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed};
use runtime_spec::Plan;
use runtime_spec::seccomp::syscalls::{Abi, X32_BIT};
use runtime_spec::seccomp::{Action, Condition, Filter, Instruction, Operator};
use serde_json::{Value, json};

const ALLOW: u32 = libc::SECCOMP_RET_ALLOW;
const EPERM: u32 = libc::SECCOMP_RET_ERRNO | libc::EPERM as u32;
const ENOSYS: u32 = libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32;

fn filter_of(mut profile: Value) -> Filter {
    let mut config: Value = serde_json::from_str(include_str!("specs/plain.json")).unwrap();
    profile["architectures"] = Abi::NAMED.iter().map(|(name, _)| *name).collect();
    config["linux"]["seccomp"] = profile;
    Plan::new(config.to_string().as_bytes(), Path::new("/")).unwrap().seccomp.unwrap().filter
}

fn verdict(code: &[Instruction], abi: Abi, number: u32, arguments: [u64; 6]) -> u32 {
    let halves = arguments.into_iter().flat_map(|it| [it as u32, (it >> 32) as u32]);
    let data: Vec<_> = [number, abi.architecture(), 0, 0].into_iter().chain(halves).collect();
    let (mut next, mut held) = (0, 0);
    loop {
        let [c0, c1, if_true, if_false, value @ ..] = code[next];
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
            other => panic!("unknown instruction {other:#x}"),
        }
    }
}

fn their_abi(abi: Abi) -> ScmpArch {
    Abi::NAMED.iter().find(|(_, named)| *named == abi).unwrap().0.parse().unwrap()
}

fn their_code(filter: &Filter) -> Vec<Instruction> {
    let action = |action| match action {
        Action::Allow => ScmpAction::Allow,
        Action::Errno(errno) => ScmpAction::Errno(errno.into()),
        Action::KillProcess => ScmpAction::KillProcess,
        Action::KillThread => ScmpAction::KillThread,
        Action::Log => ScmpAction::Log,
        Action::Notify => ScmpAction::Notify,
        Action::Trace(data) => ScmpAction::Trace(data),
        Action::Trap => ScmpAction::Trap,
    };
    let comparison = |&Condition { index, op, value, value_two }: &Condition| {
        let (op, operand) = match op {
            Operator::ScmpCmpNe => (ScmpCompareOp::NotEqual, value),
            Operator::ScmpCmpLt => (ScmpCompareOp::Less, value),
            Operator::ScmpCmpLe => (ScmpCompareOp::LessOrEqual, value),
            Operator::ScmpCmpEq => (ScmpCompareOp::Equal, value),
            Operator::ScmpCmpGe => (ScmpCompareOp::GreaterEqual, value),
            Operator::ScmpCmpGt => (ScmpCompareOp::Greater, value),
            Operator::ScmpCmpMaskedEq => (ScmpCompareOp::MaskedEqual(value), value_two),
        };
        ScmpArgCompare::new(index.into(), op, operand)
    };
    let mut context = ScmpFilterContext::new(action(filter.default_action)).unwrap();
    for abi in filter.abis.iter().filter(|abi| **abi != Abi::NATIVE) {
        context.add_arch(their_abi(*abi)).unwrap();
    }
    for rule in filter.rules.iter().filter(|rule| rule.action != filter.default_action) {
        let conditions: Vec<_> = rule.conditions.iter().map(comparison).collect();
        for call in rule.names.iter().filter_map(|name| ScmpSyscall::from_name(name).ok()) {
            context.add_rule_conditional(action(rule.action), call, &conditions).unwrap();
        }
    }
    let (mut reader, writer) = std::io::pipe().unwrap();
    context.export_bpf(writer).unwrap();
    let mut bytes = Vec::new();
    reader.read_to_end(&mut bytes).unwrap();
    bytes.as_chunks().0.to_vec()
}

/// The calls that the installed libseccomp knows.
fn their_calls(abi: Abi) -> impl Iterator<Item = (u32, String)> {
    let first = if abi == Abi::X32 { X32_BIT } else { 0 };
    (first..first + 600).chain(0xf_0000..0xf_0010).filter_map(move |number| {
        let call = ScmpSyscall::from(number.cast_signed());
        Some((number, call.get_name_by_arch(their_abi(abi)).ok()?))
    })
}

#[test]
fn every_call_that_libseccomp_knows_has_its_number_here() {
    for (_, abi) in Abi::NAMED {
        assert!(their_calls(*abi).count() > 300);
        let differs = |(number, name): &(u32, String)| abi.number(name) != Some(*number);
        assert_eq!(their_calls(*abi).filter(differs).collect::<Vec<_>>(), [], "{abi:?}");
    }
}

#[test]
fn containerds_default_profile_decides_every_call_alike() {
    let config: Value =
        serde_json::from_str(include_str!("specs/restricted-seccomp.json")).unwrap();
    let filter = filter_of(config["linux"]["seccomp"].clone());
    let (ours, theirs) = (filter.compile().unwrap(), their_code(&filter));
    let names: Vec<_> = filter.rules.iter().flat_map(|rule| &rule.names).collect();
    for abi in filter.abis.iter().copied() {
        // runc answers the calls beyond this one in code of its own.
        let last = names.iter().filter_map(|name| abi.number(name)).max().unwrap();
        for (number, name) in their_calls(abi).filter(|(number, _)| *number <= last) {
            for argument in (0..48).chain([0x2_0008, 0x1000_0000, 0xffff_ffff, 1 << 32]) {
                let decide = |code| verdict(code, abi, number, [argument; 6]);
                assert_eq!(decide(&ours), decide(&theirs), "{abi:?} {name}({argument})");
            }
        }
    }
}

#[test]
fn a_rule_for_a_recent_call_holds_and_later_calls_seem_not_to_exist() {
    let decide = |default: &str, action: &str, name: &str, number| {
        let rules = json!([{"names": [name], "action": action}]);
        let filter = filter_of(json!({"defaultAction": default, "syscalls": rules}));
        verdict(&filter.compile().unwrap(), Abi::NATIVE, number, [0; 6])
    };
    let (allow, deny) = ("SCMP_ACT_ALLOW", "SCMP_ACT_ERRNO");
    for (name, number) in [("statmount", 457), ("mseal", 462), ("listns", 470)] {
        assert_eq!(decide(allow, deny, name, number), EPERM);
        assert_eq!(decide(allow, deny, name, 480), ALLOW);
        let around = [number - 1, number, number + 1].map(|it| decide(deny, allow, name, it));
        assert_eq!(around, [EPERM, ALLOW, ENOSYS]);
    }
    assert_eq!([470, 480].map(|it| decide(allow, deny, "of_next_year", it)), [ALLOW, ENOSYS]);
}

#[test]
fn a_call_through_an_architecture_that_is_not_listed_kills() {
    let mut filter = filter_of(json!({"defaultAction": "SCMP_ACT_ALLOW"}));
    filter.abis = [Abi::X86_64].into();
    for (_, abi) in Abi::NAMED {
        let expected = if *abi == Abi::X86_64 { ALLOW } else { libc::SECCOMP_RET_KILL_THREAD };
        let read = abi.number("read").unwrap();
        assert_eq!(verdict(&filter.compile().unwrap(), *abi, read, [0; 6]), expected);
    }
}

/// Values that differ in either half, or in both.
fn value() -> impl Strategy<Value = u64> {
    let half = || select(vec![0, 1, 2, 3, 0xffff_ffff_u64]);
    (half(), half()).prop_map(|(high, low)| high << 32 | low)
}

fn condition() -> impl Strategy<Value = Value> {
    let operator = select(vec!["NE", "LT", "LE", "EQ", "GE", "GT", "MASKED_EQ"]);
    (operator, value(), value()).prop_map(|(operator, value, two)| {
        json!({"op": format!("SCMP_CMP_{operator}"), "value": value, "valueTwo": two})
    })
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn any_conditions_decide_alike(
        conditions in proptest::array::uniform6(proptest::option::weighted(0.3, condition())),
        name in select(vec!["read", "ioctl", "clone", "mount"]),
        action in select(vec!["ERRNO", "KILL", "KILL_PROCESS", "LOG", "TRACE", "TRAP"]),
        calls in proptest::collection::vec(proptest::array::uniform6(value()), 64),
    ) {
        let mut args = Vec::new();
        for (index, condition) in conditions.into_iter().enumerate() {
            args.extend(condition.map(|mut it| { it["index"] = index.into(); it }));
        }
        let rule = json!({"names": [name], "action": format!("SCMP_ACT_{action}"), "args": args});
        let filter = filter_of(json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [rule]}));
        let (ours, theirs) = (filter.compile().unwrap(), their_code(&filter));
        for abi in filter.abis {
            for arguments in &calls {
                let decide = |code| verdict(code, abi, abi.number(name).unwrap(), *arguments);
                prop_assert_eq!(decide(&ours), decide(&theirs), "{:?} {:x?}", abi, arguments);
            }
        }
    }
}
