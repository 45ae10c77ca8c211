//! Free blocks that one thread keeps, so that its small uploads need not take the allocator's lock.
//!
//! Invariants:
//! - A stock has at most `LOTS_MAX` lots. They hold at most [`REFILL_BLOCKS`], and crumbs that were too small for the
//!   upload that caused the last refill.
//! - The accounts count a stock as data, so no checkpoint needs its blocks.
//! - Blocks enter a stock, and leave it other than for an upload, only under the allocator's lock. That lock comes first.

use std::sync::{Mutex, MutexGuard};

use arrayvec::ArrayVec;

use super::accounts::Blocks;
use super::placement::{Lot, Placement};
use crate::format::Extent;

/// The largest upload that a stock serves: one chunk. The simulator's stores are small, and should have stocks too.
pub const UPLOAD_BLOCKS_MAX: u32 = if cfg!(test) { 4 } else { 16 };
/// The most that one refill takes: 1 MiB.
pub const REFILL_BLOCKS: u32 = if cfg!(test) { 8 } else { 256 };
/// The lots that one refill takes where free space is in pieces, which bounds its hold of the lock.
const REFILL_LOTS_MAX: usize = if cfg!(test) { 4 } else { 32 };
const LOTS_MAX: usize = REFILL_LOTS_MAX + REFILL_LOTS_MAX / 2;

type Lots = ArrayVec<Lot, LOTS_MAX>;

/// It has its cache lines to itself. Other threads take its lock only to count its blocks, or to take them back.
#[derive(Default)]
#[repr(align(128))]
pub struct Stock(Mutex<Lots>);

fn blocks_in(lots: &[Lot]) -> Blocks {
    Blocks(lots.iter().map(|lot| u64::from(lot.extent.blocks)).sum())
}

impl Stock {
    fn lots(&self) -> MutexGuard<'_, Lots> {
        self.0.lock().expect("no holder of the lock has panicked")
    }

    pub fn blocks(&self) -> Blocks {
        blocks_in(&self.lots())
    }

    pub fn can_serve(&self, blocks: u32) -> bool {
        self.lots().iter().any(|lot| lot.extent.blocks >= blocks)
    }

    /// Takes one extent of exactly this size. The lots take turns, and so do the devices that they lie on.
    pub fn take(&self, blocks: u32) -> Option<Extent> {
        let mut lots = self.lots();
        let index = lots.iter().position(|lot| lot.extent.blocks >= blocks)?;
        let mut lot = lots.remove(index);
        let start = lot.extent.start;
        if lot.extent.blocks > blocks {
            lot.extent.start = start.plus(blocks.into());
            lot.extent.blocks -= blocks;
            lots.push(lot);
        }
        Some(Extent { start, blocks })
    }

    /// Takes lots for uploads of this size, which the stock cannot serve, and adds them to the count of `data`.
    pub fn refill(&self, upload_blocks: u32, placement: &mut Placement, data: &mut Blocks) {
        if self.lots().remaining_capacity() < REFILL_LOTS_MAX {
            self.give_back(placement, data);
        }
        let mut lots = self.lots();
        let share_of_device = REFILL_BLOCKS / placement.device_count();
        let mut allowance = REFILL_BLOCKS;
        for _ in 0..REFILL_LOTS_MAX {
            if allowance < upload_blocks {
                break;
            }
            let blocks_max = share_of_device.clamp(upload_blocks, allowance);
            let Some(lot) = placement.take_lot(upload_blocks, blocks_max) else {
                break;
            };
            allowance -= lot.extent.blocks;
            *data += Blocks::of_extent(lot.extent);
            lots.push(lot);
        }
    }

    /// Frees all lots, and takes them off the count of `data`.
    pub fn give_back(&self, placement: &mut Placement, data: &mut Blocks) {
        for lot in self.lots().drain(..) {
            *data -= Blocks::of_extent(lot.extent);
            placement.give_lot(lot);
        }
    }
}
