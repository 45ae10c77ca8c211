//! One connection, from its handshake to its close.

use std::convert::Infallible;
use std::io::Write;
use std::net::{SocketAddr, TcpStream};
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use futures_rustls::TlsAcceptor;
use futures_util::FutureExt;
use hyper::body::{Body, Incoming};
use hyper::server::conn::http1;
use kantele_runtime::{Device, Sleep, StopToken, sleep_until, timeout};

use super::socket::Socket;
use super::strangers::Stranger;
use super::stream::{BACKLOG_BYTES_COVERED, Connection, Stream, Transport};
use crate::context::Shared;

/// hyper's buffer for reading, and what it queues for writing before it waits.
const HYPER_BUFFER_BYTES: usize = 64 << 10;
/// That buffer, a slow reader's backlog or a slow writer's chunk, and the state of the request.
const CONNECTION_BYTES: usize = HYPER_BUFFER_BYTES + BACKLOG_BYTES_COVERED + (16 << 10);
/// Beyond it, or beyond its buffer, hyper itself answers 431.
const HEADERS_MAX: usize = 256;
const TLS_BYTES: usize = 96 << 10;
/// For requests that are running when their listener is removed.
const DRAIN_TIME_MAX: Duration = Duration::from_secs(5);
const BUSY_BODY: &str = "<Error><Code>SlowDown</Code><Message>There are too many connections</Message></Error>";

struct Timer;
struct Wait(Sleep);

impl hyper::rt::Timer for Timer {
    fn sleep(&self, duration: Duration) -> Pin<Box<dyn hyper::rt::Sleep>> {
        self.sleep_until(Instant::now() + duration)
    }

    fn sleep_until(&self, deadline: Instant) -> Pin<Box<dyn hyper::rt::Sleep>> {
        Box::pin(Wait(sleep_until(deadline)))
    }
}

impl hyper::rt::Sleep for Wait {}

impl Future for Wait {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        self.0.poll_unpin(context)
    }
}

/// Tells a client in plain HTTP that there is no room for it.
pub fn turn_away(mut stream: &TcpStream) {
    let head = format!(
        "HTTP/1.1 503 Service Unavailable\r\nconnection: close\r\ncontent-length: {}\r\n\r\n",
        BUSY_BODY.len()
    );
    // A new socket has room for this.
    let _ = stream.write_all((head + BUSY_BODY).as_bytes());
}

pub async fn serve<D: Device>(
    shared: Arc<Shared<D>>,
    stream: TcpStream,
    peer: SocketAddr,
    tls: Option<TlsAcceptor>,
    stranger: Rc<Stranger>,
    stop: StopToken,
) {
    let charge = shared
        .budget
        .admit(CONNECTION_BYTES + if tls.is_some() { TLS_BYTES } else { 0 });
    if charge.is_none() && tls.is_none() {
        turn_away(&stream);
    }
    let Ok(socket) = Socket::new(stream) else { return };
    if charge.is_some() {
        converse(&shared, socket.clone(), peer, tls, stranger.clone(), &stop).await;
    }
    stop.or_stop(socket.linger()).await;
}

/// Errors here are the client's doing, and there is nobody to tell.
async fn converse<D: Device>(
    shared: &Arc<Shared<D>>,
    socket: Socket,
    peer: SocketAddr,
    tls: Option<TlsAcceptor>,
    stranger: Rc<Stranger>,
    stop: &StopToken,
) -> Option<()> {
    let (shard, idle_timeout) = (shared.shards.get()?, shared.settings().idle_timeout());
    let transport = match tls {
        Some(tls) => Transport::Tls(Box::new(
            stop.or_stop(timeout(idle_timeout, tls.accept(socket)))
                .await?
                .ok()?
                .ok()?,
        )),
        None => Transport::Plain(socket),
    };
    let connection = Rc::new(Connection::new(
        peer.ip().to_canonical(),
        stranger,
        shared.budget.clone(),
    ));
    let stream = Stream::new(transport, connection.clone(), shard.pool.clone(), idle_timeout);
    let service = hyper::service::service_fn(|request: http::Request<Incoming>| {
        let expects = request
            .headers()
            .get("expect")
            .is_some_and(|value| value.as_bytes().eq_ignore_ascii_case(b"100-continue"));
        if expects && request.body().is_end_stream() && request.version() == http::Version::HTTP_11 {
            connection.send_continue();
        }
        // Boxed, so that an idle connection does not carry the largest request's state.
        Box::pin(crate::operations::respond(shared, &shard, &connection, request).map(Ok::<_, Infallible>))
    });
    let mut builder = http1::Builder::new();
    builder
        .timer(Timer)
        .header_read_timeout(idle_timeout)
        .max_buf_size(HYPER_BUFFER_BYTES)
        .writev(true);
    builder.max_headers(HEADERS_MAX);
    let mut serving = pin!(builder.serve_connection(stream, service));
    if stop.or_stop(serving.as_mut()).await.is_none() {
        serving.as_mut().graceful_shutdown();
        timeout(DRAIN_TIME_MAX, serving).await.ok()?.ok()?;
    }
    Some(())
}
