//! A listening socket, which deals its connections out to the workers.

use std::cell::RefCell;
use std::io;
use std::net::TcpListener;
use std::rc::Rc;
use std::sync::Arc;

use futures_rustls::TlsAcceptor;
use kantele_runtime::{Async, Device, Stop, spawn};

use super::{connection, tls};
use crate::context::Shared;
use crate::{Error, ListenerConfig};

/// The kernel lowers it to `net.core.somaxconn`.
const BACKLOG: i32 = 8192;
/// On a busy thread this task's turn comes seldom, and one connection a turn would starve newcomers.
const ACCEPTS_PER_TURN: usize = 64;

pub struct Listener {
    /// With the port that was chosen, if 0 was asked for.
    pub config: ListenerConfig,
    tls: Rc<RefCell<Option<TlsAcceptor>>>,
    connections: Stop,
}

impl Listener {
    pub fn start<D: Device>(mut config: ListenerConfig, shared: Arc<Shared<D>>) -> Result<Self, Error> {
        let tls = Rc::new(RefCell::new(tls::load(&config)?));
        let bind = || -> io::Result<_> {
            let socket = TcpListener::bind(config.address)?;
            rustix::net::listen(&socket, BACKLOG)?;
            Ok((socket.local_addr()?, Async::new(socket)?))
        };
        let socket;
        (config.address, socket) = bind().map_err(|cause| Error::Listen(config.address, cause))?;
        log::info!(
            "S3 listens on {}://{}",
            if config.tls_cert.is_some() { "https" } else { "http" },
            config.address
        );

        let this = Self {
            config,
            tls: tls.clone(),
            connections: Stop::default(),
        };
        let token = this.connections.token();
        spawn(async move {
            let mut workers = shared.workers.iter().cycle();
            while let Some(first) = token.or_stop(socket.accept(TcpListener::accept)).await {
                let waiting = std::iter::once(first).chain(std::iter::from_fn(|| socket.get().accept().ok()));
                for ((stream, peer), worker) in waiting.take(ACCEPTS_PER_TURN).zip(&mut workers) {
                    let (shared, tls, token) = (shared.clone(), tls.borrow().clone(), token.clone());
                    let stream = match shared.strangers.make_room_for(stream).await {
                        Ok(stream) => stream,
                        Err(stream) => {
                            log::warn!("a connection is refused for lack of file descriptors; raise ulimit -n");
                            if tls.is_none() {
                                connection::turn_away(&stream);
                            }
                            continue;
                        }
                    };
                    let (stranger, eviction) = shared.strangers.enter();
                    worker.call(move || {
                        let serving = Box::pin(connection::serve(shared, stream, peer, tls, Rc::new(stranger), token));
                        spawn(async move { eviction.or_stop(serving).await }).detach();
                    });
                }
            }
        })
        .detach();
        Ok(this)
    }

    /// Reads the files again. Open connections keep the old certificate, and so do new ones if this fails.
    pub fn reload_tls(&self) -> Result<(), Error> {
        self.tls.replace(tls::load(&self.config)?);
        Ok(())
    }

    pub async fn stop(self) {
        self.connections.stop().await;
    }
}
