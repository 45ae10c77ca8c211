//! Finding the header that carries a request's token.

use http::HeaderName;
use kantele_token::{DIAL_HEADER, HEADER, Token, TokenError};

use super::errors::unsupported;
use crate::protocol::error::{Code, Result};
use crate::protocol::request::{Request, STATUS_ONLY_HEADER};

/// How the headers of Scality's and of versitygw's clients start.
const FOREIGN_PREFIXES: [&str; 2] = ["x-scal-rdma", "x-cuobj-"];

/// The header that a token came in, which decides what answers its client understands.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Carrier {
    /// The header of cuObject, the shim and shared memory. Their clients read `x-amz-rdma-reply`.
    Standard,
    /// The header of hipobj-rc-v3.
    Dial,
    /// The header of NIXL, which takes every HTTP success for a transfer, and reads no header.
    StatusOnly,
}

impl Carrier {
    /// The signature covers each of these headers, or the request has been refused.
    const HEADERS: [(&str, Self); 3] = [
        (HEADER, Self::Standard),
        (DIAL_HEADER, Self::Dial),
        (STATUS_ONLY_HEADER, Self::StatusOnly),
    ];

    /// The request's token as text, if it has one. A token in a header that is not served is an error.
    pub fn find(request: &Request, has_body: bool) -> Result<Option<(Self, &str)>> {
        let mut found = None;
        for (name, carrier) in Self::HEADERS {
            let Some(text) = request.header(name) else { continue };
            if found.is_some() {
                return Code::InvalidRDMAToken.fail("A request may have one RDMA token");
            }
            found = Some((carrier, text));
        }
        if found.is_none() {
            refuse_foreign_token(request, has_body)?;
        }
        Ok(found)
    }

    pub fn parse_token(self, text: &str) -> Result<Token, TokenError> {
        match self {
            Self::Dial => Token::parse_dial(text),
            Self::Standard | Self::StatusOnly => Token::parse(text),
        }
    }
}

/// Refuses a request whose token is in a header that is not served.
///
/// Its client would take a plain answer for a transfer: an upload would empty the object, and a download would leave
/// the window as it was.
pub fn refuse_foreign_token(request: &Request, has_body: bool) -> Result<()> {
    for name in request.headers.keys().map(HeaderName::as_str) {
        let is_known_vendor = FOREIGN_PREFIXES.iter().any(|prefix| name.starts_with(prefix));
        // Beside a body, a header such as `x-amz-meta-rdma-token` is a user's own text.
        let is_unknown_vendor = !has_body && name.contains("rdma") && holds_token(request, name);
        if is_known_vendor || is_unknown_vendor {
            return Err(unsupported(format_args!("RDMA by {name} is not supported")));
        }
    }
    Ok(())
}

fn holds_token(request: &Request, header: &str) -> bool {
    let text = request.header(header).unwrap_or_default();
    Token::parse(text).is_ok() || Token::parse_dial(text).is_ok()
}
