//! Where a session's task and its data path meet. Both run on one thread, and neither holds a borrow across an `await`.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::task::{Poll, Waker};
use std::time::Instant;

use kantele_runtime::{Device, Poller};

use crate::data_path::{Broken, DataPath};
use crate::socket::Connection;

/// The data path as the executor polls it.
pub struct PolledPath<D: Device> {
    pub path: RefCell<DataPath<D>>,
    /// For doorbells.
    connection: Rc<Connection>,
    /// The session's task, while it waits for the data path to break or to drain.
    watcher: Cell<Option<Waker>>,
}

impl<D: Device> Poller for PolledPath<D> {
    fn poll(&self, now: Instant) -> bool {
        let mut path = self.path.borrow_mut();
        let has_worked = path.poll(now, || self.connection.ring_doorbell());
        if !path.takes_requests()
            && let Some(watcher) = self.watcher.take()
        {
            watcher.wake();
        }
        has_worked
    }
}

impl<D: Device> PolledPath<D> {
    pub fn new(path: DataPath<D>, connection: Rc<Connection>) -> Self {
        Self {
            path: RefCell::new(path),
            connection,
            watcher: Cell::new(None),
        }
    }

    /// Returns when the client has broken its session.
    pub async fn broken(&self) -> Broken {
        std::future::poll_fn(|context| {
            self.watcher.set(Some(context.waker().clone()));
            match self.path.borrow().broken() {
                Some(broken) => Poll::Ready(broken),
                None => Poll::Pending,
            }
        })
        .await
    }

    /// Starts no more I/O, and returns when the device is done with the session.
    pub async fn drain(&self) {
        self.path.borrow_mut().begin_draining();
        std::future::poll_fn(|context| {
            self.watcher.set(Some(context.waker().clone()));
            if self.path.borrow().is_idle() {
                Poll::Ready(())
            } else {
                Poll::Pending
            }
        })
        .await;
    }
}
