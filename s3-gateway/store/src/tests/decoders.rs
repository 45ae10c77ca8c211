//! Metadata that passes its checksums and holds anything at all gives errors, and never a panic.

use std::sync::Mutex;

use super::*;
use crate::format::{
    BatchHeader, Directory, Found, Link, RESERVED_BLOCKS, Record, SUPERBLOCK_COPIES, Superblock, checksum,
};

fn mutate(bytes: &mut [u8]) {
    for _ in 0..fastrand::u8(1..4) {
        let start = fastrand::usize(..bytes.len());
        let end = bytes.len().min(start + [1, 1, 2, 4, 8][fastrand::usize(..5)]);
        match fastrand::u8(..4) {
            0 => bytes[start..end].fill(0),
            1 => bytes[start..end].fill(0xff),
            2 => bytes[start] = bytes[start].wrapping_add(1),
            _ => fastrand::fill(&mut bytes[start..end]),
        }
    }
}

fn seal(bytes: &mut [u8], offset: usize) {
    let sum = checksum(&bytes[..offset]);
    bytes[offset..offset + 4].copy_from_slice(&sum.to_le_bytes());
}

#[test]
fn arbitrary_bytes_are_refused() {
    for seed in 0..20_000 {
        fastrand::seed(seed);
        let mut block = [0; BLOCK_BYTES];
        fastrand::fill(&mut block);
        assert!(BatchHeader::decode(&block).is_none(), "seed {seed}");
        assert!(matches!(Superblock::decode(&block), Found::Nothing), "seed {seed}");
        assert!(Directory::decode(&block).is_err(), "seed {seed}");

        // A plausible length and kind get the decoder past its first checks.
        let (bytes, kind) = (fastrand::u8(..), fastrand::u8(..9));
        block[..5].copy_from_slice(&[bytes, 0, 0, 0, kind]);
        let given = &block[..fastrand::usize(..300)];
        if let Ok(record) = Record::decode(&mut &given[..]) {
            let mut encoded = Vec::new();
            record.encode(&mut encoded);
            assert!(given.starts_with(&encoded), "seed {seed}");
        }
    }
}

/// Has every kind of record, in its checkpoint and in its log.
fn varied_store() -> Disk {
    let rig = Rig::new(&[disk("a", MIB)]);
    for round in ["checkpoint", "log"] {
        rig.put(round, &pattern(1, 70_000)).unwrap();
        block_on(rig.store.describe_object(&rig.object(round).unwrap(), PLAIN)).unwrap();
        let uploads = [rig.start_upload(&format!("{round} joined")), rig.start_upload("open")];
        for (upload, number) in [(0, 1), (0, 2), (1, 1)] {
            rig.put_part(&uploads[upload], number, b"part").unwrap();
        }
        rig.complete(&uploads[0]).unwrap();
        if round == "checkpoint" {
            block_on(rig.store.checkpoint()).unwrap();
        }
    }
    rig.close().remove(0)
}

/// Changes one structure, and makes every checksum above it agree.
fn forge(disk: &Disk) {
    let medium = &mut disk.state().medium;
    let Found::Valid(mut superblock) = Superblock::decode(medium.read(0, 0)) else {
        panic!()
    };
    let copies @ [root, _] = superblock.checkpoint.unwrap().copies;
    let mut directory = Directory::decode(medium.read(root.block(), 0)).unwrap();
    let target = fastrand::u8(..8);
    if target < 2 {
        let frame = &mut directory.frames[0];
        medium.alter(frame.extent.start.block(), |block| {
            mutate(&mut block[..frame.bytes as usize]);
            frame.checksum = checksum(&block[..frame.bytes as usize]);
        });
    } else if target < 6 {
        medium.alter(
            RESERVED_BLOCKS + u64::from(superblock.log_start.block + fastrand::u32(..8)),
            |block| {
                let payload =
                    BatchHeader::BYTES..BatchHeader::BYTES + BatchHeader::decode(block).unwrap().payload_bytes as usize;
                mutate(&mut block[if target == 2 { 20..36 } else { payload.clone() }]);
                let sum = checksum(&block[payload]);
                block[36..40].copy_from_slice(&sum.to_le_bytes());
                seal(block, 40);
            },
        );
    }
    medium.alter(root.block(), |block| {
        block.copy_from_slice(&directory.encode());
        if target == 6 {
            mutate(&mut block[..48]);
        }
        superblock.checkpoint = Some(Link {
            copies,
            checksum: checksum(block),
        });
    });
    let mut sector = superblock.encode();
    if target == 7 {
        mutate(&mut sector[8..96]);
        seal(&mut sector, 508);
    }
    SUPERBLOCK_COPIES
        .into_iter()
        .for_each(|copy| medium.alter(copy, |block| block[..512].copy_from_slice(&sector)));
}

/// Uses every entry, and then writes.
fn exercise(disk: &Disk, mode: Mode) -> Result<(), OpenError> {
    let (store, owner) = block_on(Store::open(std::slice::from_ref(disk), options(mode)))?;
    scheduler::spawn(owner.run());
    block_on(data::local(&store, 2, 1).scrub(&Mutex::default()))?;
    let snapshot = store.snapshot();
    for bucket in snapshot.buckets("") {
        for upload in snapshot.uploads(&bucket, b"") {
            let parts: Vec<_> = snapshot.parts(&upload, 0).collect();
            block_on(store.complete_upload(&upload, &parts, PLAIN, None))?;
        }
        snapshot
            .objects(&bucket, b"")
            .try_for_each(|object| block_on(store.delete_object(&bucket, object.key(), None)))?;
    }
    drop(snapshot);
    Ok(block_on(store.checkpoint())?)
}

#[test]
fn forged_metadata_opens_or_is_refused() {
    let (original, mut opened) = (varied_store(), 0);
    for seed in 0..4000 {
        let survived = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            scheduler::reset(seed);
            let copy = disk("a", MIB);
            copy.state().medium = original.state().medium.clone();
            forge(&copy);
            assert!(exercise(&copy, Mode::Salvage).is_err(), "a salvage took a write");
            exercise(&copy, Mode::Existing).is_ok()
        }));
        opened += u32::from(survived.unwrap_or_else(|_| panic!("seed {seed}")));
    }
    assert!(
        (400..3600).contains(&opened),
        "{opened} opened: the forgeries test one outcome only"
    );
}
