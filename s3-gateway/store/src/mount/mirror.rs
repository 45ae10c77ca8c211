//! Comparing the legs of a mirror before a mount writes to it. One that has missed writes would roll the others back.
//!
//! A crash leaves legs that differ too: in the last batch and in a superblock, neither of them acknowledged. So a mount
//! reads the leg that is furthest ahead, and its first writes bring the others level. Any other difference is refused.
//!
//! Invariants:
//! - Nothing here writes.
//! - A leg is blamed only for what another leg has whole.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;
use std::rc::Rc;

use kantele_runtime::{Device, yield_now};

use crate::commit::GROUP_COMMITS_MAX;
use crate::disks::members::{self, Member, name, unleased_disks};
use crate::disks::{Disks, Reader};
use crate::error::{Error, OpenError};
use crate::format::{Features, Superblock};
use crate::index::Index;
use crate::metadata::{Checkpoint, Journal, Recovery, Spill, is_map_intact};
use crate::slice::{Slice, Work};
use crate::space::Content;

/// So many of the newest objects and parts are compared. A leg that has missed any data has missed the newest.
const NEWEST_CHECKED: usize = 64;
/// So much of the end of each is compared: what a writer can have in flight.
const TAIL_BYTES: u64 = 2 << 20;
/// Parts are uploaded roughly in their order, so the last ones of an object are its newest.
const LAST_PARTS_CHECKED: usize = 32;
const PIECES_CHECKED_MAX: usize = 256;

// All the data of the last batch is compared.
const _: () = assert!(NEWEST_CHECKED >= GROUP_COMMITS_MAX);

/// The store's devices as a mount reads them, with this leg in the place of the mirror with this index.
fn disks_with_leg<D: Device>(members: &[Member<D>], index: usize, leg: &D) -> Result<Disks<D>, OpenError> {
    let mut devices: Vec<D> = members.iter().map(|member| member.source.clone()).collect();
    devices[index] = leg.clone();
    unleased_disks(devices)
}

/// The sequence at which the log on these disks ends.
async fn log_end<D: Device>(disks: &Disks<D>, superblock: &Superblock, skim: &mut Recovery) -> Result<u64, OpenError> {
    let replay = Journal::replay(disks, superblock, None, skim);
    let (journal, _) = disks.close_on_error(replay).await?;
    Ok(journal.end.sequence)
}

/// How far a leg has got. The order of the fields ranks the legs.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Progress {
    /// Zero on a device that has no log.
    log_end: u64,
    generation: u64,
    is_log_intact: bool,
}

impl Progress {
    async fn of<D: Device>(leg: &Member<D>) -> Result<Self, OpenError> {
        let mut progress = Self {
            log_end: 0,
            generation: leg.superblock.generation,
            is_log_intact: true,
        };
        if leg.superblock.device_index == 0 {
            let disks = unleased_disks(vec![leg.source.clone()])?;
            let mut skim = Recovery::skimming();
            progress.log_end = log_end(&disks, &leg.superblock, &mut skim).await?;
            progress.is_log_intact = !skim.has_passed_damage_on(0);
        }
        Ok(progress)
    }
}

/// Reads a device's superblock, from the leg that is furthest ahead if the device is a mirror.
pub async fn read_member<D: Device>(device: &D) -> Result<Option<Member<D>>, OpenError> {
    let legs = members::legs(device)?;
    if legs.is_empty() {
        return Member::read(device).await;
    }
    let Some(furthest) = read_furthest_leg(&legs).await? else {
        return Ok(None);
    };
    Ok(Some(Member {
        device: device.clone(),
        legs,
        ..furthest
    }))
}

