//! A shard's parts of the cluster's buckets: ordinary buckets of its store, which follow the catalog.
//!
//! Each part has a note of its bucket's shards and quota. So the stores alone are enough to make the catalog again.
//!
//! Invariants:
//! - No object of an ordinary bucket is deleted here, whatever the catalog says.
//! - A bucket that is marked for deletion gets no new part.

use std::num::NonZeroU64;

use kantele_runtime::{Device, yield_now};
use kantele_store::{Bucket, Change, Description, Error as StoreError, SettingsFields, Snapshot, Store};
use serde::{Deserialize, Serialize};

use crate::cluster::quota::{Holding, as_quota};
use crate::cluster::records::{BUCKETS_MAX, BucketRecord, Key, ShardName};
use crate::cluster::{Catalog, Cluster, NoPlace, OpenShard, Plan, describe_buckets};
use crate::control::error::Error;
use crate::protocol::metadata::Metadata;

/// A part keeps its note as a header of this name. A bucket has no others, and every release passes them over.
const NOTE_HEADER: &str = "x-kantele-cluster";
/// etcd takes 128 operations and 1.5 MiB in one request, unless it is told otherwise.
const ADOPTIONS_AT_ONCE: usize = 64;
const ADOPTION_BYTES_ENOUGH: usize = 256 << 10;
/// The objects of a cache that has been deleted go in rounds of this many, and in so many rounds between two steps.
const PURGE_OBJECTS: usize = 256;
const PURGE_ROUNDS: usize = 64;
/// How many problems are reported.
const PROBLEMS_MAX: usize = 16;

#[derive(PartialEq, Deserialize, Serialize)]
struct Note {
    cluster: String,
    shards: Vec<ShardName>,
    quota_bytes: u64,
}

impl Note {
    fn of(part: &Bucket) -> Option<Self> {
        let headers = Metadata::decode(part.attributes()).ok()?.headers;
        let (_, text) = headers.iter().find(|(name, _)| name == NOTE_HEADER)?;
        serde_json::from_slice(text).ok()
    }
}

fn attributes_for(cluster: &Cluster, record: &BucketRecord) -> Vec<u8> {
    let note = Note {
        cluster: cluster.name.clone(),
        shards: record.shards.clone(),
        quota_bytes: record.quota_bytes,
    };
    let metadata = Metadata {
        owner: record.owner.clone(),
        tags: record.tags.clone(),
        headers: vec![(
            NOTE_HEADER.into(),
            serde_json::to_vec(&note).expect("a note is plain values"),
        )],
        ..Metadata::default()
    };
    metadata.encode()
}

/// Fails if the store has only some keys of an ordinary bucket. Opened by itself, it would take the other shards' keys.
pub async fn require_whole_buckets<D: Device>(store: &Store<D>) -> Result<(), Error> {
    let note_unless_cache =
        |snapshot: &Snapshot, part: &Bucket| Note::of(part).filter(|_| !snapshot.settings(part).fields().is_cache);
    let notes = describe_buckets(store, BUCKETS_MAX, note_unless_cache).await;
    match notes.into_iter().flatten().find(|note| note.shards.len() > 1) {
        Some(Note { cluster, .. }) => Err(Error::Cluster(format!(
            "this store is a shard of cluster {cluster:?}, and has only a part of its buckets' keys; \
             give it to s3_add_shard, or open it with salvage to read it"
        ))),
        None => Ok(()),
    }
}

/// A part, as the record that it stands for.
struct Found {
    record: BucketRecord,
    cluster: Option<String>,
    has_objects: bool,
}

impl Found {
    fn of(shard: &str, snapshot: &Snapshot, part: &Bucket) -> Self {
        let metadata = Metadata::decode(part.attributes()).unwrap_or_default();
        let settings = snapshot.settings(part);
        let settings = settings.fields();
        let mut record = BucketRecord {
            name: part.name().into(),
            created_ms: part.created_ms(),
            owner: metadata.owner,
            tags: metadata.tags,
            shards: vec![shard.to_owned().into()],
            quota_bytes: settings.quota_bytes.map_or(0, NonZeroU64::get),
            is_cache: settings.is_cache,
            rules: settings.rules.into(),
        };
        let cluster = Note::of(part).map(|note| {
            record.shards = note.shards;
            record.quota_bytes = note.quota_bytes;
            note.cluster
        });
        let has_objects = snapshot.usage(part).objects > 0;
        Self {
            record,
            cluster,
            has_objects,
        }
    }
}

