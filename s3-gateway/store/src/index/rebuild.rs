//! Rebuilding the index from the records that a mount reads, and the free space from the index.
//!
//! Invariants:
//! - Contents come and go without account while records are applied. So each content that is not in the final index
//!   is gone before accounting starts: it would otherwise free extents that a later record has used again.

use std::collections::BTreeSet;
use std::sync::Arc;

use kantele_runtime::Device;

use super::catalog::Bucket;
use super::root::Index;
use super::shared_contents::SharedContents;
use super::used_extents::UsedExtents;
use crate::disks::Disks;
use crate::error::OpenError;
use crate::format::{BlobFields, Extent, Malformed, Record, key};
use crate::metadata::{Metadata, RecordSink, Recovery, read_extent_map};
use crate::slice::{Slice, Work};
use crate::space::{Claims, Content, Joiner, Space, Sweeper};

/// A salvage lists this many buckets whose names are lost.
const LOST_BUCKETS_LISTED_MAX: usize = 100;

/// The index as it is rebuilt.
pub struct Rebuild {
    index: Index,
    space: Arc<Space>,
    /// The pieces that a checkpoint has given for its next `Gather`.
    pieces: Joiner,
    shared: SharedContents,
    /// Whether any record has named a map of extents.
    has_maps: bool,
    /// Lets large contents be freed in slices. `take` does the sweeping.
    _sweeper: Sweeper,
}

impl RecordSink for Rebuild {
    async fn take(&mut self, record: Record<'_>, slice: &mut Slice) -> Result<(), Malformed> {
        let entries_before = self.index.entries();
        let record = record.map_blob(|blob| {
            self.has_maps |= blob.map().is_some();
            Content::of_record(blob, &self.space)
        });
        let (head, content) = match record {
            Record::Put(head, content) => (head, content),
            Record::Piece(piece) => {
                self.pieces.push(piece);
                slice.spend(Work::APPEND).await;
                return Ok(());
            }
            Record::Gather(head, piece_count) => (head, self.gather(piece_count)?),
            Record::PutShared(head, content) => (head, self.shared.unify(content, slice).await?),
            Record::GatherShared(head, piece_count) => {
                let content = self.gather(piece_count)?;
                let content = self.shared.unify(content, slice).await?;
                self.space.litter.sweep(slice).await;
                (head, content)
            }
            record => {
                self.index.apply(record, slice, None).await?;
                self.space.litter.sweep(slice).await;
                return Ok(());
            }
        };
        slice.spend(self.index.insert(head, content, None)).await;
        // A record that adds an entry frees nothing, and looking for litter takes a lock.
        if self.index.entries() <= entries_before {
            self.space.litter.sweep(slice).await;
        }
        Ok(())
    }

    fn prepare_for(&self, keys: &[&[u8]]) -> Work {
        self.index.prepare_for(keys)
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
            shared: SharedContents::default(),
            has_maps: false,
            _sweeper: Sweeper::new(space.litter.clone()),
            space,
        }
    }

    /// The content that is made of the pieces so far, which must be so many.
    fn gather(&mut self, piece_count: u32) -> Result<Content, Malformed> {
        let content = std::mem::take(&mut self.pieces).finish();
        if content.part_count() != piece_count as usize {
            return Err(Malformed("an object lacks some of its parts"));
        }
        Ok(content)
    }

    /// The index as far as it has been rebuilt.
    pub fn index(&self) -> &Index {
        &self.index
    }

    pub fn into_index(self) -> Index {
        self.index
    }

    /// Completes the index once all records have been read, and derives the free space: whatever the index, the
    /// checkpoint and the spills do not use is free.
    pub async fn finish<D: Device>(
        recovery: &mut Recovery<Self>,
        disks: &Disks<D>,
        metadata: &Metadata,
    ) -> Result<(), OpenError> {
        let checkpoint = &metadata.checkpoint;
        let spill = metadata.spill.as_ref();
        let mut slice = Slice::default();
        let space = recovery.sink.space.clone();
        if recovery.sink.has_maps {
            read_maps(recovery, disks, &mut slice).await?;
        }
        if let Some(losses) = recovery.policy.losses() {
            recovery.sink.name_lost_buckets(losses, &mut slice).await;
        }
        // Pieces that no record has gathered belong to no entry.
        recovery.sink.note_gap();
        recovery.sink.shared.clear(&mut slice).await;
        space.litter.sweep(&mut slice).await;

        let mut used = UsedExtents::default();
        let spill_extents = spill.iter().flat_map(|spill| &spill.stream.extents);
        for &extent in checkpoint.extents.iter().chain(spill_extents) {
            slice.spend(used.add(extent)).await;
        }
        let data_blocks = add_data(&mut used, &recovery.sink.index, &mut slice).await;
        for region in used.into_regions() {
            if let Err(extent) = claim(&space, region, &mut slice).await {
                let cause = "an extent is used twice, or lies outside the data area";
                recovery.report_damage(disks, "index", extent.start, cause)?;
            }
        }

        assert!(space.litter.is_empty());
        let index = &recovery.sink.index;
        space.start_accounting(&Claims {
            data_blocks,
            index_bytes: index.checkpoint_bytes(),
            checkpoint_blocks: checkpoint.blocks(),
            spill_blocks: spill.map_or(0, |spill| spill.stream.blocks()),
        });
        space.set_evictable(index.ledger().cached().as_evictable());
        Ok(())
    }

    /// Makes up an entry for each bucket whose own entry is lost, since its objects would otherwise be hidden.
    async fn name_lost_buckets(&mut self, losses: &mut Vec<String>, slice: &mut Slice) {
        let lost = lost_buckets(&self.index, slice).await;
        for (count, id) in lost.into_iter().enumerate() {
            let name = format!("lost-{id:x}");
            let bucket = Bucket::new(&name, id, 0, &[], Content::empty(&self.space));
            let work = self
                .index
                .insert(bucket.entry.head(), bucket.entry.content().clone(), None);
            slice.spend(work).await;
            if count < LOST_BUCKETS_LISTED_MAX {
                losses.push(format!("a bucket's name is lost; its objects are in bucket {name:?}"));
            }
        }
    }
}

