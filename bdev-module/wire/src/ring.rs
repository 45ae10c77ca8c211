//! The submission and the completion ring, each under a spinlock that both sides take.

use std::marker::PhantomData;
use std::sync::atomic::Ordering::Relaxed;

use crate::entry::Entry;
use crate::{Completion, SharedMemory, Submission};

pub const RING_BYTES: usize = 41_000;
pub const IN_FLIGHT_MAX: u16 = 511;
const SLOTS: u32 = 512;
const MAGIC: u64 = 0xa8a9_aaab_acad_aeaf;

/// A ring's entries are followed by its lock, head, tail and count.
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

impl Layout {
    const HEAD: usize = 4;
    const TAIL: usize = 8;
    const COUNT: usize = 12;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the ring is corrupt: {0}")]
pub struct Corrupt(pub(crate) &'static str);

#[derive(Clone, Copy)]
pub struct Rings<'a>(&'a SharedMemory);

impl<'a> Rings<'a> {
    /// The memory has at least [`RING_BYTES`].
    #[inline]
    pub fn new(memory: &'a SharedMemory) -> Self {
        Self(memory)
    }

    /// Prepares zeroed memory.
    pub fn initialise(self) {
        self.0.u64_at(0).store(MAGIC, Relaxed);
        for layout in [SUBMISSIONS, COMPLETIONS] {
            self.0.init_spinlock(layout.lock);
            self.0.u32_at(layout.lock + Layout::TAIL).store(SLOTS - 1, Relaxed);
        }
    }

    pub fn check(self) -> Result<(), Corrupt> {
        let whole = self.0.bytes() >= RING_BYTES && self.0.u64_at(0).load(Relaxed) == MAGIC;
        if whole {
            Ok(())
        } else {
            Err(Corrupt("it is too short, or does not start with the magic number"))
        }
    }

    /// A look without the lock, so that an idle poller does not fight the other side for it.
    #[inline]
    pub fn has_submissions(self) -> bool {
        self.0.u32_at(SUBMISSIONS.lock + Layout::COUNT).load(Relaxed) != 0
    }

    #[inline]
    pub fn has_completions(self) -> bool {
        self.0.u32_at(COMPLETIONS.lock + Layout::COUNT).load(Relaxed) != 0
    }

    /// `None` while the other side holds the lock.
    #[inline]
    pub fn try_submissions(self) -> Result<Option<Locked<'a, Submission, 48>>, Corrupt> {
        Locked::try_new(self.0, SUBMISSIONS)
    }

    #[inline]
    pub fn try_completions(self) -> Result<Option<Locked<'a, Completion, 16>>, Corrupt> {
        Locked::try_new(self.0, COMPLETIONS)
    }
}

/// A ring whose lock is held. The cursors are read once, checked, and written back when it is dropped.
pub struct Locked<'a, E, const N: usize> {
    memory: &'a SharedMemory,
    layout: Layout,
    head: u32,
    tail: u32,
    count: u32,
    entry: PhantomData<E>,
}

impl<'a, E: Entry<N>, const N: usize> Locked<'a, E, N> {
    #[inline]
    fn try_new(memory: &'a SharedMemory, layout: Layout) -> Result<Option<Self>, Corrupt> {
        if !memory.try_spinlock(layout.lock) {
            return Ok(None);
        }
        let [head, tail, count] =
            [Layout::HEAD, Layout::TAIL, Layout::COUNT].map(|at| memory.u32_at(layout.lock + at).load(Relaxed));
        let this = Self {
            memory,
            layout,
            head,
            tail,
            count,
            entry: PhantomData,
        };
        let agree = tail < SLOTS && count < SLOTS && head == (tail + count + 1) % SLOTS;
        if agree {
            Ok(Some(this))
        } else {
            Err(Corrupt("its head, tail and count disagree"))
        }
    }

    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    pub fn room(&self) -> usize {
        (SLOTS - 1 - self.count) as usize
    }

    fn slot(&self, index: u32) -> usize {
        self.layout.entries + index as usize * (N + 8)
    }

    #[inline]
    pub fn push(&mut self, entry: &E) {
        assert!(self.room() > 0);
        let slot = self.slot(self.head);
        for (index, word) in entry.encode().as_chunks().0.iter().enumerate() {
            self.memory
                .u64_at(slot + 8 * index)
                .store(u64::from_ne_bytes(*word), Relaxed);
        }
        self.memory.u64_at(slot + N).store(1u64.to_le(), Relaxed);
        self.head = (self.head + 1) % SLOTS;
        self.count += 1;
    }

    /// Returns a private copy.
    #[inline]
    pub fn pop(&mut self) -> Option<E> {
        self.count = self.count.checked_sub(1)?;
        self.tail = (self.tail + 1) % SLOTS;
        let (slot, mut bytes) = (self.slot(self.tail), [0; N]);
        for (index, word) in bytes.as_chunks_mut().0.iter_mut().enumerate() {
            *word = self.memory.u64_at(slot + 8 * index).load(Relaxed).to_ne_bytes();
        }
        self.memory.u64_at(slot + N).store(0, Relaxed);
        Some(E::decode(&bytes))
    }
}

impl<E, const N: usize> Drop for Locked<'_, E, N> {
    #[inline]
    fn drop(&mut self) {
        for (at, value) in [
            (Layout::HEAD, self.head),
            (Layout::TAIL, self.tail),
            (Layout::COUNT, self.count),
        ] {
            self.memory.u32_at(self.layout.lock + at).store(value, Relaxed);
        }
        self.memory.release_spinlock(self.layout.lock);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;
    use std::os::fd::AsFd;

    use super::*;
    use crate::{Opcode, Range};

    fn memory() -> SharedMemory {
        let file = tempfile::tempfile().unwrap();
        file.set_len(RING_BYTES as u64).unwrap();
        let memory = SharedMemory::map(file.as_fd(), RING_BYTES).unwrap();
        Rings::new(&memory).initialise();
        memory
    }

    #[test]
    fn a_ring_is_a_queue_of_511() {
        let (memory, mut random, mut model) = (memory(), fastrand::Rng::with_seed(2), VecDeque::new());
        for token in 0..300 {
            let mut ring = Rings::new(&memory).try_submissions().unwrap().unwrap();
            assert!(Rings::new(&memory).try_submissions().unwrap().is_none());
            assert_eq!(ring.room(), 511 - model.len());
            for _ in 0..random.usize(..600).min(ring.room()) {
                let range = Range {
                    address: random.u64(..),
                    bytes: random.u64(..),
                    device_offset: random.u64(..),
                };
                model.push_back(Submission {
                    range,
                    opcode: Opcode::Write,
                    is_scatter: random.bool(),
                    token,
                });
                ring.push(model.back().unwrap());
            }
            (0..random.usize(..600)).for_each(|_| assert_eq!(ring.pop(), model.pop_front()));
        }
    }

    #[test]
    fn cursors_that_disagree_are_corrupt() {
        for (at, value) in [
            (Layout::HEAD, 512),
            (Layout::HEAD, 7),
            (Layout::TAIL, u32::MAX),
            (Layout::COUNT, 512),
        ] {
            let memory = memory();
            memory.u32_at(COMPLETIONS.lock + at).store(value, Relaxed);
            assert!(Rings::new(&memory).try_completions().is_err(), "{value} at {at}");
        }
    }
}
