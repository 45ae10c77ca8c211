//! What the owner's tasks share: their I/O, device 0's superblock, and the spills that it names.
//!
//! Invariants:
//! - The superblock in RAM is one that both copies on the disk have had. It changes only after both are durable.
//! - One update of the superblock runs at a time, and each has a higher generation than the last.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use futures_util::lock::Mutex;
use kantele_runtime::Device;

use super::device_set::DeviceSet;
use super::store_state::StoreState;
use crate::disks::{Barrier, Disks, members};
use crate::error::Error;
use crate::format::{Features, LogPosition, Superblock};
use crate::metadata::{Checkpoint, Spill, Spills};
use crate::slice::{Slice, Work};

/// The extents that go back to the free space under one hold of its lock.
const EXTENTS_PER_RELEASE: usize = 32;

pub struct OwnerState<D: Device> {
    pub store: Arc<StoreState<D>>,
    pub disks: Disks<D>,
    /// It changes only within an update of the superblock.
    pub spills: RefCell<Spills>,
    superblock: RefCell<Superblock>,
    /// Held for the whole of an update. The committer reads the superblock meanwhile, so this is not around it.
    superblock_turn: Mutex<()>,
}

impl<D: Device> OwnerState<D> {
    pub fn new(store: Arc<StoreState<D>>, disks: Disks<D>, superblock: Superblock, spill: Option<Spill>) -> Self {
        assert_eq!(superblock.device_index, 0);
        Self {
            store,
            disks,
            spills: RefCell::new(Spills(spill.into_iter().collect())),
            superblock: RefCell::new(superblock),
            superblock_turn: Mutex::default(),
        }
    }

    /// Where a mount would start to replay the log. Nothing from there to the log's end may be overwritten.
    pub fn log_start(&self) -> LogPosition {
        self.superblock.borrow().log_start
    }

    /// Changes device 0's superblock durably, and returns the new one. A failure halts the store.
    pub async fn update_superblock(&self, change: impl FnOnce(&mut Superblock)) -> Result<Superblock, Error> {
        let _turn = self.superblock_turn.lock().await;
        self.store.health.require_writable()?;
        let mut superblock = self.superblock.borrow().clone();
        superblock.generation += 1;
        change(&mut superblock);
        // The mount has made both copies good, so either may go first.
        if let Err(cause) = members::write_superblock(&self.disks, 0, &superblock, 0).await {
            return Err(self.store.health.halt(cause));
        }
        self.superblock.replace(superblock.clone());
        Ok(superblock)
    }

    /// Returns once both copies of the superblock have these features. The first feature moves the store to format 2.
    pub async fn require_features(&self, needed: Features) -> Result<(), Error> {
        if self.superblock.borrow().features.contains(needed) {
            return Ok(());
        }
        let features = self
            .update_superblock(|superblock| superblock.features |= needed)
            .await?
            .features;
        let had_none = self.store.features.swap(features.bits(), Ordering::Relaxed) == 0;
        let names = needed.names().join(", ");
        if had_none {
            log::warn!(
                "the store has moved to format 2, for the feature {names}: releases with format 1 alone refuse it"
            );
        } else {
            log::info!("the store now uses the feature {names} of format 2");
        }
        Ok(())
    }
}

/// What the checkpointer and the spiller both do with what they write.
impl<D: Device> OwnerState<D> {
    /// Makes a checkpoint or a spill durable. A failure halts the store.
    pub async fn flush_stream(&self, barrier: Barrier, stream: &Checkpoint) -> Result<(), Error> {
        let mut devices = DeviceSet::default();
        for &extent in &stream.extents {
            devices.add_device_of(extent);
        }
        let outcome = self.disks.flush(barrier, devices.iter()).await;
        outcome.map_err(|cause| self.store.health.halt(cause))
    }

    /// Deals with a checkpoint or a spill that could not be written, and returns the error to report.
    pub async fn give_up(&self, unfinished: Checkpoint, cause: Error) -> Error {
        if !cause.is_host_full() {
            return self.store.health.halt(cause);
        }
        // Nothing points to it yet, and the log still has everything. So the store can go on.
        self.store.health.note_failure(&cause);
        self.release(unfinished).await;
        cause
    }

    /// Frees the extents of a checkpoint or a spill that no superblock names.
    pub async fn release(&self, stream: Checkpoint) {
        let mut slice = Slice::default();
        for extents in stream.extents.chunks(EXTENTS_PER_RELEASE) {
            self.store.space.release_checkpoint(extents);
            slice.spend(Work::EXTENT.times(extents.len())).await;
        }
    }

    /// Frees a spill that a checkpoint has replaced.
    pub async fn release_spill(&self, spill: Spill) {
        let blocks = spill.stream.blocks();
        self.release(spill.stream).await;
        self.store.space.unreserve_spills(blocks);
        kantele_runtime::yield_now().await;
    }
}
