//! Choosing how a client's payloads move. The choice is made once, when the client is made.

use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use super::discovery::{ServerTransports, discover};
use super::rdma::RdmaAdapter;
use super::shim::IdlePairings;
use crate::s3::config::{Config, Transport};
use crate::s3::error::Error;
use crate::s3::http::{Addresses, HttpClient};

/// The way by which a client's payloads move.
pub enum PayloadRoute {
    Http {
        /// Why payloads go by HTTP, if another transport was wanted.
        fallback_reason: Option<String>,
    },
    Shm {
        /// The server's Unix socket, to which memory is handed over.
        socket: PathBuf,
    },
    Rdma(RdmaAdapter),
}

/// The server's shared-memory socket, if this process can connect to it.
fn reachable_shm_socket(offered: &ServerTransports, addresses: Addresses) -> Option<PathBuf> {
    // A server on another machine has no business naming a socket on this one.
    if !addresses.is_same_machine() {
        return None;
    }
    let socket = offered.shm_socket.clone()?;
    UnixStream::connect(&socket).ok()?;
    Some(socket)
}

impl PayloadRoute {
    const PLAIN_HTTP: Self = Self::Http { fallback_reason: None };

    /// The route that the config asks for, or HTTP if that route cannot be had and the config allows a fallback.
    pub fn choose(config: &Config, http: &HttpClient) -> Result<Self, Error> {
        let offered = match config.transport {
            Transport::Http => return Ok(Self::PLAIN_HTTP),
            Transport::Auto | Transport::SharedMemory | Transport::Rdma => discover(http)?,
            // Only the MTU is wanted, so a server that cannot be asked yet is no error.
            Transport::Dc => discover(http).unwrap_or_default(),
            Transport::Rc | Transport::Shim => ServerTransports::default(),
        };
        match Self::open_wanted(config, &offered, http.addresses()?) {
            Ok(route) => Ok(route),
            Err(reason) if config.allows_fallback => Ok(Self::Http {
                fallback_reason: Some(reason),
            }),
            Err(reason) => Err(Error::Declined(reason)),
        }
    }

    /// Opens the route that the config asks for, or gives the reason why it cannot be had.
    fn open_wanted(config: &Config, offered: &ServerTransports, addresses: Addresses) -> Result<Self, String> {
        let wanted = config.transport;
        if matches!(wanted, Transport::Auto | Transport::SharedMemory)
            && let Some(socket) = reachable_shm_socket(offered, addresses)
        {
            return Ok(Self::Shm { socket });
        }
        let dialect = match wanted {
            Transport::SharedMemory => {
                return Err("the server has no shared-memory socket that this process can reach".into());
            }
            // No token is tried on such a server: if it knew no tokens, it would take an upload for an empty one.
            Transport::Auto if !offered.has_rdma() => {
                if config.allows_fallback {
                    return Ok(Self::PLAIN_HTTP);
                }
                return Err("the server offers neither shared memory nor RDMA".into());
            }
            Transport::Auto | Transport::Rdma if offered.has_rdma_without_dc() => Transport::Rc,
            Transport::Auto => Transport::Rdma,
            dialect => dialect,
        };
        match RdmaAdapter::open(config, dialect, addresses.own, &offered.mtus) {
            Ok(adapter) => Ok(Self::Rdma(adapter)),
            Err(cause) => Err(cause.to_string()),
        }
    }

    /// The route's public name, which is never `Auto` or `Rdma`.
    pub fn transport(&self) -> Transport {
        match self {
            Self::Http { .. } => Transport::Http,
            Self::Shm { .. } => Transport::SharedMemory,
            Self::Rdma(adapter) => adapter.transport(),
        }
    }

    /// Whether the server keeps something for this route between requests, which it forgets when it restarts.
    pub fn has_sessions(&self) -> bool {
        matches!(self.transport(), Transport::Shim | Transport::SharedMemory)
    }

    /// The pairings that wait for a request, if the route is RDMA in the shim's dialect.
    pub fn shim_pairings(&self) -> Option<&IdlePairings> {
        match self {
            Self::Rdma(adapter) => adapter.shim_pairings(),
            Self::Http { .. } | Self::Shm { .. } => None,
        }
    }
}
