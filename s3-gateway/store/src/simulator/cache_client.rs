//! A client whose bucket is mostly a cache, and now and then ordinary.
//!
//! Its objects may vanish while the bucket is a cache. They never come back, and none is of an older version. They
//! leave no footprint in the ledger meanwhile, so the other clients notice if a cache does not give way.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::num::NonZeroU64;
use std::rc::Rc;

use super::client::Surroundings;
use super::data::{self, pattern};
use super::disk::Disk;
use super::ledger::{Footprint, Ledger};
use super::scheduler::{one_in, one_of, tick};
use crate::{Bucket, Change, Description, Destination, Error, LocalStore, Object, SettingsFields, Snapshot, Use};

const BUCKET: &str = "cache";
const KEYS: std::ops::RangeInclusive<char> = 'a'..='l';

/// One version of an object. Its label is stored as its time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Version {
    label: u64,
    seed: u64,
    bytes: usize,
}

#[derive(Clone, Default)]
pub struct CacheOracle {
    /// What each key had when the store last came to rest, or got in an acknowledged change since.
    certain: BTreeMap<char, Version>,
    /// The change that is on its way: what the key has if it takes effect.
    pending: Option<(char, Option<Version>)>,
    settings: SettingsFields<'static>,
    pending_settings: Option<SettingsFields<'static>>,
    /// The room of whatever the store may not evict.
    footprints: Vec<Rc<Footprint>>,
}

impl CacheOracle {
    /// Checks a snapshot from a moment when no request is on its way, and learns from it. Returns each object with the
    /// bytes that it must have.
    pub fn settle(&mut self, snapshot: &Snapshot, ledger: &Ledger) -> Vec<(Object, Vec<u8>)> {
        let bucket = snapshot.bucket(BUCKET);
        let settings = bucket
            .as_ref()
            .map(|bucket| snapshot.settings(bucket))
            .unwrap_or_default();
        let was_cache = self.settings.is_cache;
        if settings.fields() != self.settings {
            self.settings = self.pending_settings.expect("the settings have changed unasked");
            assert_eq!(settings.fields(), self.settings);
        }
        let may_have_evicted = was_cache || self.settings.is_cache;
        self.pending_settings = None;

        let mut objects = Vec::new();
        let pending = self.pending.take();
        for key in KEYS {
            let mut allowed = vec![self.certain.remove(&key)];
            allowed.extend(pending.filter(|(own, _)| *own == key).map(|(_, version)| version));
            let Some(object) = bucket
                .as_ref()
                .and_then(|bucket| snapshot.object(bucket, &key.to_string()))
            else {
                assert!(
                    may_have_evicted || allowed.contains(&None),
                    "an ordinary bucket has lost {key:?}"
                );
                continue;
            };
            let mut versions = allowed.iter().flatten();
            let Some(&version) = versions.find(|version| version.label == object.modified_ms()) else {
                panic!(
                    "{key:?} has the version {}, and not one of {allowed:?}",
                    object.modified_ms()
                );
            };
            self.certain.insert(key, version);
            objects.push((object, pattern(version.seed, version.bytes)));
        }

        // The bucket and its settings are two entries.
        self.footprints = vec![ledger.add_entry(0), ledger.add_entry(0)];
        if !self.settings.is_cache {
            self.count_all_objects(ledger);
        }
        objects
    }

    fn count_object(&mut self, ledger: &Ledger, bytes: usize) {
        self.footprints.extend([ledger.add_entry(0), ledger.add_blob(bytes)]);
    }

    fn count_all_objects(&mut self, ledger: &Ledger) {
        for version in self.certain.clone().values() {
            self.count_object(ledger, version.bytes);
        }
    }

    /// Takes note that the change which was on its way has been acknowledged.
    fn acknowledge(&mut self) {
        match self.pending.take() {
            Some((key, Some(version))) => drop(self.certain.insert(key, version)),
            Some((key, None)) => drop(self.certain.remove(&key)),
            None => {}
        }
    }
}

pub struct CacheClient {
    pub local: LocalStore<Disk>,
    pub oracle: Rc<RefCell<CacheOracle>>,
    pub surroundings: Rc<Surroundings>,
}

fn stamped(time_ms: u64) -> Description<'static> {
    Description {
        time_ms,
        attributes: b"",
    }
}

impl CacheClient {
    /// Sends so many requests. It ends early once the store has halted.
    pub async fn run(self, requests: u32) {
        for _ in 0..requests {
            match self.any_request().await {
                Ok(()) => self.oracle.borrow_mut().acknowledge(),
                Err(Error::Halted(_)) => return,
                Err(error) => {
                    self.judge(&error);
                    let mut oracle = self.oracle.borrow_mut();
                    (oracle.pending, oracle.pending_settings) = (None, None);
                }
            }
            let snapshot = self.local.store().snapshot();
            self.oracle.borrow_mut().settle(&snapshot, &self.surroundings.ledger);
        }
    }

