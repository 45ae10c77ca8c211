//! Whether something fits in the store. These are counts alone, and say nothing of where blocks lie.
//!
//! Invariants:
//! - Data never takes the room that two checkpoints need, the current one and its successor. So a checkpoint always
//!   fits, the log can always be emptied, and a full store can still delete.
//! - Spills and caches live in the room that is left. Neither makes the store count as full.
//! - Unmapping borrows only blocks that neither data nor a checkpoint may need.

use std::ops::{Add, AddAssign, SubAssign};

use crate::error::Error;
use crate::format::{BLOCK_BYTES, Directory, Extent, blocks_for};

/// Caches leave this fraction of their room free, so that a write seldom waits for an eviction.
const HEADROOM_FRACTION: u64 = 32;
/// Kept from data, so that an upload that got its blocks also finds room for its record.
const RECORD_SLACK: Blocks = Blocks(32);

/// A number of blocks. The index is measured in bytes, and only [`Blocks::of_checkpoint`] turns those into blocks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Blocks(pub u64);

impl Blocks {
    pub fn of_extent(extent: Extent) -> Self {
        Self(extent.blocks.into())
    }

    /// The most that a checkpoint of so many bytes can take. When free space is in single blocks, each of them is a
    /// frame in the directory, and the directory is stored twice.
    pub fn of_checkpoint(index_bytes: u64) -> Self {
        let frames = blocks_for(index_bytes);
        let directory = frames.div_ceil(Directory::FRAMES_MAX as u64);
        Self(frames + 2 * directory)
    }

    pub fn bytes(self) -> u64 {
        self.0 * BLOCK_BYTES as u64
    }

    fn saturating_sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

impl Add for Blocks {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(self.0 + other.0)
    }
}

impl AddAssign for Blocks {
    fn add_assign(&mut self, other: Self) {
        self.0 += other.0;
    }
}

impl SubAssign for Blocks {
    fn sub_assign(&mut self, other: Self) {
        debug_assert!(other <= *self, "more blocks came back than were taken");
        self.0 -= other.0;
    }
}

/// Why there is no room, and what may make some.
#[derive(Debug, PartialEq, Eq)]
pub enum Shortage {
    /// A finished checkpoint may make room.
    UntilCheckpoint,
    /// Nothing may grow until a checkpoint fits on the host. This is why the last one did not.
    UntilCheckpointFits(Error),
    /// Spills have the room, until a checkpoint replaces them.
    UntilSpillsAreGone,
    /// Caches have the room, and must give up so many bytes of it.
    UntilEvicted {
        bytes: u64,
        is_checkpoint_running: bool,
        /// Whether spills have room too, in case the caches cannot give up theirs.
        has_spills: bool,
    },
    /// The room is being unmapped.
    UntilUnmapped,
    /// Large contents have been let go, and are still being freed.
    UntilSwept,
    /// Waiting will not help.
    Lasting(Error),
}

impl From<Error> for Shortage {
    fn from(error: Error) -> Self {
        Self::Lasting(error)
    }
}

/// What the store would hold if a request were granted.
#[derive(Clone, Copy)]
pub struct Demand {
    pub data: Blocks,
    /// What a checkpoint of the index would take.
    pub index: Blocks,
}

impl Demand {
    /// The blocks that this demand needs once no larger checkpoint is left.
    fn at_rest(self) -> Blocks {
        self.data + self.index + self.index
    }
}

/// The room that the objects of caches take. Extents that objects share count once for each.
#[derive(Clone, Copy, Default)]
pub struct Evictable {
    pub data: Blocks,
    /// Their share of one checkpoint.
    pub index: Blocks,
}

impl Evictable {
    pub fn total(self) -> Blocks {
        self.data + self.index + self.index
    }
}

