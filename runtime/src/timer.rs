//! Timers of the current thread's executor, good to about two milliseconds.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use futures_util::future::{Either, select};

use crate::executor::{current, try_current};

#[derive(Default)]
pub(crate) struct Timers {
    waiting: RefCell<BTreeMap<(Instant, u64), Waker>>,
    last_id: Cell<u64>,
}

impl Timers {
    pub fn fire(&self, now: Instant) {
        let due = || {
            self.waiting
                .borrow_mut()
                .first_entry()
                .filter(|next| next.key().0 <= now)
                .map(|next| next.remove())
        };
        std::iter::from_fn(due).for_each(Waker::wake);
    }
}

#[must_use]
pub struct Sleep {
    deadline: Instant,
    id: Option<u64>,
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
        if Instant::now() >= self.deadline {
            return Poll::Ready(());
        }
        let timers = &current().timers;
        let id = *self
            .id
            .get_or_insert_with(|| timers.last_id.replace(timers.last_id.get() + 1));
        timers
            .waiting
            .borrow_mut()
            .insert((self.deadline, id), context.waker().clone());
        Poll::Pending
    }
}

impl Drop for Sleep {
    fn drop(&mut self) {
        if let (Some(id), Some(local)) = (self.id, try_current()) {
            let waker = local.timers.waiting.borrow_mut().remove(&(self.deadline, id));
            drop(waker);
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("timed out")]
pub struct TimedOut;

/// Drops the future if it has not finished in time.
pub async fn timeout<T>(limit: Duration, future: impl Future<Output = T>) -> Result<T, TimedOut> {
    match select(pin!(future), sleep(limit)).await {
        Either::Left((result, _)) => Ok(result),
        Either::Right(_) => Err(TimedOut),
    }
}
