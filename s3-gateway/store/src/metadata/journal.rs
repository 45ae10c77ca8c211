//! The write-ahead log: a ring of blocks on device 0. One batch is in flight at a time, and each starts a block.

use futures_util::stream::{self, LocalBoxStream, StreamExt};
use kantele_runtime::{Device, yield_now};

use super::recovery::{RecordSink, Recovery};
use crate::disks::{Barrier, Disks};
use crate::format::{
    Address, BLOCK_BYTES, BatchHeader, COUNTER_MAX, Extent, LOG_BLOCKS_MAX, LogPosition, RESERVED_BLOCKS, StoreId,
    Superblock, checksum, narrow,
};
use crate::{Error, OpenError};

const BATCH_BYTES_MAX: usize = 2 << 20;
const READS_IN_FLIGHT: usize = 4;
/// On a file, this much of the log ahead is kept allocated, so that a full host still has room for deletes.
const RESERVE_BLOCKS: u32 = if cfg!(test) { 8 } else { 1024 };

/// A larger log means fewer checkpoints, but every mount reads all of it.
pub fn default_log_blocks(device_blocks: u64) -> u32 {
    narrow((device_blocks / 64).clamp(2048, LOG_BLOCKS_MAX.into()))
}

#[derive(Clone, Copy)]
struct Ring {
    blocks: u32,
}

impl Ring {
    fn address(self, block: u32) -> Address {
        Address::new(0, RESERVED_BLOCKS + u64::from(block % self.blocks))
    }

    /// Where so many blocks from `block` on lie.
    fn extents(self, block: u32, count: u32) -> Vec<Extent> {
        let (block, count) = (block % self.blocks, count.min(self.blocks));
        let before_wrap = count.min(self.blocks - block);
        let both = [(block, before_wrap), (0, count - before_wrap)];
        let filled = both.into_iter().filter(|(_, blocks)| *blocks > 0);
        filled
            .map(|(block, blocks)| Extent {
                start: self.address(block),
                blocks,
            })
            .collect()
    }

    async fn write<D: Device>(self, disks: &Disks<D>, block: u32, bytes: &[u8]) -> Result<(), Error> {
        let (first, wrapped) = bytes.split_at(bytes.len().min((self.blocks - block) as usize * BLOCK_BYTES));
        disks.write(self.address(block), first, ()).await?;
        disks.write(self.address(0), wrapped, ()).await
    }
}

pub struct Journal {
    ring: Ring,
    store_id: StoreId,
    epoch: u32,
    pub end: LogPosition,
    /// Whether the last batch is empty. Damage to a last batch looks like a torn write, so an empty one protects it.
    pub sealed: bool,
    /// What a mount would have to replay on top of the newest checkpoint, finished or not.
    pub bytes_since_checkpoint: u64,
    /// How many blocks from the end on can be written even if the host is full.
    provisioned_blocks: u32,
}

impl Journal {
    pub fn payload_bytes_max(&self) -> usize {
        BATCH_BYTES_MAX.min(self.ring.blocks as usize / 4 * BLOCK_BYTES) - BatchHeader::BYTES
    }

    /// For [`Superblock::log_reached`]. An empty last batch is left out, since nothing is lost with it.
    pub fn reached(&self) -> u64 {
        self.end.sequence.saturating_sub(self.sealed.into())
    }

    fn used_blocks(&self, start: LogPosition) -> u32 {
        (self.end.block + self.ring.blocks - start.block) % self.ring.blocks
    }

    pub fn is_half_full(&self, start: LogPosition) -> bool {
        self.used_blocks(start) >= self.ring.blocks / 2
    }

    /// It leaves room for what [`Journal::settle`] writes behind the batch.
    pub fn has_room(&self, start: LogPosition, payload_bytes: usize) -> bool {
        self.used_blocks(start) + 2 * BatchHeader::blocks(payload_bytes) < self.ring.blocks
    }

    async fn provision<D: Device>(&mut self, disks: &Disks<D>, blocks: u32) -> Result<(), Error> {
        disks.provision(&self.ring.extents(self.end.block, blocks)).await?;
        self.provisioned_blocks = blocks;
        Ok(())
    }

    /// Makes sure that the host has room for a batch, and for what [`Journal::settle`] would write behind it.
    pub async fn provision_batch<D: Device>(&mut self, disks: &Disks<D>, payload_bytes: usize) -> Result<(), Error> {
        let blocks = 2 * BatchHeader::blocks(payload_bytes) + 1;
        if self.provisioned_blocks < blocks {
            self.provision(disks, blocks).await
        } else {
            Ok(())
        }
    }

