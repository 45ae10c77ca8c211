//! What a store holds, and its limits.

use kantele_runtime::to_usize;

use super::*;
use crate::Content;
use crate::limits::*;
use crate::space::Blob;

#[test]
fn objects_of_every_awkward_size_come_back_whole_and_in_ranges() {
    let sizes = [
        0,
        1,
        4095,
        4096,
        4097,
        65_535,
        65_536,
        65_537,
        1 << 20,
        (1 << 20) + 1,
        64 << 20,
        (64 << 20) + 1,
    ];
    let rig = Rig::new(&[disk("a", 80 * MIB), Disk::new("b", Kind::Garbling, 512, 80 * MIB)]);
    for size in sizes {
        rig.put(&size.to_string(), &pattern(size as u64, size)).unwrap();
    }
    let rig = rig.reopen();
    for size in sizes {
        let (expected, content) = (
            pattern(size as u64, size),
            rig.object(&size.to_string()).unwrap().content,
        );
        assert!(rig.get(&size.to_string()).unwrap() == expected);
        for _ in 0..20 {
            let end = size - fastrand::usize(..=size.min(100_000));
            let start = end - fastrand::usize(..=end.min(300_000));
            let bytes = block_on(data::read(&rig.local, &content, start as u64..end as u64)).unwrap();
            assert!(bytes == expected[start..end]);
        }
    }
}

#[test]
fn an_empty_write_in_the_middle_of_an_upload_is_harmless() {
    let rig = Rig::new(&[disk("a", 4 * MIB)]);
    let content = block_on(async {
        let mut writer = rig.local.writer(2 * CHUNK_BYTES as u64).await?;
        for bytes in [CHUNK_BYTES, 0, CHUNK_BYTES] {
            writer.write(rig.local.pool().acquire().await.unwrap(), bytes).await?;
        }
        writer.finish().await
    });
    assert_eq!(content.unwrap().bytes(), 2 * CHUNK_BYTES as u64);
}

/// Has real extents, and nothing written to them.
fn unwritten(rig: &Rig, bytes: u64) -> Content {
    let allocation = rig.store.shared.space.allocate_data(Blob::blocks(bytes)).unwrap();
    Blob {
        bytes,
        allocation,
        checksums: (0..crate::format::blob::checksum_count(bytes)).collect(),
    }
    .into()
}

#[test]
fn five_tebibytes_in_ten_thousand_parts_complete_without_copying() {
    let rig = Rig::create(&[disk("a", 3 << 40), disk("b", 3 << 40)], |options| {
        options.log_blocks = Some(2048)
    });
    let (empty, upload) = (rig.free_bytes(), rig.start_upload("huge"));
    // Only the first, a middle and the last part are written and read.
    let (real, real_bytes) = ([1, 5000, PARTS_MAX], 5 << 20);
    let mut missing = OBJECT_BYTES_MAX - 3 * real_bytes as u64;
    for number in 1..=PARTS_MAX {
        if real.contains(&number) {
            rig.put_part(&upload, number, &pattern(number.into(), real_bytes))
                .unwrap();
        } else {
            let bytes = if number == PARTS_MAX - 1 {
                missing
            } else {
                OBJECT_BYTES_MAX / 10_000
            };
            missing -= bytes;
            block_on(rig.store.put_part(&upload, number, PLAIN, unwritten(&rig, bytes))).unwrap();
        }
    }
    rig.put_part(&upload, 1, &pattern(1, real_bytes + 1)).unwrap();
    assert_eq!(
        rig.complete(&upload),
        Err(Error::Limit {
            what: "bytes in an object",
            limit: OBJECT_BYTES_MAX
        })
    );
    rig.put_part(&upload, 1, &pattern(1, real_bytes)).unwrap();

    block_on(rig.store.checkpoint()).unwrap();
    let moved = || total(&rig.disks, |state| state.blocks_read + state.blocks_written);
    let before = moved();
    rig.complete(&upload).unwrap();
    assert!(moved() - before < 64, "more than the record was moved");

    let from_log = rig.reopen();
    block_on(from_log.store.checkpoint()).unwrap();
    let rig = from_log.reopen();
    let content = rig.object("huge").unwrap().content;
    let ranges: Vec<_> = content.part_ranges().collect();
    assert_eq!((content.bytes(), ranges.len()), (OBJECT_BYTES_MAX, PARTS_MAX.into()));
    for number in real {
        let bytes = block_on(data::read(
            &rig.local,
            &content,
            ranges[usize::from(number) - 1].clone(),
        ))
        .unwrap();
        assert!(bytes == pattern(number.into(), real_bytes));
    }
    drop(content);
    rig.delete("huge");
    assert_eq!(rig.free_bytes(), empty);
}

