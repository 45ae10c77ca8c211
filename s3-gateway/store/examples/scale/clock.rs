//! The thread's CPU time, which other programs on the machine disturb less than they do the wall clock.

use std::cell::Cell;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

thread_local! {
    /// The time that the device has taken so far. It is present only while that time is being left out.
    static DEVICE_TIME: Cell<Option<Duration>> = const { Cell::new(None) };
}

fn now() -> Duration {
    let time = clock_gettime(ClockId::ThreadCPUTime);
    time.try_into().expect("CPU time is not negative")
}

/// Does some work, and returns its result and the time that it took.
pub fn time<T>(work: impl FnOnce() -> T) -> (T, Duration) {
    let start = now();
    let result = work();
    (result, now() - start)
}

/// Times some work, and leaves out the copying that a real device does by DMA.
pub fn time_without_device<T>(work: impl FnOnce() -> T) -> (T, Duration) {
    DEVICE_TIME.set(Some(Duration::ZERO));
    let (result, spent) = time(work);
    let device_time = DEVICE_TIME.take().unwrap_or_default();
    (result, spent - device_time)
}

/// Does work that counts as the device's.
pub fn as_device<T>(work: impl FnOnce() -> T) -> T {
    let Some(device_time) = DEVICE_TIME.get() else {
        return work();
    };
    let (result, spent) = time(work);
    DEVICE_TIME.set(Some(device_time + spent));
    result
}
