//! The routes that serve RDMA itself: telling a client what the target has, and connecting queue pairs.

use std::net::IpAddr;

use http::{Method, StatusCode};
use kantele_rdma::token::{self, Endpoint, REPLY, discovery, hex_field};
use kantele_rdma::{Refusal, Shard};

use super::{malformed, unsupported};
use crate::http::Response;
use crate::protocol::error::{Code, Result};
use crate::protocol::request::Request;

pub fn is_discovery(request: &Request) -> bool {
    request.bucket == discovery::BUCKET && request.key == discovery::KEY
}

pub fn describe_transports(shard: &Shard) -> Response {
    let socket = shard.shared_memory_socket();
    let socket = socket.as_ref().map(|path| {
        percent_encoding::percent_encode(
            path.as_os_str().as_encoded_bytes(),
            crate::protocol::request::ESCAPED_IN_PATH,
        )
    });
    let mtus: Vec<_> = shard.mtus().iter().map(u32::to_string).collect();
    Response::ok()
        .with(discovery::DIALECTS, shard.dialects().join(","))
        .with_optional(discovery::MTUS, (!mtus.is_empty()).then(|| mtus.join(",")))
        .with_optional(discovery::SOCKET, socket)
}

/// The routes on which queue pairs are connected ahead of requests. The shim does not sign its calls.
pub async fn pairing_route(request: &Request, shard: &Shard, http_peer: IpAddr) -> Option<Result<Response>> {
    let field = |name| request.header(name).unwrap_or_default();
    let connect = async || {
        let (peer, sequence) = (
            Endpoint::parse(field(token::HEADER)).map_err(malformed)?,
            hex_field(field("x-amz-rdma-psn"), 6).map_err(malformed)?,
        );
        let pairing = shard
            .pair(peer, sequence, http_peer)
            .await
            .map_err(|refusal| match refusal {
                Refusal::Failed(error) => error.into(),
                Refusal::NoDevice => unsupported("No RDMA device of this target has allow_rc_shim set"),
                Refusal::TooManySessions => Code::SlowDown.because(refusal.to_string()),
                _ => Code::AccessDenied.because(refusal.to_string()),
            })?;
        let response = Response::ok().with(REPLY, format_args!("200:{}", pairing.endpoint));
        Ok(response
            .with("x-amz-rdma-psn", format_args!("{:06x}", pairing.sequence))
            .with("x-amz-rdma-session", format_args!("{:032x}", pairing.session)))
    };
    Some(match request.path.as_str() {
        _ if request.method != Method::POST || !request.bucket.starts_with('.') => return None,
        "/.s3rdma-rc/connect" => connect().await,
        "/.s3rdma-rc/disconnect" => hex_field(field("x-amz-rdma-session"), 32)
            .map_err(malformed)
            .map(|session| {
                shard.unpair(session, http_peer);
                Response::new(StatusCode::OK)
            }),
        path if path.starts_with("/.hipobj-rc/") => Err(unsupported("hipobj-rc-v2 is not supported")),
        _ => return None,
    })
}
