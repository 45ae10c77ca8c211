//! The work that an executor looks for on every turn.
//!
//! Invariants:
//! - The list is not borrowed while a poller runs, since a poller may add or remove pollers, itself included.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Instant;

/// Work that is looked for on every turn, such as a ring in shared memory.
pub trait Poller {
    /// Does a bounded amount of work, and returns whether there was any. `now` is when the turn began.
    fn poll(&self, now: Instant) -> bool;
}

/// A list without gaps, since every turn walks all of it and removals are rare.
#[derive(Default)]
pub struct Pollers(RefCell<Vec<Rc<dyn Poller>>>);

impl Pollers {
    pub fn add(&self, poller: Rc<dyn Poller>) {
        self.0.borrow_mut().push(poller);
    }

    pub fn remove(&self, poller: &Rc<dyn Poller>) {
        self.0.borrow_mut().retain(|listed| !Rc::ptr_eq(listed, poller));
    }

    pub fn is_empty(&self) -> bool {
        self.0.borrow().is_empty()
    }

    /// Runs each poller, and returns whether any had work. A removal meanwhile can put one poller off until next time.
    pub fn poll_all(&self, now: Instant) -> bool {
        let mut worked = false;
        let mut index = 0;
        while let Some(poller) = self.get(index) {
            worked |= poller.poll(now);
            index += 1;
        }
        worked
    }

    fn get(&self, index: usize) -> Option<Rc<dyn Poller>> {
        self.0.borrow().get(index).cloned()
    }
}
