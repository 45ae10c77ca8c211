//! Reading the log at a mount, and deciding where it ends.
//!
//! The whole ring is read once, from the superblock's `log_start` on. For the block where batch N is due:
//!
//! | That block     | Any later block         | Verdict                                         |
//! |----------------|-------------------------|-------------------------------------------------|
//! | batch N, whole |                         | apply it, and expect N + 1 behind it            |
//! | anything else  | an unfinished mount's N | apply that copy; the log ends behind N          |
//! | anything else  | no header above N       | the log ends here; N was never acknowledged     |
//! | anything else  | a header above N        | damage: N was flushed before that one was begun |

use futures_util::stream::{self, LocalBoxStream, StreamExt};
use kantele_runtime::{Buffer, Device, yield_now};

use super::batch::Batch;
use super::journal::{Journal, Tail};
use super::recovery::{RecordSink, Recovery};
use super::ring::Ring;
use super::spill::Spill;
use crate::disks::Disks;
use crate::error::{Error, OpenError};
use crate::format::{BLOCK_BYTES, BatchHeader, COUNTER_MAX, Extent, LogPosition, Superblock, checksum, narrow};
use crate::slice::Work;

const READS_IN_FLIGHT: usize = 4;
/// How errors name the log.
const PART: &str = "log";

impl Journal {
    /// Gives the records of every batch in the ring that counts to the recovery. Returns the journal, ready to be
    /// settled, and the last batch if there is one.
    pub async fn replay<D: Device>(
        disks: &Disks<D>,
        superblock: &Superblock,
        spill: Option<&Spill>,
        recovery: &mut Recovery<impl RecordSink>,
    ) -> Result<(Self, Option<Tail>), OpenError> {
        let journal = Self::at_start(superblock, spill.map_or(0, |spill| spill.bytes));
        let mut replay = Replay {
            disks,
            lap: Lap::new(disks, journal.ring, journal.end.block),
            recovery,
            journal,
            tail: None,
            last_epoch: 0,
        };
        while let Some(block) = replay.lap.peek(1, replay.recovery).await? {
            let blocks_used = match BatchHeader::decode(block) {
                Some(header) if replay.may_follow(&header) => replay.take_batch(header).await?,
                _ => 1,
            };
            replay.lap.consume(blocks_used);
        }
        if replay.journal.end.sequence < superblock.log_reached {
            replay.report_damage_at_end("its last batches are missing")?;
        }
        Ok((replay.journal, replay.tail))
    }
}

struct Replay<'a, D: Device, S> {
    disks: &'a Disks<D>,
    lap: Lap<'a>,
    recovery: &'a mut Recovery<S>,
    /// The log as far as it has been accepted.
    journal: Journal,
    /// The last batch that has been accepted.
    tail: Option<Tail>,
    /// The epoch of that batch.
    last_epoch: u32,
}

impl<D: Device, S: RecordSink> Replay<'_, D, S> {
    /// Whether a header may be that of a batch which comes after those accepted so far. Other headers are left over
    /// from an earlier store, an earlier lap of the ring, or an earlier mount.
    fn may_follow(&self, header: &BatchHeader) -> bool {
        header.store_id == self.journal.store_id
            && (self.journal.end.sequence..COUNTER_MAX).contains(&header.sequence)
            && header.epoch >= self.last_epoch
            && header.payload_bytes as usize <= self.journal.payload_bytes_max()
    }

    /// Deals with a header at the lap's current block. Returns how many blocks are done with.
    async fn take_batch(&mut self, header: BatchHeader) -> Result<u32, OpenError> {
        let block = self.lap.block;
        if header.sequence > self.journal.end.sequence {
            self.report_damage_at_end("a batch is bad, and a later one follows")?;
            // A salvage goes on with the later batch.
            self.journal.end = LogPosition {
                sequence: header.sequence,
                block,
            };
        }

        let payload_bytes = header.payload_bytes as usize;
        let batch_blocks = BatchHeader::blocks(payload_bytes);
        let due_block = self.journal.end.block;
        // A mount puts its copy behind the batch and one blank block. Finishing that mount voids the copy's epoch.
        let copy_block = self.journal.ring.advance(due_block, batch_blocks + 1);
        let is_from_copy = block == copy_block && header.epoch >= self.journal.epoch;
        if block != due_block && !is_from_copy {
            return Ok(1);
        }

        let Some(bytes) = self.lap.peek(batch_blocks, self.recovery).await? else {
            return Ok(1);
        };
        let payload = &bytes[BatchHeader::BYTES..][..payload_bytes];
        let is_whole = checksum(payload) == header.payload_checksum;
        self.recovery.slice.spend(Work::bytes(payload_bytes)).await;
        if !is_whole {
            return Ok(1);
        }

        let address = self.journal.ring.address(block);
        let BatchHeader { sequence, epoch, .. } = header;
        self.recovery.sink.note_part(format_args!(
            "batch {sequence}, of epoch {epoch}, at block {block} of the ring"
        ));
        self.recovery.apply(self.disks, PART, address, payload).await?;
        self.tail = Some(Tail {
            block: due_block,
            batch: Batch::with_payload(payload, &mut self.recovery.slice).await,
            is_from_copy,
        });
        self.last_epoch = header.epoch;
        self.journal.advance(payload, &mut self.recovery.slice).await;
        Ok(batch_blocks)
    }

    /// Reports damage at the block where the next batch is due.
    fn report_damage_at_end(&mut self, cause: &'static str) -> Result<(), OpenError> {
        let address = self.journal.ring.address(self.journal.end.block);
        self.recovery.report_damage(self.disks, PART, address, cause)
    }
}