    pub fn has_reserve(&self) -> bool {
        self.provisioned_blocks >= RESERVE_BLOCKS
    }

    pub async fn provision_reserve<D: Device>(&mut self, disks: &Disks<D>) -> Result<(), Error> {
        self.provision(disks, RESERVE_BLOCKS + RESERVE_BLOCKS / 2).await
    }

    /// Makes sure that the host has room for what [`Journal::settle`] writes.
    pub async fn provision_settling<D: Device>(&mut self, disks: &Disks<D>, tail: Option<&Tail>) -> Result<(), Error> {
        self.provision(disks, Tail::settling_blocks(tail)).await
    }

    /// The part of the ring that no mount will read anything from.
    pub fn unused(&self, start: LogPosition, tail: Option<&Tail>) -> Vec<Extent> {
        let kept = Tail::settling_blocks(tail);
        self.ring.extents(
            self.end.block + kept,
            self.ring.blocks.saturating_sub(self.used_blocks(start) + kept),
        )
    }

    fn advance(&mut self, payload_bytes: usize) {
        self.provisioned_blocks = self
            .provisioned_blocks
            .saturating_sub(BatchHeader::blocks(payload_bytes));
        let block = (self.end.block + BatchHeader::blocks(payload_bytes)) % self.ring.blocks;
        self.end = LogPosition {
            sequence: self.end.sequence + 1,
            block,
        };
        self.sealed = payload_bytes == 0;
        self.bytes_since_checkpoint += payload_bytes as u64;
    }

    fn encode(&self, sequence: u64, payload: &[u8]) -> Vec<u8> {
        let header = BatchHeader {
            store_id: self.store_id,
            sequence,
            epoch: self.epoch,
            payload_bytes: narrow(payload.len()),
            payload_checksum: checksum(payload),
        };
        let mut batch = Vec::with_capacity(BatchHeader::BYTES + payload.len());
        header.encode(&mut batch);
        batch.extend_from_slice(payload);
        batch
    }

    /// Returns once the batch is durable.
    pub async fn append<D: Device>(&mut self, disks: &Disks<D>, payload: &[u8]) -> Result<(), Error> {
        self.ring
            .write(disks, self.end.block, &self.encode(self.end.sequence, payload))
            .await?;
        disks.flush(Barrier::Log, [0]).await?;
        self.advance(payload.len());
        Ok(())
    }
}

/// The last batch that a mount accepted.
pub struct Tail {
    block: u32,
    payload: Vec<u8>,
    is_from_copy: bool,
}

impl Tail {
    /// The blank block and the copy.
    fn settling_blocks(tail: Option<&Self>) -> u32 {
        1 + tail.map_or(0, |tail| BatchHeader::blocks(tail.payload.len()))
    }
}

impl Journal {
    /// Reads the whole ring once, from the checkpoint's position on. For the block where batch N is due:
    ///
    /// | That block             | Any later block         | Verdict                                          |
    /// |------------------------|-------------------------|--------------------------------------------------|
    /// | batch N, whole         |                         | apply it, and expect N + 1 behind it             |
    /// | anything else          | an unfinished mount's N | apply that copy; the log ends behind N           |
    /// | anything else          | no header above N       | the log ends here; N was never acknowledged      |
    /// | anything else          | a header above N        | damage: N was flushed before that one was begun  |
    pub async fn replay<D: Device>(
        disks: &Disks<D>,
        superblock: &Superblock,
        recovery: &mut Recovery<impl RecordSink>,
    ) -> Result<(Self, Option<Tail>), OpenError> {
        let ring = Ring {
            blocks: superblock.log_blocks,
        };
        let (store_id, epoch, end) = (superblock.store_id, superblock.epoch + 1, superblock.log_start);
        let mut journal = Self {
            ring,
            store_id,
            epoch,
            end,
            sealed: true,
            bytes_since_checkpoint: 0,
            provisioned_blocks: 0,
        };
        let mut window = Window::new(disks, ring, end.block);
        let (mut tail, mut last_epoch) = (None, 0);

        while let Some(block) = window.peek(1, recovery).await? {
            let header = BatchHeader::decode(block).filter(|header| {
                let plausible =
                    header.payload_bytes as usize <= journal.payload_bytes_max() && header.sequence < COUNTER_MAX;
                plausible
                    && header.store_id == store_id
                    && header.sequence >= journal.end.sequence
                    && header.epoch >= last_epoch
            });
            let Some(header) = header else {
                window.consume(1);
                continue;
            };
            if header.sequence > journal.end.sequence {
                recovery.report_damage(
                    disks,
                    "log",
                    ring.address(journal.end.block),
                    "a batch is bad, and a later one follows",
                )?;
                journal.end = LogPosition {
                    sequence: header.sequence,
                    block: window.block,
                };
            }
            let (block, payload_bytes) = (window.block, header.payload_bytes as usize);
            let batch = window.peek(BatchHeader::blocks(payload_bytes), recovery).await?;
            let payload = batch.map(|batch| &batch[BatchHeader::BYTES..][..payload_bytes]);
            let copy_block = (journal.end.block + BatchHeader::blocks(payload_bytes) + 1) % ring.blocks;
            let is_from_copy = block == copy_block && header.epoch >= epoch;
            let is_due = block == journal.end.block || is_from_copy;
            match payload.filter(|payload| is_due && checksum(payload) == header.payload_checksum) {
                Some(payload) => {
                    recovery.apply(disks, "log", ring.address(block), payload).await?;
                    tail = Some(Tail {
                        block: journal.end.block,
                        payload: payload.to_vec(),
                        is_from_copy,
                    });
                    last_epoch = header.epoch;
                    journal.advance(payload_bytes);
                    window.consume(BatchHeader::blocks(payload_bytes));
                }
                None => window.consume(1),
            }
        }
        if journal.end.sequence < superblock.log_reached {
            recovery.report_damage(
                disks,
                "log",
                ring.address(journal.end.block),
                "its last batches are missing",
            )?;
        }
        Ok((journal, tail))
    }

