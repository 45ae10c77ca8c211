//! Managing buckets: their quotas and their class, and what they hold.

use std::num::NonZeroU64;

use kantele_runtime::{Device, yield_now};
use kantele_store::{Bucket, Description, Error as StoreError, SettingsFields, Snapshot, Store};
use serde::Serialize;

use super::error::Error;
use super::gateway::Gateway;
use crate::config::BucketConfig;
use crate::protocol::auth::UserError;
use crate::protocol::metadata::Metadata;
use crate::protocol::request::is_bucket_name;
use crate::protocol::time;

const BUCKETS_PER_SLICE: usize = 64;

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
        }
    }
}

/// A bucket that a salvage has made up has no owner.
fn owner_of(bucket: &Bucket) -> String {
    Metadata::decode(bucket.attributes()).unwrap_or_default().owner
}

impl<D: Device> Gateway<D> {
    /// The first so many buckets, by name.
    pub async fn buckets(&self, count_max: usize) -> Result<Vec<BucketStatus>, Error> {
        let store = self.store()?.store()?;
        let mut buckets: Vec<BucketStatus> = Vec::new();
        loop {
            // The lowest name that sorts after the last one so far.
            let from = buckets
                .last()
                .map(|last| format!("{}\0", last.name))
                .unwrap_or_default();
            let count_before = buckets.len();
            let snapshot = store.snapshot();
            let slice = snapshot
                .buckets(&from)
                .take(BUCKETS_PER_SLICE.min(count_max - count_before));
            buckets.extend(slice.map(|bucket| BucketStatus::of(&snapshot, &bucket)));
            drop(snapshot);
            if buckets.len() < count_before + BUCKETS_PER_SLICE {
                return Ok(buckets);
            }
            yield_now().await;
        }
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
