//! Waiting for a non-blocking descriptor, on the current thread's executor.

use std::cell::Cell;
use std::io;
use std::os::fd::AsFd;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use mio::Token;

use crate::executor::local::Local;
use crate::executor::{Direction, yield_now};
use crate::timer::sleep;

/// The pause after a failed `accept`, in which descriptors may become free.
const ACCEPT_RETRY_INTERVAL: Duration = Duration::from_millis(500);

/// A descriptor in non-blocking mode. One task at a time may wait in each direction.
pub struct Async<T: AsFd> {
    io: T,
    token: Token,
    local: Rc<Local>,
    /// The last call of `poll_turn` ended the task's slice.
    has_yielded: Cell<bool>,
}

impl<T: AsFd> Async<T> {
    /// Makes a descriptor non-blocking, and adds it to this thread's epoll set.
    pub fn new(io: T) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&io, true)?;
        let local = Local::current();
        let token = local.epoll.register(io.as_fd())?;
        Ok(Self {
            io,
            token,
            local,
            has_yielded: Cell::new(false),
        })
    }

    pub fn get(&self) -> &T {
        &self.io
    }

    /// Ends the slice of a task that would go on reading past its turn. It never does so twice in a row.
    pub fn poll_turn(&self, context: &Context<'_>) -> Poll<()> {
        if self.has_yielded.take() {
            return Poll::Ready(());
        }
        // A read that would block ends the slice anyway.
        let would_block = self.local.epoll.is_blocked(self.token, Direction::Read);
        if would_block || !self.local.holds_up_pollers() {
            return Poll::Ready(());
        }
        self.has_yielded.set(true);
        context.waker().wake_by_ref();
        Poll::Pending
    }

    /// Runs `attempt`, unless it is known that it would block. If it would, the next event wakes the task.
    pub fn poll_io<R>(
        &self,
        context: &mut Context<'_>,
        direction: Direction,
        mut attempt: impl FnMut(&T) -> io::Result<R>,
    ) -> Poll<io::Result<R>> {
        let epoll = &self.local.epoll;
        while !epoll.is_blocked(self.token, direction) {
            match attempt(&self.io) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                result => return Poll::Ready(result),
            }
        }
        epoll.block(self.token, direction, context.waker());
        Poll::Pending
    }

    /// Reads from a stream by `read`, which has room for `room` bytes and returns a count.
    /// A task that is past its turn yields before the read.
    pub fn poll_read_stream(
        &self,
        context: &mut Context<'_>,
        room: usize,
        read: impl FnMut(&T) -> io::Result<usize>,
    ) -> Poll<io::Result<usize>> {
        ready!(self.poll_turn(context));
        let count = ready!(self.poll_io(context, Direction::Read, read))?;
        if 0 < count && count < room {
            self.local.epoll.note_drained(self.token);
        }
        Poll::Ready(Ok(count))
    }

    /// Repeats `attempt` whenever the descriptor is ready, until the attempt no longer would block.
    pub async fn io<R>(&self, direction: Direction, mut attempt: impl FnMut(&T) -> io::Result<R>) -> io::Result<R> {
        std::future::poll_fn(|context| self.poll_io(context, direction, &mut attempt)).await
    }

    /// Accepts a connection. Failures, such as running out of descriptors, are logged and waited out.
    pub async fn accept<R>(&self, mut accept: impl FnMut(&T) -> io::Result<R>) -> R {
        loop {
            // A flood of connections must not keep the thread.
            yield_now().await;
            match self.io(Direction::Read, &mut accept).await {
                Ok(connection) => return connection,
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => continue,
                Err(error) => {
                    log::warn!("cannot accept a connection: {error}");
                    sleep(ACCEPT_RETRY_INTERVAL).await;
                }
            }
        }
    }
}

impl<T: AsFd> Drop for Async<T> {
    fn drop(&mut self) {
        self.local.epoll.deregister(self.io.as_fd(), self.token);
    }
}
