//! The extents that a mount finds in use, sorted into runs so that the free space can be derived from them.
//!
//! Short extents, of which there may be hundreds of millions, are marked in bitmaps, which sorts them for nothing.

use std::collections::BTreeMap;

use kantele_runtime::to_usize;

use crate::format::{Address, Extent, narrow};
use crate::slice::Work;

const WORD_BLOCKS: u64 = u64::BITS as u64;
/// A region is what one bitmap covers.
const REGION_WORDS: usize = 64;
const REGION_BLOCKS: u64 = REGION_WORDS as u64 * WORD_BLOCKS;
/// Regions are kept in arrays of this many, since searching a map of all regions for each extent is slow.
const REGIONS_PER_ZONE: usize = 256;
const ZONE_BLOCKS: u64 = REGIONS_PER_ZONE as u64 * REGION_BLOCKS;

/// The extents that start in one region.
#[derive(Clone, Default)]
struct Region {
    /// The blocks of those that lie within one word.
    bitmap: Option<Box<[u64; REGION_WORDS]>>,
    /// The others. Each ends in another word than it starts in, so there are few unless they overlap.
    listed: Vec<Extent>,
}

impl Region {
    fn is_used(&self) -> bool {
        self.bitmap.is_some() || !self.listed.is_empty()
    }

    /// The region's extents in ascending order, with neighbours joined. Extents that overlap stay as they are.
    fn into_runs(self, start: Address) -> Vec<Extent> {
        let mut runs = self.listed;
        for (index, &word) in self.bitmap.iter().flat_map(|words| words.iter()).enumerate() {
            let mut unseen = word;
            while unseen != 0 {
                let first = unseen.trailing_zeros();
                let blocks = (unseen >> first).trailing_ones();
                unseen &= !mask(first, blocks);
                let start = start.plus(index as u64 * WORD_BLOCKS + u64::from(first));
                runs.push(Extent { start, blocks });
            }
        }
        runs.sort();
        runs.dedup_by(|next, run| extend_run(run, *next));
        runs
    }
}

/// The bits of so many blocks, from the bit `first` on.
fn mask(first: u32, blocks: u32) -> u64 {
    u64::MAX >> (u64::BITS - blocks) << first
}

/// Adds an extent to a run if it follows the run directly. Returns whether it did.
fn extend_run(run: &mut Extent, next: Extent) -> bool {
    let follows = run.start.plus(run.blocks.into()) == next.start;
    match run.blocks.checked_add(next.blocks) {
        Some(blocks) if follows => {
            run.blocks = blocks;
            true
        }
        _ => false,
    }
}

#[derive(Default)]
pub struct UsedExtents {
    /// By the address at which each zone starts.
    zones: BTreeMap<Address, Vec<Region>>,
}

impl UsedExtents {
    /// Adds an extent, and returns the work that this took.
    pub fn add(&mut self, extent: Extent) -> Work {
        let block = extent.start.block();
        let zone = Address::new(extent.start.device(), block - block % ZONE_BLOCKS);
        let mut work = Work::VISIT;
        let regions = self.zones.entry(zone).or_insert_with(|| {
            work = Work::bytes(REGIONS_PER_ZONE * size_of::<Region>());
            vec![Region::default(); REGIONS_PER_ZONE]
        });
        let region = &mut regions[to_usize(block % ZONE_BLOCKS / REGION_BLOCKS)];

        let first: u32 = narrow(block % WORD_BLOCKS);
        if extent.blocks <= u64::BITS - first {
            let bitmap = region.bitmap.get_or_insert_with(|| {
                work = work.plus(Work::UPDATE);
                Box::new([0; REGION_WORDS])
            });
            let word = &mut bitmap[to_usize(block % REGION_BLOCKS / WORD_BLOCKS)];
            let bits = mask(first, extent.blocks);
            // An extent that overlaps another is listed, and so is found out when it is claimed.
            if *word & bits == 0 {
                *word |= bits;
                return work;
            }
        }
        region.listed.push(extent);
        work.plus(Work::VISIT)
    }

    /// The runs of each region that has any, in the order of the regions' addresses.
    pub fn into_regions(self) -> impl Iterator<Item = Vec<Extent>> {
        self.zones.into_iter().flat_map(|(zone, regions)| {
            let used = regions.into_iter().zip(0..).filter(|(region, _)| region.is_used());
            used.map(move |(region, index)| region.into_runs(zone.plus(index * REGION_BLOCKS)))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(device: usize, block: u64, blocks: u32) -> Extent {
        let start = Address::new(device, block);
        Extent { start, blocks }
    }

    fn runs_of(extents: &[Extent]) -> Vec<Vec<Extent>> {
        let mut used = UsedExtents::default();
        for &extent in extents.iter().rev() {
            used.add(extent);
        }
        used.into_regions().collect()
    }

    #[test]
    fn extents_come_back_by_region_in_the_order_of_their_addresses() {
        let regions = vec![
            vec![at(0, 0, 64), at(0, 65, 500), at(0, REGION_BLOCKS - 1, 1)],
            vec![at(0, REGION_BLOCKS, 1)],
            vec![at(0, ZONE_BLOCKS - 1, 1)],
            vec![at(0, ZONE_BLOCKS, 1)],
            vec![at(1, 0, 1)],
        ];
        assert_eq!(runs_of(&regions.concat()), regions);
    }

    #[test]
    fn neighbours_are_joined_and_extents_that_overlap_are_not() {
        assert_eq!(
            runs_of(&[at(0, 5, 1), at(0, 6, 100), at(0, 106, 22), at(0, 128, 1)]),
            [[at(0, 5, 124)]]
        );
        assert_eq!(runs_of(&[at(0, 5, 2), at(0, 6, 1)]), [[at(0, 5, 2), at(0, 6, 1)]]);
        assert_eq!(runs_of(&[at(0, 5, 200), at(0, 70, 1)]), [[at(0, 5, 200), at(0, 70, 1)]]);
    }
}
