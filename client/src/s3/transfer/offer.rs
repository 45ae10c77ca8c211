//! Sending a request with a token in place of a body, so that the server moves the payload by itself.
//!
//! Invariants:
//! - When an offer ends, the server is done with its window: the server has answered, or the key has been revoked.
//! - A download counts as moved only if its digest, where the server has sent one, is that of the window.

use kantele_token::receipt::{self, Receipt, Scope};
use kantele_token::{self as token, Peer};

use crate::s3::error::Error;
use crate::s3::http::{S3Request, S3Response, with_retries};
use crate::s3::limits::to_usize;
use crate::s3::memory::{Span, WindowOffer};
use crate::s3::transport::PayloadRoute;

const NOT_ARRIVED: &str = "the bytes that the server sent by RDMA did not arrive; compare the MTUs of both ends";
/// The status with which a server says that it cannot serve a token.
const NOT_IMPLEMENTED: u16 = 501;
/// GPU memory is hashed through a copy of this size.
const GPU_SLICE_BYTES: usize = 1 << 20;

/// What has become of a request's payload.
pub enum Delivery<'a> {
    /// The server has moved `bytes` to or from the window.
    ByWindow { response: S3Response<'a>, bytes: usize },
    /// The payload has not moved, and must go in an HTTP body.
    NeedsBody {
        /// Why the chosen transport is not used. `None` if HTTP is the chosen one, or the payload is empty.
        fallback_reason: Option<String>,
        /// The answer of a server that has ignored the token. For a download, its body may hold the data.
        response: Option<S3Response<'a>>,
    },
}

impl Delivery<'_> {
    fn needs_body(fallback_reason: Option<String>) -> Self {
        Self::NeedsBody {
            fallback_reason,
            response: None,
        }
    }
}

/// The outcome of sending one token once.
enum Attempt<'a> {
    Moved {
        response: S3Response<'a>,
        bytes: usize,
    },
    /// No token could be made, or the server has not used it.
    Declined {
        reason: String,
        response: Option<S3Response<'a>>,
    },
    /// The server has confirmed a download that is not in the window.
    NotArrived,
}

impl Attempt<'_> {
    fn declined(reason: String) -> Self {
        Self::Declined { reason, response: None }
    }
}

/// Sends `request` with a token for `window`, if the client's route has tokens.
///
/// For a download, `check` says how much of the window is compared with the server's digest. A decline is an error if
/// the config forbids a fallback.
pub fn offer_window<'a>(window: &Span<'a>, request: &S3Request, check: Option<Scope>) -> Result<Delivery<'a>, Error> {
    let link = window.link();
    if let PayloadRoute::Http { fallback_reason } = &link.route {
        return Ok(Delivery::needs_body(fallback_reason.clone()));
    }
    if window.is_empty() {
        return Ok(Delivery::needs_body(None));
    }
    let allows_fallback = link.config.allows_fallback;
    let outcome = with_retries(|| match attempt(window, request, check)? {
        // A new session may cure a decline. Bytes that did not arrive get no second attempt: they are to be reported.
        Attempt::Declined { .. } if link.route.has_sessions() => attempt(window, request, check),
        first => Ok(first),
    });
    let (reason, response) = match outcome {
        Ok(Attempt::Moved { response, bytes }) => return Ok(Delivery::ByWindow { response, bytes }),
        Ok(Attempt::Declined { reason, response }) => (reason, response),
        Ok(Attempt::NotArrived) => (NOT_ARRIVED.into(), None),
        Err(Error::Service { code, message, .. }) if allows_fallback && code == "RDMATransferFailed" => (message, None),
        Err(error) => return Err(error),
    };
    if !allows_fallback {
        return Err(Error::Declined(reason));
    }
    Ok(Delivery::NeedsBody {
        fallback_reason: Some(reason),
        response,
    })
}