#[test]
fn a_large_object_is_striped_evenly_and_small_ones_take_turns() {
    let rig = Rig::new(&["a", "b", "c"].map(|name| disk(name, 16 * MIB)));
    rig.put("large", &pattern(1, 12 << 20)).unwrap();
    let mut mebibytes = [0; 3];
    rig.object("large")
        .unwrap()
        .content
        .extents()
        .for_each(|run| mebibytes[run.start.device()] += run.bytes() >> 20);
    assert_eq!(mebibytes, [4; 3]);

    let mut devices = ["x", "y", "z"].map(|key| rig.put(key, b"small").map(|()| rig.address(key, 0).device()).unwrap());
    devices.sort_unstable();
    assert_eq!(devices, [0, 1, 2]);
}

#[test]
fn a_reader_keeps_its_version_while_the_store_fills_up_behind_it() {
    let rig = Rig::new(&[disk("a", 2 * MIB)]);
    rig.put("key", &pattern(1, 300_000)).unwrap();
    let reader = rig.local.reader(rig.object("key").unwrap().content, 0..300_000);
    rig.put("key", &pattern(2, 300_000)).unwrap();
    rig.delete("key");
    assert!(
        (0..)
            .take_while(|number| rig.put(&format!("{number}"), &[9; 4096]).is_ok())
            .count()
            > 200
    );

    assert!(block_on(data::drain(reader)).unwrap() == pattern(1, 300_000));
    rig.put("in its place", &pattern(3, 290_000)).unwrap();
}

#[test]
fn a_deep_reader_keeps_the_device_busy_across_parts_and_their_tables() {
    use kantele_runtime::{BufferPool, Region};
    const DEPTH: usize = 24;
    const BUFFERS: usize = 64;

    let rig = Rig::new(&[disk("a", 16 * MIB)]);
    let upload = rig.start_upload("key");
    let parts = [(1, 2_000_001), (2, 70_000), (3, 1_100_000), (4, 3_000_000)].map(|(seed, bytes)| pattern(seed, bytes));
    for (part, number) in parts.iter().zip(1..) {
        rig.put_part(&upload, number, part).unwrap();
    }
    rig.complete(&upload).unwrap();
    let expected = &parts.concat()[5..];
    let pool = BufferPool::new(Region::heap(BUFFERS * CHUNK_BYTES).unwrap(), CHUNK_BYTES);
    let local = rig.store.local(pool.clone()).unwrap();
    let deep_reader = || {
        let mut reader = local.reader(rig.object("key").unwrap().content, 5..5 + expected.len() as u64);
        reader.set_depth(DEPTH);
        reader
    };

    let mut reader = deep_reader();
    let (mut bytes, mut depths) = (Vec::new(), Vec::new());
    while let Some(chunk) = block_on(reader.next()).unwrap() {
        bytes.extend_from_slice(&chunk);
        depths.push(BUFFERS - pool.available());
    }
    assert!(bytes == expected);
    // The first few calls deepen the queue, and the last ones drain it.
    assert!(
        depths[4..depths.len() - DEPTH].iter().all(|&depth| depth == DEPTH),
        "{depths:?}"
    );
    // This one gives its buffers up now and then, with tables among them.
    assert!(block_on(data::drain(deep_reader())).unwrap() == expected);
}

#[test]
fn threads_read_and_write_at_once() {
    use kantele_runtime::{BufferPool, Executor, RamDisk, Region, spawn};

    async fn work(store: Store<RamDisk>, thread: u8) -> Result<(), Error> {
        let local = store.local(BufferPool::new(Region::heap(2 * CHUNK_BYTES).unwrap(), CHUNK_BYTES))?;
        let bucket = store.snapshot().bucket("bucket").unwrap();
        for _ in 0..200 {
            let (mut writer, mut buffer) = (local.writer(5000).await?, local.pool().acquire().await.unwrap());
            buffer.fill(thread);
            writer.write(buffer, 5000).await?;
            let description = Description {
                time_ms: thread.into(),
                ..PLAIN
            };
            store
                .put_object(&bucket, "shared", description, writer.finish().await?, None)
                .await?;

            let object = store.snapshot().object(&bucket, "shared").unwrap();
            let chunk = local.reader(object.content.clone(), 0..5000).next().await?.unwrap();
            assert!(chunk.len() == 5000 && chunk.iter().all(|&byte| u64::from(byte) == object.modified_ms()));
        }
        Ok(())
    }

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
        std::thread::spawn(move || Executor::new().unwrap().block_on(work(store, thread)))
    });
    while !threads.iter().all(|thread| thread.is_finished()) {
        executor.turn(true);
        std::thread::yield_now();
    }
    threads.into_iter().for_each(|thread| thread.join().unwrap().unwrap());
    store.close();
    executor.block_on(owner);
}

