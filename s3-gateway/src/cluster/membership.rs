//! One target's place in its cluster: the latest catalog, and changing that.
//!
//! Invariants:
//! - Nothing is written to an etcd that lacks the identity which this target has joined.
//! - A change is planned on the catalog that it is applied to, so changes behave as if made one after another.
//! - A commit that has returned is in this target's catalog.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, RwLock};
use std::time::Duration;

use event_listener::Event;
use kantele_etcd::{Condition, Etcd, LeaseId, Revision, Write};
use kantele_runtime::timeout;
use serde::Serialize;

use super::catalog::{Catalog, home_among};
use super::lease::TargetLease;
use super::records::{BucketRecord, Key, ShardName};
use super::stamp::StampKey;
use crate::http::Dialler;
use crate::protocol::error::{Code, S3Error};

/// How long a change may wait for other changes.
const CHANGE_TIME_MAX: Duration = Duration::from_secs(20);
/// How long etcd may take to report a write that it has confirmed.
const ECHO_TIME_MAX: Duration = Duration::from_secs(5);

/// Why the cluster cannot do something now. A change that gets this error may have happened.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Unavailable {
    #[error("this target has no lease from etcd, which is out of reach or has lost its quorum")]
    NoLease,
    #[error("etcd cannot be used: {0}")]
    Etcd(kantele_etcd::Error),
    #[error("etcd does not report its changes in time")]
    Late,
}

// With thiserror's `from`, the cause would be a source too, and so be printed twice.
impl From<kantele_etcd::Error> for Unavailable {
    fn from(cause: kantele_etcd::Error) -> Self {
        Self::Etcd(cause)
    }
}

impl From<Unavailable> for S3Error {
    fn from(cause: Unavailable) -> Self {
        match cause {
            // etcd's addresses are none of a client's business.
            Unavailable::Etcd(_) => Code::ServiceUnavailable.because("etcd is out of reach, or has lost its quorum"),
            cause => Code::ServiceUnavailable.because(cause.to_string()),
        }
    }
}

pub struct Cluster {
    pub name: String,
    /// This target's URL, by which the cluster knows it.
    pub address: String,
    pub lease_time: Duration,
    pub lease: TargetLease,
    pub etcd: Etcd,
    pub(super) dialler: Dialler,
    pub stamp_key: StampKey,
    prefix: String,
    catalog: RwLock<Arc<Catalog>>,
    /// Notified for each new catalog, and for whatever else a waiter may be waiting for.
    news: Event,
    /// Held for each change, so that this target's changes do not spoil each other's plans.
    changing: async_lock::Mutex<()>,
    /// The buckets that this target's requests are deleting.
    deleting: Mutex<BTreeSet<String>>,
}

impl Cluster {
    /// The start of all of a cluster's keys in etcd.
    pub fn prefix_of(name: &str) -> String {
        format!("/kantele/{name}/")
    }

    pub fn new(
        name: String,
        address: String,
        lease_time: Duration,
        etcd: Etcd,
        dialler: Dialler,
        catalog: Arc<Catalog>,
    ) -> Self {
        Self {
            prefix: Self::prefix_of(&name),
            name,
            address,
            lease_time,
            lease: TargetLease::default(),
            etcd,
            dialler,
            stamp_key: StampKey::new(&catalog.identity.secret),
            catalog: RwLock::new(catalog),
            news: Event::new(),
            changing: async_lock::Mutex::new(()),
            deleting: Mutex::default(),
        }
    }

    pub fn catalog(&self) -> Arc<Catalog> {
        self.catalog.read().unwrap().clone()
    }

    pub fn set_catalog(&self, catalog: Arc<Catalog>) {
        *self.catalog.write().unwrap() = catalog;
        self.wake_waiters();
    }

    pub fn wake_waiters(&self) {
        self.news.notify(usize::MAX);
    }

    /// Ends at the first news after this call.
    pub fn news(&self) -> impl Future<Output = ()> + use<> {
        self.news.listen()
    }

    /// Waits for a catalog that `is_ready` accepts, and returns whether one has come in time.
    pub async fn wait_for(&self, time_max: Duration, is_ready: impl Fn(&Catalog) -> bool) -> bool {
        let waiting = async {
            loop {
                let news = self.news();
                if is_ready(&self.catalog()) {
                    return;
                }
                news.await;
            }
        };
        timeout(time_max, waiting).await.is_ok()
    }

    /// Whether this target's lease holds, and the catalog is at least as new as that lease.
    pub fn is_current(&self, catalog: &Catalog) -> bool {
        let own = catalog.targets.get(&self.address);
        own.is_some_and(|target| self.lease.holds(target.lease))
    }

    pub fn condition(&self, key: Key<'_>, written: Revision) -> Condition {
        let key = key.under(&self.prefix);
        Condition { key, written }
    }

    /// Writes a record. With a lease, it goes when that ends.
    pub fn put(&self, key: Key<'_>, record: &impl Serialize, lease: Option<LeaseId>) -> Write {
        Write::Put {
            key: key.under(&self.prefix),
            value: serde_json::to_vec(record).expect("records are plain values"),
            lease,
        }
    }

    pub fn delete(&self, key: Key<'_>) -> Write {
        let key = key.under(&self.prefix);
        Write::Delete { key }
    }

