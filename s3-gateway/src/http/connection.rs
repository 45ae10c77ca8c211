//! What a connection's stream and its requests know of each other.
//!
//! Invariants:
//! - The stream, the current request and its response's body all run in one task. So a flag that one of them sets is
//!   seen by the others when that task is next polled, and the stream wakes the task when it changes `has_backlog`.
//! - At most one [`Hurry`] exists at a time, since hyper drops a response's body before it takes the next request.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::net::IpAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;

use super::strangers::Stranger;
use crate::budget::{Budget, Hold};

pub struct Connection {
    pub peer: IpAddr,
    stranger: Rc<Stranger>,
    budget: Arc<Budget>,
    /// Whether the stream has moved unsent bytes to the heap, and has not sent all of them yet.
    pub(super) has_backlog: Cell<bool>,
    /// Whether hyper has offered bytes that are not written yet.
    pub(super) is_mid_write: Cell<bool>,
    /// Whether the stream has to send `100 Continue` before anything else.
    pub(super) owes_continue: Cell<bool>,
    /// Present while the current response holds a reservation of the budget.
    hold: RefCell<Option<Hold>>,
}

impl Connection {
    pub(super) fn new(peer: IpAddr, stranger: Rc<Stranger>, budget: Arc<Budget>) -> Self {
        Self {
            peer,
            stranger,
            budget,
            has_backlog: Cell::new(false),
            is_mid_write: Cell::new(false),
            owes_continue: Cell::new(false),
            hold: RefCell::new(None),
        }
    }

    pub fn budget(&self) -> &Arc<Budget> {
        &self.budget
    }

    /// Spares the connection from being closed when file descriptors or memory run short.
    pub fn note_signed_request(&self) {
        self.stranger.note_signed_request();
    }

    /// Waits until the client is so slow that a response's body should give up its I/O buffers.
    pub fn backlog_begins(&self) -> impl Future<Output = ()> + Unpin {
        self.backlog_becomes(true)
    }

    /// Waits until the client has taken the whole backlog.
    pub fn backlog_ends(&self) -> impl Future<Output = ()> + Unpin {
        self.backlog_becomes(false)
    }

    fn backlog_becomes(&self, wanted: bool) -> impl Future<Output = ()> + Unpin {
        // No waker is kept: the stream wakes this same task.
        poll_fn(move |_| {
            if self.has_backlog.get() == wanted {
                Poll::Ready(())
            } else {
                Poll::Pending
            }
        })
    }

    /// Says that the response holds a reservation of the budget, for as long as the result is kept.
    pub fn hurry(self: &Rc<Self>, hold: Hold) -> Hurry {
        let earlier = self.hold.replace(Some(hold));
        debug_assert!(earlier.is_none());
        Hurry(self.clone())
    }

    /// Whether the client has been too slow to read a response whose memory other requests wait for.
    pub(super) fn is_overdue(&self) -> bool {
        self.hold.borrow().as_ref().is_some_and(Hold::is_overdue)
    }

    /// Has the stream send `100 Continue`. hyper sends none for an empty body, and botocore then misreads the next
    /// response.
    pub(super) fn send_continue(&self) {
        // A client that has not read the previous response yet is pipelining, and is not waiting for one.
        let is_pipelining = self.is_mid_write.get() || self.has_backlog.get();
        self.owes_continue.set(!is_pipelining);
    }
}

/// While this exists, the connection is closed if its client reads slowly and other requests wait for memory.
pub struct Hurry(Rc<Connection>);

impl Drop for Hurry {
    fn drop(&mut self) {
        self.0.hold.take();
    }
}
