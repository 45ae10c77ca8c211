//! A thread's epoll set, and the tasks that wait for its descriptors.
//!
//! Invariants:
//! - Each registered descriptor has one entry, whose key is its token in the epoll set.
//! - Events are edge-triggered. So a direction counts as blocked only from an attempt that would have blocked until the
//!   next event, and a stray event costs no more than one attempt.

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
const EVENTS_PER_TURN: usize = 256;

/// The two ways in which a task can wait for a descriptor.
#[derive(Clone, Copy)]
pub enum Direction {
    Read,
    Write,
}

/// The tasks that wait for one descriptor. A direction is blocked exactly while it has a waker.
#[derive(Default)]
struct Waiters {
    reader: Option<Waker>,
    writer: Option<Waker>,
}

impl Waiters {
    #[inline]
    fn of(&mut self, direction: Direction) -> &mut Option<Waker> {
        match direction {
            Direction::Read => &mut self.reader,
            Direction::Write => &mut self.writer,
        }
    }

    fn unblock(&mut self, direction: Direction) {
        if let Some(waker) = self.of(direction).take() {
            waker.wake();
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
            events: RefCell::new(Events::with_capacity(EVENTS_PER_TURN)),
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

    /// Whether the last attempt in this direction would have blocked, and no event has come since.
    #[inline]
    pub fn is_blocked(&self, token: Token, direction: Direction) -> bool {
        self.waiters.borrow_mut()[token.0].of(direction).is_some()
    }

    /// Notes that an attempt would have blocked. The next event in this direction wakes `waker`.
    #[inline]
    pub fn block(&self, token: Token, direction: Direction, waker: Waker) {
        let previous = self.waiters.borrow_mut()[token.0].of(direction).replace(waker);
        drop(previous);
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
            if event.is_readable() || event.is_read_closed() || event.is_error() {
                waiters.unblock(Direction::Read);
            }
            if event.is_writable() || event.is_write_closed() || event.is_error() {
                waiters.unblock(Direction::Write);
            }
        }
    }
}
