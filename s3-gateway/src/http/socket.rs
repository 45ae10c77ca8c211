//! A TCP connection on this thread's executor.
#![expect(unsafe_code)]

use std::io::{self, IoSlice, Read, Write};
use std::mem::MaybeUninit;
use std::net::{Shutdown, TcpStream};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_util::{AsyncRead, AsyncWrite};
use hyper::rt::ReadBufCursor;
use kantele_runtime::{Async, Direction, timeout, yield_now};

/// For a client that is still sending a body that has been refused.
const LINGER_MAX: Duration = Duration::from_secs(30);
const LINGER_SILENCE: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Socket(Rc<Async<TcpStream>>);

impl Socket {
    pub fn new(stream: TcpStream) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        Ok(Self(Rc::new(Async::new(stream)?)))
    }

    /// Reads into hyper's buffer without zeroing it first.
    pub fn poll_read_into(&self, context: &mut Context<'_>, mut cursor: ReadBufCursor<'_>) -> Poll<io::Result<()>> {
        ready!(self.0.poll_turn(context));
        // SAFETY: a read only initialises bytes.
        let space = unsafe { cursor.as_mut() };
        let count = ready!(self.0.poll_io(context, Direction::Read, |stream| Ok(
            rustix::io::read(stream, &mut *space)?.0.len()
        )))?;
        // SAFETY: the read has initialised this many.
        unsafe { cursor.advance(count) };
        Poll::Ready(Ok(()))
    }

    /// Closing with unread data would reset the connection, and the client would never see the last response.
    pub async fn linger(self) {
        if self.0.get().shutdown(Shutdown::Write).is_err() {
            return;
        }
        // Into the stack, since a connection that was refused has no share of the memory budget.
        let discard = |stream: &TcpStream| {
            Ok(rustix::io::read(stream, &mut [MaybeUninit::uninit(); 64 << 10])?
                .0
                .len())
        };
        let drain = async {
            while let Ok(Ok(1..)) = timeout(LINGER_SILENCE, self.0.io(Direction::Read, discard)).await {
                yield_now().await;
            }
        };
        let _ = timeout(LINGER_MAX, drain).await;
    }
}

impl AsyncRead for Socket {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context<'_>, buffer: &mut [u8]) -> Poll<io::Result<usize>> {
        ready!(self.0.poll_turn(context));
        self.0
            .poll_io(context, Direction::Read, |mut stream| stream.read(buffer))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.0
            .poll_io(context, Direction::Write, |mut stream| stream.write_vectored(slices))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    /// `linger` shuts the socket down.
    fn poll_close(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
