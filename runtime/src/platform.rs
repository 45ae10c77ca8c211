//! What Kantele assumes of the machine, and asks of it.

use std::os::fd::AsFd;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

const _: () = assert!(usize::BITS == 64, "Kantele needs a 64-bit processor");

/// Converts a size or an offset. No bits are lost, since only 64-bit processors are supported.
#[expect(clippy::cast_possible_truncation)]
pub const fn to_usize(value: u64) -> usize {
    value as usize
}

/// Whether a file is in ordinary pages of memory: on tmpfs, or a memfd without huge pages.
pub fn is_in_memory(file: impl AsFd) -> bool {
    const TMPFS_MAGIC: u64 = 0x0102_1994;
    match rustix::fs::fstatfs(file) {
        Ok(file_system) => u64::try_from(file_system.f_type) == Ok(TMPFS_MAGIC),
        Err(_) => false,
    }
}

/// The time since the machine booted. Unlike `Instant`, this clock goes on while the machine is suspended.
pub fn since_boot() -> Duration {
    let time = clock_gettime(ClockId::Boottime);
    time.try_into().expect("the time since the boot is not negative")
}
