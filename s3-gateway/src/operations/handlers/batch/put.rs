//! A batch of puts. All values are written to free space, and are then committed as one list, in the manifest's order.
//! So a request that fails before that has stored nothing.

use std::collections::VecDeque;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use kantele_batch::Done;
use kantele_runtime::Device;
use kantele_store::{Change, Description, Destination, Error as StoreError, Writer};

use super::items::{Batch, Item};
use super::lanes::transfer_each;
use crate::config::Etag as EtagKind;
use crate::context::Context;
use crate::http::Response;
use crate::operations::access::AuthorisedBucket;
use crate::operations::rules::change_list::commit_each;
use crate::operations::rules::pacing::pace;
use crate::protocol::checksum::Algorithm;
use crate::protocol::error::Result;
use crate::protocol::metadata::{Etag, Metadata};
use crate::protocol::time;
use crate::stats::{Traffic, WindowUse};
use crate::transport::batch::{Answer, BatchBody};
use crate::transport::body::{Digests, Expected, Stored, write_stream};
use crate::transport::window::{Failure, Memories};

/// How many values from the body the device may be writing while the next ones arrive.
const UNFINISHED_VALUES_MAX: usize = 16;

pub async fn values<D: Device>(
    context: &Context<'_, D>,
    bucket: &AuthorisedBucket,
    batch: &Batch<'_>,
    body: &mut BatchBody<'_, '_>,
) -> Result<Response, Failure> {
    let items = &batch.items;
    let stored = match &batch.memories {
        Some(memories) => receive_from_windows(context, bucket, memories, items).await?,
        None => receive_from_body(context, bucket, items, body).await?,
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

async fn begin_value<D: Device>(
    context: &Context<'_, D>,
    bucket: &AuthorisedBucket,
    item: &Item<'_>,
) -> Result<(Writer<D>, Digests)> {
    let destination = Destination::object(bucket, item.key()?);
    let writer = context.local.writer_for(&destination, item.bytes).await?;
    let mut expected = Expected::default();
    if let Some(checksum) = item.entry.checksum {
        expected.algorithm = Some(Algorithm::Crc64Nvme);
        expected.value = Some(BASE64_STANDARD.encode(checksum.to_be_bytes()));
    }
    Ok((writer, Digests::new(expected, EtagKind::Fast)))
}

async fn receive_from_windows<D: Device>(
    context: &Context<'_, D>,
    bucket: &AuthorisedBucket,
    memories: &Memories,
    items: &[Item<'_>],
) -> Result<Vec<Result<Stored>>, Failure> {
    let receive = async |index: usize| {
        let item = &items[index];
        let (mut writer, mut digests) = begin_value(context, bucket, item).await?;
        memories
            .receive(context, item.pieces, &mut writer, &mut digests)
            .await?;
        Ok(Stored::finish(writer, digests, None).await?)
    };
    Ok(transfer_each(context, memories, items, receive).await?.collect())
}

async fn receive_from_body<D: Device>(
    context: &Context<'_, D>,
    bucket: &AuthorisedBucket,
    items: &[Item<'_>],
    body: &mut BatchBody<'_, '_>,
) -> Result<Vec<Result<Stored>>> {
    let finish = async |written: Result<(Writer<D>, Digests)>| {
        let (writer, digests) = written?;
        Stored::finish(writer, digests, None).await
    };
    let mut stored = Vec::with_capacity(items.len());
    let mut unfinished = VecDeque::new();
    for (index, item) in items.iter().enumerate() {
        let mut unread = item.bytes;
        let written = async {
            let (writer, mut digests) = begin_value(context, bucket, item).await?;
            let next = async || body.next_of(&mut unread).await;
            let writer = write_stream(context, writer, &mut digests, next).await?;
            Ok((writer, digests))
        };
        unfinished.push_back(written.await);
        // The bytes of a value that has failed lie in front of the next. If the body itself has failed, so does this.
        while body.next_of(&mut unread).await?.is_some() {}

        if unfinished.len() > UNFINISHED_VALUES_MAX {
            stored.push(finish(unfinished.pop_front().expect("there are many")).await);
        }
        pace(index).await;
    }
    body.expect_end().await?;
    for written in unfinished {
        stored.push(finish(written).await);
    }
    Ok(stored)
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
