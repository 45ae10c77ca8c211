//! Bytes that change on the medium.

use std::sync::Mutex;

use super::*;
use crate::ScrubReport;
use crate::format::{Directory, Found, Frame, RESERVED_BLOCKS, SUPERBLOCK_COPIES, Superblock, blob, narrow};
use crate::limits::CHUNK_BYTES;
use crate::simulator::disk::Fault;

/// The offset in a batch of a byte of its first record.
const IN_FIRST_RECORD: usize = 60;

fn read_block(disks: &[Disk], address: Address) -> Vec<u8> {
    let state = disks[address.device()].state();
    state.medium.read(address.block(), 0).to_vec()
}

/// Where the batch of the last commit lies, if that took one block and the log has not wrapped.
fn last_batch(rig: &Rig) -> Address {
    let ring = (0..LOG_BLOCKS.into()).map(|index| Address::new(0, RESERVED_BLOCKS + index));
    let is_batch = |address: &Address| read_block(&rig.disks, *address).starts_with(b"KLOG");
    ring.take_while(is_batch).last().unwrap()
}

/// Puts an object, and returns where its batch lies.
fn put_and_find_batch(rig: &Rig, key: &str, bytes: &[u8]) -> Address {
    rig.put(key, bytes).unwrap();
    last_batch(rig)
}

/// The two copies of the checkpoint's first directory block, and the frames that it lists.
fn find_checkpoint(disks: &[Disk]) -> ([Address; 2], Vec<Frame>) {
    let Found::Valid(superblock) = Superblock::decode(&read_block(disks, Address::new(0, 0))) else {
        panic!("the superblock is not valid");
    };
    let copies = superblock.checkpoint.unwrap().copies;
    let directory = Directory::decode(&read_block(disks, copies[0])).unwrap();
    (copies, directory.frames)
}

fn assert_damaged_at(error: &OpenError, damaged_part: &str, address: Address) {
    let OpenError::Damaged { part, offset, .. } = error else {
        panic!("unexpected: {error}");
    };
    assert_eq!(*part, damaged_part);
    assert_eq!(*offset, address.byte_offset());
}

/// Damages one byte of the object `key`, reads ranges near that byte, and mends it again.
fn check_ranges_around_damage(rig: &Rig, expected: &[u8], bad_byte: usize) {
    let address_of = |byte: usize| rig.address("key", narrow(byte / BLOCK_BYTES));
    let chunk_start = bad_byte / CHUNK_BYTES * CHUNK_BYTES;
    let chunk_address = address_of(chunk_start);
    let damaged = Error::Damaged {
        device: rig.disks[chunk_address.device()].info().name.clone(),
        offset: chunk_address.byte_offset(),
    };

    flip(&rig.disks, address_of(bad_byte), bad_byte % BLOCK_BYTES);
    let nearby = chunk_start.saturating_sub(100_000)..expected.len().min(chunk_start + 100_000);
    for _ in 0..20 {
        let start = fastrand::usize(nearby.clone());
        let end = expected.len().min(start + fastrand::usize(1..100_000));
        let read = rig.get_range("key", start..end);
        let touches_chunk = start < chunk_start + CHUNK_BYTES && chunk_start < end;
        if touches_chunk {
            assert_eq!(read.err(), Some(damaged.clone()));
        } else {
            assert!(read.unwrap() == expected[start..end]);
        }
    }
    flip(&rig.disks, address_of(bad_byte), bad_byte % BLOCK_BYTES);
}

#[test]
fn damaged_data_fails_exactly_the_ranges_that_touch_its_chunk() {
    // With checksums in the record, and in a table.
    for size in [300_000, 1_500_000] {
        let rig = Rig::new(&[disk("a", 2 * MIB), disk("b", 2 * MIB)]);
        let expected = pattern(1, size);
        rig.put("key", &expected).unwrap();
        check_ranges_around_damage(&rig, &expected, 0);
        check_ranges_around_damage(&rig, &expected, size - 1);
        for _ in 0..20 {
            check_ranges_around_damage(&rig, &expected, fastrand::usize(..size));
        }
    }
}

fn scrub(rig: &Rig) -> ScrubReport {
    let report = Mutex::default();
    block_on(rig.local.scrub(&report)).unwrap();
    report.into_inner().unwrap()
}

