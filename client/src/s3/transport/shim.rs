//! The sessions of elbencho's shim dialect, in which the two ends pair their queue pairs by an HTTP request.
//!
//! Invariants:
//! - A pairing serves one request at a time: it is either idle in the list, or owned by that request.
//! - A pairing returns to the list only after the server has confirmed its request. So no transfer runs on an idle
//!   pairing, and dropping a pairing is what stops an unconfirmed transfer.

use std::net::Ipv6Addr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use http::Method;
use kantele_token::{self as token, Endpoint, Peer, hex_field};
use kantele_verbs::{Access, Device, QueuePair, Route};

use crate::s3::error::Error;
use crate::s3::http::{HttpClient, S3Request, S3Response};

/// The dialect's requests go to this bucket, which does not exist.
const CONTROL_BUCKET: &str = ".s3rdma-rc";
const SESSION_HEADER: &str = "x-amz-rdma-session";
const SEQUENCE_HEADER: &str = "x-amz-rdma-psn";
/// A packet sequence number has 24 bits.
const SEQUENCE_END: u32 = 1 << 24;
/// A pairing that has been idle for longer is not used again, since the server drops it after 300 s.
const PAIRING_IDLE_MAX: Duration = Duration::from_secs(120);

/// A queue pair of the client's that is connected to one of the server's.
pub struct ShimPairing {
    /// The server's name for the pairing.
    session: u128,
    last_used: Instant,
    /// The client posts nothing. The queue pair only has to exist.
    _queue_pair: QueuePair,
}

/// The server's answer to a request for a pairing.
struct ServerEnd {
    endpoint: Endpoint,
    first_sequence: u32,
    session: u128,
}

impl ServerEnd {
    fn parse(response: &S3Response<'_>) -> Option<Self> {
        let endpoint = response.header(token::REPLY)?.trim_start_matches("200:");
        Some(Self {
            endpoint: Endpoint::parse(endpoint).ok()?,
            first_sequence: hex_field(response.header(SEQUENCE_HEADER)?, 6).ok()?,
            session: hex_field(response.header(SESSION_HEADER)?, 32).ok()?,
        })
    }
}

impl ShimPairing {
    /// Makes a queue pair with this source GID, and pairs it with one that the server makes.
    pub fn connect(http: &HttpClient, device: &Arc<Device>, gid: Ipv6Addr, route: Route) -> Result<Self, Error> {
        let queue_pair = QueuePair::unpaired(device, Access::Remote, route).map_err(Error::rdma)?;
        let own_sequence = fastrand::u32(1..SEQUENCE_END);
        let request = S3Request::new(Method::POST, CONTROL_BUCKET, "connect")
            .header(token::HEADER, queue_pair.endpoint(gid))
            .header(SEQUENCE_HEADER, format!("{own_sequence:06x}"));
        let response = http.send_once(&request, &[])?;
        let Some(server) = ServerEnd::parse(&response) else {
            return Err(Error::Rdma("the server does not speak the shim's dialect".into()));
        };
        queue_pair
            .pair(server.endpoint, server.first_sequence, own_sequence, route)
            .map_err(Error::rdma)?;
        Ok(Self {
            session: server.session,
            last_used: Instant::now(),
            _queue_pair: queue_pair,
        })
    }

    /// How a token names this pairing.
    pub fn peer(&self) -> Peer {
        Peer::Paired(self.session)
    }

    /// Tells the server that the pairing has ended.
    pub fn disconnect(self, http: &HttpClient) {
        let session = format!("{:032x}", self.session);
        let request = S3Request::new(Method::POST, CONTROL_BUCKET, "disconnect").header(SESSION_HEADER, session);
        // A failure does no harm: the server also drops an idle pairing by itself.
        let _ = http.send_once(&request, &[]);
    }
}

/// The pairings that no request is using. There are at most as many as requests have run at once.
#[derive(Default)]
pub struct IdlePairings(Mutex<Vec<ShimPairing>>);

impl IdlePairings {
    /// Takes the pairing that was used last, unless the server may soon drop it.
    pub fn take_fresh(&self) -> Option<ShimPairing> {
        let pairing = self.0.lock().unwrap().pop()?;
        if pairing.last_used.elapsed() < PAIRING_IDLE_MAX {
            Some(pairing)
        } else {
            None
        }
    }

    /// Keeps a pairing whose request the server has confirmed.
    pub fn give_back(&self, mut pairing: ShimPairing) {
        pairing.last_used = Instant::now();
        self.0.lock().unwrap().push(pairing);
    }

    /// Drops every idle pairing, without a word to the server.
    pub fn forget_all(&self) {
        drop(self.take_all());
    }

    pub fn disconnect_all(&self, http: &HttpClient) {
        for pairing in self.take_all() {
            pairing.disconnect(http);
        }
    }

    fn take_all(&self) -> Vec<ShimPairing> {
        std::mem::take(&mut self.0.lock().unwrap())
    }
}
