//! A batch of gets. One snapshot gives all of its objects, and each is let go when it has been sent.

use std::cell::Cell;

use kantele_batch::Done;
use kantele_runtime::Device;
use kantele_store::{Object, Use};
use kantele_token::receipt::{self, Receipt, Scope};

use super::items::{Batch, Item};
use super::keys::find_each;
use super::lanes::transfer_each;
use crate::budget::Charge;
use crate::context::Context;
use crate::http::Response;
use crate::operations::access::AuthorisedBucket;
use crate::operations::rules::pacing::pace;
use crate::protocol::error::{Code, Result, S3Error};
use crate::protocol::metadata::Etag;
use crate::stats::{Traffic, WindowUse};
use crate::transport::batch::{Answer, OutgoingValue};
use crate::transport::window::{Failure, Memories};

/// An entry's ETag matches no object if it is longer than this. A real one has a few dozen bytes.
const ETAG_BYTES_MAX: usize = 128;

/// What a client is told about a value.
struct Sent {
    object_bytes: u64,
    bytes: u64,
    etag: Etag,
    /// Empty unless the client has asked for one.
    digest: String,
}

impl Sent {
    fn of(value: &OutgoingValue) -> Self {
        Self {
            object_bytes: value.object.content.bytes(),
            bytes: value.bytes(),
            etag: Etag::of(value.object.attributes()),
            digest: String::new(),
        }
    }

    fn add_to(&self, answer: &mut Answer) {
        answer.add_done(Done {
            object_bytes: self.object_bytes,
            moved_bytes: self.bytes,
            etag: &self.etag.to_string(),
            digest: &self.digest,
        });
    }
}

pub async fn values<D: Device>(
    context: &Context<'_, D>,
    bucket: &AuthorisedBucket,
    batch: &Batch<'_>,
    reservation: Charge,
) -> Result<Response, Failure> {
    let mut found = Vec::with_capacity(batch.items.len());
    let add_range =
        |item: &Item<'_>, object: Result<Object>| found.push(object.and_then(|object| select(item, object)));
    find_each(context, bucket, &batch.items, Use::Load, add_range).await?;
    match &batch.memories {
        Some(memories) => send_to_windows(context, memories, &batch.items, found).await,
        None => Ok(send_in_body(context, found, reservation).await),
    }
}

/// The bytes that an item asks for: from its offset on, as far as its pieces and the object go.
fn select(item: &Item<'_>, object: Object) -> Result<OutgoingValue> {
    let wanted = item.entry.etag;
    if !wanted.is_empty() && (wanted.len() > ETAG_BYTES_MAX || !Etag::of(object.attributes()).is_in(wanted)) {
        return Err(S3Error::precondition_failed());
    }
    let start = item.entry.offset;
    let size = object.content.bytes();
    let Some(bytes_left) = size.checked_sub(start) else {
        return Code::InvalidRange.fail(format!("The range starts at {start}, and the object has {size} bytes"));
    };
    let range = start..start + bytes_left.min(item.bytes);
    Ok(OutgoingValue { object, range })
}

async fn send_in_body<D: Device>(
    context: &Context<'_, D>,
    found: Vec<Result<OutgoingValue>>,
    reservation: Charge,
) -> Response {
    let mut answer = Answer::default();
    let mut values = Vec::new();
    for (index, value) in found.into_iter().enumerate() {
        match value {
            Ok(value) => {
                Sent::of(&value).add_to(&mut answer);
                values.push(value);
            }
            Err(error) => answer.add_error(&error),
        }
        pace(index).await;
    }
    answer.into_response_with(context, values, reservation)
}

async fn send_to_windows<D: Device>(
    context: &Context<'_, D>,
    memories: &Memories,
    items: &[Item<'_>],
    found: Vec<Result<OutgoingValue>>,
) -> Result<Response, Failure> {
    let scope = context.request.header(receipt::REQUEST_HEADER).and_then(Scope::named);
    let found: Vec<_> = found.into_iter().map(|value| Cell::new(Some(value))).collect();
    let send = async |index: usize| {
        let value = found[index].take().expect("each value is sent once")?;
        let mut sent = Sent::of(&value);
        let mut receipt = scope.map(|scope| Receipt::new(scope, sent.bytes));
        let pieces = items[index].pieces;
        memories
            .send(context, &value.object, value.range, pieces, receipt.as_mut())
            .await?;
        if let Some(receipt) = receipt {
            sent.digest = receipt.finish();
        }
        Ok(sent)
    };
    let results = transfer_each(context, memories, items, send).await?;

    let mut answer = Answer::default();
    let mut traffic = Traffic::default();
    for (index, result) in results.enumerate() {
        match result {
            Ok(sent) => {
                sent.add_to(&mut answer);
                traffic.sent_bytes += sent.bytes;
            }
            Err(error) => answer.add_error(&error),
        }
        pace(index).await;
    }
    let transport = memories.transport();
    context.window_use.set(WindowUse::Moved { transport, traffic });
    Ok(answer.into_response())
}
