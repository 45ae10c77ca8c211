//! The HTTP side of RDMA: finding a request's token, and answering as its dialect expects.

use std::fmt::Display;
use std::net::IpAddr;

use http::{Method, StatusCode};
use kantele_rdma::token::{
    self, BYTES_MOVED, DECLINE_REASON, DIAL_REPLY, Endpoint, Peer, REPLY, Token, TokenError, discovery, hex_field,
};
use kantele_rdma::{Refusal, Shard, Transfer};
use kantele_runtime::Device;

use crate::context::Context;
use crate::error::{Code, Result, S3Error};
use crate::http::Response;
use crate::request::Request;

/// Their clients look at the HTTP status alone, so they can be declined only by an error.
const STATUS_ONLY_HEADERS: [&str; 2] = ["x-rdma-info", "x-scal-rdma"];

fn unsupported(reason: impl Display) -> S3Error {
    Code::NotImplemented.because(reason.to_string()).with_header("x-amz-rdma-protocol-status", "unsupported")
}

fn malformed(error: TokenError) -> S3Error {
    Code::InvalidRDMAToken.because(error.to_string())
}

/// A request's wish to move its payload by RDMA.
pub struct Offer {
    is_dial: bool,
    agent: bool,
    token: Result<Token, Declined>,
}

#[derive(Clone)]
pub struct Declined {
    is_dial: bool,
    /// A code, a colon, and a sentence.
    reason: String,
}

/// In the extensions of a response whose payload went by token.
#[derive(Clone)]
pub struct TokenPayload {
    pub transport: &'static str,
    pub bytes: u64,
}

pub fn decline_code(headers: &http::HeaderMap) -> Option<String> {
    Some(headers.get(DECLINE_REASON)?.to_str().ok()?.split_once(':')?.0.into())
}

impl Offer {
    /// The signature covers the token, since it covers every `x-amz-*` header.
    pub fn of(request: &Request) -> Result<Option<Self>> {
        if let Some(name) = STATUS_ONLY_HEADERS.into_iter().find(|name| request.headers.contains_key(*name)) {
            return Err(unsupported(format_args!("RDMA by {name} is not supported")));
        }
        let (is_dial, parsed) = match (request.header(token::HEADER), request.header(token::DIAL_HEADER)) {
            (None, None) => return Ok(None),
            (Some(text), None) => (false, Token::parse(text)),
            (None, Some(text)) => (true, Token::parse_dial(text)),
            (Some(_), Some(_)) => return Code::InvalidRDMAToken.fail("A request may have one RDMA token"),
        };
        let token = match parsed {
            Ok(token) => Ok(token),
            Err(error @ TokenError::UnknownScheme) => {
                Err(Declined { is_dial, reason: format!("unknown_scheme: {error}") })
            }
            Err(error @ TokenError::HipObjectV1) => return Err(unsupported(error)),
            Err(error @ TokenError::Malformed) => return Err(malformed(error)),
        };
        Ok(Some(Self { is_dial, agent: request.header_is("x-amz-rdma-agent", "cuobj"), token }))
    }

    pub fn window_bytes(&self) -> Result<u64, Declined> {
        self.token.as_ref().map(|token| token.window.bytes).map_err(Declined::clone)
    }

    pub fn decline(&self, code: &str, reason: impl Display) -> Declined {
        Declined { is_dial: self.is_dial, reason: format!("{code}: {reason}") }
    }

    /// cuObject's clients fetch the rest of a range that is longer than their window. hipObject's would not notice.
    pub fn takes_partial_range(&self) -> bool {
        !matches!(self.token, Ok(Token { peer: Peer::Dial(_), .. }))
    }

    pub async fn begin<D: Device>(&self, context: &Context<'_, D>) -> Result<Result<Transfer, Declined>> {
        let token = match &self.token {
            Ok(token) => *token,
            Err(declined) => return Ok(Err(declined.clone())),
        };
        match context.shard.rdma.begin(token, context.connection.peer, &context.user.config.access_key).await {
            Ok(transfer) => Ok(Ok(transfer)),
            Err(Refusal::Failed(error @ kantele_rdma::Error::OutsideGrant)) => {
                Code::InvalidRDMAToken.fail(error.to_string())
            }
            Err(Refusal::Failed(error)) => Err(error.into()),
            Err(refusal) => Ok(Err(self.decline(refusal.code(), refusal))),
        }
    }

    /// Only once the last completion is in: the response is the client's sole signal.
    pub fn confirm(&self, response: Response, bytes: u64) -> Response {
        let status = response.0.status().as_u16();
        let mut response = response.with("content-length", 0);
        let transport = self.token.as_ref().map_or("http", |token| token.peer.transport());
        response.0.extensions_mut().insert(TokenPayload { transport, bytes });
        if self.is_dial {
            return response.with(DIAL_REPLY, format_args!("{status}:{bytes:016x}"));
        }
        let response = response.with(REPLY, status).with(BYTES_MOVED, bytes).with("x-amz-rdma-bytes", bytes);
        response.with_optional("x-amz-rdma-agent", self.agent.then_some("cuobj"))
    }
}

impl Declined {
    /// For a response that carries the data in its body instead.
    pub fn mark(&self, response: Response) -> Response {
        response.with(DECLINE_REASON, &self.reason).with_optional(REPLY, (!self.is_dial).then_some(501))
    }

    /// Nothing has been stored. There is no ETag, because clients take 200 with an ETag for success.
    pub fn refuse_upload(&self) -> Result<Response> {
        if self.is_dial {
            Err(Code::NotImplemented.because(self.reason.clone()).with_header(DECLINE_REASON, &self.reason))
        } else {
            Ok(self.mark(Response::ok()))
        }
    }
}

pub fn is_discovery(request: &Request) -> bool {
    request.bucket == discovery::BUCKET && request.key == discovery::KEY
}

pub fn describe_transports(shard: &Shard) -> Response {
    let socket = shard.shared_memory_socket();
    let socket = socket.as_ref().map(|path| {
        percent_encoding::percent_encode(path.as_os_str().as_encoded_bytes(), crate::request::ESCAPED_IN_PATH)
    });
    Response::ok().with(discovery::DIALECTS, shard.dialects().join(",")).with_optional(discovery::SOCKET, socket)
}

/// The routes on which queue pairs are connected ahead of requests. The shim does not sign its calls.
pub async fn pairing_route(request: &Request, shard: &Shard, http_peer: IpAddr) -> Option<Result<Response>> {
    let field = |name| request.header(name).unwrap_or_default();
    let connect = async || {
        let (peer, sequence) = (
            Endpoint::parse(field(token::HEADER)).map_err(malformed)?,
            hex_field(field("x-amz-rdma-psn"), 6).map_err(malformed)?,
        );
        let pairing = shard.pair(peer, sequence, http_peer).await.map_err(|refusal| match refusal {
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
        "/.s3rdma-rc/disconnect" => hex_field(field("x-amz-rdma-session"), 32).map_err(malformed).map(|session| {
            shard.unpair(session, http_peer);
            Response::new(StatusCode::OK)
        }),
        path if path.starts_with("/.hipobj-rc/") => Err(unsupported("hipobj-rc-v2 is not supported")),
        _ => return None,
    })
}
