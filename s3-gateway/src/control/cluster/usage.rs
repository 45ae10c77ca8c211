//! Gathering what the shards hold of each bucket.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::StreamExt;
use kantele_runtime::{Device, timeout};

use super::member::Member;
use crate::cluster::calls::Call;
use crate::cluster::records::BucketRecord;
use crate::cluster::{BucketUsage, Neighbours, View, side_by_side};

/// A shard that takes longer is left out, so that management goes on answering.
const ANSWER_TIME_MAX: Duration = Duration::from_secs(2);

/// By the shards' names, each with its buckets in the order of their names.
#[derive(Default)]
pub struct Usage(BTreeMap<String, Vec<BucketUsage>>);

impl Usage {
    pub fn has(&self, shard: &str) -> bool {
        self.0.contains_key(shard)
    }

    pub fn of(&self, shard: &str, bucket: &BucketRecord) -> Option<&BucketUsage> {
        let parts = self.0.get(shard)?;
        let place = parts.binary_search_by(|part| part.name.cmp(&bucket.name)).ok()?;
        Some(&parts[place]).filter(|part| part.created_ms == bucket.created_ms)
    }
}

impl<D: Device> Member<D> {
    /// Of the shards that are open on this target.
    pub async fn usage_here(&self) -> Usage {
        let mut usage = Usage::default();
        for steward in self.stewards() {
            if let Ok(store) = steward.look_at_store(|open| open.store().cloned()) {
                usage.0.insert(steward.name.clone(), BucketUsage::of_all(&store).await);
            }
        }
        usage
    }

    /// Of all shards that answer.
    pub async fn usage_everywhere(&self) -> Usage {
        let state = self.state.clone();
        let view = View::latest(&self.cluster);
        let asking = self.state.workers[0].run(async move || {
            let worker = state.per_worker.get().expect("a member's workers have been started");
            let neighbours = Neighbours {
                view: &view,
                peers: &worker.peers,
                idle_timeout: state.settings().idle_timeout(),
            };
            let ask = async |shard: &String| {
                let answer = timeout(ANSWER_TIME_MAX, neighbours.ask(shard, &Call::Usage)).await;
                Some((shard.clone(), answer.ok()?.ok()?))
            };
            let answers: Vec<_> = side_by_side(view.catalog.owners.keys(), ask).collect().await;
            Usage(answers.into_iter().flatten().collect())
        });
        asking.await
    }
}
