//! Where the payload of a download goes.

use std::ops::Range;

use http::header::CONTENT_LENGTH;
use kantele_runtime::Device;
use kantele_store::Object;

use super::body::stream_content;
use super::window::{self, Declined, Failure, Moved, Offer, Wanted};
use crate::context::Context;
use crate::http::{Response, ResponseBody};
use crate::protocol::error::Result;
use crate::protocol::request::Request;

/// The way by which a download's payload is to go.
pub enum Sink {
    Body,
    Window(Offer),
}

/// A payload that has been sent, or that is ready to be sent with the response.
pub enum Delivery {
    /// The payload is in the client's window.
    Window(Moved),
    /// The payload goes in the response's body. If the client offered a window, `declined` says why that is unused.
    Body {
        body: ResponseBody,
        declined: Option<Declined>,
    },
}

impl Sink {
    /// Reads from a request's head where its payload is to go. `body_bytes` is the length that its body announces.
    pub fn negotiate(request: &Request, body_bytes: Option<u64>) -> Result<Self> {
        match Offer::of(request, body_bytes)? {
            Some(offer) => Ok(Self::Window(offer)),
            None => Ok(Self::Body),
        }
    }

    /// Sends a range of the object, or all of it if there is no range.
    ///
    /// If the window is declined, the payload goes in the body, provided that the client would notice that.
    pub async fn send<D: Device>(
        self,
        context: &Context<'_, D>,
        object: Object,
        range: Option<Range<u64>>,
    ) -> Result<Delivery, Failure> {
        let wanted = Wanted {
            is_ranged: range.is_some(),
            range: range.unwrap_or(0..object.content.bytes()),
        };
        let declined = match self {
            Self::Body => None,
            Self::Window(offer) => match window::send(context, &offer, &object, &wanted).await {
                Ok(moved) => return Ok(Delivery::Window(moved)),
                Err(Failure::Declined(declined)) if declined.allows_body() => Some(declined),
                Err(failure) => return Err(failure),
            },
        };
        let body = stream_content(context, object, wanted.range).await?;
        Ok(Delivery::Body { body, declined })
    }
}

impl Delivery {
    pub fn is_in_body(&self) -> bool {
        matches!(self, Self::Body { .. })
    }

    /// Gives the response its body and its length, and tells the client where the payload is.
    pub fn add_to<D: Device>(self, context: &Context<'_, D>, mut response: Response) -> Response {
        match self {
            Self::Window(moved) => moved.confirm(context, response),
            Self::Body { body, declined } => {
                if let Some(declined) = declined {
                    response = declined.mark_fallback(context.window_use, response);
                }
                response.with_value(CONTENT_LENGTH, body.bytes().into()).with_body(body)
            }
        }
    }
}
