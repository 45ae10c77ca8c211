//! The limit on the index's RAM.

use kantele_store::{Change, Description, Destination, Error};

use crate::allocator;
use crate::rig::{PLAIN, Rig};

/// About the most metadata that the gateway stores for an object.
const LONG_ATTRIBUTES: [u8; 13_000] = [1; 13_000];

/// Fills a new store, and checks what its status says about RAM against what the allocator has handed out.
#[track_caller]
fn check_estimate(fill: impl FnOnce(&Rig)) {
    check_estimate_within(103, fill);
}

#[track_caller]
fn check_estimate_within(percent_max: u64, fill: impl FnOnce(&Rig)) {
    let rig = Rig::new(128);
    let live_before = allocator::live_bytes();
    fill(&rig);
    // A running checkpoint would hold a copy of the index.
    rig.checkpoint();
    // The next commit lets go of the log's records, which the checkpoint has replaced.
    rig.commit_one(Change::delete_object(&rig.bucket(), "absent", None))
        .unwrap();
    let real_bytes = allocator::live_bytes().wrapping_sub(live_before) as u64;
    let estimate = rig.store.status().index_memory_bytes;
    let percent = 100 * real_bytes / estimate;
    assert!(
        (85..=percent_max).contains(&percent),
        "{real_bytes} bytes were counted as {estimate}"
    );

    assert_eq!(rig.reopen().store.status().index_memory_bytes, estimate);
}

#[test]
fn the_count_is_what_the_allocator_hands_out() {
    check_estimate(|rig| rig.commit_all((0..10_000).map(|number| rig.put(&format!("{number:040}"), &[1; 31]))));
    check_estimate(|rig| {
        let key = |number: u64| format!("{:x}", number.wrapping_mul(0x9e37_79b9_7f4a_7c15));
        rig.commit_all((0..10_000).map(|number| rig.put(&key(number), b"")));
    });
    check_estimate(|rig| rig.commit_all((0..500).map(|number| rig.put(&format!("{number:01024}"), &LONG_ATTRIBUTES))));
    check_estimate(|rig| rig.commit_all((0..2000).map(|number| rig.put(&number.to_string(), &vec![1; number]))));
    check_estimate(|rig| {
        rig.upload("open", 10_000, 1);
    });
    check_estimate(|rig| rig.complete(&rig.upload("joined", 10_000, 1)).unwrap());
}

/// The tree's branches must not keep entries that are gone.
#[test]
fn long_metadata_that_is_overwritten_or_deleted_leaves_nothing_behind() {
    let key = |number: usize| format!("{number:040}");
    check_estimate(|rig| {
        for first in (0..4000).step_by(200) {
            let numbers = first..first + 200;
            rig.commit_all(numbers.clone().map(|number| rig.put(&key(number), &LONG_ATTRIBUTES)));
            assert_eq!(rig.object(&key(first)).unwrap().attributes(), LONG_ATTRIBUTES);
            rig.commit_all(numbers.map(|number| rig.put(&key(number), b"")));
        }
    });
    // Deletes thin out the leaves, which takes a little more for each entry.
    check_estimate_within(110, |rig| {
        for round in 0..8 {
            let numbers = round * 800..(round + 1) * 800;
            let is_long = |number: &usize| number % 8 == round;
            rig.commit_all(numbers.clone().map(|number| {
                let attributes: &[u8] = if is_long(&number) { &LONG_ATTRIBUTES } else { b"" };
                rig.put(&key(number), attributes)
            }));
            let long = numbers.filter(is_long);
            rig.commit_all(long.map(|number| Change::delete_object(&rig.bucket(), &key(number), None)));
        }
    });
}

#[test]
fn empty_objects_with_long_metadata_stop_at_the_limit() {
    let limit_bytes = 2 << 20;
    let rig = Rig::open(Rig::new(64).close(), limit_bytes);
    let puts = (0..200).map(|number| rig.put(&format!("{number:01024}"), &LONG_ATTRIBUTES));
    let outcomes = rig.commit(puts.collect());

    let stored = outcomes.iter().take_while(|outcome| outcome.is_ok()).count();
    assert!((120..150).contains(&stored), "{stored} were stored");
    let refusal = Error::IndexFull { limit_bytes };
    assert!(
        outcomes[stored..]
            .iter()
            .all(|outcome| *outcome == Err(refusal.clone()))
    );
    assert!(refusal.to_string().contains("2 MiB") && refusal.to_string().contains("index_memory_mib"));
    assert!(rig.store.status().index_memory_bytes <= limit_bytes);

    rig.commit_one(Change::delete_object(&rig.bucket(), &format!("{:01024}", 0), None))
        .unwrap();
    rig.commit_one(rig.put("in its place", &LONG_ATTRIBUTES)).unwrap();
}

