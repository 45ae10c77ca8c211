//! A request's wish to move its payload by token, and the answers that its dialect expects.

use std::fmt::Display;

use http::Method;
use kantele_rdma::token::{BYTES_MOVED, DECLINE_REASON, DIAL_REPLY, REPLY, Token, TokenError};
use kantele_rdma::{Refusal, Transfer};
use kantele_runtime::Device;

use super::carrier::Carrier;
use super::{malformed, unsupported};
use crate::context::Context;
use crate::http::Response;
use crate::protocol::error::{Code, Result, S3Error};
use crate::protocol::request::Request;
use crate::transport::body::Expected;

/// A request's wish to move its payload by RDMA.
pub struct Offer {
    carrier: Carrier,
    agent: bool,
    token: Result<Token, Declined>,
}

#[derive(Clone)]
pub struct Declined {
    carrier: Carrier,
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
    /// For a GetObject, a PutObject or an UploadPart, with the length that its body announces.
    ///
    /// An upload that announces no length counts as having a body. If none comes, see [`refuse_foreign_token`].
    ///
    /// [`refuse_foreign_token`]: super::refuse_foreign_token
    pub fn of(request: &Request, body_bytes: Option<u64>) -> Result<Option<Self>> {
        let has_body = body_bytes.map_or(request.method == Method::PUT, |length| length > 0);
        let Some((carrier, text)) = Carrier::find(request, has_body)? else {
            return Ok(None);
        };
        // A decline is a 200, which a client that did not mean to offer RDMA would take for "stored".
        if request.method == Method::PUT {
            if body_bytes != Some(0) {
                return Code::InvalidRequest.fail("An upload with an RDMA token must have a Content-Length of 0");
            }
            if text.is_empty() {
                return Code::InvalidRDMAToken.fail("The RDMA token is empty");
            }
        }
        let parsed = if carrier == Carrier::Dial {
            Token::parse_dial(text)
        } else {
            Token::parse(text)
        };
        let token = match parsed {
            Ok(token) => Ok(token),
            Err(error @ TokenError::UnknownScheme) => Err(Declined {
                carrier,
                reason: format!("unknown_scheme: {error}"),
            }),
            Err(error @ TokenError::HipObjectV1) => return Err(unsupported(error)),
            Err(error @ TokenError::Malformed) => return Err(malformed(error)),
        };
        Ok(Some(Self {
            carrier,
            agent: request.header_is("x-amz-rdma-agent", "cuobj"),
            token,
        }))
    }

    /// Those of an upload's digests that describe the window. NIXL's SDK adds one of the empty HTTP body.
    pub fn digests_of_window(&self, expected: Expected) -> Expected {
        if self.carrier == Carrier::StatusOnly {
            expected.without_those_of_no_bytes()
        } else {
            expected
        }
    }

    pub fn window_bytes(&self) -> Result<u64, Declined> {
        self.token
            .as_ref()
            .map(|token| token.window.bytes)
            .map_err(Declined::clone)
    }

    pub fn decline(&self, code: &str, reason: impl Display) -> Declined {
        Declined {
            carrier: self.carrier,
            reason: format!("{code}: {reason}"),
        }
    }

    /// cuObject's clients fetch the rest of a range that is longer than their window. The others would not notice.
    pub fn takes_partial_range(&self) -> bool {
        self.carrier == Carrier::Standard
    }

    pub async fn begin<D: Device>(&self, context: &Context<'_, D>) -> Result<Result<Transfer, Declined>> {
        let token = match &self.token {
            Ok(token) => *token,
            Err(declined) => return Ok(Err(declined.clone())),
        };
        match context
            .shard
            .rdma
            .begin(token, context.connection.peer, &context.user.config.access_key)
            .await
        {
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
        if self.carrier == Carrier::Dial {
            return response.with(DIAL_REPLY, format_args!("{status}:{bytes:016x}"));
        }
        let response = response
            .with(REPLY, status)
            .with(BYTES_MOVED, bytes)
            .with("x-amz-rdma-bytes", bytes);
        response.with_optional("x-amz-rdma-agent", self.agent.then_some("cuobj"))
    }
}

impl Declined {
    fn error(&self) -> S3Error {
        Code::NotImplemented
            .because(self.reason.clone())
            .with_header(DECLINE_REASON, &self.reason)
    }

    /// Marks a response that is to carry the data in its body instead, if the client would notice that.
    pub fn refuse_download(&self, response: Response) -> Result<Response> {
        let response = response.with(DECLINE_REASON, &self.reason);
        match self.carrier {
            Carrier::Standard => Ok(response.with(REPLY, 501)),
            Carrier::Dial => Ok(response),
            Carrier::StatusOnly => Err(self.error()),
        }
    }

    /// Nothing has been stored. There is no ETag, because clients take 200 with an ETag for success.
    pub fn refuse_upload(&self) -> Result<Response> {
        match self.carrier {
            Carrier::Standard => Ok(Response::ok().with(DECLINE_REASON, &self.reason).with(REPLY, 501)),
            Carrier::Dial | Carrier::StatusOnly => Err(self.error()),
        }
    }
}