    /// Makes the verdict stick by writing the last batch again, and a blank block behind it: the legs of a mirror can
    /// hold different tails, and the next mount may read the other. That batch may have been acknowledged, and a power
    /// cut may garble what is being written, so a copy of it is made durable first.
    pub async fn close_off_end<D: Device>(&self, disks: &Disks<D>, tail: Option<&Tail>) -> Result<(), Error> {
        let mut blocks = vec![0; BLOCK_BYTES];
        if let Some(tail) = tail.filter(|tail| !tail.is_from_copy) {
            blocks.extend(self.encode(self.end.sequence - 1, &tail.payload));
        }
        self.ring.write(disks, self.end.block, &blocks).await?;
        disks.flush(Barrier::TailCopy, [0]).await
    }

    pub async fn rewrite_tail<D: Device>(&self, disks: &Disks<D>, tail: &Tail) -> Result<(), Error> {
        let batch = self.encode(self.end.sequence - 1, &tail.payload);
        self.ring.write(disks, tail.block, &batch).await?;
        disks.flush(Barrier::Tail, [0]).await
    }
}

type Read = (Extent, Result<kantele_runtime::Buffer, Error>);

/// One lap of the ring as a stream of blocks.
struct Window<'a> {
    reads: LocalBoxStream<'a, Read>,
    ring: Ring,
    bytes: Vec<u8>,
    consumed: usize,
    /// The position in the ring of the first block that is not consumed.
    block: u32,
}

impl<'a> Window<'a> {
    fn new<D: Device>(disks: &'a Disks<D>, ring: Ring, start: u32) -> Self {
        let step: u32 = narrow(disks.pool.buffer_bytes() / BLOCK_BYTES);
        let extents = [start..ring.blocks, 0..start].into_iter().flat_map(move |span| {
            let end = span.end;
            span.step_by(step as usize).map(move |block| Extent {
                start: ring.address(block),
                blocks: step.min(end - block),
            })
        });
        let reads = stream::iter(extents).map(async |extent| (extent, disks.read(extent, ()).await));
        Self {
            reads: reads.buffered(READS_IN_FLIGHT).boxed_local(),
            ring,
            bytes: Vec::new(),
            consumed: 0,
            block: start,
        }
    }

    async fn peek(
        &mut self,
        blocks: u32,
        recovery: &mut Recovery<impl RecordSink>,
    ) -> Result<Option<&[u8]>, OpenError> {
        let wanted = blocks as usize * BLOCK_BYTES;
        while self.bytes.len() - self.consumed < wanted {
            yield_now().await;
            let Some((extent, read)) = self.reads.next().await else {
                return Ok(None);
            };
            self.bytes.drain(..std::mem::take(&mut self.consumed));
            match read {
                Ok(buffer) => self.bytes.extend_from_slice(&buffer[..extent.bytes()]),
                Err(error) => {
                    recovery.tolerate(error.into())?;
                    self.bytes.resize(self.bytes.len() + extent.bytes(), 0);
                }
            }
        }
        Ok(Some(&self.bytes[self.consumed..][..wanted]))
    }

    fn consume(&mut self, blocks: u32) {
        self.consumed += blocks as usize * BLOCK_BYTES;
        self.block = (self.block + blocks) % self.ring.blocks;
    }
}
