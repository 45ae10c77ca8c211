//! The state of the current thread's executor, as tasks, timers and sockets reach it.
//!
//! Invariants:
//! - A thread has at most one executor.

use std::cell::{Cell, RefCell};
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use super::epoll::Epoll;
use super::inbox::Inbox;
use super::pollers::{Poller, Pollers};
use super::run_queue::RunQueue;
use super::timer_queue::TimerQueue;

thread_local! {
    static CURRENT: RefCell<Option<Rc<Local>>> = const { RefCell::new(None) };
}

pub struct Local {
    pub(super) tasks: RunQueue,
    pub(super) inbox: Arc<Inbox>,
    pub(super) pollers: Pollers,
    /// The time in turns that found work.
    pub(super) busy_time: Cell<Duration>,
    pub timers: TimerQueue,
    pub epoll: Epoll,
}

impl Local {
    /// Makes the state of an executor, and makes it this thread's.
    pub(super) fn install() -> io::Result<Rc<Self>> {
        let epoll = Epoll::new()?;
        let local = Rc::new(Self {
            tasks: RunQueue::new(),
            inbox: Arc::new(Inbox::new(epoll.new_alarm()?)),
            pollers: Pollers::default(),
            busy_time: Cell::default(),
            timers: TimerQueue::new(),
            epoll,
        });
        let previous = CURRENT.replace(Some(local.clone()));
        assert!(previous.is_none(), "a thread has one executor");
        Ok(local)
    }

    pub(super) fn uninstall() {
        CURRENT.take();
    }

    /// The state of this thread's executor, unless the thread has none or is ending.
    pub fn try_current() -> Option<Rc<Self>> {
        CURRENT.try_with(|current| current.borrow().clone()).unwrap_or(None)
    }

    pub fn current() -> Rc<Self> {
        Self::try_current().expect("this thread has no executor")
    }

    /// Whether the tasks have used up this turn, and there is block I/O that may be waiting for the next.
    pub fn holds_up_pollers(&self) -> bool {
        !self.pollers.is_empty() && self.tasks.is_over_budget()
    }
}

/// How long this thread's executor has spent in turns that found work.
pub fn busy_time() -> Duration {
    Local::current().busy_time.get()
}

/// Removes its poller from the executor when dropped.
#[must_use]
pub struct PollerGuard {
    poller: Rc<dyn Poller>,
    local: Rc<Local>,
}

/// Has this thread's executor run a poller on every turn, until the guard is dropped.
pub fn register_poller(poller: Rc<dyn Poller>) -> PollerGuard {
    let local = Local::current();
    local.pollers.add(poller.clone());
    PollerGuard { poller, local }
}

impl Drop for PollerGuard {
    fn drop(&mut self) {
        self.local.pollers.remove(&self.poller);
    }
}
