//! Going through a long list in slices, so that the reactor is not held.

use kantele_runtime::yield_now;

/// An entry takes a few microseconds at most, so a slice takes about as long as a task's turn.
pub const ENTRIES_PER_SLICE: usize = 50;

/// Lets other tasks run if the entry with this index is the last of its slice.
pub async fn pace(index: usize) {
    if (index + 1).is_multiple_of(ENTRIES_PER_SLICE) {
        yield_now().await;
    }
}

/// Drops a list whose entries each have memory to free.
pub async fn drop_in_slices<T>(entries: impl IntoIterator<Item = T>) {
    for (index, entry) in entries.into_iter().enumerate() {
        drop(entry);
        pace(index).await;
    }
}

/// Runs a future that waits for nothing, and calls `at_yield` each time that it lets other tasks run.
#[cfg(test)]
pub fn run_observed<T>(future: impl Future<Output = T>, mut at_yield: impl FnMut()) -> T {
    use std::task::{Context, Poll, Waker};

    let mut future = std::pin::pin!(future);
    loop {
        match future.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(output) => return output,
            Poll::Pending => at_yield(),
        }
    }
}
