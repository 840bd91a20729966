//! Classic BPF that goes in front of libseccomp's. Each piece either returns or falls through.

use std::collections::BTreeSet;
use std::ops::Range;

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

/// Allows these calls of `audit_arch`, by a binary search over their ranges. The time to load a
/// program grows with its length and with each call's path through it, and libseccomp tests each
/// call by itself.
pub fn allow_ranges(audit_arch: u32, numbers: &BTreeSet<u32>) -> Vec<Instruction> {
    // A jump reaches 255 instructions at most.
    const EDGES_PER_BLOCK: usize = 200;
    let numbers: Vec<_> = numbers.iter().copied().collect();
    let ranges = numbers.chunk_by(|one, next| next - one == 1);
    let edges: Vec<_> =
        ranges.flat_map(|range| [range[0], range[range.len() - 1].saturating_add(1)]).collect();
    let mut code = Vec::new();
    for block in edges.chunks(EDGES_PER_BLOCK) {
        code.extend([
            op(LOAD, 0, 0, ARCHITECTURE),
            op(JUMP_IF_EQUAL, 0, block.len() as u8 + 2, audit_arch),
            op(LOAD, 0, 0, NUMBER),
        ]);
        search(block, 0..block.len(), code.len() + block.len(), &mut code);
        code.push(op(RETURN, 0, 0, libc::SECCOMP_RET_ALLOW));
    }
    code
}

/// One test for each edge in `part`. A number that has passed an odd count of edges is in a range,
/// and goes to the instruction `allow`. Any other goes to the one after that.
fn search(edges: &[u32], part: Range<usize>, allow: usize, code: &mut Vec<Instruction>) {
    if part.is_empty() {
        return;
    }
    let middle = part.start + part.len() / 2;
    let (below, above) = (part.start..middle, middle + 1..part.end);
    let jump = |side: &Range<usize>, to_its_test: usize| match side.is_empty() {
        true => (allow - code.len() - side.start % 2) as u8,
        false => to_its_test as u8,
    };
    code.push(op(JUMP_IF_AT_LEAST, jump(&above, below.len()), jump(&below, 0), edges[middle]));
    search(edges, below, allow, code);
    search(edges, above, allow, code);
}

fn op(code: u16, if_true: u8, if_false: u8, value: u32) -> Instruction {
    let ([c0, c1], [v0, v1, v2, v3]) = (code.to_ne_bytes(), value.to_ne_bytes());
    [c0, c1, if_true, if_false, v0, v1, v2, v3]
}
