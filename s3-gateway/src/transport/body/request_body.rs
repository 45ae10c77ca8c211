//! The bytes of a request's body, without their framing, and checked against the signature.

use std::ops::Deref;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use hyper::body::{Body, Incoming};
use kantele_runtime::{timeout, yield_now};
use sha2::{Digest, Sha256};

use super::chunked::Decoder;
use super::{Digests, Expected};
use crate::budget::{Budget, Charge};
use crate::config::Etag;
use crate::protocol::auth::PayloadMode;
use crate::protocol::error::{Code, Result, S3Error};
use crate::protocol::request::Request;

/// A list of 10,000 parts with SHA-256 checksums takes about half.
const DOCUMENT_BYTES_MAX: usize = 4 << 20;
/// Hashing this much takes about 200 us at worst.
const SLICE_BYTES: usize = 64 << 10;

enum Framing {
    Plain,
    Hashed(Sha256, [u8; 32]),
    Chunked(Decoder),
    Ended,
}

/// A small body, in memory that counts against the budget for as long as it is kept.
#[derive(Default)]
pub struct Collected {
    bytes: Vec<u8>,
    charges: Vec<Charge>,
}

impl AsRef<[u8]> for Collected {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl Deref for Collected {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes
    }
}

pub struct RequestBody<'a> {
    incoming: &'a mut Incoming,
    framing: Framing,
    /// Received, and not yet decoded.
    input: Bytes,
    idle_timeout: Duration,
    /// As announced. HTTP's chunked encoding alone announces none.
    pub length: Option<u64>,
    pub received: u64,
    since_yield: usize,
    /// Set once the body has ended.
    pub trailer: Option<(String, String)>,
}

impl<'a> RequestBody<'a> {
    pub fn new(
        request: &Request,
        incoming: &'a mut Incoming,
        mode: PayloadMode,
        idle_timeout: Duration,
    ) -> Result<Self> {
        // The framing follows from the payload mode alone: not every client sets `Content-Encoding`.
        let (framing, length) = match mode {
            PayloadMode::Unsigned => (Framing::Plain, incoming.size_hint().exact()),
            PayloadMode::Sha256(expected) => (Framing::Hashed(Sha256::new(), expected), incoming.size_hint().exact()),
            PayloadMode::Chunked { verifier, has_trailer } => (
                Framing::Chunked(Decoder::new(verifier, has_trailer)),
                request.header_number("x-amz-decoded-content-length")?,
            ),
        };
        Ok(Self {
            incoming,
            framing,
            input: Bytes::new(),
            idle_timeout,
            length,
            received: 0,
            since_yield: 0,
            trailer: None,
        })
    }

    /// `None` only once all of the body has arrived and its signature has matched. Safe to drop and call again.
    pub async fn next(&mut self) -> Result<Option<Bytes>> {
        loop {
            if self.since_yield >= SLICE_BYTES {
                self.since_yield = 0;
                yield_now().await;
            }
            if matches!(self.framing, Framing::Ended) {
                return Ok(None);
            } else if self.input.is_empty() {
                self.receive().await?;
            } else if let Some(data) = self.decode()? {
                self.received += data.len() as u64;
                let too_long = self.length.is_some_and(|length| self.received > length);
                return if too_long {
                    Code::IncompleteBody.fail("The body is longer than announced")
                } else {
                    Ok(Some(data))
                };
            }
        }
    }

    fn decode(&mut self) -> Result<Option<Bytes>> {
        let before = self.input.len();
        let data = match &mut self.framing {
            Framing::Chunked(decoder) => decoder.decode(&mut self.input)?,
            framing => {
                let data = self.input.split_to(before.min(SLICE_BYTES));
                if let Framing::Hashed(hash, _) = framing {
                    hash.update(&data);
                }
                Some(data)
            }
        };
        // Tiny chunks cost more than their size.
        self.since_yield += (before - self.input.len()).max(1024);
        Ok(data)
    }

    async fn receive(&mut self) -> Result<()> {
        let frame = std::future::poll_fn(|context| Pin::new(&mut *self.incoming).poll_frame(context));
        match timeout(self.idle_timeout, frame).await {
            Ok(Some(Ok(frame))) => self.input = frame.into_data().unwrap_or_default(),
            Ok(Some(Err(_))) => {
                return Code::IncompleteBody
                    .fail("The connection ended, or its framing is malformed, before the body was complete");
            }
            Ok(None) => self.finish()?,
            Err(_) => return Code::RequestTimeout.fail("Nothing of the body arrived within the idle time-out"),
        }
        Ok(())
    }

    fn finish(&mut self) -> Result<()> {
        match &mut self.framing {
            Framing::Hashed(hash, expected) if hash.clone().finalize() != *expected => {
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

    /// `None` if it is longer than `bytes_max`.
    pub async fn collect(&mut self, bytes_max: usize, budget: &Arc<Budget>) -> Result<Option<Collected>> {
        let Collected { mut bytes, mut charges } = Collected::default();
        if self.length.is_some_and(|length| length > bytes_max as u64) {
            return Ok(None);
        }
        while let Some(data) = self.next().await? {
            let needed = bytes.len() + data.len();
            if needed > bytes_max {
                return Ok(None);
            } else if needed > bytes.capacity() {
                let more = needed.next_power_of_two() - bytes.capacity();
                charges.push(budget.charge(more).ok_or_else(S3Error::over_budget)?);
                bytes.reserve_exact(needed.next_power_of_two() - bytes.len());
            }
            bytes.extend_from_slice(&data);
        }
        Ok(Some(Collected { bytes, charges }))
    }

    /// An XML body, checked against its digests.
    pub async fn document(&mut self, expected: Expected, budget: &Arc<Budget>) -> Result<Collected> {
        let too_long =
            || Code::MaxMessageLengthExceeded.because(format!("An XML body may have {DOCUMENT_BYTES_MAX} bytes"));
        let document = self.collect(DOCUMENT_BYTES_MAX, budget).await?.ok_or_else(too_long)?;
        let mut digests = Digests::new(expected, Etag::Fast);
        digests.update_whole(&document).await;
        digests.finish(self.trailer.take())?;
        Ok(document)
    }
}
