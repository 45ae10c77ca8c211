//! Appending to the log, and seeing that it has room: by a spill where that is cheaper, and else by a checkpoint.
//!
//! Invariants:
//! - A checkpoint begins only while no batch is in flight, so its index is that of the log's end.

use std::rc::Rc;
use std::sync::atomic::Ordering;

use kantele_runtime::Device;

use super::checkpointer::CheckpointJob;
use super::device_set::DeviceSet;
use super::jobs::Starter;
use super::owner_state::OwnerState;
use super::queue::{CheckpointUnderWay, JobEnd};
use super::spiller::SpillJob;
use crate::disks::{Barrier, unmap};
use crate::error::Error;
use crate::metadata::{Batch, Journal};
use crate::slice::Slice;

/// Replaying a record costs several times as much as loading it from a checkpoint. To keep restarts quick, the log
/// may grow to this fraction of the index, or to `REPLAY_BYTES_FLOOR`, before a checkpoint is due. So each byte of a
/// record costs this many bytes of checkpoints, however large the index is.
const REPLAY_FRACTION: u64 = 16;
const REPLAY_BYTES_FLOOR: u64 = if cfg!(test) { 200 << 10 } else { 4 << 20 };
/// An index up to this fraction of the ring is checkpointed whenever the ring is half full. That is quick and cheap,
/// and keeps a small store in format 1. The simulator's stores are small, and should spill too.
const SMALL_INDEX_FRACTION: u64 = if cfg!(test) { 64 } else { 8 };

pub struct LogKeeper<D: Device> {
    pub owner: Rc<OwnerState<D>>,
    pub journal: Journal,
    pub checkpoints: Starter<CheckpointJob>,
    pub spills: Starter<SpillJob>,
}

impl<D: Device> LogKeeper<D> {
    /// Makes the data and then the batch durable. It halts the store if it fails after its first write or flush.
    ///
    /// If it calls `next_data`, then the writes that had completed on those devices are durable when it returns, or
    /// else the store has halted.
    pub async fn append(
        &mut self,
        batch: &mut Batch,
        devices_with_data: DeviceSet,
        next_data: impl FnOnce() -> DeviceSet,
    ) -> Result<(), Error> {
        self.wait_for_room(batch.payload_bytes()).await?;
        let disks = &self.owner.disks;
        self.journal.provision_batch(disks, batch.payload_bytes()).await?;
        let write = async {
            disks.flush(Barrier::Data, devices_with_data.iter()).await?;
            self.journal.append(disks, batch, || next_data().iter()).await?;
            // If this process was paused, a new owner may have missed this batch: acknowledge only under the lease.
            disks.lease.confirm().await
        };
        write.await.map_err(|cause| self.owner.store.health.halt(cause))
    }

    async fn wait_for_room(&mut self, payload_bytes: usize) -> Result<(), Error> {
        // The results are ignored: a failure is recorded in the health.
        while !self.journal.has_room(self.owner.log_start(), payload_bytes) {
            if let Some(end) = self.start_spill() {
                let _ = end.await;
            } else {
                self.owner.store.checkpoint_waits.fetch_add(1, Ordering::Relaxed);
                let _ = self.start_checkpoint().end.await;
                self.owner.store.health.require_writable()?;
                self.owner.store.health.require_last_checkpoint()?;
            }
        }
        Ok(())
    }

    /// Keeps some of the log ahead allocated on the host, so that a full host still has room for deletes. If this
    /// fails, what is left of that reserve is for deletes alone.
    pub async fn top_up_reserve(&mut self) -> Result<(), Error> {
        let store = &self.owner.store;
        if self.journal.has_reserve() || !store.health.is_writable() {
            return Ok(());
        }
        unmap::all_if_host_is_full(&self.owner.disks, &store.space).await;
        let outcome = self.journal.provision_reserve(&self.owner.disks).await;
        outcome.inspect_err(|cause| store.health.note_failure(cause))
    }

    /// Ends the log with an empty batch, so that damage to the last commit cannot pass for a torn write.
    pub async fn seal(&mut self) {
        if self.journal.is_sealed() || !self.owner.store.health.is_writable() {
            return;
        }
        // A failure has halted the store, or else the host is full and the log stays as a crash would leave it.
        let _ = self
            .append(&mut Batch::default(), DeviceSet::default(), DeviceSet::default)
            .await;
    }

    /// Leaves the disk as a clean close does, and refuses all further writes.
    pub async fn close(mut self) {
        self.seal().await;
        let store = &self.owner.store;
        // Litter is not in the free space yet, and would pass for space that is in use and needs no unmapping.
        store.space.litter.sweep(&mut Slice::default()).await;
        let note_end = self.owner.update_superblock(|superblock| {
            let is_at_rest = self.checkpoints.running().is_none() && self.spills.running().is_none();
            superblock.log_reached = self.journal.reached();
            superblock.is_trimmed = store.space.is_trimmed() && is_at_rest;
        });
        // A failure is logged where it halts the store.
        let _ = note_end.await;
        // This also makes a running checkpoint or spill give up.
        store.health.refuse(Error::Closed);
    }

    /// Starts whatever is due after a batch, for an index of this size. Nobody waits for it.
    pub fn look_after(&mut self, index_bytes: u64) {
        let log_start = self.owner.log_start();
        self.journal.backlog.forget_before(log_start);
        let replay_bytes_max = REPLAY_BYTES_FLOOR.max(index_bytes / REPLAY_FRACTION);
        if self.journal.bytes_since_checkpoint() > replay_bytes_max || self.owner.store.health.is_checkpoint_owed() {
            self.start_checkpoint();
        }
        let is_half_full = self.journal.is_half_full(log_start);
        if is_half_full || self.journal.backlog.has_a_full_stretch() {
            let is_spilling = self.start_spill().is_some();
            if is_half_full && !is_spilling {
                self.start_checkpoint();
            }
        }
    }

    /// Starts a checkpoint of the published index, unless one is running. In a store that refuses writes, that
    /// checkpoint ends at once.
    pub fn start_checkpoint(&mut self) -> CheckpointUnderWay {
        if let Some(end) = self.checkpoints.running() {
            return CheckpointUnderWay { end, was_running: true };
        }
        let store = &self.owner.store;
        let job = store.health.is_writable().then(|| {
            let index = store.published.index();
            store.space.begin_checkpoint(index.checkpoint_bytes());
            let log_start = self.journal.begin_checkpoint();
            CheckpointJob { index, log_start }
        });
        CheckpointUnderWay {
            end: self.checkpoints.start(job),
            was_running: false,
        }
    }

    pub fn is_checkpoint_running(&self) -> bool {
        self.checkpoints.running().is_some()
    }

    /// Returns the end of the spill that is running, or of one that this starts. There is none where a checkpoint is
    /// the better way to empty the ring, or the only one.
    fn start_spill(&mut self) -> Option<JobEnd> {
        if let Some(end) = self.spills.running() {
            return Some(end);
        }
        let store = &self.owner.store;
        let is_small = store.published.index().checkpoint_bytes() <= self.journal.ring_bytes() / SMALL_INDEX_FRACTION;
        if is_small || !store.health.is_writable() || store.health.is_host_full() {
            return None;
        }
        let log_start = self.owner.log_start();
        let backlog = &mut self.journal.backlog;
        backlog.forget_before(log_start);
        let reserved_blocks = store.space.reserve_spill(backlog.next(log_start)?.bytes as u64)?;
        let job = backlog.take_next().map(|stretch| SpillJob {
            stretch,
            reserved_blocks,
        });
        Some(self.spills.start(job))
    }
}
