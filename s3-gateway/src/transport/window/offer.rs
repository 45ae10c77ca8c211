//! A request's offer to move its payload through a window.

use std::fmt::Display;

use http::Method;
use kantele_rdma::{Caller, Refusal};
use kantele_runtime::Device;
use kantele_token::{Token, TokenError};

use super::carrier::Carrier;
use super::decline::{Declined, Failure};
use super::errors::{malformed, unsupported};
use super::moved::{AGENT_HEADER, CUOBJECT_AGENT, Direction, Moved};
use crate::context::Context;
use crate::protocol::error::{Code, Result};
use crate::protocol::request::Request;
use crate::transport::body::Expected;

pub struct Offer {
    carrier: Carrier,
    names_agent: bool,
    /// `None` for a token of a scheme that this target does not know. It is declined when the payload is to move.
    token: Option<Token>,
}

impl Offer {
    /// The offer of a GetObject, a PutObject or an UploadPart, whose body announces `body_bytes`.
    ///
    /// An upload that announces no length counts as having a body. If none comes, see [`refuse_foreign_token`].
    ///
    /// [`refuse_foreign_token`]: super::refuse_foreign_token
    pub fn of(request: &Request, body_bytes: Option<u64>) -> Result<Option<Self>> {
        let is_upload = request.method == Method::PUT;
        let has_body = match body_bytes {
            Some(length) => length > 0,
            None => is_upload,
        };
        let Some((carrier, text)) = Carrier::find(request, has_body)? else {
            return Ok(None);
        };
        // A decline is a 200, which a client that did not mean to offer RDMA would take for "stored".
        if is_upload && has_body {
            return Code::InvalidRequest.fail("An upload with an RDMA token must have a Content-Length of 0");
        }
        if is_upload && text.is_empty() {
            return Code::InvalidRDMAToken.fail("The RDMA token is empty");
        }
        let token = match carrier.parse_token(text) {
            Ok(token) => Some(token),
            Err(TokenError::UnknownScheme) => None,
            Err(error @ TokenError::HipObjectV1) => return Err(unsupported(error)),
            Err(error @ TokenError::Malformed) => return Err(malformed(error)),
        };
        Ok(Some(Self {
            carrier,
            names_agent: request.header_is(AGENT_HEADER, CUOBJECT_AGENT),
            token,
        }))
    }

    /// Those of an upload's digests that describe the window. NIXL's SDK adds one of the empty HTTP body.
    pub fn digests_of_window(&self, expected: Expected) -> Expected {
        match self.carrier {
            Carrier::StatusOnly => expected.without_those_of_no_bytes(),
            Carrier::Standard | Carrier::Dial => expected,
        }
    }

    pub(super) fn token(&self) -> Result<Token, Declined> {
        self.token
            .ok_or_else(|| self.decline("unknown_scheme", TokenError::UnknownScheme))
    }

    /// Whether the client fetches the rest of a range that is longer than its window. cuObject's clients do, and the
    /// others would not notice that bytes are missing.
    pub(super) fn takes_partial_range(&self) -> bool {
        self.carrier == Carrier::Standard
    }

    pub(super) fn decline(&self, code: &'static str, sentence: impl Display) -> Declined {
        Declined::new(self.carrier, code, sentence)
    }

    pub(super) fn carrier(&self) -> Carrier {
        self.carrier
    }

    /// Describes a transfer through this offer's window that has finished.
    pub(super) fn moved(&self, token: Token, direction: Direction, bytes: u64) -> Moved {
        Moved {
            carrier: self.carrier,
            names_agent: self.names_agent,
            transport: token.peer.transport(),
            direction,
            bytes,
            receipt: None,
        }
    }
}

/// What it means for a request that the engine does not begin its transfer.
pub fn failure_of(carrier: Carrier, refusal: Refusal) -> Failure {
    match refusal {
        Refusal::Failed(error @ kantele_rdma::Error::OutsideGrant) => {
            Failure::Error(Code::InvalidRDMAToken.because(error.to_string()))
        }
        Refusal::Failed(error) => Failure::Error(error.into()),
        refusal => Failure::Declined(Declined::new(carrier, refusal.code(), refusal)),
    }
}

/// Who made a request, by which the engine decides whether its token may be used.
pub fn caller<'a, D: Device>(context: &'a Context<'_, D>) -> Caller<'a> {
    Caller {
        http_peer: context.address,
        access_key: &context.user.config.access_key,
    }
}
