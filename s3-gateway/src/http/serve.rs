//! One connection, from its admission to its close. Errors here are the client's doing, and there is nobody to tell.

use std::cell::Cell;
use std::io::Write;
use std::net::{SocketAddr, TcpStream};
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_rustls::TlsAcceptor;
use hyper::body::{Body, Incoming};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use kantele_runtime::{HyperTimer, StopToken, timeout};

use super::connection::Connection;
use super::handler::{Handler, Server};
use super::response::Response;
use super::socket::Socket;
use super::strangers::Stranger;
use super::stream::{BACKLOG_BYTES_COVERED, Stream, Wire};

/// The size of hyper's buffer for reading, and of what hyper queues for writing before it waits.
const HYPER_BUFFER_BYTES: usize = 64 << 10;
/// The room for the future that answers one request.
pub const REQUEST_STATE_BYTES: usize = 16 << 10;
/// What a connection is charged: hyper's buffer, a slow reader's backlog or a slow writer's chunk, and its request.
const CONNECTION_BYTES: usize = HYPER_BUFFER_BYTES + BACKLOG_BYTES_COVERED + REQUEST_STATE_BYTES;
/// What a connection with TLS is charged on top.
const TLS_BYTES: usize = 96 << 10;
/// To a request with more header lines, or with a head that is larger than its buffer, hyper itself answers 431.
const HEADERS_MAX: usize = 256;
/// How long a request may go on after its listener has been removed.
const DRAIN_TIME_MAX: Duration = Duration::from_secs(5);
/// How long a new connection is given for its first request, even if its listener is removed meanwhile.
const FIRST_REQUEST_TIME: Duration = Duration::from_millis(250);

/// A connection that a listener has accepted, on its way to a worker.
pub struct Accepted {
    pub stream: TcpStream,
    pub peer: SocketAddr,
    pub tls: Option<TlsAcceptor>,
    pub stranger: Stranger,
    /// Tells the connection that its listener is being removed.
    pub stop: StopToken,
}

/// Tells a client in plain HTTP that there is no room for it within the limit of this name.
pub fn turn_away(mut stream: &TcpStream, limit: &'static str) {
    let message = format!("There are too many connections for the target's {limit}");
    let body = format!("<Error><Code>SlowDown</Code><Message>{message}</Message></Error>");
    let length = body.len();
    let response =
        format!("HTTP/1.1 503 Service Unavailable\r\nconnection: close\r\ncontent-length: {length}\r\n\r\n{body}");
    // A new socket has room for this, so the write fails only if the client has gone.
    let _ = stream.write_all(response.as_bytes());
}

/// Serves a connection until it ends, if the budget has room for it.
pub async fn serve<S: Server>(server: Arc<S>, accepted: Accepted) {
    let Accepted {
        stream,
        peer,
        tls,
        stranger,
        stop,
    } = accepted;
    let tls_bytes = if tls.is_some() { TLS_BYTES } else { 0 };
    let admission = stranger.admit(server.budget(), CONNECTION_BYTES + tls_bytes).await;
    if admission.is_err() && tls.is_none() {
        turn_away(&stream, "connection_memory_mib");
    }
    let Ok(socket) = Socket::new(stream) else { return };
    // A stranger stays one while its socket lingers.
    let stranger = Rc::new(stranger);
    let budget = server.budget().clone();

    if admission.is_ok()
        && let Some(handler) = server.handler()
        && let Some(wire) = shake_hands(socket.clone(), tls, handler.idle_timeout(), &stop).await
    {
        let connection = Connection::new(peer.ip().to_canonical(), stranger.clone(), budget);
        answer_requests(&handler, wire, Rc::new(connection), &stop).await;
    }
    stop.or_stop(socket.linger()).await;
}

/// Runs the TLS handshake, if there is to be one. Returns `None` if it does not succeed.
async fn shake_hands(socket: Socket, tls: Option<TlsAcceptor>, time_max: Duration, stop: &StopToken) -> Option<Wire> {
    let Some(tls) = tls else {
        return Some(Wire::Plain(socket));
    };
    let handshake = timeout(time_max, tls.accept(socket));
    match stop.or_stop(handshake).await {
        Some(Ok(Ok(stream))) => Some(Wire::Tls(Box::new(stream))),
        _ => None,
    }
}

async fn answer_requests(handler: &impl Handler, wire: Wire, connection: Rc<Connection>, stop: &StopToken) {
    let idle_timeout = handler.idle_timeout();
    let stream = Stream::new(wire, connection.clone(), handler.pool().clone(), idle_timeout);
    let was_asked = Cell::new(false);
    let service = service_fn(|request| {
        was_asked.set(true);
        if expects_continue_without_body(&request) {
            connection.send_continue();
        }
        // Boxed, so that an idle connection does not carry the largest request's state.
        Box::pin(async {
            let response = handler.respond(&connection, request).await;
            response.map(Response::into_inner)
        })
    });
    let serving = http1::Builder::new()
        .timer(HyperTimer)
        .header_read_timeout(idle_timeout)
        .max_buf_size(HYPER_BUFFER_BYTES)
        .max_headers(HEADERS_MAX)
        .writev(true)
        .serve_connection(stream, service);
    let mut serving = pin!(serving);

    let began = Instant::now();
    if stop.or_stop(serving.as_mut()).await.is_some() {
        return;
    }
    // Clients expect an idle connection to close, but take it for a failure when a new one does.
    let time_left = FIRST_REQUEST_TIME.saturating_sub(began.elapsed());
    if !was_asked.get() && timeout(time_left, serving.as_mut()).await.is_ok() {
        return;
    }
    serving.as_mut().graceful_shutdown();
    // The connection closes whether or not its request finishes in time.
    let _ = timeout(DRAIN_TIME_MAX, serving).await;
}

fn expects_continue_without_body(request: &http::Request<Incoming>) -> bool {
    let Some(expectation) = request.headers().get(http::header::EXPECT) else {
        return false;
    };
    expectation.as_bytes().eq_ignore_ascii_case(b"100-continue")
        && request.body().is_end_stream()
        && request.version() == http::Version::HTTP_11
}
