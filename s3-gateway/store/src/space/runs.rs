//! Where the blocks of one blob lie: a list of extents in which any block is found by bisection.
//!
//! Invariants:
//! - The first run starts at block 0 of the blob, and each further run where the one before it ends.

use std::ops::Range;

use smallvec::SmallVec;

use crate::format::{Address, Extent};
use crate::memory::allocated_bytes;

/// An extent, and its place in the blob.
#[derive(Clone, Copy)]
pub struct Run {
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
    /// The RAM that a list of so many extents takes outside this struct, once it has been shrunk to fit.
    pub fn heap_bytes_for(count: usize) -> u64 {
        if count > 1 {
            allocated_bytes(count * size_of::<Run>())
        } else {
            0
        }
    }

    pub fn with_capacity(count: usize) -> Self {
        Self(SmallVec::with_capacity(count))
    }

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

    pub fn layout(&self) -> Layout<'_> {
        Layout::Many(&self.0)
    }

    pub fn shrink_to_fit(&mut self) {
        self.0.shrink_to_fit();
    }
}

/// The extents of a blob, to be looked at. A blob in one extent needs no list.
#[derive(Clone, Copy)]
pub enum Layout<'a> {
    One(Extent),
    Many(&'a [Run]),
}

impl<'a> Layout<'a> {
    pub const EMPTY: Self = Self::Many(&[]);

    /// The number of extents.
    pub fn count(self) -> usize {
        match self {
            Self::One(_) => 1,
            Self::Many(runs) => runs.len(),
        }
    }

    fn run(self, index: usize) -> Run {
        match self {
            Self::One(Extent { start, blocks }) => Run {
                start,
                blocks,
                before: 0,
            },
            Self::Many(runs) => runs[index],
        }
    }

    /// The extents from the one with this index on.
    pub fn extents_from(self, first: usize) -> impl ExactSizeIterator<Item = Extent> + use<'a> {
        (first..self.count()).map(move |index| self.run(index).extent())
    }

    pub fn extents(self) -> impl ExactSizeIterator<Item = Extent> + use<'a> {
        self.extents_from(0)
    }

    /// Where a range of the blob's blocks lies. The range starts inside the blob, and may go on past its end.
    pub fn map(self, blocks: Range<u32>) -> impl Iterator<Item = Extent> + use<'a> {
        let first = match self {
            _ if blocks.is_empty() => self.count(),
            Self::One(_) => 0,
            Self::Many(runs) => runs.partition_point(|run| run.end() <= blocks.start),
        };
        let end = blocks.end;
        (first..self.count())
            .map(move |index| self.run(index))
            .take_while(move |run| run.before < end)
            .map(move |run| run.part(&blocks))
    }

    /// Where one of the blob's blocks lies, with the blocks that follow it in the same extent.
    pub fn extent_from(self, block: u32) -> Extent {
        let mut extents = self.map(block..u32::MAX);
        extents.next().expect("the block is inside the blob")
    }

    /// Where one of the blob's blocks lies.
    pub fn address(self, block: u32) -> Address {
        self.extent_from(block).start
    }
}
