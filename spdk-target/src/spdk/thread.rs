//! What the calling thread is to SPDK, and so what it may call.
//!
//! A *worker* is an SPDK thread of ours that turns an executor. The *main worker* runs in SPDK's application thread.
//!
//! Invariants:
//! - A reactor has at most one worker, which never moves, so the worker's state can be thread-local.
//! - Our code runs on a reactor only inside that reactor's worker.
//! - Each operation that the bdev layer has accepted is counted until its callback.
#![expect(unsafe_code)]

use std::cell::Cell;
use std::marker::PhantomData;

use spdk_sys as sys;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// A helper, or a reactor whose worker has not started or has stopped.
    Outsider,
    MainWorker,
    OtherWorker,
}

thread_local! {
    static ROLE: Cell<Role> = const { Cell::new(Role::Outsider) };
    static IN_FLIGHT: Cell<usize> = const { Cell::new(0) };
}

/// # Safety
/// The role is true of this thread until the next call.
pub unsafe fn set_role(role: Role) {
    ROLE.set(role);
}

/// Whether SPDK may be called on this thread.
pub fn is_worker() -> bool {
    ROLE.get() != Role::Outsider
}

/// This thread's operations that the bdev layer has. Their completions are polled for, so the thread must not sleep.
#[inline]
pub fn ios_in_flight() -> usize {
    IN_FLIGHT.get()
}

#[inline]
pub fn note_io_started() {
    IN_FLIGHT.set(IN_FLIGHT.get() + 1);
}

#[inline]
pub fn note_io_ended() {
    debug_assert!(IN_FLIGHT.get() > 0);
    IN_FLIGHT.set(IN_FLIGHT.get() - 1);
}

/// Proof of being on SPDK's application thread, where bdevs are opened and RPCs run.
#[derive(Clone, Copy)]
pub struct AppThread(PhantomData<*const ()>);

impl AppThread {
    /// # Safety
    /// SPDK has called the caller on that thread. It never leaves its reactor, where our tasks run only inside it.
    pub(super) unsafe fn assume() -> Self {
        Self(PhantomData)
    }

    /// The proof for a task on the main worker, and `None` anywhere else.
    pub fn of_main_worker() -> Option<Self> {
        if ROLE.get() != Role::MainWorker {
            return None;
        }
        // SAFETY: the main worker runs in the application thread.
        Some(unsafe { Self::assume() })
    }

    /// The core of the main reactor.
    pub fn main_core(self) -> u32 {
        // SAFETY: SPDK's environment is up, and this only reads it.
        unsafe { sys::spdk_env_get_current_core() }
    }

    /// The cores of all reactors, the main one first.
    pub fn cores(self) -> Vec<u32> {
        const END_OF_CORES: u32 = u32::MAX;
        let main_core = self.main_core();
        let mut cores = vec![main_core];
        // SAFETY: SPDK's environment is up, and this only reads it.
        let mut core = unsafe { sys::spdk_env_get_first_core() };
        while core != END_OF_CORES {
            if core != main_core {
                cores.push(core);
            }
            // SAFETY: as above.
            core = unsafe { sys::spdk_env_get_next_core(core) };
        }
        cores
    }
}
