//! One device's free blocks, and which of them the device has not been told about.
//!
//! Invariants:
//! - `by_start` and `by_size` list the same runs. No run is empty, and no two runs touch or overlap.
//! - `fresh`, `aging` and `due` hold only free blocks.
//! - Each key of `expected` is the end of blocks that an unfinished upload holds, so an upload has at most one.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use rangemap::RangeSet;

/// How many runs a search passes over because uploads are growing into them.
const RUNS_PASSED_MAX: usize = 32;

/// How soon freed blocks are to be unmapped.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Urgency {
    /// When they have been free for a whole round.
    Routine,
    /// At once, since the host's file system is full.
    HostIsFull,
}

/// A run of free blocks. The order of the fields sorts runs by their size.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct FreeRun {
    blocks: u64,
    start: u64,
}

impl FreeRun {
    fn of(range: &Range<u64>) -> Self {
        Self {
            blocks: range.end - range.start,
            start: range.start,
        }
    }
}

#[derive(Default)]
pub struct FreeList {
    /// The end of each run, by its start.
    by_start: BTreeMap<u64, u64>,
    by_size: BTreeSet<FreeRun>,
    /// Freed in this round. Much of it is soon used again, so unmapping it at once would be wasted.
    fresh: RangeSet<u64>,
    /// Freed before this round, and due to be unmapped in the next.
    aging: RangeSet<u64>,
    /// Due to be unmapped.
    due: RangeSet<u64>,
    /// Where each unfinished upload would end if it grew in place, by the block that it needs next. These are hints,
    /// and reserve nothing.
    expected: BTreeMap<u64, u64>,
}

impl FreeList {
    /// A list in which all these blocks are free. They are due to be unmapped, unless the device has that behind it.
    pub fn new(blocks: Range<u64>, is_unmapped: bool) -> Self {
        let mut list = Self::default();
        if !is_unmapped && !blocks.is_empty() {
            list.due.insert(blocks.clone());
        }
        list.insert_run(blocks);
        list
    }

    fn insert_run(&mut self, run: Range<u64>) {
        if !run.is_empty() {
            self.by_start.insert(run.start, run.end);
            self.by_size.insert(FreeRun::of(&run));
        }
        debug_assert_eq!(self.by_start.len(), self.by_size.len());
    }

    /// Removes the run that starts at this block, if one does, and returns its end.
    fn remove_run(&mut self, start: u64) -> Option<u64> {
        let end = self.by_start.remove(&start)?;
        let was_listed = self.by_size.remove(&FreeRun::of(&(start..end)));
        debug_assert!(was_listed);
        Some(end)
    }

    /// The last run that starts before this block.
    fn run_before(&self, block: u64) -> Option<Range<u64>> {
        let (&start, &end) = self.by_start.range(..block).next_back()?;
        Some(start..end)
    }

    /// Frees blocks that have been in use.
    pub fn give(&mut self, blocks: Range<u64>) {
        self.forget_growth(blocks.end);
        self.fresh.insert(blocks.clone());
        self.give_unmapped(blocks);
    }

    /// Frees blocks that the device need not be told about, and merges them with the runs that they touch.
    pub fn give_unmapped(&mut self, blocks: Range<u64>) {
        let mut merged = blocks.clone();
        if let Some(before) = self.run_before(blocks.end) {
            assert!(before.end <= blocks.start, "an extent was freed twice");
            if before.end == blocks.start {
                self.remove_run(before.start);
                merged.start = before.start;
            }
        }
        if let Some(end) = self.remove_run(blocks.end) {
            merged.end = end;
        }
        self.insert_run(merged);
    }

    /// Takes exactly these blocks, unless any of them is not free.
    pub fn take_exactly(&mut self, wanted: Range<u64>) -> Option<Range<u64>> {
        let run = self.run_before(wanted.start + 1)?;
        if run.end < wanted.end {
            return None;
        }
        self.remove_run(run.start);
        self.insert_run(run.start..wanted.start);
        self.insert_run(wanted.end..run.end);
        for not_unmapped in [&mut self.fresh, &mut self.aging, &mut self.due] {
            if not_unmapped.overlaps(&wanted) {
                not_unmapped.remove(wanted.clone());
            }
        }
        Some(wanted)
    }

