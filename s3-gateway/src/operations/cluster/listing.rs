//! Listings of a bucket that has several shards. Each shard sends its page and one more row, and these are merged.
//!
//! Invariants:
//! - If a shard does not answer, the listing fails. A page is never short.

use std::pin::pin;

use futures_util::StreamExt;
use kantele_runtime::yield_now;
use serde::de::DeserializeOwned;

use crate::budget::Charge;
use crate::cluster::calls::{Action, Call, Listing, RemoteObject, RemoteUpload};
use crate::cluster::records::BucketRecord;
use crate::cluster::{Neighbours, side_by_side};
use crate::context::Errand;
use crate::http::Response;
use crate::operations::handlers::list_objects::ObjectListing;
use crate::operations::handlers::list_uploads::UploadListing;
use crate::operations::rules::listing::{Page, Query, after};
use crate::protocol::error::Result;
use crate::protocol::request::KEY_BYTES_MAX;
use crate::protocol::store_terms::{ObjectFacts, UploadFacts};

/// A row is there twice, among those that are merged and in the page.
const BYTES_PER_ROW: usize = 2 * (KEY_BYTES_MAX + 256);

/// What is listed.
struct Kind<T> {
    action: fn(Listing) -> Action,
    key_of: fn(&T) -> &str,
}

const OBJECTS: Kind<RemoteObject> = Kind {
    action: Action::ListObjects,
    key_of: ObjectFacts::key,
};
const UPLOADS: Kind<RemoteUpload> = Kind {
    action: Action::ListUploads,
    key_of: UploadFacts::key,
};

pub async fn of_objects(
    errand: &Errand<'_>,
    neighbours: Neighbours<'_>,
    bucket: &BucketRecord,
    listing: ObjectListing,
) -> Result<Response> {
    let reservation = reserve(errand, &listing.query).await?;
    let from = after(&listing.marker);
    let page = merge(neighbours, bucket, &OBJECTS, &listing.query, &listing.marker, from).await?;
    listing.answer(errand, &bucket.owner, page, Some(reservation)).await
}

pub async fn of_uploads(errand: &Errand<'_>, neighbours: Neighbours<'_>, bucket: &BucketRecord) -> Result<Response> {
    let listing = UploadListing::of(errand.request)?;
    let reservation = reserve(errand, &listing.query).await?;
    let from = listing.from.clone();
    let page = merge(neighbours, bucket, &UPLOADS, &listing.query, listing.key_marker, from).await?;
    listing.answer(errand, &bucket.owner, page, Some(reservation)).await
}

pub async fn require_empty(neighbours: Neighbours<'_>, bucket: &BucketRecord) -> Result<()> {
    let first_key = Query::plain(String::new(), None, 1);
    let page = merge(neighbours, bucket, &OBJECTS, &first_key, "", Vec::new()).await?;
    if page.rows() > 0 {
        return Err(kantele_store::Error::BucketNotEmpty.into());
    }
    Ok(())
}

async fn reserve(errand: &Errand<'_>, query: &Query) -> Result<Charge> {
    errand.reserve((query.limit + 1) * BYTES_PER_ROW).await
}

async fn merge<T: Clone + DeserializeOwned>(
    neighbours: Neighbours<'_>,
    bucket: &BucketRecord,
    kind: &Kind<T>,
    query: &Query,
    marker: &str,
    from: Vec<u8>,
) -> Result<Page<T>> {
    let key_of = kind.key_of;
    let shards = neighbours.view.shards_of(bucket)?;
    let listing = Listing {
        prefix: query.prefix.clone(),
        delimiter: query.delimiter.clone(),
        marker: marker.into(),
        from,
        // The row beyond the page tells whether more follow.
        limit: query.limit + 1,
        among: bucket.is_cache.then(|| shards.to_vec()),
    };
    let call = Call::on(bucket, (kind.action)(listing));

    let mut rows = Vec::new();
    let mut answers = pin!(side_by_side(shards, |shard| neighbours.ask::<Vec<T>>(&shard.text, &call)));
    while let Some(answer) = answers.next().await {
        rows.extend(answer?);
        // The sort is stable, so one key's uploads stay in their shard's order.
        rows.sort_by(|left, right| key_of(left).cmp(key_of(right)));
        query.thin_out(&mut rows, key_of);
        yield_now().await;
    }
    let seek = |from: &[u8]| {
        let start = rows.partition_point(|row| key_of(row).as_bytes() < from);
        rows[start..].iter().cloned()
    };
    Ok(query.page("", Vec::new(), seek, key_of).await)
}
