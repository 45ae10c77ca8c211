//! Comparing the legs of a mirror before a mount writes to it. One that has missed writes would roll the others back.
//!
//! A crash leaves legs that differ too: in the last batch and in a superblock, neither of them acknowledged. So a mount
//! reads the leg that is furthest ahead, and its first writes bring the others level. Any other difference is refused.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::{Bound, Range};
use std::rc::Rc;

use futures_util::future::join_all;
use kantele_runtime::{Device, yield_now};

use crate::disks::Disks;
use crate::disks::members::{self, Member, name, unleased_disks};
use crate::format::{BLOCK_BYTES, Superblock};
use crate::index::{ENTRIES_PER_SLICE, Index};
use crate::metadata::{Checkpoint, Journal, Recovery};
use crate::{Content, Error, OpenError, Reader};

/// A leg that has missed any data has missed the newest. A batch has no more commits than this.
const NEWEST_CHECKED: usize = 64;
/// Of each object or part, what a writer can have in flight at its end.
const TAIL_BYTES: u64 = 2 << 20;
const PIECES_CHECKED_MAX: usize = 256;
/// Parts are uploaded roughly in their order, so the last ones of an object are its newest.
const LAST_PARTS_CHECKED: usize = 32;

/// The store's devices as a mount reads them, with this leg in the place of its mirror.
fn disks_with_leg<D: Device>(members: &[Member<D>], index: usize, leg: &D) -> Result<Disks<D>, OpenError> {
    let mut devices: Vec<D> = members.iter().map(|member| member.source.clone()).collect();
    devices[index] = leg.clone();
    unleased_disks(devices)
}

/// The sequence at which a leg's log ends.
async fn log_end<D: Device>(disks: &Disks<D>, superblock: &Superblock, skim: &mut Recovery) -> Result<u64, OpenError> {
    let (journal, _) = disks.close_on_error(Journal::replay(disks, superblock, skim)).await?;
    Ok(journal.end.sequence)
}

/// Reads a device's superblock, from the leg that is furthest ahead if it is a mirror.
pub async fn read_member<D: Device>(device: &D) -> Result<Option<Member<D>>, OpenError> {
    let legs = members::legs(device)?;
    if legs.is_empty() {
        return Member::read(device).await;
    }
    let mut best: Option<(_, Member<D>)> = None;
    let mut damage = None;
    for leg in &legs {
        let member = match Member::read(leg).await {
            Ok(Some(member)) => member,
            Ok(None) => continue,
            Err(error @ OpenError::SuperblocksDamaged(_)) => {
                damage = Some(error);
                continue;
            }
            Err(error) => return Err(error),
        };
        let superblock = &member.superblock;
        let mut skim = Recovery::skimming();
        let sequence = match superblock.device_index {
            0 => log_end(&unleased_disks(vec![leg.clone()])?, superblock, &mut skim).await?,
            _ => 0,
        };
        let progress = (sequence, superblock.generation, !skim.has_passed_damage_on(0));
        match &best {
            Some((_, other)) if other.superblock.store_id != superblock.store_id => {
                return Err(OpenError::Foreign {
                    device: name(leg),
                    other: name(&other.source),
                });
            }
            Some((furthest, _)) if *furthest >= progress => {}
            _ => best = Some((progress, member)),
        }
    }
    match best {
        Some((_, member)) => Ok(Some(Member {
            device: device.clone(),
            legs,
            ..member
        })),
        None => damage.map_or(Ok(None), Err),
    }
}

/// Where no leg is whole, the legs are not at fault, and the mount or a reader finds out what is.
fn verdict<D: Device>(member: &Member<D>, are_whole: &[bool]) -> Result<(), OpenError> {
    let first_leg = |wanted| {
        member
            .legs
            .iter()
            .zip(are_whole)
            .find(|(_, is_whole)| **is_whole == wanted)
    };
    match (first_leg(true), first_leg(false)) {
        (Some((keep, _)), Some((behind, _))) => Err(OpenError::LegBehind {
            mirror: name(&member.device),
            behind: name(behind),
            keep: name(keep),
        }),
        _ => Ok(()),
    }
}

