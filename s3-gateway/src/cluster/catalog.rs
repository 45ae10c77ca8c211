//! A cluster's records as they were at one revision of etcd, and where a key lives by them.
//!
//! Invariants:
//! - A catalog that requests can see never changes. The next one shares its buckets and users where they are the same.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Deref;
use std::sync::Arc;

use kantele_etcd::{Entry, LeaseId, Revision, Update};
use kantele_placement::KeyHash;
use serde::de::DeserializeOwned;

use super::records::{
    BUCKETS_MAX, BucketRecord, FORMAT, Identity, Key, OwnerRecord, Phase, ShardName, ShardRecord, TargetRecord,
    UsersRecord,
};
use crate::protocol::auth::Users;
use crate::protocol::error::{Code, S3Error};

/// A record that goes when a target's lease ends.
#[derive(Clone)]
pub struct Leased<T> {
    record: T,
    pub lease: LeaseId,
    pub written: Revision,
}

impl<T> Deref for Leased<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.record
    }
}

/// Why no bucket can be made.
#[derive(Debug, thiserror::Error)]
pub enum NoPlace {
    #[error("a cluster may have {BUCKETS_MAX} buckets")]
    TooManyBuckets,
    #[error("no shard of the cluster is live")]
    NoShard,
    #[error("shard {0} has not been added again since the loss of etcd, and may have buckets that are unknown so far")]
    Awaited(String),
}

impl From<NoPlace> for S3Error {
    fn from(cause: NoPlace) -> Self {
        let code = match cause {
            NoPlace::TooManyBuckets => Code::TooManyBuckets,
            NoPlace::NoShard | NoPlace::Awaited(_) => Code::ServiceUnavailable,
        };
        code.because(cause.to_string())
    }
}

#[derive(Clone, Default)]
pub struct Catalog {
    /// Every change up to this revision is here.
    pub revision: Revision,
    /// When [`Key::Version`] was last written.
    pub version: Revision,
    pub identity: Identity,
    pub identity_written: Revision,
    pub users_record: Arc<UsersRecord>,
    pub users: Arc<Users>,
    pub buckets: Arc<BTreeMap<String, Arc<BucketRecord>>>,
    /// The marks of the buckets that are being deleted.
    pub deletions: BTreeMap<String, Leased<()>>,
    pub shards: BTreeMap<String, ShardRecord>,
    forgotten: BTreeMap<String, ()>,
    /// The shards that ordinary buckets name, and that are neither known nor forgotten, as after the loss of etcd.
    pub awaited_shards: BTreeSet<String>,
    pub owners: BTreeMap<String, Leased<OwnerRecord>>,
    pub targets: BTreeMap<String, Leased<TargetRecord>>,
    /// The shards that serve, or are being handed over.
    pub live_shards: Vec<ShardName>,
}

/// serde's own words are left out of the error, since they quote the value, which may be a secret.
fn decode<T: DeserializeOwned>(entry: &Entry) -> Result<T, String> {
    serde_json::from_slice(&entry.value).map_err(|error| format!("it is malformed at column {}", error.column()))
}

fn decode_leased<T: DeserializeOwned>(entry: &Entry) -> Result<Leased<T>, String> {
    Ok(Leased {
        record: decode(entry)?,
        lease: entry.lease,
        written: entry.written,
    })
}

/// Gives `name` the record that `decode` makes of the entry, or removes the name if there is no entry.
fn set<T>(
    records: &mut BTreeMap<String, T>,
    name: &str,
    entry: Option<&Entry>,
    decode: impl FnOnce(&Entry) -> Result<T, String>,
) -> Result<(), String> {
    match entry {
        Some(entry) => records.insert(name.into(), decode(entry)?),
        None => records.remove(name),
    };
    Ok(())
}

