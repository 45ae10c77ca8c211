//! What all threads share of an open store.
//!
//! Invariants:
//! - The published index holds only what is durable.
//! - Only the committer publishes, so the published index is that of the log's end whenever no batch is in flight.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use super::admission::IndexLimits;
use super::published::Published;
use super::queue::Queues;
use crate::disks::Devices;
use crate::format::StoreId;
use crate::health::Health;
use crate::health::lease::Lease;
use crate::index::{Keeps, UseClock};
use crate::space::Space;

pub struct StoreState<D> {
    pub id: StoreId,
    pub devices: Devices<D>,
    pub health: Arc<Health>,
    pub space: Arc<Space>,
    pub lease: Arc<Lease>,
    pub published: Published,
    pub limits: IndexLimits,
    /// The id of the next bucket or upload.
    pub next_id: AtomicU64,
    pub queues: Queues<D>,
    pub use_clock: UseClock,
    pub keeps: Keeps,
    /// The flags of the features that device 0's superblock has.
    pub features: AtomicU32,
    /// How often a commit has found the log full, and has had to wait for a checkpoint.
    pub checkpoint_waits: AtomicU64,
    /// The size of the last upload if it was refused for lack of room, and else 0.
    pub refused_bytes: AtomicU64,
    /// The damage that a salvage passed over.
    pub losses: Vec<String>,
}

impl<D> StoreState<D> {
    /// An id for a bucket or an upload, which this store has never used.
    pub fn new_id(&self) -> u64 {
        self.next_id.fetch_add(1, Ordering::Relaxed)
    }
}
