//! Finding the header that carries a request's token.

use kantele_rdma::token::{self, Token};

use super::unsupported;
use crate::protocol::error::{Code, Result};
use crate::protocol::request::Request;

/// Where NIXL's ObjectScale engine puts cuObject's token.
pub const STATUS_ONLY_HEADER: &str = "x-rdma-info";
/// How the headers of Scality's and of versitygw's clients start.
const FOREIGN_PREFIXES: [&str; 2] = ["x-scal-rdma", "x-cuobj-"];

/// The header that a token came in, which decides what answers its client understands.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Carrier {
    /// cuObject, the shim and shared memory. Their clients read `x-amz-rdma-reply`.
    Standard,
    /// hipobj-rc-v3.
    Dial,
    /// NIXL, which takes every HTTP success for a transfer, and reads no header.
    StatusOnly,
}

impl Carrier {
    /// The signature covers each of these headers, or the request has been refused.
    const HEADERS: [(&str, Self); 3] = [
        (token::HEADER, Self::Standard),
        (token::DIAL_HEADER, Self::Dial),
        (STATUS_ONLY_HEADER, Self::StatusOnly),
    ];

    /// The request's token as text, if it has one. A token in a header that is not served is an error.
    pub fn find(request: &Request, has_body: bool) -> Result<Option<(Self, &str)>> {
        let mut found = Self::HEADERS
            .into_iter()
            .filter_map(|(name, carrier)| Some((carrier, request.header(name)?)));
        match (found.next(), found.next()) {
            (Some(_), Some(_)) => Code::InvalidRDMAToken.fail("A request may have one RDMA token"),
            (Some(token), None) => Ok(Some(token)),
            (None, _) => refuse_foreign_token(request, has_body).map(|()| None),
        }
    }
}

/// The client of a header that is not served would take a plain answer for a transfer: an upload would empty the
/// object, and a download would leave the window as it was.
pub fn refuse_foreign_token(request: &Request, has_body: bool) -> Result<()> {
    match foreign_header(request, has_body) {
        Some(name) => Err(unsupported(format_args!("RDMA by {name} is not supported"))),
        None => Ok(()),
    }
}

/// A header of a vendor whom we know, or any other that is named after RDMA and holds a token.
fn foreign_header(request: &Request, has_body: bool) -> Option<&str> {
    let holds_token = |name: &str| {
        let text = request.header(name).unwrap_or_default();
        Token::parse(text).is_ok() || Token::parse_dial(text).is_ok()
    };
    request.headers.keys().map(http::HeaderName::as_str).find(|name| {
        let is_known = FOREIGN_PREFIXES.iter().any(|prefix| name.starts_with(prefix));
        // Beside a body, a header such as `x-amz-meta-rdma-token` is a user's own text.
        is_known || (!has_body && name.contains("rdma") && holds_token(name))
    })
}
