//! What outlives a request: the state of the whole gateway, and each worker thread's part of it.
//!
//! Invariants:
//! - There is at least one worker.
//! - [`Settings`] are replaced whole and never changed in place, so a request sees one version of them.
//! - A request sees every replacement that ended before the request began, on whichever worker it runs.
//! - A request writes to nothing in [`GatewayState`], but for one in [`REQUEST_IDS_AT_ONCE`].
//! - The budget's limit is that of the current settings.
//! - A [`Worker`] is used only on the thread that made it.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, RwLock};
use std::time::Duration;

use futures_util::future::join_all;
use kantele_runtime::{BufferPool, Device, OutOfMemory, PerThread, Remote};
use kantele_store::limits::CHUNK_BYTES;
use kantele_store::{Bucket, Error as StoreError, LocalStore, Store};

use crate::access_log::AccessLog;
use crate::budget::Budget;
use crate::cluster::{OpenShard, Peers, View};
use crate::config::Options;
use crate::http::Strangers;
use crate::protocol::auth::{SigningKeys, Users};
use crate::protocol::lifecycle::Day;
use crate::protocol::time;
use crate::stats::Stats;

/// The size of each I/O buffer. The bdevs and the NICs share these buffers.
const BUFFER_BYTES: usize = 256 << 10;
const BUFFERS_PER_WORKER: usize = 256;
/// How many of a worker's buffers its uploads and copies may hold. When their writes hang, the rest serve reads, and
/// are enough for reading ahead, which stops at the pool's last quarter.
const WRITE_BUFFERS_MAX: usize = BUFFERS_PER_WORKER / 8 * 5;
/// Request ids start at the time in milliseconds, shifted by this many bits, so that a restart repeats none.
const REQUEST_ID_COUNTER_BITS: u32 = 20;
/// How many request ids a worker takes from the common counter.
const REQUEST_IDS_AT_ONCE: u64 = 4096;

const _: () = assert!(
    WRITE_BUFFERS_MAX < BUFFERS_PER_WORKER / 4 * 3,
    "hung writes leave buffers to read ahead with"
);
const _: () = assert!(BUFFER_BYTES.is_multiple_of(CHUNK_BYTES), "a buffer holds whole chunks");

/// Everything that the operator can change while requests run.
#[derive(Clone, Default)]
pub struct Settings {
    pub options: Options,
    /// When the option `lifecycle_day_seconds` got its value.
    pub lifecycle_day_set_ms: u64,
    pub users: Arc<Users>,
    pub access_log: Option<Arc<AccessLog>>,
    /// Why requests find no store, if that is not the operator's doing.
    pub store_outage: Option<String>,
    /// Present while the target is in a cluster. The users are then those of its catalog.
    pub cluster: Option<View>,
}

impl Settings {
    pub fn idle_timeout(&self) -> Duration {
        Duration::from_secs(self.options.idle_timeout_seconds.into())
    }

    /// The day of a bucket's rules. The option leaves older buckets alone, or it would delete their objects early.
    pub fn lifecycle_day(&self, bucket: &Bucket) -> Day {
        if bucket.created_ms() < self.lifecycle_day_set_ms {
            return Day::REAL;
        }
        let ms = 1000 * u64::from(self.options.lifecycle_day_seconds);
        Day { ms }
    }
}

/// One worker's hold on one version of the settings. Requests count their references here, where no other thread looks.
pub struct WorkerSettings {
    version: u64,
    pub settings: Arc<Settings>,
    pub signing_keys: SigningKeys,
}

/// The state that all threads of the gateway share.
pub struct GatewayState<D: Device> {
    settings: RwLock<Arc<Settings>>,
    /// Counts the replacements of `settings`. It is raised after each.
    settings_version: AtomicU64,
    pub budget: Arc<Budget>,
    pub strangers: Strangers,
    /// The threads that serve connections.
    pub workers: Vec<Remote>,
    pub per_worker: PerThread<Worker<D>>,
    pub rdma: kantele_rdma::Engine,
    next_request_id: AtomicU64,
}

