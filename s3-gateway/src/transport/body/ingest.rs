//! Moving a stream of bytes into the store, in memory that does not depend on its length.
//!
//! Invariants:
//! - Every buffer comes from the writers' share of the pool. So writes that hang leave buffers for reads.
//! - A buffer is taken only once a whole chunk, or the end of the payload, has arrived. While a slow client is waited
//!   for, the upload holds less than one chunk of heap and no buffer.
//! - A buffer waits for a client's bytes for at most twice [`FILL_TIME_MAX`].

use std::time::{Duration, Instant};

use bytes::Bytes;
use kantele_runtime::{Device, timeout, to_usize};
use kantele_store::limits::CHUNK_BYTES;
use kantele_store::{Content, Error as StoreError, Writer};

use super::chunked::Trailer;
use super::digests::Digests;
use crate::context::Context;
use crate::protocol::checksum::Checksum;
use crate::protocol::error::{Code, Result, S3Error};
use crate::protocol::metadata::Etag;

/// How long a client may take to fill an I/O buffer. After that, what it has sent is written, and the buffer is free.
const FILL_TIME_MAX: Duration = Duration::from_millis(5);

/// A payload that has been written and checked, but not committed. Dropping it frees its space.
pub struct Stored {
    /// `None` if the payload was not kept: there was no room for it, or only its digests were wanted.
    pub content: Option<Content>,
    pub etag: Etag,
    pub checksum: Option<Checksum>,
}

impl Stored {
    /// Checks the digests of a payload that the writer has been given in full, and waits for its last writes.
    pub async fn finish<D: Device>(writer: Writer<D>, mut digests: Digests, trailer: Option<Trailer>) -> Result<Self> {
        digests.strengthen(writer.checksums());
        let verified = digests.verify(trailer)?;
        let content = match writer.finish().await {
            Ok(content) => Some(content),
            Err(StoreError::Full) => None,
            Err(error) => return Err(error.into()),
        };
        Ok(Self {
            content,
            etag: verified.etag,
            checksum: verified.checksum,
        })
    }
}

/// Gives a new writer all its bytes as `next` yields them, and adds them to the digests.
///
/// After those bytes, `next` must yield `None`. A call of `next` must be safe to drop and to make again.
pub async fn write_stream<D: Device>(
    context: &Context<'_, D>,
    mut writer: Writer<D>,
    digests: &mut Digests,
    next: impl AsyncFnMut() -> Result<Option<Bytes>>,
) -> Result<Writer<D>> {
    let mut input = Input {
        next,
        parked: Vec::new(),
        fresh: Bytes::new(),
    };
    while writer.remaining() > 0 {
        let remaining = to_usize(writer.remaining());
        input.wait_for(remaining.min(CHUNK_BYTES)).await?;

        let mut buffer = context.worker.write_buffers.acquire().await.map_err(StoreError::from)?;
        let wanted = remaining.min(buffer.len());
        let filled = input.fill(&mut buffer[..wanted]).await?;
        // The store takes whole chunks, except at the end.
        let mut writable = filled;
        if filled < remaining {
            writable -= filled % CHUNK_BYTES;
        }
        input.parked.extend_from_slice(&buffer[writable..filled]);

        let buffer = digests.update(buffer, writable).await;
        writer.write(buffer, writable).await?;
    }
    input.expect_end().await?;
    Ok(writer)
}

fn wrong_length() -> S3Error {
    Code::IncompleteBody.because("The body's length is not as announced")
}

/// The bytes that have not been written yet: first `parked`, then `fresh`, then whatever `next` yields.
struct Input<F> {
    next: F,
    /// Less than a chunk, copied to the heap.
    parked: Vec<u8>,
    /// The rest of what `next` yielded last.
    fresh: Bytes,
}

impl<F: AsyncFnMut() -> Result<Option<Bytes>>> Input<F> {
    /// Replaces `fresh`, which has been used up, by the next bytes.
    async fn refresh(&mut self) -> Result<()> {
        // An empty `Bytes` still pins the connection's read buffer, which could otherwise be reused.
        self.fresh = Bytes::new();
        self.fresh = (self.next)().await?.ok_or_else(wrong_length)?;
        Ok(())
    }

    /// Waits until at least `bytes` have arrived.
    async fn wait_for(&mut self, bytes: usize) -> Result<()> {
        while self.parked.len() + self.fresh.len() < bytes {
            self.parked.extend_from_slice(&self.fresh);
            self.refresh().await?;
        }
        debug_assert!(self.parked.len() < CHUNK_BYTES);
        Ok(())
    }

    /// Fills `space` with what has arrived and what arrives within [`FILL_TIME_MAX`]. Returns how much that is.
    async fn fill(&mut self, space: &mut [u8]) -> Result<usize> {
        let started = Instant::now();
        let mut filled = self.parked.len();
        space[..filled].copy_from_slice(&self.parked);
        self.parked.clear();
        loop {
            filled += self.take_fresh(&mut space[filled..]);
            if filled == space.len() || started.elapsed() > FILL_TIME_MAX {
                return Ok(filled);
            }
            match timeout(FILL_TIME_MAX, self.refresh()).await {
                Ok(refreshed) => refreshed?,
                Err(_) => return Ok(filled),
            }
        }
    }

    /// Moves as much of `fresh` into `space` as fits, and returns how much that is.
    fn take_fresh(&mut self, space: &mut [u8]) -> usize {
        let taken = self.fresh.split_to(self.fresh.len().min(space.len()));
        space[..taken.len()].copy_from_slice(&taken);
        taken.len()
    }

    /// Checks that no byte follows. For a request's body, this also checks its signature.
    async fn expect_end(&mut self) -> Result<()> {
        if !self.fresh.is_empty() || (self.next)().await?.is_some() {
            return Err(wrong_length());
        }
        Ok(())
    }
}
