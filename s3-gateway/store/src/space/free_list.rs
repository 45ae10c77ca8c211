//! One device's free blocks, and which of them the device has not been told about.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use rangemap::RangeSet;

#[derive(Default)]
pub struct FreeList {
    by_start: BTreeMap<u64, u64>,
    by_size: BTreeSet<(u64, u64)>,
    /// Freed in this round. Much of it is soon used again, so unmapping it at once would be wasted.
    fresh: RangeSet<u64>,
    /// Freed before this round, and due to be unmapped in the next.
    aging: RangeSet<u64>,
    /// Due to be unmapped. All three sets hold only free blocks.
    due: RangeSet<u64>,
}

impl FreeList {
    pub fn new(blocks: Range<u64>, is_unmapped: bool) -> Self {
        let mut this = Self::default();
        if !is_unmapped && !blocks.is_empty() {
            this.due.insert(blocks.clone());
        }
        this.insert(blocks);
        this
    }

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

    pub fn give(&mut self, blocks: Range<u64>) {
        self.fresh.insert(blocks.clone());
        self.give_unmapped(blocks);
    }

    pub fn give_unmapped(&mut self, mut blocks: Range<u64>) {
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

    /// Takes exactly these blocks, unless any of them is not free.
    pub fn take_exactly(&mut self, wanted: Range<u64>) -> Option<Range<u64>> {
        let (&start, &end) = self
            .by_start
            .range(..=wanted.start)
            .next_back()
            .filter(|(_, end)| wanted.end <= **end)?;
        self.remove(start);
        self.insert(start..wanted.start);
        self.insert(wanted.end..end);
        for freed in [&mut self.fresh, &mut self.aging, &mut self.due] {
            if freed.overlaps(&wanted) {
                freed.remove(wanted.clone());
            }
        }
        Some(wanted)
    }

    /// The best fit, or else the largest run.
    pub fn take(&mut self, wanted: u64) -> Option<Range<u64>> {
        let &(size, start) = self.by_size.range((wanted, 0)..).next().or(self.by_size.last())?;
        self.take_exactly(start..start + size.min(wanted))
    }

    pub fn take_first(&mut self) -> Option<Range<u64>> {
        let (&start, _) = self.by_start.first_key_value()?;
        self.take_exactly(start..start + 1)
    }

    pub fn take_last(&mut self) -> Option<Range<u64>> {
        let (_, &end) = self.by_start.last_key_value()?;
        self.take_exactly(end - 1..end)
    }

    /// Takes at most this many of the blocks that are due to be unmapped, or in a hurry of all that were freed.
    pub fn take_to_unmap(&mut self, blocks_max: u64, is_urgent: bool) -> Option<Range<u64>> {
        let early = self.aging.first().or(self.fresh.first()).filter(|_| is_urgent);
        let run = self.due.first().or(early)?;
        let taken = self.take_exactly(run.start..run.end.min(run.start + blocks_max));
        Some(taken.expect("what waits to be unmapped is free"))
    }

    /// Space that is still due stays ahead, so that this takes no time however much there is.
    pub fn begin_round(&mut self) {
        if self.due.is_empty() {
            self.due = std::mem::replace(&mut self.aging, std::mem::take(&mut self.fresh));
        }
    }

    pub fn is_trimmed(&self) -> bool {
        self.fresh.is_empty() && self.aging.is_empty() && self.due.is_empty()
    }
}
