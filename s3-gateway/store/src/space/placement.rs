//! Where new blocks go: on which device, and in which of its free runs.
//!
//! The devices take turns. A blob is cut into stripes, each on the next device. Within a stripe it grows in place where
//! it can, and otherwise moves on to the smallest run that would hold the rest of that stripe. Others keep out of
//! that rest while they have room elsewhere, so that uploads which run side by side can each grow in place.
//!
//! Invariants:
//! - Whoever takes blocks has been admitted by the accounts, so some device has a free block.

use std::ops::Range;

use super::free_list::{FreeList, Urgency};
use super::runs::Runs;
use crate::format::{Address, Extent, narrow};

const STRIPE_BLOCKS_MIN: u32 = 256;
/// Large blobs get wider stripes, which keeps their records small.
const STRIPES_MAX: u32 = 256;

fn extent_of(device: usize, blocks: Range<u64>) -> Extent {
    Extent {
        start: Address::new(device, blocks.start),
        blocks: narrow(blocks.end - blocks.start),
    }
}

fn blocks_of(extent: Extent) -> Range<u64> {
    let start = extent.start.block();
    start..start + u64::from(extent.blocks)
}

/// Free blocks that have been taken ahead of need, and may come back unused.
pub struct Lot {
    pub extent: Extent,
    /// Whether the device had been told that they are free.
    is_unmapped: bool,
}

#[derive(Default)]
pub struct Placement {
    /// In the order of the devices' indexes.
    devices: Vec<FreeList>,
    /// The device whose turn it is, once this is taken modulo their number.
    next_device: usize,
}

impl Placement {
    pub fn add_device(&mut self, free: FreeList) {
        self.devices.push(free);
    }

    /// Takes exactly this extent, which may name any place at all. Returns whether all of it was free.
    pub fn claim(&mut self, extent: Extent) -> bool {
        match self.devices.get_mut(extent.start.device()) {
            Some(free) => free.take_exactly(blocks_of(extent)).is_some(),
            None => false,
        }
    }

    /// Takes the next extent, of at most `wanted` blocks, for a blob that has `runs` and will have `blob_blocks`.
    pub fn take_for_blob(&mut self, runs: &Runs, wanted: u32, blob_blocks: u32) -> Extent {
        let held = runs.blocks();
        debug_assert!(wanted > 0 && held + wanted <= blob_blocks);
        let stripe = self.stripe_blocks(blob_blocks);
        let held_in_stripe = held % stripe;
        let rest_of_stripe = u64::from((stripe - held_in_stripe).min(blob_blocks - held));
        let wanted = rest_of_stripe.min(wanted.into());

        let extent = self.take_in_stripe(runs.frontier(), held_in_stripe, wanted, rest_of_stripe);
        let taken = blocks_of(extent);
        let stripe_end = taken.start + rest_of_stripe;
        if taken.end < stripe_end {
            self.devices[extent.start.device()].expect_growth(taken.end..stripe_end);
        }
        extent
    }

    /// Takes at most `wanted` blocks for a blob whose last extent ends at `frontier`.
    fn take_in_stripe(
        &mut self,
        frontier: Option<Address>,
        held_in_stripe: u32,
        wanted: u64,
        rest_of_stripe: u64,
    ) -> Extent {
        // A blob goes round the devices by itself, or two that take turns could each stay on one device.
        let first_choice = match frontier {
            None => self.next_device,
            Some(frontier) if held_in_stripe == 0 => frontier.device() + 1,
            Some(frontier) => {
                let device = frontier.device();
                self.devices[device].forget_growth(frontier.block());
                if let Some(blocks) = self.devices[device].take_from(frontier.block(), wanted) {
                    return extent_of(device, blocks);
                }
                device
            }
        };
        self.take_from_any_device(first_choice, |free| free.take_best_fit(wanted, rest_of_stripe))
    }

    fn stripe_blocks(&self, blob_blocks: u32) -> u32 {
        if self.devices.len() == 1 {
            blob_blocks
        } else {
            blob_blocks.div_ceil(STRIPES_MAX).next_multiple_of(STRIPE_BLOCKS_MIN)
        }
    }

    /// Takes one extent of at most so many blocks.
    pub fn take(&mut self, wanted: u32) -> Extent {
        let wanted = u64::from(wanted);
        self.take_from_any_device(self.next_device, |free| free.take_best_fit(wanted, wanted))
    }

    pub fn device_count(&self) -> u32 {
        narrow(self.devices.len())
    }

    /// Takes as much as it may of the best fit for `blocks_min`, on the next device that has one.
    pub fn take_lot(&mut self, blocks_min: u32, blocks_max: u32) -> Option<Lot> {
        let mut in_turn = (0..self.devices.len()).map(|step| (self.next_device + step) % self.devices.len());
        let (device, fit) =
            in_turn.find_map(|device| Some((device, self.devices[device].best_fit(blocks_min.into())?)))?;
        self.next_device = device + 1;
        let wanted = fit.start..fit.end.min(fit.start + u64::from(blocks_max));
        let is_unmapped = self.devices[device].is_unmapped(&wanted);
        let extent = extent_of(device, self.devices[device].take_exactly(wanted)?);
        Some(Lot { extent, is_unmapped })
    }

    /// Frees what is left of a lot.
    pub fn give_lot(&mut self, lot: Lot) {
        if lot.is_unmapped {
            self.give_unmapped(lot.extent);
        } else {
            self.give(lot.extent);
        }
    }

    /// Takes two blocks that one bad spot is unlikely to take together: a device's first free block, and the next
    /// device's last.
    pub fn take_distant_pair(&mut self) -> [Address; 2] {
        let first = self.take_from_any_device(self.next_device, FreeList::take_first_block);
        let last = self.take_from_any_device(self.next_device, FreeList::take_last_block);
        [first.start, last.start]
    }

    /// Tries each device in turn, from `first_choice` on.
    fn take_from_any_device(
        &mut self,
        first_choice: usize,
        take: impl Fn(&mut FreeList) -> Option<Range<u64>>,
    ) -> Extent {
        for step in 0..self.devices.len() {
            let device = (first_choice + step) % self.devices.len();
            if let Some(blocks) = take(&mut self.devices[device]) {
                self.next_device = device + 1;
                return extent_of(device, blocks);
            }
        }
        unreachable!("what was admitted fits");
    }

    /// Takes one extent of at most so many blocks that waits to be unmapped.
    pub fn take_to_unmap(&mut self, blocks_max: u64, urgency: Urgency) -> Option<Extent> {
        for (device, free) in self.devices.iter_mut().enumerate() {
            if let Some(blocks) = free.take_to_unmap(blocks_max, urgency) {
                return Some(extent_of(device, blocks));
            }
        }
        None
    }

    /// Frees an extent that has been in use.
    pub fn give(&mut self, extent: Extent) {
        self.devices[extent.start.device()].give(blocks_of(extent));
    }

    /// Frees an extent that its device has just been told about.
    pub fn give_unmapped(&mut self, extent: Extent) {
        self.devices[extent.start.device()].give_unmapped(blocks_of(extent));
    }

    pub fn begin_unmap_round(&mut self) {
        for free in &mut self.devices {
            free.begin_round();
        }
    }

    pub fn is_trimmed(&self) -> bool {
        self.devices.iter().all(FreeList::is_trimmed)
    }
}
