//! Rebuilding the index and the free space from what a mount reads.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::sync::Arc;

use kantele_runtime::{Device, yield_now};

use crate::checkpoint::Checkpoint;
use crate::disks::Disks;
use crate::format::{Address, Extent, Malformed, Record};
use crate::index::{ENTRIES_PER_SLICE, Index};
use crate::space::Space;
use crate::{Bucket, Content, OpenError, catalog};

const LOSSES_LISTED_MAX: usize = 100;
/// Extents are sorted a region at a time, so that no sort takes long.
const REGION_BLOCKS: u64 = 8192;

/// The index as it is rebuilt, and what to do about damage on the way.
pub struct Recovery {
    pub index: Index,
    space: Arc<Space>,
    pub pieces: Vec<Content>,
    /// Present in a salvage.
    pub losses: Option<Vec<String>>,
    /// Present in a skim: the devices on which it has passed over damage.
    skimmed_damage: Option<BTreeSet<usize>>,
}

impl Recovery {
    pub fn new(space: Arc<Space>, is_salvage: bool) -> Self {
        let losses = is_salvage.then(Vec::new);
        Self {
            index: Index::default(),
            space,
            pieces: Vec::new(),
            losses,
            skimmed_damage: None,
        }
    }

    /// A skim builds no index. It only finds out how far the log goes, and where checksums fail.
    pub fn skimming() -> Self {
        Self {
            skimmed_damage: Some(BTreeSet::new()),
            ..Self::new(Arc::default(), false)
        }
    }

    pub fn note_damage_on(&mut self, places: impl IntoIterator<Item = Address>) {
        if let Some(devices) = &mut self.skimmed_damage {
            devices.extend(places.into_iter().map(Address::device));
        }
    }

    pub fn has_passed_damage_on(&self, device: usize) -> bool {
        self.skimmed_damage
            .as_ref()
            .is_some_and(|devices| devices.contains(&device))
    }

    pub fn tolerate(&mut self, error: OpenError) -> Result<(), OpenError> {
        if self.skimmed_damage.is_some() && matches!(error, OpenError::Damaged { .. }) {
            return Ok(());
        }
        let Some(losses) = &mut self.losses else {
            return Err(error);
        };
        if losses.len() < LOSSES_LISTED_MAX {
            losses.push(match error {
                OpenError::Damaged {
                    part,
                    device,
                    offset,
                    cause,
                } => {
                    format!("{part}, byte {offset} of bdev {device:?}: {cause}")
                }
                other => other.to_string(),
            });
        }
        Ok(())
    }

    pub fn damaged<D: Device>(
        &mut self,
        disks: &Disks<D>,
        part: &'static str,
        at: Address,
        cause: &'static str,
    ) -> Result<(), OpenError> {
        self.note_damage_on([at]);
        self.tolerate(OpenError::Damaged {
            part,
            device: disks.name(at.device()),
            offset: at.byte_offset(),
            cause,
        })
    }

    pub async fn apply<D: Device>(
        &mut self,
        disks: &Disks<D>,
        part: &'static str,
        at: Address,
        mut records: &[u8],
    ) -> Result<(), OpenError> {
        for count in 1usize.. {
            if records.is_empty() || self.skimmed_damage.is_some() {
                break;
            }
            let decoded = Record::decode(&mut records, &self.space).inspect_err(|_| records = &[]);
            if let Err(Malformed(cause)) = decoded.and_then(|record| self.index.apply(record, &mut self.pieces)) {
                self.damaged(disks, part, at, cause)?;
            }
            if count.is_multiple_of(4 * ENTRIES_PER_SLICE) {
                yield_now().await;
            }
        }
        Ok(())
    }

    /// Without this, damage to a bucket's entry would hide all its objects.
    pub fn name_lost_buckets(&mut self) {
        let Some(losses) = &mut self.losses else { return };
        for id in catalog::lost_buckets(&self.index) {
            let name = format!("lost-{id:x}");
            let record = Record::Put(Bucket::head(&name, id, 0, &[]), Content::empty(&self.space));
            self.index.apply(record, &mut Vec::new()).expect("a put always applies");
            if losses.len() < 2 * LOSSES_LISTED_MAX {
                losses.push(format!("a bucket's name is lost; its objects are in bucket {name:?}"));
            }
        }
    }

    /// Whatever the index and the checkpoint do not use is free.
    pub async fn derive_free_space<D: Device>(
        &mut self,
        disks: &Disks<D>,
        checkpoint: &Checkpoint,
    ) -> Result<(), OpenError> {
        let mut regions = BTreeMap::<_, Vec<Extent>>::new();
        let mut add = |extent: Extent| {
            regions
                .entry((extent.start.device(), extent.start.block() / REGION_BLOCKS))
                .or_default()
                .push(extent)
        };
        checkpoint.extents.iter().copied().for_each(&mut add);
        let mut data_blocks = 0;
        for (count, (_, content)) in self.index.after(Bound::Unbounded).enumerate() {
            for extent in content.extents() {
                data_blocks += u64::from(extent.blocks);
                add(extent);
            }
            if count.is_multiple_of(16 * ENTRIES_PER_SLICE) {
                yield_now().await;
            }
        }
        for mut extents in regions.into_values() {
            extents.sort_unstable();
            extents.dedup_by(|next, run| {
                let blocks = run
                    .blocks
                    .checked_add(next.blocks)
                    .filter(|_| run.start.plus(run.blocks.into()) == next.start);
                blocks.map(|blocks| run.blocks = blocks).is_some()
            });
            if let Some(extent) = extents.into_iter().find(|&extent| !self.space.claim(extent)) {
                self.damaged(
                    disks,
                    "index",
                    extent.start,
                    "an extent is used twice, or lies outside the data area",
                )?;
            }
            yield_now().await;
        }
        self.pieces.clear();
        self.space
            .start_accounting(data_blocks, self.index.bytes, checkpoint.blocks());
        Ok(())
    }
}
