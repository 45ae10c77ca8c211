//! What each thread keeps for itself: its stock of free blocks, and its copy of the index.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::rig::{MIB, PLAIN, Rig, disk};
use crate::Store;
use crate::format::{BLOCK_BYTES, Extent};
use crate::simulator::data;
use crate::simulator::disk::Disk;
use crate::simulator::scheduler::block_on;
use crate::space::{Allocation, Blocks, Claims, Evictable, REFILL_BLOCKS, Shortage, Space, Urgency};

const DEVICE_BLOCKS: u64 = 1000;

fn empty_space(devices: usize) -> Arc<Space> {
    let space = Arc::new(Space::default());
    for _ in 0..devices {
        space.add_device(0..DEVICE_BLOCKS, true);
    }
    space.start_accounting(&Claims::default());
    space
}

fn upload(space: &Arc<Space>, blocks: u32) -> Result<Allocation, Shortage> {
    space.require_room(blocks)?;
    let mut allocation = Allocation::empty(space.clone());
    allocation.grow(blocks, blocks)?;
    Ok(allocation)
}

fn first_extent(allocation: &Allocation) -> Extent {
    allocation.layout().extents().next().unwrap()
}

/// Two spaces that hold the same uploads of one block. In the first, each of those has left a stock behind.
fn with_and_without_stocks() -> ([Arc<Space>; 2], Vec<Allocation>) {
    let spaces = [empty_space(1), empty_space(1)];
    let mut uploads = Vec::new();
    for _ in 0..10 {
        uploads.push(upload(&spaces[0].for_thread(), 1).unwrap());
        uploads.push(upload(&spaces[1], 1).unwrap());
    }
    (spaces, uploads)
}

#[test]
fn small_uploads_take_the_lock_only_to_refill_and_go_round_the_devices() {
    let space = empty_space(2).for_thread();
    let _first = upload(&space, 1).unwrap();
    let locks_before = Space::locks_on_this_thread();
    let uploads: Vec<_> = (1..REFILL_BLOCKS).map(|_| upload(&space, 1).unwrap()).collect();
    assert_eq!(Space::locks_on_this_thread(), locks_before);

    let devices = uploads.iter().map(|upload| first_extent(upload).start.device());
    assert!(devices.eq((1..REFILL_BLOCKS as usize).map(|number| number % 2)));
}

#[test]
fn stocks_count_as_free_and_give_way_to_whatever_fits() {
    let ([stocked, plain], _uploads) = with_and_without_stocks();
    assert_eq!(stocked.blocks(), plain.blocks());
    let free: u32 = stocked.blocks().1.try_into().unwrap();
    assert!(upload(&stocked.for_thread(), free).is_ok());

    let ([stocked, plain], _uploads) = with_and_without_stocks();
    let index_bytes = 485 * BLOCK_BYTES as u64;
    assert_eq!(plain.grow_index(index_bytes), Ok(()));
    assert_eq!(stocked.grow_index(index_bytes), Ok(()));

    let ([stocked, plain], _uploads) = with_and_without_stocks();
    let spill_bytes = 970 * BLOCK_BYTES as u64;
    let reserved = plain.reserve_spill(spill_bytes);
    assert!(reserved.is_some());
    assert_eq!(stocked.reserve_spill(spill_bytes), reserved);
}

#[test]
fn stocks_make_caches_give_up_nothing_more() {
    let ([stocked, plain], _uploads) = with_and_without_stocks();
    let mut cached = Vec::new();
    for space in [&stocked, &plain] {
        // That leaves the stocks alone, and beside them less than the headroom.
        cached.push(upload(space, 880).unwrap());
        space.set_evictable(Evictable {
            data: Blocks(880),
            index: Blocks(0),
        });
    }
    assert_eq!(stocked.lacking_headroom_bytes(), plain.lacking_headroom_bytes());
}

