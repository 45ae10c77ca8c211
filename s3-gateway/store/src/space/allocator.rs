//! Free space. It is never stored: a mount derives it from the index, so an interrupted upload leaks nothing.
//!
//! Data may not take the room that two checkpoints need, the current one and its successor. So a checkpoint always
//! fits, the log can always be emptied, and a full store can still delete.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};

use smallvec::SmallVec;

use super::free_list::FreeList;
use super::litter::Litter;
use crate::error::Error;
use crate::format::{Address, Directory, Extent, blocks_for, narrow};
use crate::health::Health;
use crate::limits::EXTENTS_MAX;
use crate::memory::heap_bytes;
use crate::slice::Work;

/// Kept from data, so that an upload that got its blocks also finds room for its record.
const RECORD_SLACK_BLOCKS: u64 = 32;
const STRIPE_BLOCKS_MIN: u32 = 256;
/// Large blobs get wider stripes, which keeps their records small.
const STRIPES_MAX: u32 = 256;
const UNMAP_EXTENTS_MAX: usize = 64;

fn extent_of(device: usize, blocks: Range<u64>) -> Extent {
    Extent {
        start: Address::new(device, blocks.start),
        blocks: narrow(blocks.end - blocks.start),
    }
}

fn blocks_of(extent: Extent) -> Range<u64> {
    extent.start.block()..extent.start.block() + u64::from(extent.blocks)
}

#[derive(Default)]
struct State {
    devices: Vec<FreeList>,
    next_device: usize,
    total_blocks: u64,
    data_blocks: u64,
    /// What a checkpoint of the index would take now.
    index_blocks: u64,
    /// What the checkpoint on disk takes.
    stored_checkpoint_blocks: u64,
    /// What the checkpoint that is being written will take.
    running_checkpoint_blocks: Option<u64>,
    /// Out of the free lists while a device unmaps them.
    unmapping_blocks: u64,
    /// Set when someone needs those, until the next round.
    is_unmap_paused: bool,
    /// Until a mount has derived the free space, extents come and go unaccounted.
    accounting: bool,
}

impl State {
    fn needed_blocks(&self, data_blocks: u64, index_blocks: u64) -> u64 {
        let peak = index_blocks
            .max(self.stored_checkpoint_blocks)
            .max(self.running_checkpoint_blocks.unwrap_or(0));
        data_blocks + 2 * peak
    }

    /// Whether data and an index of these sizes fit beside the checkpoints.
    fn admit(&mut self, space: &Space, data_blocks: u64, index_blocks: u64) -> Result<(), Shortage> {
        space.health.require_writable()?;
        let needed = self.needed_blocks(data_blocks, index_blocks);
        if space.health.is_checkpoint_owed() {
            Err(Shortage::UntilCheckpoint)
        } else if needed + self.unmapping_blocks <= self.total_blocks {
            Ok(())
        } else if needed <= self.total_blocks {
            self.is_unmap_paused = true;
            Err(Shortage::UntilUnmapped)
        } else if !space.litter.is_empty() {
            Err(Shortage::UntilSwept)
        } else if self.running_checkpoint_blocks.is_some() || data_blocks + 2 * index_blocks <= self.total_blocks {
            // A running checkpoint also pins whatever was deleted since it began.
            Err(Shortage::UntilCheckpoint)
        } else {
            Err(Shortage::Lasting(Error::Full))
        }
    }

    fn take(&mut self, wanted: u32) -> Extent {
        self.take_from_next_device(|free| free.take(wanted.into()))
    }

    fn take_from_next_device(&mut self, take: impl Fn(&mut FreeList) -> Option<Range<u64>>) -> Extent {
        let count = self.devices.len();
        let found = (0..count)
            .map(|step| (self.next_device + step) % count)
            .find_map(|device| take(&mut self.devices[device]).map(|blocks| extent_of(device, blocks)));
        let extent = found.expect("what was admitted fits");
        self.next_device = extent.start.device() + 1;
        extent
    }

