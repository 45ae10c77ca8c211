//! Sending an object's bytes to a client's window.

use std::ops::Range;
use std::rc::Rc;
use std::time::Instant;

use futures_util::stream;
use kantele_rdma::receipt::{self, Receipt, Scope};
use kantele_rdma::{Pace, Transfer};
use kantele_runtime::{Buffer, Device};
use kantele_store::{Content, Reader};

use super::{Declined, Offer};
use crate::context::Context;
use crate::http::Response;
use crate::protocol::error::Result;

/// What the client now has, from the start of its window.
pub struct Sent {
    bytes: u64,
    /// If the client asked for one.
    receipt: Option<Receipt>,
}

impl Sent {
    pub fn confirm(&self, offer: &Offer, response: Response) -> Response {
        let digest = self.receipt.as_ref().map(Receipt::finish);
        offer
            .confirm(response, self.bytes)
            .with_optional(receipt::RESPONSE_HEADER, digest)
    }
}

struct Source<'a, D: Device> {
    reader: Reader<D>,
    pace: Option<Rc<Pace>>,
    sent: &'a mut Sent,
}

impl<D: Device> Source<'_, D> {
    async fn next(&mut self) -> Result<Option<(Buffer, Range<usize>)>> {
        if let Some(pace) = &self.pace {
            self.reader.set_depth(pace.claim_reads());
        }
        let first_began = (self.sent.bytes == 0).then(Instant::now);
        let Some(chunk) = self.reader.next().await? else {
            return Ok(None);
        };
        if let (Some(pace), Some(began)) = (&self.pace, first_began) {
            pace.note_first_read(began.elapsed());
        }
        if let Some(receipt) = &mut self.sent.receipt {
            receipt.add(self.sent.bytes, &chunk);
        }
        self.sent.bytes += chunk.len() as u64;
        Ok(Some((chunk.buffer, chunk.range)))
    }
}

/// Sends a range of the content, or as much of it as the window holds and its client can make sense of.
pub async fn send<D: Device>(
    context: &Context<'_, D>,
    offer: &Offer,
    content: &Content,
    range: Range<u64>,
    is_ranged: bool,
) -> Result<Result<Sent, Declined>> {
    let window = match offer.window_bytes() {
        Ok(window) => window,
        Err(declined) => return Ok(Err(declined)),
    };
    let length = range.end - range.start;
    if length > window && !(is_ranged && window > 0 && offer.takes_partial_range()) {
        let reason = format_args!("the data has {length} bytes, and the window only {window}");
        return Ok(Err(offer.decline("small_window", reason)));
    }
    let bytes = length.min(window);
    // A scope that this target does not know gets no digest, as from any other server.
    let scope = context.request.header(receipt::REQUEST_HEADER).and_then(Scope::named);
    let mut sent = Sent {
        bytes: 0,
        receipt: scope.map(|scope| Receipt::new(scope, bytes)),
    };
    if bytes == 0 {
        return Ok(Ok(sent));
    }

    let mut transfer = match offer.begin(context).await? {
        Ok(transfer) => transfer,
        Err(declined) => return Ok(Err(declined)),
    };
    let mut reader = context.local.reader(content.clone(), range.start..range.start + bytes);
    if !context.settings.options.verify_rdma_reads && matches!(transfer, Transfer::Verbs(_)) {
        reader.skip_verification();
    }
    // A small read has nothing to read ahead, and says little about how long a large one takes.
    let is_large = bytes > context.local.pool().buffer_bytes() as u64;
    let pace = if is_large {
        context.shard.rdma.pace(&mut transfer)
    } else {
        None
    };
    let source = Source {
        reader,
        pace,
        sent: &mut sent,
    };
    let chunks = stream::try_unfold(source, async |mut source| -> Result<_> {
        Ok(source.next().await?.map(|chunk| (chunk, source)))
    });
    transfer.write(chunks).await?;
    Ok(Ok(sent))
}
