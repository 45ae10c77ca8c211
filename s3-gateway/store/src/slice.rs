//! Cutting long work into slices. The store shares its threads with block I/O, which waits while a task runs.
//!
//! Work is counted and not timed, so the hot path reads no clock, and a seed of the simulator replays exactly.

use kantele_runtime::yield_now;

/// An amount of work. One unit is about what a miss in the processor's cache costs.
#[derive(Clone, Copy)]
pub struct Work(usize);

impl Work {
    /// All that one slice does, give or take its last step.
    const SLICE: usize = 1024;

    /// As much as a slice does.
    pub const WHOLE_SLICE: Self = Self(Self::SLICE);
    /// Looking at an entry, a piece or an extent in passing.
    pub const VISIT: Self = Self(1);
    /// Loading an entry from a checkpoint, which appends it to the index.
    pub const APPEND: Self = Self(4);
    /// Finding an entry by its key.
    pub const LOOKUP: Self = Self(8);
    /// Giving an extent back to the free space, or taking it from there.
    pub const EXTENT: Self = Self(8);
    /// Setting or removing an entry anywhere in the index.
    pub const UPDATE: Self = Self(16);
    /// Removing one of many neighbouring entries. The simulator's uploads have few parts, and should take slices too.
    pub const REMOVAL_IN_A_ROW: Self = Self(if cfg!(test) { 512 } else { 8 });
    /// Deciding and applying a change. The nodes that it copies have usually been fetched.
    /// The simulator's groups are small, and should be interrupted too.
    pub const CHANGE: Self = Self(if cfg!(test) { 512 } else { 32 });
    /// Finding the oldest object of a cache, and removing it. Nothing has been fetched for that.
    pub const EVICTION: Self = Self(if cfg!(test) { 512 } else { 112 });

    /// Encoding, copying or checksumming so many bytes.
    pub fn bytes(bytes: usize) -> Self {
        Self(bytes / 64)
    }

    pub fn plus(self, more: Self) -> Self {
        Self(self.0 + more.0)
    }

    pub fn times(self, count: usize) -> Self {
        Self(self.0 * count)
    }

    /// Whether this is more work than a destructor should do, since a destructor cannot yield. The simulator's objects
    /// have few parts, and should count as large too.
    pub fn is_too_much_at_once(self) -> bool {
        self.0 > if cfg!(test) { 16 } else { Self::SLICE / 8 }
    }
}

/// The work that a task has done since it last let others run.
#[derive(Default)]
pub struct Slice {
    spent: usize,
}

impl Slice {
    /// Counts work that has been done, and lets the thread's other tasks run if that fills the slice.
    pub async fn spend(&mut self, work: Work) {
        self.spent += work.0;
        if self.spent >= Work::SLICE {
            self.spent = 0;
            yield_now().await;
        }
    }
}
