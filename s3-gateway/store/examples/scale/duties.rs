//! The CPU time of the owner's tasks, less the device's copying.

use std::cell::Cell;
use std::pin::pin;
use std::time::Duration;

use kantele_store::Duty;

use crate::clock;

#[derive(Clone, Copy, Default)]
pub struct Spent {
    pub committing: Duration,
    pub housekeeping: Duration,
}

thread_local! {
    /// The time so far. It is present only during [`time`].
    static SPENT: Cell<Option<Spent>> = const { Cell::new(None) };
}

/// Runs one of the owner's tasks so that [`time`] sees its polls.
pub async fn counted(duty: Duty, task: impl Future<Output = ()>) {
    let mut task = pin!(task);
    std::future::poll_fn(|context| {
        let Some(mut spent) = SPENT.get() else {
            return task.as_mut().poll(context);
        };
        let (poll, time) = clock::time_without_device(|| task.as_mut().poll(context));
        match duty {
            Duty::Committing => spent.committing += time,
            Duty::Housekeeping => spent.housekeeping += time,
        }
        SPENT.set(Some(spent));
        poll
    })
    .await;
}

/// Does some work, and returns its result and what the owner's tasks have spent meanwhile.
pub fn time<T>(work: impl FnOnce() -> T) -> (T, Spent) {
    SPENT.set(Some(Spent::default()));
    let result = work();
    (result, SPENT.take().unwrap_or_default())
}
