//! Which shard of a cluster has a key, by rendezvous hashing: each shard draws a score for the key, and the highest wins.
//!
//! Invariants:
//! - The winner depends on the bucket, the key and the shards' names alone, and not on their order.
//! - Taking a shard away moves only the keys that it had.
//! - These functions never change. Stored objects are found by them.

pub mod names;

use twox_hash::XxHash3_64;

/// A key of a bucket, hashed once for all shards.
#[derive(Clone, Copy)]
pub struct KeyHash(u64);

/// A shard's name, hashed once for all keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ShardHash(u64);

impl ShardHash {
    pub fn of(name: &str) -> Self {
        Self(XxHash3_64::oneshot(name.as_bytes()))
    }
}

impl KeyHash {
    pub fn of(bucket: &str, key: &str) -> Self {
        let bucket = XxHash3_64::oneshot(bucket.as_bytes());
        let key = XxHash3_64::oneshot(key.as_bytes());
        Self(mix(bucket) ^ key)
    }

    /// The one of `shards` that has this key, or `None` if there are none.
    pub fn pick<T>(self, shards: impl IntoIterator<Item = T>, hash_of: impl Fn(&T) -> ShardHash) -> Option<T> {
        shards.into_iter().max_by_key(|shard| mix(self.0 ^ hash_of(shard).0))
    }
}

/// The finaliser of SplitMix64. It maps no two values to one, so two shards never draw the same score.
fn mix(mut value: u64) -> u64 {
    value = (value ^ (value >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    value = (value ^ (value >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ (value >> 31)
}

#[cfg(test)]
mod tests {
    use super::*;

    const SHARDS: [&str; 8] = ["a", "b", "c", "d", "e", "f", "g", "h"];

    fn home<'a>(key: usize, shards: &[&'a str]) -> &'a str {
        let key = KeyHash::of("bucket", &format!("key-{key}"));
        key.pick(shards, |name| ShardHash::of(name)).unwrap()
    }

    #[test]
    fn stored_keys_stay_where_they_are() {
        let homes: String = (0..32).map(|key| home(key, &SHARDS)).collect();
        assert_eq!(homes, "hhdahgcdaeefgcdcafffdhfeehhbchfa");
    }

    #[test]
    fn keys_spread_evenly() {
        for shard in SHARDS {
            let count = (0..80_000).filter(|&key| home(key, &SHARDS) == shard).count();
            assert!((9_600..10_400).contains(&count), "{shard} has {count}");
        }
    }

    #[test]
    fn a_shard_that_goes_takes_only_its_own_keys_along() {
        let others_reversed: Vec<&str> = SHARDS[1..].iter().rev().copied().collect();
        for key in (0..1000).filter(|&key| home(key, &SHARDS) != SHARDS[0]) {
            assert_eq!(home(key, &others_reversed), home(key, &SHARDS));
        }
    }
}
