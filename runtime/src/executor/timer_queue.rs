//! The timers that a thread's tasks wait for, in the order of their deadlines.
//!
//! Invariants:
//! - No two timers of a thread have the same key.
//! - The queue is not borrowed while a waker is woken or dropped, since either can drop a task with its timers.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::task::Waker;
use std::time::Instant;

/// Tells apart timers that have the same deadline.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct TimerId(u64);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct TimerKey {
    pub deadline: Instant,
    pub id: TimerId,
}

pub struct TimerQueue {
    waiting: RefCell<BTreeMap<TimerKey, Waker>>,
    next_id: Cell<u64>,
    last_fired: Cell<Instant>,
}

impl TimerQueue {
    pub fn new() -> Self {
        Self {
            waiting: RefCell::default(),
            next_id: Cell::new(0),
            last_fired: Cell::new(Instant::now()),
        }
    }

    /// When the due timers were last fired. A timer with a later deadline has not fired.
    #[inline]
    pub fn last_fired(&self) -> Instant {
        self.last_fired.get()
    }

    pub fn new_id(&self) -> TimerId {
        let id = self.next_id.get();
        self.next_id.set(id + 1);
        TimerId(id)
    }

    /// Starts a timer.
    pub fn set(&self, key: TimerKey, waker: Waker) {
        let previous = self.waiting.borrow_mut().insert(key, waker);
        drop(previous);
    }

    pub fn cancel(&self, key: TimerKey) {
        let waker = self.waiting.borrow_mut().remove(&key);
        drop(waker);
    }

    /// Wakes the tasks whose timers are due.
    pub fn fire(&self, now: Instant) {
        self.last_fired.set(now);
        while let Some(waker) = self.pop_due(now) {
            waker.wake();
        }
    }

    fn pop_due(&self, now: Instant) -> Option<Waker> {
        let mut waiting = self.waiting.borrow_mut();
        let earliest = waiting.first_entry()?;
        if earliest.key().deadline > now {
            return None;
        }
        Some(earliest.remove())
    }
}
