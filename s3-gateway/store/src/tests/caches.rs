//! Quotas, and buckets that are caches.

use super::*;
use crate::{Change, Destination, Precondition, Use};

static OBJECT: [u8; 40_960] = [7; 40_960];
const OBJECT_BYTES: u64 = OBJECT.len() as u64;

/// A store whose bucket is a cache with room for so many objects, or with no quota for 0.
fn cache_of(objects: u64) -> Rig {
    let rig = Rig::new(&[disk("a", 8 * MIB)]);
    rig.configure(objects * OBJECT_BYTES, true);
    rig
}

fn put_numbered(rig: &Rig, numbers: std::ops::Range<u32>) {
    for number in numbers {
        rig.put(&format!("{number:04}"), &OBJECT).unwrap();
    }
}

fn keys(rig: &Rig) -> Vec<String> {
    let snapshot = rig.store.snapshot();
    snapshot
        .objects(&rig.bucket(), b"")
        .map(|object| object.key().into())
        .collect()
}

fn touch(rig: &Rig, key: &str, purpose: Use) -> bool {
    rig.store
        .use_object(&rig.store.snapshot(), &rig.bucket(), key, purpose)
        .is_some()
}

/// Puts objects into a further bucket until the store is full, and returns how many fitted.
fn fill_an_ordinary_bucket(rig: &Rig) -> usize {
    let bucket = block_on(rig.store.create_bucket("ordinary", PLAIN)).unwrap();
    let put = async |number: usize| {
        let content = data::write(&rig.local, &OBJECT).await?;
        rig.store
            .put_object(&bucket, &number.to_string(), PLAIN, content, None)
            .await
    };
    let stored = (0..).take_while(|&number| block_on(put(number)).is_ok()).count();
    assert_eq!(rig.store.snapshot().usage(&bucket).objects, stored as u64);
    stored
}

#[test]
fn a_quota_counts_objects_and_parts_and_takes_whatever_is_no_larger() {
    let rig = Rig::new(&[disk("a", 8 * MIB)]);
    rig.configure(1000, false);
    let upload = rig.start_upload("joined");
    rig.put_part(&upload, 1, &[1; 600]).unwrap();
    rig.put("key", &[1; 400]).unwrap();

    let refusal = Err(Error::QuotaExceeded {
        bytes: 1,
        used_bytes: 1000,
        quota_bytes: 1000,
    });
    assert_eq!(rig.put("other", &[1]), refusal);
    assert_eq!(rig.put("key", &[1; 401]), refusal);
    assert_eq!(rig.put_part(&upload, 2, &[1]), refusal);
    let early = block_on(rig.local.writer_for(&Destination::part(&upload, 1), 601));
    assert_eq!(early.map(drop), refusal);
    let endless = block_on(rig.local.writer_for(&Destination::part(&upload, 3), u64::MAX));
    assert!(matches!(endless.map(drop), Err(Error::QuotaExceeded { .. })));
    assert!(matches!(
        rig.copy("key", "copy"),
        Err(Error::QuotaExceeded { bytes: 400, .. })
    ));

    rig.configure(1, false);
    let rig = rig.reopen();
    rig.put("key", &[2; 400]).unwrap();
    rig.rename("key", "renamed").unwrap();
    rig.complete(&upload).unwrap();
    assert_eq!((rig.usage().objects, rig.usage().bytes), (2, 1000));
}

#[test]
fn a_change_does_not_evict_what_it_replaces_or_copies() {
    let rig = cache_of(3);
    put_numbered(&rig, 0..3);
    let larger = block_on(data::write(&rig.local, &OBJECT.repeat(2))).unwrap();
    let exists = Some(Precondition::Exists);
    block_on(rig.store.put_object(&rig.bucket(), "0000", PLAIN, larger, exists)).unwrap();
    assert_eq!(keys(&rig), ["0000", "0002"]);
    rig.copy("0002", "copy").unwrap();
    assert_eq!(keys(&rig), ["0002", "copy"]);
}

#[test]
fn copies_in_a_cache_do_not_count_as_room() {
    let rig = cache_of(0);
    put_numbered(&rig, 0..1);
    for number in 0..1000 {
        rig.copy("0000", &format!("copy {number}")).unwrap();
    }
    let status = rig.store.status();
    assert_eq!(status.objects, 1001);
    let records_bytes_max = 1001 * 200;
    assert!((OBJECT_BYTES..OBJECT_BYTES + records_bytes_max).contains(&status.evictable_bytes));
}

