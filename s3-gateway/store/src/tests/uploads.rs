//! How an upload takes its space: as its bytes arrive, in few extents, and never beyond what the store has.

use std::sync::Arc;

use kantele_runtime::to_usize;

use super::*;
use crate::commit::IndexLimits;
use crate::format::{Extent, PlainBlob, Record, blob};
use crate::index::Index;
use crate::limits::{CHUNK_BYTES, PART_BYTES_MAX};
use crate::slice::Slice;
use crate::space::{AHEAD_BLOCKS_MAX, Allocation, Blob, Claims, Shortage, Space};
use crate::{Content, Writer};

/// The blocks that one I/O buffer of the gateway holds.
const BUFFER_BLOCKS: u32 = 64;

fn announce(rig: &Rig, bytes: u64) -> Writer<Disk> {
    block_on(rig.local.writer(bytes)).unwrap()
}

fn send(rig: &Rig, writer: &mut Writer<Disk>, bytes: &[u8]) -> Result<(), Error> {
    block_on(data::append(&rig.local, writer, bytes))
}

fn finish(writer: Writer<Disk>) -> Content {
    block_on(writer.finish()).unwrap()
}

/// The accounts of a store with this many empty devices, each of so many blocks.
fn empty_space(devices: usize, blocks: u64) -> Arc<Space> {
    let space = Arc::new(Space::default());
    for _ in 0..devices {
        space.add_device(0..blocks, true);
    }
    space.start_accounting(&Claims::default());
    space
}

fn allocate_at_once(space: &Arc<Space>, blocks: u32) -> Result<Allocation, Shortage> {
    let mut allocation = Allocation::empty(space.clone());
    allocation.grow(blocks, blocks)?;
    Ok(allocation)
}

#[test]
fn thousands_of_uploads_that_send_nothing_hold_nothing() {
    let rig = Rig::new(&[disk("a", 16 * MIB)]);
    let empty = rig.free_bytes();
    let sizes = [1, 65_536, MIB, 12 * MIB].into_iter().cycle();
    let _idle: Vec<_> = sizes.take(4000).map(|bytes| announce(&rig, bytes)).collect();
    assert_eq!(rig.free_bytes(), empty);
    rig.put("key", &pattern(1, 12 << 20)).unwrap();
}

#[test]
fn an_upload_that_cannot_fit_is_refused_before_its_first_byte() {
    let rig = Rig::new(&[disk("a", 4 * MIB)]);
    // One block goes to the table of checksums.
    let most = rig.free_bytes() - BLOCK_BYTES as u64;
    assert_eq!(block_on(rig.local.writer(most + 1)).err(), Some(Error::Full));
    rig.put("key", &pattern(1, to_usize(most))).unwrap();
}

#[test]
fn an_upload_holds_at_most_twice_what_it_has_sent_and_never_far_more() {
    let rig = Rig::new(&[disk("a", 6 << 30)]);
    let empty = rig.free_bytes();
    let ahead_max = u64::from(AHEAD_BLOCKS_MAX) * BLOCK_BYTES as u64;
    let mut writer = announce(&rig, PART_BYTES_MAX);
    let mut sent = 0;
    while sent < 3 * ahead_max {
        send(&rig, &mut writer, &[0; CHUNK_BYTES]).unwrap();
        sent += CHUNK_BYTES as u64;
        let held = empty - rig.free_bytes();
        assert!((sent..=sent + sent.min(ahead_max)).contains(&held), "{held} for {sent}");
    }
    drop(writer);
    assert_eq!(rig.free_bytes(), empty);
}

#[test]
fn an_upload_whose_room_another_has_taken_fails_as_full_and_gives_its_space_back() {
    let rig = Rig::new(&[disk("a", 8 * MIB)]);
    let empty = rig.free_bytes();
    let bytes = pattern(1, 5 << 20);
    let mut slow = announce(&rig, bytes.len() as u64);
    let (start, rest) = bytes.split_at(1 << 20);
    send(&rig, &mut slow, start).unwrap();

    rig.put("fast", &bytes).unwrap();
    assert_eq!(send(&rig, &mut slow, rest), Err(Error::Full));
    drop(slow);
    assert!(rig.get("fast").unwrap() == bytes);
    rig.delete("fast");
    assert_eq!(rig.free_bytes(), empty);
}