#[derive(Clone, Default)]
pub struct Accounts {
    /// All blocks of all devices, but for the superblocks and the log.
    pub total: Blocks,
    /// What contents, uploads and the threads' stocks hold.
    pub data: Blocks,
    /// What a checkpoint of the index would take now.
    pub index: Blocks,
    /// What the checkpoint on disk takes.
    pub stored_checkpoint: Blocks,
    /// What the checkpoint that is being written will take.
    pub running_checkpoint: Option<Blocks>,
    /// What the spills on disk take, and the most that the one which is being written will.
    pub spills: Blocks,
    /// The part of `data` and `index` that eviction can free.
    pub evictable: Evictable,
    /// What is out of the free lists while a device unmaps it.
    pub unmapping: Blocks,
}

impl Accounts {
    fn current_demand(&self) -> Demand {
        Demand {
            data: self.data,
            index: self.index,
        }
    }

    /// The demand with so much more data, and room for the record of that data.
    pub fn with_more_data(&self, more: Blocks) -> Demand {
        let mut demand = self.current_demand();
        if more > Blocks(0) {
            demand.data += more + RECORD_SLACK;
        }
        demand
    }

    /// The blocks that a demand needs now, when the checkpoint on disk or the running one may be larger than its index.
    fn needed(&self, demand: Demand) -> Blocks {
        let running = self.running_checkpoint.unwrap_or_default();
        let largest_checkpoint = demand.index.max(self.stored_checkpoint).max(running);
        demand.data + self.spills + largest_checkpoint + largest_checkpoint
    }

    /// Fails unless the demand fits now.
    pub fn admit(&self, demand: Demand) -> Result<(), Shortage> {
        let needed = self.needed(demand);
        if needed + self.unmapping <= self.total {
            return Ok(());
        }
        if needed <= self.total {
            return Err(Shortage::UntilUnmapped);
        }
        if let Some(blocks) = self.to_evict(demand) {
            return Err(Shortage::UntilEvicted {
                bytes: blocks.bytes(),
                is_checkpoint_running: self.running_checkpoint.is_some(),
                has_spills: self.spills > Blocks(0),
            });
        }
        if self.spills > Blocks(0) && demand.at_rest() <= self.total {
            return Err(Shortage::UntilSpillsAreGone);
        }
        // A running checkpoint also pins whatever was deleted since it began.
        if self.running_checkpoint.is_some() || demand.at_rest() <= self.total {
            return Err(Shortage::UntilCheckpoint);
        }
        Err(Shortage::Lasting(Error::Full))
    }

    /// Copies can make the caches count for more than the store holds.
    fn evictable_data(&self) -> Blocks {
        self.evictable.data.min(self.data)
    }

    /// What to evict for a demand that does not fit now. Nothing is evicted for one that would not fit even then.
    fn to_evict(&self, demand: Demand) -> Option<Blocks> {
        let lacking_now = self.needed(demand).saturating_sub(self.total);
        if lacking_now <= self.evictable_data() {
            return Some(lacking_now);
        }
        // The rest comes with the next checkpoint.
        let lacking_at_rest = demand.at_rest().saturating_sub(self.total);
        let helps = lacking_at_rest > Blocks(0) && lacking_at_rest <= self.evictable.total();
        helps.then_some(lacking_at_rest)
    }

    /// What caches should give up ahead of need.
    pub fn lacking_headroom(&self) -> Blocks {
        let unused = self
            .total
            .saturating_sub(self.needed(self.current_demand()) + RECORD_SLACK);
        let headroom = Blocks((unused + self.evictable_data()).0 / HEADROOM_FRACTION);
        headroom.saturating_sub(unused)
    }

    /// What data can still take, once checkpoints and unmapping have come to rest.
    pub fn free(&self) -> Blocks {
        let taken = self.current_demand().at_rest() + RECORD_SLACK;
        self.total.saturating_sub(taken)
    }

    /// What unmapping may still borrow, or a spill may take.
    pub fn spare(&self) -> Blocks {
        let taken = self.needed(self.current_demand()) + self.unmapping;
        self.total.saturating_sub(taken)
    }
}