/// Reads the map of each blob that has one. A salvage leaves out the entries whose maps are damaged.
async fn read_maps<D: Device>(
    recovery: &mut Recovery<Rebuild>,
    disks: &Disks<D>,
    slice: &mut Slice,
) -> Result<(), OpenError> {
    let index = recovery.sink.index.clone();
    for entry in index.all() {
        for piece in entry.content().pieces() {
            slice.spend(Work::APPEND).await;
            if let Some(mapped) = piece.mapped()
                && let Err(error) = read_extent_map(disks, mapped).await
            {
                recovery.tolerate(error)?;
                recovery.sink.index.remove(entry.key());
                break;
            }
        }
    }
    drop(index);
    let Rebuild { index, space, .. } = &mut recovery.sink;
    index.settle(&space.litter, slice).await;
    Ok(())
}

/// Adds the extents of every content, once each, and returns how many blocks they have.
async fn add_data(used: &mut UsedExtents, index: &Index, slice: &mut Slice) -> u64 {
    let mut data_blocks = 0;
    let mut shared_seen = BTreeSet::new();
    for entry in index.all() {
        let content = entry.content();
        slice.spend(Work::VISIT).await;
        if content.is_shared() {
            slice.spend(Work::LOOKUP).await;
            if !shared_seen.insert(content.identity()) {
                continue;
            }
        }
        for piece in content.pieces() {
            for extent in piece.held_extents() {
                data_blocks += u64::from(extent.blocks);
                slice.spend(used.add(extent)).await;
            }
            slice.spend(Work::VISIT).await;
        }
    }
    while shared_seen.pop_first().is_some() {
        slice.spend(Work::VISIT).await;
    }
    data_blocks
}

/// Takes the runs of one region out of the free space. Fails with the first run that is not free.
async fn claim(space: &Space, runs: Vec<Extent>, slice: &mut Slice) -> Result<(), Extent> {
    // Making the runs has gone through the region's bitmap.
    slice.spend(Work::UPDATE).await;
    for run in runs {
        if !space.claim(run) {
            return Err(run);
        }
        slice.spend(Work::EXTENT).await;
    }
    Ok(())
}

/// The ids of the buckets that have objects, but no entry of their own. Only a salvage finds any.
async fn lost_buckets(index: &Index, slice: &mut Slice) -> Vec<u64> {
    let mut known = BTreeSet::new();
    for entry in index.within(vec![key::BUCKET], &[]) {
        known.insert(Bucket::id_in(entry));
        slice.spend(Work::LOOKUP).await;
    }

    let mut lost = Vec::new();
    let mut occupied = first_occupied_bucket(index, 0);
    while let Some(id) = occupied {
        if !known.contains(&id) {
            lost.push(id);
        }
        let Some(next_id) = id.checked_add(1) else { break };
        occupied = first_occupied_bucket(index, next_id);
        slice.spend(Work::LOOKUP).await;
    }
    lost
}

/// The lowest bucket id, from `from` on, that any object has.
fn first_occupied_bucket(index: &Index, from: u64) -> Option<u64> {
    let entry = index.within(vec![key::OBJECT], &from.to_be_bytes()).next()?;
    Some(key::bucket_id(entry.key()))
}
