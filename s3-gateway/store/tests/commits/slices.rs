//! No change holds up its thread, however large it is. A turn's work is counted in calls to the allocator: each entry
//! or part that is made or freed takes at least one.

use kantele_store::Change;
use kantele_store::limits::PARTS_MAX;

use crate::rig::{Rig, take_busiest_turn};

const PARTS: usize = PARTS_MAX as usize;
/// A fifth of what the parts of one upload would take in a single turn.
const CALLS_PER_TURN_MAX: usize = 2000;

/// Does some work, and checks every turn of it.
#[track_caller]
fn in_slices<T>(work: impl FnOnce() -> T) -> T {
    take_busiest_turn();
    let result = work();
    let calls = take_busiest_turn();
    assert!((1..CALLS_PER_TURN_MAX).contains(&calls), "a turn made {calls} calls");
    result
}

#[test]
fn a_bucket_full_of_parts_is_deleted_in_slices_and_all_at_once() {
    let rig = Rig::new(160);
    let uploads = ["a", "b", "c"].map(|key| rig.upload(key, PARTS, 1));
    rig.checkpoint();

    let change = Change::delete_bucket(&rig.bucket());
    let deletion = rig.start(async |store| store.commit_one(change).await);
    in_slices(|| {
        rig.turn_until(|| {
            // Readers see the bucket with all its parts, or nothing.
            let snapshot = rig.store.snapshot();
            for upload in &uploads {
                for number in [1, PARTS_MAX] {
                    let first = snapshot.parts(upload, number).next();
                    let has_part = first.is_some_and(|part| part.number() == number);
                    assert_eq!(has_part, snapshot.bucket("bucket").is_some());
                }
            }
            deletion.is_finished()
        });
    });
    rig.finish(deletion).unwrap();
    let status = rig.store.status();
    assert_eq!(status.index_memory_bytes, 0);
    in_slices(|| rig.turn_until(|| status.capacity_bytes - rig.store.status().free_bytes < 1 << 20));

    // The mount loads the parts from the checkpoint, and then replays their removal.
    let rig = in_slices(|| rig.reopen());
    assert_eq!(rig.store.status().index_memory_bytes, 0);
}

#[test]
fn an_upload_of_ten_thousand_parts_is_aborted_in_slices() {
    let rig = Rig::new(64);
    let free_bytes = rig.store.status().free_bytes;
    let upload = rig.upload("key", PARTS, 1);
    rig.checkpoint();
    in_slices(|| {
        rig.commit_one(Change::abort_upload(&upload)).unwrap();
        rig.turn_until(|| rig.store.status().free_bytes == free_bytes);
    });
}

#[test]
fn commits_go_on_while_a_large_removal_is_freed_and_are_freed_in_slices_too() {
    let rig = Rig::new(128);
    let free_bytes = rig.store.status().free_bytes;
    let large = rig.upload("large", PARTS, 1);
    let small = rig.upload("small", PARTS / 4, 1);
    rig.checkpoint();
    in_slices(|| {
        rig.commit_one(Change::abort_upload(&large)).unwrap();
        rig.commit_one(Change::abort_upload(&small)).unwrap();
        let held_bytes = free_bytes - rig.store.status().free_bytes;
        assert!(held_bytes > PARTS as u64 / 4 * 4096, "the commits waited");
        rig.turn_until(|| rig.store.status().free_bytes == free_bytes);
    });
}

#[test]
fn the_space_of_many_parts_can_be_had_as_soon_as_their_abort_returns() {
    let rig = Rig::new(64);
    let upload = rig.upload("key", PARTS, 1);
    rig.checkpoint();
    let local = rig.local.clone();
    rig.run(async move |store| {
        store.abort_upload(&upload).await.unwrap();
        local.writer(40 << 20).await.unwrap();
    });
}

#[test]
fn an_object_of_ten_thousand_parts_is_completed_loaded_and_removed_in_slices() {
    for is_overwritten in [false, true] {
        let rig = Rig::new(64);
        let free_bytes = rig.store.status().free_bytes;
        let upload = rig.upload("key", PARTS, 1);
        rig.checkpoint();
        in_slices(|| rig.complete(&upload)).unwrap();

        let from_log = in_slices(|| rig.reopen());
        in_slices(|| from_log.checkpoint());
        let rig = in_slices(|| from_log.reopen());
        assert_eq!(rig.object("key").unwrap().content.part_count(), PARTS);

        let change = if is_overwritten {
            rig.put("key", b"")
        } else {
            Change::delete_object(&rig.bucket(), "key", None)
        };
        in_slices(|| {
            rig.commit_one(change).unwrap();
            rig.turn_until(|| rig.store.status().free_bytes == free_bytes);
        });
        let rig = in_slices(|| rig.reopen());
        assert_eq!(rig.store.status().free_bytes, free_bytes);
    }
}

#[test]
fn a_reader_that_is_the_last_to_hold_a_large_object_does_not_free_it_at_once() {
    let rig = Rig::new(64);
    let free_bytes = rig.store.status().free_bytes;
    rig.complete(&rig.upload("key", PARTS, 1)).unwrap();
    rig.checkpoint();
    let object = rig.object("key").unwrap();
    rig.commit_one(Change::delete_object(&rig.bucket(), "key", None))
        .unwrap();
    in_slices(|| {
        rig.run(async |_| drop(object));
        rig.turn_until(|| rig.store.status().free_bytes == free_bytes);
    });
}

#[test]
fn the_space_of_a_large_object_can_be_had_as_soon_as_its_delete_returns() {
    let rig = Rig::new(64);
    rig.complete(&rig.upload("key", PARTS, 1)).unwrap();
    rig.checkpoint();
    let bucket = rig.bucket();
    let local = rig.local.clone();
    rig.run(async move |store| {
        let wanted_bytes = 40 << 20;
        assert!(store.status().free_bytes < wanted_bytes);
        store.delete_object(&bucket, "key", None).await.unwrap();
        local.writer(wanted_bytes).await.unwrap();
    });
}

#[test]
fn many_objects_are_opened_and_closed_in_slices() {
    let rig = Rig::new(64);
    // The keys arrive in no order, and the last of them stay in the log.
    let key = |number: u64| format!("{:x}", number.wrapping_mul(0x9e37_79b9_7f4a_7c15));
    rig.commit_all((0..30_000).map(|number| rig.put(&key(number), b"")));
    rig.checkpoint();
    rig.commit_all((25_000..40_000).map(|number| rig.put(&key(number), b"again")));
    let rig = in_slices(|| rig.reopen());
    assert_eq!(rig.store.status().objects, 40_000);
}
