//! A batch of puts. All values are written to free space, and are then committed as one list, in the manifest's order.
//! So a request that fails before that has stored nothing.

use kantele_batch::Done;
use kantele_runtime::Device;
use kantele_store::{Change, Description, Destination, Error as StoreError};

use super::intake::{Intake, receive_from_body, receive_from_windows};
use super::items::{Batch, Item};
use crate::context::Context;
use crate::http::Response;
use crate::operations::access::AuthorisedBucket;
use crate::operations::rules::change_list::commit_each;
use crate::operations::rules::pacing::pace;
use crate::protocol::error::Result;
use crate::protocol::metadata::{Etag, Metadata};
use crate::protocol::time;
use crate::stats::{Traffic, WindowUse};
use crate::transport::batch::{Answer, BatchBody};
use crate::transport::body::Stored;
use crate::transport::window::Failure;

pub async fn values<D: Device>(
    context: &Context<'_, D>,
    bucket: &AuthorisedBucket,
    batch: &Batch<'_>,
    body: &mut BatchBody<'_, '_>,
) -> Result<Response, Failure> {
    let items = &batch.items;
    if let Some(quota_bytes) = context.shared_quota_bytes() {
        let bytes = items.iter().fold(0, |sum, item| item.bytes.saturating_add(sum));
        context.make_room(bytes.min(quota_bytes)).await?;
    }
    let intake = Intake::new(context, bucket);
    let stored = match &batch.memories {
        Some(memories) => receive_from_windows(context, &intake, memories, items).await?,
        None => receive_from_body(context, &intake, items, body).await?,
    };
    let outcomes = commit(context, bucket, items, stored).await;

    let mut answer = Answer::default();
    let mut traffic = Traffic::default();
    for (index, (item, outcome)) in items.iter().zip(outcomes).enumerate() {
        match outcome {
            Ok(etag) => {
                answer.add_done(Done {
                    object_bytes: item.bytes,
                    moved_bytes: item.bytes,
                    etag: &etag.to_string(),
                    digest: "",
                });
                traffic.received_bytes += item.bytes;
            }
            Err(error) => answer.add_error(&error),
        }
        pace(index).await;
    }
    if let Some(memories) = &batch.memories {
        let transport = memories.transport();
        context.window_use.set(WindowUse::Moved { transport, traffic });
    }
    Ok(answer.into_response())
}

/// Commits the values that have been written, and returns the ETag or the error of each item.
async fn commit<D: Device>(
    context: &Context<'_, D>,
    bucket: &AuthorisedBucket,
    items: &[Item<'_>],
    stored: Vec<Result<Stored>>,
) -> Vec<Result<Etag>> {
    let store = context.store();
    let time_ms = time::now_ms();
    let mut changes = Vec::with_capacity(items.len());
    let mut outcomes = Vec::with_capacity(items.len());
    // The items whose key is to lose its object, because its cache has no room for the new one.
    let mut evicted = Vec::new();
    let mut committed = Vec::with_capacity(items.len());
    let mut note_failure = |outcomes: &mut Vec<Result<Etag>>, index: usize, error: StoreError| {
        let key = items[index].key().expect("its value has been written");
        if error.is_lack_of_room() && store.is_cached_object(&Destination::object(bucket, key)) {
            evicted.push((index, key));
        } else {
            outcomes[index] = Err(error.into());
        }
    };

    for (index, value) in stored.into_iter().enumerate() {
        match value {
            Ok(value) => {
                outcomes.push(Ok(value.etag));
                match put_change(bucket, &items[index], value, time_ms) {
                    Ok(change) => {
                        changes.push(change);
                        committed.push(index);
                    }
                    Err(error) => note_failure(&mut outcomes, index, error),
                }
            }
            Err(error) => outcomes.push(Err(error)),
        }
        pace(index).await;
    }
    for (index, result) in committed.into_iter().zip(store.commit(changes).await) {
        if let Err(error) = result {
            note_failure(&mut outcomes, index, error);
            pace(index).await;
        }
    }

    // A cache never says that it is full. As for a plain PUT, the object counts as stored and evicted at once.
    let eviction_of = |(_, key): &(usize, &str)| Ok(Change::evict_on_arrival(bucket, key, None));
    let results = commit_each(store, &evicted, eviction_of).await;
    for ((index, _), result) in evicted.into_iter().zip(results) {
        if let Err(error) = result {
            outcomes[index] = Err(error);
        }
    }
    outcomes
}

fn put_change(bucket: &AuthorisedBucket, item: &Item<'_>, value: Stored, time_ms: u64) -> Result<Change, StoreError> {
    let key = item.key().expect("its value has been written");
    let metadata = Metadata {
        etag: Some(value.etag),
        checksum: value.checksum,
        ..Metadata::default()
    };
    let description = Description {
        time_ms,
        attributes: &metadata.encode(),
    };
    Change::put_object(bucket, key, description, value.content.ok_or(StoreError::Full)?, None)
}
