//! The handle on an open store that all threads share.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use kantele_runtime::Device;

use crate::commit::{Outlet, StoreState};
use crate::disks::members;
use crate::error::{Error, OpenError};
use crate::format::{BLOCK_BYTES, Features};
use crate::health::lease::Lease;
use crate::index::Snapshot;

/// An open store. Clones are cheap, and any thread may use one.
#[derive(Clone)]
pub struct Store<D> {
    pub(crate) shared: Arc<StoreState<D>>,
    /// Present in the handle of a [`LocalStore`](crate::LocalStore).
    pub(super) outlet: Option<Arc<Outlet>>,
}

/// How a store is doing at one moment.
#[derive(Clone, Debug)]
pub struct Status {
    pub id: [u8; 16],
    /// The room for data and checkpoints, on all devices together.
    pub capacity_bytes: u64,
    /// The room that data can still take.
    pub free_bytes: u64,
    /// The further room that caches would give up.
    pub evictable_bytes: u64,
    /// The size of the last upload if it was refused for lack of room, and else 0.
    pub refused_bytes: u64,
    pub objects: u64,
    /// How much of its limits the index takes, in percent, but for what caches would give up.
    pub index_percent: u64,
    pub features: Features,
    /// How often a write has waited for a checkpoint although the store was not full.
    pub checkpoint_waits: u64,
    /// The RAM that the index takes, as [`Options::index_memory_bytes_max`](crate::Options) counts it.
    pub index_memory_bytes: u64,
    /// Why writes are refused, if they are.
    pub refusal: Option<Error>,
    /// The damage that a salvage passed over.
    pub losses: Vec<String>,
}

impl<D: Device> Store<D> {
    /// Everything that has been committed so far.
    pub fn snapshot(&self) -> Snapshot {
        match &self.outlet {
            Some(outlet) => self.shared.published.snapshot(outlet),
            None => Snapshot::of(self.shared.published.index()),
        }
    }

    pub fn status(&self) -> Status {
        let (total, free) = self.shared.space.blocks();
        let index = self.shared.published.index();
        Status {
            id: self.shared.id,
            capacity_bytes: total * BLOCK_BYTES as u64,
            free_bytes: free * BLOCK_BYTES as u64,
            evictable_bytes: index.ledger().cached().own_room_bytes(),
            refused_bytes: self.shared.refused_bytes.load(Relaxed),
            objects: index.objects(),
            index_percent: self.shared.limits.lasting_percent(&index),
            features: Features::from_bits_retain(self.shared.features.load(Relaxed)),
            checkpoint_waits: self.shared.checkpoint_waits.load(Relaxed),
            index_memory_bytes: index.memory_bytes(),
            refusal: self.shared.health.refusal(),
            losses: self.shared.losses.clone(),
        }
    }

    /// The lease on the store. What a snapshot holds is current only within the lease.
    pub fn lease(&self) -> &Arc<Lease> {
        &self.shared.lease
    }

    /// The store's devices, in the order of their indexes. A store whose owner has ended has none.
    pub fn devices(&self) -> Vec<D> {
        self.shared.devices.read().unwrap().clone()
    }

    /// Formats a blank device and makes it part of the store. Commits and checkpoints go on meanwhile.
    pub async fn add_device(&self, device: D) -> Result<(), OpenError> {
        self.shared.health.require_writable()?;
        // Reading a device takes long, so that is done here, where closing the store does not wait for it.
        members::require_blank(&device).await?;
        self.shared.queues.add_device(device).await
    }

    /// Writes a checkpoint now, which shortens the next start and rewrites all metadata.
    pub async fn checkpoint(&self) -> Result<(), Error> {
        let was_running = self.wait_for_checkpoint().await?;
        // A checkpoint that was already running may be of an older index.
        if was_running {
            self.wait_for_checkpoint().await?;
        }
        Ok(())
    }

    /// Finishes the requests that are queued, and makes the owner end. Close every
    /// [`LocalStore`](crate::LocalStore) first.
    pub fn close(&self) {
        self.shared.queues.close();
    }

    /// Starts a checkpoint unless one is running, and waits for its end. Returns whether it had been running.
    pub(super) async fn wait_for_checkpoint(&self) -> Result<bool, Error> {
        let checkpoint = self.shared.queues.start_checkpoint().await?;
        // Ignore the result: a failed checkpoint is recorded in the health.
        let _ = checkpoint.end.await;
        self.shared.health.require_writable()?;
        // A checkpoint that was running may have failed before the deletes that make room on the host.
        if !checkpoint.was_running {
            self.shared.health.require_last_checkpoint()?;
        }
        Ok(checkpoint.was_running)
    }
}
