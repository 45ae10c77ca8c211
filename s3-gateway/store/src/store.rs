//! The handle that all threads share.

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, RwLock};

use futures_channel::{mpsc, oneshot};
use kantele_runtime::{BufferPool, Device};

use crate::disks::Devices;
use crate::format::{BLOCK_BYTES, Record, StoreId};
use crate::index::Index;
use crate::owner::Request;
use crate::space::{Shortage, Space};
use crate::{Error, Lease, LocalStore, OpenError, Snapshot};

/// The first wait may be for a checkpoint that began before the deletes that make room.
const CHECKPOINT_WAITS_MAX: usize = 2;
/// Whoever waits pauses the unmapping, so only a host that is full can make it wait again.
const UNMAP_WAITS_MAX: usize = 16;

/// Further callers wait.
pub(crate) const COMMITS_QUEUED_MAX: usize = 16_384;

pub(crate) struct Shared<D> {
    pub id: StoreId,
    pub devices: Devices<D>,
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

#[derive(Clone)]
pub struct Store<D> {
    pub(crate) shared: Arc<Shared<D>>,
}

#[derive(Clone, Debug)]
pub struct Status {
    pub id: [u8; 16],
    pub capacity_bytes: u64,
    pub free_bytes: u64,
    pub objects: u64,
    /// Why writes are refused, if they are.
    pub refusal: Option<Error>,
    /// The damage that a salvage passed over.
    pub losses: Vec<String>,
}

impl<D: Device> Store<D> {
    pub fn snapshot(&self) -> Snapshot {
        Snapshot(self.shared.published.read().unwrap().clone())
    }

    pub fn status(&self) -> Status {
        let (total, free) = self.shared.space.blocks();
        Status {
            id: self.shared.id,
            capacity_bytes: total * BLOCK_BYTES as u64,
            free_bytes: free * BLOCK_BYTES as u64,
            objects: self.snapshot().0.objects,
            refusal: self.shared.space.refusal(),
            losses: self.shared.losses.clone(),
        }
    }

    /// What a snapshot holds is current only within the lease.
    pub fn lease(&self) -> &Arc<Lease> {
        &self.shared.lease
    }

    pub fn devices(&self) -> Vec<D> {
        self.shared.devices.read().unwrap().clone()
    }

    /// The calling thread's way to the data.
    pub fn local(&self, pool: BufferPool) -> Result<LocalStore<D>, Error> {
        LocalStore::new(self.clone(), pool)
    }

    /// Formats a blank device and makes it part of the store.
    pub async fn add_device(&self, device: D) -> Result<(), OpenError> {
        // Checked here, because reading a device takes long and commits should not wait for it.
        self.shared.space.refusal().map_or(Ok(()), Err)?;
        crate::members::require_blank(&device).await?;
        self.ask(|reply| Request::AddDevice(device, reply)).await?
    }

    /// Writes a checkpoint now, which shortens the next start and rewrites all metadata.
    pub async fn checkpoint(&self) -> Result<(), Error> {
        // One that is already running may be of an older index.
        if self.wait_for_checkpoint().await? {
            self.wait_for_checkpoint().await?;
        }
        Ok(())
    }

    /// Finishes the commits that are queued, and makes the owner end. Close every [`LocalStore`] first.
    pub fn close(&self) {
        self.shared.requests.close_channel();
    }

    async fn ask<T>(&self, request: impl FnOnce(oneshot::Sender<T>) -> Request<D>) -> Result<T, Error> {
        let (reply, answer) = oneshot::channel();
        self.shared
            .requests
            .unbounded_send(request(reply))
            .map_err(|_| Error::Closed)?;
        answer.await.map_err(|_| Error::Closed)
    }

    /// Starts a checkpoint unless one is running, waits for it, and returns whether it had been running.
    async fn wait_for_checkpoint(&self) -> Result<bool, Error> {
        let (done, was_running) = self.ask(Request::Checkpoint).await?;
        // The sender is dropped, not used.
        let _ = done.await;
        let space = &self.shared.space;
        // One that was running may have failed before the deletes that make room on the host.
        let failure = space.checkpoint_failure().filter(|_| !was_running);
        space.refusal().or(failure).map_or(Ok(was_running), Err)
    }

    /// Calls the store full only when a checkpoint would not make room.
    pub(crate) async fn with_room<T>(&self, attempt: impl AsyncFn() -> Result<T, Shortage>) -> Result<T, Error> {
        let (mut checkpoint_waits, mut unmap_waits) = (0, 0);
        loop {
            match attempt().await {
                Ok(result) => return Ok(result),
                Err(Shortage::Lasting(error)) => return Err(error),
                Err(Shortage::UntilCheckpoint) if checkpoint_waits < CHECKPOINT_WAITS_MAX => {
                    checkpoint_waits += 1;
                    self.wait_for_checkpoint().await?;
                }
                Err(Shortage::UntilUnmapped) if unmap_waits < UNMAP_WAITS_MAX => {
                    unmap_waits += 1;
                    drop(self.shared.space.unmap_turn.lock().await);
                }
                Err(_) => return Err(Error::Full),
            }
        }
    }

    pub(crate) async fn commit(
        &self,
        decide: impl Fn(&Index) -> Result<Vec<Record>, Error> + Send + Sync + 'static,
    ) -> Result<(), Error> {
        let place = self.shared.places.acquire_arc().await;
        let decide = Arc::new(move |index: &Index| (&place, decide(index)).1);
        self.with_room(async || self.ask(|reply| Request::Commit(decide.clone(), reply)).await?)
            .await
    }
}
