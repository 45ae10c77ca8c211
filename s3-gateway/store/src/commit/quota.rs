//! Whether a bucket's quota has room for an object or a part.

use crate::error::Error;
use crate::format::key;
use crate::index::Index;

/// The answer for what a quota does not refuse.
#[derive(PartialEq, Eq)]
pub enum Fit {
    Now,
    /// The bucket is a cache, and must first evict some of its own objects.
    AfterEviction,
}

/// Checks an object or a part of so many bytes, which is to take the place of whatever its index key has.
///
/// What is no larger than that always fits, also in a bucket that is beyond its quota.
pub fn check(index: &Index, index_key: &[u8], bytes: u64) -> Result<Fit, Error> {
    let Some(account) = index.ledger().account(key::bucket_id(index_key)) else {
        return Ok(Fit::Now);
    };
    let Some(quota_bytes) = account.quota_bytes() else {
        return Ok(Fit::Now);
    };
    let used_bytes = account.used_bytes();
    // A client may announce any length.
    let fits_beside = |other_bytes: u64| other_bytes.saturating_add(bytes) <= quota_bytes;
    if fits_beside(used_bytes) {
        return Ok(Fit::Now);
    }
    let replaced_bytes = index.get(index_key).map_or(0, |old| old.content().bytes());
    if bytes <= replaced_bytes || fits_beside(used_bytes - replaced_bytes) {
        return Ok(Fit::Now);
    }

    if account.cache.is_some() {
        if bytes > quota_bytes {
            return Err(Error::LargerThanCache { bytes, quota_bytes });
        }
        // Parts are never evicted.
        let replaced_part_bytes = if index_key[0] == key::PART { replaced_bytes } else { 0 };
        if fits_beside(account.part_bytes - replaced_part_bytes) {
            return Ok(Fit::AfterEviction);
        }
    }
    Err(Error::QuotaExceeded {
        bytes: bytes - replaced_bytes,
        used_bytes,
        quota_bytes,
    })
}
