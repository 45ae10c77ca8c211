//! Sending an object's bytes to a client's window.

use std::ops::Range;

use kantele_rdma::ChunkSource;
use kantele_runtime::{Buffer, Device};
use kantele_store::{Object, Reader};
use kantele_token::receipt::{self, Receipt, Scope};

use super::decline::{Declined, Failure};
use super::moved::{Direction, Moved};
use super::offer::{Offer, caller};
use crate::context::Context;
use crate::protocol::error::{Result, S3Error};

/// The bytes of an object that a request asks for.
pub struct Wanted {
    pub range: Range<u64>,
    /// Whether the request named the range. Otherwise it asks for the whole object.
    pub is_ranged: bool,
}

/// Sends what is wanted to the start of the window, or as much as the window holds and its client can make sense of.
pub async fn send<D: Device>(
    context: &Context<'_, D>,
    offer: &Offer,
    object: &Object,
    wanted: &Wanted,
) -> Result<Moved, Failure> {
    let token = offer.token()?;
    let bytes = bytes_to_send(offer, wanted, token.window.bytes)?;
    let mut moved = offer.moved(token, Direction::Download, bytes);
    // A scope that this target does not know gets no digest, as from any other server.
    let scope = context.request.header(receipt::REQUEST_HEADER).and_then(Scope::named);
    moved.receipt = scope.map(|scope| Receipt::new(scope, bytes));
    if bytes == 0 {
        return Ok(moved);
    }

    let begun = context.shard.rdma.begin_download(token, bytes, caller(context)).await;
    let download = begun.map_err(|refusal| offer.failure_of(refusal))?;
    let start = wanted.range.start;
    let mut reader = context.local.object_reader(object.clone(), start..start + bytes);
    if download.is_by_verbs() && !context.settings.options.verify_rdma_reads {
        reader.skip_verification();
    }
    let mut chunks = StoredChunks {
        reader,
        offset: 0,
        receipt: moved.receipt.as_mut(),
    };
    download.send(&mut chunks).await?;
    debug_assert_eq!(chunks.offset, bytes);
    Ok(moved)
}

fn bytes_to_send(offer: &Offer, wanted: &Wanted, window_bytes: u64) -> Result<u64, Declined> {
    let length = wanted.range.end - wanted.range.start;
    if length <= window_bytes {
        return Ok(length);
    }
    if wanted.is_ranged && window_bytes > 0 && offer.takes_partial_range() {
        return Ok(window_bytes);
    }
    let sentence = format_args!("the data has {length} bytes, and the window only {window_bytes}");
    Err(offer.decline("small_window", sentence))
}

/// The store's reader, as the engine's source of chunks.
struct StoredChunks<'a, D: Device> {
    reader: Reader<D>,
    /// Where in the window the next chunk goes.
    offset: u64,
    receipt: Option<&'a mut Receipt>,
}

impl<D: Device> ChunkSource for StoredChunks<'_, D> {
    type Error = S3Error;

    async fn next(&mut self) -> Result<Option<(Buffer, Range<usize>)>> {
        let Some(chunk) = self.reader.next().await? else {
            return Ok(None);
        };
        if let Some(receipt) = &mut self.receipt {
            receipt.add(self.offset, &chunk);
        }
        self.offset += chunk.len() as u64;
        Ok(Some((chunk.buffer, chunk.range)))
    }

    fn set_depth(&mut self, reads: usize) {
        self.reader.set_depth(reads);
    }

    fn release_buffers(&mut self) {
        self.reader.release_buffers();
    }
}
