//! Looking things up in one version of the index.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::catalog::{Bucket, Object, Part, Settings, Upload};
use super::handles::Handles;
use super::ledger::CacheState;
use super::root::Index;
use crate::format::key::BUCKET;

/// What a bucket holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub objects: u64,
    /// The sizes of the objects, and of the parts of unfinished uploads. This is what a quota limits.
    pub bytes: u64,
    /// Present if the bucket is a cache.
    pub cache: Option<CacheCounts>,
}

/// What has happened in a cache since the mount, or since the bucket became a cache.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CacheCounts {
    pub hits: u64,
    pub misses: u64,
    pub evictions: u64,
}

/// Everything that was committed at one moment. Its lists are in plain byte order, and start at `from` or after it.
///
/// A snapshot pins all that it holds, and dropping it frees whatever has been deleted meanwhile, at once. So take what
/// is needed, and let the snapshot go before waiting for a client or a device.
#[derive(Clone, Default)]
pub struct Snapshot(Arc<Version>);

#[derive(Default)]
struct Version {
    index: Index,
    handles: Handles,
}

impl Snapshot {
    pub(crate) fn of(index: Index) -> Self {
        let handles = Handles::default();
        Self(Arc::new(Version { index, handles }))
    }

    pub(crate) fn index(&self) -> &Index {
        &self.0.index
    }

    pub fn bucket(&self, name: &str) -> Option<Bucket> {
        let entry = self.0.handles.of(self.index().get(&Bucket::index_key(name))?);
        Some(Bucket { entry })
    }

    pub fn buckets(&self, from: &str) -> impl Iterator<Item = Bucket> + use<'_> {
        self.index().within(vec![BUCKET], from.as_bytes()).map(Bucket::of_entry)
    }

    pub fn settings(&self, bucket: &Bucket) -> Settings {
        self.settings_of(bucket.id())
    }

    pub(crate) fn settings_of(&self, bucket_id: u64) -> Settings {
        let account = self.index().ledger().account(bucket_id);
        let entry = account.and_then(|account| account.settings.as_ref());
        Settings {
            entry: entry.map(|entry| self.0.handles.of(entry)),
        }
    }

    pub fn usage(&self, bucket: &Bucket) -> Usage {
        let Some(account) = self.index().ledger().account(bucket.id()) else {
            return Usage::default();
        };
        let counts_of = |cache: &CacheState| CacheCounts {
            hits: cache.hits.load(Relaxed),
            misses: cache.misses.load(Relaxed),
            evictions: cache.evictions.load(Relaxed),
        };
        Usage {
            objects: account.objects.count,
            bytes: account.used_bytes(),
            cache: account.cache.as_deref().map(counts_of),
        }
    }

    pub fn object(&self, bucket: &Bucket, key: &str) -> Option<Object> {
        self.index().get(&bucket.object_key(key)).map(Object::of_entry)
    }

    /// What [`Snapshot::object`] gives for each of a few dozen keys, in less time.
    pub(crate) fn objects_of(&self, bucket: &Bucket, keys: &[&str]) -> Vec<Option<Object>> {
        let index_keys: Vec<_> = keys.iter().map(|key| bucket.object_key(key)).collect();
        let entries = self.index().get_many(&index_keys);
        entries.map(|entry| entry.map(Object::of_entry)).collect()
    }

    pub fn objects(&self, bucket: &Bucket, from: &[u8]) -> impl Iterator<Item = Object> + use<'_> {
        self.index().within(bucket.object_prefix(), from).map(Object::of_entry)
    }

    pub fn upload(&self, bucket: &Bucket, key: &str, id: u64) -> Option<Upload> {
        self.index().get(&bucket.upload_key(key, id)).map(Upload::of_entry)
    }

    /// A bucket's uploads, ordered as if each were named by its [`Snapshot::upload_position`].
    pub fn uploads(&self, bucket: &Bucket, from: &[u8]) -> impl Iterator<Item = Upload> + use<'_> {
        self.index().within(bucket.upload_prefix(), from).map(Upload::of_entry)
    }

    /// Where an upload comes in the list of its bucket's uploads.
    pub fn upload_position(key: &str, id: u64) -> Vec<u8> {
        Upload::position(key, id)
    }

    pub fn parts(&self, upload: &Upload, from: u16) -> impl Iterator<Item = Part> + use<'_> {
        let entries = self.index().within(upload.part_prefix(), &from.to_be_bytes());
        entries.map(Part::of_entry)
    }
}
