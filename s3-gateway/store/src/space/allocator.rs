//! Free space. It is never stored: a mount derives it from the index, so an interrupted upload leaks nothing.
//!
//! Invariants:
//! - Once accounting has started, each block is free, or held by one of: a content, an allocation, a checkpoint, a
//!   spill, an unmap, a thread's stock.
//! - Blocks are taken only under the lock under which the accounts admitted them. An upload may get them from a
//!   stock later.
//! - Nothing is refused, evicted or left mapped for the sake of a stock, and its blocks are reported as free.
//! - An upload holds what has arrived of it, and at most as much again or [`AHEAD_BLOCKS_MAX`], whichever is less.
//! - Once writes are refused, nothing is taken and nothing that was in use becomes free again.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};

use super::accounts::{Accounts, Blocks, Demand, Evictable, Shortage};
use super::free_list::{FreeList, Urgency};
use super::litter::Litter;
use super::placement::Placement;
use super::runs::Runs;
use super::stock::{REFILL_BLOCKS, Stock, UPLOAD_BLOCKS_MAX};
use crate::error::Error;
use crate::format::{Address, Extent};
use crate::health::Health;
use crate::memory::OwnLines;

/// The most that an upload holds ahead of the bytes that have arrived: 16 MiB.
pub const AHEAD_BLOCKS_MAX: u32 = 4096;
/// Taking space ahead stops after this many extents, so that free space in crumbs does not make one step long.
const STEP_EXTENTS_MAX: usize = 32;
const UNMAP_EXTENTS_MAX: usize = 64;
/// A stock is refilled only while so much more would fit, or threads would take the last blocks from each other.
const ROOM_FOR_STOCKS: Blocks = Blocks(4 * REFILL_BLOCKS as u64);

#[cfg(test)]
thread_local! {
    static LOCKS: std::cell::Cell<usize> = const { std::cell::Cell::new(0) };
}

#[derive(Default)]
struct State {
    accounts: Accounts,
    placement: Placement,
    /// One for each thread that writes, and for each earlier one whose contents are still there.
    stocks: Vec<Arc<Stock>>,
    /// Set when someone needs the blocks that are being unmapped, until the next round.
    is_unmap_paused: bool,
    /// Set when someone needs the blocks of the spills, until a checkpoint has ended.
    is_spilling_paused: bool,
    /// Until a mount has derived the free space, extents come and go unaccounted.
    is_accounting: bool,
}

impl State {
    /// Frees the blocks of all stocks, and forgets those that no thread has any more.
    fn recall_stocks(&mut self) {
        for stock in &self.stocks {
            stock.give_back(&mut self.placement, &mut self.accounts.data);
        }
        self.stocks.retain(|stock| Arc::strong_count(stock) > 1);
    }

    /// The accounts as they would be if all stocks were recalled.
    fn accounts_without_stocks(&self) -> Accounts {
        let mut accounts = self.accounts.clone();
        for stock in &self.stocks {
            accounts.data -= stock.blocks();
        }
        accounts
    }
}

/// A handle on the free space of one mount of a store.
///
/// Each content counts a reference to the handle that it was written through. So each thread has a handle of its own,
/// whose count has its cache lines to itself.
#[derive(Default)]
#[repr(align(128))]
pub struct Space {
    state: Arc<OwnLines<Mutex<State>>>,
    /// Present in a thread's own handle.
    stock: Option<Arc<Stock>>,
    pub health: Arc<Health>,
    pub litter: Arc<Litter>,
    /// Held while a batch is being unmapped. Whoever needs that batch's blocks waits for it.
    pub unmap_turn: Arc<futures_util::lock::Mutex<()>>,
}

/// What a mount has found the blocks that are in use to hold.
#[derive(Default)]
pub struct Claims {
    pub data_blocks: u64,
    pub index_bytes: u64,
    pub checkpoint_blocks: u64,
    pub spill_blocks: u64,
}