#[test]
fn uploads_of_any_size_from_several_threads_fill_a_space_to_its_last_block() {
    for seed in 0..20 {
        fastrand::seed(seed);
        let space = empty_space(2);
        let threads = [(); 3].map(|()| space.for_thread());
        let mut uploads = Vec::new();
        let mut free = space.blocks().1;
        while free > 0 {
            let blocks = fastrand::u32(1..7);
            let outcome = upload(&threads[fastrand::usize(..3)], blocks);
            assert_eq!(outcome.is_ok(), u64::from(blocks) <= free, "seed {seed}");
            if let Ok(allocation) = outcome {
                free -= u64::from(blocks);
                uploads.push(allocation);
            }
            if !uploads.is_empty() && fastrand::u8(..4) == 0 {
                free += u64::from(uploads.swap_remove(fastrand::usize(..uploads.len())).blocks());
            }
            assert_eq!(space.blocks().1, free);
        }
    }
}

#[test]
fn freed_blocks_are_unmapped_though_a_stock_has_taken_them_and_unused_ones_are_not() {
    let space = empty_space(1);
    let thread = space.for_thread();
    let _kept = upload(&thread, 1).unwrap();
    assert!(space.is_trimmed());

    drop(upload(&space, 100).unwrap());
    let _kept_too = upload(&thread, 1).unwrap();
    space.begin_unmap_round();
    space.begin_unmap_round();
    let extents = space.begin_unmap(u64::MAX, Urgency::Routine);
    assert_eq!(extents.iter().map(|extent| extent.blocks).sum::<u32>(), 99);
}

#[test]
fn a_device_that_is_added_takes_small_uploads_at_once() {
    let space = empty_space(1).for_thread();
    let _first = upload(&space, 1).unwrap();
    space.add_device(0..DEVICE_BLOCKS, true);
    let uploads = [(); 2].map(|()| upload(&space, 1).unwrap());
    assert!(uploads.iter().any(|upload| first_extent(upload).start.device() == 1));
}

#[test]
fn an_idle_thread_pins_nothing_and_then_sees_what_was_acknowledged() {
    let rig = Rig::new(&[disk("a", 4 * MIB)]);
    let idle = data::local(&rig.store, 1, 1);
    let empty = rig.free_bytes();
    rig.put("key", &[1; 100_000]).unwrap();
    assert!(idle.store().snapshot().object(&rig.bucket(), "key").is_some());
    rig.delete("key");
    assert_eq!(rig.store.status().free_bytes, empty);
    assert!(idle.store().snapshot().object(&rig.bucket(), "key").is_none());
}

#[test]
fn a_lookup_counts_no_reference_to_a_bucket_or_its_settings() {
    let rig = Rig::new(&[disk("a", 4 * MIB)]);
    rig.configure(MIB, false);
    let look_up = || {
        let snapshot = rig.local.store().snapshot();
        let bucket = snapshot.bucket("bucket").unwrap();
        let settings = snapshot.settings(&bucket);
        let counts = [bucket.entry.count(), settings.entry.as_ref().unwrap().count()];
        (counts, bucket, settings, snapshot)
    };
    let first = look_up();
    assert_eq!(look_up().0, first.0);
}

#[test]
fn no_thread_reads_an_index_that_is_older_than_one_that_was_seen_or_acknowledged() {
    const COMMITS: u64 = 2000;
    let rig = Rig::new(&[disk("a", 16 * MIB)]);
    let store = &rig.store;
    let newest_known = AtomicU64::new(0);
    std::thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| read_until(store, &newest_known, COMMITS));
        }
        for number in 1..=COMMITS {
            let content = block_on(data::write(&rig.local, b"")).unwrap();
            block_on(
                rig.store
                    .put_object(&rig.bucket(), &number.to_string(), PLAIN, content, None),
            )
            .unwrap();
            newest_known.fetch_max(number, Ordering::SeqCst);
        }
    });
}

/// Counts the objects again and again, which must never be fewer than any thread has known of before.
fn read_until(store: &Store<Disk>, newest_known: &AtomicU64, objects: u64) {
    let local = data::local(store, 1, 1);
    loop {
        let known = newest_known.load(Ordering::SeqCst);
        let seen = local.store().snapshot().index().objects();
        assert!(seen >= known, "{seen} objects were seen after {known}");
        newest_known.fetch_max(seen, Ordering::SeqCst);
        if seen == objects || store.status().refusal.is_some() {
            return;
        }
        std::thread::yield_now();
    }
}
