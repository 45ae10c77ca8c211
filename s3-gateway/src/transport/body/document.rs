//! A request's XML body.

use serde::de::DeserializeOwned;

use super::digests::Digests;
use super::expected::Expected;
use super::gather::{GatherLimits, Gathered, gather};
use super::request_body::RequestBody;
use crate::budget::Charge;
use crate::config::Etag;
use crate::context::Errand;
use crate::protocol::error::{Code, Result};
use crate::protocol::xml;

const LIMITS: GatherLimits = GatherLimits {
    // A list of 10,000 parts with SHA-256 checksums takes about half.
    bytes_max: 4 << 20,
    memory_for: memory_for_document,
};
/// How much larger than its text the entries of a list can be, with what an operation keeps for each.
const ENTRY_GROWTH_MAX: usize = 8;
/// What the entries of the longest list take. Entries beyond a list's limit are not kept.
const ENTRY_BYTES_MAX: usize = 4 << 20;

fn memory_for_document(text_bytes: usize) -> usize {
    let parsed_strings = text_bytes;
    let entries = (text_bytes * ENTRY_GROWTH_MAX).min(ENTRY_BYTES_MAX);
    text_bytes + parsed_strings + entries
}

/// An XML body that matches its digests. Keep it for as long as what is parsed from it: it holds the memory of both.
pub struct Document(Gathered);

impl Document {
    /// Reads the body, and checks it against the digests in the request's headers.
    pub async fn receive(errand: &Errand<'_>, body: &mut RequestBody<'_>) -> Result<Self> {
        Self::receive_with(errand, body, Expected::of(errand.request)?).await
    }

    /// Reads the body, and checks it against the digests that are given.
    pub async fn receive_with(errand: &Errand<'_>, body: &mut RequestBody<'_>, expected: Expected) -> Result<Self> {
        let Some(gathered) = gather(errand, body, &LIMITS).await? else {
            return Code::MaxMessageLengthExceeded.fail(format!("An XML body may have {} bytes", LIMITS.bytes_max));
        };
        let mut digests = Digests::new(expected, Etag::Fast);
        digests.update_whole(&gathered.bytes).await;
        digests.verify(body.trailer.take())?;
        Ok(Self(gathered))
    }

    pub fn is_empty(&self) -> bool {
        self.0.bytes.is_empty()
    }

    pub async fn parse<T: DeserializeOwned + Send + 'static>(&self) -> Result<T> {
        xml::parse_document(self.0.bytes.clone()).await
    }

    /// Lets the text go, for a response that goes on holding what was parsed from it.
    pub fn into_reservation(self) -> Option<Charge> {
        self.0.reservation
    }
}
