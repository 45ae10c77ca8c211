//! Free space. It is never stored: a mount derives it from the index, so an interrupted upload leaks nothing.
//!
//! Data may not take the room that two checkpoints need, the current one and its successor. So a checkpoint always
//! fits, the log can always be emptied, and a full store can still delete.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};

use crate::Error;
use crate::content::Allocation;
use crate::format::{Address, Directory, Extent, blocks_for, narrow};
use crate::limits::EXTENTS_MAX;

/// Kept from data, so that an upload that got its blocks also finds room for its record.
const RECORD_SLACK_BLOCKS: u64 = 32;
const STRIPE_BLOCKS_MIN: u32 = 256;
/// Large blobs get wider stripes, which keeps their records small.
const STRIPES_MAX: u32 = 256;

#[derive(Default)]
struct FreeList {
    by_start: BTreeMap<u64, u64>,
    by_size: BTreeSet<(u64, u64)>,
}

impl FreeList {
    fn insert(&mut self, blocks: Range<u64>) {
        if !blocks.is_empty() {
            self.by_start.insert(blocks.start, blocks.end);
            self.by_size.insert((blocks.end - blocks.start, blocks.start));
        }
    }

    fn remove(&mut self, start: u64) -> Option<u64> {
        let end = self.by_start.remove(&start)?;
        self.by_size.remove(&(end - start, start));
        Some(end)
    }

    fn give(&mut self, mut blocks: Range<u64>) {
        if let Some((&start, &end)) = self.by_start.range(..blocks.end).next_back() {
            assert!(end <= blocks.start, "an extent was freed twice");
            if end == blocks.start {
                self.remove(start);
                blocks.start = start;
            }
        }
        blocks.end = self.remove(blocks.end).unwrap_or(blocks.end);
        self.insert(blocks);
    }

    /// The best fit, or else the largest run.
    fn take(&mut self, wanted: u64) -> Option<Range<u64>> {
        let &(size, start) = self.by_size.range((wanted, 0)..).next().or(self.by_size.last())?;
        self.remove(start);
        let end = start + size.min(wanted);
        self.insert(end..start + size);
        Some(start..end)
    }

    fn take_first(&mut self) -> Option<Range<u64>> {
        let (&start, &end) = self.by_start.first_key_value()?;
        self.remove(start);
        self.insert(start + 1..end);
        Some(start..start + 1)
    }

    fn take_last(&mut self) -> Option<Range<u64>> {
        let (&start, &end) = self.by_start.last_key_value()?;
        self.remove(start);
        self.insert(start..end - 1);
        Some(end - 1..end)
    }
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
    /// Until a mount has derived the free space, extents come and go unaccounted.
    accounting: bool,
    refusal: Option<Error>,
}

impl State {
    /// Whether data and an index of these sizes fit beside the checkpoints.
    fn admit(&self, data_blocks: u64, index_blocks: u64) -> Result<(), Shortage> {
        if let Some(refusal) = &self.refusal {
            return Err(Shortage::Lasting(refusal.clone()));
        }
        let peak = index_blocks.max(self.stored_checkpoint_blocks).max(self.running_checkpoint_blocks.unwrap_or(0));
        if data_blocks + 2 * peak <= self.total_blocks {
            Ok(())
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
        let found = (0..count).map(|step| (self.next_device + step) % count).find_map(|device| {
            let blocks = take(&mut self.devices[device])?;
            Some(Extent { start: Address::new(device, blocks.start), blocks: narrow(blocks.end - blocks.start) })
        });
        let extent = found.expect("what was admitted fits");
        self.next_device = extent.start.device() + 1;
        extent
    }

    fn give(&mut self, extent: Extent) {
        // After a failure nothing is reused, for the disk may hold either side of the write that failed.
        if self.refusal.is_none() {
            let start = extent.start.block();
            self.devices[extent.start.device()].give(start..start + u64::from(extent.blocks));
        }
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum Shortage {
    /// A finished checkpoint may make room.
    UntilCheckpoint,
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
pub struct Space(Mutex<State>);

impl Space {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().expect("no holder of the lock has panicked")
    }

    pub fn add_device(&self, usable: Range<u64>) {
        let mut state = self.state();
        state.total_blocks += usable.end - usable.start;
        let mut free = FreeList::default();
        free.insert(usable);
        state.devices.push(free);
    }

    /// Marks an extent as in use during a mount, in ascending order. Fails if any of it is not free.
    pub fn claim(&self, extent: Extent) -> bool {
        let mut state = self.state();
        let wanted = extent.start.block()..extent.start.block() + u64::from(extent.blocks);
        let Some(free) = state.devices.get_mut(extent.start.device()) else { return false };
        let Some((&start, &end)) = free.by_start.range(..=wanted.start).next_back() else { return false };
        if end < wanted.end {
            return false;
        }
        free.remove(start);
        free.insert(start..wanted.start);
        free.insert(wanted.end..end);
        true
    }

    pub fn start_accounting(&self, data_blocks: u64, index_bytes: u64, stored_checkpoint_blocks: u64) {
        let mut state = self.state();
        state.data_blocks = data_blocks;
        state.index_blocks = checkpoint_blocks(index_bytes);
        state.stored_checkpoint_blocks = stored_checkpoint_blocks;
        state.accounting = true;
    }

    /// From now on every allocation fails with this error, or with an earlier one.
    pub fn refuse(&self, error: Error) {
        self.state().refusal.get_or_insert(error);
    }

    pub fn refusal(&self) -> Option<Error> {
        self.state().refusal.clone()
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
        state.admit(state.data_blocks + u64::from(blocks) + slack, state.index_blocks)?;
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
                state.give(extent);
            }
        }
    }

    /// Makes room for the index to grow to this size. Deletes in the same group do not count yet: until they are
    /// durable, a checkpoint would be of the larger index.
    pub fn grow_index(&self, bytes: u64) -> Result<(), Shortage> {
        let mut state = self.state();
        let index_blocks = checkpoint_blocks(bytes).max(state.index_blocks);
        state.admit(state.data_blocks, index_blocks)?;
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
        state.refusal.clone().map_or_else(|| Ok(state.take(blocks)), Err)
    }

    /// Two blocks that one bad spot is unlikely to take together.
    pub fn allocate_directory(&self) -> Result<[Address; 2], Error> {
        let mut state = self.state();
        state.refusal.clone().map_or(Ok(()), Err)?;
        Ok([FreeList::take_first, FreeList::take_last].map(|take| state.take_from_next_device(take).start))
    }

    pub fn release_checkpoint(&self, extents: &[Extent]) {
        let mut state = self.state();
        extents.iter().for_each(|&extent| state.give(extent));
    }

    pub fn end_checkpoint(&self, stored_blocks: u64) {
        let mut state = self.state();
        (state.stored_checkpoint_blocks, state.running_checkpoint_blocks) = (stored_blocks, None);
    }
}
