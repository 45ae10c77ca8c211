//! A thread's epoll set, and the tasks that wait for its descriptors.
//!
//! Invariants:
//! - Each registered descriptor has one entry, whose key is its token in the epoll set.
//! - Events are edge-triggered. So a direction counts as blocked only until the next event, and a stray event costs no
//!   more than one attempt.
//! - A direction is blocked by an attempt that would have blocked, or by a read that has drained a stream.
//! - A stream whose end has been announced is never taken for drained, since no further event would come.
//! - A read also stops at TCP's urgent mark. A peer that sends one holds up its own connection until it sends more.

use std::cell::RefCell;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::task::Waker;
use std::time::Duration;

use mio::unix::SourceFd;
use mio::{Events, Interest, Token};
use slab::Slab;

/// The token of the inbox's alarm, which is no entry's key.
const ALARM: Token = Token(usize::MAX);
/// The other events wait in the kernel, in order. So the requests that have begun finish while they are in the
/// processor's cache, however many connections there are.
const EVENTS_AT_ONCE: usize = 32;

/// The two ways in which a task can wait for a descriptor.
#[derive(Clone, Copy)]
pub enum Direction {
    Read,
    Write,
}

/// One direction of a descriptor.
#[derive(Default)]
struct Gate {
    is_blocked: bool,
    /// The task that waits for the next event. There is none unless the direction is blocked.
    waiter: Option<Waker>,
}

impl Gate {
    fn unblock(&mut self) {
        self.is_blocked = false;
        if let Some(waker) = self.waiter.take() {
            waker.wake();
        }
    }
}

/// The tasks that wait for one descriptor.
#[derive(Default)]
struct Waiters {
    read: Gate,
    write: Gate,
    /// Whether an event has announced the end of the input, or an error.
    is_ending: bool,
}

impl Waiters {
    #[inline]
    fn of(&mut self, direction: Direction) -> &mut Gate {
        match direction {
            Direction::Read => &mut self.read,
            Direction::Write => &mut self.write,
        }
    }
}

pub struct Epoll {
    set: RefCell<mio::Poll>,
    events: RefCell<Events>,
    waiters: RefCell<Slab<Waiters>>,
}

impl Epoll {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            set: RefCell::new(mio::Poll::new()?),
            events: RefCell::new(Events::with_capacity(EVENTS_AT_ONCE)),
            waiters: RefCell::default(),
        })
    }

    /// Makes the one alarm with which other threads can end [`Epoll::wait`].
    pub fn new_alarm(&self) -> io::Result<mio::Waker> {
        mio::Waker::new(self.set.borrow().registry(), ALARM)
    }

    pub fn register(&self, descriptor: BorrowedFd<'_>) -> io::Result<Token> {
        let mut waiters = self.waiters.borrow_mut();
        let entry = waiters.vacant_entry();
        let token = Token(entry.key());
        let source = &mut SourceFd(&descriptor.as_raw_fd());
        let interest = Interest::READABLE | Interest::WRITABLE;
        self.set.borrow().registry().register(source, token, interest)?;
        entry.insert(Waiters::default());
        Ok(token)
    }

    pub fn deregister(&self, descriptor: BorrowedFd<'_>, token: Token) {
        let source = &mut SourceFd(&descriptor.as_raw_fd());
        // The descriptor is open and registered, so this has no reason to fail.
        let _ = self.set.borrow().registry().deregister(source);
        // Dropping a waker can drop a task with its sockets, so the table is no longer borrowed by then.
        let waiters = self.waiters.borrow_mut().remove(token.0);
        drop(waiters);
    }

    /// Whether an attempt in this direction is known to block, since no event has come.
    #[inline]
    pub fn is_blocked(&self, token: Token, direction: Direction) -> bool {
        self.waiters.borrow_mut()[token.0].of(direction).is_blocked
    }

    /// Notes that an attempt would block. The next event in this direction wakes `waker`.
    #[inline]
    pub fn block(&self, token: Token, direction: Direction, waker: &Waker) {
        let mut table = self.waiters.borrow_mut();
        let gate = table[token.0].of(direction);
        gate.is_blocked = true;
        if gate.waiter.as_ref().is_some_and(|waiter| waiter.will_wake(waker)) {
            return;
        }
        let previous = gate.waiter.replace(waker.clone());
        drop(table);
        drop(previous);
    }

    /// Notes that a read has taken all that a stream had. That spares the next read its system call.
    #[inline]
    pub fn note_drained(&self, token: Token) {
        let waiters = &mut self.waiters.borrow_mut()[token.0];
        waiters.read.is_blocked = !waiters.is_ending;
    }

    /// Waits up to `limit` for events, and wakes the tasks that wait for them.
    pub fn wait(&self, limit: Duration) {
        let mut events = self.events.borrow_mut();
        // Only a signal makes this fail, and the next turn asks again.
        if self.set.borrow_mut().poll(&mut events, Some(limit)).is_err() {
            return;
        }
        let mut table = self.waiters.borrow_mut();
        for event in events.iter() {
            let Some(waiters) = table.get_mut(event.token().0) else {
                debug_assert_eq!(event.token(), ALARM);
                continue;
            };
            waiters.is_ending |= event.is_read_closed() || event.is_error();
            if event.is_readable() || waiters.is_ending {
                waiters.read.unblock();
            }
            if event.is_writable() || event.is_write_closed() || event.is_error() {
                waiters.write.unblock();
            }
        }
    }
}