impl<D: Device> GatewayState<D> {
    pub fn new(workers: Vec<Remote>) -> Self {
        assert!(!workers.is_empty());
        let state = Self {
            settings: RwLock::default(),
            settings_version: AtomicU64::new(0),
            budget: Arc::default(),
            strangers: Strangers::default(),
            workers,
            per_worker: PerThread::default(),
            rdma: kantele_rdma::Engine::default(),
            next_request_id: AtomicU64::new(time::now_ms() << REQUEST_ID_COUNTER_BITS),
        };
        state.limit_budget(&Settings::default());
        state
    }

    pub fn settings(&self) -> Arc<Settings> {
        self.settings.read().unwrap().clone()
    }

    /// Makes new settings current. Requests that are running keep the old ones.
    pub fn replace_settings(self: &Arc<Self>, settings: Settings) {
        self.limit_budget(&settings);
        *self.settings.write().unwrap() = Arc::new(settings);
        self.settings_version.fetch_add(1, Ordering::Release);

        // An idle worker would otherwise keep an old access log open, and the secrets of removed users.
        for worker in &self.workers {
            let state = self.clone();
            worker.call(move || {
                if let Some(worker) = state.per_worker.get() {
                    state.settings_for(&worker);
                }
            });
        }
    }

    fn limit_budget(&self, settings: &Settings) {
        let budget_bytes = (settings.options.connection_memory_mib as usize) << 20;
        self.budget.set_limit(budget_bytes);
    }

    /// The current settings, as this worker holds them.
    pub fn settings_for(&self, worker: &Worker<D>) -> Rc<WorkerSettings> {
        let mut held = worker.settings.borrow_mut();
        if held.version != self.settings_version.load(Ordering::Acquire) {
            *held = self.hold_settings();
        }
        held.clone()
    }

    fn hold_settings(&self) -> Rc<WorkerSettings> {
        // The version is read first. If the settings are newer than it says, they are only fetched once more.
        let version = self.settings_version.load(Ordering::Acquire);
        Rc::new(WorkerSettings {
            version,
            settings: self.settings(),
            signing_keys: SigningKeys::default(),
        })
    }

    pub fn new_request_id(&self, worker: &Worker<D>) -> u64 {
        let mut ids = worker.request_ids.borrow_mut();
        ids.next().unwrap_or_else(|| {
            let first = self.next_request_id.fetch_add(REQUEST_IDS_AT_ONCE, Ordering::Relaxed);
            *ids = first + 1..first + REQUEST_IDS_AT_ONCE;
            first
        })
    }

    /// Gives the calling worker its state, with its I/O buffers, unless it has that.
    pub fn start_worker(&self) -> Result<(), OutOfMemory> {
        if self.per_worker.get().is_some() {
            return Ok(());
        }
        let memory = D::allocate(BUFFERS_PER_WORKER * BUFFER_BYTES)?;
        let pool = BufferPool::new(memory, BUFFER_BYTES);
        let write_buffers = pool.share(WRITE_BUFFERS_MAX);
        self.per_worker.set(Rc::new(Worker {
            rdma: kantele_rdma::LocalEngine::new(pool.clone(), write_buffers.clone(), &self.rdma),
            pool,
            write_buffers,
            store: RefCell::default(),
            shards: RefCell::default(),
            peers: Peers::new(self.budget.clone()),
            stats: RefCell::default(),
            settings: RefCell::new(self.hold_settings()),
            request_ids: RefCell::default(),
        }));
        Ok(())
    }

    /// The calling worker's way into a store, if that is open.
    pub fn local_store(&self, role: &Role) -> Option<LocalStore<D>> {
        self.per_worker.get()?.local_store(role)
    }

