//! Choosing how a client's payloads move. The choice is made once for each server.

use std::path::PathBuf;
use std::sync::Arc;

use kantele_shm::protocol::Version;

use super::discovery::{ServerTransports, discover};
use super::rdma::RdmaAdapter;
use super::shim::IdlePairings;
use super::unix_socket::connect_unix;
use crate::s3::config::{Config, Transport};
use crate::s3::control;
use crate::s3::error::Error;
use crate::s3::http::{Addresses, HttpClient};

const ASKED_FOR: &str = "the settings ask for it";
/// How the reason for a route begins, if the server is on this machine and its socket cannot be opened.
pub const UNREACHABLE_SOCKET: &str = "this process cannot reach the server's shared-memory socket";

/// The way by which a client's payloads move.
pub enum PayloadRoute {
    Http {
        /// Why payloads go by HTTP, if another transport was wanted.
        fallback_reason: Option<String>,
    },
    Shm {
        /// The server's Unix socket, to which memory is handed over.
        socket: PathBuf,
        version: Version,
    },
    Rdma(Arc<RdmaAdapter>),
}

/// The route by shared memory, or the reason why there is none.
fn shm_route(config: &Config, offered: &ServerTransports, addresses: Addresses) -> Result<PayloadRoute, String> {
    // A server on another machine has no business naming a socket on this one.
    if !addresses.is_same_machine() {
        return Err("the server is on another machine".into());
    }
    let Some(socket) = offered.shm_socket.clone() else {
        return Err("the server has no shared-memory socket".into());
    };
    if let Err(cause) = connect_unix(&socket, config.timeout) {
        return Err(format!("{UNREACHABLE_SOCKET} {socket:?}: {cause}"));
    }
    let version = if offered.has_fenced_shm {
        Version::Fenced
    } else {
        Version::Sealed
    };
    Ok(PayloadRoute::Shm { socket, version })
}

impl PayloadRoute {
    const PLAIN_HTTP: Self = Self::Http { fallback_reason: None };

    /// The route that the config asks for, or HTTP if that route cannot be had and the config allows a fallback.
    /// It comes with the reason for the choice.
    pub fn choose(config: &Config, http: &HttpClient) -> Result<(Self, String), Error> {
        let offered = match config.transport {
            Transport::Http => return Ok((Self::PLAIN_HTTP, ASKED_FOR.into())),
            Transport::Auto | Transport::SharedMemory | Transport::Rdma => discover(http)?,
            // Only the MTU is wanted, so a server that cannot be asked yet is no error.
            Transport::Dc => discover(http).unwrap_or_default(),
            Transport::Rc | Transport::Shim => ServerTransports::default(),
        };
        let wanted = Self::open_wanted(config, &offered, http.addresses()?);
        // A route that was only given up on must not be ruled out for good.
        control::check()?;
        match wanted {
            Ok(chosen) => Ok(chosen),
            Err(reason) if config.allows_fallback => {
                let fallback_reason = Some(reason.clone());
                Ok((Self::Http { fallback_reason }, reason))
            }
            Err(reason) => Err(Error::Declined(reason)),
        }
    }

    /// Opens the route that the config asks for, or gives the reason why it cannot be had.
    fn open_wanted(
        config: &Config,
        offered: &ServerTransports,
        addresses: Addresses,
    ) -> Result<(Self, String), String> {
        let wanted = config.transport;
        let mut reason = ASKED_FOR.to_owned();
        if matches!(wanted, Transport::Auto | Transport::SharedMemory) {
            match shm_route(config, offered, addresses) {
                Ok(route) => return Ok((route, "the server is on this machine, and takes shared memory".into())),
                Err(why_not) => reason = why_not,
            }
        }
        let dialect = match wanted {
            Transport::SharedMemory => return Err(reason),
            // No token is tried on such a server: if it knew no tokens, it would take an upload for an empty one.
            Transport::Auto if !offered.has_rdma() => {
                if config.allows_fallback {
                    return Ok((Self::PLAIN_HTTP, format!("{reason}, and the server offers no RDMA")));
                }
                return Err("the server offers neither shared memory nor RDMA".into());
            }
            Transport::Auto | Transport::Rdma if offered.has_rdma_without_dc() => Transport::Rc,
            Transport::Auto => Transport::Rdma,
            dialect => dialect,
        };
        match RdmaAdapter::open(config, dialect, addresses.own, &offered.mtus) {
            Ok(adapter) => Ok((Self::Rdma(Arc::new(adapter)), reason)),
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

    pub fn has_tokens(&self) -> bool {
        !matches!(self, Self::Http { .. })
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
