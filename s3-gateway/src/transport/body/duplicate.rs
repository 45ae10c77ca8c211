//! Stored bytes as the payload of a copy. They take the way that a body takes.
//!
//! Invariants:
//! - The bytes pass through the heap, since a task must not hold one I/O buffer while it waits for another.
//! - A copy that may have to wait for the writers' share has read nothing ahead. So writes that hang hold no buffers
//!   of reads.

use std::ops::Range;

use bytes::Bytes;
use kantele_runtime::{Device, yield_now};
use kantele_store::limits::{CHUNK_BYTES, PART_BYTES_MAX};
use kantele_store::{Destination, Object, Reader};

use super::digests::Digests;
use super::expected::Expected;
use super::ingest::{Stored, write_stream};
use crate::cluster::ReplyBody;
use crate::context::Context;
use crate::protocol::checksum::Algorithm;
use crate::protocol::error::{Code, Result};

/// How many reads a copy has in flight while buffers are plentiful.
const READS_IN_FLIGHT: usize = 4;

/// Reads a range of an object, and computes its ETag, and its checksum if an algorithm is given. With a destination,
/// it also writes the range to free space.
pub async fn duplicate<D: Device>(
    context: &Context<'_, D>,
    source: Object,
    range: Range<u64>,
    destination: Option<&Destination>,
    algorithm: Option<Algorithm>,
) -> Result<Stored> {
    let length = range.end - range.start;
    let expected = Expected {
        algorithm,
        ..Expected::default()
    };
    let mut original = Original {
        reader: context.local.object_reader(source, range),
        unwritten: Bytes::new(),
    };
    ingest(context, length, destination, expected, async || {
        original.next(context).await
    })
    .await
}

/// As [`duplicate`], for bytes that another shard sends.
pub async fn duplicate_remote<D: Device>(
    context: &Context<'_, D>,
    mut source: ReplyBody,
    destination: &Destination,
    expected: Expected,
) -> Result<Stored> {
    let length = source.remaining();
    let next = async || {
        yield_now().await;
        source.next(CHUNK_BYTES).await
    };
    ingest(context, length, Some(destination), expected, next).await
}

async fn ingest<D: Device>(
    context: &Context<'_, D>,
    length: u64,
    destination: Option<&Destination>,
    expected: Expected,
    next: impl AsyncFnMut() -> Result<Option<Bytes>>,
) -> Result<Stored> {
    if length > PART_BYTES_MAX {
        return Code::InvalidRequest.fail(format!(
            "One copy may have {PART_BYTES_MAX} bytes; copy larger objects in parts"
        ));
    }
    let mut digests = Digests::new(expected, context.settings.options.etag);
    let writer = match destination {
        Some(destination) => context.writer_for(destination, length).await?,
        None => context.local.discarding_writer(length),
    };
    let writer = write_stream(context, writer, &mut digests, next).await?;
    Stored::finish(writer, digests, None).await
}

/// What a copy reads.
struct Original<D: Device> {
    reader: Reader<D>,
    /// The rest of the last read.
    unwritten: Bytes,
}

impl<D: Device> Original<D> {
    /// The next bytes, at most a chunk of them. A call is safe to drop and to make again.
    async fn next(&mut self, context: &Context<'_, D>) -> Result<Option<Bytes>> {
        yield_now().await;
        if self.unwritten.is_empty() {
            self.limit_reads(context);
            let Some(chunk) = self.reader.next().await? else {
                return Ok(None);
            };
            self.unwritten = Bytes::copy_from_slice(&chunk);
        }
        if context.worker.write_buffers.is_short() {
            self.reader.release_buffers();
        }
        let slice_bytes = self.unwritten.len().min(CHUNK_BYTES);
        Ok(Some(self.unwritten.split_to(slice_bytes)))
    }

    fn limit_reads(&mut self, context: &Context<'_, D>) {
        let may_have_to_wait = context.worker.write_buffers.is_short();
        let depth = if may_have_to_wait { 1 } else { READS_IN_FLIGHT };
        self.reader.set_depth(depth);

        // A connection's own charge covers a copy on the heap of one chunk, and not of a whole buffer.
        let is_memory_short = context.budget().is_tight();
        let read_bytes_max = if is_memory_short { CHUNK_BYTES } else { usize::MAX };
        self.reader.limit_reads(read_bytes_max);
    }
}