#[test]
fn a_scrub_names_the_objects_whose_data_table_or_part_is_damaged() {
    let rig = Rig::new(&[disk("a", 8 * MIB)]);
    for (key, bytes) in [("data", 5000), ("empty", 0), ("intact", 70_000), ("table", 2 << 20)] {
        rig.put(key, &pattern(1, bytes)).unwrap();
    }
    let upload = rig.start_upload("part");
    for number in 1..=3 {
        rig.put_part(&upload, number, &pattern(2, 100)).unwrap();
    }
    rig.complete(&upload).unwrap();
    let clean = scrub(&rig);
    assert_eq!(clean.objects_total, 5);
    assert_eq!(clean.objects_checked, 5);
    assert_eq!(clean.objects_damaged, 0);
    assert_eq!(clean.bytes_checked, 75_300 + 2 * MIB);

    let table = rig.address("table", blob::data_blocks(2 * MIB));
    let last_part = rig.content("part").recorded_extents().last().unwrap();
    flip(&rig.disks, rig.address("data", 1), 0);
    flip(&rig.disks, table, 0);
    flip(&rig.disks, last_part.start, 99);
    let report = scrub(&rig);
    let keys: Vec<_> = report.damage.iter().map(|damage| &damage.key).collect();
    assert_eq!(keys, ["data", "part", "table"]);
    assert!(report.damage.iter().all(|damage| damage.bucket == "bucket"));
    assert_eq!(report.objects_checked, 5);
    assert_eq!(report.objects_damaged, 3);
}

#[test]
fn a_damaged_superblock_copy_is_repaired_from_the_other() {
    let rig = Rig::new(&[disk("a", 2 * MIB), disk("b", 2 * MIB)]);
    rig.put("key", b"value").unwrap();
    let disks = rig.close();
    for device in 0..2 {
        let copies = SUPERBLOCK_COPIES.map(|block| Address::new(device, block));
        // In the magic, the version, a field and the checksum.
        for (copy, byte) in [(0, 0), (1, 9), (0, 40), (1, 511)] {
            flip(&disks, copies[copy], byte);
            let rig = Rig::open(&disks, Mode::Existing);
            assert_eq!(rig.get("key").unwrap(), b"value");
            assert!(read_block(&disks, copies[0]) == read_block(&disks, copies[1]));
            rig.close();
        }
    }

    for block in SUPERBLOCK_COPIES {
        flip(&disks, Address::new(1, block), 40);
    }
    let error = refusal(&disks, options(Mode::CreateIfBlank));
    assert!(matches!(error, OpenError::SuperblocksDamaged(name) if name == "b"));
}

/// A store as a mount leaves it that ends between its two copies of the superblock.
fn store_with_a_stale_copy(stale_copy: usize) -> Disk {
    let disks = [disk("a", 2 * MIB)];
    Rig::new(&disks).put("key", b"value").unwrap();
    scheduler::kill_process();

    let block = SUPERBLOCK_COPIES[stale_copy];
    let stale = read_block(&disks, Address::new(0, block));
    let opened = block_on(Store::open(&disks, options(Mode::Existing)));
    assert!(opened.is_ok());
    let [disk] = disks;
    disk.state().medium.alter(block, |bytes| bytes.copy_from_slice(&stale));
    disk
}

#[test]
fn a_mount_that_cannot_read_the_newer_superblock_copy_survives_a_power_cut_at_any_write() {
    for (newer, older) in [(0, 1), (1, 0)] {
        let original = store_with_a_stale_copy(older);
        for seed in 0..100 {
            scheduler::reset(seed);
            let disks = [copy_of(&original, "a", 2 * MIB)];
            // A mount's first two reads are those of the two copies.
            disks[0].state().arm(Fault::FailedRead, newer);
            let given = disks.clone();
            scheduler::spawn(async move {
                let opened = Store::open(&given, options(Mode::Existing)).await;
                assert!(opened.is_ok());
            });
            let last_write = 1 + seed % 6;
            while writes(&disks) < last_write && scheduler::step() {}
            scheduler::kill_process();
            disks[0].state().medium.cut_power();

            let rig = Rig::open(&disks, Mode::Existing);
            assert_eq!(rig.get("key").unwrap(), b"value");
            rig.close();
        }
    }
}

#[test]
fn damage_in_the_log_refuses_to_open_says_where_and_can_be_salvaged() {
    let keys = ["first", "middle", "last"];
    // In the header, and in the records. A clean close protects the last commit too.
    for (lost, byte) in [(0, 2), (1, 22), (1, IN_FIRST_RECORD), (2, IN_FIRST_RECORD)] {
        let rig = Rig::new(&[disk("a", 2 * MIB)]);
        let batches = keys.map(|key| put_and_find_batch(&rig, key, key.as_bytes()));
        let disks = rig.close();
        flip(&disks, batches[lost], byte);
        let place = format!("byte {} of bdev \"a\"", batches[lost].byte_offset());
        let message = refusal(&disks, options(Mode::CreateIfBlank)).to_string();
        let beginning = format!("the log is damaged at {place}");
        assert!(message.starts_with(&beginning), "{message}");

        let writes_before = writes(&disks);
        let rig = Rig::open(&disks, Mode::Salvage);
        let losses = rig.store.status().losses;
        assert_eq!(losses.len(), 1);
        assert!(losses[0].contains(&place));
        for key in keys {
            if key == keys[lost] {
                assert!(rig.object(key).is_none());
            } else {
                assert_eq!(rig.get(key).unwrap(), key.as_bytes());
            }
        }

        assert_eq!(rig.put("new", b"value"), Err(Error::ReadOnly));
        assert_eq!(block_on(rig.store.checkpoint()), Err(Error::ReadOnly));
        let grown = block_on(rig.store.add_device(disk("b", MIB)));
        assert!(matches!(grown, Err(OpenError::Store(Error::ReadOnly))));
        assert_eq!(writes(&rig.close()), writes_before);
    }
}

