//! Rebuilding the index from the records that a mount reads, and the free space from the index.
//!
//! Invariants:
//! - Contents come and go without account while records are applied. So each content that is not in the final index
//!   is gone before accounting starts: it would otherwise free extents that a later record has used again.

use std::collections::BTreeMap;
use std::sync::Arc;

use kantele_runtime::{Device, to_usize};

use super::catalog::{self, Bucket};
use super::tree::Index;
use crate::disks::Disks;
use crate::error::OpenError;
use crate::format::{Extent, Malformed, Record};
use crate::metadata::{Checkpoint, RecordSink, Recovery};
use crate::slice::{Slice, Work};
use crate::space::{Content, Joiner, Space, Sweeper};

/// Extents are sorted a region at a time, so that no sort takes long.
const REGION_BLOCKS: u64 = 4096;
/// Regions are kept in arrays of this many, since searching a map of all regions for each extent is slow.
const REGIONS_PER_ZONE: usize = 64;
/// A salvage lists this many buckets whose names are lost.
const LOST_BUCKETS_LISTED_MAX: usize = 100;

/// The index as it is rebuilt.
pub struct Rebuild {
    index: Index,
    space: Arc<Space>,
    /// The pieces that a checkpoint has given for its next `Gather`.
    pieces: Joiner,
    /// Lets large contents be freed in slices. `take` does the sweeping.
    _sweeper: Sweeper,
}

impl RecordSink for Rebuild {
    async fn take(&mut self, record: Record, slice: &mut Slice) -> Result<(), Malformed> {
        let entries_before = self.index.entries();
        let record = record.map_blob(|blob| Content::of_record(blob, &self.space));
        match record {
            Record::Piece(piece) => {
                self.pieces.push(piece);
                slice.spend(Work::APPEND).await;
                return Ok(());
            }
            Record::Gather(head, piece_count) => {
                let content = std::mem::take(&mut self.pieces).finish();
                if content.part_count() != piece_count as usize {
                    return Err(Malformed("an object lacks some of its parts"));
                }
                let work = self.index.insert(head, content);
                slice.spend(work).await;
            }
            record => self.index.apply(record, slice, None).await?,
        }
        // A record that adds an entry frees nothing, and looking for litter takes a lock.
        if self.index.entries() <= entries_before {
            self.space.litter.sweep(slice).await;
        }
        Ok(())
    }

    fn note_gap(&mut self) {
        self.pieces = Joiner::default();
    }
}

impl Rebuild {
    pub fn new(space: Arc<Space>) -> Self {
        Self {
            index: Index::default(),
            pieces: Joiner::default(),
            _sweeper: Sweeper::new(space.litter.clone()),
            space,
        }
    }

    /// The index as far as it has been rebuilt.
    pub fn index(&self) -> &Index {
        &self.index
    }

    pub fn into_index(self) -> Index {
        self.index
    }

    /// Completes the index once all records have been read, and derives the free space: whatever the index and the
    /// checkpoint do not use is free.
    pub async fn finish<D: Device>(
        recovery: &mut Recovery<Self>,
        disks: &Disks<D>,
        checkpoint: &Checkpoint,
    ) -> Result<(), OpenError> {
        let mut slice = Slice::default();
        let space = recovery.sink.space.clone();
        if let Some(losses) = recovery.policy.losses() {
            recovery.sink.name_lost_buckets(losses, &mut slice).await;
        }
        // Pieces that no record has gathered belong to no entry.
        recovery.sink.note_gap();
        space.litter.sweep(&mut slice).await;

        let mut used = UsedExtents::default();
        for &extent in &checkpoint.extents {
            slice.spend(used.add(extent)).await;
        }
        let data_blocks = used.add_data(&recovery.sink.index, &mut slice).await;
        for region in used.into_regions() {
            if let Err(extent) = claim(&space, region, &mut slice).await {
                let cause = "an extent is used twice, or lies outside the data area";
                recovery.report_damage(disks, "index", extent.start, cause)?;
            }
        }

        assert!(space.litter.is_empty());
        space.start_accounting(data_blocks, recovery.sink.index.checkpoint_bytes(), checkpoint.blocks());
        Ok(())
    }

