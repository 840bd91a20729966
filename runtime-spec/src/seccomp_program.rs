//! Classic BPF that goes in front of libseccomp's. Each piece either returns or falls through.

use std::collections::BTreeSet;

pub type Instruction = [u8; 8];

const LOAD: u16 = 0x20;
const JUMP_IF_EQUAL: u16 = 0x15;
const JUMP_IF_GREATER: u16 = 0x25;
const JUMP_IF_AT_LEAST: u16 = 0x35;
const RETURN: u16 = 0x06;
/// Offsets in `struct seccomp_data`.
const NUMBER: u32 = 0;
const ARCHITECTURE: u32 = 4;

/// Answers ENOSYS to the calls of `audit_arch` above `highest`.
pub fn enosys_guard(audit_arch: u32, highest: u32) -> [Instruction; 6] {
    // x32 shares x86-64's architecture and sets this bit in its numbers.
    const X32_BIT: u32 = 1 << 30;
    let last_of_abi = highest | (X32_BIT - 1);
    [
        op(LOAD, 0, 0, ARCHITECTURE),
        op(JUMP_IF_EQUAL, 0, 4, audit_arch),
        op(LOAD, 0, 0, NUMBER),
        op(JUMP_IF_GREATER, 0, 2, highest),
        op(JUMP_IF_GREATER, 1, 0, last_of_abi),
        op(RETURN, 0, 0, libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32),
    ]
}

/// Allows these calls of `audit_arch`, range by range. libseccomp would test each by itself, and the
/// kernel takes a microsecond to load each instruction.
pub fn allow_ranges(audit_arch: u32, numbers: &BTreeSet<u32>) -> Vec<Instruction> {
    // A jump reaches 255 instructions at most.
    const RANGES_PER_BLOCK: usize = 100;
    let numbers: Vec<_> = numbers.iter().copied().collect();
    let ranges: Vec<_> = numbers.chunk_by(|one, next| next - one == 1).collect();
    let mut code = Vec::new();
    for block in ranges.chunks(RANGES_PER_BLOCK) {
        let length = 2 * block.len() as u8;
        code.extend([
            op(LOAD, 0, 0, ARCHITECTURE),
            op(JUMP_IF_EQUAL, 0, length + 2, audit_arch),
            op(LOAD, 0, 0, NUMBER),
        ]);
        for (range, to_return) in block.iter().zip((0..length).step_by(2).rev()) {
            code.extend([
                op(JUMP_IF_AT_LEAST, 0, to_return + 2, range[0]),
                op(JUMP_IF_GREATER, u8::from(to_return == 0), to_return, range[range.len() - 1]),
            ]);
        }
        code.push(op(RETURN, 0, 0, libc::SECCOMP_RET_ALLOW));
    }
    code
}

fn op(code: u16, if_true: u8, if_false: u8, value: u32) -> Instruction {
    let ([c0, c1], [v0, v1, v2, v3]) = (code.to_ne_bytes(), value.to_ne_bytes());
    [c0, c1, if_true, if_false, v0, v1, v2, v3]
}