#[test]
fn a_cache_is_an_exact_lru_of_its_reads_and_writes() {
    let rig = cache_of(20);
    let mut by_age: Vec<String> = Vec::new();
    let (mut hits, mut misses) = (0, 0);
    for _ in 0..2000 {
        let key = fastrand::u32(..fastrand::u32(1..60)).to_string();
        let position = by_age.iter().position(|other| *other == key);
        assert_eq!(touch(&rig, &key, Use::Load), position.is_some());
        if let Some(position) = position {
            hits += 1;
            by_age.remove(position);
        } else {
            misses += 1;
            rig.put(&key, &OBJECT).unwrap();
        }
        by_age.push(key);
        by_age.drain(..by_age.len().saturating_sub(20));
    }
    let counts = rig.usage().cache.unwrap();
    assert_eq!(
        (counts.hits, counts.misses, counts.evictions),
        (hits, misses, misses - 20)
    );
}

#[test]
fn a_lookup_shields_its_object_for_a_few_ticks_or_until_it_is_loaded() {
    let rig = cache_of(4);
    put_numbered(&rig, 0..4);
    assert!(touch(&rig, "0000", Use::Lookup) && touch(&rig, "0001", Use::Lookup));
    for _ in 0..3 {
        rig.store.tick();
    }
    put_numbered(&rig, 4..20);
    assert_eq!(keys(&rig), ["0000", "0001", "0018", "0019"]);

    assert!(touch(&rig, "0001", Use::Load));
    put_numbered(&rig, 20..24);
    assert_eq!(keys(&rig), ["0000", "0021", "0022", "0023"]);
    rig.store.tick();
    put_numbered(&rig, 24..28);
    assert_eq!(keys(&rig), ["0024", "0025", "0026", "0027"]);

    // A shield does not make the cache refuse.
    keys(&rig).iter().for_each(|key| assert!(touch(&rig, key, Use::Lookup)));
    put_numbered(&rig, 28..29);
    assert_eq!(keys(&rig), ["0025", "0026", "0027", "0028"]);
}

#[test]
fn a_reader_and_a_keep_hold_on_to_their_objects() {
    let rig = cache_of(2);
    rig.put("kept", &pattern(1, OBJECT.len())).unwrap();
    rig.put("read", &pattern(2, OBJECT.len())).unwrap();
    let keep = rig.store.keep(&rig.object("kept").unwrap());
    let reader = rig.local.reader(rig.content("read"), 0..OBJECT_BYTES);
    put_numbered(&rig, 0..400);
    assert_eq!(keys(&rig), ["0399", "kept"]);
    assert!(block_on(data::drain(reader)).unwrap() == pattern(2, OBJECT.len()));

    drop(keep);
    (0..8).for_each(|_| rig.store.tick());
    put_numbered(&rig, 400..402);
    assert_eq!(keys(&rig), ["0400", "0401"]);
}

#[test]
fn a_cache_fills_the_spare_room_is_warm_after_a_crash_and_gives_all_of_it_back() {
    let fitting = fill_an_ordinary_bucket(&cache_of(0));
    let rig = cache_of(0);
    put_numbered(&rig, 0..2000);
    let cached = keys(&rig);
    // The rest is headroom, and the spills of a log that is tiny.
    assert!(cached.len() > fitting * 8 / 10, "{} of {fitting}", cached.len());
    assert_eq!(cached[0], format!("{:04}", 2000 - cached.len()));

    let rig = rig.cut_power();
    assert_eq!(keys(&rig), cached);
    // What cannot fit evicts nothing.
    assert_eq!(block_on(rig.local.writer(9 * MIB)).err(), Some(Error::Full));
    drop(block_on(rig.local.writer(7 * MIB)).unwrap());
    assert_eq!(keys(&rig), cached);

    assert_eq!(fill_an_ordinary_bucket(&rig), fitting);
    assert!(keys(&rig).is_empty());
}

#[test]
fn the_oldest_object_of_all_caches_goes_first() {
    let rig = cache_of(0);
    put_numbered(&rig, 0..10);
    let other = block_on(rig.store.create_bucket("other", PLAIN)).unwrap();
    let settings = rig.store.snapshot().settings(&rig.bucket());
    block_on(
        rig.store
            .configure_bucket(&other, &Default::default(), settings.fields()),
    )
    .unwrap();
    for number in 0..600 {
        assert!(touch(&rig, "0003", Use::Load));
        let content = block_on(data::write(&rig.local, &OBJECT)).unwrap();
        block_on(rig.store.put_object(&other, &number.to_string(), PLAIN, content, None)).unwrap();
    }
    assert_eq!(keys(&rig), ["0003"]);
}

