//! Sending an object's bytes to a client's window.

use std::ops::Range;

use kantele_rdma::ChunkSource;
use kantele_runtime::{Buffer, Device, Lender};
use kantele_store::{Object, Reader};
use kantele_token::Token;
use kantele_token::receipt::{self, Receipt, Scope};

use super::carrier::Carrier;
use super::decline::{Declined, Failure};
use super::moved::{Direction, Moved};
use super::offer::{Offer, caller, failure_of};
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

    let start = wanted.range.start;
    let part = Part {
        object,
        range: start..start + bytes,
        bytes_before: 0,
    };
    fill_window(context, offer.carrier(), token, part, moved.receipt.as_mut()).await?;
    Ok(moved)
}

/// The bytes of a payload that go to one window.
pub(super) struct Part<'a> {
    pub object: &'a Object,
    /// It is not empty, and fits the window.
    pub range: Range<u64>,
    /// How much of the payload has gone to other windows.
    pub bytes_before: u64,
}

/// Sends a part to the start of the token's window, and adds it to the payload's receipt.
pub(super) async fn fill_window<D: Device>(
    context: &Context<'_, D>,
    carrier: Carrier,
    token: Token,
    part: Part<'_>,
    receipt: Option<&mut Receipt>,
) -> Result<(), Failure> {
    let bytes = part.range.end - part.range.start;
    let begun = context.worker.rdma.begin_download(token, bytes, caller(context)).await;
    let download = begun.map_err(|refusal| failure_of(carrier, refusal))?;
    let mut reader = context.local.object_reader(part.object.clone(), part.range);
    if download.is_by_verbs() && !context.settings.options.verify_rdma_reads {
        reader.skip_verification();
    }
    let mut chunks = StoredChunks {
        reader,
        bytes_before: part.bytes_before,
        receipt,
    };
    if let Err(error) = download.send(&mut chunks).await {
        chunks.reader.leave_window().await?;
        return Err(error.into());
    }
    debug_assert_eq!(chunks.reader.position(), bytes);
    Ok(())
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
    /// Where in the receipt's payload the reader's range starts.
    bytes_before: u64,
    receipt: Option<&'a mut Receipt>,
}

impl<D: Device> ChunkSource for StoredChunks<'_, D> {
    type Error = S3Error;

    async fn next(&mut self) -> Result<Option<(Buffer, Range<usize>)>> {
        let Some(chunk) = self.reader.next().await? else {
            return Ok(None);
        };
        if let Some(receipt) = &mut self.receipt {
            let end = self.bytes_before + self.reader.position();
            receipt.add(end - chunk.len() as u64, &chunk);
        }
        Ok(Some((chunk.buffer, chunk.range)))
    }

    fn read_into(&mut self, window: Box<dyn Lender>) {
        // A receipt is made of the bytes as they pass.
        if self.receipt.is_none() {
            self.reader.read_into(window);
        }
    }

    fn position(&self) -> u64 {
        self.reader.position()
    }

    fn set_depth(&mut self, reads: usize) {
        self.reader.set_depth(reads);
    }

    fn release_buffers(&mut self) {
        self.reader.release_buffers();
    }
}
