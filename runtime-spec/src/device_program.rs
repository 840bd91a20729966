//! A [`DevicePolicy`] as the eBPF program that cgroup v2 asks before a device is used.

use crate::devices::{DevicePolicy, DeviceRule};

/// One eBPF instruction, laid out as a little-endian kernel reads it.
pub type Instruction = [u8; 8];

const LOAD_WORD: u8 = 0x61;
const AND: u8 = 0x57;
const SHIFT_RIGHT: u8 = 0x77;
const MOVE: u8 = 0xb7;
const JUMP_IF_NOT_EQUAL: u8 = 0x55;
const JUMP_IF_ANY_BIT: u8 = 0x45;
const JUMP: u8 = 0x05;
const EXIT: u8 = 0x95;

const VERDICT: u8 = 0;
const CONTEXT: u8 = 1;
const CLASS: u8 = 2;
/// The kinds of access that were asked for and that no rule has allowed yet.
const UNDECIDED: u8 = 3;
const MAJOR: u8 = 4;
const MINOR: u8 = 5;

/// Walks the rules from last to first, so that later ones win.
pub fn compile(policy: &DevicePolicy) -> Vec<Instruction> {
    // The context is three words: access << 16 | class, major, minor.
    let load = |register: u8, offset| op(LOAD_WORD, CONTEXT << 4 | register, offset, 0);
    let mut program = vec![
        load(CLASS, 0),
        op(AND, CLASS, 0, 0xffff),
        load(UNDECIDED, 0),
        op(SHIFT_RIGHT, UNDECIDED, 0, 16),
        load(MAJOR, 4),
        load(MINOR, 8),
    ];
    program.extend(policy.rules.iter().rev().flat_map(rule));
    program.extend(verdict(policy.allow_by_default));
    program
}

fn rule(rule: &DeviceRule) -> Vec<Instruction> {
    let access = u32::from(rule.access);
    let mut block = if rule.allow {
        vec![op(AND, UNDECIDED, 0, !access), op(JUMP_IF_NOT_EQUAL, UNDECIDED, 2, 0)]
    } else {
        vec![op(JUMP_IF_ANY_BIT, UNDECIDED, 1, access), op(JUMP, 0, 2, 0)]
    };
    block.extend(verdict(rule.allow));
    let tests = [(MINOR, rule.minor), (MAJOR, rule.major), (CLASS, Some(rule.class as u32))];
    for (register, wanted) in tests {
        if let Some(wanted) = wanted {
            block.insert(0, op(JUMP_IF_NOT_EQUAL, register, block.len() as i16, wanted));
        }
    }
    block
}

fn verdict(allow: bool) -> [Instruction; 2] {
    [op(MOVE, VERDICT, 0, allow.into()), op(EXIT, 0, 0, 0)]
}

fn op(code: u8, registers: u8, offset: i16, immediate: u32) -> Instruction {
    let ([o0, o1], [i0, i1, i2, i3]) = (offset.to_le_bytes(), immediate.to_le_bytes());
    [code, registers, o0, o1, i0, i1, i2, i3]
}