    /// Runs background work on an open store. The caller must stop that work before the store closes.
    pub fn start_chore(self: &Arc<Self>, role: Role, work: impl AsyncFnOnce(LocalStore<D>) + Send + 'static) {
        // The last worker is the least likely to be the one that commits.
        let worker = self.workers.last().expect("there is a worker");
        let state = self.clone();
        let chore = worker.run(async move || {
            let local = state.local_store(&role);
            work(local.expect("the store stays open until its chores have stopped")).await;
        });
        // The chore runs to its end although nobody awaits it.
        drop(chore);
    }

    /// Runs `work` on every worker that has been started, all at once, and returns the results.
    pub async fn on_each_worker<T, F>(
        self: &Arc<Self>,
        work: impl FnOnce(Rc<Worker<D>>) -> F + Clone + Send + 'static,
    ) -> Vec<T>
    where
        T: Send + 'static,
        F: Future<Output = T> + 'static,
    {
        let start_on = |worker: &Remote| {
            let state = self.clone();
            let work = work.clone();
            worker.run(async move || {
                let worker = state.per_worker.get()?;
                Some(work(worker).await)
            })
        };
        let results = join_all(self.workers.iter().map(start_on)).await;
        results.into_iter().flatten().collect()
    }
}

/// What an open store is to the target.
#[derive(Clone)]
pub enum Role {
    /// The one store of a target that is in no cluster.
    Sole,
    Shard(Arc<OpenShard>),
}

/// One worker's way into a shard. Each request to the shard holds a reference, so that a handover can wait for it.
pub struct ServedShard<D: Device> {
    pub local: LocalStore<D>,
    pub open: Arc<OpenShard>,
}

/// The part of the gateway's state that belongs to one worker thread.
pub struct Worker<D: Device> {
    /// All of the thread's I/O buffers.
    pub pool: BufferPool,
    /// The writers' share of the pool. Every buffer whose bytes go to a device comes from it.
    pub write_buffers: BufferPool,
    /// The store of a target that is in no cluster.
    store: RefCell<Option<LocalStore<D>>>,
    /// By their names.
    shards: RefCell<BTreeMap<String, Rc<ServedShard<D>>>>,
    pub peers: Rc<Peers>,
    pub rdma: kantele_rdma::LocalEngine,
    pub stats: RefCell<Stats>,
    settings: RefCell<Rc<WorkerSettings>>,
    /// The request ids that this worker has taken and not used.
    request_ids: RefCell<Range<u64>>,
}

impl<D: Device> Worker<D> {
    /// Lets this thread's requests find a store.
    pub fn attach_store(&self, role: &Role, store: &Store<D>) -> Result<(), StoreError> {
        let local = store.local_with_write_share(self.pool.clone(), self.write_buffers.clone())?;
        match role {
            Role::Sole => drop(self.store.replace(Some(local))),
            Role::Shard(open) => {
                let open = open.clone();
                let mut shards = self.shards.borrow_mut();
                shards.insert(open.name.clone(), Rc::new(ServedShard { local, open }));
            }
        }
        Ok(())
    }

    /// Takes a store away from this thread's requests, and waits for their I/O.
    pub async fn detach_store(&self, role: &Role) {
        let Some(local) = self.local_store(role) else { return };
        match role {
            Role::Sole => drop(self.store.take()),
            Role::Shard(open) => drop(self.shards.borrow_mut().remove(&open.name)),
        }
        local.close().await;
    }

    pub fn local_store(&self, role: &Role) -> Option<LocalStore<D>> {
        match role {
            Role::Sole => self.store.borrow().clone(),
            Role::Shard(open) => Some(self.shard(&open.name)?.local.clone()),
        }
    }

    pub fn shard(&self, name: &str) -> Option<Rc<ServedShard<D>>> {
        self.shards.borrow().get(name).cloned()
    }

    /// Whether a request to this shard is running on this thread.
    pub fn is_serving(&self, shard: &str) -> bool {
        let shards = self.shards.borrow();
        shards.get(shard).is_some_and(|served| Rc::strong_count(served) > 1)
    }
}
