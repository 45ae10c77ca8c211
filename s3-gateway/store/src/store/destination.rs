//! Where an upload is to be stored, so that it can be refused before its data has moved.

use kantele_runtime::Device;

use super::handle::Store;
use crate::commit::quota;
use crate::error::Error;
use crate::format::key;
use crate::index::{Bucket, Upload};

/// The object or the part that an upload is to become.
pub struct Destination {
    index_key: Vec<u8>,
}

impl Destination {
    pub fn object(bucket: &Bucket, key: &str) -> Self {
        Self {
            index_key: bucket.object_key(key),
        }
    }

    pub fn part(upload: &Upload, number: u16) -> Self {
        Self {
            index_key: upload.part_key(number),
        }
    }
}

/// These checks reserve nothing. The commit decides again.
impl<D: Device> Store<D> {
    /// Fails if the index has no room for a new entry with at least so many bytes of attributes. An overwrite passes.
    pub fn require_index_room(&self, destination: &Destination, attribute_bytes: usize) -> Result<(), Error> {
        if self.is_cached_object(destination) {
            return Ok(());
        }
        let snapshot = self.snapshot();
        let limits = self.shared.limits;
        limits.require_room_for_key(snapshot.index(), &destination.index_key, attribute_bytes)
    }

    pub(super) fn require_room_in_quota(&self, destination: &Destination, bytes: u64) -> Result<(), Error> {
        quota::check(self.snapshot().index(), &destination.index_key, bytes).map(drop)
    }

    /// Whether the destination is an object of a cache, which is never refused for lack of room.
    pub fn is_cached_object(&self, destination: &Destination) -> bool {
        let index_key = &destination.index_key;
        let snapshot = self.snapshot();
        index_key[0] == key::OBJECT && snapshot.index().ledger().cache(key::bucket_id(index_key)).is_some()
    }
}
