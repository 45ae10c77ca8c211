//! Sending a request with tokens in place of a body, so that the server moves the payload by itself.
//!
//! Invariants:
//! - When an exchange ends, the server is done with its windows: the server has answered, or the keys have been revoked.
//!   Otherwise the memory is in doubt, and the call fails.

use crate::s3::control;
use crate::s3::error::Error;
use crate::s3::http::{S3Response, with_retries};
use crate::s3::memory::{Span, WindowOffer};
use crate::s3::transport::{PayloadRoute, ServerLink};

const NOT_ARRIVED: &str = "the bytes that the server sent by RDMA did not arrive; compare the MTUs of both ends";
/// The status with which a server says that it cannot serve a token.
const NOT_IMPLEMENTED: u16 = 501;

/// What has become of a request's payload.
#[expect(clippy::large_enum_variant, reason = "a plain request's `T` holds a response too")]
pub enum Delivery<'a, T> {
    /// The server has moved it to or from the windows.
    ByWindow(T),
    /// The payload has not moved, and must go in an HTTP body.
    NeedsBody {
        /// Why the chosen transport is not used. `None` if HTTP is the chosen one, or the payload is empty.
        fallback_reason: Option<String>,
        /// The answer of a server that has ignored the token. For a download, its body may hold the data.
        response: Option<S3Response<'a>>,
    },
}

impl<T> Delivery<'_, T> {
    fn needs_body(fallback_reason: Option<String>) -> Self {
        Self::NeedsBody {
            fallback_reason,
            response: None,
        }
    }
}

/// The outcome of sending tokens once.
pub enum Attempt<'a, T> {
    Moved(T),
    /// No token could be made, or the server has not used it.
    Declined {
        reason: String,
        response: Option<S3Response<'a>>,
    },
    /// The server has confirmed a download that is not in the window.
    NotArrived,
    /// The request has failed, and the server may still write to its windows. So no other request may fill them.
    Stalled(Error),
}

impl<T> Attempt<'_, T> {
    fn declined(reason: String) -> Self {
        Self::Declined { reason, response: None }
    }
}

/// Has `send` send a request with an offer of each window, if the client's route has tokens.
///
/// The windows are of different memories, and none is empty. A decline is an error if the config forbids a fallback.
pub fn exchange<'a, T>(
    link: &ServerLink,
    windows: &[&Span<'_>],
    send: impl Fn(&[WindowOffer]) -> Result<Attempt<'a, T>, Error>,
) -> Result<Delivery<'a, T>, Error> {
    if let PayloadRoute::Http { fallback_reason } = &link.route {
        return match fallback_reason {
            Some(reason) if !link.config.allows_fallback => Err(Error::Declined(reason.clone())),
            _ => Ok(Delivery::needs_body(fallback_reason.clone())),
        };
    }
    if windows.is_empty() {
        return Ok(Delivery::needs_body(None));
    }
    let allows_fallback = link.config.allows_fallback;
    let outcome = with_retries(|| match attempt(link, windows, &send)? {
        // A new session may cure a decline. Bytes that did not arrive get no second attempt: they are to be reported.
        Attempt::Declined { .. } if link.route.has_sessions() => attempt(link, windows, &send),
        first => Ok(first),
    });
    let (reason, response) = match outcome {
        Ok(Attempt::Moved(moved)) => return Ok(Delivery::ByWindow(moved)),
        Ok(Attempt::Declined { reason, response }) => (reason, response),
        Ok(Attempt::NotArrived) => (NOT_ARRIVED.into(), None),
        Ok(Attempt::Stalled(error)) => return Err(control::check().err().unwrap_or(error)),
        Err(Error::Service { code, message, .. }) if allows_fallback && code == "RDMATransferFailed" => (message, None),
        Err(error) => return Err(error),
    };
    control::check()?;
    check_pools(windows)?;
    if !allows_fallback {
        return Err(Error::Declined(reason));
    }
    Ok(Delivery::NeedsBody {
        fallback_reason: Some(reason),
        response,
    })
}

fn check_pools(windows: &[&Span<'_>]) -> Result<(), Error> {
    windows.iter().try_for_each(|window| window.memory().check_is_whole())
}

/// Makes the tokens, sends them once, and leaves the server with no way to use them afterwards.
fn attempt<'a, T>(
    link: &ServerLink,
    windows: &[&Span<'_>],
    send: impl Fn(&[WindowOffer]) -> Result<Attempt<'a, T>, Error>,
) -> Result<Attempt<'a, T>, Error> {
    check_pools(windows)?;
    let offers = match windows
        .iter()
        .map(|window| window.offer())
        .collect::<Result<Vec<_>, _>>()
    {
        Ok(offers) => offers,
        Err(error) if error.is_transient() => return Err(error),
        Err(error) => return Ok(Attempt::declined(error.to_string())),
    };
    let outcome = match send(&offers) {
        Ok(outcome) => outcome,
        Err(Error::Service { status, message, .. }) if status == NOT_IMPLEMENTED => Attempt::declined(message),
        // To take the key back would fail the transfers of all other shards that share it.
        Err(error) if error.is_targets_own_503() && link.http.cluster().is_some() => return Err(error),
        Err(error) if error.leaves_request_running() && !take_back(windows, &offers) => Attempt::Stalled(error),
        Err(error) => return Err(error),
    };
    match outcome {
        Attempt::Moved(_) => keep_sessions(link, offers),
        Attempt::Declined { .. } => end_sessions(link, windows, offers),
        Attempt::NotArrived => {
            // Whatever is still under way must not land later.
            take_back(windows, &offers);
            end_sessions(link, windows, offers);
        }
        Attempt::Stalled(_) => {}
    }
    Ok(outcome)
}

/// Revokes the offers of a request that may still be running. Returns whether the server is done with the windows.
fn take_back(windows: &[&Span<'_>], offers: &[WindowOffer]) -> bool {
    for (window, offer) in windows.iter().zip(offers) {
        window.revoke(offer);
    }
    let mut is_done = true;
    for (window, offer) in windows.iter().zip(offers) {
        is_done &= window.wait_until_let_go(offer);
    }
    is_done
}

/// Keeps the pairings of confirmed offers for the next request.
fn keep_sessions(link: &ServerLink, offers: Vec<WindowOffer>) {
    for pairing in offers.into_iter().filter_map(|offer| offer.pairing) {
        let idle = link.route.shim_pairings();
        idle.expect("only the shim's dialect has pairings").give_back(pairing);
    }
}

/// Ends the sessions of declined offers, and the idle ones too: a server that has restarted has forgotten them all.
fn end_sessions(link: &ServerLink, windows: &[&Span<'_>], offers: Vec<WindowOffer>) {
    for (window, offer) in windows.iter().zip(offers) {
        if let PayloadRoute::Shm { .. } = link.route {
            window.revoke(&offer);
        }
        if let Some(pairing) = offer.pairing {
            pairing.disconnect(&link.http);
        }
    }
    if let Some(idle) = link.route.shim_pairings() {
        idle.forget_all();
    }
}
