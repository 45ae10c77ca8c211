//! A client's settings.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use crate::s3::error::Error;
use crate::s3::limits::{IN_FLIGHT_MAX, PART_BYTES_MAX};

/// How payloads move.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Transport {
    /// The best that a Kantele target says it has: shared memory, then RDMA, then HTTP. With other servers, HTTP.
    Auto,
    /// The bodies of requests and responses.
    Http,
    /// Memory that the client shares with a Kantele target on the same machine.
    SharedMemory,
    /// `Dc` where both ends have it and their MTUs are equal, and else `Rc`.
    Rdma,
    /// cuObject's dialect, which needs ConnectX NICs. Untested on hardware.
    Dc,
    /// The dialect hipobj-rc-v3, in which the server connects to the client.
    Rc,
    /// elbencho's dialect, in which the two ends pair their queue pairs over HTTP.
    Shim,
}

/// For the command and the Python package, which name the transports alike.
#[doc(hidden)]
impl Transport {
    pub const NAMED: [(&str, Self); 7] = [
        ("auto", Self::Auto),
        ("http", Self::Http),
        ("shm", Self::SharedMemory),
        ("rdma", Self::Rdma),
        ("dc", Self::Dc),
        ("rc", Self::Rc),
        ("shim", Self::Shim),
    ];

    pub fn name(self) -> &'static str {
        let named = Self::NAMED.into_iter().find(|(_, transport)| *transport == self);
        named.expect("every transport has a name").0
    }
}

/// How much of a download by RDMA is compared with the digest that a Kantele target makes of what it sent.
///
/// Bytes that differ count as a declined transfer: they are fetched again by HTTP, or the call fails.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DownloadCheck {
    /// `All` for host memory, and `Ends` for GPU memory that the NIC writes to.
    Auto,
    /// Every byte. GPU memory is copied to the host for that.
    All,
    /// The first and the last 8 KiB of each part, which shows a link that delivers nothing.
    Ends,
    /// Nothing is compared.
    Off,
}

/// The settings of a [`Client`](super::Client).
///
/// The type has no `Debug`, so that the secret cannot end up in a log.
#[derive(Clone)]
#[non_exhaustive]
pub struct Config {
    /// The server's address, as `http://host:port`. Buckets are addressed by path.
    pub endpoint: String,
    pub region: String,
    pub access_key: String,
    pub secret_key: String,
    pub session_token: Option<String>,
    /// A PEM file of the certificates to trust, in place of the system's.
    pub ca_bundle: Option<PathBuf>,
    pub transport: Transport,
    /// Whether a payload that cannot go by its transport goes by HTTP. A [`Report`](super::Report) says so.
    pub allows_fallback: bool,
    /// The bytes that one request moves. Uploads use at least 5 MiB, and as much as keeps them within 10,000 parts.
    pub part_bytes: usize,
    /// The number of requests that one call has running at once.
    pub in_flight: usize,
    /// Whether uploads carry a CRC64NVME. Uploads straight from GPU memory never do.
    pub sends_checksums: bool,
    pub download_check: DownloadCheck,
    /// How long a request may make no progress. A request is tried three times.
    pub timeout: Duration,
    /// The name of the RDMA device. By default the device that has `rdma_address`, or else the first.
    pub rdma_device: Option<String>,
    /// The local address for RDMA. By default the one that reaches the endpoint.
    pub rdma_address: Option<IpAddr>,
    /// The place of the source GID in the port's table. By default the RoCE v2 GID nearest to `rdma_address`.
    pub gid_index: Option<u8>,
    /// The traffic class of RDMA packets. On RoCE it is the DSCP times 4.
    pub traffic_class: u8,
    /// The service level, for `Dc` and `Shim`. For `Rc` the connection manager chooses it.
    pub service_level: u8,
    /// The place of InfiniBand's partition in the port's table, for `Dc` and `Shim`.
    pub pkey_index: u16,
    /// The key of the client's DC target, which must equal the server's `dc_key`.
    pub dc_key: u64,
}

impl Config {
    /// The default settings, for this server and these keys.
    pub fn new(endpoint: impl Into<String>, access_key: impl Into<String>, secret_key: impl Into<String>) -> Self {
        Self {
            endpoint: endpoint.into(),
            region: "us-east-1".into(),
            access_key: access_key.into(),
            secret_key: secret_key.into(),
            session_token: None,
            ca_bundle: None,
            transport: Transport::Auto,
            allows_fallback: true,
            part_bytes: 16 << 20,
            in_flight: 4,
            sends_checksums: true,
            download_check: DownloadCheck::Auto,
            timeout: Duration::from_secs(60),
            rdma_device: None,
            rdma_address: None,
            gid_index: None,
            traffic_class: 0,
            service_level: 0,
            pkey_index: 0,
            dc_key: kantele_verbs::DEFAULT_DC_KEY,
        }
    }

    /// Refuses sizes and counts that no transfer could work with.
    pub(super) fn check_limits(&self) -> Result<(), Error> {
        let part_fits = (1..=PART_BYTES_MAX).contains(&self.part_bytes);
        let count_fits = (1..=IN_FLIGHT_MAX).contains(&self.in_flight);
        if part_fits && count_fits {
            return Ok(());
        }
        let message = format!("a part has 1 byte to 2 GiB, and 1 to {IN_FLIGHT_MAX} may be in flight");
        Err(Error::Config(message))
    }
}
