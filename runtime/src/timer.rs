//! Waiting for a time, on the current thread's executor. Timers are good to about two milliseconds.

use std::pin::{Pin, pin};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use futures_util::future::{Either, select};

use crate::executor::local::Local;
use crate::executor::timer_queue::TimerKey;

/// A future that is ready at its deadline. Dropping it cancels its timer.
#[must_use]
pub struct Sleep {
    deadline: Instant,
    /// Set by a poll that has to wait.
    timer: Option<Timer>,
}

/// An entry in the thread's queue of timers, until it is dropped.
struct Timer {
    key: TimerKey,
    waker: Waker,
}

impl Drop for Timer {
    fn drop(&mut self) {
        if let Some(local) = Local::try_current() {
            local.timers.cancel(self.key);
        }
    }
}

pub fn sleep(duration: Duration) -> Sleep {
    sleep_until(Instant::now() + duration)
}

pub fn sleep_until(deadline: Instant) -> Sleep {
    Sleep { deadline, timer: None }
}

impl Sleep {
    /// Changes the deadline. Putting it off costs nothing: the timer stays as it is, and is set anew when it fires.
    pub fn reset(&mut self, deadline: Instant) {
        self.deadline = deadline;
    }
}

impl Future for Sleep {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        let deadline = self.deadline;
        let waker = context.waker();
        let will_wake_in_time = |timer: &Timer| {
            let has_fired = timer.key.deadline <= Local::current().timers.last_fired();
            !has_fired && timer.key.deadline <= deadline && timer.waker.will_wake(waker)
        };
        if self.timer.as_ref().is_some_and(will_wake_in_time) {
            return Poll::Pending;
        }
        if Instant::now() >= deadline {
            return Poll::Ready(());
        }
        let timers = &Local::current().timers;
        let id = timers.new_id();
        let key = TimerKey { deadline, id };
        timers.set(key, waker.clone());
        let waker = waker.clone();
        self.timer = Some(Timer { key, waker });
        Poll::Pending
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("timed out")]
pub struct TimedOut;

/// Runs a future, and drops it if it has not finished within `limit`.
pub async fn timeout<T>(limit: Duration, future: impl Future<Output = T>) -> Result<T, TimedOut> {
    // A future that is ready at once costs no look at the clock.
    let expiry = async { sleep(limit).await };
    match select(pin!(future), pin!(expiry)).await {
        Either::Left((result, _)) => Ok(result),
        Either::Right(_) => Err(TimedOut),
    }
}
