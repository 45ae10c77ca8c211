//! What all threads share of an open store.

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, RwLock};

use futures_channel::{mpsc, oneshot};
use futures_util::future;

use crate::disks::Devices;
use crate::error::{Error, OpenError};
use crate::format::{Record, StoreId};
use crate::health::Health;
use crate::health::lease::Lease;
use crate::index::Index;
use crate::space::{Content, Shortage, Space};

/// Further callers wait.
pub const COMMITS_QUEUED_MAX: usize = 16_384;

pub type Decide = Arc<dyn Fn(&Index) -> Result<Vec<Record<Content>>, Error> + Send + Sync>;
pub type Reply = oneshot::Sender<Result<(), Shortage>>;
/// Ends when a checkpoint has.
pub type Done = future::Shared<oneshot::Receiver<()>>;

pub enum Request<D> {
    Commit(Decide, Reply),
    /// The reply also says whether the checkpoint was already running.
    Checkpoint(oneshot::Sender<(Done, bool)>),
    AddDevice(D, oneshot::Sender<Result<(), OpenError>>),
}

pub struct StoreState<D> {
    pub id: StoreId,
    pub devices: Devices<D>,
    pub health: Arc<Health>,
    pub space: Arc<Space>,
    pub lease: Arc<Lease>,
    /// Only what is durable. The lock is held for one reference count.
    pub published: RwLock<Index>,
    pub next_id: AtomicU64,
    /// A commit keeps its place until it leaves the queue, even if its caller has gone.
    pub places: Arc<async_lock::Semaphore>,
    pub requests: mpsc::UnboundedSender<Request<D>>,
    /// What a salvage had to pass over.
    pub losses: Vec<String>,
}
