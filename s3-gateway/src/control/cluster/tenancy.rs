//! A shard's store, from its opening on this target to its close.
//!
//! Invariants:
//! - Only a shard that is new or forgotten is formatted, or one whose store was in RAM.
//! - A shard's record is written after the records of its store's buckets. So a crash between them leaves it new.

use std::cell::{Cell, RefCell};
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::{Either, select};
use kantele_etcd::Revision;
use kantele_runtime::{Device, Durability, sleep, timeout};
use kantele_store::{Succession, store_id_on};

use super::parts::{self, Alignment};
use crate::cluster::records::{Key, SHARDS_MAX, ShardRecord};
use crate::cluster::{Catalog, Cluster, OpenShard, Plan};
use crate::config::{ShardConfig, StoreConfig};
use crate::control::error::Error;
use crate::control::open_store::{Claim, Host, OpenStore};
use crate::state::{GatewayState, Role, Worker};

pub const NO_FAILOVER: &str = "does not fail over, since not all of its bdevs have reservations that last";
/// A read of a superblock that takes longer shows that the storage is out of reach.
const PROBE_TIME_MAX: Duration = Duration::from_secs(5);
const DRAIN_INTERVAL: Duration = Duration::from_millis(5);
const LEASE_CHECK_INTERVAL: Duration = Duration::from_millis(250);
/// The pause before a store that could not follow the catalog tries again.
const REALIGN_PAUSE: Duration = Duration::from_secs(2);

/// What it takes to open a shard's store.
#[derive(Clone)]
pub struct Premises<D: Device> {
    pub state: Arc<GatewayState<D>>,
    pub cluster: Arc<Cluster>,
    pub config: ShardConfig,
    pub devices: Vec<D>,
    pub host: fn() -> Host,
}

impl<D: Device> Premises<D> {
    fn is_in_memory(&self) -> bool {
        self.devices
            .iter()
            .all(|device| device.info().durability == Durability::Volatile)
    }

    /// Fails unless the bdevs hold the store that etcd knows, or the shard is new. Returns etcd's record, if that holds.
    pub async fn check_store<'a>(&self, catalog: &'a Catalog) -> Result<Option<&'a ShardRecord>, Error> {
        let ShardConfig { name, bdev_names, .. } = &self.config;
        let refuse = |predicate: String| Err(Error::shard(name, predicate));
        let silent = |_| Error::Cluster(format!("the bdevs {bdev_names:?} do not answer"));
        let found = timeout(PROBE_TIME_MAX, store_id_on(&self.devices))
            .await
            .map_err(silent)??;
        let found = found.map(hex::encode);

        let Some(record) = catalog.shards.get(name) else {
            let mut others = catalog.shards.iter();
            if let Some((other, _)) = others.find(|(_, record)| Some(&record.store_id) == found.as_ref()) {
                return refuse(format!(
                    "cannot have the store on {bdev_names:?}, which is shard {other:?}"
                ));
            }
            if found.is_none() && catalog.awaited_shards.contains(name) && !self.is_in_memory() {
                return refuse(format!(
                    "has keys of the cluster's buckets, but {bdev_names:?} hold no store, and were left untouched. \
                     If its store is lost, call s3_remove_shard with forget"
                ));
            }
            if catalog.shards.len() >= SHARDS_MAX {
                return refuse(format!("cannot be added: a cluster may have {SHARDS_MAX} shards"));
            }
            return Ok(None);
        };
        let was_in_own_memory = self.is_in_memory() && record.in_memory_of.as_ref() == Some(&self.cluster.address);
        let holding = match found {
            Some(id) if id == record.store_id => return Ok(Some(record)),
            None if was_in_own_memory => return Ok(None),
            Some(id) => format!("hold the store {id}"),
            None => "hold no store".into(),
        };
        refuse(format!(
            "has the store {} in etcd, but {bdev_names:?} {holding}, and were left untouched. \
             If that store is lost, call s3_remove_shard with forget",
            record.store_id
        ))
    }

    /// Opens the store of a shard that this target owns, and makes it known to the cluster.
    pub async fn open(&self) -> Result<Tenancy<D>, Error> {
        let config = &self.config;
        let is_new = self.check_store(&self.cluster.catalog()).await?.is_none();
        let store_config = StoreConfig {
            bdev_names: config.bdev_names.clone(),
            create_if_blank: config.create_if_blank && is_new,
            salvage: false,
            max_objects: config.max_objects,
            index_memory_mib: config.index_memory_mib,
            takeover: config.takeover,
            allow_unsafe_mirror: config.allow_unsafe_mirror,
        };
        // etcd has no say over the owner of a store that is no shard yet.
        let succession = if is_new {
            Succession::IfSilent
        } else {
            Succession::IfFenced
        };

        let cluster = self.cluster.clone();
        let lease = cluster.lease.id();
        let is_entitled = Box::new(move || cluster.lease.holds(lease));

        let has_trouble = Rc::new(Cell::new(false));
        let noted_trouble = has_trouble.clone();
        let mut host = (self.host)();
        // Targets on one machine differ in their addresses.
        host.process.host.clone_from(&self.cluster.address);
        host.on_trouble = Rc::new(move || noted_trouble.set(true));
        let shard = OpenShard::new(config.name.clone());
        let role = Role::Shard(shard.clone());
        let store = OpenStore::open(
            self.state.clone(),
            role,
            store_config,
            self.devices.clone(),
            host,
            Claim {
                succession,
                is_entitled,
            },
        )
        .await?;

        if let Err(error) = self.register(&store, is_new).await {
            store.close().await;
            return Err(error);
        }
        log::info!("this target owns shard {:?}", config.name);
        Ok(Tenancy {
            state: self.state.clone(),
            cluster: self.cluster.clone(),
            store,
            shard,
            has_trouble,
            last_seen_bdevs: Cell::new(Instant::now()),
            followed: RefCell::default(),
        })
    }

    async fn register(&self, store: &OpenStore<D>, is_new: bool) -> Result<(), Error> {
        let cluster = &self.cluster;
        let name = &self.config.name;
        parts::adopt(cluster, name, store.store()?, is_new).await?;
        let record = ShardRecord {
            store_id: store.status()?.id,
            is_fenced: store.is_fenced(),
            in_memory_of: self.is_in_memory().then(|| cluster.address.clone()),
        };
        let registering = cluster.change_here(|catalog| {
            let owner = catalog
                .owners
                .get(name)
                .filter(|owner| owner.lease == cluster.lease.id());
            let owner = owner.ok_or_else(|| Error::shard(name, "has been lost while it was opened"))?;
            if catalog.shards.get(name) == Some(&record) {
                return Ok::<_, Error>(Plan::default());
            }
            Ok(Plan {
                conditions: vec![cluster.condition(Key::Owner(name), owner.written)],
                writes: vec![
                    cluster.put(Key::Shard(name), &record, None),
                    cluster.delete(Key::Forgotten(name)),
                ],
            })
        });
        registering.await.map(drop)
    }
}

