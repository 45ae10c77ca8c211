//! One direction of the lock-free rings: a queue in shared memory, with one producer and one consumer.
//!
//! Invariants:
//! - Each side counts its entries privately, and only ever compares what the other side has written with its own count.
//! - A client has at most [`IN_FLIGHT_MAX`] requests between its push and its pop, so neither queue can fill, and no
//!   consumer's count has to be shared. A client that breaks that rule overwrites only its own requests.
//! - A consumer that goes to sleep either sees the last entry that was published, or gets a doorbell for it.

use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release, SeqCst};

use crate::ring_rules::{Corrupt, IN_FLIGHT_MAX, SLOTS};
use crate::shm::SharedMemory;

pub const WORD_BYTES: usize = 8;
/// The wish of a consumer that wants no doorbell.
const AWAKE: u64 = 0;

/// Shared memory as 64-bit words. It is a trait so that a model checker can stand in for the memory.
pub trait Words {
    fn load(&self, index: usize, order: Ordering) -> u64;
    fn store(&self, index: usize, value: u64, order: Ordering);
    fn fence(order: Ordering);
}

impl Words for SharedMemory {
    #[inline]
    fn load(&self, index: usize, order: Ordering) -> u64 {
        self.u64_at(WORD_BYTES * index).load(order)
    }

    #[inline]
    fn store(&self, index: usize, value: u64, order: Ordering) {
        self.u64_at(WORD_BYTES * index).store(value, order);
    }

    #[inline]
    fn fence(order: Ordering) {
        std::sync::atomic::fence(order);
    }
}

/// Where one queue lies, in words.
#[derive(Clone, Copy)]
pub struct Layout {
    /// The count of entries that the producer has ever published.
    pub published: usize,
    /// The consumer's wish for a doorbell, which it sets before it sleeps.
    pub wish: usize,
    pub entries: usize,
}

impl Layout {
    /// The first word of the entry with this number, where each entry has `entry_words`.
    #[inline]
    fn entry(self, number: u64, entry_words: usize) -> usize {
        let slot = usize::try_from(number % u64::from(SLOTS)).expect("there are few slots");
        self.entries + slot * entry_words
    }
}

/// The private state of the side that appends to a queue.
#[derive(Default)]
pub struct Producer {
    pushed: u64,
    published: u64,
    /// The consumer's wish that the last doorbell was rung for.
    wish_granted: u64,
}

impl Producer {
    /// Writes an entry. The consumer sees it after the next [`Producer::publish`].
    #[inline]
    pub fn push<const N: usize>(&mut self, shm: &impl Words, layout: Layout, entry: [u64; N]) {
        let first = layout.entry(self.pushed, N);
        for (index, word) in entry.into_iter().enumerate() {
            shm.store(first + index, word, Relaxed);
        }
        self.pushed += 1;
    }

    /// Shows the consumer what has been pushed, and returns whether the consumer needs a doorbell.
    #[inline]
    pub fn publish<W: Words>(&mut self, shm: &W, layout: Layout) -> bool {
        debug_assert!(self.published <= self.pushed);
        if self.published == self.pushed {
            return false;
        }
        self.published = self.pushed;
        shm.store(layout.published, self.pushed, Release);
        // Pairs with the fence in `Consumer::prepare_to_sleep`: the consumer sees the count, or we see its wish.
        W::fence(SeqCst);
        let wish = shm.load(layout.wish, Relaxed);
        if wish == AWAKE || wish == self.wish_granted {
            return false;
        }
        self.wish_granted = wish;
        true
    }
}

/// The private state of the side that takes from a queue.
#[derive(Default)]
pub struct Consumer {
    popped: u64,
    /// Each sleep has a number of its own as its wish. So the producer rings once for each sleep, and never has to
    /// write to the wish's cache line.
    sleeps: u64,
    is_asleep: bool,
}

impl Consumer {
    /// Gives `take` a private copy of each published entry, up to `limit` of them, and returns how many it gave.
    #[inline]
    pub fn pop_all<const N: usize>(
        &mut self,
        shm: &impl Words,
        layout: Layout,
        limit: usize,
        mut take: impl FnMut([u64; N]),
    ) -> Result<usize, Corrupt> {
        let available = shm.load(layout.published, Acquire).wrapping_sub(self.popped);
        if available == 0 {
            return Ok(0);
        }
        if available > IN_FLIGHT_MAX.into() {
            return Err(Corrupt("its cursor has run ahead, or backwards"));
        }
        if self.is_asleep {
            self.is_asleep = false;
            shm.store(layout.wish, AWAKE, Relaxed);
        }
        let count = limit.min(available.try_into().expect("it has just been checked"));
        for _ in 0..count {
            let first = layout.entry(self.popped, N);
            take(std::array::from_fn(|index| shm.load(first + index, Relaxed)));
            self.popped += 1;
        }
        Ok(count)
    }

    /// Asks for a doorbell, and returns false if there is something to pop after all.
    pub fn prepare_to_sleep<W: Words>(&mut self, shm: &W, layout: Layout) -> bool {
        self.sleeps += 1;
        self.is_asleep = true;
        shm.store(layout.wish, self.sleeps, Relaxed);
        W::fence(SeqCst);
        shm.load(layout.published, Relaxed) == self.popped
    }
}