#[test]
fn a_cache_gives_way_in_the_index_too() {
    let rig = Rig::create(&[disk("a", 8 * MIB)], |options| options.entries_max = 20);
    rig.configure(0, true);
    put_numbered(&rig, 0..100);
    assert_eq!(rig.usage().objects, 18);
    assert_eq!(rig.store.status().index_percent, 10);
    assert_eq!(fill_an_ordinary_bucket(&rig), 17);
}

#[test]
fn a_lower_quota_takes_effect_without_a_write_and_an_ordinary_bucket_loses_nothing() {
    let rig = cache_of(50);
    put_numbered(&rig, 0..50);
    rig.configure(10 * OBJECT_BYTES, true);
    scheduler::run_until_idle();
    assert_eq!(rig.usage().objects, 10);

    rig.configure(OBJECT_BYTES, false);
    assert!(fill_an_ordinary_bucket(&rig) > 100);
    assert_eq!(rig.usage().objects, 10);
}

#[test]
fn a_large_object_evicts_many_and_one_beyond_the_quota_evicts_none() {
    let rig = cache_of(50);
    put_numbered(&rig, 0..50);
    let quota_bytes = 50 * OBJECT_BYTES;
    let refusal = Error::LargerThanCache {
        bytes: quota_bytes + 1,
        quota_bytes,
    };
    assert_eq!(rig.put("large", &vec![1; 50 * OBJECT.len() + 1]), Err(refusal));
    assert_eq!(rig.usage().objects, 50);
    rig.put("large", &vec![1; 49 * OBJECT.len()]).unwrap();
    assert_eq!(keys(&rig), ["0049", "large"]);
}

#[test]
fn a_write_for_which_there_is_no_room_at_all_leaves_no_older_version_behind() {
    let rig = cache_of(0);
    rig.put("key", b"old").unwrap();
    let bucket = rig.bucket();
    let mut writer = block_on(rig.local.writer_for(&Destination::object(&bucket, "key"), 9 * MIB)).unwrap();
    block_on(data::append(&rig.local, &mut writer, &vec![1; 9 << 20])).unwrap();
    assert_eq!(block_on(writer.finish()).err(), Some(Error::Full));

    let arrive = |precondition| {
        block_on(
            rig.store
                .commit_one(Change::evict_on_arrival(&bucket, "key", precondition)),
        )
    };
    assert!(matches!(
        arrive(Some(!Precondition::Exists)),
        Err(Error::ConditionFailed { .. })
    ));
    arrive(None).unwrap();
    assert!(keys(&rig).is_empty());

    rig.configure(0, false);
    rig.put("key", b"lasting").unwrap();
    assert_eq!(arrive(None), Err(Error::Full));
    assert_eq!(keys(&rig), ["key"]);
}

#[test]
fn a_damaged_object_is_evicted_from_a_cache_alone() {
    let rig = Rig::new(&[disk("a", 8 * MIB)]);
    rig.put("key", &OBJECT).unwrap();
    flip(&rig.disks, rig.address("key", 0), 0);
    let read = || {
        block_on(data::drain(
            rig.local.object_reader(rig.object("key").unwrap(), 0..OBJECT_BYTES),
        ))
    };
    assert!(matches!(read(), Err(Error::Damaged { .. })));
    rig.configure(0, true);
    assert!(matches!(read(), Err(Error::EvictedAsDamaged(_))));
    assert!(keys(&rig).is_empty());
}

#[test]
fn an_expiry_is_refused_once_the_settings_have_changed_and_settings_go_with_their_bucket() {
    let rig = cache_of(5);
    rig.put("key", b"data").unwrap();
    let settings = rig.store.snapshot().settings(&rig.bucket());
    rig.configure(0, true);
    let expiry = Change::expire_object(&rig.object("key").unwrap(), &settings);
    assert_eq!(block_on(rig.store.commit_one(expiry)), Err(Error::Changed));

    rig.delete("key");
    block_on(rig.store.delete_bucket(&rig.bucket())).unwrap();
    assert_eq!(rig.reopen().store.status().index_memory_bytes, 0);
}
