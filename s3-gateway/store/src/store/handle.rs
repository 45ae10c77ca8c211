//! The handle that all threads share.

use std::sync::Arc;

use futures_channel::oneshot;
use kantele_runtime::Device;

use crate::commit::{Request, StoreState};
use crate::format::BLOCK_BYTES;
use crate::{Error, Lease, OpenError, Snapshot};

#[derive(Clone)]
pub struct Store<D> {
    pub(crate) shared: Arc<StoreState<D>>,
}

#[derive(Clone, Debug)]
pub struct Status {
    pub id: [u8; 16],
    pub capacity_bytes: u64,
    pub free_bytes: u64,
    pub objects: u64,
    /// The RAM that the index takes.
    pub index_memory_bytes: u64,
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
            objects: self.snapshot().0.objects(),
            index_memory_bytes: self.snapshot().0.memory_bytes(),
            refusal: self.shared.health.refusal(),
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

    /// Formats a blank device and makes it part of the store.
    pub async fn add_device(&self, device: D) -> Result<(), OpenError> {
        // Checked here, because reading a device takes long and commits should not wait for it.
        self.shared.health.require_writable()?;
        crate::disks::members::require_blank(&device).await?;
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

    pub(super) async fn ask<T>(&self, request: impl FnOnce(oneshot::Sender<T>) -> Request<D>) -> Result<T, Error> {
        let (reply, answer) = oneshot::channel();
        self.shared
            .requests
            .unbounded_send(request(reply))
            .map_err(|_| Error::Closed)?;
        answer.await.map_err(|_| Error::Closed)
    }

    /// Starts a checkpoint unless one is running, waits for it, and returns whether it had been running.
    pub(super) async fn wait_for_checkpoint(&self) -> Result<bool, Error> {
        let (done, was_running) = self.ask(Request::Checkpoint).await?;
        // The sender is dropped, not used.
        let _ = done.await;
        self.shared.health.require_writable()?;
        // One that was running may have failed before the deletes that make room on the host.
        if !was_running {
            self.shared.health.require_last_checkpoint()?;
        }
        Ok(was_running)
    }
}