/// Of legs that are equally far, it takes the first. Damaged superblocks are an error only if no leg has a good one.
async fn read_furthest_leg<D: Device>(legs: &[D]) -> Result<Option<Member<D>>, OpenError> {
    let mut best: Option<(Progress, Member<D>)> = None;
    let mut damage = None;
    for leg in legs {
        let member = match Member::read(leg).await {
            Ok(Some(member)) => member,
            Ok(None) => continue,
            Err(error @ OpenError::SuperblocksDamaged(_)) => {
                damage = Some(error);
                continue;
            }
            Err(error) => return Err(error),
        };
        let progress = Progress::of(&member).await?;
        if let Some((best_progress, best_member)) = &best {
            if best_member.superblock.store_id != member.superblock.store_id {
                return Err(OpenError::Foreign {
                    device: name(leg),
                    other: name(&best_member.source),
                });
            }
            if *best_progress >= progress {
                continue;
            }
        }
        best = Some((progress, member));
    }
    match (best, damage) {
        (Some((_, member)), _) => Ok(Some(member)),
        (None, Some(damage)) => Err(damage),
        (None, None) => Ok(None),
    }
}

/// Fails if one of the member's legs is whole and another is not. Where no leg is whole, the legs are not at fault, and
/// the mount or a reader finds out what is.
fn require_legs_alike<D: Device>(member: &Member<D>, are_whole: &[bool]) -> Result<(), OpenError> {
    assert_eq!(are_whole.len(), member.legs.len());
    let keep = are_whole.iter().position(|&is_whole| is_whole);
    let behind = are_whole.iter().position(|&is_whole| !is_whole);
    match (keep, behind) {
        (Some(keep), Some(behind)) => Err(OpenError::LegBehind {
            mirror: name(&member.device),
            behind: name(&member.legs[behind]),
            keep: name(&member.legs[keep]),
        }),
        _ => Ok(()),
    }
}

/// What one leg has of the metadata.
struct LegMetadata {
    /// Zero on a device that has no log.
    log_end: u64,
    is_damaged: bool,
}

impl LegMetadata {
    /// Skims the checkpoint, the spills and the log, with this leg in the place of the mirror with this index.
    async fn skim<D: Device>(members: &[Member<D>], index: usize, leg: &D) -> Result<Self, OpenError> {
        let superblock = &members[0].superblock;
        let disks = disks_with_leg(members, index, leg)?;
        let mut skim = Recovery::skimming();
        let load = Checkpoint::load(&disks, superblock.checkpoint, &mut skim);
        disks.close_on_error(load).await?;
        disks.close_on_error(Spill::load(&disks, superblock, &mut skim)).await?;
        let log_end = if index == 0 {
            log_end(&disks, superblock, &mut skim).await?
        } else {
            0
        };
        let is_damaged = skim.has_passed_damage_on(index);
        Ok(Self { log_end, is_damaged })
    }
}

/// Checks that each leg has the checkpoint and the log that the furthest superblock names.
pub async fn compare_metadata<D: Device>(members: &[Member<D>]) -> Result<(), OpenError> {
    for (index, member) in members.iter().enumerate() {
        let mut findings = Vec::new();
        for leg in &member.legs {
            findings.push(LegMetadata::skim(members, index, leg).await?);
        }
        let furthest_end = findings.iter().map(|leg| leg.log_end).max().unwrap_or(0);
        // A crash may have kept the very last batch from a leg.
        let is_whole = |leg: &LegMetadata| !leg.is_damaged && leg.log_end + 1 >= furthest_end;
        let are_whole: Vec<bool> = findings.iter().map(is_whole).collect();
        require_legs_alike(member, &are_whole)?;
    }
    Ok(())
}

/// Checks that each leg has every map of extents. A mount needs them all, and would call a stale one damage.
pub async fn compare_maps<D: Device>(members: &[Member<D>], index: &Index) -> Result<(), OpenError> {
    if !members[0].superblock.features.contains(Features::EXTENT_MAPS) {
        return Ok(());
    }
    for (device, member) in members.iter().enumerate().filter(|(_, member)| !member.legs.is_empty()) {
        let mut views = Vec::new();
        for leg in &member.legs {
            views.push(disks_with_leg(members, device, leg)?);
        }
        let mut slice = Slice::default();
        for piece in index.all().flat_map(|entry| entry.content().pieces()) {
            slice.spend(Work::VISIT).await;
            let Some(mapped) = piece.mapped() else {
                continue;
            };
            if !piece.recorded_extents().any(|extent| extent.start.device() == device) {
                continue;
            }
            let mut are_whole = Vec::new();
            for disks in &views {
                are_whole.push(is_map_intact(disks, mapped).await?);
            }
            require_legs_alike(member, &are_whole)?;
        }
    }
    Ok(())
}