    fn judge(&self, error: &Error) {
        let settings = self.oracle.borrow().settings;
        match error {
            // The other clients judge when a store may be full. The source of a copy may have been evicted.
            Error::Full | Error::HostFull { .. } | Error::Io { .. } => {}
            Error::Changed => assert!(settings.is_cache),
            Error::QuotaExceeded { .. } => assert!(settings.quota_bytes.is_some() && !settings.is_cache),
            Error::LargerThanCache { bytes, quota_bytes } => assert!(bytes > quota_bytes && settings.is_cache),
            _ => panic!("unexpected: {error}"),
        }
    }

    async fn any_request(&self) -> Result<(), Error> {
        let store = self.local.store();
        let bucket = store.snapshot().bucket(BUCKET);
        let Some(bucket) = bucket else {
            return store.create_bucket(BUCKET, stamped(0)).await.map(drop);
        };
        let key = fastrand::char(KEYS);
        let is_cache = self.oracle.borrow().settings.is_cache;
        if one_in(if is_cache { 24 } else { 4 }) {
            return self.configure(&bucket).await;
        }
        match fastrand::u8(..12) {
            0 => {
                self.oracle.borrow_mut().pending = Some((key, None));
                store.delete_object(&bucket, &key.to_string(), None).await
            }
            1 => self.copy(&bucket, key).await,
            2..4 => {
                store.tick();
                let purpose = one_of(&[Use::Lookup, Use::Load]);
                store.use_object(&store.snapshot(), &bucket, &key.to_string(), purpose);
                Ok(())
            }
            _ => self.put(&bucket, key).await,
        }
    }

    async fn configure(&self, bucket: &Bucket) -> Result<(), Error> {
        let new = SettingsFields {
            quota_bytes: NonZeroU64::new(one_of(&[0, 0, 20_000, 200_000])),
            is_cache: !one_in(3),
            doubts_clock: one_in(2),
            rules: one_of(&[&b""[..], b"rules"]),
        };
        self.oracle.borrow_mut().pending_settings = Some(new);
        self.oracle.borrow_mut().count_all_objects(&self.surroundings.ledger);
        let store = self.local.store();
        let old = store.snapshot().settings(bucket);
        store.configure_bucket(bucket, &old, new).await?;
        assert_eq!(store.snapshot().settings(bucket).fields(), new);
        Ok(())
    }

    fn begin_write(&self, key: char, version: Version) {
        let mut oracle = self.oracle.borrow_mut();
        oracle.pending = Some((key, Some(version)));
        oracle.count_object(&self.surroundings.ledger, version.bytes);
    }

    async fn put(&self, bucket: &Bucket, key: char) -> Result<(), Error> {
        let label = tick();
        let bytes = fastrand::usize(..=one_of(&[100, 9000, 40_000, 100_000]));
        self.begin_write(
            key,
            Version {
                label,
                seed: label,
                bytes,
            },
        );
        let store = self.local.store();
        let text = key.to_string();
        let mut writer = self
            .local
            .writer_for(&Destination::object(bucket, &text), bytes as u64)
            .await?;
        data::append(&self.local, &mut writer, &pattern(label, bytes)).await?;
        match writer.finish().await {
            Ok(content) => store.put_object(bucket, &text, stamped(label), content, None).await?,
            Err(Error::Full) => {
                self.oracle.borrow_mut().pending = Some((key, None));
                return store.commit_one(Change::evict_on_arrival(bucket, &text, None)).await;
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }

    async fn copy(&self, bucket: &Bucket, key: char) -> Result<(), Error> {
        let store = self.local.store();
        let source_key = fastrand::char(KEYS);
        let Some(source) = store.snapshot().object(bucket, &source_key.to_string()) else {
            return Ok(());
        };
        let label = tick();
        let original = self.oracle.borrow().certain[&source_key];
        self.begin_write(key, Version { label, ..original });
        let change = Change::copy_object(&source, bucket, &key.to_string(), stamped(label), None)?;
        store.commit_one(change).await
    }
}

/// How many objects the cache has evicted in this mount.
pub fn evictions(snapshot: &Snapshot) -> u64 {
    let counts = snapshot.bucket(BUCKET).and_then(|bucket| snapshot.usage(&bucket).cache);
    counts.map_or(0, |counts| counts.evictions)
}
