//! Managing buckets: their quotas and their class, and what they hold.

use std::num::NonZeroU64;

use kantele_runtime::{Device, yield_now};
use kantele_store::{Bucket, Description, Error as StoreError, SettingsFields, Snapshot, Store};
use serde::Serialize;

use super::cluster::Usage;
use super::error::Error;
use super::gateway::Gateway;
use crate::cluster::records::{BucketRecord, Key};
use crate::cluster::{BucketUsage, Catalog, Cluster, Plan, describe_buckets};
use crate::config::BucketConfig;
use crate::protocol::auth::UserError;
use crate::protocol::metadata::Metadata;
use crate::protocol::request::is_bucket_name;
use crate::protocol::time;

/// One entry in the answer to `s3_get_buckets`.
#[derive(Serialize)]
pub struct BucketStatus {
    pub name: String,
    pub owner: String,
    pub objects: u64,
    /// The sizes of the objects, and of the parts of unfinished uploads.
    pub bytes: u64,
    /// 0 for none.
    pub quota_bytes: u64,
    pub cache: bool,
    #[serde(flatten)]
    pub counts: Option<CacheCounts>,
    /// In a cluster, the shards that the bucket's keys are spread over.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shards: Option<Vec<String>>,
    /// Those of them that are down, and so are not in the figures.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub uncounted_shards: Vec<String>,
}

/// What has happened in a cache since the store was opened.
#[derive(Serialize)]
pub struct CacheCounts {
    pub hits: u64,
    pub misses: u64,
    pub evictions: u64,
}

impl BucketStatus {
    fn of(snapshot: &Snapshot, bucket: &Bucket) -> Self {
        let usage = snapshot.usage(bucket);
        let settings = snapshot.settings(bucket);
        Self {
            name: bucket.name().into(),
            owner: owner_of(bucket),
            objects: usage.objects,
            bytes: usage.bytes,
            quota_bytes: settings.fields().quota_bytes.map_or(0, NonZeroU64::get),
            cache: settings.fields().is_cache,
            counts: usage.cache.map(|counts| CacheCounts {
                hits: counts.hits,
                misses: counts.misses,
                evictions: counts.evictions,
            }),
            shards: None,
            uncounted_shards: Vec::new(),
        }
    }

    fn in_cluster(catalog: &Catalog, bucket: &BucketRecord, usage: &Usage) -> Self {
        let shards: Vec<String> = catalog.shards_of(bucket).iter().map(|name| name.text.clone()).collect();
        let parts = || shards.iter().filter_map(|shard| usage.of(shard, bucket));
        let sum = |field: fn(&BucketUsage) -> u64| parts().map(field).sum();
        Self {
            name: bucket.name.clone(),
            owner: bucket.owner.clone(),
            objects: sum(|part| part.objects),
            bytes: sum(|part| part.bytes),
            quota_bytes: bucket.quota_bytes,
            cache: bucket.is_cache,
            counts: bucket.is_cache.then(|| CacheCounts {
                hits: sum(|part| part.hits),
                misses: sum(|part| part.misses),
                evictions: sum(|part| part.evictions),
            }),
            uncounted_shards: shards.iter().filter(|shard| !usage.has(shard)).cloned().collect(),
            shards: Some(shards),
        }
    }
}

async fn statuses_in_cluster(catalog: &Catalog, usage: &Usage, count_max: usize) -> Vec<BucketStatus> {
    let mut statuses = Vec::new();
    for bucket in catalog.buckets.values().take(count_max) {
        statuses.push(BucketStatus::in_cluster(catalog, bucket, usage));
        yield_now().await;
    }
    statuses
}

/// A bucket that a salvage has made up has no owner.
fn owner_of(bucket: &Bucket) -> String {
    Metadata::decode(bucket.attributes()).unwrap_or_default().owner
}

impl<D: Device> Gateway<D> {
    /// All buckets, by name. In a cluster, every shard is asked what it holds.
    pub async fn buckets(&self) -> Result<Vec<BucketStatus>, Error> {
        let Some(member) = &self.member else {
            return self.buckets_here(usize::MAX).await;
        };
        let usage = member.usage_everywhere().await;
        Ok(statuses_in_cluster(&member.cluster.catalog(), &usage, usize::MAX).await)
    }

    /// The first so many buckets, with what this target's own stores hold of them.
    pub async fn buckets_here(&self, count_max: usize) -> Result<Vec<BucketStatus>, Error> {
        let Some(member) = &self.member else {
            return Ok(describe_buckets(self.store()?.store()?, count_max, BucketStatus::of).await);
        };
        let usage = member.usage_here().await;
        Ok(statuses_in_cluster(&member.cluster.catalog(), &usage, count_max).await)
    }