/// The last time that a store was brought in line with the catalog.
struct Followed {
    catalog: Arc<Catalog>,
    at: Instant,
    alignment: Alignment,
}

impl Followed {
    fn is_outdated_by(&self, catalog: &Catalog) -> bool {
        let is_retry_due = !self.alignment.problems.is_empty() && self.at.elapsed() > REALIGN_PAUSE;
        // Marks and owners can go with their leases, and so without a new version.
        is_retry_due
            || self.alignment.has_more_to_do
            || catalog.version != self.catalog.version
            || catalog.deletions.len() != self.catalog.deletions.len()
            || catalog.live_shards.len() != self.catalog.live_shards.len()
    }
}

pub struct Tenancy<D: Device> {
    state: Arc<GatewayState<D>>,
    cluster: Arc<Cluster>,
    pub store: OpenStore<D>,
    pub shard: Arc<OpenShard>,
    /// Set when the store has halted, and a new mount is likely to work.
    has_trouble: Rc<Cell<bool>>,
    /// When the store was last seen to have its bdevs.
    last_seen_bdevs: Cell<Instant>,
    followed: RefCell<Option<Followed>>,
}

impl<D: Device> Tenancy<D> {
    pub fn wants_remount(&self) -> bool {
        self.has_trouble.take() && self.store.needs_remount()
    }

    pub async fn remount(&mut self) {
        self.store.remount().await;
        self.followed.take();
    }

    /// Whether the store has its own lease, and no bdev has halted it.
    pub fn has_bdevs(&self) -> bool {
        self.store.lease().is_valid() && !self.store.needs_remount()
    }

    pub fn time_without_bdevs(&self) -> Duration {
        if self.has_bdevs() {
            self.last_seen_bdevs.set(Instant::now());
        }
        self.last_seen_bdevs.get().elapsed()
    }

    /// Brings the store's buckets in line with the catalog, if they are not. Returns false if they have never been.
    pub async fn follow_catalog(&self) -> bool {
        let catalog = self.cluster.catalog();
        let is_outdated = self
            .followed
            .borrow()
            .as_ref()
            .is_none_or(|last| last.is_outdated_by(&catalog));
        if let Ok(store) = self.store.store()
            && store.lease().is_valid()
            && (self.shard.take_lost_bucket() || is_outdated)
        {
            let aligning = pin!(parts::align(&self.cluster, &catalog, &self.shard, store));
            // A steward that waited for bdevs which do not answer could not let its shard go.
            let outcome = match select(aligning, pin!(self.until_bdevs_are_silent())).await {
                Either::Left((alignment, _)) => alignment,
                Either::Right(_) => Alignment::cut_short(),
            };
            self.note_alignment(catalog.clone(), outcome);
        }
        self.followed.borrow().is_some()
    }

    fn note_alignment(&self, catalog: Arc<Catalog>, alignment: Alignment) {
        let known_problems = self.problems();
        for problem in alignment
            .problems
            .iter()
            .filter(|problem| !known_problems.contains(problem))
        {
            log::error!("shard {:?}: {problem}", self.shard.name);
        }
        let at = Instant::now();
        self.followed.replace(Some(Followed { catalog, at, alignment }));
    }

    async fn until_bdevs_are_silent(&self) {
        while self.store.lease().is_valid() {
            sleep(LEASE_CHECK_INTERVAL).await;
        }
    }

    pub fn applied(&self) -> Option<Revision> {
        Some(self.followed.borrow().as_ref()?.catalog.version)
    }

    /// What has kept the store from following the catalog.
    pub fn problems(&self) -> Vec<String> {
        let followed = self.followed.borrow();
        followed
            .iter()
            .flat_map(|last| last.alignment.problems.clone())
            .collect()
    }

    /// Keeps new requests out, and returns whether the running ones have ended in time.
    pub async fn drain(&self, time_max: Duration) -> bool {
        self.shard.admit(false);
        let shard = self.shard.clone();
        let is_serving = async move |worker: Rc<Worker<D>>| worker.is_serving(&shard.name);
        let draining = async {
            while self.state.on_each_worker(is_serving.clone()).await.contains(&true) {
                sleep(DRAIN_INTERVAL).await;
            }
        };
        timeout(time_max, draining).await.is_ok()
    }

    pub async fn close(self) {
        self.shard.admit(false);
        self.store.close().await;
    }
}