/// The last bytes that one piece has on a device.
struct DataTail {
    piece: Content,
    range: Range<u64>,
}

impl DataTail {
    /// `None` if the piece has nothing on this device.
    fn of(piece: &Content, device: usize) -> Option<Self> {
        let mut offset = 0;
        let mut end_on_device = None;
        for extent in piece.blob().layout.extents() {
            offset += extent.bytes() as u64;
            if extent.start.device() == device {
                end_on_device = Some(offset);
            }
        }
        // Padding and table blocks lie behind the data.
        let end = end_on_device?.min(piece.bytes());
        Some(Self {
            piece: piece.clone(),
            range: end.saturating_sub(TAIL_BYTES)..end,
        })
    }

    /// Whether these bytes pass their checksums on these disks.
    async fn is_intact<D: Device>(&self, disks: &Rc<Disks<D>>) -> Result<bool, Error> {
        let mut reader = Reader::new(disks.clone(), self.piece.clone(), self.range.clone());
        loop {
            match reader.next().await {
                Ok(Some(_)) => yield_now().await,
                Ok(None) => return Ok(true),
                Err(Error::Damaged { .. }) => return Ok(false),
                Err(error) => return Err(error),
            }
        }
    }
}

/// The newest contents that have data on this device, the newest first: either those that are shared, or the others.
async fn newest_on(index: &Index, device: usize, are_shared: bool) -> Vec<&Content> {
    // The oldest of those kept so far is at the top of the heap.
    let mut newest = BinaryHeap::new();
    let mut slice = Slice::default();
    for entry in index.all() {
        let content = entry.content();
        let mut extents = content.pieces().flat_map(|piece| piece.blob().layout.extents());
        if content.is_shared() == are_shared && extents.any(|extent| extent.start.device() == device) {
            newest.push(Reverse((entry.head().modified_ms(), entry.key())));
        }
        if newest.len() > NEWEST_CHECKED {
            newest.pop();
        }
        slice.spend(Work::VISIT.times(1 + content.part_count())).await;
    }

    let mut contents = Vec::new();
    for Reverse((_, key)) in newest.into_sorted_vec() {
        contents.push(index.get(key).expect("the key is from this index").content());
    }
    contents
}

/// The data that was written last to this device, the newest first.
async fn newest_tails_on(index: &Index, device: usize, are_shared: bool) -> Vec<DataTail> {
    let mut tails = Vec::new();
    for content in newest_on(index, device, are_shared).await {
        let own_tails = content.pieces().rev().filter_map(|piece| DataTail::of(piece, device));
        tails.extend(own_tails.take(LAST_PARTS_CHECKED));
        if tails.len() >= PIECES_CHECKED_MAX {
            break;
        }
        yield_now().await;
    }
    tails.truncate(PIECES_CHECKED_MAX);
    tails
}

/// Reads each tail through each of the member's legs. `views` has the store's disks once for each leg.
async fn compare_tails<D: Device>(
    member: &Member<D>,
    views: &[Rc<Disks<D>>],
    tails: &[DataTail],
) -> Result<(), OpenError> {
    for tail in tails {
        let mut are_whole = Vec::new();
        for disks in views {
            are_whole.push(tail.is_intact(disks).await?);
        }
        require_legs_alike(member, &are_whole)?;
    }
    Ok(())
}

/// Checks that each leg has the newest data. Only this can tell on a device that holds no metadata.
pub async fn compare_data<D: Device>(members: &[Member<D>], index: &Index) -> Result<(), OpenError> {
    for (device, member) in members.iter().enumerate() {
        if member.legs.is_empty() {
            continue;
        }
        // A copy is new, though its data may be old. So copies must not crowd out the others.
        let mut tails = newest_tails_on(index, device, false).await;
        tails.extend(newest_tails_on(index, device, true).await);
        let mut views = Vec::new();
        for leg in &member.legs {
            views.push(Rc::new(disks_with_leg(members, device, leg)?));
        }
        let outcome = compare_tails(member, &views, &tails).await;
        // A reader that has met damage leaves its reads ahead behind.
        for disks in &views {
            disks.close().await;
        }
        outcome?;
    }
    Ok(())
}
