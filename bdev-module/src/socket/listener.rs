//! One listening socket, which any number of exports may share.

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpListener, UdpSocket};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::path::Path;

use gusli_wire::{IP_PORT, MESSAGE_BYTES};
use kantele_runtime::descriptors::{self, is_reserved};
use kantele_runtime::{Async, Stop, StopToken, spawn, unix_socket};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};

use super::endpoint::{Accepted, Endpoint};

/// How many datagrams a new UDP connection discards at most.
const STRAY_DATAGRAMS_MAX: usize = 1024;

/// A new connection, and what has been read from it already.
struct Arrival {
    socket: OwnedFd,
    received: Vec<u8>,
}

impl Arrival {
    fn unread(socket: impl Into<OwnedFd>) -> Self {
        Self {
            socket: socket.into(),
            received: Vec::new(),
        }
    }
}

fn accept_unix(listener: &UnixListener) -> io::Result<Arrival> {
    let (stream, _) = listener.accept()?;
    Ok(Arrival::unread(stream))
}

fn accept_tcp(listener: &TcpListener) -> io::Result<Arrival> {
    let (stream, _) = listener.accept()?;
    stream.set_nodelay(true)?;
    Ok(Arrival::unread(stream))
}

/// Gives the sender of a datagram a connected socket of its own, to which the kernel delivers from then on.
fn accept_udp(listener: &UdpSocket) -> io::Result<Arrival> {
    let mut message = [0; MESSAGE_BYTES];
    let (count, sender) = listener.recv_from(&mut message)?;
    if count < MESSAGE_BYTES {
        return Err(ErrorKind::ConnectionAborted.into());
    }
    let socket = bind_udp_shared(listener.local_addr()?)?;
    socket.connect(sender)?;
    socket.set_nonblocking(true)?;
    // What came before the socket was connected may be from anyone.
    for _ in 0..STRAY_DATAGRAMS_MAX {
        if socket.recv(&mut [0]).is_err() {
            break;
        }
    }
    Ok(Arrival {
        socket: socket.into(),
        received: message.to_vec(),
    })
}

/// Binds a UDP socket that shares its port. Only sockets of the same user can share it.
fn bind_udp_shared(address: SocketAddr) -> io::Result<UdpSocket> {
    let family = match address {
        SocketAddr::V4(_) => AddressFamily::INET,
        SocketAddr::V6(_) => AddressFamily::INET6,
    };
    let socket = net::socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    sockopt::set_socket_reuseport(&socket, true)?;
    net::bind(&socket, &address)?;
    Ok(socket.into())
}

/// A socket on which a task accepts connections.
pub struct Listener {
    endpoint: Endpoint,
    /// The permissions that were asked for a Unix socket.
    pub mode: Option<u32>,
    /// Stops the accepting task, and every connection that it has accepted.
    connections: Stop,
}

impl Listener {
    /// Listens at an endpoint, and gives `on_accepted` each connection with a token that tells it when to end.
    /// A Unix socket is bound by `given_path`, since the endpoint's canonical path may be too long for an address.
    pub fn start(
        endpoint: Endpoint,
        given_path: &Path,
        mode: Option<u32>,
        on_accepted: impl Fn(Accepted, StopToken) + 'static,
    ) -> io::Result<Self> {
        let listener = Self {
            endpoint,
            mode,
            connections: Stop::default(),
        };
        match listener.endpoint {
            Endpoint::Unix(_) => {
                let socket = unix_socket::listen(given_path, mode)?;
                listener.spawn_accepting(socket, accept_unix, on_accepted)?;
            }
            Endpoint::Tcp(ip) => {
                let socket = TcpListener::bind((ip, IP_PORT))?;
                listener.spawn_accepting(socket, accept_tcp, on_accepted)?;
            }
            Endpoint::Udp(ip) => {
                let address = SocketAddr::new(ip, IP_PORT);
                // A socket that does not share finds out whether another server has the port.
                drop(UdpSocket::bind(address)?);
                listener.spawn_accepting(bind_udp_shared(address)?, accept_udp, on_accepted)?;
            }
        }
        Ok(listener)
    }

    fn spawn_accepting<S: AsFd + 'static>(
        &self,
        socket: S,
        accept: fn(&S) -> io::Result<Arrival>,
        on_accepted: impl Fn(Accepted, StopToken) + 'static,
    ) -> io::Result<()> {
        let socket = Async::new(socket)?;
        let stop = self.connections.token();
        let endpoint = self.endpoint.clone();
        let accepting = async move {
            while let Some(arrival) = stop.or_stop(socket.accept(accept)).await {
                if is_reserved(&arrival.socket, descriptors::Peer::Local) {
                    log::warn!("a Gusli client was turned away for lack of file descriptors; raise ulimit -n");
                    continue;
                }
                let accepted = Accepted {
                    socket: arrival.socket,
                    endpoint: endpoint.clone(),
                    received: arrival.received,
                };
                on_accepted(accepted, stop.clone());
            }
        };
        spawn(accepting).detach();
        Ok(())
    }

    /// Stops listening, and returns when every connection has ended.
    pub async fn stop(self) {
        if let Endpoint::Unix(path) = &self.endpoint {
            unix_socket::remove(path);
        }
        self.connections.stop().await;
    }
}
