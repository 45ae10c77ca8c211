//! One listening socket, which any number of exports may share.

use std::fmt;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr, TcpListener, UdpSocket};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use gusli_wire::{IP_PORT, MESSAGE_BYTES};
use kantele_runtime::descriptors::{Peer, is_reserved};
use kantele_runtime::{Async, Device, Stop, spawn, unix_socket};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};

use crate::connection::Accepted;
use crate::server::Shared;

const BACKLOG: i32 = 1024;

/// A new connection, and what has been read from it already.
type Arrival = (OwnedFd, Vec<u8>);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Endpoint {
    /// Without links or dots, so that two spellings of a path are one socket.
    Unix(PathBuf),
    Tcp(IpAddr),
    Udp(IpAddr),
}

impl fmt::Display for Endpoint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unix(path) => write!(formatter, "{path:?}"),
            Self::Tcp(address) => write!(formatter, "TCP port {IP_PORT} of {address}"),
            Self::Udp(address) => write!(formatter, "UDP port {IP_PORT} of {address}"),
        }
    }
}

/// Only sockets of the same user can share the port.
fn bind_udp(address: SocketAddr) -> io::Result<UdpSocket> {
    let family = if address.is_ipv4() {
        AddressFamily::INET
    } else {
        AddressFamily::INET6
    };
    let socket = net::socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    sockopt::set_socket_reuseport(&socket, true)?;
    net::bind(&socket, &address)?;
    Ok(socket.into())
}

/// Each sender gets a connected socket of its own, to which the kernel delivers from then on.
fn accept_udp(listener: &UdpSocket) -> io::Result<Arrival> {
    let mut message = [0; MESSAGE_BYTES];
    let (count, sender) = listener.recv_from(&mut message)?;
    if count < MESSAGE_BYTES {
        return Err(ErrorKind::ConnectionAborted.into());
    }
    let socket = bind_udp(listener.local_addr()?)?;
    socket.connect(sender)?;
    // What came before it was connected may be from anyone.
    socket.set_nonblocking(true)?;
    std::iter::from_fn(|| socket.recv(&mut [0]).ok())
        .take(BACKLOG as usize)
        .for_each(drop);
    Ok((socket.into(), message.to_vec()))
}

fn accept_tcp(listener: &TcpListener) -> io::Result<Arrival> {
    let (stream, _) = listener.accept()?;
    stream.set_nodelay(true)?;
    Ok((stream.into(), Vec::new()))
}

pub struct Listener {
    endpoint: Endpoint,
    pub mode: Option<u32>,
    connections: Stop,
}

impl Listener {
    /// A Unix socket is bound by the path that was given, since its canonical form may be too long for an address.
    pub fn start<D: Device>(
        endpoint: Endpoint,
        given: &Path,
        mode: Option<u32>,
        shared: Arc<Shared<D>>,
    ) -> io::Result<Self> {
        let this = Self {
            endpoint,
            mode,
            connections: Stop::default(),
        };
        match this.endpoint {
            Endpoint::Unix(_) => this.serve(unix_socket::listen(given, mode)?, shared, |socket| {
                Ok((socket.accept()?.0.into(), Vec::new()))
            }),
            Endpoint::Tcp(address) => this.serve(TcpListener::bind((address, IP_PORT))?, shared, accept_tcp),
            Endpoint::Udp(address) => {
                // A socket that does not share finds out whether another server has the port.
                let address = UdpSocket::bind((address, IP_PORT))?.local_addr()?;
                this.serve(bind_udp(address)?, shared, accept_udp)
            }
        }
    }

    fn serve<S: std::os::fd::AsFd + 'static, D: Device>(
        self,
        socket: S,
        shared: Arc<Shared<D>>,
        accept: fn(&S) -> io::Result<Arrival>,
    ) -> io::Result<Self> {
        let (listener, token, endpoint) = (Async::new(socket)?, self.connections.token(), self.endpoint.clone());
        spawn(async move {
            while let Some((socket, received)) = token.or_stop(listener.accept(accept)).await {
                if is_reserved(&socket, Peer::Local) {
                    log::warn!("a Gusli client was turned away for lack of file descriptors; raise ulimit -n");
                    continue;
                }
                let (server, token) = (shared.clone(), token.clone());
                let accepted = Accepted {
                    socket,
                    endpoint: endpoint.clone(),
                    received,
                };
                shared
                    .next_worker()
                    .call(move || spawn(crate::session::serve(server, accepted, token)).detach());
            }
        })
        .detach();
        Ok(self)
    }

    pub async fn stop(self) {
        if let Endpoint::Unix(path) = &self.endpoint {
            unix_socket::remove(path);
        }
        self.connections.stop().await;
    }
}