    /// The calls that give a store in memory its quotas and caches again. Any other store keeps them itself.
    pub fn bucket_configs(&self) -> Vec<BucketConfig> {
        let is_blank_again = self.store_config().is_some_and(|config| config.create_if_blank);
        let (true, Ok(store)) = (is_blank_again, self.store().and_then(|open| open.store())) else {
            return Vec::new();
        };
        let users = &self.state.settings().users;
        let snapshot = store.snapshot();
        let statuses = snapshot.buckets("").map(|bucket| BucketStatus::of(&snapshot, &bucket));
        statuses
            .filter(|status| (status.cache || status.quota_bytes > 0) && users.named(&status.owner).is_ok())
            .map(|status| BucketConfig {
                bucket: status.name,
                quota_bytes: Some(status.quota_bytes),
                cache: Some(status.cache),
                owner: Some(status.owner),
            })
            .collect()
    }

    /// Changes the settings that the config names, and keeps the others.
    pub async fn set_bucket(&self, config: BucketConfig) -> Result<(), Error> {
        if let Some(member) = &self.member {
            let cluster = &member.cluster;
            return cluster.change(|catalog| plan_settings(cluster, catalog, &config)).await;
        }
        let store = self.store()?.store()?;
        if let Some(owner) = &config.owner {
            self.state.settings().users.named(owner)?;
            create_unless_present(store, &config.bucket, owner).await?;
        }
        loop {
            match configure(store, &config).await {
                // A client has set lifecycle rules meanwhile.
                Err(Error::Store(StoreError::Changed)) => {}
                outcome => return outcome,
            }
        }
    }
}

fn plan_settings(cluster: &Cluster, catalog: &Catalog, config: &BucketConfig) -> Result<Plan, Error> {
    let name = &config.bucket;
    let old = catalog.buckets.get(name).map(|record| &**record);
    let mut record = match (old, &config.owner) {
        (Some(old), Some(wanted)) if *wanted != old.owner => {
            return Err(Error::OtherOwner {
                bucket: name.clone(),
                owner: old.owner.clone(),
            });
        }
        (Some(old), _) => old.clone(),
        (None, None) => return Err(Error::NoSuchBucket(name.clone())),
        (None, Some(_)) if !is_bucket_name(name) => return Err(UserError::BadBucket(name.clone()).into()),
        (None, Some(owner)) => catalog.place(&BucketRecord {
            name: name.clone(),
            created_ms: time::now_ms(),
            owner: catalog.users.named(owner)?.name().into(),
            ..BucketRecord::default()
        })?,
    };
    if record.is_cache && config.cache == Some(false) {
        let consequence =
            "where a cache's keys move between shards, so it cannot become ordinary; delete it, and make a new bucket";
        return Err(Error::InCluster(cluster.name.clone(), consequence));
    }
    record.quota_bytes = config.quota_bytes.unwrap_or(record.quota_bytes);
    record.is_cache = config.cache.unwrap_or(record.is_cache);
    if old == Some(&record) {
        return Ok(Plan::default());
    }
    Ok(cluster.put(Key::Bucket(name), &record, None).into())
}

async fn create_unless_present<D: Device>(store: &Store<D>, name: &str, owner: &str) -> Result<(), Error> {
    if !is_bucket_name(name) {
        return Err(UserError::BadBucket(name.into()).into());
    }
    if store.snapshot().bucket(name).is_some() {
        return Ok(());
    }
    let metadata = Metadata {
        owner: owner.into(),
        ..Metadata::default()
    };
    let description = Description {
        time_ms: time::now_ms(),
        attributes: &metadata.encode(),
    };
    match store.create_bucket(name, description).await {
        Ok(_) | Err(StoreError::BucketExists) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

async fn configure<D: Device>(store: &Store<D>, config: &BucketConfig) -> Result<(), Error> {
    let name = &config.bucket;
    let snapshot = store.snapshot();
    let bucket = snapshot.bucket(name).ok_or_else(|| Error::NoSuchBucket(name.clone()))?;
    let old = snapshot.settings(&bucket);
    let usage = snapshot.usage(&bucket);
    drop(snapshot);
    let owner = owner_of(&bucket);
    if config.owner.as_ref().is_some_and(|wanted| *wanted != owner) {
        let bucket = name.clone();
        return Err(Error::OtherOwner { bucket, owner });
    }

    let new = SettingsFields {
        quota_bytes: config.quota_bytes.map_or(old.fields().quota_bytes, NonZeroU64::new),
        is_cache: config.cache.unwrap_or(old.fields().is_cache),
        ..old.fields()
    };
    if new == old.fields() {
        return Ok(());
    }
    store.configure_bucket(&bucket, &old, new).await?;
    if new.is_cache && !old.fields().is_cache && usage.objects > 0 {
        let objects = usage.objects;
        log::warn!("bucket {name:?} is now a cache, and the objects that it has may be evicted ({objects} in all)");
    }
    Ok(())
}