/// The devices, and what a mount finds on them.
impl Space {
    fn state(&self) -> MutexGuard<'_, State> {
        #[cfg(test)]
        LOCKS.set(LOCKS.get() + 1);
        self.state.lock().expect("no holder of the lock has panicked")
    }

    /// How often this thread has taken the lock that all threads share.
    #[cfg(test)]
    pub fn locks_on_this_thread() -> usize {
        LOCKS.get()
    }

    /// Another handle on the same space, with a stock of its own.
    pub fn for_thread(&self) -> Arc<Self> {
        let stock = Arc::<Stock>::default();
        self.state().stocks.push(stock.clone());
        Arc::new(Self {
            state: self.state.clone(),
            stock: Some(stock),
            health: self.health.clone(),
            litter: self.litter.clone(),
            unmap_turn: self.unmap_turn.clone(),
        })
    }

    /// Whether both handles are of one mount.
    pub fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.state, &other.state)
    }

    /// Adds the next device, with all these blocks free.
    pub fn add_device(&self, usable: Range<u64>, is_unmapped: bool) {
        let mut state = self.state();
        // Stocks would keep small uploads off the new device.
        state.recall_stocks();
        state.accounts.total += Blocks(usable.end - usable.start);
        state.placement.add_device(FreeList::new(usable, is_unmapped));
    }

    /// Marks an extent as in use during a mount, in ascending order. Returns false if any of it is not free.
    pub fn claim(&self, extent: Extent) -> bool {
        let mut state = self.state();
        assert!(!state.is_accounting, "only a mount claims extents");
        state.placement.claim(extent)
    }

    /// Ends a mount's claims, and takes note of what they were for.
    pub fn start_accounting(&self, claims: &Claims) {
        let mut state = self.state();
        assert!(!state.is_accounting, "a space belongs to one mount");
        state.is_accounting = true;
        state.accounts.data = Blocks(claims.data_blocks);
        state.accounts.index = Blocks::of_checkpoint(claims.index_bytes);
        state.accounts.stored_checkpoint = Blocks(claims.checkpoint_blocks);
        state.accounts.spills = Blocks(claims.spill_blocks);
    }

    /// All blocks, and those that data can still take.
    pub fn blocks(&self) -> (u64, u64) {
        let accounts = self.state().accounts_without_stocks();
        (accounts.total.0, accounts.free().0)
    }

    /// Fails unless the store may be written to, and the demand fits now, if need be in the place of the stocks.
    fn admit(&self, state: &mut State, demand: impl Fn(&Accounts) -> Demand) -> Result<(), Shortage> {
        self.health.require_writable()?;
        if self.health.is_checkpoint_owed() {
            let last_checkpoint = self.health.require_last_checkpoint();
            last_checkpoint.map_err(Shortage::UntilCheckpointFits)?;
        }
        if state.accounts.admit(demand(&state.accounts)).is_ok() {
            return Ok(());
        }
        state.recall_stocks();
        match state.accounts.admit(demand(&state.accounts)) {
            Err(Shortage::UntilUnmapped) => {
                state.is_unmap_paused = true;
                Err(Shortage::UntilUnmapped)
            }
            Err(eviction @ Shortage::UntilEvicted { .. }) => Err(eviction),
            Err(_) if !self.litter.is_empty() => Err(Shortage::UntilSwept),
            Err(Shortage::UntilSpillsAreGone) => {
                state.is_spilling_paused = true;
                Err(Shortage::UntilSpillsAreGone)
            }
            verdict => verdict,
        }
    }

    fn give(&self, state: &mut State, extent: Extent) {
        // After a failure nothing is reused, for the disk may hold either side of the write that failed.
        if self.health.is_writable() {
            state.placement.give(extent);
        }
    }
}

/// Space for data.
impl Space {
    /// This handle's stock, if it has one that may serve a blob of this size now.
    fn stock_for(&self, blob_blocks: u32) -> Option<&Stock> {
        let is_small = (1..=UPLOAD_BLOCKS_MAX).contains(&blob_blocks);
        let may_grow = self.health.is_writable() && !self.health.is_checkpoint_owed();
        self.stock.as_deref().filter(|_| is_small && may_grow)
    }

