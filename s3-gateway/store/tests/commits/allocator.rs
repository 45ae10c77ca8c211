//! The target's allocator, with counters for each thread. They measure work and RAM without trusting the store's sums.
#![expect(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout};
use std::cell::Cell;
use std::ffi::c_void;

use mimalloc::MiMalloc;

unsafe extern "C" {
    /// The bytes that mimalloc has set aside for an allocation.
    fn mi_usable_size(allocation: *const c_void) -> usize;
}

thread_local! {
    static CALLS: Cell<usize> = const { Cell::new(0) };
    static LIVE_BYTES: Cell<usize> = const { Cell::new(0) };
}

/// How many allocations this thread has made or freed.
pub fn calls() -> usize {
    CALLS.get()
}

/// The bytes that this thread has allocated and not freed. Only differences mean anything, and they may wrap.
pub fn live_bytes() -> usize {
    LIVE_BYTES.get()
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every call is passed on to mimalloc as it is, and counting allocates nothing.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are those that mimalloc needs.
        let allocation = unsafe { MiMalloc.alloc(layout) };
        // SAFETY: the pointer is mimalloc's, or null, which it accepts too.
        let bytes = unsafe { mi_usable_size(allocation.cast()) };
        CALLS.set(CALLS.get() + 1);
        LIVE_BYTES.set(LIVE_BYTES.get().wrapping_add(bytes));
        allocation
    }

    unsafe fn dealloc(&self, allocation: *mut u8, layout: Layout) {
        // SAFETY: the pointer came from `alloc`, and is freed only below.
        let bytes = unsafe { mi_usable_size(allocation.cast()) };
        CALLS.set(CALLS.get() + 1);
        LIVE_BYTES.set(LIVE_BYTES.get().wrapping_sub(bytes));
        // SAFETY: the caller's promises are those that mimalloc needs.
        unsafe { MiMalloc.dealloc(allocation, layout) }
    }
}