#[test]
fn an_upload_waits_midway_for_the_checkpoint_that_makes_room() {
    let rig = Rig::create(&[disk("a", 16 * MIB)], |options| options.log_blocks = Some(2048));
    let bytes = pattern(1, 7 << 20);
    let (start, rest) = bytes.split_at(CHUNK_BYTES);
    let mut writer = announce(&rig, bytes.len() as u64);
    send(&rig, &mut writer, start).unwrap();

    // This leaves a large checkpoint on the disk, and room for its like is kept until a smaller one has replaced it.
    let description = Description {
        time_ms: 0,
        attributes: &vec![0; 500_000],
    };
    for key in ["x", "y"] {
        rig.put(key, b"").unwrap();
        block_on(rig.store.describe_object(&rig.object(key).unwrap(), description)).unwrap();
    }
    rig.checkpoint();
    rig.delete("x");
    rig.delete("y");
    scheduler::run_until_idle();

    let superblock_writes = || total(&rig.disks, |state| state.superblock_writes);
    let before = superblock_writes();
    send(&rig, &mut writer, rest).unwrap();
    assert!(superblock_writes() > before, "no checkpoint was needed");
    rig.commit("key", finish(writer)).unwrap();
    assert!(rig.reopen().get("key").unwrap() == bytes);
}

#[test]
fn an_upload_waits_midway_for_room_that_is_being_unmapped() {
    let rig = Rig::new(&[disk("a", 4 * MIB)]);
    let bytes = pattern(1, 3 << 20);
    let (start, rest) = bytes.split_at(CHUNK_BYTES);
    let mut writer = announce(&rig, bytes.len() as u64);
    send(&rig, &mut writer, start).unwrap();
    rig.put("freed", &bytes).unwrap();
    rig.delete("freed");
    scheduler::run_until_idle();

    // The batch takes its extents at its first poll, and is then left to the device.
    rig.local.begin_unmap_round();
    rig.local.begin_unmap_round();
    rig.disks[0].hang_writes();
    let local = rig.local.clone();
    let batch = scheduler::spawn(async move { local.unmap_batch().await });
    scheduler::run_until_idle();

    let local = rig.local.clone();
    let rest = rest.to_vec();
    let upload = scheduler::spawn(async move {
        data::append(&local, &mut writer, &rest).await?;
        writer.finish().await
    });
    scheduler::run_until_idle();
    assert!(upload.borrow().is_none());

    rig.disks[0].resume_writes();
    scheduler::run_until_idle();
    assert_eq!(batch.take(), Some(Ok(true)));
    rig.commit("key", upload.take().unwrap().unwrap()).unwrap();
    assert!(rig.get("key").unwrap() == bytes);
}

#[test]
fn an_upload_on_its_own_lies_in_one_extent_even_past_holes_that_its_first_steps_would_fit() {
    let rig = Rig::new(&[disk("a", 32 * MIB)]);
    for key in ["hole", "wall"] {
        rig.put(key, &pattern(1, 1 << 20)).unwrap();
    }
    rig.delete("hole");
    rig.put("key", &pattern(2, 20 << 20)).unwrap();
    assert_eq!(rig.content("key").blob().layout.extents().count(), 1);
}

#[test]
fn uploads_side_by_side_each_lie_in_one_extent_even_among_small_ones() {
    let space = empty_space(1, 1 << 20);
    let sizes = [256, 2049, 300, 2049].repeat(16);
    let mut uploads: Vec<_> = sizes.iter().map(|_| Allocation::empty(space.clone())).collect();
    let mut small = Vec::new();
    for step in 1..=2049_u32.div_ceil(BUFFER_BLOCKS) {
        for (upload, &blocks) in uploads.iter_mut().zip(&sizes) {
            let arrived = blocks.min(step * BUFFER_BLOCKS);
            if upload.blocks() < arrived {
                upload.grow(arrived, blocks).unwrap();
                small.push(allocate_at_once(&space, 1).unwrap());
            }
        }
    }
    for upload in uploads {
        assert_eq!(upload.layout().extents().len(), 1);
    }
}

