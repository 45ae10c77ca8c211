//! What an I/O holds while a device has it, and the count of such I/O that closing waits for.
//!
//! Invariants:
//! - An I/O's pin is held until the device is done, however late that is.
//! - Whatever makes another task wait for an I/O is let go at the device's deadline. A device takes no other I/O while
//!   it has one that is overdue, so nothing can be written under the overdue one.

use std::cell::Cell;
use std::rc::Rc;
use std::task::{Poll, Waker};

use futures_util::lock::OwnedMutexGuard;
use kantele_runtime::Guard;

/// The I/O of one thread that is in flight and not overdue.
#[derive(Default)]
pub struct Traffic {
    in_flight: Cell<usize>,
    /// Wakes the task that waits for the traffic to end.
    closer: Cell<Option<Waker>>,
}

impl Traffic {
    /// Counts one more I/O, and returns what that I/O is to hold.
    pub fn hold<P>(self: &Rc<Self>, pin: P) -> Held<P> {
        self.in_flight.update(|count| count + 1);
        Held {
            _pin: pin,
            ticket: Some(Ticket(self.clone())),
            turn: None,
        }
    }

    pub async fn wait_until_quiet(&self) {
        std::future::poll_fn(|context| {
            if self.in_flight.get() == 0 {
                return Poll::Ready(());
            }
            self.closer.set(Some(context.waker().clone()));
            Poll::Pending
        })
        .await;
    }
}

/// Counts an I/O from its submission to its completion, or to its deadline.
struct Ticket(Rc<Traffic>);

impl Drop for Ticket {
    fn drop(&mut self) {
        let traffic = &self.0;
        traffic.in_flight.update(|count| count - 1);
        if let Some(closer) = traffic.closer.take() {
            closer.wake();
        }
    }
}

/// What an I/O holds.
pub struct Held<P> {
    /// Keeps the I/O's extents from other uses. It is dropped first, so that whoever waits for the turn finds them free.
    _pin: P,
    ticket: Option<Ticket>,
    /// A lock that others wait for to know that this I/O is over.
    pub turn: Option<OwnedMutexGuard<()>>,
}

impl<P: 'static> Guard for Held<P> {
    fn give_up(&mut self) {
        self.ticket = None;
        self.turn = None;
    }
}