    /// Makes up an entry for each bucket whose own entry is lost, since its objects would otherwise be hidden.
    async fn name_lost_buckets(&mut self, losses: &mut Vec<String>, slice: &mut Slice) {
        let lost = catalog::lost_buckets(&self.index, slice).await;
        for (count, id) in lost.into_iter().enumerate() {
            let name = format!("lost-{id:x}");
            let bucket = Bucket::new(&name, id, 0, &[]);
            let work = self.index.insert(bucket.head, Content::empty(&self.space));
            slice.spend(work).await;
            if count < LOST_BUCKETS_LISTED_MAX {
                losses.push(format!("a bucket's name is lost; its objects are in bucket {name:?}"));
            }
        }
    }
}

/// The extents that are in use, by the region that each starts in. Zones are numbered within their device.
#[derive(Default)]
struct UsedExtents {
    zones: BTreeMap<(usize, usize), Vec<Vec<Extent>>>,
}

impl UsedExtents {
    /// Adds an extent, and returns the work that this took.
    fn add(&mut self, extent: Extent) -> Work {
        let region = to_usize(extent.start.block() / REGION_BLOCKS);
        let zone = (extent.start.device(), region / REGIONS_PER_ZONE);
        let regions = self
            .zones
            .entry(zone)
            .or_insert_with(|| vec![Vec::new(); REGIONS_PER_ZONE]);
        let extents = &mut regions[region % REGIONS_PER_ZONE];
        // Moving a full vector counts, since regions fill at one pace and so outgrow their vectors all at once.
        let is_full = extents.len() == extents.capacity();
        let moved_bytes = if is_full { size_of_val(extents.as_slice()) } else { 0 };
        extents.push(extent);
        Work::VISIT.plus(Work::bytes(moved_bytes))
    }

    /// Adds the extents of every entry, and returns how many blocks they have.
    async fn add_data(&mut self, index: &Index, slice: &mut Slice) -> u64 {
        let mut data_blocks = 0;
        for content in index.contents() {
            for piece in content.pieces() {
                for extent in piece.blob().allocation.extents() {
                    data_blocks += u64::from(extent.blocks);
                    slice.spend(self.add(extent)).await;
                }
                slice.spend(Work::VISIT).await;
            }
        }
        data_blocks
    }

    /// The extents of each region that has any, in the order of the regions' addresses.
    fn into_regions(self) -> impl Iterator<Item = Vec<Extent>> {
        let regions = self.zones.into_values().flatten();
        regions.filter(|extents| !extents.is_empty())
    }
}

/// Takes the extents of one region out of the free space. Fails with the first extent that is not free.
async fn claim(space: &Space, mut extents: Vec<Extent>, slice: &mut Slice) -> Result<(), Extent> {
    extents.sort_unstable();
    slice.spend(Work::VISIT.times(extents.len())).await;
    // Claiming neighbours as one extent is far cheaper than claiming each.
    extents.dedup_by(|next, run| extend_run(run, *next));
    for extent in extents {
        if !space.claim(extent) {
            return Err(extent);
        }
        slice.spend(Work::EXTENT).await;
    }
    Ok(())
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::format::Address;

    #[test]
    fn moving_the_extents_of_a_region_counts_as_work_and_is_rare() {
        let mut used = UsedExtents::default();
        let mut costly_count = 0;
        for block in 0..REGION_BLOCKS {
            let start = Address::new(0, block);
            if used.add(Extent { start, blocks: 1 }).is_too_much_at_once() {
                costly_count += 1;
            }
        }
        assert!((1..=REGION_BLOCKS.ilog2()).contains(&costly_count), "{costly_count}");
    }

    #[test]
    fn extents_come_back_by_region_in_the_order_of_their_addresses() {
        let zone_blocks = REGION_BLOCKS * REGIONS_PER_ZONE as u64;
        let at = |device, block| Extent::block(Address::new(device, block));
        let regions = vec![
            vec![at(0, 0), at(0, REGION_BLOCKS - 1)],
            vec![at(0, REGION_BLOCKS)],
            vec![at(0, zone_blocks - 1)],
            vec![at(0, zone_blocks)],
            vec![at(1, 0)],
        ];
        let mut used = UsedExtents::default();
        for &extent in regions.iter().rev().flatten() {
            used.add(extent);
        }
        assert_eq!(used.into_regions().collect::<Vec<_>>(), regions);
    }
}