#[test]
fn handles_that_have_gone_stale_are_refused() {
    let rig = Rig::new(&[disk("a", 4 * MIB)]);
    let (bucket, upload) = (rig.bucket(), rig.start_upload("key"));
    rig.put_part(&upload, 1, b"first").unwrap();
    let parts: Vec<_> = rig.store.snapshot().parts(&upload, 0).collect();
    rig.put_part(&upload, 1, b"second").unwrap();
    assert_eq!(
        block_on(rig.store.complete_upload(&upload, &parts, PLAIN, None)),
        Err(Error::Changed)
    );

    block_on(rig.store.describe_bucket(&bucket, b"one")).unwrap();
    assert_eq!(
        block_on(rig.store.describe_bucket(&bucket, b"two")),
        Err(Error::Changed)
    );
    let content = block_on(data::write(&rig.local, b"from the last mount")).unwrap();
    let rig = rig.reopen();
    assert_eq!(rig.bucket().attributes(), b"one");
    assert_eq!(
        block_on(rig.store.put_object(&bucket, "key", PLAIN, content, None)),
        Err(Error::Closed)
    );

    block_on(rig.store.delete_bucket(&bucket)).unwrap();
    block_on(rig.store.create_bucket("bucket", PLAIN)).unwrap();
    assert_eq!(rig.put_part(&upload, 2, b"late"), Err(Error::NoSuchUpload));
    assert_eq!(
        block_on(rig.store.delete_object(&bucket, "key", None)),
        Err(Error::NoSuchBucket)
    );
}

#[test]
fn each_limit_can_be_reached_and_is_named_when_passed() {
    let rig = Rig::create(&[disk("a", 6 << 30)], |options| {
        (options.log_blocks, options.entries_max) = (None, 5)
    });
    let limit = |what, limit: usize| {
        Err(Error::Limit {
            what,
            limit: limit as u64,
        })
    };

    rig.put(&"k".repeat(KEY_BYTES_MAX), b"").unwrap();
    assert_eq!(
        rig.put(&"k".repeat(KEY_BYTES_MAX + 1), b""),
        limit("bytes in a key", KEY_BYTES_MAX)
    );

    rig.put("key", b"").unwrap();
    let describe = |bytes| {
        let description = Description {
            time_ms: 0,
            attributes: &vec![0; bytes],
        };
        block_on(rig.store.describe_object(&rig.object("key").unwrap(), description))
    };
    describe(ATTRIBUTE_BYTES_MAX).unwrap();
    assert_eq!(
        describe(ATTRIBUTE_BYTES_MAX + 1),
        limit("bytes of metadata", ATTRIBUTE_BYTES_MAX)
    );

    let writer = |bytes| block_on(rig.local.writer(bytes)).map(drop);
    writer(PART_BYTES_MAX).unwrap();
    assert_eq!(
        writer(PART_BYTES_MAX + 1),
        limit("bytes in one upload", to_usize(PART_BYTES_MAX))
    );

    let upload = rig.start_upload("key");
    rig.put_part(&upload, PARTS_MAX, b"").unwrap();
    assert_eq!(
        rig.put_part(&upload, PARTS_MAX + 1, b""),
        limit("part numbers", PARTS_MAX.into())
    );

    assert_eq!(rig.put("one too many", b""), Err(Error::TooManyEntries(5)));
    rig.put(&"k".repeat(KEY_BYTES_MAX), b"an overwrite").unwrap();
    block_on(rig.store.checkpoint()).unwrap();
    assert_eq!(
        rig.reopen().object("key").unwrap().attributes().len(),
        ATTRIBUTE_BYTES_MAX
    );
}
