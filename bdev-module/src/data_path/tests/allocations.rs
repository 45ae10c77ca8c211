//! What an I/O does not cost.
#![expect(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::time::Instant;

use gusli_wire::Opcode;

use super::rig::{BLOCK, MIB, Rig, Route, TestSession};

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
    static ALLOCATED_BYTES: Cell<u64> = const { Cell::new(0) };
}

/// Counts what each thread allocates.
struct Counting;

// SAFETY: every call is passed on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        ALLOCATED_BYTES.set(ALLOCATED_BYTES.get() + layout.size() as u64);
        // SAFETY: the caller's contract is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: the memory came from `alloc` above.
        unsafe { System.dealloc(start, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Runs 100 reads, 100 writes with their flushes, and a scatter list to their ends.
fn run_batch(session: &mut TestSession, now: Instant) {
    for _ in 0..100 {
        session.submit(Opcode::Read, BLOCK);
        session.submit(Opcode::Write, BLOCK);
    }
    session.submit_list_again();
    assert_eq!(succeed_all(session, now), 201);
}

/// Takes turns enough for a batch, and returns how many requests have succeeded.
fn succeed_all(session: &mut TestSession, now: Instant) -> usize {
    let mut succeeded = 0;
    for _turn in 0..20 {
        session.poll_at(now);
        session.device.finish_all();
        session.for_each_result(|result| succeeded += usize::from(result.is_ok()));
    }
    succeeded
}

#[test]
fn a_busy_session_allocates_nothing_and_rings_no_doorbell() {
    for route in [Route::Direct, Route::Bounced] {
        // Time stands still, so the session never seems idle.
        let now = Instant::now();
        let mut session = Rig::new(route).session(1);
        session.submit_list(100, BLOCK);
        assert_eq!(succeed_all(&mut session, now), 1);
        // The queues grow in the first batch. Two of them swap places, so the other one may grow in the second.
        run_batch(&mut session, now);
        run_batch(&mut session, now);

        let before = ALLOCATIONS.get();
        for _ in 0..20 {
            run_batch(&mut session, now);
        }
        assert_eq!(ALLOCATIONS.get() - before, 0, "{route:?}");
        assert_eq!(session.doorbells, 0, "{route:?}");
    }
}

#[test]
fn a_thread_allocates_one_pool_of_16_mib_when_it_first_bounces() {
    let mib_allocated_by_a_read = |route| {
        let before = ALLOCATED_BYTES.get();
        let mut session = Rig::new(route).session(1);
        session.submit(Opcode::Read, BLOCK);
        session.poll();
        assert_eq!(session.device.held(), 1);
        (ALLOCATED_BYTES.get() - before) / MIB
    };
    let routes = [Route::Direct, Route::Bounced, Route::Bounced];
    let on_new_thread = std::thread::spawn(move || routes.map(mib_allocated_by_a_read));
    assert_eq!(on_new_thread.join().unwrap(), [0, 16, 0]);
}