/// Checks that each leg has the checkpoint and the log that the furthest superblock names.
pub async fn compare_metadata<D: Device>(members: &[Member<D>]) -> Result<(), OpenError> {
    let superblock = &members[0].superblock;
    for (index, member) in members.iter().enumerate() {
        let mut findings = Vec::new();
        for leg in &member.legs {
            let disks = disks_with_leg(members, index, leg)?;
            let mut skim = Recovery::skimming();
            disks
                .close_on_error(Checkpoint::load(&disks, superblock.checkpoint, &mut skim))
                .await?;
            let end = if index == 0 {
                log_end(&disks, superblock, &mut skim).await?
            } else {
                0
            };
            findings.push((end, skim.has_passed_damage_on(index)));
        }
        let furthest = findings.iter().map(|(end, _)| *end).max().unwrap_or(0);
        let are_whole: Vec<_> = findings
            .iter()
            .map(|&(end, is_damaged)| end + 1 >= furthest && !is_damaged)
            .collect();
        verdict(member, &are_whole)?;
    }
    Ok(())
}

/// The last bytes that a piece has on a device.
fn tail_on(piece: &Content, device: usize) -> Option<Range<u64>> {
    let ends = piece.extents().scan(0, |end, extent| {
        *end += u64::from(extent.blocks) * BLOCK_BYTES as u64;
        Some((extent.start.device(), *end))
    });
    let (_, end) = ends.filter(|(own, _)| *own == device).last()?;
    let end = end.min(piece.bytes());
    Some(end.saturating_sub(TAIL_BYTES)..end)
}

fn last_tails_on(content: &Content, device: usize) -> impl Iterator<Item = (&Content, Range<u64>)> {
    let tails = content
        .pieces()
        .rev()
        .filter_map(move |piece| Some((piece, tail_on(piece, device)?)));
    tails.take(LAST_PARTS_CHECKED)
}

/// The newest first.
async fn newest_on(index: &Index, device: usize) -> Vec<&Content> {
    let mut newest = BinaryHeap::new();
    for (count, (head, content)) in index.after(Bound::Unbounded).enumerate() {
        if content.extents().any(|extent| extent.start.device() == device) {
            newest.push(Reverse((head.modified_ms(), head.key())));
        }
        if newest.len() > NEWEST_CHECKED {
            newest.pop();
        }
        if count.is_multiple_of(16 * ENTRIES_PER_SLICE) {
            yield_now().await;
        }
    }
    newest
        .into_sorted_vec()
        .into_iter()
        .filter_map(|Reverse((_, key))| Some(index.get(key)?.1))
        .collect()
}

async fn is_intact<D: Device>(disks: &Rc<Disks<D>>, piece: &Content, range: Range<u64>) -> Result<bool, Error> {
    let mut reader = Reader::new(disks.clone(), piece.clone(), range);
    loop {
        match reader.next().await {
            Ok(Some(_)) => yield_now().await,
            Ok(None) => return Ok(true),
            Err(Error::Damaged { .. }) => return Ok(false),
            Err(error) => return Err(error),
        }
    }
}

/// Checks that each leg has the newest data. Only this can tell on a device that holds no metadata.
pub async fn compare_data<D: Device>(members: &[Member<D>], index: &Index) -> Result<(), OpenError> {
    for (device, member) in members.iter().enumerate().filter(|(_, member)| !member.legs.is_empty()) {
        let newest = newest_on(index, device).await.into_iter();
        let tails = newest
            .flat_map(|content| last_tails_on(content, device))
            .take(PIECES_CHECKED_MAX);
        let views = member
            .legs
            .iter()
            .map(|leg| disks_with_leg(members, device, leg).map(Rc::new));
        let views = views.collect::<Result<Vec<_>, _>>()?;
        let compare = async {
            for (piece, tail) in tails {
                let mut are_whole = Vec::new();
                for disks in &views {
                    are_whole.push(is_intact(disks, piece, tail.clone()).await?);
                }
                verdict(member, &are_whole)?;
            }
            Ok::<_, OpenError>(())
        };
        let outcome = compare.await;
        // A reader that has met damage leaves its reads ahead behind.
        join_all(views.iter().map(|disks| disks.close())).await;
        outcome?;
    }
    Ok(())
}
