//! Declining a window, in the way that the client's dialect understands.

use std::cell::Cell;
use std::fmt::Display;

use kantele_token::{DECLINE_REASON, REPLY};

use super::carrier::Carrier;
use crate::http::Response;
use crate::protocol::error::{Code, Result, S3Error};
use crate::stats::WindowUse;

/// The value of `x-amz-rdma-reply` that means "declined".
const DECLINED_REPLY: u16 = 501;

/// Why a request did not get what it asked for.
pub enum Failure {
    Error(S3Error),
    /// The window cannot be used. No byte has moved, and the client may try again without a token.
    Declined(Declined),
    /// Another target may still be moving the payload. An answer would tell the client that its window is left alone.
    Unanswerable(S3Error),
}

impl From<S3Error> for Failure {
    fn from(error: S3Error) -> Self {
        Self::Error(error)
    }
}

impl From<kantele_store::Error> for Failure {
    fn from(error: kantele_store::Error) -> Self {
        Self::Error(error.into())
    }
}

impl From<Declined> for Failure {
    fn from(declined: Declined) -> Self {
        Self::Declined(declined)
    }
}

#[derive(Clone)]
pub struct Declined {
    carrier: Carrier,
    /// The name of the reason, by which declines are counted.
    code: &'static str,
    /// What the client is told: the code, a colon, and a sentence.
    reason: String,
}

impl Declined {
    pub(super) fn new(carrier: Carrier, code: &'static str, sentence: impl Display) -> Self {
        Self {
            carrier,
            code,
            reason: format!("{code}: {sentence}"),
        }
    }

    /// Whether the client would notice that a download came in the response's body, and not in its window.
    pub fn allows_body(&self) -> bool {
        self.carrier != Carrier::StatusOnly
    }

    /// Marks the response to a download that carries the payload in its body.
    pub fn mark_fallback(self, window_use: &Cell<WindowUse>, response: Response) -> Response {
        debug_assert!(self.allows_body());
        window_use.set(WindowUse::Declined(self.code));
        let response = response.with(DECLINE_REASON, &self.reason);
        match self.carrier {
            Carrier::Standard => response.with(REPLY, DECLINED_REPLY),
            Carrier::Dial | Carrier::StatusOnly => response,
        }
    }

    /// Answers a request that ends with the decline. An upload has stored nothing.
    pub fn answer(self, window_use: &Cell<WindowUse>) -> Result<Response> {
        window_use.set(WindowUse::Declined(self.code));
        match self.carrier {
            // There is no ETag, because clients take 200 with an ETag for success.
            Carrier::Standard => {
                let response = Response::ok().with(DECLINE_REASON, &self.reason);
                Ok(response.with(REPLY, DECLINED_REPLY))
            }
            Carrier::Dial | Carrier::StatusOnly => {
                let error = Code::NotImplemented.because(self.reason.clone());
                Err(error.with_header(DECLINE_REASON, &self.reason))
            }
        }
    }
}