    /// Takes all blocks of a small blob from the stock, which is refilled if there is room for that.
    fn take_from_stock(&self, blob_blocks: u32) -> Option<Extent> {
        let stock = self.stock_for(blob_blocks)?;
        if let Some(extent) = stock.take(blob_blocks) {
            return Some(extent);
        }
        let mut state = self.state();
        let State {
            accounts, placement, ..
        } = &mut *state;
        accounts.admit(accounts.with_more_data(ROOM_FOR_STOCKS)).ok()?;
        stock.refill(blob_blocks, placement, &mut accounts.data);
        stock.take(blob_blocks)
    }

    /// Fails unless a blob of so many blocks would fit now, if need be in the place of cached objects. It takes nothing.
    pub fn require_room(&self, blob_blocks: u32) -> Result<(), Shortage> {
        if self
            .stock_for(blob_blocks)
            .is_some_and(|stock| stock.can_serve(blob_blocks))
        {
            return Ok(());
        }
        let demand = |accounts: &Accounts| accounts.with_more_data(Blocks(blob_blocks.into()));
        match self.admit(&mut self.state(), demand) {
            Err(Shortage::UntilEvicted { .. }) => Ok(()),
            verdict => verdict,
        }
    }

    /// Takes one step of an upload: extends `runs` to the blocks that have `arrived`, and some way ahead.
    ///
    /// It fails unless all that is missing of `blob_blocks` would still fit. So of uploads that cannot all be stored,
    /// one gives way before they have filled the store together.
    pub(super) fn grow(&self, runs: &mut Runs, arrived: u32, blob_blocks: u32) -> Result<(), Shortage> {
        assert!(runs.blocks() < arrived && arrived <= blob_blocks);
        if runs.count() == 0
            && let Some(extent) = self.take_from_stock(blob_blocks)
        {
            runs.push(extent);
            return Ok(());
        }
        let mut state = self.state();
        let missing = Blocks((blob_blocks - runs.blocks()).into());
        let goal = blob_blocks.min(arrived + arrived.min(AHEAD_BLOCKS_MAX));
        match self.admit(&mut state, |accounts| accounts.with_more_data(missing)) {
            // Caches give way step by step, or announcing an upload would be enough to empty them.
            Err(Shortage::UntilEvicted { .. }) => {
                let step = Blocks((goal - runs.blocks()).into());
                self.admit(&mut state, |accounts| accounts.with_more_data(step))?;
            }
            verdict => verdict?,
        }

        let extents_max = runs.count() + STEP_EXTENTS_MAX;
        while runs.blocks() < goal {
            let has_enough = runs.blocks() >= arrived;
            if has_enough && runs.count() >= extents_max {
                break;
            }
            let extent = state.placement.take_for_blob(runs, goal - runs.blocks(), blob_blocks);
            state.accounts.data += Blocks::of_extent(extent);
            runs.push_or_lengthen(extent);
        }
        Ok(())
    }

    pub(super) fn release_data(&self, extents: impl Iterator<Item = Extent>) {
        let mut state = self.state();
        if !state.is_accounting {
            return;
        }
        for extent in extents {
            state.accounts.data -= Blocks::of_extent(extent);
            self.give(&mut state, extent);
        }
    }
}

/// Space that caches hold.
impl Space {
    pub fn set_evictable(&self, evictable: Evictable) {
        self.state().accounts.evictable = evictable;
    }

    /// The bytes that caches should give up ahead of need.
    pub fn lacking_headroom_bytes(&self) -> u64 {
        let state = self.state();
        // Counting the stocks takes a lock of each thread, and can only lower the figure.
        if state.accounts.lacking_headroom() == Blocks(0) {
            return 0;
        }
        state.accounts_without_stocks().lacking_headroom().bytes()
    }
}

/// Space for the index, its checkpoints, and the log's spills.
impl Space {
    /// Makes room for the index to grow to this size. Deletes in the same group do not count yet: until they are
    /// durable, a checkpoint would be of the larger index.
    pub fn grow_index(&self, index_bytes: u64) -> Result<(), Shortage> {
        let mut state = self.state();
        let index = Blocks::of_checkpoint(index_bytes).max(state.accounts.index);
        self.admit(&mut state, |accounts| Demand {
            data: accounts.data,
            index,
        })?;
        state.accounts.index = index;
        Ok(())
    }