    fn give(&mut self, health: &Health, extent: Extent) {
        // After a failure nothing is reused, for the disk may hold either side of the write that failed.
        if health.is_writable() {
            self.devices[extent.start.device()].give(blocks_of(extent));
        }
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum Shortage {
    /// A finished checkpoint may make room.
    UntilCheckpoint,
    /// The room is being unmapped.
    UntilUnmapped,
    /// Large contents have been let go, and are still being freed.
    UntilSwept,
    Lasting(Error),
}

impl From<Error> for Shortage {
    fn from(error: Error) -> Self {
        Self::Lasting(error)
    }
}

/// The most that a checkpoint can take: when free space is in single blocks, each is a frame in the directory.
pub fn checkpoint_blocks(bytes: u64) -> u64 {
    blocks_for(bytes) + 2 * blocks_for(bytes).div_ceil(Directory::FRAMES_MAX as u64)
}

#[derive(Default)]
pub struct Space {
    state: Mutex<State>,
    pub health: Arc<Health>,
    pub litter: Arc<Litter>,
    /// Held while a batch is being unmapped.
    pub unmap_turn: futures_util::lock::Mutex<()>,
}

impl Space {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("no holder of the lock has panicked")
    }

    pub fn add_device(&self, usable: Range<u64>, is_unmapped: bool) {
        let mut state = self.state();
        state.total_blocks += usable.end - usable.start;
        state.devices.push(FreeList::new(usable, is_unmapped));
    }

    /// Marks an extent as in use during a mount, in ascending order. Fails if any of it is not free.
    pub fn claim(&self, extent: Extent) -> bool {
        let mut state = self.state();
        state
            .devices
            .get_mut(extent.start.device())
            .and_then(|free| free.take_exactly(blocks_of(extent)))
            .is_some()
    }

    pub fn start_accounting(&self, data_blocks: u64, index_bytes: u64, stored_checkpoint_blocks: u64) {
        let mut state = self.state();
        state.data_blocks = data_blocks;
        state.index_blocks = checkpoint_blocks(index_bytes);
        state.stored_checkpoint_blocks = stored_checkpoint_blocks;
        state.accounting = true;
    }

    /// All blocks, and those that data can still take.
    pub fn blocks(&self) -> (u64, u64) {
        let state = self.state();
        let taken = state.data_blocks + 2 * state.index_blocks + RECORD_SLACK_BLOCKS;
        (state.total_blocks, state.total_blocks.saturating_sub(taken))
    }

    pub fn allocate_data(self: &Arc<Self>, blocks: u32) -> Result<Allocation, Shortage> {
        let mut allocation = Allocation::empty(self.clone());
        // Declared after the allocation, so that it is unlocked before a partial allocation frees itself.
        let mut state = self.state();
        let slack = if blocks == 0 { 0 } else { RECORD_SLACK_BLOCKS };
        let (data_blocks, index_blocks) = (state.data_blocks + u64::from(blocks) + slack, state.index_blocks);
        state.admit(self, data_blocks, index_blocks)?;
        let stripe = if state.devices.len() == 1 {
            blocks
        } else {
            blocks.div_ceil(STRIPES_MAX).next_multiple_of(STRIPE_BLOCKS_MIN)
        };
        let mut missing = blocks;
        while missing > 0 {
            if allocation.extents().len() == EXTENTS_MAX {
                return Err(Error::Fragmented.into());
            }
            let extent = state.take(missing.min(stripe));
            state.data_blocks += u64::from(extent.blocks);
            missing -= extent.blocks;
            allocation.push(extent);
        }
        Ok(allocation)
    }

    pub fn release_data(&self, extents: impl Iterator<Item = Extent>) {
        let mut state = self.state();
        if state.accounting {
            for extent in extents {
                state.data_blocks -= u64::from(extent.blocks);
                state.give(&self.health, extent);
            }
        }
    }

    /// Makes room for the index to grow to this size. Deletes in the same group do not count yet: until they are
    /// durable, a checkpoint would be of the larger index.
    pub fn grow_index(&self, bytes: u64) -> Result<(), Shortage> {
        let mut state = self.state();
        let index_blocks = checkpoint_blocks(bytes).max(state.index_blocks);
        let data_blocks = state.data_blocks;
        state.admit(self, data_blocks, index_blocks)?;
        state.index_blocks = index_blocks;
        Ok(())
    }

    pub fn shrink_index(&self, bytes: u64) {
        self.state().index_blocks = checkpoint_blocks(bytes);
    }

    pub fn begin_checkpoint(&self, bytes: u64) {
        self.state().running_checkpoint_blocks = Some(checkpoint_blocks(bytes));
    }

    /// One extent of at most this size.
    pub fn allocate_checkpoint(&self, blocks: u32) -> Result<Extent, Error> {
        let mut state = self.state();
        self.health.require_writable()?;
        Ok(state.take(blocks))
    }

    /// Two blocks that one bad spot is unlikely to take together.
    pub fn allocate_directory(&self) -> Result<[Address; 2], Error> {
        let mut state = self.state();
        self.health.require_writable()?;
        Ok([FreeList::take_first, FreeList::take_last].map(|take| state.take_from_next_device(take).start))
    }

    pub fn release_checkpoint(&self, extents: &[Extent]) {
        let mut state = self.state();
        extents.iter().for_each(|&extent| state.give(&self.health, extent));
    }

    pub fn end_checkpoint(&self, stored_blocks: u64) {
        let mut state = self.state();
        state.stored_checkpoint_blocks = stored_blocks;
        state.running_checkpoint_blocks = None;
    }

    pub fn begin_unmap_round(&self) {
        let mut state = self.state();
        state.devices.iter_mut().for_each(FreeList::begin_round);
        state.is_unmap_paused = false;
        self.health.count_unmap_round();
    }

    /// Takes extents out of the free space until [`Space::end_unmap`], but none that a checkpoint may need.
    pub fn begin_unmap(&self, blocks_max: u64, is_urgent: bool) -> Vec<Extent> {
        let mut state = self.state();
        let mut extents = Vec::new();
        if !self.health.is_writable() || (state.is_unmap_paused && !is_urgent) {
            return extents;
        }
        let needed = state.needed_blocks(state.data_blocks, state.index_blocks) + state.unmapping_blocks;
        let mut blocks_left = blocks_max.min(state.total_blocks.saturating_sub(needed));
        for device in 0..state.devices.len() {
            while blocks_left > 0 && extents.len() < UNMAP_EXTENTS_MAX {
                let Some(blocks) = state.devices[device].take_to_unmap(blocks_left, is_urgent) else {
                    break;
                };
                blocks_left -= blocks.end - blocks.start;
                state.unmapping_blocks += blocks.end - blocks.start;
                extents.push(extent_of(device, blocks));
            }
        }
        extents
    }

    pub fn end_unmap(&self, extents: &[Extent]) {
        let mut state = self.state();
        for &extent in extents {
            state.unmapping_blocks -= u64::from(extent.blocks);
            state.devices[extent.start.device()].give_unmapped(blocks_of(extent));
        }
    }

    pub fn is_trimmed(&self) -> bool {
        self.state().devices.iter().all(FreeList::is_trimmed)
    }
}

#[derive(Clone, Copy)]
struct Run {
    start: Address,
    blocks: u32,
    /// The blocks before this run, so that a block is found by bisection.
    before: u32,
}

impl Run {
    fn extent(self) -> Extent {
        Extent {
            start: self.start,
            blocks: self.blocks,
        }
    }
}

/// A sequence of extents that goes back to the free space when dropped.
pub struct Allocation {
    space: Arc<Space>,
    runs: SmallVec<[Run; 1]>,
}

impl Allocation {
    pub fn empty(space: Arc<Space>) -> Self {
        Self {
            space,
            runs: SmallVec::new(),
        }
    }

