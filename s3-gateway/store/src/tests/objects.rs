//! What a store holds, and its limits.

use kantele_runtime::{Executor, RamDisk, spawn, to_usize};

use super::*;
use crate::limits::{ATTRIBUTE_BYTES_MAX, CHUNK_BYTES, KEY_BYTES_MAX, OBJECT_BYTES_MAX, PART_BYTES_MAX, PARTS_MAX};

#[test]
fn objects_of_every_awkward_size_come_back_whole_and_in_ranges() {
    // Around a block, a chunk, the largest blob without a table, and the largest with one table block.
    let small = [0, 1, 4095, 4096, 4097, 65_535, 65_536, 65_537];
    let large = [1 << 20, (1 << 20) + 1, 64 << 20, (64 << 20) + 1];
    let sizes = [&small[..], &large].concat();
    let rig = Rig::new(&[disk("a", 80 * MIB), Disk::new("b", Kind::Garbling, 512, 80 * MIB)]);
    for &size in &sizes {
        rig.put(&size.to_string(), &pattern(size as u64, size)).unwrap();
    }

    let rig = rig.reopen();
    for size in sizes {
        let key = size.to_string();
        let expected = pattern(size as u64, size);
        assert!(rig.get(&key).unwrap() == expected);
        for _ in 0..20 {
            let end = size - fastrand::usize(..=size.min(100_000));
            let start = end - fastrand::usize(..=end.min(300_000));
            assert!(rig.get_range(&key, start..end).unwrap() == expected[start..end]);
        }
    }
}

#[test]
fn an_empty_write_anywhere_in_an_upload_is_harmless() {
    let rig = Rig::new(&[disk("a", 4 * MIB)]);
    let mut writer = block_on(rig.local.writer(2 * CHUNK_BYTES as u64)).unwrap();
    for bytes in [0, CHUNK_BYTES, 0, CHUNK_BYTES, 0] {
        let buffer = block_on(rig.local.pool().acquire()).unwrap();
        block_on(writer.write(buffer, bytes)).unwrap();
    }
    let content = block_on(writer.finish()).unwrap();
    assert_eq!(content.bytes(), 2 * CHUNK_BYTES as u64);
}

#[test]
fn five_tebibytes_in_ten_thousand_parts_complete_without_copying() {
    // Only the first, a middle and the last part are written and read.
    const WRITTEN_PARTS: [u16; 3] = [1, 5000, PARTS_MAX];
    const WRITTEN_BYTES: usize = 5 << 20;
    let written_part = |number: u16| pattern(number.into(), WRITTEN_BYTES);

    let disks = [disk("a", 3 << 40), disk("b", 3 << 40)];
    let rig = Rig::create(&disks, |options| options.log_blocks = Some(2048));
    let empty = rig.free_bytes();
    let upload = rig.start_upload("huge");
    let mut missing = OBJECT_BYTES_MAX - (WRITTEN_PARTS.len() * WRITTEN_BYTES) as u64;
    for number in 1..=PARTS_MAX {
        if WRITTEN_PARTS.contains(&number) {
            rig.put_part(&upload, number, &written_part(number)).unwrap();
            continue;
        }
        let is_last_unwritten = number == PARTS_MAX - 1;
        let bytes = if is_last_unwritten {
            missing
        } else {
            OBJECT_BYTES_MAX / u64::from(PARTS_MAX)
        };
        missing -= bytes;
        block_on(rig.store.put_part(&upload, number, PLAIN, rig.unwritten(bytes))).unwrap();
    }

    rig.put_part(&upload, 1, &pattern(1, WRITTEN_BYTES + 1)).unwrap();
    assert_eq!(rig.complete(&upload), limit("bytes in an object", OBJECT_BYTES_MAX));
    rig.put_part(&upload, 1, &written_part(1)).unwrap();

    rig.checkpoint();
    let blocks_moved = || total(&rig.disks, |state| state.blocks_read + state.blocks_written);
    let moved_before = blocks_moved();
    rig.complete(&upload).unwrap();
    assert!(blocks_moved() - moved_before < 64, "more than the record was moved");

    // The object is loaded from the log, and then from a checkpoint.
    let rig = rig.reopen();
    rig.checkpoint();
    let rig = rig.reopen();
    let ranges: Vec<_> = (0..).map_while(|index| rig.content("huge").part_range(index)).collect();
    assert_eq!(rig.content("huge").bytes(), OBJECT_BYTES_MAX);
    assert_eq!(ranges.len(), PARTS_MAX.into());
    for number in WRITTEN_PARTS {
        let range = &ranges[usize::from(number) - 1];
        let bytes = rig.get_range("huge", to_usize(range.start)..to_usize(range.end));
        assert!(bytes.unwrap() == written_part(number));
    }
    rig.delete("huge");
    assert_eq!(rig.free_bytes(), empty);
}

#[test]
fn a_large_object_is_striped_evenly_and_small_ones_take_turns() {
    let rig = Rig::new(&["a", "b", "c"].map(|name| disk(name, 16 * MIB)));
    rig.put("large", &pattern(1, 12 << 20)).unwrap();
    let mut mebibytes = [0; 3];
    for extent in rig.content("large").blob().layout.extents() {
        mebibytes[extent.start.device()] += extent.bytes() >> 20;
    }
    assert_eq!(mebibytes, [4; 3]);

    let mut devices = ["x", "y", "z"].map(|key| {
        rig.put(key, b"small").unwrap();
        rig.address(key, 0).device()
    });
    devices.sort_unstable();
    assert_eq!(devices, [0, 1, 2]);
}

