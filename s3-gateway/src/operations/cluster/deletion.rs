//! DeleteObjects and DeleteBucket, on all of a bucket's shards.
//!
//! Invariants:
//! - A bucket's record goes only after each shard has deleted its part, which a store does only while that is empty.
//!   Throughout, a mark in etcd keeps requests out, and keeps the shards from making their parts again.
//! - If the mark goes first, for whatever reason, the bucket stays, and the shards make their parts again.

use std::collections::BTreeMap;
use std::pin::pin;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt};
use kantele_store::Error as StoreError;

use super::listing;
use crate::cluster::calls::{Action, Call, Deletion, Refusal};
use crate::cluster::records::{BucketRecord, Key};
use crate::cluster::{Catalog, Cluster, Neighbours, Plan, View, side_by_side};
use crate::http::Response;
use crate::operations::rules::pacing::pace;
use crate::protocol::error::{Code, Result, S3Error};

/// How long a deletion that has failed waits for its mark to go, so that its client finds the bucket usable.
const UNMARK_TIME_MAX: Duration = Duration::from_secs(2);

/// Returns an outcome for each entry. If a shard is down, the whole request fails, since clients repeat only that.
pub async fn of_objects(
    neighbours: Neighbours<'_>,
    bucket: &BucketRecord,
    entries: &[Deletion],
) -> Result<Vec<Result<()>>> {
    let mut places_by_shard: BTreeMap<&str, Vec<usize>> = BTreeMap::new();
    for (place, entry) in entries.iter().enumerate() {
        let shard = neighbours.view.home(bucket, &entry.key)?;
        places_by_shard.entry(shard).or_default().push(place);
        pace(place).await;
    }
    let delete_on = async |(shard, places): (&str, Vec<usize>)| {
        let own_entries = places.iter().map(|&place| entries[place].clone()).collect();
        let call = Call::on(bucket, Action::DeleteObjects(own_entries));
        let results: Vec<Result<(), Refusal>> = neighbours.ask(shard, &call).await?;
        Ok::<_, S3Error>(places.into_iter().zip(results))
    };

    let mut outcomes = vec![Code::InternalError.fail("The shard has left this key out"); entries.len()];
    let mut answers = pin!(side_by_side(places_by_shard, delete_on));
    while let Some(answer) = answers.next().await {
        for (place, result) in answer? {
            outcomes[place] = result.map_err(S3Error::from);
        }
    }
    Ok(outcomes)
}

pub async fn of_bucket(neighbours: Neighbours<'_>, bucket: &BucketRecord) -> Result<Response> {
    // This spares a bucket that is in use the mark.
    listing::require_empty(neighbours, bucket).await?;
    let cluster = &neighbours.view.cluster;
    if bucket.is_cache {
        // Its shards drop whatever they have of it, also those that are down now.
        let remove = |catalog: &Catalog| match catalog.latest(bucket) {
            Some(_) => Ok::<_, S3Error>(cluster.delete(Key::Bucket(&bucket.name)).into()),
            None => Ok(Plan::default()),
        };
        cluster.change(remove).await?;
        return Ok(Response::no_content());
    }

    let deleting = cluster.begin_deleting(&bucket.name).ok_or_else(rival)?;
    let outcome = delete_marked(neighbours, bucket).await;
    drop(deleting);
    if outcome.is_err() {
        let is_unmarked = |now: &Catalog| !now.deletions.contains_key(&bucket.name);
        cluster.wait_for(UNMARK_TIME_MAX, is_unmarked).await;
    }
    cluster.wait_for_all_targets(cluster.catalog().version).await;
    outcome.map(|()| Response::no_content())
}

fn rival() -> S3Error {
    Code::OperationAborted.because("Another request is deleting the bucket")
}

async fn delete_marked(neighbours: Neighbours<'_>, bucket: &BucketRecord) -> Result<()> {
    let cluster = &neighbours.view.cluster;
    let name = bucket.name.as_str();
    cluster
        .change_here(|catalog| plan_mark(cluster, catalog, bucket))
        .await?;
    // The shards must see the mark, which the calls of this view make them wait for.
    let view = &View::latest(cluster);
    let lapsed = || Code::ServiceUnavailable.because("This target has lost its lease during the deletion");
    let mark = view.catalog.deletions.get(name).ok_or_else(lapsed)?;

    let neighbours = Neighbours { view, ..neighbours };
    // A part takes its unfinished uploads along, so none goes while another is known to stay.
    listing::require_empty(neighbours, bucket).await?;
    let call = Call::on(bucket, Action::DeleteBucket);
    let deletions = side_by_side(&bucket.shards, |shard| neighbours.ask::<()>(&shard.text, &call));
    deletions.try_collect::<()>().await?;

    let remove = |catalog: &Catalog| match catalog.deletions.get(name) {
        _ if catalog.latest(bucket).is_none() => Ok(Plan::default()),
        Some(current) if current.written == mark.written => Ok(Plan {
            conditions: vec![cluster.condition(Key::Deletion(name), mark.written)],
            writes: vec![cluster.delete(Key::Deletion(name)), cluster.delete(Key::Bucket(name))],
        }),
        _ => Err(lapsed()),
    };
    cluster.change_here(remove).await.map(drop)
}

fn plan_mark(cluster: &Cluster, catalog: &Catalog, bucket: &BucketRecord) -> Result<Plan> {
    catalog.latest(bucket).ok_or(StoreError::NoSuchBucket)?;
    let lease = cluster.lease.id();
    match catalog.deletions.get(&bucket.name) {
        None => Ok(cluster.put(Key::Deletion(&bucket.name), &(), Some(lease)).into()),
        Some(mark) if mark.lease == lease => Ok(Plan::default()),
        Some(_) => Err(rival()),
    }
}