    /// Takes note of the index's size once a group is durable.
    pub fn shrink_index(&self, index_bytes: u64) {
        self.state().accounts.index = Blocks::of_checkpoint(index_bytes);
    }

    pub fn begin_checkpoint(&self, index_bytes: u64) {
        let accounts = &mut self.state().accounts;
        assert!(accounts.running_checkpoint.is_none(), "one checkpoint runs at a time");
        accounts.running_checkpoint = Some(Blocks::of_checkpoint(index_bytes));
    }

    /// Takes one extent of at most this size for a frame of the running checkpoint or spill.
    pub fn allocate_checkpoint(&self, blocks: u32) -> Result<Extent, Error> {
        let mut state = self.state();
        self.health.require_writable()?;
        Ok(state.placement.take(blocks))
    }

    /// Takes blocks for the two copies of a directory block of the running checkpoint or spill.
    pub fn allocate_directory(&self) -> Result<[Address; 2], Error> {
        let mut state = self.state();
        self.health.require_writable()?;
        Ok(state.placement.take_distant_pair())
    }

    /// Frees extents of a checkpoint or a spill that no superblock names.
    pub fn release_checkpoint(&self, extents: &[Extent]) {
        let mut state = self.state();
        for &extent in extents {
            self.give(&mut state, extent);
        }
    }

    /// Takes note that no checkpoint is running, and that the one on disk takes so many blocks.
    pub fn end_checkpoint(&self, stored_blocks: u64) {
        let mut state = self.state();
        state.accounts.stored_checkpoint = Blocks(stored_blocks);
        state.accounts.running_checkpoint = None;
        state.is_spilling_paused = false;
    }

    /// Takes the room for a spill of so many bytes, if nobody else needs it. Returns how many blocks that is.
    pub fn reserve_spill(&self, bytes: u64) -> Option<u64> {
        let mut state = self.state();
        let blocks = Blocks::of_checkpoint(bytes);
        if blocks > state.accounts.spare() {
            state.recall_stocks();
        }
        if state.is_spilling_paused || blocks > state.accounts.spare() {
            return None;
        }
        state.accounts.spills += blocks;
        Some(blocks.0)
    }

    /// Gives back room that was reserved for spills, once its extents are free.
    pub fn unreserve_spills(&self, blocks: u64) {
        self.state().accounts.spills -= Blocks(blocks);
    }
}

/// Space that is lent to unmapping.
impl Space {
    pub fn begin_unmap_round(&self) {
        let mut state = self.state();
        state.recall_stocks();
        state.placement.begin_unmap_round();
        state.is_unmap_paused = false;
        self.health.count_unmap_round();
    }

    /// Takes extents out of the free space until [`Space::end_unmap`], but none that a checkpoint may need.
    pub fn begin_unmap(&self, blocks_max: u64, urgency: Urgency) -> Vec<Extent> {
        let mut state = self.state();
        let mut extents = Vec::new();
        let is_paused = state.is_unmap_paused && urgency == Urgency::Routine;
        if is_paused || !self.health.is_writable() {
            return extents;
        }
        if urgency == Urgency::HostIsFull {
            state.recall_stocks();
        }
        let mut allowance = state.accounts.spare().min(Blocks(blocks_max));
        while allowance > Blocks(0) && extents.len() < UNMAP_EXTENTS_MAX {
            let Some(extent) = state.placement.take_to_unmap(allowance.0, urgency) else {
                break;
            };
            allowance -= Blocks::of_extent(extent);
            state.accounts.unmapping += Blocks::of_extent(extent);
            extents.push(extent);
        }
        extents
    }

    pub fn end_unmap(&self, extents: &[Extent]) {
        let mut state = self.state();
        for &extent in extents {
            state.accounts.unmapping -= Blocks::of_extent(extent);
            state.placement.give_unmapped(extent);
        }
    }

    /// Whether the devices have been told about every block that a mount would find free.
    pub fn is_trimmed(&self) -> bool {
        let mut state = self.state();
        state.recall_stocks();
        self.litter.is_empty() && state.placement.is_trimmed()
    }
}