/// Overwrites one object again and again, and checks that what it then reads is some thread's whole upload.
async fn overwrite_and_read(store: Store<RamDisk>, thread: u8) -> Result<(), Error> {
    const BYTES: usize = 5000;
    let local = store.local(data::pool(2, 1))?;
    let bucket = store.snapshot().bucket("bucket").unwrap();
    let description = Description {
        time_ms: thread.into(),
        ..PLAIN
    };
    for _ in 0..200 {
        let mut writer = local.writer(BYTES as u64).await?;
        let mut buffer = local.pool().acquire().await.unwrap();
        buffer.fill(thread);
        writer.write(buffer, BYTES).await?;
        let content = writer.finish().await?;
        store.put_object(&bucket, "shared", description, content, None).await?;

        let object = store.snapshot().object(&bucket, "shared").unwrap();
        let mut reader = local.reader(object.content.clone(), 0..BYTES as u64);
        let chunk = reader.next().await?.unwrap();
        assert_eq!(chunk.len(), BYTES);
        assert!(chunk.iter().all(|&byte| u64::from(byte) == object.modified_ms()));
    }
    Ok(())
}

#[test]
fn threads_read_and_write_at_once() {
    let executor = Executor::new().unwrap();
    let (store, owner) = executor.block_on(async {
        let disks = [RamDisk::new("ram", 512, vec![0; 2 << 20])];
        let (store, owner) = Store::open(&disks, options(Mode::CreateIfBlank)).await.unwrap();
        let owner = spawn(owner.run());
        store.create_bucket("bucket", PLAIN).await.unwrap();
        (store, owner)
    });
    let threads = [1, 2, 3].map(|thread| {
        let store = store.clone();
        std::thread::spawn(move || Executor::new().unwrap().block_on(overwrite_and_read(store, thread)))
    });
    while !threads.iter().all(|thread| thread.is_finished()) {
        executor.turn(true);
        std::thread::yield_now();
    }
    for thread in threads {
        thread.join().unwrap().unwrap();
    }
    store.close();
    executor.block_on(owner);
}

#[test]
fn handles_that_have_gone_stale_are_refused() {
    let rig = Rig::new(&[disk("a", 4 * MIB)]);
    let bucket = rig.bucket();
    let upload = rig.start_upload("key");

    // A part that has been uploaded again.
    rig.put_part(&upload, 1, b"first").unwrap();
    let parts: Vec<_> = rig.store.snapshot().parts(&upload, 0).collect();
    rig.put_part(&upload, 1, b"second").unwrap();
    let completed = block_on(rig.store.complete_upload(&upload, &parts, PLAIN, None));
    assert_eq!(completed, Err(Error::Changed));

    // A bucket that has been described anew.
    block_on(rig.store.describe_bucket(&bucket, b"one")).unwrap();
    let described = block_on(rig.store.describe_bucket(&bucket, b"two"));
    assert_eq!(described, Err(Error::Changed));

    // Content from an earlier mount.
    let content = block_on(data::write(&rig.local, b"from the last mount")).unwrap();
    let rig = rig.reopen();
    assert_eq!(rig.bucket().attributes(), b"one");
    let stored = block_on(rig.store.put_object(&bucket, "key", PLAIN, content, None));
    assert_eq!(stored, Err(Error::Closed));

    // A bucket that has been deleted and made again, and its upload.
    block_on(rig.store.delete_bucket(&bucket)).unwrap();
    block_on(rig.store.create_bucket("bucket", PLAIN)).unwrap();
    assert_eq!(rig.put_part(&upload, 2, b"late"), Err(Error::NoSuchUpload));
    let deleted = block_on(rig.store.delete_object(&bucket, "key", None));
    assert_eq!(deleted, Err(Error::NoSuchBucket));
}

fn limit(what: &'static str, limit: u64) -> Result<(), Error> {
    Err(Error::Limit { what, limit })
}

#[test]
fn each_limit_can_be_reached_and_is_named_when_passed() {
    let rig = Rig::create(&[disk("a", 6 << 30)], |options| {
        options.log_blocks = None;
        options.entries_max = 5;
    });

    let longest_key = "k".repeat(KEY_BYTES_MAX);
    rig.put(&longest_key, b"").unwrap();
    let too_long = rig.put(&format!("{longest_key}k"), b"");
    assert_eq!(too_long, limit("bytes in a key", KEY_BYTES_MAX as u64));

    rig.put("key", b"").unwrap();
    let describe = |bytes| {
        let description = Description {
            time_ms: 0,
            attributes: &vec![0; bytes],
        };
        block_on(rig.store.describe_object(&rig.object("key").unwrap(), description))
    };
    describe(ATTRIBUTE_BYTES_MAX).unwrap();
    let too_much = describe(ATTRIBUTE_BYTES_MAX + 1);
    assert_eq!(too_much, limit("bytes of metadata", ATTRIBUTE_BYTES_MAX as u64));

    let announce = |bytes| block_on(rig.local.writer(bytes)).map(drop);
    announce(PART_BYTES_MAX).unwrap();
    let too_large = announce(PART_BYTES_MAX + 1);
    assert_eq!(too_large, limit("bytes in one upload", PART_BYTES_MAX));

    let upload = rig.start_upload("key");
    rig.put_part(&upload, PARTS_MAX, b"").unwrap();
    let too_high = rig.put_part(&upload, PARTS_MAX + 1, b"");
    assert_eq!(too_high, limit("part numbers", PARTS_MAX.into()));

    assert_eq!(rig.put("one too many", b""), Err(Error::TooManyEntries(5)));
    rig.put(&longest_key, b"an overwrite").unwrap();
    rig.checkpoint();
    let object = rig.reopen().object("key").unwrap();
    assert_eq!(object.attributes().len(), ATTRIBUTE_BYTES_MAX);
}
