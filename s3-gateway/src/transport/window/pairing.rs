//! The calls by which the shim connects queue pairs ahead of its requests. The shim does not sign them.

use std::net::IpAddr;

use http::Method;
use kantele_rdma::{LocalEngine, Refusal};
use kantele_token::{Endpoint, HEADER, REPLY, hex_field};

use super::errors::{malformed, unsupported};
use crate::http::Response;
use crate::protocol::error::{Code, Result, S3Error};
use crate::protocol::request::Request;

/// The header with the first packet sequence number of the side that sends it.
const SEQUENCE_HEADER: &str = "x-amz-rdma-psn";
const SEQUENCE_DIGITS: usize = 6;
const SESSION_HEADER: &str = "x-amz-rdma-session";
const SESSION_DIGITS: usize = 32;

#[derive(Clone, Copy)]
pub enum PairingCall {
    Connect,
    Disconnect,
    /// A call of hipobj-rc-v2, which this target does not speak.
    Unsupported,
}

impl PairingCall {
    /// The call that a request makes, if it is one. No bucket's name starts with a dot, so none is an S3 request.
    pub fn of(request: &Request) -> Option<Self> {
        if request.method != Method::POST || !request.bucket.starts_with('.') {
            return None;
        }
        match request.path.as_str() {
            "/.s3rdma-rc/connect" => Some(Self::Connect),
            "/.s3rdma-rc/disconnect" => Some(Self::Disconnect),
            path if path.starts_with("/.hipobj-rc/") => Some(Self::Unsupported),
            _ => None,
        }
    }

    pub async fn answer(self, request: &Request, engine: &LocalEngine, http_peer: IpAddr) -> Result<Response> {
        match self {
            Self::Connect => connect(request, engine, http_peer).await,
            Self::Disconnect => disconnect(request, engine, http_peer),
            Self::Unsupported => Err(unsupported("hipobj-rc-v2 is not supported")),
        }
    }
}

fn field<'a>(request: &'a Request, header: &str) -> &'a str {
    request.header(header).unwrap_or_default()
}

async fn connect(request: &Request, engine: &LocalEngine, http_peer: IpAddr) -> Result<Response> {
    let endpoint = Endpoint::parse(field(request, HEADER)).map_err(malformed)?;
    let sequence = hex_field(field(request, SEQUENCE_HEADER), SEQUENCE_DIGITS).map_err(malformed)?;
    let pairing = engine.pair(endpoint, sequence, http_peer).await.map_err(error_of)?;
    Ok(Response::ok()
        .with(REPLY, format_args!("200:{}", pairing.endpoint))
        .with(SEQUENCE_HEADER, format_args!("{:0SEQUENCE_DIGITS$x}", pairing.sequence))
        .with(SESSION_HEADER, format_args!("{:0SESSION_DIGITS$x}", pairing.session)))
}

fn error_of(refusal: Refusal) -> S3Error {
    match refusal {
        Refusal::Failed(error) => error.into(),
        Refusal::NoDevice => unsupported("No RDMA device of this target has allow_rc_shim set"),
        Refusal::TooManySessions => Code::SlowDown.because(refusal.to_string()),
        _ => Code::AccessDenied.because(refusal.to_string()),
    }
}

fn disconnect(request: &Request, engine: &LocalEngine, http_peer: IpAddr) -> Result<Response> {
    let session = hex_field(field(request, SESSION_HEADER), SESSION_DIGITS).map_err(malformed)?;
    engine.unpair(session, http_peer);
    Ok(Response::ok())
}
