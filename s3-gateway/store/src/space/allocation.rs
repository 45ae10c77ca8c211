//! The blocks that one blob holds.
//!
//! Invariants:
//! - An allocation only grows, and a block that it has never moves. So it may grow under its own writes in flight.
//! - Each of its extents goes back to the free space exactly once, after the allocation has been dropped.

use std::ops::Range;
use std::sync::Arc;

use super::accounts::Shortage;
use super::allocator::Space;
use super::runs::Runs;
use crate::format::{Address, Extent};
use crate::slice::Work;

/// A sequence of extents that goes back to the free space when dropped.
pub struct Allocation {
    space: Arc<Space>,
    runs: Runs,
}

impl Allocation {
    pub fn empty(space: Arc<Space>) -> Self {
        Self {
            space,
            runs: Runs::default(),
        }
    }

    /// The allocation of a record that a mount has read. The mount claims its extents later.
    pub(super) fn of_record(space: Arc<Space>, extents: impl IntoIterator<Item = Extent>) -> Self {
        let mut allocation = Self::empty(space);
        for extent in extents {
            allocation.runs.push(extent);
        }
        allocation
    }

    pub fn space(&self) -> &Arc<Space> {
        &self.space
    }

    /// The blocks in all extents together.
    pub fn blocks(&self) -> u32 {
        self.runs.blocks()
    }

    /// Grows to at least the blocks that have `arrived` of an upload, and to at most the upload's `blob_blocks`.
    pub fn grow(&mut self, arrived: u32, blob_blocks: u32) -> Result<(), Shortage> {
        self.space.grow(&mut self.runs, arrived, blob_blocks)
    }

    pub fn extents(&self) -> impl ExactSizeIterator<Item = Extent> {
        self.runs.extents()
    }

    /// Where a range of this allocation's blocks lies.
    pub fn map(&self, blocks: Range<u32>) -> impl Iterator<Item = Extent> {
        self.runs.map(blocks)
    }

    /// Where one of this allocation's blocks lies, with the blocks that follow it in the same extent.
    pub fn extent_from(&self, block: u32) -> Extent {
        let mut extents = self.map(block..u32::MAX);
        extents.next().expect("the block is inside the allocation")
    }

    /// Where one of this allocation's blocks lies.
    pub fn address(&self, block: u32) -> Address {
        self.extent_from(block).start
    }

    /// Gives back the RAM that the list of extents has kept for growing.
    pub fn shrink_to_fit(&mut self) {
        self.runs.shrink_to_fit();
    }

    /// The RAM that the list of extents takes outside this struct.
    pub fn heap_bytes(&self) -> u64 {
        self.runs.heap_bytes()
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if Work::EXTENT.times(self.runs.count()).is_too_much_at_once() {
            self.space.litter.leave(Crumbs {
                space: self.space.clone(),
                runs: std::mem::take(&mut self.runs),
            });
        } else if self.runs.count() > 0 {
            self.space.release_data(self.runs.extents());
        }
    }
}

/// The extents of a dropped allocation that has too many to free at once. Each step frees one.
struct Crumbs {
    space: Arc<Space>,
    runs: Runs,
}

impl Iterator for Crumbs {
    type Item = Work;

    fn next(&mut self) -> Option<Work> {
        let extent = self.runs.pop()?;
        self.space.release_data(std::iter::once(extent));
        Some(Work::EXTENT)
    }
}

impl Drop for Crumbs {
    fn drop(&mut self) {
        self.space.release_data(self.runs.extents());
    }
}
