//! Lets hyper use the executor's timers and sockets.
#![expect(unsafe_code)]

use std::io::{self, Write};
use std::net::{Shutdown, TcpStream};
use std::os::fd::AsFd;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use hyper::rt::ReadBufCursor;
use rustix::net::RecvFlags;

use crate::executor::Direction;
use crate::executor::local::Local;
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

    /// hyper asks before every request, for a time-out of seconds.
    fn now(&self) -> Instant {
        Local::current().timers.last_fired()
    }

    fn reset(&self, sleep: &mut Pin<Box<dyn hyper::rt::Sleep>>, deadline: Instant) {
        let ours = sleep.as_mut().downcast_mut_pin::<Sleep>();
        ours.expect("this timer has made the sleep").reset(deadline);
    }
}

impl hyper::rt::Sleep for Sleep {}

impl<T: AsFd> Async<T> {
    /// Reads from a socket into hyper's buffer without zeroing it first.
    pub fn poll_read_into(&self, context: &mut Context<'_>, mut cursor: ReadBufCursor<'_>) -> Poll<io::Result<()>> {
        // SAFETY: a read only initialises bytes.
        let space = unsafe { cursor.as_mut() };
        let room = space.len();
        let read = |socket: &T| {
            // `recv` goes past the kernel's layer for files.
            let ((filled, _), _) = rustix::net::recv(socket, &mut *space, RecvFlags::empty())?;
            Ok(filled.len())
        };
        let count = ready!(self.poll_read_stream(context, room, read))?;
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
