//! Stock Gusli's submission ring and completion ring, each under a spinlock that both sides take.
//!
//! Invariants:
//! - A lock is only ever tried, since the other side may die while it holds the lock.
//! - A ring's cursors are copied once under its lock, and checked as copies. From then on
//!   `head == (tail + count + 1) % SLOTS`, so no slot lies outside the ring, whatever the other side writes.

use std::marker::PhantomData;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use crate::entry::{Completion, STOCK_COMPLETION_BYTES, STOCK_SUBMISSION_BYTES, StockEntry, Submission};
use crate::ring_rules::{self, Corrupt};
use crate::shm::SharedMemory;

/// The size of the memory that holds both rings.
pub const STOCK_RING_BYTES: usize = 41_000;
const SLOTS: u32 = ring_rules::SLOTS as u32;
/// The first word of the memory.
const MAGIC: u64 = 0xa8a9_aaab_acad_aeaf;
const WORD_BYTES: usize = 8;

/// Where one ring lies, in bytes. Its entries are followed by its lock, and the lock by its cursors.
#[derive(Clone, Copy)]
struct Layout {
    entries: usize,
    lock: usize,
}

const SUBMISSIONS: Layout = Layout {
    entries: 8,
    lock: 28_680,
};
const COMPLETIONS: Layout = Layout {
    entries: 28_696,
    lock: 40_984,
};

const _: () = {
    let slots = SLOTS as usize;
    let lock_and_cursors = 16;
    assert!(SUBMISSIONS.lock == SUBMISSIONS.entries + slots * (STOCK_SUBMISSION_BYTES + WORD_BYTES));
    assert!(COMPLETIONS.entries == SUBMISSIONS.lock + lock_and_cursors);
    assert!(COMPLETIONS.lock == COMPLETIONS.entries + slots * (STOCK_COMPLETION_BYTES + WORD_BYTES));
    assert!(STOCK_RING_BYTES == COMPLETIONS.lock + lock_and_cursors);
};

/// A ring's cursors, each with its distance from the ring's lock.
#[derive(Clone, Copy, Debug)]
enum Cursor {
    /// The slot that the next entry goes to.
    Head = 4,
    /// The slot that the last entry was taken from.
    Tail = 8,
    /// The entries in the ring.
    Count = 12,
}

impl Layout {
    #[inline]
    fn cursor(self, shm: &SharedMemory, cursor: Cursor) -> &AtomicU32 {
        shm.u32_at(self.lock + cursor as usize)
    }
}

/// A view of shared memory as the two rings.
#[derive(Clone, Copy)]
pub struct StockRings<'a> {
    shm: &'a SharedMemory,
}

impl<'a> StockRings<'a> {
    /// Views memory of at least [`STOCK_RING_BYTES`] as rings.
    #[inline]
    pub fn new(shm: &'a SharedMemory) -> Self {
        Self { shm }
    }

    /// Makes two empty rings of zeroed memory. The client does this.
    pub fn initialise(self) {
        self.shm.u64_at(0).store(MAGIC, Relaxed);
        for layout in [SUBMISSIONS, COMPLETIONS] {
            self.shm.init_spinlock(layout.lock);
            layout.cursor(self.shm, Cursor::Tail).store(SLOTS - 1, Relaxed);
        }
    }

    /// Checks that the memory holds rings. The server does this before any other use.
    pub fn check(self) -> Result<(), Corrupt> {
        if self.shm.bytes() < STOCK_RING_BYTES || self.shm.u64_at(0).load(Relaxed) != MAGIC {
            return Err(Corrupt("it is too short, or does not start with the magic number"));
        }
        Ok(())
    }

    /// Whether the submission ring has entries. This takes no lock, so an idle poller does not fight the client for it.
    #[inline]
    pub fn has_submissions(self) -> bool {
        SUBMISSIONS.cursor(self.shm, Cursor::Count).load(Relaxed) != 0
    }

    /// Whether the completion ring has entries. This takes no lock either.
    #[inline]
    pub fn has_completions(self) -> bool {
        COMPLETIONS.cursor(self.shm, Cursor::Count).load(Relaxed) != 0
    }

    /// Locks the submission ring, or returns `None` while the other side holds its lock.
    #[inline]
    pub fn try_lock_submissions(self) -> Result<Option<LockedRing<'a, Submission, STOCK_SUBMISSION_BYTES>>, Corrupt> {
        LockedRing::try_new(self.shm, SUBMISSIONS)
    }

    /// Locks the completion ring, or returns `None` while the other side holds its lock.
    #[inline]
    pub fn try_lock_completions(self) -> Result<Option<LockedRing<'a, Completion, STOCK_COMPLETION_BYTES>>, Corrupt> {
        LockedRing::try_new(self.shm, COMPLETIONS)
    }
}

/// A ring whose lock is held, with entries `E` of `N` bytes. Dropping it writes the cursors back, and unlocks the ring.
pub struct LockedRing<'a, E, const N: usize> {
    shm: &'a SharedMemory,
    layout: Layout,
    head: u32,
    tail: u32,
    count: u32,
    entry: PhantomData<E>,
}

