//! The program's allocator, and giving its free memory back to the system.
#![expect(unsafe_code)]

use std::ffi::c_long;
use std::time::Duration;

use libmimalloc_sys::{mi_collect, mi_option_set_default, mi_option_t, mi_thread_init};

/// With glibc's allocator, a sixth of a small S3 request is spent allocating.
///
/// AddressSanitizer sees only the system allocator's blocks, so a build for it goes without.
#[cfg(not(sanitized))]
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// `mi_option_purge_delay`, which the bindings do not name: the milliseconds for which mimalloc keeps free memory.
const PURGE_DELAY: mi_option_t = 15;
/// A delay that never runs out between two trims. A negative one would turn the trims off as well.
const ONE_DAY_MS: c_long = 86_400_000;
/// `mi_option_generic_collect`: after how many allocations on its slow path mimalloc walks a thread's whole heap.
const GENERIC_COLLECT: mi_option_t = 34;
/// The most that mimalloc takes. A walk holds the committer for milliseconds once the index has gigabytes.
const SELDOM: c_long = 1_000_000;
/// As long as mimalloc's own delay.
const TRIM_INTERVAL: Duration = Duration::from_secs(1);

/// Keeps mimalloc from holding a reactor for milliseconds inside some allocation.
///
/// Giving back free memory is left to [`trim_for_ever`], unless `MIMALLOC_PURGE_DELAY` says otherwise.
/// Walks of the whole heap are made rare.
/// mimalloc reads its options without a lock, so this is for the start of the program, before there is a second thread.
pub fn avoid_long_pauses() {
    // SAFETY: no other thread exists that could read the option meanwhile.
    unsafe { mi_option_set_default(PURGE_DELAY, ONE_DAY_MS) };
    // SAFETY: the same.
    unsafe { mi_option_set_default(GENERIC_COLLECT, SELDOM) };
}

/// Gives free memory back to the system once a second, and never returns.
pub fn trim_for_ever() {
    // SAFETY: any thread may set itself up.
    unsafe { mi_thread_init() };
    loop {
        std::thread::sleep(TRIM_INTERVAL);
        // SAFETY: any thread may collect. It touches only its own heap, and memory that is free.
        unsafe { mi_collect(true) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// No other options of mimalloc have these defaults.
    #[test]
    fn the_numbers_are_those_of_the_options() {
        // SAFETY: reading an option has no conditions.
        let default_of = |option| unsafe { libmimalloc_sys::mi_option_get(option) };
        assert_eq!(u128::try_from(default_of(PURGE_DELAY)), Ok(TRIM_INTERVAL.as_millis()));
        assert_eq!(default_of(GENERIC_COLLECT), 10_000);
    }
}