#[test]
fn what_an_upload_has_only_announced_is_there_for_others() {
    let space = empty_space(1, 1000);
    let mut slow = Allocation::empty(space.clone());
    slow.grow(1, 900).unwrap();
    assert_eq!(allocate_at_once(&space, 900).unwrap().layout().extents().len(), 1);

    // An upload that has given up is no longer expected to grow.
    drop(slow);
    let _first = allocate_at_once(&space, 2).unwrap();
    assert_eq!(
        allocate_at_once(&space, 1).unwrap().layout().address(0),
        Address::new(0, 2)
    );
}

#[test]
fn the_largest_uploads_side_by_side_stay_in_few_extents_and_use_every_device() {
    const UPLOADS: usize = 8;
    let blocks = blob::blocks(PART_BYTES_MAX);
    for (devices, extents_max) in [(1, 330), (2, 590), (3, 590)] {
        let space = empty_space(devices, 2 * UPLOADS as u64 * u64::from(blocks));
        let mut uploads: Vec<_> = (0..UPLOADS).map(|_| Allocation::empty(space.clone())).collect();
        for arrived in (BUFFER_BLOCKS..blocks).step_by(BUFFER_BLOCKS as usize).chain([blocks]) {
            for upload in uploads.iter_mut().filter(|upload| upload.blocks() < arrived) {
                upload.grow(arrived, blocks).unwrap();
            }
        }

        for upload in uploads {
            assert_eq!(upload.blocks(), blocks);
            assert!(
                upload.layout().extents().len() <= extents_max,
                "{}",
                upload.layout().extents().len()
            );
            let mut blocks_by_device = vec![0; devices];
            for extent in upload.layout().extents() {
                blocks_by_device[extent.start.device()] += extent.blocks as usize;
            }
            let nearly_even = blocks as usize / devices * 95 / 100;
            assert!(blocks_by_device.iter().all(|&own| own > nearly_even));
        }
    }
}

#[test]
fn deletes_that_are_not_durable_yet_give_data_no_room_that_a_checkpoint_needs() {
    let space = Arc::new(Space::default());
    space.add_device(0..1000, true);
    space.start_accounting(&Claims {
        index_bytes: 400 * BLOCK_BYTES as u64,
        ..Claims::default()
    });
    // A group that has deleted most of the index goes on with a small put.
    space.grow_index(100).unwrap();
    assert_eq!(
        allocate_at_once(&space, 700).err(),
        Some(Shortage::Lasting(Error::Full))
    );
}

#[test]
fn a_content_takes_the_same_ram_whether_it_was_written_or_loaded() {
    let bytes = 9 * 64 * MIB;
    let space = empty_space(2, 1 << 20);
    let allocation = allocate_at_once(&space, blob::blocks(bytes)).unwrap();
    let plain = PlainBlob {
        bytes,
        extents: allocation.layout().extents().collect(),
        map: None,
        checksums: smallvec::smallvec![0; 9],
    };
    assert!(!plain.extents.len().is_power_of_two());
    let loaded = Content::of_record(plain, &Arc::default());

    let mut checksums = smallvec::SmallVec::with_capacity(16);
    checksums.extend([0; 9]);
    let written = Content::from(Blob {
        bytes,
        allocation,
        checksums,
    });
    assert_eq!(written.memory_bytes(), loaded.memory_bytes());
}

#[test]
fn a_full_index_takes_an_overwrite_that_is_larger_only_by_its_extents() {
    let rig = Rig::new(&[disk("a", 8 * MIB), disk("b", 8 * MIB)]);
    let bytes = 2 << 20;
    let whole = Content::of_record(
        PlainBlob {
            bytes,
            extents: smallvec::smallvec![Extent {
                start: Address::new(0, 0),
                blocks: blob::blocks(bytes),
            }],
            map: None,
            checksums: smallvec::smallvec![0],
        },
        &Arc::default(),
    );
    rig.put("key", &pattern(1, to_usize(bytes))).unwrap();
    let striped = rig.object("key").unwrap();
    assert!(striped.content.memory_bytes() > whole.memory_bytes());

    let mut index = Index::default();
    let put = |content| Record::Put(striped.entry.head(), content);
    block_on(index.apply(put(whole), &mut Slice::default(), None)).unwrap();
    let limits = IndexLimits::new(u64::MAX, index.memory_bytes(), &index);
    limits.admit(&index, &[put(striped.content.clone())]).unwrap();
}
