//! Lets hyper use the executor's timers and sockets.
#![expect(unsafe_code)]

use std::io::{self, Write};
use std::net::{Shutdown, TcpStream};
use std::os::fd::AsFd;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use hyper::rt::ReadBufCursor;

use crate::executor::Direction;
use crate::readiness::Async;
use crate::timer::{Sleep, sleep, sleep_until};

/// Gives hyper the timers of the thread that polls the connection.
pub struct HyperTimer;

impl hyper::rt::Timer for HyperTimer {
    fn sleep(&self, duration: Duration) -> Pin<Box<dyn hyper::rt::Sleep>> {
        Box::pin(sleep(duration))
    }

    fn sleep_until(&self, deadline: Instant) -> Pin<Box<dyn hyper::rt::Sleep>> {
        Box::pin(sleep_until(deadline))
    }
}

impl hyper::rt::Sleep for Sleep {}

impl<T: AsFd> Async<T> {
    /// Reads into hyper's buffer without zeroing it first. A task that is past its turn yields before the read.
    pub fn poll_read_into(&self, context: &mut Context<'_>, mut cursor: ReadBufCursor<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_turn(context));
        // SAFETY: a read only initialises bytes.
        let space = unsafe { cursor.as_mut() };
        let read = |source: &T| {
            let (filled, _) = rustix::io::read(source, &mut *space)?;
            Ok(filled.len())
        };
        let count = ready!(self.poll_io(context, Direction::Read, read))?;
        // SAFETY: the read has initialised this many.
        unsafe { cursor.advance(count) };
        Poll::Ready(Ok(()))
    }
}

/// A plain TCP connection that hyper can serve.
pub struct HyperStream(Async<TcpStream>);

impl HyperStream {
    pub fn new(stream: TcpStream) -> io::Result<Self> {
        Ok(Self(Async::new(stream)?))
    }
}

impl hyper::rt::Read for HyperStream {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context<'_>, cursor: ReadBufCursor<'_>) -> Poll<io::Result<()>> {
        self.0.poll_read_into(context, cursor)
    }
}

impl hyper::rt::Write for HyperStream {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.0
            .poll_io(context, Direction::Write, |mut stream| stream.write(bytes))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(self.0.get().shutdown(Shutdown::Write))
    }
}
