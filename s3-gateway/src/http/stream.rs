//! What hyper reads from and writes to: a socket with or without TLS, which keeps slow readers from holding I/O buffers.
//!
//! A response's data goes to the socket straight from I/O buffers. If the socket is full while the thread is short of
//! them, the unsent bytes move to a backlog on the heap and count as written, so that hyper lets the buffers go.

use std::cell::Cell;
use std::io::{self, IoSlice};
use std::net::IpAddr;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use bytes::{Buf, Bytes};
use futures_rustls::server::TlsStream;
use futures_util::{AsyncRead, AsyncWrite, FutureExt};
use hyper::rt::ReadBufCursor;
use kantele_runtime::{BufferPool, Sleep, sleep};

use super::socket::Socket;
use super::strangers::Stranger;
use crate::budget::{Budget, Charge};

/// How often a blocked write looks whether buffers have become short.
const RECHECK: Duration = Duration::from_millis(20);
/// What a connection's own charge covers. A download in single chunks never has a longer backlog.
pub const BACKLOG_BYTES_COVERED: usize = 128 << 10;
const TLS_RECORD_BYTES: usize = 16 << 10;

/// What a connection's stream and its requests know of each other.
pub struct Connection {
    pub peer: IpAddr,
    stranger: Rc<Stranger>,
    pub(super) budget: Arc<Budget>,
    pub(super) has_backlog: Cell<bool>,
    /// hyper has offered bytes that are not written yet.
    is_mid_write: Cell<bool>,
    owes_continue: Cell<bool>,
}

impl Connection {
    pub(super) fn new(peer: IpAddr, stranger: Rc<Stranger>, budget: Arc<Budget>) -> Self {
        let (has_backlog, is_mid_write, owes_continue) = Default::default();
        Self {
            peer,
            stranger,
            budget,
            has_backlog,
            is_mid_write,
            owes_continue,
        }
    }

    pub fn note_signed_request(&self) {
        self.stranger.note_signed_request();
    }

    /// hyper sends no `100 Continue` for an empty body, and botocore then misreads the next response. A client that
    /// has not read the previous response yet is pipelining, and is not waiting for one.
    pub(super) fn send_continue(&self) {
        self.owes_continue
            .set(!self.is_mid_write.get() && !self.has_backlog.get());
    }
}

pub enum Transport {
    Plain(Socket),
    Tls(Box<TlsStream<Socket>>),
}

impl Transport {
    fn writer(&mut self) -> Pin<&mut (dyn AsyncWrite + Unpin)> {
        match self {
            Self::Plain(socket) => Pin::new(socket),
            Self::Tls(stream) => Pin::new(stream),
        }
    }
}

pub struct Stream {
    transport: Transport,
    connection: Rc<Connection>,
    pool: BufferPool,
    backlog: (Bytes, Option<Charge>),
    idle_timeout: Duration,
    /// Since when writes have been blocked, and the timer that wakes the task meanwhile.
    blocked: Option<(Instant, Sleep)>,
}

impl Stream {
    pub fn new(transport: Transport, connection: Rc<Connection>, pool: BufferPool, idle_timeout: Duration) -> Self {
        Self {
            transport,
            connection,
            pool,
            backlog: (Bytes::new(), None),
            idle_timeout,
            blocked: None,
        }
    }

    /// Passes a result on, or waits: for the socket, and at most `interval` before the task is polled again.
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
        let (since, timer) = self.blocked.get_or_insert_with(|| (Instant::now(), sleep(interval)));
        while timer.poll_unpin(context).is_ready() {
            if since.elapsed() >= self.idle_timeout {
                return Poll::Ready(Err(io::ErrorKind::TimedOut.into()));
            }
            *timer = sleep(interval);
        }
        Poll::Pending
    }

    fn poll_backlog(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.connection.owes_continue.take() {
            self.backlog = (Bytes::from_static(b"HTTP/1.1 100 Continue\r\n\r\n"), None);
        }
        while !self.backlog.0.is_empty() {
            let written = self.transport.writer().poll_write(context, &self.backlog.0);
            match ready!(self.watch(context, self.idle_timeout, written))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                count => self.backlog.0.advance(count),
            }
        }
        if self.connection.has_backlog.take() {
            self.backlog = (Bytes::new(), None);
            // The response's body is waiting for this.
            context.waker().wake_by_ref();
        }
        Poll::Ready(Ok(()))
    }

    fn move_to_backlog(&mut self, context: &Context<'_>, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        let bytes: usize = slices.iter().map(|slice| slice.len()).sum();
        let beyond = bytes.saturating_sub(BACKLOG_BYTES_COVERED);
        let charge = self
            .connection
            .budget
            .charge(beyond)
            .ok_or(io::ErrorKind::OutOfMemory)?;
        self.backlog = (
            slices.iter().map(|slice| &**slice).collect::<Vec<_>>().concat().into(),
            Some(charge),
        );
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
        match &mut self.transport {
            Transport::Plain(socket) => socket.poll_read_into(context, cursor),
            Transport::Tls(stream) => {
                let record = &mut [0; TLS_RECORD_BYTES][..cursor.remaining().min(TLS_RECORD_BYTES)];
                let count = ready!(Pin::new(stream).poll_read(context, record))?;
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
        let written = self.transport.writer().poll_write_vectored(context, slices);
        if written.is_pending() && self.pool.is_short() {
            return Poll::Ready(self.move_to_backlog(context, slices));
        }
        self.watch(context, RECHECK, written)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        // hyper flushes only when it has nothing left to offer.
        self.connection.is_mid_write.set(false);
        ready!(self.poll_backlog(context))?;
        let (flushed, interval) = (self.transport.writer().poll_flush(context), self.idle_timeout);
        self.watch(context, interval, flushed)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_backlog(context))?;
        let (closed, interval) = (self.transport.writer().poll_close(context), self.idle_timeout);
        self.watch(context, interval, closed)
    }
}