impl Catalog {
    /// The catalog that follows this one. It fails if a record is unusable, or etcd has lost the cluster.
    pub fn updated(&self, update: &Update) -> Result<Self, String> {
        let mut next = if update.is_whole { Self::default() } else { self.clone() };
        next.revision = update.revision;
        let mut may_await_others = false;
        for (key, entry) in &update.changes {
            let Some(known_key) = Key::parse(key) else { continue };
            may_await_others |= matches!(known_key, Key::Bucket(_) | Key::Shard(_) | Key::Forgotten(_));
            next.apply(known_key, entry.as_ref())
                .map_err(|cause| format!("the cluster's record {key:?} in etcd cannot be used: {cause}"))?;
        }
        let is_first = self.revision == 0;
        if !is_first && (next.identity != self.identity || next.revision < self.revision) {
            return Err(
                "etcd has lost the cluster that this target joined, or its last changes; restart the target".into(),
            );
        }
        if next.identity.format != FORMAT {
            let format = next.identity.format;
            return Err(format!(
                "the cluster has format {format}, and this release knows only {FORMAT}"
            ));
        }
        if may_await_others {
            next.awaited_shards = next.find_awaited_shards();
        }
        let live = next.owners.iter().filter(|(_, owner)| owner.phase != Phase::Opening);
        next.live_shards = live.map(|(name, _)| name.clone().into()).collect();
        Ok(next)
    }

    fn find_awaited_shards(&self) -> BTreeSet<String> {
        let ordinary = self.buckets.values().filter(|bucket| !bucket.is_cache);
        let named = ordinary.flat_map(|bucket| &bucket.shards).map(|name| &name.text);
        let unknown = named.filter(|name| !self.shards.contains_key(*name) && !self.forgotten.contains_key(*name));
        unknown.cloned().collect()
    }

    /// Fails if a bucket may exist that this catalog lacks.
    pub fn require_all_shards(&self) -> Result<(), NoPlace> {
        match self.awaited_shards.first() {
            Some(shard) => Err(NoPlace::Awaited(shard.clone())),
            None => Ok(()),
        }
    }

    fn apply(&mut self, key: Key<'_>, entry: Option<&Entry>) -> Result<(), String> {
        let written = entry.map_or(0, |entry| entry.written);
        match key {
            Key::Version => self.version = written,
            Key::Identity => {
                self.identity = entry.map(decode).transpose()?.unwrap_or_default();
                self.identity_written = written;
            }
            Key::Users => {
                let record: UsersRecord = entry.map(decode).transpose()?.unwrap_or_default();
                let users = record.over(&Users::default()).to_users();
                self.users = Arc::new(users.map_err(|cause| cause.to_string())?);
                self.users_record = Arc::new(record);
            }
            Key::Bucket(name) => set(Arc::make_mut(&mut self.buckets), name, entry, |entry| {
                decode(entry).map(Arc::new)
            })?,
            Key::Deletion(name) => set(&mut self.deletions, name, entry, decode_leased)?,
            Key::Shard(name) => set(&mut self.shards, name, entry, decode)?,
            Key::Forgotten(name) => set(&mut self.forgotten, name, entry, decode)?,
            Key::Owner(name) => set(&mut self.owners, name, entry, decode_leased)?,
            Key::Target(address) => set(&mut self.targets, address, entry, decode_leased)?,
        }
        Ok(())
    }

    /// This catalog's record of a bucket, unless that has been deleted.
    pub fn latest(&self, bucket: &BucketRecord) -> Option<&BucketRecord> {
        let latest = self.buckets.get(&bucket.name)?;
        (latest.created_ms == bucket.created_ms).then_some(latest)
    }

    /// Gives a new bucket its shards: all that are live now.
    pub fn place(&self, bucket: &BucketRecord) -> Result<BucketRecord, NoPlace> {
        if self.buckets.len() >= BUCKETS_MAX {
            return Err(NoPlace::TooManyBuckets);
        }
        if self.live_shards.is_empty() {
            return Err(NoPlace::NoShard);
        }
        self.require_all_shards()?;
        Ok(BucketRecord {
            shards: self.live_shards.clone(),
            ..bucket.clone()
        })
    }

