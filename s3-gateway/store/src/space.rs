//! Free space. It is never stored: a mount derives it from the index, so an interrupted upload leaks nothing.
//!
//! Data may not take the room that two checkpoints need, the current one and its successor. So a checkpoint always
//! fits, the log can always be emptied, and a full store can still delete.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};

use crate::Error;
use crate::content::Allocation;
use crate::format::{Address, Directory, Extent, blocks_for, narrow};
use crate::free_list::FreeList;
use crate::limits::EXTENTS_MAX;

/// Kept from data, so that an upload that got its blocks also finds room for its record.
const RECORD_SLACK_BLOCKS: u64 = 32;
const STRIPE_BLOCKS_MIN: u32 = 256;
/// Large blobs get wider stripes, which keeps their records small.
const STRIPES_MAX: u32 = 256;
const UNMAP_EXTENTS_MAX: usize = 64;
/// After a write has found the host full, freed space goes back to it at once for this many rounds of unmapping.
const HOST_FULL_ROUNDS: u32 = 60;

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
    host_full_rounds: u32,
    /// Why the last checkpoint was given up. Nothing may grow until one has fitted on the host.
    checkpoint_failure: Option<Error>,
    /// Until a mount has derived the free space, extents come and go unaccounted.
    accounting: bool,
    refusal: Option<Error>,
}

impl State {
    fn needed_blocks(&self, data_blocks: u64, index_blocks: u64) -> u64 {
        let peak = index_blocks
            .max(self.stored_checkpoint_blocks)
            .max(self.running_checkpoint_blocks.unwrap_or(0));
        data_blocks + 2 * peak
    }

    /// Whether data and an index of these sizes fit beside the checkpoints.
    fn admit(&mut self, data_blocks: u64, index_blocks: u64) -> Result<(), Shortage> {
        if let Some(refusal) = &self.refusal {
            return Err(Shortage::Lasting(refusal.clone()));
        }
        let needed = self.needed_blocks(data_blocks, index_blocks);
        if self.checkpoint_failure.is_some() {
            Err(Shortage::UntilCheckpoint)
        } else if needed + self.unmapping_blocks <= self.total_blocks {
            Ok(())
        } else if needed <= self.total_blocks {
            self.is_unmap_paused = true;
            Err(Shortage::UntilUnmapped)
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

    fn give(&mut self, extent: Extent) {
        // After a failure nothing is reused, for the disk may hold either side of the write that failed.
        if self.refusal.is_none() {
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
        let (data_blocks, index_blocks) = (state.data_blocks + u64::from(blocks) + slack, state.index_blocks);
        state.admit(data_blocks, index_blocks)?;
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
        let data_blocks = state.data_blocks;
        state.admit(data_blocks, index_blocks)?;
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

    pub fn end_checkpoint(&self, stored_blocks: u64, failure: Option<Error>) {
        let mut state = self.state();
        state.stored_checkpoint_blocks = stored_blocks;
        state.running_checkpoint_blocks = None;
        state.checkpoint_failure = failure;
    }

    pub fn checkpoint_failure(&self) -> Option<Error> {
        self.state().checkpoint_failure.clone()
    }

    /// Takes note of a write's error.
    pub fn note_failure(&self, error: &Error) {
        if error.is_host_full() {
            self.state().host_full_rounds = HOST_FULL_ROUNDS;
        }
    }

    pub fn is_host_full(&self) -> bool {
        self.state().host_full_rounds > 0
    }

    pub fn begin_unmap_round(&self) {
        let mut state = self.state();
        state.devices.iter_mut().for_each(FreeList::begin_round);
        state.is_unmap_paused = false;
        state.host_full_rounds = state.host_full_rounds.saturating_sub(1);
    }

    /// Takes extents out of the free space until [`Space::end_unmap`], but none that a checkpoint may need.
    pub fn begin_unmap(&self, blocks_max: u64, is_urgent: bool) -> Vec<Extent> {
        let mut state = self.state();
        let mut extents = Vec::new();
        if state.refusal.is_some() || (state.is_unmap_paused && !is_urgent) {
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
