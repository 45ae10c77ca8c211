//! A TCP connection on this thread's executor.

use std::io::{self, IoSlice, Read};
use std::mem::MaybeUninit;
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::{AsyncRead, AsyncWrite};
use hyper::rt::ReadBufCursor;
use kantele_runtime::{Async, Direction, timeout, yield_now};
use rustix::io::Errno;
use rustix::net::{SendAncillaryBuffer, SendFlags, sendmsg};
use socket2::{Domain, TcpKeepalive, Type};

/// How long a client may go on sending a body that has been refused.
const LINGER_MAX: Duration = Duration::from_secs(30);
/// A client that has been silent for this long is taken to have sent everything.
const LINGER_SILENCE: Duration = Duration::from_secs(2);
const DISCARD_BYTES: usize = 64 << 10;
/// A connection that we have opened is probed when it has been silent for this long.
const PROBE_INTERVAL: Duration = Duration::from_secs(5);
/// It fails when the other machine has taken nothing for this long. That is longer than a handover holds a request.
const UNACKNOWLEDGED_TIME_MAX: Duration = Duration::from_secs(60);

/// A clone is the same socket.
#[derive(Clone)]
pub struct Socket(Rc<Async<TcpStream>>);

impl Socket {
    pub fn new(stream: TcpStream) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        Ok(Self(Rc::new(Async::new(stream)?)))
    }

    pub async fn connect(address: SocketAddr) -> io::Result<Self> {
        let socket = socket2::Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
        let probes = TcpKeepalive::new()
            .with_time(PROBE_INTERVAL)
            .with_interval(PROBE_INTERVAL);
        socket.set_tcp_keepalive(&probes)?;
        socket.set_tcp_user_timeout(Some(UNACKNOWLEDGED_TIME_MAX))?;
        match socket.connect(&address.into()) {
            Err(error) if error.raw_os_error() != Some(Errno::INPROGRESS.raw_os_error()) => return Err(error),
            _ => {}
        }
        let socket = Self::new(socket.into())?;
        socket.0.io(Direction::Write, finish_connecting).await?;
        Ok(socket)
    }

    /// Reads into hyper's buffer without zeroing it first.
    pub fn poll_read_into(&self, context: &mut Context<'_>, cursor: ReadBufCursor<'_>) -> Poll<io::Result<()>> {
        self.0.poll_read_into(context, cursor)
    }

    /// Ends our side of the connection, and discards what the client still sends.
    ///
    /// Closing with unread data would reset the connection, and the client would never see the last response.
    pub async fn linger(self) {
        if self.0.get().shutdown(Shutdown::Write).is_ok() {
            // The socket closes whether or not the client finishes in time.
            let _ = timeout(LINGER_MAX, self.discard_input()).await;
        }
    }

    /// Reads until the input ends, fails or falls silent.
    async fn discard_input(&self) {
        while let Ok(Ok(1..)) = timeout(LINGER_SILENCE, self.0.io(Direction::Read, discard)).await {
            yield_now().await;
        }
    }
}

fn finish_connecting(stream: &TcpStream) -> io::Result<()> {
    match (stream.take_error()?, stream.peer_addr()) {
        (Some(error), _) => Err(error),
        (None, Ok(_)) => Ok(()),
        (None, Err(_)) => Err(io::ErrorKind::WouldBlock.into()),
    }
}

/// Reads into the stack, since a connection that was refused has no share of the memory budget. Returns the count.
fn discard(stream: &TcpStream) -> io::Result<usize> {
    let mut space = [MaybeUninit::uninit(); DISCARD_BYTES];
    let (filled, _) = rustix::io::read(stream, &mut space)?;
    Ok(filled.len())
}

impl AsyncRead for Socket {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context<'_>, buffer: &mut [u8]) -> Poll<io::Result<usize>> {
        let room = buffer.len();
        self.0.poll_read_stream(context, room, |mut stream| stream.read(buffer))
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
        // `sendmsg` goes past the kernel's layer for files.
        let write = |stream: &TcpStream| {
            let mut nothing_ancillary = SendAncillaryBuffer::default();
            Ok(sendmsg(stream, slices, &mut nothing_ancillary, SendFlags::NOSIGNAL)?)
        };
        self.0.poll_io(context, Direction::Write, write)
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    /// Does nothing: [`Socket::linger`] shuts the socket down.
    fn poll_close(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