/// Gives the catalog the buckets that a store has and it lacks: all of a new shard's, and else those that hold data.
pub async fn adopt<D: Device>(cluster: &Cluster, shard: &str, store: &Store<D>, is_new: bool) -> Result<(), Error> {
    let found = describe_buckets(store, usize::MAX, |snapshot, part| Found::of(shard, snapshot, part)).await;
    let catalog = cluster.catalog();
    let mut unknown = Vec::new();
    for part in found {
        let record = &part.record;
        if is_new {
            require_fit(cluster, &catalog, shard, &part)?;
        }
        let holds_data = part.has_objects && !record.is_cache;
        if (is_new || holds_data) && !catalog.buckets.contains_key(&record.name) {
            unknown.push(part.record);
        }
    }
    if catalog.buckets.len() + unknown.len() > BUCKETS_MAX && is_new {
        return Err(NoPlace::TooManyBuckets.into());
    }

    while !unknown.is_empty() {
        let mut bytes = 0;
        let has_room = |record: &&BucketRecord| {
            let had_room = bytes < ADOPTION_BYTES_ENOUGH;
            bytes += record.rules.len() + attributes_for(cluster, record).len();
            had_room
        };
        let count = unknown.iter().take(ADOPTIONS_AT_ONCE).take_while(has_room).count();
        let records: Vec<BucketRecord> = unknown.drain(..count).collect();
        let adopting = cluster.change_here(|catalog| {
            let absent = records
                .iter()
                .filter(|record| !catalog.buckets.contains_key(&record.name));
            let writes = absent.map(|record| cluster.put(Key::Bucket(&record.name), record, None));
            Ok::<_, Error>(Plan {
                conditions: Vec::new(),
                writes: writes.collect(),
            })
        });
        adopting.await?;
    }
    Ok(())
}

/// Refuses a new shard with a bucket that no request would find there.
fn require_fit(cluster: &Cluster, catalog: &Catalog, shard: &str, part: &Found) -> Result<(), Error> {
    let record = &part.record;
    let bucket = &record.name;
    let is_clash =
        catalog.buckets.contains_key(bucket) && catalog.latest(record).is_none_or(|known| !known.is_on(shard));
    let problem = match &part.cluster {
        Some(other) if *other != cluster.name => format!("is a shard of cluster {other:?}"),
        _ if !record.is_on(shard) => {
            let names: Vec<&str> = record.shards.iter().map(|name| name.text.as_str()).collect();
            format!("has been one of the shards {names:?}, and must keep its name")
        }
        _ if is_clash => format!("has a bucket {bucket:?}, and the cluster has another of that name"),
        _ => return Ok(()),
    };
    Err(Error::shard(shard, format!("cannot be added: its store {problem}")))
}

/// How far a store has been brought in line with a catalog.
#[derive(Default)]
pub struct Alignment {
    pub problems: Vec<String>,
    pub has_more_to_do: bool,
}

impl Alignment {
    pub fn cut_short() -> Self {
        Self {
            problems: Vec::new(),
            has_more_to_do: true,
        }
    }

    fn note(&mut self, bucket: &str, outcome: Result<(), StoreError>) {
        let problem = match outcome {
            Err(_) if self.problems.len() == PROBLEMS_MAX => return,
            Ok(()) => return,
            Err(StoreError::Changed) => return self.has_more_to_do = true,
            Err(StoreError::BucketNotEmpty) => {
                "has objects here that the cluster does not know of, which are kept".into()
            }
            Err(cause) => format!("cannot follow its record: {cause}"),
        };
        self.problems.push(format!("bucket {bucket:?} {problem}"));
    }
}

