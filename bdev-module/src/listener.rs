//! One listening socket, which any number of exports may share.

use std::fmt;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr, TcpListener, UdpSocket};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use gusli_wire::{IP_PORT, MESSAGE_BYTES};
use kantele_runtime::{Async, Device, Stop, spawn};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType, sockopt};

use crate::connection::Accepted;
use crate::server::Shared;

const BACKLOG: i32 = 1024;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Endpoint {
    /// Without links or dots, so that two spellings of a path are one socket.
    Unix(PathBuf),
    Tcp(IpAddr),
    Udp(IpAddr),
}

impl Endpoint {
    pub fn of_path(path: &Path) -> io::Result<Self> {
        let name = path.file_name().ok_or_else(|| io::Error::other("it is not a file name"))?;
        let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        Ok(Self::Unix(folder.canonicalize()?.join(name)))
    }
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

fn unix_socket() -> io::Result<OwnedFd> {
    Ok(net::socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::NONBLOCK | SocketFlags::CLOEXEC, None)?)
}

/// Takes over a socket that a killed server left behind, and nothing else.
fn bind_unix(path: &Path, mode: Option<u32>) -> io::Result<UnixListener> {
    let (socket, address) = (unix_socket()?, SocketAddrUnix::new(path)?);
    match net::bind(&socket, &address).map_err(io::Error::from) {
        Err(error) if error.kind() == ErrorKind::AddrInUse => {
            if !path.symlink_metadata()?.file_type().is_socket() {
                return Err(io::Error::other("a file that is not a socket has that name"));
            } else if net::connect(unix_socket()?, &address) != Err(rustix::io::Errno::CONNREFUSED) {
                return Err(io::Error::other("another process is listening there"));
            }
            std::fs::remove_file(path)?;
            net::bind(&socket, &address)?;
        }
        result => result?,
    }
    // Nobody can connect before it listens.
    mode.map(|mode| std::fs::set_permissions(path, PermissionsExt::from_mode(mode))).transpose()?;
    net::listen(&socket, BACKLOG)?;
    Ok(socket.into())
}

/// Only sockets of the same user can share the port.
fn bind_udp(address: SocketAddr) -> io::Result<UdpSocket> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let socket = net::socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    sockopt::set_socket_reuseport(&socket, true)?;
    net::bind(&socket, &address)?;
    Ok(socket.into())
}

/// Each sender gets a connected socket of its own, to which the kernel delivers from then on.
fn accept_udp(listener: &UdpSocket) -> io::Result<(OwnedFd, Vec<u8>)> {
    let mut message = [0; MESSAGE_BYTES];
    let (count, sender) = listener.recv_from(&mut message)?;
    if count < MESSAGE_BYTES {
        return Err(ErrorKind::ConnectionAborted.into());
    }
    let socket = bind_udp(listener.local_addr()?)?;
    socket.connect(sender)?;
    // What came before it was connected may be from anyone.
    socket.set_nonblocking(true)?;
    std::iter::from_fn(|| socket.recv(&mut [0]).ok()).take(BACKLOG as usize).for_each(drop);
    Ok((socket.into(), message.to_vec()))
}

fn accept_tcp(listener: &TcpListener) -> io::Result<(OwnedFd, Vec<u8>)> {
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
        let this = Self { endpoint, mode, connections: Stop::default() };
        match this.endpoint {
            Endpoint::Unix(_) => {
                this.serve(bind_unix(given, mode)?, shared, |socket| Ok((socket.accept()?.0.into(), Vec::new())))
            }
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
        accept: fn(&S) -> io::Result<(OwnedFd, Vec<u8>)>,
    ) -> io::Result<Self> {
        let (listener, token, endpoint) = (Async::new(socket)?, self.connections.token(), self.endpoint.clone());
        spawn(async move {
            while let Some((socket, received)) = token.or_stop(listener.accept(accept)).await {
                let (server, token) = (shared.clone(), token.clone());
                let accepted = Accepted { socket, endpoint: endpoint.clone(), received };
                shared.next_worker().call(move || spawn(crate::session::serve(server, accepted, token)).detach());
            }
        })
        .detach();
        Ok(self)
    }

    pub async fn stop(self) {
        if let Endpoint::Unix(path) = &self.endpoint
            && let Err(error) = std::fs::remove_file(path)
        {
            log::warn!("cannot remove {path:?}: {error}");
        }
        self.connections.stop().await;
    }
}
