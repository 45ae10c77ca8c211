//! What one store holds of each bucket.

use kantele_runtime::{Device, yield_now};
use kantele_store::{Bucket, Snapshot, Store};
use serde::{Deserialize, Serialize};

const BUCKETS_PER_SLICE: usize = 64;

#[derive(Clone, Default, Deserialize, Serialize)]
pub struct BucketUsage {
    pub name: String,
    pub created_ms: u64,
    pub objects: u64,
    pub bytes: u64,
    pub hits: u64,
    pub misses: u64,
    pub evictions: u64,
}

impl BucketUsage {
    fn of(snapshot: &Snapshot, bucket: &Bucket) -> Self {
        let usage = snapshot.usage(bucket);
        let counts = usage.cache.unwrap_or_default();
        Self {
            name: bucket.name().into(),
            created_ms: bucket.created_ms(),
            objects: usage.objects,
            bytes: usage.bytes,
            hits: counts.hits,
            misses: counts.misses,
            evictions: counts.evictions,
        }
    }

    pub async fn of_all<D: Device>(store: &Store<D>) -> Vec<Self> {
        describe_buckets(store, usize::MAX, Self::of).await
    }
}

/// Describes a store's first so many buckets, by name. Each slice of them comes from a snapshot of its own.
pub async fn describe_buckets<D: Device, T>(
    store: &Store<D>,
    count_max: usize,
    describe: impl Fn(&Snapshot, &Bucket) -> T,
) -> Vec<T> {
    let mut described = Vec::new();
    let mut from = String::new();
    loop {
        let count = BUCKETS_PER_SLICE.min(count_max - described.len());
        let snapshot = store.snapshot();
        let slice: Vec<Bucket> = snapshot.buckets(&from).take(count).collect();
        described.extend(slice.iter().map(|bucket| describe(&snapshot, bucket)));
        drop(snapshot);
        if slice.len() < BUCKETS_PER_SLICE {
            return described;
        }
        // The lowest name that sorts after the last one so far.
        from = format!("{}\0", slice[BUCKETS_PER_SLICE - 1].name());
        yield_now().await;
    }
}