/// Makes a token, sends it once, and leaves the server with no way to use it afterwards.
fn attempt<'a>(window: &Span<'a>, request: &S3Request, check: Option<Scope>) -> Result<Attempt<'a>, Error> {
    let offer = match window.offer() {
        Ok(offer) => offer,
        Err(error) if error.is_transient() => return Err(error),
        Err(error) => return Ok(Attempt::declined(error.to_string())),
    };
    let request = request
        .clone()
        .header(offer.token.header(), offer.token)
        .optional_header(receipt::REQUEST_HEADER, check.map(Scope::name));

    let outcome = match window.link().http.send_once(&request, &[]) {
        Ok(response) => judge_answer(window, response, offer.token.peer, check)?,
        Err(Error::Service { status, message, .. }) if status == NOT_IMPLEMENTED => Attempt::declined(message),
        Err(error) => {
            if error.leaves_request_running() {
                window.revoke(offer.generation);
            }
            return Err(error);
        }
    };
    match outcome {
        Attempt::Moved { .. } => keep_session(&window.link().route, offer),
        Attempt::Declined { .. } => end_sessions(window, offer),
        Attempt::NotArrived => {
            // Whatever is still under way must not land later.
            window.revoke(offer.generation);
            end_sessions(window, offer);
        }
    }
    Ok(outcome)
}

/// Tells what an answer with a status of success means for the window.
fn judge_answer<'a>(
    window: &Span<'_>,
    response: S3Response<'a>,
    peer: Peer,
    check: Option<Scope>,
) -> Result<Attempt<'a>, Error> {
    let Some(bytes) = confirmed_bytes(&response, peer, window.len()) else {
        let reason = response.header(token::DECLINE_REASON);
        return Ok(Attempt::Declined {
            reason: reason.unwrap_or("the server declined the token").into(),
            response: Some(response),
        });
    };
    if let Some(scope) = check
        && let Some(sent_digest) = response.header(receipt::RESPONSE_HEADER)
        && digest(window, scope, bytes.min(window.len()))? != sent_digest
    {
        return Ok(Attempt::NotArrived);
    }
    Ok(Attempt::Moved { response, bytes })
}

/// The number of bytes that the server says it has moved by the token, or `None` if it has not used the token.
fn confirmed_bytes(response: &S3Response<'_>, peer: Peer, window_bytes: usize) -> Option<usize> {
    let is_success = |status: &str| status.starts_with('2');
    if let Peer::Dial(_) = peer {
        // hipobj-rc-v3 answers with STATUS:COUNT, and the count is in hex.
        let (status, count) = response.header(token::DIAL_REPLY)?.split_once(':')?;
        if !is_success(status) {
            return None;
        }
        return usize::from_str_radix(count, 16).ok();
    }
    if !is_success(response.header(token::REPLY)?) {
        return None;
    }
    match response.header(token::BYTES_MOVED) {
        Some(count) => count.parse().ok(),
        None => Some(window_bytes),
    }
}

/// The digest of the window's first `bytes`, as they are in memory now.
fn digest(window: &Span<'_>, scope: Scope, bytes: usize) -> Result<String, Error> {
    let mut receipt = Receipt::new(scope, bytes as u64);
    if let Some(on_host) = window.on_host() {
        receipt.add(0, on_host);
        return Ok(receipt.finish());
    }
    let mut copy = Vec::new();
    for hashed in scope.spans(bytes as u64) {
        for offset in hashed.clone().step_by(GPU_SLICE_BYTES) {
            let bytes_left = to_usize(hashed.end - offset);
            copy.resize(bytes_left.min(GPU_SLICE_BYTES), 0);
            window.read(to_usize(offset), &mut copy)?;
            receipt.add(offset, &copy);
        }
    }
    Ok(receipt.finish())
}

/// Keeps the pairing of a confirmed offer for the next request.
fn keep_session(route: &PayloadRoute, offer: WindowOffer) {
    if let Some(pairing) = offer.pairing {
        let idle = route.shim_pairings().expect("only the shim's dialect has pairings");
        idle.give_back(pairing);
    }
}

/// Ends the session of a declined offer, and the idle ones too: a server that has restarted has forgotten them all.
fn end_sessions(window: &Span<'_>, offer: WindowOffer) {
    let link = window.link();
    if let Some(pairing) = offer.pairing {
        pairing.disconnect(&link.http);
    }
    if let Some(idle) = link.route.shim_pairings() {
        idle.forget_all();
    }
    if let PayloadRoute::Shm { .. } = link.route {
        window.revoke(offer.generation);
    }
}
