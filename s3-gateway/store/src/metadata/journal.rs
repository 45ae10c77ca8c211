//! Writing the write-ahead log: a ring of batches on device 0. `replay.rs` reads it.
//!
//! Invariants:
//! - Each batch starts a block, and its sequence is one more than that of the batch before.
//! - One batch is in flight at a time. So a batch that a mount finds proves that all before it were durable.
//! - The log's end moves only once the batch is durable.
//! - Behind the last batch there is room for a blank block and a copy of that batch, which a mount writes there. The
//!   room is both in the ring and, where the ring is in a sparse file, on the host.

use kantele_runtime::Device;

use super::backlog::Backlog;
use super::batch::Batch;
use super::ring::Ring;
use crate::disks::{Barrier, Disks};
use crate::error::Error;
use crate::format::{BLOCK_BYTES, BatchHeader, Extent, LogPosition, StoreId, Superblock, narrow};
use crate::slice::{Slice, Work};

/// The size of a batch with its header, in a ring that is large enough.
const BATCH_BYTES_MAX: usize = 2 << 20;
/// The smallest log that a new store gets.
const DEFAULT_LOG_BLOCKS_MIN: u32 = 2048;
/// The largest log that a new store gets. Every mount reads all of it, and spills make a larger one needless.
const DEFAULT_LOG_BLOCKS_MAX: u32 = 16_384;
/// A ring has room for at least this many of its largest batches.
const BATCHES_PER_RING_MIN: usize = 4;
/// On a file, this much of the log ahead is kept allocated, so that a full host still has room for deletes.
const RESERVE_BLOCKS: u32 = if cfg!(test) { 8 } else { 1024 };

// Every new store takes batches of the full size.
const _: () = assert!(BATCHES_PER_RING_MIN * BATCH_BYTES_MAX <= DEFAULT_LOG_BLOCKS_MIN as usize * BLOCK_BYTES);

/// The size of a new store's log.
pub fn default_log_blocks(device_blocks: u64) -> u32 {
    narrow((device_blocks / 64).clamp(DEFAULT_LOG_BLOCKS_MIN.into(), DEFAULT_LOG_BLOCKS_MAX.into()))
}

/// The last batch that a mount has accepted.
pub struct Tail {
    /// The block of the ring where the batch belongs.
    pub(super) block: u32,
    pub(super) batch: Batch,
    /// Whether it was read from the copy that an unfinished mount left, and not from where it belongs.
    pub(super) is_from_copy: bool,
}

/// The blocks that a mount writes behind the log's end: a blank one, and a copy of the last batch if there is one.
fn settling_blocks(tail: Option<&Tail>) -> u32 {
    match tail {
        Some(tail) => 1 + tail.batch.blocks(),
        None => 1,
    }
}

pub struct Journal {
    pub(super) ring: Ring,
    pub(super) store_id: StoreId,
    /// The epoch of this mount, which each batch that it writes carries.
    pub(super) epoch: u32,
    /// Where the next batch is due.
    pub end: LogPosition,
    /// Whether the last batch is empty. Damage to a last batch looks like a torn write, so an empty one protects it.
    is_sealed: bool,
    /// The bytes that a mount would have to replay on top of the newest checkpoint, finished or not.
    bytes_since_checkpoint: u64,
    /// How many blocks from the end on can be written even if the host is full.
    provisioned_blocks: u32,
    pub backlog: Backlog,
}

impl Journal {
    /// The log as it would be if its ring were empty, behind spills of this size.
    pub(super) fn at_start(superblock: &Superblock, spilled_bytes: u64) -> Self {
        Self {
            ring: Ring {
                blocks: superblock.log_blocks,
            },
            store_id: superblock.store_id,
            epoch: superblock.epoch + 1,
            end: superblock.log_start,
            is_sealed: true,
            bytes_since_checkpoint: spilled_bytes,
            provisioned_blocks: 0,
            backlog: Backlog::default(),
        }
    }

    pub fn ring_bytes(&self) -> u64 {
        u64::from(self.ring.blocks) * BLOCK_BYTES as u64
    }

    /// The bytes of records that one batch can have.
    pub fn payload_bytes_max(&self) -> usize {
        let share_of_ring = self.ring.blocks as usize / BATCHES_PER_RING_MIN * BLOCK_BYTES;
        BATCH_BYTES_MAX.min(share_of_ring) - BatchHeader::BYTES
    }

    /// Whether the log ends in an empty batch, or has none.
    pub fn is_sealed(&self) -> bool {
        self.is_sealed
    }

    /// The value for [`Superblock::log_reached`]. An empty last batch is left out, since nothing is lost with it.
    pub fn reached(&self) -> u64 {
        self.end.sequence.saturating_sub(self.is_sealed.into())
    }

    pub fn bytes_since_checkpoint(&self) -> u64 {
        self.bytes_since_checkpoint
    }

    /// Takes note that a checkpoint of all batches so far has begun. Returns where the log starts once that is stored.
    pub fn begin_checkpoint(&mut self) -> LogPosition {
        self.bytes_since_checkpoint = 0;
        self.backlog.cut();
        self.end
    }

    /// The blocks that a mount would replay, if the log starts at `start`.
    fn used_blocks(&self, start: LogPosition) -> u32 {
        self.ring.distance(start.block, self.end.block)
    }

    pub fn is_half_full(&self, start: LogPosition) -> bool {
        self.used_blocks(start) >= self.ring.blocks / 2
    }

    /// Whether the ring has room for a batch, and for what a mount would write behind that batch.
    pub fn has_room(&self, start: LogPosition, payload_bytes: usize) -> bool {
        self.used_blocks(start) + blocks_with_settling(payload_bytes) <= self.ring.blocks
    }