    pub fn space(&self) -> &Arc<Space> {
        &self.space
    }

    pub fn push(&mut self, Extent { start, blocks }: Extent) {
        let before = self.runs.last().map_or(0, |run| run.before + run.blocks);
        self.runs.push(Run { start, blocks, before });
    }

    pub fn extents(&self) -> impl ExactSizeIterator<Item = Extent> {
        self.runs.iter().copied().map(Run::extent)
    }

    /// The RAM that the list of extents takes outside this struct.
    pub fn heap_bytes(&self) -> u64 {
        heap_bytes(&self.runs)
    }

    /// Where a range of this allocation's blocks lies.
    pub fn map(&self, blocks: Range<u32>) -> impl Iterator<Item = Extent> {
        let first = self.runs.partition_point(|run| run.before + run.blocks <= blocks.start);
        self.runs[first..]
            .iter()
            .take_while(move |run| run.before.max(blocks.start) < blocks.end)
            .map(move |run| {
                let (from, to) = (blocks.start.max(run.before), blocks.end.min(run.before + run.blocks));
                Extent {
                    start: run.start.plus((from - run.before).into()),
                    blocks: to - from,
                }
            })
    }

    pub fn address(&self, block: u32) -> Address {
        self.map(block..block + 1)
            .next()
            .expect("the block is inside the allocation")
            .start
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if Work::EXTENT.times(self.runs.len()).is_too_much_at_once() {
            let space = self.space.clone();
            let runs = std::mem::take(&mut self.runs).into_iter();
            self.space.litter.leave(Crumbs { space, runs });
        } else if !self.runs.is_empty() {
            self.space.release_data(self.extents());
        }
    }
}

/// The extents of a dropped allocation that has too many to free at once. Each step frees one.
struct Crumbs {
    space: Arc<Space>,
    runs: smallvec::IntoIter<[Run; 1]>,
}

impl Iterator for Crumbs {
    type Item = Work;

    fn next(&mut self) -> Option<Work> {
        let extent = self.runs.next()?.extent();
        self.space.release_data(std::iter::once(extent));
        Some(Work::EXTENT)
    }
}

impl Drop for Crumbs {
    fn drop(&mut self) {
        self.space.release_data(self.runs.by_ref().map(Run::extent));
    }
}
