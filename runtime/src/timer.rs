//! Waiting for a time, on the current thread's executor. Timers are good to about two milliseconds.

use std::pin::{Pin, pin};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use futures_util::future::{Either, select};

use crate::executor::local::Local;
use crate::executor::timer_queue::{TimerId, TimerKey};

/// A future that is ready at its deadline. Dropping it cancels its timer.
#[must_use]
pub struct Sleep {
    deadline: Instant,
    /// Set by the first poll that has to wait.
    id: Option<TimerId>,
}

pub fn sleep(duration: Duration) -> Sleep {
    sleep_until(Instant::now() + duration)
}

pub fn sleep_until(deadline: Instant) -> Sleep {
    Sleep { deadline, id: None }
}

impl Future for Sleep {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        let deadline = self.deadline;
        if Instant::now() >= deadline {
            return Poll::Ready(());
        }
        let local = Local::current();
        let id = *self.id.get_or_insert_with(|| local.timers.new_id());
        local.timers.set(TimerKey { deadline, id }, context.waker().clone());
        Poll::Pending
    }
}

impl Drop for Sleep {
    fn drop(&mut self) {
        let deadline = self.deadline;
        if let Some(id) = self.id
            && let Some(local) = Local::try_current()
        {
            local.timers.cancel(TimerKey { deadline, id });
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("timed out")]
pub struct TimedOut;

/// Runs a future, and drops it if it has not finished within `limit`.
pub async fn timeout<T>(limit: Duration, future: impl Future<Output = T>) -> Result<T, TimedOut> {
    match select(pin!(future), sleep(limit)).await {
        Either::Left((result, _)) => Ok(result),
        Either::Right(_) => Err(TimedOut),
    }
}
