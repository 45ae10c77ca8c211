//! The blocks that one blob holds.
//!
//! Invariants:
//! - An allocation only grows, and a block that it has never moves. So it may grow under its own writes in flight.
//! - Each of its extents goes back to the free space exactly once, after the allocation has been dropped.

use std::sync::Arc;

use super::accounts::Shortage;
use super::allocator::Space;
use super::runs::{Layout, Runs};
use crate::format::Extent;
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

    /// An allocation for so many extents that a mount is reading. The mount claims them later.
    pub fn for_recorded(space: Arc<Space>, extent_count: usize) -> Self {
        Self {
            space,
            runs: Runs::with_capacity(extent_count),
        }
    }

    /// Appends an extent that a mount has read.
    pub fn push_recorded(&mut self, extent: Extent) {
        self.runs.push(extent);
    }

    /// Gives up the only extent, which the caller must release.
    pub(super) fn take_only_extent(&mut self) -> Extent {
        assert_eq!(self.runs.count(), 1);
        self.runs.pop().expect("there is one extent")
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

    pub fn layout(&self) -> Layout<'_> {
        self.runs.layout()
    }

    /// Gives back the RAM that the list of extents has kept for growing.
    pub fn shrink_to_fit(&mut self) {
        self.runs.shrink_to_fit();
    }

    /// The RAM that the list of extents takes outside this struct.
    pub fn heap_bytes(&self) -> u64 {
        Runs::heap_bytes_for(self.runs.count())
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
            self.space.release_data(self.runs.layout().extents());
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
        self.space.release_data(self.runs.layout().extents());
    }
}
