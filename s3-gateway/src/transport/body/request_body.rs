//! The bytes of a request's body, without their framing, and checked against the signature.
//!
//! Invariants:
//! - No more bytes are handed out than the body announced.
//! - The end of the body is reported only after its length and its signature have been seen to match.

use std::future::poll_fn;
use std::pin::Pin;
use std::time::Duration;

use bytes::Bytes;
use hyper::body::{Body, Incoming};
use kantele_runtime::{timeout, yield_now};
use sha2::{Digest, Sha256};

use super::chunked::{Decoder, Trailer};
use crate::protocol::auth::PayloadMode;
use crate::protocol::error::{Code, Result};
use crate::protocol::request::Request;

/// Other tasks run after this much has been decoded. Hashing it takes about 200 us at worst.
const SLICE_BYTES: usize = 64 << 10;
/// A step of decoding counts as at least this much, since tiny chunks cost more than their size.
const STEP_BYTES_MIN: usize = 1024;

enum Framing {
    Plain,
    /// The signature covers the SHA-256 of the whole body.
    Hashed {
        hash: Sha256,
        signed: [u8; 32],
    },
    Chunked(Decoder),
    /// The whole body has arrived, and has passed its checks.
    Ended,
}

pub struct RequestBody<'a> {
    incoming: &'a mut Incoming,
    framing: Framing,
    /// What has been received, and not yet decoded.
    input: Bytes,
    idle_timeout: Duration,
    bytes_since_yield: usize,
    /// The length that the request announced. HTTP's chunked encoding alone announces none.
    pub length: Option<u64>,
    /// How many bytes have been decoded so far.
    pub received: u64,
    /// The body's trailer, once the body has ended.
    pub trailer: Option<Trailer>,
}

impl<'a> RequestBody<'a> {
    pub fn new(
        request: &Request,
        incoming: &'a mut Incoming,
        mode: PayloadMode,
        idle_timeout: Duration,
    ) -> Result<Self> {
        // The framing follows from the payload mode alone: not every client sets `Content-Encoding`.
        let framing = match mode {
            PayloadMode::Unsigned => Framing::Plain,
            PayloadMode::Sha256(signed) => Framing::Hashed {
                hash: Sha256::new(),
                signed,
            },
            PayloadMode::Chunked { verifier, has_trailer } => Framing::Chunked(Decoder::new(verifier, has_trailer)),
        };
        let length = match framing {
            Framing::Chunked(_) => request.header_number("x-amz-decoded-content-length")?,
            _ => incoming.size_hint().exact(),
        };
        Ok(Self {
            incoming,
            framing,
            input: Bytes::new(),
            idle_timeout,
            bytes_since_yield: 0,
            length,
            received: 0,
            trailer: None,
        })
    }

    /// The next bytes of the body, or `None` once all of it has arrived and its signature has matched.
    ///
    /// A call is safe to drop and to make again.
    pub async fn next(&mut self) -> Result<Option<Bytes>> {
        loop {
            if self.bytes_since_yield >= SLICE_BYTES {
                self.bytes_since_yield = 0;
                yield_now().await;
            }
            if matches!(self.framing, Framing::Ended) {
                return Ok(None);
            }
            if self.input.is_empty() {
                self.receive().await?;
                continue;
            }
            let Some(data) = self.decode()? else { continue };
            self.received += data.len() as u64;
            if self.length.is_some_and(|length| self.received > length) {
                return Code::IncompleteBody.fail("The body is longer than announced");
            }
            return Ok(Some(data));
        }
    }

    /// Takes from `input`. Returns `None` if that held only framing.
    fn decode(&mut self) -> Result<Option<Bytes>> {
        let input_bytes = self.input.len();
        let slice_bytes = input_bytes.min(SLICE_BYTES);
        let data = match &mut self.framing {
            Framing::Plain => Some(self.input.split_to(slice_bytes)),
            Framing::Hashed { hash, .. } => {
                hash.update(&self.input[..slice_bytes]);
                Some(self.input.split_to(slice_bytes))
            }
            Framing::Chunked(decoder) => decoder.decode(&mut self.input)?,
            Framing::Ended => unreachable!("nothing is decoded after the end"),
        };
        let taken_bytes = input_bytes - self.input.len();
        self.bytes_since_yield += taken_bytes.max(STEP_BYTES_MIN);
        Ok(data)
    }

    /// Waits for more input, or for its end.
    async fn receive(&mut self) -> Result<()> {
        let next_frame = poll_fn(|context| Pin::new(&mut *self.incoming).poll_frame(context));
        let Ok(frame) = timeout(self.idle_timeout, next_frame).await else {
            return Code::RequestTimeout.fail("Nothing of the body arrived within the idle time-out");
        };
        match frame {
            Some(Ok(frame)) => {
                // A frame without data holds HTTP's own trailers, which S3 does not use.
                self.input = frame.into_data().unwrap_or_default();
                Ok(())
            }
            Some(Err(_)) => Code::IncompleteBody
                .fail("The connection ended, or its framing is malformed, before the body was complete"),
            None => self.finish(),
        }
    }

    fn finish(&mut self) -> Result<()> {
        match &mut self.framing {
            Framing::Hashed { hash, signed } if hash.clone().finalize() != *signed => {
                return Code::XAmzContentSHA256Mismatch.fail("The body does not match x-amz-content-sha256");
            }
            Framing::Chunked(decoder) => {
                decoder.finish()?;
                self.trailer = decoder.trailer.take();
            }
            _ => {}
        }
        if self.length.is_some_and(|length| self.received < length) {
            return Code::IncompleteBody.fail("The body is shorter than announced");
        }
        self.framing = Framing::Ended;
        Ok(())
    }
}
