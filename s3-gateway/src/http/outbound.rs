//! Connections that this server opens to another, for one request at a time.

use std::io::{self, IoSlice};
use std::net::{SocketAddr, ToSocketAddrs};
use std::path::Path;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use futures_rustls::TlsConnector;
use futures_rustls::client::TlsStream;
use futures_rustls::pki_types::ServerName;
use futures_util::{AsyncRead, AsyncWrite};
use http::Uri;
use http_body_util::{Either, Full};
use hyper::body::Incoming;
use hyper::client::conn::http1::{Builder, SendRequest};
use hyper::rt::ReadBufCursor;
use kantele_runtime::{Helper, Task, spawn, timeout};

use super::socket::Socket;
use super::tls::{self, TlsError};
use crate::budget::Budget;

const CONNECT_TIME_MAX: Duration = Duration::from_secs(2);
/// The size of hyper's buffer for reading, and of what hyper queues for writing before it waits.
const HYPER_BUFFER_BYTES: usize = 128 << 10;
/// An answer may have as many headers as the request that stored them, and a few of its own.
const HEADERS_MAX: usize = 300;
/// A TLS record has this much at most.
const TLS_READ_BYTES: usize = 16 << 10;

/// A body that is passed on as it arrives, or one that is there whole.
pub type OutboundBody = Either<Incoming, Full<Bytes>>;

/// Opens connections, for any thread.
pub struct Dialler {
    tls: TlsConnector,
    /// Looks host names up, which blocks.
    resolver: Helper,
}

/// Dropping it closes the connection.
pub struct Outbound {
    sender: SendRequest<OutboundBody>,
    _connection: Task<()>,
}

impl Outbound {
    /// Whether the connection is still open, once it has finished with its last request.
    pub async fn is_usable(&mut self) -> bool {
        self.sender.ready().await.is_ok()
    }

    pub async fn send(&mut self, request: http::Request<OutboundBody>) -> hyper::Result<http::Response<Incoming>> {
        self.sender.send_request(request).await
    }
}

impl Dialler {
    /// `authorities` is a file with the certificates to trust in place of the system's.
    pub fn new(authorities: Option<&Path>, resolver: Helper) -> Result<Self, TlsError> {
        let tls = tls::connector(authorities)?;
        Ok(Self { tls, resolver })
    }

    /// Connects to `http://HOST:PORT` or `https://HOST:PORT`. The connection's memory counts against the budget.
    pub async fn dial(&self, url: &str, budget: &Arc<Budget>) -> io::Result<Outbound> {
        let over_budget = |_| io::Error::other("connection_memory_mib is used up");
        let charge = budget.admit(2 * HYPER_BUFFER_BYTES).map_err(over_budget)?;
        let wire = timeout(CONNECT_TIME_MAX, self.connect(url)).await;
        let wire = wire.map_err(|_| io::ErrorKind::TimedOut)??;

        let mut builder = Builder::new();
        builder.max_buf_size(HYPER_BUFFER_BYTES).max_headers(HEADERS_MAX);
        let (sender, connection) = builder.handshake(wire).await.map_err(io::Error::other)?;
        let running = async move {
            // A request that is under way is told of the failure itself.
            let _ = connection.await;
            drop(charge);
        };
        Ok(Outbound {
            sender,
            _connection: spawn(running),
        })
    }

    async fn connect(&self, url: &str) -> io::Result<Wire> {
        let url: Uri = url.parse().map_err(io::Error::other)?;
        let has_tls = url.scheme_str() == Some("https");
        // An IPv6 address has brackets in a URL only.
        let host = url.host().unwrap_or_default().trim_matches(['[', ']']).to_owned();
        let port = url.port_u16().unwrap_or(if has_tls { 443 } else { 80 });

        let mut connected = Err(io::ErrorKind::NotFound.into());
        for address in self.resolve(host.clone(), port).await? {
            connected = Socket::connect(address).await;
            if connected.is_ok() {
                break;
            }
        }
        if !has_tls {
            return connected.map(Wire::Plain);
        }
        let name = ServerName::try_from(host).map_err(io::Error::other)?;
        Ok(Wire::Tls(Box::new(self.tls.connect(name, connected?).await?)))
    }

    async fn resolve(&self, host: String, port: u16) -> io::Result<Vec<SocketAddr>> {
        if let Ok(address) = host.parse() {
            return Ok(vec![SocketAddr::new(address, port)]);
        }
        let look_up = move || (host, port).to_socket_addrs().map(Vec::from_iter);
        self.resolver.run(look_up).await
    }
}

enum Wire {
    Plain(Socket),
    Tls(Box<TlsStream<Socket>>),
}

impl Wire {
    fn writer(self: Pin<&mut Self>) -> Pin<&mut (dyn AsyncWrite + Unpin)> {
        match self.get_mut() {
            Self::Plain(socket) => Pin::new(socket),
            Self::Tls(stream) => Pin::new(stream),
        }
    }
}

impl hyper::rt::Read for Wire {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        mut cursor: ReadBufCursor<'_>,
    ) -> Poll<io::Result<()>> {
        match self.get_mut() {
            Self::Plain(socket) => socket.poll_read_into(context, cursor),
            Self::Tls(stream) => {
                let mut space = [0; TLS_READ_BYTES];
                let room = cursor.remaining().min(TLS_READ_BYTES);
                let count = ready!(Pin::new(stream).poll_read(context, &mut space[..room]))?;
                cursor.put_slice(&space[..count]);
                Poll::Ready(Ok(()))
            }
        }
    }
}

impl hyper::rt::Write for Wire {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.writer().poll_write(context, bytes)
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.writer().poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.writer().poll_flush(context)
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.writer().poll_close(context)
    }
}
