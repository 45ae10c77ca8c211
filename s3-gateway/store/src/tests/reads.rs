//! What a read holds, what it costs, and what it does not wait for.

use kantele_runtime::to_usize;

use super::*;
use crate::limits::PARTS_MAX;
use crate::simulator::allocator::allocations;

#[test]
fn a_reader_keeps_its_version_while_the_store_fills_up_behind_it() {
    let rig = Rig::new(&[disk("a", 2 * MIB)]);
    rig.put("key", &pattern(1, 300_000)).unwrap();
    let reader = rig.local.reader(rig.content("key"), 0..300_000);
    rig.put("key", &pattern(2, 300_000)).unwrap();
    rig.delete("key");
    let stored = rig.fill(|number| number.to_string(), &[9; 4096]);
    assert!(stored > 200);

    assert!(block_on(data::drain(reader)).unwrap() == pattern(1, 300_000));
    rig.put("in its place", &pattern(3, 290_000)).unwrap();
}

#[test]
fn a_deep_reader_keeps_the_device_busy_across_parts_and_their_tables() {
    const DEPTH: usize = 24;
    const BUFFERS: usize = 64;
    const SKIPPED: usize = 5;

    let rig = Rig::new(&[disk("a", 16 * MIB)]);
    let upload = rig.start_upload("key");
    let mut whole = Vec::new();
    for (number, bytes) in [(1, 2_000_001), (2, 70_000), (3, 1_100_000), (4, 3_000_000)] {
        let part = pattern(number.into(), bytes);
        rig.put_part(&upload, number, &part).unwrap();
        whole.extend(part);
    }
    rig.complete(&upload).unwrap();
    let local = data::local(&rig.store, BUFFERS, 1);
    let deep_reader = || {
        let mut reader = local.reader(rig.content("key"), SKIPPED as u64..whole.len() as u64);
        reader.set_depth(DEPTH);
        reader
    };

    let mut reader = deep_reader();
    let mut bytes = Vec::new();
    let mut depths = Vec::new();
    while let Some(chunk) = block_on(reader.next()).unwrap() {
        bytes.extend_from_slice(&chunk);
        depths.push(BUFFERS - local.pool().available());
    }
    assert!(bytes == whole[SKIPPED..]);
    // The first few calls deepen the queue, and the last ones drain it.
    let steady = &depths[4..depths.len() - DEPTH];
    assert!(steady.iter().all(|&depth| depth == DEPTH), "{depths:?}");

    // This reader gives its buffers up now and then, with tables among them.
    assert!(block_on(data::drain(deep_reader())).unwrap() == whole[SKIPPED..]);
}

#[test]
fn a_range_of_ten_thousand_parts_costs_what_a_range_of_one_part_does() {
    const PART_BYTES: usize = 100;
    let rig = Rig::create(&[disk("a", 64 * MIB)], |options| options.log_blocks = Some(2048));
    let upload = rig.start_upload("many");
    for number in 1..PARTS_MAX {
        let content = rig.unwritten(PART_BYTES as u64);
        block_on(rig.store.put_part(&upload, number, PLAIN, content)).unwrap();
    }
    rig.put_part(&upload, PARTS_MAX, &pattern(1, PART_BYTES)).unwrap();
    rig.complete(&upload).unwrap();
    rig.put("one", &pattern(1, PART_BYTES)).unwrap();
    scheduler::run_until_idle();

    let allocations_to_read_last_part = |key: &str| {
        // The same seed makes the scheduler's own allocations the same.
        fastrand::seed(1);
        let before = allocations();
        let content = rig.content(key);
        let range = content.part_range(content.part_count() - 1).unwrap();
        let bytes = block_on(data::read(&rig.local, &content, range)).unwrap();
        assert_eq!(bytes, pattern(1, PART_BYTES));
        allocations() - before
    };
    let of_one = allocations_to_read_last_part("one");
    let of_many = allocations_to_read_last_part("many");
    assert!(of_one > 0 && of_many <= of_one + 2, "{of_many} against {of_one}");

    let content = rig.content("many");
    assert_eq!(content.part_count(), PARTS_MAX.into());
    assert_eq!(content.part_range(1), Some(100..200));
    assert_eq!(content.part_range(PARTS_MAX.into()), None);
}

#[test]
fn reads_go_on_while_writes_of_data_and_of_tables_hang() {
    const BUFFERS: usize = 8;
    const LARGE: usize = 1_100_000;
    let rig = Rig::new(&[disk("a", 32 * MIB)]);
    rig.put("key", &pattern(1, LARGE)).unwrap();
    let pool = data::pool(BUFFERS, 4);
    let write_share = pool.share(BUFFERS / 2);
    let local = rig.store.local_with_write_share(pool, write_share.clone()).unwrap();

    // More uploads than there are buffers have written all their data, and have only their tables left to write.
    let mut writers = Vec::new();
    for _ in 0..2 * BUFFERS {
        let mut writer = block_on(local.writer(LARGE as u64)).unwrap();
        block_on(data::append(&local, &mut writer, &pattern(2, LARGE))).unwrap();
        writers.push(writer);
    }
    scheduler::run_until_idle();
    let small = block_on(data::write(&local, b"small")).unwrap();

    rig.disks[0].hang_writes();
    let store = rig.store.clone();
    let bucket = rig.bucket();
    let commit = scheduler::spawn(async move { store.put_object(&bucket, "small", PLAIN, small, None).await });
    let finishes: Vec<_> = writers
        .into_iter()
        .map(|writer| scheduler::spawn(writer.finish()))
        .collect();
    scheduler::run_until_idle();
    assert_eq!(write_share.available(), 0);
    assert!(commit.borrow().is_none());

    let bytes = block_on(data::read(&local, &rig.content("key"), 0..LARGE as u64));
    assert!(bytes.unwrap() == pattern(1, LARGE));

    rig.disks[0].resume_writes();
    scheduler::run_until_idle();
    assert_eq!(commit.take(), Some(Ok(())));
    for finish in finishes {
        let content = finish.take().expect("an upload is stuck").unwrap();
        assert_eq!(to_usize(content.bytes()), LARGE);
    }
}
