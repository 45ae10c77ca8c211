//! Sending a plain request with a token for its one window.
//!
//! Invariants:
//! - A download counts as moved only if its digest, where the server has sent one, is that of the window.

use kantele_token::receipt::{self, Scope};
use kantele_token::{self as token, Peer};

use super::digest::digest;
use super::tokens::{Attempt, Delivery, exchange};
use crate::s3::error::Error;
use crate::s3::http::{S3Request, S3Response};
use crate::s3::memory::Span;

/// The server's word that it has moved `bytes` to or from the window.
pub struct Moved<'a> {
    pub response: S3Response<'a>,
    pub bytes: usize,
}

/// Sends `request` with a token for `window`, if the client's route has tokens.
///
/// For a download, `check` says how much of the window is compared with the server's digest.
pub fn offer_window<'a>(
    window: &Span<'a>,
    request: &S3Request,
    check: Option<Scope>,
) -> Result<Delivery<'a, Moved<'a>>, Error> {
    let link = window.link();
    let windows: &[_] = if window.is_empty() { &[] } else { &[window] };
    exchange(link, windows, |offers| {
        let token = offers[0].token;
        let request = request
            .clone()
            .header(token.header(), token)
            .optional_header(receipt::REQUEST_HEADER, check.map(Scope::name));
        judge_answer(window, link.http.send_once(&request, &[])?, token.peer, check)
    })
}

/// Tells what an answer with a status of success means for the window.
fn judge_answer<'a>(
    window: &Span<'_>,
    response: S3Response<'a>,
    peer: Peer,
    check: Option<Scope>,
) -> Result<Attempt<'a, Moved<'a>>, Error> {
    let Some(bytes) = confirmed_bytes(&response, peer, window.len()) else {
        let reason = response.header(token::DECLINE_REASON);
        return Ok(Attempt::Declined {
            reason: reason.unwrap_or("the server declined the token").into(),
            response: Some(response),
        });
    };
    if let Some(scope) = check
        && let Some(sent_digest) = response.header(receipt::RESPONSE_HEADER)
        && digest(&[window], scope, bytes.min(window.len()) as u64)? != sent_digest
    {
        return Ok(Attempt::NotArrived);
    }
    Ok(Attempt::Moved(Moved { response, bytes }))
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