    /// Takes note that the upload which holds the blocks before these would like them next.
    pub fn expect_growth(&mut self, blocks: Range<u64>) {
        self.expected.insert(blocks.start, blocks.end);
    }

    /// Forgets the growth that was expected from this block on, if any was.
    pub fn forget_growth(&mut self, start: u64) {
        self.expected.remove(&start);
    }

    /// The part of a run that no upload is expected to grow into. It may be empty.
    fn unexpected_part(&self, run: FreeRun) -> Range<u64> {
        let end = run.start + run.blocks;
        match self.expected.get(&run.start) {
            Some(&expected_end) => expected_end.min(end)..end,
            None => run.start..end,
        }
    }

    /// The smallest run that has `room` blocks beside what uploads are expected to grow into, without that part.
    pub fn best_fit(&self, room: u64) -> Option<Range<u64>> {
        let smallest_fit = FreeRun { blocks: room, start: 0 };
        let small_runs = self.by_size.range(smallest_fit..).take(RUNS_PASSED_MAX);
        let mut parts = small_runs
            .chain(self.by_size.last())
            .map(|&run| self.unexpected_part(run));
        parts.find(|part| part.end - part.start >= room)
    }

    /// Takes up to `wanted` blocks from the [best fit](Self::best_fit) for `room` blocks. Failing that, they are from
    /// the start of the smallest run with `room` blocks, or of the largest run.
    pub fn take_best_fit(&mut self, wanted: u64, room: u64) -> Option<Range<u64>> {
        debug_assert!(wanted <= room);
        if let Some(part) = self.best_fit(room) {
            return self.take_exactly(part.start..part.start + wanted);
        }

        let smallest_fit = FreeRun { blocks: room, start: 0 };
        let run = match self.by_size.range(smallest_fit..).next() {
            Some(fitting) => *fitting,
            None => *self.by_size.last()?,
        };
        self.take_exactly(run.start..run.start + run.blocks.min(wanted))
    }

    /// Takes up to `wanted` blocks of the run that starts at this block, if one does.
    pub fn take_from(&mut self, start: u64, wanted: u64) -> Option<Range<u64>> {
        let end = *self.by_start.get(&start)?;
        self.take_exactly(start..end.min(start + wanted))
    }

    pub fn take_first_block(&mut self) -> Option<Range<u64>> {
        let (&start, _) = self.by_start.first_key_value()?;
        self.take_exactly(start..start + 1)
    }

    pub fn take_last_block(&mut self) -> Option<Range<u64>> {
        let (_, &end) = self.by_start.last_key_value()?;
        self.take_exactly(end - 1..end)
    }

    /// Takes one run of at most this many blocks that wait to be unmapped.
    pub fn take_to_unmap(&mut self, blocks_max: u64, urgency: Urgency) -> Option<Range<u64>> {
        let run = match urgency {
            Urgency::Routine => self.due.first()?,
            Urgency::HostIsFull => self.due.first().or(self.aging.first()).or(self.fresh.first())?,
        };
        let end = run.end.min(run.start + blocks_max);
        let taken = self.take_exactly(run.start..end);
        assert!(taken.is_some(), "what waits to be unmapped is free");
        taken
    }

    /// Makes freed blocks a round older. Nothing ages while blocks are still due, so that no two sets are ever merged,
    /// and this takes no time however much there is.
    pub fn begin_round(&mut self) {
        if self.due.is_empty() {
            self.due = std::mem::take(&mut self.aging);
            self.aging = std::mem::take(&mut self.fresh);
        }
    }

    /// Whether the device has been told about these free blocks.
    pub fn is_unmapped(&self, blocks: &Range<u64>) -> bool {
        [&self.fresh, &self.aging, &self.due]
            .iter()
            .all(|waiting| !waiting.overlaps(blocks))
    }

    /// Whether the device has been told about all its free blocks.
    pub fn is_trimmed(&self) -> bool {
        self.fresh.is_empty() && self.aging.is_empty() && self.due.is_empty()
    }
}