#[test]
fn damage_that_runs_to_the_end_of_the_log_is_not_taken_for_its_end() {
    for has_crashed in [false, true] {
        let rig = Rig::new(&[disk("a", 2 * MIB)]);
        rig.put("kept", b"value").unwrap();
        let lost = put_and_find_batch(&rig, "lost", b"value");
        let disks = rig.disks.clone();
        if has_crashed {
            // No close has seen these commits, but a mount has.
            scheduler::kill_process();
            Rig::open(&disks, Mode::Existing);
            scheduler::kill_process();
        } else {
            rig.close();
        }
        for block in lost.block()..RESERVED_BLOCKS + u64::from(LOG_BLOCKS) {
            disks[0].state().medium.alter(block, |bytes| bytes.fill(0));
        }

        assert_damaged_at(&refusal(&disks, options(Mode::Existing)), "log", lost);
        let rig = Rig::open(&disks, Mode::Salvage);
        assert_eq!(rig.get("kept").unwrap(), b"value");
        assert_eq!(rig.store.status().losses.len(), 1);
    }
}

#[test]
fn a_salvage_never_passes_older_bytes_off_as_a_newer_version() {
    let rig = Rig::new(&[disk("a", 2 * MIB)]);
    let upload = rig.start_upload("joined");
    rig.put_part(&upload, 1, b"old part").unwrap();
    rig.put("relabelled", b"old").unwrap();
    // Pinned, so that the old bytes stay readable on the medium.
    let _old = rig.store.snapshot();

    rig.put_part(&upload, 1, b"new part").unwrap();
    let lost_part = last_batch(&rig);
    let lost_object = put_and_find_batch(&rig, "relabelled", b"new");
    rig.complete(&upload).unwrap();
    let description = Description {
        time_ms: 1,
        attributes: b"of the new bytes",
    };
    let object = rig.object("relabelled").unwrap();
    block_on(rig.store.describe_object(&object, description)).unwrap();
    let disks = rig.close();
    flip(&disks, lost_part, IN_FIRST_RECORD);
    flip(&disks, lost_object, IN_FIRST_RECORD);

    let rig = Rig::open(&disks, Mode::Salvage);
    assert!(rig.object("joined").is_none());
    assert_eq!(rig.get("relabelled").unwrap(), b"old");
    assert_eq!(rig.object("relabelled").unwrap().attributes(), b"");
}

#[test]
fn a_damaged_checkpoint_refuses_to_open_and_a_salvage_loses_one_frame_of_it() {
    const OBJECTS: usize = 800;
    const KEY_BYTES: usize = 1000;
    let rig = Rig::new(&[disk("a", 16 * MIB)]);
    for number in 0..OBJECTS as u64 {
        rig.put(&format!("{number:0KEY_BYTES$}"), &pattern(number, 10)).unwrap();
    }
    rig.checkpoint();
    let disks = rig.close();
    let ([root, spare], frames) = find_checkpoint(&disks);
    assert!(frames.len() > 3);
    assert!(root.block().abs_diff(spare.block()) > 256);

    // One copy of the directory is enough.
    flip(&disks, root, 100);
    let rig = Rig::open(&disks, Mode::Existing);
    assert_eq!(rig.store.status().objects, OBJECTS as u64);
    rig.close();
    flip(&disks, spare, 100);
    assert_damaged_at(&refusal(&disks, options(Mode::Existing)), "checkpoint", root);
    flip(&disks, root, 100);

    for (index, frame) in frames[..2].iter().enumerate() {
        let address = frame.extent.start;
        flip(&disks, address, 100);
        assert_damaged_at(&refusal(&disks, options(Mode::Existing)), "checkpoint", address);

        let rig = Rig::open(&disks, Mode::Salvage);
        let snapshot = rig.store.snapshot();
        let bucket = snapshot.buckets("").next().unwrap();
        // The first frame holds the bucket's own entry.
        assert_eq!(bucket.name().starts_with("lost-"), index == 0);
        let lost = OBJECTS - snapshot.objects(&bucket, b"").count();
        assert!((1..=Frame::BYTES_MAX / KEY_BYTES).contains(&lost));
        for object in snapshot.objects(&bucket, b"") {
            let bytes = block_on(data::read(&rig.local, &object.content, 0..10)).unwrap();
            assert_eq!(bytes, pattern(object.key().parse().unwrap(), 10));
        }
        rig.close();
        flip(&disks, address, 100);
    }
}
