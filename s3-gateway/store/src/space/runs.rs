//! Where the blocks of one blob lie: a list of extents in which any block is found by bisection.
//!
//! Invariants:
//! - The first run starts at block 0 of the blob, and each further run where the one before it ends.

use std::ops::Range;

use smallvec::SmallVec;

use crate::format::{Address, Extent};
use crate::memory::heap_bytes;

/// An extent, and its place in the blob.
#[derive(Clone, Copy)]
struct Run {
    start: Address,
    blocks: u32,
    /// The blob's blocks before this run.
    before: u32,
}

impl Run {
    fn extent(self) -> Extent {
        Extent {
            start: self.start,
            blocks: self.blocks,
        }
    }

    /// The blob's blocks up to the end of this run.
    fn end(self) -> u32 {
        self.before + self.blocks
    }

    /// The part of this run that holds any of these blocks of the blob. There is such a part.
    fn part(self, blocks: &Range<u32>) -> Extent {
        let from = blocks.start.max(self.before);
        let to = blocks.end.min(self.end());
        debug_assert!(from < to);
        Extent {
            start: self.start.plus((from - self.before).into()),
            blocks: to - from,
        }
    }
}

#[derive(Default)]
pub struct Runs(SmallVec<[Run; 1]>);

impl Runs {
    /// The number of extents.
    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// The blocks in all extents together.
    pub fn blocks(&self) -> u32 {
        self.0.last().map_or(0, |last| last.end())
    }

    /// The block that follows the last extent on its device.
    pub fn frontier(&self) -> Option<Address> {
        let last = self.0.last()?;
        Some(last.start.plus(last.blocks.into()))
    }

    /// Appends an extent as it is.
    pub fn push(&mut self, extent: Extent) {
        self.0.push(Run {
            start: extent.start,
            blocks: extent.blocks,
            before: self.blocks(),
        });
    }

    /// Appends an extent, by lengthening the last one if the two touch.
    pub fn push_or_lengthen(&mut self, extent: Extent) {
        let touches = self.frontier() == Some(extent.start);
        match self.0.last_mut() {
            Some(last) if touches => last.blocks += extent.blocks,
            _ => self.push(extent),
        }
    }

    /// Takes the last extent off.
    pub fn pop(&mut self) -> Option<Extent> {
        self.0.pop().map(Run::extent)
    }

    pub fn extents(&self) -> impl ExactSizeIterator<Item = Extent> {
        self.0.iter().copied().map(Run::extent)
    }

    /// Where a range of the blob's blocks lies. The range may go on past the blob's end.
    pub fn map(&self, blocks: Range<u32>) -> impl Iterator<Item = Extent> {
        let first = self.0.partition_point(|run| run.end() <= blocks.start);
        let runs = if blocks.is_empty() { &[] } else { &self.0[first..] };
        let end = blocks.end;
        runs.iter()
            .take_while(move |run| run.before < end)
            .map(move |run| run.part(&blocks))
    }

    pub fn shrink_to_fit(&mut self) {
        self.0.shrink_to_fit();
    }

    /// The RAM that the list takes outside this struct.
    pub fn heap_bytes(&self) -> u64 {
        heap_bytes(&self.0)
    }
}
