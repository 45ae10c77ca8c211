//! What a store's users tell it about the use of cached objects. None of it is written to the disk.

use std::sync::atomic::Ordering::Relaxed;

use kantele_runtime::Device;

use super::handle::Store;
use crate::commit::Change;
use crate::format::key;
use crate::index::{Bucket, Keep, Object, Snapshot, UseClock};

/// Why a client asks for an object.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Use {
    /// To learn whether it is there. The client will want it next, so for a few seconds it is evicted last.
    Lookup,
    /// To read it.
    Load,
}

impl<D: Device> Store<D> {
    /// Finds an object as [`Snapshot::object`] does. In a cache, that counts as a use of the object, or as a miss.
    pub fn use_object(&self, snapshot: &Snapshot, bucket: &Bucket, key: &str, purpose: Use) -> Option<Object> {
        let found = snapshot.object(bucket, key);
        self.note_uses(snapshot, bucket, std::slice::from_ref(&found), purpose);
        found
    }

    /// As [`Store::use_object`] for each of a few dozen keys, in less time.
    pub fn use_objects(
        &self,
        snapshot: &Snapshot,
        bucket: &Bucket,
        keys: &[&str],
        purpose: Use,
    ) -> Vec<Option<Object>> {
        let found = snapshot.objects_of(bucket, keys);
        self.note_uses(snapshot, bucket, &found, purpose);
        found
    }

    fn note_uses(&self, snapshot: &Snapshot, bucket: &Bucket, found: &[Option<Object>], purpose: Use) {
        let Some(cache) = snapshot.index().ledger().cache(bucket.id()) else {
            return;
        };
        // All threads share the counts and the clock, so a list of keys changes each of them once.
        let hits = found.iter().flatten().count() as u64;
        let misses = found.len() as u64 - hits;
        if misses > 0 {
            cache.misses.fetch_add(misses, Relaxed);
        }
        if hits == 0 {
            return;
        }
        cache.hits.fetch_add(hits, Relaxed);
        for (object, moment) in found.iter().flatten().zip(self.shared.use_clock.moments(hits)) {
            object.entry.set_last_use(match purpose {
                Use::Lookup => UseClock::shielded_from(moment),
                Use::Load => moment,
            });
        }
    }

    /// Lets time pass for the shields of lookups. Call it once in each [`TICK_INTERVAL`](crate::TICK_INTERVAL).
    pub fn tick(&self) {
        self.shared.use_clock.tick();
    }

    /// Keeps an object from being evicted, for as long as the result lives.
    pub fn keep(&self, object: &Object) -> Keep {
        self.shared.keeps.add(object.content.clone())
    }

    /// Removes a damaged object if it is in a cache. Returns whether it is, even if the removal fails.
    pub(super) async fn evict_damaged(&self, object: Object) -> bool {
        let bucket_id = key::bucket_id(object.entry.key());
        let snapshot = self.snapshot();
        let settings = snapshot.settings_of(bucket_id);
        let Some(cache) = snapshot.index().ledger().cache(bucket_id).cloned() else {
            return false;
        };
        drop(snapshot);
        if self.commit_one(Change::expire_object(&object, &settings)).await.is_ok() {
            log::warn!(
                "the cached object {:?} fails its checksum, and has been evicted",
                object.key()
            );
            cache.evictions.fetch_add(1, Relaxed);
        }
        cache.misses.fetch_add(1, Relaxed);
        true
    }
}
