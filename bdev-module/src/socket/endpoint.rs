//! The places at which clients reach the server.

use std::fmt;
use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::path::PathBuf;

use gusli_wire::IP_PORT;

/// The address of a listening socket.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Endpoint {
    /// The path has no links or dots, so that two spellings of a path are one socket.
    Unix(PathBuf),
    Tcp(IpAddr),
    Udp(IpAddr),
}

impl Endpoint {
    pub fn is_unix(&self) -> bool {
        matches!(self, Self::Unix(_))
    }

    pub fn is_udp(&self) -> bool {
        matches!(self, Self::Udp(_))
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

/// A client's socket as a listener hands it over.
pub struct Accepted {
    pub socket: OwnedFd,
    /// Where the client connected.
    pub endpoint: Endpoint,
    /// What the listener has already read: the first message, for UDP.
    pub received: Vec<u8>,
}
