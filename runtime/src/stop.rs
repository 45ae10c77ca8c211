//! Asking a group of tasks, on any threads, to stop, and waiting until they have.
//!
//! A task that waits for the request only reads a flag each time that it is polled. So the connections of one listener
//! write to no common cache line, whichever threads they are on.

use std::pin::{Pin, pin};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};

use futures_channel::mpsc;
use futures_util::StreamExt;
use futures_util::future::{Either, select};
use slab::Slab;

/// The right to stop a group of tasks. Dropping it asks them to stop, without waiting for them.
pub struct Stop {
    request: Request,
    /// Nothing is sent on this channel. It ends when the last token has been dropped.
    holders: mpsc::UnboundedReceiver<()>,
    token: StopToken,
}

/// A task's membership of the group. [`Stop::stop`] waits for as long as any token lives.
#[derive(Clone)]
pub struct StopToken {
    signal: Arc<Signal>,
    _holder: mpsc::UnboundedSender<()>,
}

#[derive(Default)]
struct Signal {
    /// It is set before the waiters are woken, and is never cleared.
    is_raised: AtomicBool,
    waiters: Mutex<Slab<Waker>>,
}

/// Raises the signal when it is dropped.
struct Request(Arc<Signal>);

impl Drop for Request {
    fn drop(&mut self) {
        self.0.is_raised.store(true, Ordering::Release);
        // Each waiter removes its own entry, and waking can drop a waiter. So copies are woken, outside the lock.
        let waiters = self.0.waiters.lock().unwrap().clone();
        for (_, waker) in waiters {
            waker.wake();
        }
    }
}

/// A wait for the signal.
struct Raised<'a> {
    signal: &'a Signal,
    /// The key of this wait's entry among the waiters, and a copy of that entry.
    entry: Option<(usize, Waker)>,
}

impl Raised<'_> {
    fn leave(&mut self) {
        if let Some((key, _copy)) = self.entry.take() {
            self.signal.waiters.lock().unwrap().remove(key);
        }
    }
}

impl Future for Raised<'_> {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        let waker = context.waker();
        let is_entered = self.entry.as_ref().is_some_and(|(_, entered)| entered.will_wake(waker));
        if !is_entered {
            self.leave();
            let key = self.signal.waiters.lock().unwrap().insert(waker.clone());
            self.entry = Some((key, waker.clone()));
        }
        // The flag is read after the entry is made: either the request finds the entry, or this finds the flag.
        if self.signal.is_raised.load(Ordering::Acquire) {
            Poll::Ready(())
        } else {
            Poll::Pending
        }
    }
}

impl Drop for Raised<'_> {
    fn drop(&mut self) {
        self.leave();
    }
}

impl Default for Stop {
    fn default() -> Self {
        let signal = Arc::<Signal>::default();
        let (holder, holders) = mpsc::unbounded();
        Self {
            request: Request(signal.clone()),
            holders,
            token: StopToken {
                signal,
                _holder: holder,
            },
        }
    }
}

impl Stop {
    pub fn token(&self) -> StopToken {
        self.token.clone()
    }

    /// Asks the tasks to stop, and returns when every token has been dropped.
    pub async fn stop(mut self) {
        drop(self.token);
        drop(self.request);
        self.holders.next().await;
    }
}

impl StopToken {
    /// Returns when the group has been asked to stop.
    pub fn stopped(&self) -> impl Future<Output = ()> + Unpin {
        Raised {
            signal: &self.signal,
            entry: None,
        }
    }

    /// Runs a future to its end, or drops it and gives `None` when the group is asked to stop.
    pub async fn or_stop<T>(&self, future: impl Future<Output = T>) -> Option<T> {
        match select(self.stopped(), pin!(future)).await {
            Either::Left(_) => None,
            Either::Right((result, _)) => Some(result),
        }
    }
}