    /// The shards that a bucket's keys are spread over now.
    pub fn shards_of<'a>(&'a self, bucket: &'a BucketRecord) -> &'a [ShardName] {
        if bucket.is_cache {
            &self.live_shards
        } else {
            &bucket.shards
        }
    }

    /// The addresses of the live targets that are ready to own a shard.
    pub fn candidates<'a>(&'a self, shard: &'a str) -> impl Iterator<Item = &'a str> {
        let is_ready = move |target: &TargetRecord| target.shards.iter().any(|name| name == shard);
        let ready = self.targets.iter().filter(move |(_, target)| is_ready(target));
        ready.map(|(address, _)| address.as_str())
    }

    /// The names of the shards that a target owns.
    pub fn owned_by<'a>(&'a self, address: &'a str) -> impl Iterator<Item = &'a str> {
        let owned = self.owners.iter().filter(move |(_, owner)| owner.address == address);
        owned.map(|(name, _)| name.as_str())
    }
}

/// The one of these shards that has a bucket's key.
pub fn home_among<'a>(shards: impl IntoIterator<Item = &'a ShardName>, bucket: &str, key: &str) -> Option<&'a str> {
    let home = KeyHash::of(bucket, key).pick(shards, |name| name.hash)?;
    Some(&home.text)
}

#[cfg(test)]
mod tests {
    use super::*;

    const IDENTITY: (&str, &str) = ("identity", r#"{"format": 1, "secret": "s"}"#);

    fn whole(revision: Revision, records: &[(&str, &str)]) -> Update {
        let change = |(key, value): &(&str, &str)| {
            let entry = Entry {
                value: value.as_bytes().into(),
                written: revision,
                lease: LeaseId(7),
            };
            (key.to_string(), Some(entry))
        };
        Update {
            is_whole: true,
            revision,
            changes: records.iter().map(change).collect(),
        }
    }

    fn refusal(catalog: &Catalog, update: &Update) -> String {
        catalog.updated(update).err().expect("the update is refused")
    }

    #[test]
    fn a_shard_that_is_only_opening_is_not_live_and_what_a_later_release_adds_is_passed_over() {
        let records = [
            IDENTITY,
            ("owners/a", r#"{"address": "x", "phase": "serving", "later": 1}"#),
            ("owners/b", r#"{"address": "x", "phase": "opening"}"#),
            ("owners/c", r#"{"address": "x", "phase": "moving"}"#),
            ("later/key", "anything"),
        ];
        let catalog = Catalog::default().updated(&whole(5, &records)).unwrap();
        let live: Vec<&str> = catalog.live_shards.iter().map(|name| name.text.as_str()).collect();
        assert_eq!(live, ["a", "c"]);
    }

    #[test]
    fn an_etcd_that_has_lost_the_cluster_or_gone_back_is_not_followed() {
        let catalog = Catalog::default().updated(&whole(5, &[IDENTITY])).unwrap();
        let other = ("identity", r#"{"format": 1, "secret": "other"}"#);
        for update in [whole(9, &[]), whole(9, &[other]), whole(4, &[IDENTITY])] {
            assert!(refusal(&catalog, &update).contains("etcd has lost the cluster"));
        }
    }

    #[test]
    fn a_bad_record_is_named_and_not_quoted() {
        let update = whole(5, &[IDENTITY, ("users", r#"{"users": "a-secret"}"#)]);
        let message = refusal(&Catalog::default(), &update);
        assert!(
            message.contains("\"users\"") && !message.contains("a-secret"),
            "{message}"
        );

        let later = whole(5, &[("identity", r#"{"format": 2, "secret": "s"}"#)]);
        assert!(refusal(&Catalog::default(), &later).contains("has format 2"));
    }
}