    /// The part of the ring that no mount will read anything from.
    pub fn unused(&self, start: LogPosition, tail: Option<&Tail>) -> Vec<Extent> {
        let kept_behind_end = settling_blocks(tail);
        let first = self.ring.advance(self.end.block, kept_behind_end);
        let needed = self.used_blocks(start) + kept_behind_end;
        self.ring.extents(first, self.ring.blocks.saturating_sub(needed))
    }

    /// Makes the host allocate so many blocks from the log's end on.
    async fn provision<D: Device>(&mut self, disks: &Disks<D>, blocks: u32) -> Result<(), Error> {
        disks.provision(&self.ring.extents(self.end.block, blocks)).await?;
        self.provisioned_blocks = blocks;
        Ok(())
    }

    /// Makes sure that the host has room for a batch, and for what a mount would write behind that batch.
    pub async fn provision_batch<D: Device>(&mut self, disks: &Disks<D>, payload_bytes: usize) -> Result<(), Error> {
        let blocks = blocks_with_settling(payload_bytes);
        if self.provisioned_blocks < blocks {
            self.provision(disks, blocks).await?;
        }
        Ok(())
    }

    /// Whether the host has allocated enough of the log ahead for deletes to go on once it is full.
    pub fn has_reserve(&self) -> bool {
        self.provisioned_blocks >= RESERVE_BLOCKS
    }

    /// Makes the host allocate the reserve, and half as much again so that this is seldom needed.
    pub async fn provision_reserve<D: Device>(&mut self, disks: &Disks<D>) -> Result<(), Error> {
        self.provision(disks, RESERVE_BLOCKS + RESERVE_BLOCKS / 2).await
    }

    /// Makes sure that the host has room for what [`Journal::close_off_end`] writes.
    pub async fn provision_settling<D: Device>(&mut self, disks: &Disks<D>, tail: Option<&Tail>) -> Result<(), Error> {
        self.provision(disks, settling_blocks(tail)).await
    }

    /// Appends a batch, and returns once it is durable. The caller has seen to its room, in the ring and on the host.
    ///
    /// `next_data` names further devices to flush. It is asked when the batch has been written, before any flush begins.
    pub async fn append<D: Device, I: Iterator<Item = usize>>(
        &mut self,
        disks: &Disks<D>,
        batch: &mut Batch,
        next_data: impl FnOnce() -> I,
    ) -> Result<(), Error> {
        let payload_bytes = batch.payload_bytes();
        assert!(payload_bytes <= self.payload_bytes_max());
        assert!(blocks_with_settling(payload_bytes) <= self.provisioned_blocks);
        let bytes = batch.finish(self.store_id, self.end.sequence, self.epoch).await;
        self.ring.write(disks, self.end.block, bytes).await?;
        let beside = next_data().map(|device| (Barrier::NextData, device));
        disks.flush_together(beside.chain([(Barrier::Log, 0)])).await?;
        self.advance(batch.payload(), &mut Slice::default()).await;
        Ok(())
    }

    /// Moves the log's end past a batch that is on the disk.
    pub(super) async fn advance(&mut self, payload: &[u8], slice: &mut Slice) {
        let start = self.end;
        let payload_bytes = payload.len();
        let blocks = BatchHeader::blocks(payload_bytes);
        self.end = LogPosition {
            sequence: self.end.sequence + 1,
            block: self.ring.advance(self.end.block, blocks),
        };
        self.is_sealed = payload_bytes == 0;
        self.bytes_since_checkpoint += payload_bytes as u64;
        self.provisioned_blocks = self.provisioned_blocks.saturating_sub(blocks);
        self.backlog.push(payload, start, self.end, slice).await;
    }

    /// A mount's second step: writes a blank block at the log's end, and behind it a copy of the last batch.
    ///
    /// The blank block keeps the next mount from finding a further batch on another leg of a mirror. The copy is for
    /// [`Journal::rewrite_tail`], in which a power cut may garble a batch that was acknowledged.
    pub async fn close_off_end<D: Device>(&self, disks: &Disks<D>, tail: Option<&mut Tail>) -> Result<(), Error> {
        let mut blocks = vec![0; BLOCK_BYTES];
        // A copy that this mount has read may be the only one, so it is not written over.
        if let Some(tail) = tail
            && !tail.is_from_copy
        {
            blocks.extend_from_slice(self.encode_tail(tail).await);
        }
        Slice::default().spend(Work::bytes(blocks.len())).await;
        self.ring.write(disks, self.end.block, &blocks).await?;
        disks.flush(Barrier::TailCopy, [0]).await
    }

    /// A mount's third step: writes the last batch again where it belongs, so that every leg of a mirror has it.
    pub async fn rewrite_tail<D: Device>(&self, disks: &Disks<D>, mut tail: Tail) -> Result<(), Error> {
        assert_eq!(self.ring.advance(tail.block, tail.batch.blocks()), self.end.block);
        let block = tail.block;
        self.ring.write(disks, block, self.encode_tail(&mut tail).await).await?;
        disks.flush(Barrier::Tail, [0]).await
    }

    /// The bytes of the last batch, with this mount's epoch.
    async fn encode_tail<'a>(&self, tail: &'a mut Tail) -> &'a [u8] {
        tail.batch
            .finish(self.store_id, self.end.sequence - 1, self.epoch)
            .await
    }
}

/// The blocks of a batch, with the blank block and the copy that a mount would write behind it.
fn blocks_with_settling(payload_bytes: usize) -> u32 {
    2 * BatchHeader::blocks(payload_bytes) + 1
}
