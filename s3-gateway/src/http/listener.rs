//! A listening socket, which deals its connections out to the workers in turn.
//!
//! Invariants:
//! - The accepting task and every connection hold a token of `connections`, so stopping it waits for all of them.

use std::cell::RefCell;
use std::io;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::rc::Rc;
use std::sync::Arc;

use futures_rustls::TlsAcceptor;
use kantele_runtime::{Async, Stop, StopToken, spawn, tcp_listener};
use socket2::SockRef;

use super::handler::Server;
use super::serve::{Accepted, serve, turn_away};
use super::strangers::NoDescriptor;
use super::tls::{self, TlsError};
use crate::config::ListenerConfig;

/// The length of the kernel's queue of new connections. The kernel lowers it to `net.core.somaxconn`.
const ACCEPT_QUEUE_LENGTH: i32 = 8192;
/// What a socket takes beyond the bytes that it can send at once. With megabytes queued, the kernel sends from timers,
/// and from pages that have left the processor's cache.
const UNSENT_BYTES_MAX: u32 = 128 << 10;
/// On a busy thread the accepting task's turn comes seldom, and one connection a turn would starve newcomers.
const ACCEPTS_PER_TURN: usize = 64;

#[derive(Debug, thiserror::Error)]
pub enum ListenError {
    #[error("cannot listen on {0}: {1}")]
    Bind(SocketAddr, io::Error),
    #[error(transparent)]
    Tls(#[from] TlsError),
}

pub struct Listener {
    /// The listener's settings, with the port that was chosen if 0 was asked for.
    pub config: ListenerConfig,
    tls: Rc<RefCell<Option<TlsAcceptor>>>,
    connections: Stop,
}

impl Listener {
    pub fn start<S: Server>(mut config: ListenerConfig, server: Arc<S>) -> Result<Self, ListenError> {
        let tls = Rc::new(RefCell::new(tls::load(&config)?));
        let (socket, address) = bind(config.address).map_err(|cause| ListenError::Bind(config.address, cause))?;
        config.address = address;
        let scheme = if config.tls_cert.is_some() { "https" } else { "http" };
        log::info!("S3 listens on {scheme}://{address}");

        let connections = Stop::default();
        let dealer = Dealer {
            server,
            tls: tls.clone(),
            stop: connections.token(),
            next_worker: 0,
        };
        spawn(dealer.run(socket)).detach();
        Ok(Self {
            config,
            tls,
            connections,
        })
    }

    /// Reads the certificate and its key again. Open connections keep the old ones, and so do new ones if this fails.
    pub fn reload_tls(&self) -> Result<(), TlsError> {
        self.tls.replace(tls::load(&self.config)?);
        Ok(())
    }

    /// Stops accepting, and waits until every connection has ended.
    pub async fn stop(self) {
        self.connections.stop().await;
    }
}

/// Returns a listening socket, and the address that it got.
fn bind(address: SocketAddr) -> io::Result<(Async<Arc<TcpListener>>, SocketAddr)> {
    let socket = tcp_listener::listen(address)?;
    rustix::net::listen(&socket, ACCEPT_QUEUE_LENGTH)?;
    // Connections inherit this.
    if let Err(error) = SockRef::from(&socket).set_tcp_notsent_lowat(UNSENT_BYTES_MAX) {
        log::warn!("large downloads from {address} may be slower, since TCP_NOTSENT_LOWAT is refused: {error}");
    }
    let address = socket.local_addr()?;
    Ok((Async::new(socket)?, address))
}

/// The task that accepts a listener's connections.
struct Dealer<S> {
    server: Arc<S>,
    tls: Rc<RefCell<Option<TlsAcceptor>>>,
    stop: StopToken,
    next_worker: usize,
}

impl<S: Server> Dealer<S> {
    async fn run(mut self, socket: Async<Arc<TcpListener>>) {
        while let Some((stream, peer)) = self.stop.or_stop(socket.accept(|socket| socket.accept())).await {
            self.deal(stream, peer).await;
            for _ in 1..ACCEPTS_PER_TURN {
                let Ok((stream, peer)) = socket.get().accept() else {
                    break;
                };
                self.deal(stream, peer).await;
            }
        }
    }

    /// Hands a connection to the next worker.
    async fn deal(&mut self, stream: TcpStream, peer: SocketAddr) {
        let tls = self.tls.borrow().clone();
        let strangers = self.server.strangers();
        let stream = match strangers.make_room_for(stream).await {
            Ok(stream) => stream,
            Err(NoDescriptor(stream)) => {
                log::warn!("a connection is refused for lack of file descriptors; raise ulimit -n");
                if tls.is_none() {
                    turn_away(&stream, "limit on open files");
                }
                return;
            }
        };
        let (stranger, eviction) = strangers.enter();
        let accepted = Accepted {
            stream,
            peer,
            tls,
            stranger,
            stop: self.stop.clone(),
        };

        let workers = self.server.workers();
        let worker = &workers[self.next_worker];
        self.next_worker = (self.next_worker + 1) % workers.len();
        let server = self.server.clone();
        worker.call(move || {
            // Boxed, since each future that wraps another holds a second copy of it.
            let serving = Box::pin(serve(server, accepted));
            spawn(async move { eviction.or_stop(serving).await }).detach();
        });
    }
}
