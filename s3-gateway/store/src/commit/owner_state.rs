//! What the committer, the checkpointer and the grower share: their I/O, and device 0's superblock.
//!
//! Invariants:
//! - The superblock in RAM is one that both copies on the disk have had. It changes only after both are durable.
//! - One update of the superblock runs at a time, and each has a higher generation than the last.

use std::cell::RefCell;
use std::sync::Arc;

use futures_util::lock::Mutex;
use kantele_runtime::Device;

use super::store_state::StoreState;
use crate::disks::{Disks, members};
use crate::error::Error;
use crate::format::{LogPosition, Superblock};

pub struct OwnerState<D: Device> {
    pub store: Arc<StoreState<D>>,
    pub disks: Disks<D>,
    superblock: RefCell<Superblock>,
    /// Held for the whole of an update. The committer reads the superblock meanwhile, so this is not around it.
    superblock_turn: Mutex<()>,
}

impl<D: Device> OwnerState<D> {
    pub fn new(store: Arc<StoreState<D>>, disks: Disks<D>, superblock: Superblock) -> Self {
        assert_eq!(superblock.device_index, 0);
        Self {
            store,
            disks,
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
}
