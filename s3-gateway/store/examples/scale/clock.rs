//! The thread's CPU time, which other programs on the machine disturb less than they do the wall clock.

use std::cell::Cell;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

thread_local! {
    /// Present while the device's time is being left out.
    static DEVICE_TIME: Cell<Option<Duration>> = const { Cell::new(None) };
}

fn now() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime)
        .try_into()
        .expect("CPU time is not negative")
}

pub fn time<T>(work: impl FnOnce() -> T) -> (T, Duration) {
    let start = now();
    (work(), now() - start)
}

/// Leaves out the copying that a real device does by DMA.
pub fn time_without_device<T>(work: impl FnOnce() -> T) -> (T, Duration) {
    DEVICE_TIME.set(Some(Duration::ZERO));
    let (result, spent) = time(work);
    (result, spent - DEVICE_TIME.take().unwrap_or_default())
}

pub fn uncounted<T>(work: impl FnOnce() -> T) -> T {
    let Some(before) = DEVICE_TIME.get() else { return work() };
    let (result, spent) = time(work);
    DEVICE_TIME.set(Some(before + spent));
    result
}
