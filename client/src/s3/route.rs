//! Choosing how a client's payloads move.

use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use http::Method;
use kantele_rdma::token::discovery;

use super::http::{Http, Request};
use super::rdma::Adapter;
use super::{Config, Error, Transport};

pub enum Route {
    /// With the reason, if another was wanted.
    Http(Option<String>),
    Shared(PathBuf),
    Rdma(Adapter),
}

/// What a Kantele target says that it has. Other servers have nothing.
#[derive(Default)]
pub struct Offered {
    socket: Option<PathBuf>,
    dialects: String,
    pub mtus: Vec<u32>,
}

pub fn discover(http: &Http) -> Result<Offered, Error> {
    let response = match http.call(&Request::new(Method::GET, discovery::BUCKET, discovery::KEY)) {
        Err(Error::Service { code, .. })
            if !["InvalidAccessKeyId", "SignatureDoesNotMatch"].contains(&code.as_str()) =>
        {
            return Ok(Offered::default());
        }
        response => response?,
    };
    let path = |text| std::ffi::OsString::from_vec(percent_encoding::percent_decode_str(text).collect()).into();
    let dialects = response.header(discovery::DIALECTS).unwrap_or_default().into();
    let mtus = response
        .header(discovery::MTUS)
        .unwrap_or_default()
        .split(',')
        .flat_map(str::parse)
        .collect();
    Ok(Offered {
        socket: response.header(discovery::SOCKET).map(path),
        dialects,
        mtus,
    })
}

impl Route {
    pub fn choose(config: &Config, http: &Http) -> Result<Self, Error> {
        let wanted = config.transport;
        if wanted == Transport::Http {
            return Ok(Self::Http(None));
        }
        let Offered { socket, dialects, mtus } = match wanted {
            Transport::Auto | Transport::SharedMemory | Transport::Rdma => discover(http)?,
            // Only the MTU is wanted, so a server that cannot be asked yet is no error.
            Transport::Dc => discover(http).unwrap_or_default(),
            _ => Offered::default(),
        };
        let (own, server) = http.addresses()?;
        // A server elsewhere has no business naming a socket here.
        let socket = socket.filter(|path| {
            (server.is_loopback() || own == server) && std::os::unix::net::UnixStream::connect(path).is_ok()
        });
        let only_rc = !dialects.is_empty() && !dialects.contains("dc");
        let chosen = match (wanted, socket) {
            (Transport::Auto | Transport::SharedMemory, Some(path)) => Ok(Self::Shared(path)),
            (Transport::SharedMemory, None) => {
                Err("the server has no shared-memory socket that this process can reach".into())
            }
            // A server that does not know tokens would take an upload for an empty one.
            (Transport::Auto, None) if dialects.is_empty() => match config.allows_fallback {
                true => Ok(Self::Http(None)),
                false => Err("the server offers neither shared memory nor RDMA".into()),
            },
            _ => {
                let dialect = match wanted {
                    Transport::Auto | Transport::Rdma if only_rc => Transport::Rc,
                    Transport::Auto => Transport::Rdma,
                    dialect => dialect,
                };
                Adapter::open(config, dialect, own, &mtus)
                    .map(Self::Rdma)
                    .map_err(|cause| cause.to_string())
            }
        };
        chosen.or_else(|reason| {
            if config.allows_fallback {
                Ok(Self::Http(Some(reason)))
            } else {
                Err(Error::Declined(reason))
            }
        })
    }

    pub fn transport(&self) -> Transport {
        match self {
            Self::Http(_) => Transport::Http,
            Self::Shared(_) => Transport::SharedMemory,
            Self::Rdma(adapter) => adapter.transport(),
        }
    }
}
