//! Bytes that change on the medium.

use std::sync::Mutex;

use super::*;
use crate::ScrubReport;
use crate::format::{Directory, Found, Frame, RESERVED_BLOCKS, SUPERBLOCK_COPIES, Superblock};
use crate::limits::CHUNK_BYTES;
use crate::simulator::disk::Fault;
use crate::space::Blob;

fn block(disks: &[Disk], address: Address) -> Vec<u8> {
    disks[address.device()].state().medium.read(address.block(), 0).to_vec()
}

/// Where the batch of the last commit lies, if that took one block and the log has not wrapped.
fn last_batch(rig: &Rig) -> Address {
    let ring = (0..LOG_BLOCKS.into()).map(|index| Address::new(0, RESERVED_BLOCKS + index));
    ring.take_while(|&address| block(&rig.disks, address).starts_with(b"KLOG"))
        .last()
        .unwrap()
}

fn checkpoint(disks: &[Disk]) -> ([Address; 2], Vec<Frame>) {
    let Found::Valid(superblock) = Superblock::decode(&block(disks, Address::new(0, 0))) else {
        panic!()
    };
    let roots = superblock.checkpoint.unwrap().copies;
    (roots, Directory::decode(&block(disks, roots[0])).unwrap().frames)
}

#[test]
fn damaged_data_fails_exactly_the_ranges_that_touch_its_chunk() {
    // With checksums in the record, and in a table.
    for size in [300_000, 1_500_000] {
        let (rig, expected) = (Rig::new(&[disk("a", 2 * MIB), disk("b", 2 * MIB)]), pattern(1, size));
        rig.put("key", &expected).unwrap();
        let content = rig.object("key").unwrap().content;
        for bad in [0, size - 1]
            .into_iter()
            .chain((0..20).map(|_| fastrand::usize(..size)))
        {
            let address = |byte: usize| rig.address("key", (byte / BLOCK_BYTES).try_into().unwrap());
            let chunk = bad / CHUNK_BYTES * CHUNK_BYTES;
            flip(&rig.disks, address(bad), bad % BLOCK_BYTES);
            for _ in 0..20 {
                let start = fastrand::usize(chunk.saturating_sub(100_000)..size.min(chunk + 100_000));
                let end = size.min(start + fastrand::usize(1..100_000));
                let read = block_on(data::read(&rig.local, &content, start as u64..end as u64));
                if start < chunk + CHUNK_BYTES && chunk < end {
                    let device = rig.disks[address(chunk).device()].info().name.clone();
                    assert_eq!(
                        read.err(),
                        Some(Error::Damaged {
                            device,
                            offset: address(chunk).byte_offset()
                        })
                    );
                } else {
                    assert!(read.unwrap() == expected[start..end]);
                }
            }
            flip(&rig.disks, address(bad), bad % BLOCK_BYTES);
        }
    }
}

#[test]
fn a_scrub_names_the_objects_whose_data_table_or_part_is_damaged() {
    let rig = Rig::new(&[disk("a", 8 * MIB)]);
    for (key, bytes) in [("data", 5000), ("empty", 0), ("intact", 70_000), ("table", 2 << 20)] {
        rig.put(key, &pattern(1, bytes)).unwrap();
    }
    let upload = rig.start_upload("part");
    (1..4).for_each(|number| rig.put_part(&upload, number, &pattern(2, 100)).unwrap());
    rig.complete(&upload).unwrap();
    let scrub = || {
        let report = Mutex::<ScrubReport>::default();
        block_on(rig.local.scrub(&report)).unwrap();
        report.into_inner().unwrap()
    };
    let clean = scrub();
    assert_eq!(
        (clean.objects_total, clean.objects_checked, clean.objects_damaged),
        (5, 5, 0)
    );
    assert_eq!(clean.bytes_checked, 75_300 + 2 * MIB);

    flip(&rig.disks, rig.address("data", 1), 0);
    flip(&rig.disks, rig.address("table", Blob::data_blocks(2 * MIB)), 0);
    flip(
        &rig.disks,
        rig.object("part").unwrap().content.extents().last().unwrap().start,
        99,
    );
    let report = scrub();
    let named: Vec<_> = report
        .damage
        .iter()
        .map(|damage| (&*damage.bucket, &*damage.key))
        .collect();
    assert_eq!(named, [("bucket", "data"), ("bucket", "part"), ("bucket", "table")]);
    assert_eq!((report.objects_checked, report.objects_damaged), (5, 3));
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
            assert!(block(&disks, copies[0]) == block(&disks, copies[1]));
            rig.close();
        }
    }
    SUPERBLOCK_COPIES
        .into_iter()
        .for_each(|block| flip(&disks, Address::new(1, block), 40));
    assert!(
        matches!(refusal(&disks, options(Mode::CreateIfBlank)), OpenError::SuperblocksDamaged(name) if name == "b")
    );
}