    /// Makes the writes if the conditions hold, and then returns their revision.
    pub async fn commit(
        &self,
        mut conditions: Vec<Condition>,
        writes: Vec<Write>,
    ) -> Result<Option<Revision>, Unavailable> {
        conditions.push(self.condition(Key::Identity, self.catalog().identity_written));
        let Some(revision) = self.etcd.commit(conditions, writes).await? else {
            return Ok(None);
        };
        if !self.wait_for(ECHO_TIME_MAX, |now| now.revision >= revision).await {
            return Err(Unavailable::Late);
        }
        Ok(Some(revision))
    }

    /// As [`Self::change_here`], and then waits for the other targets to follow.
    pub async fn change<E: From<Unavailable>>(&self, plan: impl Fn(&Catalog) -> Result<Plan, E>) -> Result<(), E> {
        let version = self.change_here(plan).await?;
        self.wait_for_all_targets(version).await;
        Ok(())
    }

    /// Commits what `plan` makes of the latest catalog, and returns the version that has the change.
    pub async fn change_here<E: From<Unavailable>>(
        &self,
        plan: impl Fn(&Catalog) -> Result<Plan, E>,
    ) -> Result<Revision, E> {
        let catalog = self.catalog();
        // What has nothing to do waits for no other change.
        if self.is_current(&catalog) && plan(&catalog)?.writes.is_empty() {
            return Ok(catalog.version);
        }
        let changing = async {
            let _turn = self.changing.lock().await;
            loop {
                let news = self.news();
                let catalog = self.catalog();
                if !self.is_current(&catalog) {
                    return Err(Unavailable::NoLease.into());
                }
                let Plan {
                    mut conditions,
                    mut writes,
                } = plan(&catalog)?;
                if writes.is_empty() {
                    return Ok(catalog.version);
                }
                conditions.push(self.condition(Key::Version, catalog.version));
                writes.push(self.put(Key::Version, &(), None));
                if let Some(revision) = self.commit(conditions, writes).await? {
                    return Ok(revision);
                }
                news.await;
            }
        };
        timeout(CHANGE_TIME_MAX, changing)
            .await
            .map_err(|_| Unavailable::Late)?
    }

    /// Waits until every target has followed a change. One that has not within half a lease has most likely stopped.
    pub async fn wait_for_all_targets(&self, version: Revision) {
        let have_followed = |now: &Catalog| now.targets.values().all(|target| target.applied >= version);
        self.wait_for(self.lease_time / 2, have_followed).await;
    }

    /// Notes that a request is deleting a bucket, for as long as the result is kept. `None` if another one is.
    pub fn begin_deleting<'a>(&'a self, bucket: &'a str) -> Option<Deleting<'a>> {
        let is_first = self.deleting.lock().unwrap().insert(bucket.into());
        is_first.then(|| Deleting { cluster: self, bucket })
    }

    /// A bucket that this target has marked for a deletion which has failed, or whose client has hung up.
    pub fn abandoned_deletion<'a>(&self, catalog: &'a Catalog) -> Option<&'a str> {
        let deleting = self.deleting.lock().unwrap();
        let mut marks = catalog.deletions.iter();
        let (name, _) = marks.find(|(name, mark)| mark.lease == self.lease.id() && !deleting.contains(*name))?;
        Some(name)
    }
}

pub struct Deleting<'a> {
    cluster: &'a Cluster,
    bucket: &'a str,
}

impl Drop for Deleting<'_> {
    fn drop(&mut self) {
        self.cluster.deleting.lock().unwrap().remove(self.bucket);
        self.cluster.wake_waiters();
    }
}

/// A change to the catalog.
#[derive(Default)]
pub struct Plan {
    /// Conditions on the records that change without a new version: those that go with a lease.
    pub conditions: Vec<Condition>,
    pub writes: Vec<Write>,
}

impl From<Write> for Plan {
    fn from(write: Write) -> Self {
        Self {
            conditions: Vec::new(),
            writes: vec![write],
        }
    }
}

/// The cluster as one request sees it.
#[derive(Clone)]
pub struct View {
    pub cluster: Arc<Cluster>,
    pub catalog: Arc<Catalog>,
}

impl View {
    pub fn latest(cluster: &Arc<Cluster>) -> Self {
        Self {
            cluster: cluster.clone(),
            catalog: cluster.catalog(),
        }
    }

    pub fn require_current(&self) -> Result<(), Unavailable> {
        if self.cluster.is_current(&self.catalog) {
            return Ok(());
        }
        Err(Unavailable::NoLease)
    }

    /// A bucket that takes requests. A target that may have missed changes never says that there is none.
    pub fn bucket(&self, name: &str) -> Result<&Arc<BucketRecord>, S3Error> {
        let Some(bucket) = self.catalog.buckets.get(name) else {
            self.require_current()?;
            self.catalog.require_all_shards()?;
            return Err(kantele_store::Error::NoSuchBucket.into());
        };
        if self.catalog.deletions.contains_key(name) {
            return Code::ServiceUnavailable.fail("The bucket is being deleted");
        }
        Ok(bucket)
    }

    /// The shards that a bucket's keys are spread over now. There is at least one.
    pub fn shards_of<'a>(&'a self, bucket: &'a BucketRecord) -> Result<&'a [ShardName], S3Error> {
        match self.catalog.shards_of(bucket) {
            [] => Code::ServiceUnavailable.fail("No shard is live"),
            shards => Ok(shards),
        }
    }

    /// The shard that has a key.
    pub fn home<'a>(&'a self, bucket: &'a BucketRecord, key: &str) -> Result<&'a str, S3Error> {
        Ok(home_among(self.shards_of(bucket)?, &bucket.name, key).expect("there is a shard"))
    }
}
