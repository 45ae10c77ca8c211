//! What hyper reads from and writes to: a socket with or without TLS, which keeps slow readers from holding I/O buffers.
//!
//! A response's data goes to the socket straight from I/O buffers. If the socket is full while the thread is short of
//! them, the unsent bytes move to a backlog on the heap and count as written, so that hyper lets the buffers go.
//!
//! Invariants:
//! - The backlog is sent before any later byte. So there is one backlog at a time.
//! - The part of a backlog beyond [`BACKLOG_BYTES_COVERED`] is charged to the budget.
//! - While a write is blocked, a timer is running. So a client that stops reading is noticed.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use bytes::{Buf, Bytes};
use futures_rustls::server::TlsStream;
use futures_util::{AsyncRead, AsyncWrite, FutureExt};
use hyper::rt::ReadBufCursor;
use kantele_runtime::{BufferPool, Sleep, sleep};

use super::connection::Connection;
use super::socket::Socket;
use crate::budget::Charge;

/// How often a blocked write that may hold I/O buffers looks whether they have become short.
const BUFFER_RECHECK: Duration = Duration::from_millis(20);
/// How often any other blocked write looks whether its time is up.
const DEADLINE_RECHECK: Duration = Duration::from_secs(1);
/// The backlog that a connection's own charge covers. A download in single chunks never has a longer one.
pub const BACKLOG_BYTES_COVERED: usize = 128 << 10;
const TLS_RECORD_BYTES: usize = 16 << 10;
const CONTINUE: &[u8] = b"HTTP/1.1 100 Continue\r\n\r\n";

/// The socket, with or without TLS on it.
pub enum Wire {
    Plain(Socket),
    Tls(Box<TlsStream<Socket>>),
}

impl Wire {
    fn writer(&mut self) -> Pin<&mut (dyn AsyncWrite + Unpin)> {
        match self {
            Self::Plain(socket) => Pin::new(socket),
            Self::Tls(stream) => Pin::new(stream),
        }
    }
}

/// Bytes that hyper takes for written, and that the socket has not taken yet.
#[derive(Default)]
struct Backlog {
    unsent: Bytes,
    _charge: Option<Charge>,
}

/// A write that the socket has no room for.
struct Blocked {
    since: Instant,
    /// Wakes the task, so that it looks again whether to go on waiting.
    recheck: Sleep,
}

pub struct Stream {
    wire: Wire,
    connection: Rc<Connection>,
    pool: BufferPool,
    idle_timeout: Duration,
    backlog: Backlog,
    blocked: Option<Blocked>,
}

impl Stream {
    pub fn new(wire: Wire, connection: Rc<Connection>, pool: BufferPool, idle_timeout: Duration) -> Self {
        Self {
            wire,
            connection,
            pool,
            idle_timeout,
            backlog: Backlog::default(),
            blocked: None,
        }
    }

    /// Passes on the result of a write. If the write is blocked, the task is polled again after `interval` at the
    /// latest, and the write fails when the client has had its time.
    fn watch<T>(
        &mut self,
        context: &mut Context<'_>,
        interval: Duration,
        result: Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        if result.is_ready() {
            self.blocked = None;
            return result;
        }
        if self.connection.is_overdue() {
            return Poll::Ready(Err(io::ErrorKind::TimedOut.into()));
        }
        let blocked = self.blocked.get_or_insert_with(|| Blocked {
            since: Instant::now(),
            recheck: sleep(interval),
        });
        while blocked.recheck.poll_unpin(context).is_ready() {
            if blocked.since.elapsed() >= self.idle_timeout {
                return Poll::Ready(Err(io::ErrorKind::TimedOut.into()));
            }
            blocked.recheck = sleep(interval);
        }
        Poll::Pending
    }

    /// Sends what has to go before any new byte: a `100 Continue` that is owed, or the backlog.
    fn poll_backlog(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.connection.owes_continue.take() {
            self.backlog.unsent = Bytes::from_static(CONTINUE);
        }
        while !self.backlog.unsent.is_empty() {
            let written = self.wire.writer().poll_write(context, &self.backlog.unsent);
            match ready!(self.watch(context, DEADLINE_RECHECK, written))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                count => self.backlog.unsent.advance(count),
            }
        }
        if self.connection.has_backlog.take() {
            self.backlog = Backlog::default();
            // The response's body is waiting for the backlog to end.
            context.waker().wake_by_ref();
        }
        Poll::Ready(Ok(()))
    }

    /// Copies the bytes to the heap, and returns their number as if they had been written.
    fn move_to_backlog(&mut self, context: &Context<'_>, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        debug_assert!(self.backlog.unsent.is_empty());
        let bytes: usize = slices.iter().map(|slice| slice.len()).sum();
        let uncovered_bytes = bytes.saturating_sub(BACKLOG_BYTES_COVERED);
        let Ok(charge) = self.connection.budget().charge_backlog(uncovered_bytes) else {
            return Err(io::ErrorKind::OutOfMemory.into());
        };
        let mut unsent = Vec::with_capacity(bytes);
        for slice in slices {
            unsent.extend_from_slice(slice);
        }
        self.backlog = Backlog {
            unsent: unsent.into(),
            _charge: Some(charge),
        };
        self.connection.has_backlog.set(true);
        // The response's body has to run, to give up what it has read ahead.
        context.waker().wake_by_ref();
        Ok(bytes)
    }
}

impl hyper::rt::Read for Stream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        mut cursor: ReadBufCursor<'_>,
    ) -> Poll<io::Result<()>> {
        match &mut self.wire {
            Wire::Plain(socket) => socket.poll_read_into(context, cursor),
            Wire::Tls(stream) => {
                let mut record = [0; TLS_RECORD_BYTES];
                let wanted = cursor.remaining().min(TLS_RECORD_BYTES);
                let count = ready!(Pin::new(stream).poll_read(context, &mut record[..wanted]))?;
                cursor.put_slice(&record[..count]);
                Poll::Ready(Ok(()))
            }
        }
    }
}

impl hyper::rt::Write for Stream {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.connection.is_mid_write.set(true);
        ready!(self.poll_backlog(context))?;
        let written = self.wire.writer().poll_write_vectored(context, slices);
        if written.is_pending() && self.pool.is_short() {
            return Poll::Ready(self.move_to_backlog(context, slices));
        }
        self.watch(context, BUFFER_RECHECK, written)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        // hyper flushes only when it has nothing left to offer.
        self.connection.is_mid_write.set(false);
        ready!(self.poll_backlog(context))?;
        let flushed = self.wire.writer().poll_flush(context);
        self.watch(context, DEADLINE_RECHECK, flushed)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_backlog(context))?;
        let closed = self.wire.writer().poll_close(context);
        self.watch(context, DEADLINE_RECHECK, closed)
    }
}