#[test]
fn a_store_beyond_its_limit_opens_and_takes_whatever_does_not_grow_it() {
    let rig = Rig::new(64);
    rig.commit_all(["a", "b", "c"].iter().map(|key| rig.put(key, &[1; 500])));
    let completed = rig.upload("completed", 2, 1);
    let aborted = rig.upload("aborted", 2, 1);
    let rig = Rig::open(rig.close(), 1);
    let describe = |key, attributes| {
        let description = Description { time_ms: 1, attributes };
        rig.commit_one(Change::describe_object(&rig.object(key).unwrap(), description).unwrap())
    };

    let refused = Err(Error::IndexFull { limit_bytes: 1 });
    assert_eq!(rig.commit_one(rig.put("new", b"")), refused);
    assert_eq!(rig.commit_one(rig.put("a", &[2; 1000])), refused);
    assert_eq!(describe("b", &[2; 1000]), refused);

    rig.commit_one(rig.put("a", &[2; 500])).unwrap();
    describe("b", b"shorter").unwrap();
    rig.commit_one(Change::delete_object(&rig.bucket(), "c", None)).unwrap();
    rig.complete(&completed).unwrap();
    rig.commit_one(Change::abort_upload(&aborted)).unwrap();
    assert_eq!(rig.reopen().store.status().objects, 3);
}

#[test]
fn a_new_key_that_cannot_fit_is_refused_before_its_data() {
    let rig = Rig::new(64);
    rig.commit_one(rig.put("old", b"")).unwrap();
    let upload = rig.upload("upload", 1, 1);
    let limit_bytes = rig.store.status().index_memory_bytes + 2000;
    let rig = Rig::open(rig.close(), limit_bytes);
    let bucket = rig.bucket();

    let refused = Err(Error::IndexFull { limit_bytes });
    assert_eq!(
        rig.store.require_index_room(&Destination::part(&upload, 2), 5000),
        refused
    );
    assert_eq!(
        rig.store.require_index_room(&Destination::part(&upload, 1), 5000),
        Ok(())
    );
    assert_eq!(
        rig.store.require_index_room(&Destination::object(&bucket, "new"), 5000),
        refused
    );
    assert_eq!(
        rig.store.require_index_room(&Destination::object(&bucket, "old"), 5000),
        Ok(())
    );

    // For an empty object, the early answer is that of its commit.
    for attribute_bytes in (0..2000).step_by(8) {
        let early = rig
            .store
            .require_index_room(&Destination::object(&bucket, "new"), attribute_bytes);
        assert_eq!(rig.commit_one(rig.put("new", &vec![1; attribute_bytes])), early);
        rig.commit_one(Change::delete_object(&bucket, "new", None)).unwrap();
    }
}

#[test]
fn a_full_index_takes_the_settings_of_buckets_until_its_slack_is_used_up() {
    let rig = Rig::new(64);
    let names = ["a", "b", "c", "d", "e", "f"];
    for name in names {
        rig.run(async move |store| store.create_bucket(name, PLAIN).await)
            .unwrap();
    }
    // The index is beyond the limit by more than the slack.
    rig.commit_all((0..300).map(|number| rig.put(&number.to_string(), &LONG_ATTRIBUTES)));
    let rig = Rig::open(rig.close(), 1);

    let outcomes = names.map(|name| {
        let bucket = rig.store.snapshot().bucket(name).unwrap();
        rig.commit_one(Change::describe_bucket(&bucket, &vec![1; 500_000]).unwrap())
    });
    assert_eq!(outcomes[0], Ok(()));
    assert_eq!(outcomes[5], Err(Error::IndexFull { limit_bytes: 1 }));
}