impl<'a, E: StockEntry<N>, const N: usize> LockedRing<'a, E, N> {
    #[inline]
    fn try_new(shm: &'a SharedMemory, layout: Layout) -> Result<Option<Self>, Corrupt> {
        if !shm.try_spinlock(layout.lock) {
            return Ok(None);
        }
        let ring = Self {
            shm,
            layout,
            head: layout.cursor(shm, Cursor::Head).load(Relaxed),
            tail: layout.cursor(shm, Cursor::Tail).load(Relaxed),
            count: layout.cursor(shm, Cursor::Count).load(Relaxed),
            entry: PhantomData,
        };
        if !ring.cursors_agree() {
            return Err(Corrupt("its head, tail and count disagree"));
        }
        Ok(Some(ring))
    }

    #[inline]
    fn cursors_agree(&self) -> bool {
        self.tail < SLOTS && self.count < SLOTS && self.head == (self.tail + self.count + 1) % SLOTS
    }

    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// How many more entries the ring can take.
    pub fn room(&self) -> usize {
        (SLOTS - 1 - self.count) as usize
    }

    fn offset_of_slot(&self, slot: u32) -> usize {
        self.layout.entries + slot as usize * (N + WORD_BYTES)
    }

    /// Appends an entry to a ring that has room.
    #[inline]
    pub fn push(&mut self, entry: &E) {
        assert!(self.room() > 0);
        let offset = self.offset_of_slot(self.head);
        let bytes = entry.encode();
        let (words, _) = bytes.as_chunks::<WORD_BYTES>();
        for (index, word) in words.iter().enumerate() {
            let target = self.shm.u64_at(offset + WORD_BYTES * index);
            target.store(u64::from_ne_bytes(*word), Relaxed);
        }
        let is_used = self.shm.u64_at(offset + N);
        is_used.store(1u64.to_le(), Relaxed);
        self.head = (self.head + 1) % SLOTS;
        self.count += 1;
        debug_assert!(self.cursors_agree());
    }

    /// Removes the oldest entry, and returns a private copy of it.
    #[inline]
    pub fn pop(&mut self) -> Option<E> {
        if self.is_empty() {
            return None;
        }
        self.count -= 1;
        self.tail = (self.tail + 1) % SLOTS;
        debug_assert!(self.cursors_agree());
        let offset = self.offset_of_slot(self.tail);
        let mut bytes = [0; N];
        let (words, _) = bytes.as_chunks_mut::<WORD_BYTES>();
        for (index, word) in words.iter_mut().enumerate() {
            let source = self.shm.u64_at(offset + WORD_BYTES * index);
            *word = source.load(Relaxed).to_ne_bytes();
        }
        let is_used = self.shm.u64_at(offset + N);
        is_used.store(0, Relaxed);
        Some(E::decode(&bytes))
    }
}

impl<E, const N: usize> Drop for LockedRing<'_, E, N> {
    #[inline]
    fn drop(&mut self) {
        self.layout.cursor(self.shm, Cursor::Head).store(self.head, Relaxed);
        self.layout.cursor(self.shm, Cursor::Tail).store(self.tail, Relaxed);
        self.layout.cursor(self.shm, Cursor::Count).store(self.count, Relaxed);
        self.shm.release_spinlock(self.layout.lock);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;
    use std::os::fd::AsFd;

    use super::*;
    use crate::entry::{Opcode, Range};

    fn empty_rings() -> SharedMemory {
        let file = tempfile::tempfile().unwrap();
        file.set_len(STOCK_RING_BYTES as u64).unwrap();
        let shm = SharedMemory::map(file.as_fd(), STOCK_RING_BYTES).unwrap();
        StockRings::new(&shm).initialise();
        shm
    }

    fn random_submission(random: &mut fastrand::Rng, token: u64) -> Submission {
        let range = Range {
            address: random.u64(..),
            bytes: random.u64(..),
            device_offset: random.u64(..),
        };
        Submission {
            range,
            opcode: Opcode::Write,
            is_scatter: random.bool(),
            token,
        }
    }

    #[test]
    fn a_ring_is_a_queue_of_511() {
        let shm = empty_rings();
        let rings = StockRings::new(&shm);
        let mut random = fastrand::Rng::with_seed(2);
        let mut model = VecDeque::new();
        for token in 0..300 {
            let mut ring = rings.try_lock_submissions().unwrap().unwrap();
            assert!(rings.try_lock_submissions().unwrap().is_none());
            assert_eq!(ring.room(), 511 - model.len());
            for _ in 0..random.usize(..600).min(ring.room()) {
                let submission = random_submission(&mut random, token);
                ring.push(&submission);
                model.push_back(submission);
            }
            for _ in 0..random.usize(..600) {
                assert_eq!(ring.pop(), model.pop_front());
            }
        }
    }

    #[test]
    fn cursors_that_disagree_are_corrupt() {
        let cases = [
            (Cursor::Head, 512),
            (Cursor::Head, 7),
            (Cursor::Tail, u32::MAX),
            (Cursor::Count, 512),
        ];
        for (cursor, value) in cases {
            let shm = empty_rings();
            COMPLETIONS.cursor(&shm, cursor).store(value, Relaxed);
            let error = StockRings::new(&shm).try_lock_completions().err();
            let expected = Corrupt("its head, tail and count disagree");
            assert_eq!(error, Some(expected), "{value} as the {cursor:?}");
        }
    }
}