/// One lap of the ring, as a stream of blocks that can be looked at before they are consumed.
struct Lap<'a> {
    /// Each extent of the lap in turn, with the outcome of reading it.
    reads: LocalBoxStream<'a, (Extent, Result<Buffer, Error>)>,
    ring: Ring,
    /// The blocks that have been read. The first `consumed_bytes` of them are done with.
    bytes: Vec<u8>,
    consumed_bytes: usize,
    /// The position in the ring of the first block that is not consumed.
    block: u32,
}

impl<'a> Lap<'a> {
    fn new<D: Device>(disks: &'a Disks<D>, ring: Ring, start: u32) -> Self {
        let blocks_per_read = narrow(disks.pool.buffer_bytes() / BLOCK_BYTES);
        let whole_ring = ring.extents(start, ring.blocks).into_iter();
        let extents = whole_ring.flat_map(move |extent| split(extent, blocks_per_read));
        let reads = stream::iter(extents).map(async |extent| (extent, disks.read(extent, ()).await));
        Self {
            reads: reads.buffered(READS_IN_FLIGHT).boxed_local(),
            ring,
            bytes: Vec::new(),
            consumed_bytes: 0,
            block: start,
        }
    }

    /// The next blocks, unless the lap ends before they do.
    async fn peek(
        &mut self,
        blocks: u32,
        recovery: &mut Recovery<impl RecordSink>,
    ) -> Result<Option<&[u8]>, OpenError> {
        let wanted_bytes = blocks as usize * BLOCK_BYTES;
        while self.bytes.len() - self.consumed_bytes < wanted_bytes {
            // A device may complete its reads at once, and then nothing else here would yield.
            yield_now().await;
            let Some((extent, read)) = self.reads.next().await else {
                return Ok(None);
            };
            self.bytes.drain(..self.consumed_bytes);
            self.consumed_bytes = 0;
            match read {
                Ok(buffer) => self.bytes.extend_from_slice(&buffer[..extent.bytes()]),
                Err(error) => {
                    // A salvage takes what it cannot read for blank.
                    recovery.tolerate(error.into())?;
                    self.bytes.resize(self.bytes.len() + extent.bytes(), 0);
                }
            }
        }
        Ok(Some(&self.bytes[self.consumed_bytes..][..wanted_bytes]))
    }

    /// Moves past blocks that have been looked at.
    fn consume(&mut self, blocks: u32) {
        self.consumed_bytes += blocks as usize * BLOCK_BYTES;
        debug_assert!(self.consumed_bytes <= self.bytes.len());
        self.block = self.ring.advance(self.block, blocks);
    }
}

/// Cuts an extent into extents of at most so many blocks.
fn split(extent: Extent, blocks_max: u32) -> impl Iterator<Item = Extent> {
    let offsets = (0..extent.blocks).step_by(blocks_max as usize);
    offsets.map(move |offset| Extent {
        start: extent.start.plus(offset.into()),
        blocks: blocks_max.min(extent.blocks - offset),
    })
}
