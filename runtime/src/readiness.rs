//! Non-blocking descriptors on the current thread's epoll set.

use std::cell::{Cell, RefCell};
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use mio::unix::SourceFd;
use mio::{Events, Interest, Token};
use slab::Slab;

use crate::executor::{Local, current};

const ALARM: Token = Token(usize::MAX);
const EVENTS_PER_TURN: usize = 256;

#[derive(Clone, Copy)]
pub enum Direction {
    Read,
    Write,
}

#[derive(Default)]
struct Side {
    /// The last attempt would have blocked, and no event has come since.
    blocked: bool,
    waker: Option<Waker>,
}

pub(crate) struct Sockets {
    epoll: RefCell<mio::Poll>,
    events: RefCell<Events>,
    sides: RefCell<Slab<[Side; 2]>>,
}

impl Sockets {
    pub fn new() -> io::Result<(Self, mio::Waker)> {
        let epoll = mio::Poll::new()?;
        let alarm = mio::Waker::new(epoll.registry(), ALARM)?;
        let events = RefCell::new(Events::with_capacity(EVENTS_PER_TURN));
        Ok((
            Self {
                epoll: RefCell::new(epoll),
                events,
                sides: RefCell::default(),
            },
            alarm,
        ))
    }

    pub fn wait(&self, limit: Duration) {
        let mut events = self.events.borrow_mut();
        // Only a signal makes this fail, and the next turn asks again.
        if self.epoll.borrow_mut().poll(&mut events, Some(limit)).is_err() {
            return;
        }
        let mut sides = self.sides.borrow_mut();
        for event in events.iter() {
            let ready = [
                event.is_readable() || event.is_read_closed(),
                event.is_writable() || event.is_write_closed(),
            ];
            for (side, ready) in sides.get_mut(event.token().0).into_iter().flatten().zip(ready) {
                if let Some(waker) = (ready || event.is_error())
                    .then(|| std::mem::take(side).waker)
                    .flatten()
                {
                    waker.wake();
                }
            }
        }
    }
}

/// A descriptor in non-blocking mode. One task at a time may wait in each direction.
pub struct Async<T: AsFd> {
    io: T,
    key: usize,
    local: Rc<Local>,
    has_yielded: Cell<bool>,
}

impl<T: AsFd> Async<T> {
    pub fn new(io: T) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&io, true)?;
        let local = current();
        let key = local.sockets.sides.borrow_mut().insert(Default::default());
        let this = Self {
            io,
            key,
            local,
            has_yielded: Cell::new(false),
        };
        let source = &mut SourceFd(&this.io.as_fd().as_raw_fd());
        this.local.sockets.epoll.borrow().registry().register(
            source,
            Token(key),
            Interest::READABLE | Interest::WRITABLE,
        )?;
        Ok(this)
    }

    pub fn get(&self) -> &T {
        &self.io
    }

    /// Ends the slice of a task that would go on reading past its turn. It never does so twice in a row.
    pub fn poll_turn(&self, context: &Context<'_>) -> Poll<()> {
        let would_block = self.local.sockets.sides.borrow()[self.key][Direction::Read as usize].blocked;
        if self.has_yielded.take() || would_block || !self.local.holds_up_pollers() {
            return Poll::Ready(());
        }
        self.has_yielded.set(true);
        context.waker().wake_by_ref();
        Poll::Pending
    }

    /// Runs `attempt` unless it is known that it would block.
    pub fn poll_io<R>(
        &self,
        context: &mut Context<'_>,
        direction: Direction,
        mut attempt: impl FnMut(&T) -> io::Result<R>,
    ) -> Poll<io::Result<R>> {
        let sides = &self.local.sockets.sides;
        while !sides.borrow()[self.key][direction as usize].blocked {
            match attempt(&self.io) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                result => return Poll::Ready(result),
            }
        }
        let waiting = Side {
            blocked: true,
            waker: Some(context.waker().clone()),
        };
        sides.borrow_mut()[self.key][direction as usize] = waiting;
        Poll::Pending
    }

    pub async fn io<R>(&self, direction: Direction, mut attempt: impl FnMut(&T) -> io::Result<R>) -> io::Result<R> {
        std::future::poll_fn(|context| self.poll_io(context, direction, &mut attempt)).await
    }

    /// Accepts a connection. Failures, such as running out of descriptors, are logged and waited out.
    pub async fn accept<R>(&self, mut accept: impl FnMut(&T) -> io::Result<R>) -> R {
        loop {
            crate::yield_now().await;
            match self.io(Direction::Read, &mut accept).await {
                Ok(connection) => return connection,
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    log::warn!("cannot accept a connection: {error}");
                    crate::sleep(Duration::from_millis(500)).await;
                }
            }
        }
    }
}

impl<T: AsFd> Drop for Async<T> {
    fn drop(&mut self) {
        let sockets = &self.local.sockets;
        // This fails only if registering did.
        let _ = sockets
            .epoll
            .borrow()
            .registry()
            .deregister(&mut SourceFd(&self.io.as_fd().as_raw_fd()));
        let sides = sockets.sides.borrow_mut().remove(self.key);
        drop(sides);
    }
}