#[test]
fn a_mount_that_cannot_read_the_newer_superblock_copy_survives_a_power_cut_at_any_write() {
    for (newer, older) in [(0, 1), (1, 0)] {
        let disks = [disk("a", 2 * MIB)];
        Rig::new(&disks).put("key", b"value").unwrap();
        scheduler::kill_process();
        // As a mount leaves it that ends between its two copies.
        let stale = block(&disks, Address::new(0, SUPERBLOCK_COPIES[older]));
        drop(block_on(Store::open(&disks, options(Mode::Existing))).unwrap());
        disks[0]
            .state()
            .medium
            .alter(SUPERBLOCK_COPIES[older], |bytes| bytes.copy_from_slice(&stale));
        let medium = disks[0].state().medium.clone();

        for seed in 0..100 {
            scheduler::reset(seed);
            disks[0].state().medium = medium.clone();
            disks[0].state().fault = Some((Fault::FailedRead, newer));
            let (given, last_write) = (disks.clone(), writes(&disks) + 1 + seed % 6);
            scheduler::spawn(async move { Store::open(&given, options(Mode::Existing)).await.map(drop).unwrap() });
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
    for (lost, byte) in [(0, 2), (1, 22), (1, 60), (2, 60)] {
        let rig = Rig::new(&[disk("a", 2 * MIB)]);
        let batches = keys.map(|key| rig.put(key, key.as_bytes()).map(|()| last_batch(&rig)).unwrap());
        let disks = rig.close();
        flip(&disks, batches[lost], byte);
        let place = format!("byte {} of bdev \"a\"", batches[lost].byte_offset());
        let message = refusal(&disks, options(Mode::CreateIfBlank)).to_string();
        assert!(
            message.starts_with(&format!("the log is damaged at {place}")),
            "{message}"
        );

        let before = writes(&disks);
        let rig = Rig::open(&disks, Mode::Salvage);
        assert!(matches!(&rig.store.status().losses[..], [loss] if loss.contains(&place)));
        assert!(rig.object(keys[lost]).is_none());
        keys.iter()
            .filter(|&&key| key != keys[lost])
            .for_each(|key| assert_eq!(rig.get(key).unwrap(), key.as_bytes()));
        assert_eq!(rig.put("new", b"value"), Err(Error::ReadOnly));
        assert_eq!(block_on(rig.store.checkpoint()), Err(Error::ReadOnly));
        assert!(block_on(rig.store.add_device(disk("b", MIB))).is_err());
        assert_eq!(writes(&rig.close()), before);
    }
}

#[test]
fn damage_that_runs_to_the_end_of_the_log_is_not_taken_for_its_end() {
    for crashed in [false, true] {
        let rig = Rig::new(&[disk("a", 2 * MIB)]);
        let [_, lost] = ["kept", "lost"].map(|key| rig.put(key, b"value").map(|()| last_batch(&rig)).unwrap());
        let disks = rig.disks.clone();
        if crashed {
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
        let error = refusal(&disks, options(Mode::Existing));
        assert!(matches!(error, OpenError::Damaged { part: "log", offset, .. } if offset == lost.byte_offset()));
        let rig = Rig::open(&disks, Mode::Salvage);
        assert_eq!(
            (rig.get("kept").unwrap(), rig.store.status().losses.len()),
            (b"value".to_vec(), 1)
        );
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
    rig.put("relabelled", b"new").unwrap();
    let lost_object = last_batch(&rig);
    rig.complete(&upload).unwrap();
    let description = Description {
        time_ms: 1,
        attributes: b"of the new bytes",
    };
    block_on(
        rig.store
            .describe_object(&rig.object("relabelled").unwrap(), description),
    )
    .unwrap();
    let disks = rig.close();
    [lost_part, lost_object]
        .into_iter()
        .for_each(|batch| flip(&disks, batch, 60));

    let rig = Rig::open(&disks, Mode::Salvage);
    assert!(rig.object("joined").is_none());
    assert_eq!(rig.get("relabelled").unwrap(), b"old");
    assert_eq!(rig.object("relabelled").unwrap().attributes(), b"");
}

#[test]
fn a_damaged_checkpoint_refuses_to_open_and_a_salvage_loses_one_frame_of_it() {
    let rig = Rig::new(&[disk("a", 16 * MIB)]);
    let key = |number: u64| format!("{number:01000}");
    (0..800).for_each(|number| rig.put(&key(number), &pattern(number, 10)).unwrap());
    block_on(rig.store.checkpoint()).unwrap();
    let disks = rig.close();
    let ([root, spare], frames) = checkpoint(&disks);
    assert!(frames.len() > 3 && root.block().abs_diff(spare.block()) > 256);

    flip(&disks, root, 100);
    let rig = Rig::open(&disks, Mode::Existing);
    assert_eq!(rig.store.status().objects, 800);
    rig.close();
    // From here on it is the other copy that stays damaged.
    [root, spare].into_iter().for_each(|copy| flip(&disks, copy, 100));

    for address in [root, frames[0].extent.start, frames[1].extent.start] {
        flip(&disks, address, 100);
        let error = refusal(&disks, options(Mode::Existing));
        assert!(
            matches!(error, OpenError::Damaged { part: "checkpoint", offset, .. } if offset == address.byte_offset())
        );
        if address != root {
            let rig = Rig::open(&disks, Mode::Salvage);
            let snapshot = rig.store.snapshot();
            // The first frame holds the bucket's own entry.
            let bucket = snapshot.buckets("").next().unwrap();
            assert_eq!(bucket.name().starts_with("lost-"), address == frames[0].extent.start);
            assert!((800 - Frame::BYTES_MAX / 1000..800).contains(&snapshot.objects(&bucket, b"").count()));
            for object in snapshot.objects(&bucket, b"") {
                let bytes = block_on(data::read(&rig.local, &object.content, 0..10)).unwrap();
                assert_eq!(bytes, pattern(object.key().parse().unwrap(), 10));
            }
            rig.close();
        }
        flip(&disks, address, 100);
    }
}
