//! Classic BPF over `struct seccomp_data`. Every piece of code made here ends in a verdict.

use super::{Action, Condition, Operator};

pub type Instruction = [u8; 8];
pub(super) type Code = Vec<Instruction>;

const LOAD: u16 = 0x20;
const AND: u16 = 0x54;
const JUMP: u16 = 0x05;
const IF_EQUAL: u16 = 0x15;
const IF_GREATER: u16 = 0x25;
const IF_AT_LEAST: u16 = 0x35;
const RETURN: u16 = 0x06;

/// Offsets in `struct seccomp_data`.
const NUMBER: u32 = 0;
const ARCHITECTURE: u32 = 4;
const ARGUMENTS: u32 = 16;

pub(super) fn verdict(action: Action) -> Code {
    let value = match action {
        Action::KillProcess => libc::SECCOMP_RET_KILL_PROCESS,
        Action::KillThread => libc::SECCOMP_RET_KILL_THREAD,
        Action::Trap => libc::SECCOMP_RET_TRAP,
        Action::Errno(errno) => libc::SECCOMP_RET_ERRNO | u32::from(errno),
        Action::Notify => libc::SECCOMP_RET_USER_NOTIF,
        Action::Trace(data) => libc::SECCOMP_RET_TRACE | u32::from(data),
        Action::Log => libc::SECCOMP_RET_LOG,
        Action::Allow => libc::SECCOMP_RET_ALLOW,
    };
    vec![op(RETURN, 0, 0, value)]
}

/// Runs the code that is listed for the call's architecture, or else `otherwise`.
pub(super) fn by_architecture(cases: Vec<(u32, Code)>, otherwise: Code) -> Code {
    let choose = |rest, (architecture, code)| branch(IF_EQUAL, architecture, code, rest);
    [vec![op(LOAD, 0, 0, ARCHITECTURE)], cases.into_iter().fold(otherwise, choose)].concat()
}

/// Runs the code of the range that holds the call's number. Each range is given by its start, in
/// order, and the first starts at zero.
pub(super) fn by_number(ranges: &[(u32, Code)]) -> Code {
    fn search(ranges: &[(u32, Code)]) -> Code {
        match ranges.split_at(ranges.len() / 2) {
            ([], only) => only.iter().flat_map(|(_, code)| code).copied().collect(),
            (below, above) => branch(IF_AT_LEAST, above[0].0, search(above), search(below)),
        }
    }
    [vec![op(LOAD, 0, 0, NUMBER)], search(ranges)].concat()
}

/// Gives `action` if all `conditions` hold, and otherwise goes on to the code that follows. With
/// at most one condition for each of six arguments, every jump is within reach.
pub(super) fn rule(conditions: &[Condition], action: Action, is_wide: bool) -> Code {
    let mut code = verdict(action);
    for condition in conditions {
        code = [test(condition, is_wide, code.len() as u8), code].concat();
    }
    code
}

/// Falls through if the condition holds, and otherwise skips `skip` more instructions.
fn test(condition: &Condition, is_wide: bool, skip: u8) -> Code {
    use Operator::*;
    // Each operator is one of three comparisons, or its opposite.
    let (comparison, holds, fails) = match condition.op {
        ScmpCmpEq | ScmpCmpMaskedEq => (IF_EQUAL, 0, skip),
        ScmpCmpNe => (IF_EQUAL, skip, 0),
        ScmpCmpGt => (IF_GREATER, 0, skip),
        ScmpCmpLe => (IF_GREATER, skip, 0),
        ScmpCmpGe => (IF_AT_LEAST, 0, skip),
        ScmpCmpLt => (IF_AT_LEAST, skip, 0),
    };
    let (mask, operand) = match condition.op {
        ScmpCmpMaskedEq => (Some(condition.value), condition.value_two & condition.value),
        _ => (None, condition.value),
    };
    // All five ABIs are little-endian.
    let load_half = |half: u32| {
        let load = op(LOAD, 0, 0, ARGUMENTS + 8 * u32::from(condition.index) + 4 * half);
        let and = mask.map(|mask| op(AND, 0, 0, (mask >> (32 * half)) as u32));
        [load].into_iter().chain(and).collect::<Code>()
    };

    let mut low = load_half(0);
    low.push(op(comparison, holds, fails, operand as u32));
    if !is_wide {
        return low;
    }
    // The high halves decide, unless they are equal.
    let (mut high, past_low, operand) = (load_half(1), low.len() as u8, (operand >> 32) as u32);
    if comparison != IF_EQUAL {
        high.push(op(IF_GREATER, 1 + past_low + holds, 0, operand));
    }
    high.push(op(IF_EQUAL, 0, past_low + fails, operand));
    [high, low].concat()
}

fn branch(comparison: u16, value: u32, if_true: Code, if_false: Code) -> Code {
    // A conditional jump reaches only 255 instructions.
    let jump = match u8::try_from(if_false.len()) {
        Ok(length) => vec![op(comparison, length, 0, value)],
        Err(_) => vec![op(comparison, 0, 1, value), op(JUMP, 0, 0, if_false.len() as u32)],
    };
    [jump, if_false, if_true].concat()
}

fn op(code: u16, if_true: u8, if_false: u8, value: u32) -> Instruction {
    let ([c0, c1], [v0, v1, v2, v3]) = (code.to_ne_bytes(), value.to_ne_bytes());
    [c0, c1, if_true, if_false, v0, v1, v2, v3]
}