/// Makes, changes and deletes a store's buckets, so that it has the parts that the catalog gives the shard.
pub async fn align<D: Device>(cluster: &Cluster, catalog: &Catalog, shard: &OpenShard, store: &Store<D>) -> Alignment {
    let aligner = Aligner {
        cluster,
        catalog,
        shard,
        store,
    };
    let mut alignment = Alignment::default();
    for part in describe_buckets(store, usize::MAX, |_, part| part.clone()).await {
        let record = catalog.buckets.get(part.name());
        if !record.is_some_and(|record| record.created_ms == part.created_ms() && record.is_on(&shard.name)) {
            alignment.note(part.name(), aligner.retire(&part).await);
        }
    }
    for record in catalog.buckets.values().filter(|record| record.is_on(&shard.name)) {
        alignment.note(&record.name, aligner.follow(record).await);
        yield_now().await;
    }
    shard.forget_idle_shares();
    alignment
}

struct Aligner<'a, D> {
    cluster: &'a Cluster,
    catalog: &'a Catalog,
    shard: &'a OpenShard,
    store: &'a Store<D>,
}

impl<D: Device> Aligner<'_, D> {
    /// Deletes a part whose bucket has gone. Only a cache's objects go with it.
    async fn retire(&self, part: &Bucket) -> Result<(), StoreError> {
        let store = self.store;
        for _ in 0..PURGE_ROUNDS {
            let snapshot = store.snapshot();
            let count = if snapshot.settings(part).fields().is_cache {
                PURGE_OBJECTS
            } else {
                0
            };
            let objects = snapshot.objects(part, &[]).take(count);
            let deletions: Vec<_> = objects
                .map(|object| Change::delete_object(part, object.key(), None))
                .collect();
            drop(snapshot);
            if deletions.is_empty() {
                return store.delete_bucket(part).await;
            }
            store.commit(deletions).await.into_iter().collect::<Result<(), _>>()?;
        }
        Err(StoreError::Changed)
    }

    async fn follow(&self, record: &BucketRecord) -> Result<(), StoreError> {
        let attributes = attributes_for(self.cluster, record);
        let part = self.store.snapshot().bucket(&record.name);
        let part = match part {
            Some(part) if part.created_ms() == record.created_ms => part,
            // An earlier bucket of the name could not be retired.
            Some(_) => return Ok(()),
            None => {
                // The part may have been deleted under a mark that is newer than this catalog.
                let latest = self.cluster.catalog();
                if latest.deletions.contains_key(&record.name) || latest.latest(record).is_none() {
                    return Ok(());
                }
                let description = Description {
                    time_ms: record.created_ms,
                    attributes: &attributes,
                };
                self.store.create_bucket(&record.name, description).await?
            }
        };
        // The settings come first: until the note has the new quota, the ceiling counts as one of the old quota.
        self.configure(record, &part).await?;
        if part.attributes() != attributes {
            self.store.describe_bucket(&part, &attributes).await?;
        }
        Ok(())
    }

    async fn configure(&self, record: &BucketRecord, part: &Bucket) -> Result<(), StoreError> {
        let holding = Holding {
            share: self.shard.share_of(&record.name),
            store: self.store,
            bucket: part,
        };
        let _turn = holding.share.turn.lock().await;
        let old = self.store.snapshot().settings(part);
        let has_same_quota = Note::of(part).is_some_and(|note| note.quota_bytes == record.quota_bytes);
        let quota_bytes = match old.fields().quota_bytes {
            _ if record.quota_bytes == 0 => None,
            _ if record.is_cache => Some(as_quota(record.quota_bytes / self.live_shard_count())),
            _ if !record.shares_quota() => NonZeroU64::new(record.quota_bytes),
            Some(ceiling) if has_same_quota => Some(ceiling),
            // The shard asks for more when it needs that.
            _ => Some(as_quota(holding.needed_bytes().min(record.quota_bytes))),
        };
        let new = SettingsFields {
            quota_bytes,
            is_cache: record.is_cache,
            // New rules are meant by the clock as it is.
            doubts_clock: old.fields().doubts_clock && old.fields().rules == record.rules,
            rules: &record.rules,
        };
        if new == old.fields() {
            return Ok(());
        }
        self.store.configure_bucket(part, &old, new).await
    }

    /// With this shard, which may still be opening.
    fn live_shard_count(&self) -> u64 {
        let others = self
            .catalog
            .live_shards
            .iter()
            .filter(|name| name.text != self.shard.name);
        others.count() as u64 + 1
    }
}
