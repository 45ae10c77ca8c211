//! Responses, and their bodies.
//!
//! Invariants:
//! - A body's length is known before its first byte, and its pieces add up to exactly that, unless it is cut short.

use std::fmt::{Display, Write};
use std::ops::Range;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use futures_util::stream::{LocalBoxStream, Stream, StreamExt};
use http::{HeaderName, HeaderValue, StatusCode};
use hyper::body::{Frame, SizeHint};
use kantele_runtime::Buffer;

use crate::budget::{Budget, Charge, OverBudget};

/// Room for this many headers is made at once.
const HEADERS_USUAL: usize = 12;
/// Room for this much is made at once in a header's value. An ETag or a date fits.
const HEADER_VALUE_BYTES_USUAL: usize = 40;
/// A connection's own charge covers a text up to this size.
const TEXT_BYTES_COVERED: usize = 64 << 10;

/// Some bytes of a body, in memory that is let go when they have been sent.
pub enum BodyPiece {
    Heap {
        bytes: Vec<u8>,
        sent: usize,
        /// Keeps the bytes counted against the budget, where the connection's own charge does not cover it.
        charge: Option<Charge>,
    },
    /// Bytes that go to the socket straight from an I/O buffer.
    Io { buffer: Buffer, unsent: Range<usize> },
    /// Bytes of another server's answer, in the buffer of the connection to that server.
    Relayed(Bytes),
}

impl BodyPiece {
    pub fn text(text: String, charge: Option<Charge>) -> Self {
        Self::heap(text.into_bytes(), charge)
    }

    pub fn heap(bytes: Vec<u8>, charge: Option<Charge>) -> Self {
        Self::Heap { bytes, sent: 0, charge }
    }
}

impl Buf for BodyPiece {
    fn remaining(&self) -> usize {
        self.chunk().len()
    }

    fn chunk(&self) -> &[u8] {
        match self {
            Self::Heap { bytes, sent, .. } => &bytes[*sent..],
            Self::Io { buffer, unsent } => &buffer[unsent.clone()],
            Self::Relayed(bytes) => bytes,
        }
    }

    fn advance(&mut self, count: usize) {
        match self {
            Self::Heap { sent, .. } => *sent += count,
            Self::Io { unsent, .. } => unsent.start += count,
            Self::Relayed(bytes) => bytes.advance(count),
        }
    }
}

/// The rest of a body cannot be had. The head has been sent, so closing the connection is the only way to say so.
#[derive(Debug, thiserror::Error)]
#[error("the body was cut short")]
pub struct CutShort;

#[derive(Default)]
pub struct ResponseBody {
    remaining: u64,
    /// Most bodies are this one piece, and need no stream.
    first: Option<BodyPiece>,
    rest: Option<LocalBoxStream<'static, Result<BodyPiece, CutShort>>>,
}

impl ResponseBody {
    /// A body of one piece.
    pub fn whole(piece: BodyPiece) -> Self {
        Self {
            remaining: piece.remaining() as u64,
            first: Some(piece),
            rest: None,
        }
    }

    /// A body of `bytes` in all. The pieces behind the first are made as the client takes them.
    pub fn streamed(
        bytes: u64,
        first: BodyPiece,
        rest: impl Stream<Item = Result<BodyPiece, CutShort>> + 'static,
    ) -> Self {
        Self {
            remaining: bytes,
            first: Some(first),
            rest: Some(rest.boxed_local()),
        }
    }

    /// How many bytes have not been handed to hyper yet.
    pub fn bytes(&self) -> u64 {
        self.remaining
    }

    fn poll_piece(&mut self, context: &mut Context<'_>) -> Poll<Option<Result<BodyPiece, CutShort>>> {
        if let Some(first) = self.first.take() {
            return Poll::Ready(Some(Ok(first)));
        }
        match &mut self.rest {
            Some(rest) => rest.poll_next_unpin(context),
            None => Poll::Ready(None),
        }
    }
}

impl hyper::body::Body for ResponseBody {
    type Data = BodyPiece;
    type Error = CutShort;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<BodyPiece>, CutShort>>> {
        let Some(piece) = ready!(self.poll_piece(context)?) else {
            debug_assert_eq!(self.remaining, 0);
            return Poll::Ready(None);
        };
        self.remaining -= piece.remaining() as u64;
        Poll::Ready(Some(Ok(Frame::data(piece))))
    }

    fn is_end_stream(&self) -> bool {
        self.remaining == 0
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.remaining)
    }
}

pub struct Response(http::Response<ResponseBody>);

impl Response {
    pub fn new(status: StatusCode) -> Self {
        let mut response = http::Response::new(ResponseBody::default());
        response.headers_mut().reserve(HEADERS_USUAL);
        *response.status_mut() = status;
        Self(response)
    }

    /// Another server's answer, as it came.
    pub fn relayed(head: http::response::Parts, body: ResponseBody) -> Self {
        Self(http::Response::from_parts(head, body))
    }

    pub fn ok() -> Self {
        Self::new(StatusCode::OK)
    }

    pub fn no_content() -> Self {
        Self::new(StatusCode::NO_CONTENT)
    }

    pub fn status(&self) -> StatusCode {
        self.0.status()
    }

    pub fn header_text(&self, name: &str) -> Option<&str> {
        self.0.headers().get(name)?.to_str().ok()
    }

    pub fn body_bytes(&self) -> u64 {
        self.0.body().bytes()
    }

    /// Sets a header to a value of our own making. A client's value goes through [`Response::set_header`].
    pub fn with(self, name: &'static str, value: impl Display) -> Self {
        let mut text = String::with_capacity(HEADER_VALUE_BYTES_USUAL);
        write!(text, "{value}").expect("a string takes anything");
        let value = HeaderValue::try_from(text).expect("our own values have no control characters");
        self.with_value(HeaderName::from_static(name), value)
    }

    /// As [`Response::with`], at less cost, for the headers that most responses have.
    pub fn with_text(self, name: HeaderName, text: &str) -> Self {
        let value = HeaderValue::from_str(text).expect("our own values have no control characters");
        self.with_value(name, value)
    }

    pub fn with_value(mut self, name: HeaderName, value: HeaderValue) -> Self {
        self.set_header(name, value);
        self
    }

    pub fn with_optional(self, name: &'static str, value: Option<impl Display>) -> Self {
        match value {
            Some(value) => self.with(name, value),
            None => self,
        }
    }

    pub fn set_header(&mut self, name: HeaderName, value: HeaderValue) {
        self.0.headers_mut().insert(name, value);
    }

    pub fn with_body(mut self, body: ResponseBody) -> Self {
        *self.0.body_mut() = body;
        self
    }

    /// Keeps a value for as long as pieces of the body are still to be made.
    pub fn holding<T: 'static>(mut self, value: T) -> Self {
        let rest = &mut self.0.body_mut().rest;
        if let Some(pieces) = rest.take() {
            let keep = move |_: &_| {
                let _kept = &value;
            };
            *rest = Some(pieces.inspect(keep).boxed_local());
        }
        self
    }

    /// Charges for the body's first piece if it is a long text, as one that echoes a request's parameters can be.
    pub fn charge_long_text(&mut self, budget: &Arc<Budget>) -> Result<(), OverBudget> {
        if let Some(BodyPiece::Heap { bytes, charge, .. }) = &mut self.0.body_mut().first
            && charge.is_none()
            && bytes.len() > TEXT_BYTES_COVERED
        {
            *charge = Some(budget.charge_backlog(bytes.capacity())?);
        }
        Ok(())
    }

    pub(super) fn into_inner(self) -> http::Response<ResponseBody> {
        self.0
    }
}
