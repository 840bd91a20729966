//! Fresh memory for a builder. malloc would reuse the gaps in the heap that it inherits, and the
//! kernel would then copy a page for nearly each one.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::fork::Forked;

const SIZE: usize = 256 << 10;
/// About what a usual config takes.
const FAULTED_AT_ONCE: usize = 64 << 10;

#[repr(C, align(4096))]
struct Pages([u8; SIZE]);

static mut PAGES: Pages = Pages([0; SIZE]);
/// How much has been handed out. It starts at "closed", so the shim itself never touches a page.
static USED: AtomicUsize = AtomicUsize::new(CLOSED);
const CLOSED: usize = usize::MAX;

/// Hands out the arena while that lasts, and never takes any of it back.
struct Allocator;

#[global_allocator]
static ALLOCATOR: Allocator = Allocator;

impl Forked {
    pub fn use_arena(&self) {
        if USED.compare_exchange(CLOSED, 0, Relaxed, Relaxed).is_ok() {
            // SAFETY: the range lies within PAGES, and this advice changes no content.
            unsafe { libc::madvise(start().cast(), FAULTED_AT_ONCE, libc::MADV_POPULATE_WRITE) };
        }
    }
}

fn start() -> *mut u8 {
    (&raw mut PAGES).cast()
}

fn take(layout: Layout) -> Option<*mut u8> {
    // As malloc does. nix counts on that for the bytes of a control message.
    let alignment = layout.align().max(16);
    let end = |used: usize| {
        let aligned = start().addr().checked_add(used)?.checked_next_multiple_of(alignment)?;
        (aligned - start().addr()).checked_add(layout.size()).filter(|end| *end <= SIZE)
    };
    let earlier = USED.fetch_update(Relaxed, Relaxed, end).ok()?;
    Some(start().wrapping_add(end(earlier)? - layout.size()))
}

// SAFETY: USED only grows once it is open, so each aligned range of PAGES goes out once. Every
// other pointer comes from System and returns to it.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises about the layout are the ones that System asks for.
        take(layout).unwrap_or_else(|| unsafe { System.alloc(layout) })
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        if pointer.addr().wrapping_sub(start().addr()) >= SIZE {
            // SAFETY: it lies outside the arena, so System made it, with this layout.
            unsafe { System.dealloc(pointer, layout) }
        }
    }
}
