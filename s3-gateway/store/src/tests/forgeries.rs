//! Whole stores whose metadata passes its checksums and holds anything at all. Each works, or is refused for a reason
//! that fits the forgery. None makes the store panic.

use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;

use super::decoders::{BATCH_CHECKSUM_OFFSET, SECTOR_CHECKSUM_OFFSET, mutate, seal};
use super::*;
use crate::format::{BatchHeader, Directory, Found, Link, RESERVED_BLOCKS, SUPERBLOCK_COPIES, Superblock, checksum};
use crate::simulator::medium::Medium;
use crate::simulator::scheduler::one_of;

/// The structure that is changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Forged {
    Superblock,
    Directory,
    Frame,
    BatchHeader,
    BatchRecords,
}

/// A store that has every kind of record, in its checkpoint and in its log.
fn varied_store() -> Disk {
    let rig = Rig::new(&[disk("a", MIB)]);
    let add_entries = |key: &str| {
        rig.put(key, &pattern(1, 70_000)).unwrap();
        block_on(rig.store.describe_object(&rig.object(key).unwrap(), PLAIN)).unwrap();
        let completed = rig.start_upload(&format!("{key} joined"));
        let open = rig.start_upload("open");
        rig.put_part(&completed, 1, b"part").unwrap();
        rig.put_part(&completed, 2, b"part").unwrap();
        rig.put_part(&open, 1, b"part").unwrap();
        rig.complete(&completed).unwrap();
        rig.copy(&format!("{key} joined"), "copy").unwrap();
        rig.rename("copy", &format!("{key} renamed")).unwrap();
        rig.configure(key.len() as u64 * MIB, true);
    };
    add_entries("checkpoint");
    rig.checkpoint();
    add_entries("log");
    rig.close().remove(0)
}

/// Changes one batch of the eleven that follow the checkpoint.
fn forge_batch(medium: &mut Medium, superblock: &Superblock, forged: Forged) {
    let ring_block = superblock.log_start.block + fastrand::u32(..11);
    medium.alter(RESERVED_BLOCKS + u64::from(ring_block), |block| {
        let header = BatchHeader::decode(block).unwrap();
        let records = BatchHeader::BYTES..BatchHeader::BYTES + header.payload_bytes as usize;
        if forged == Forged::BatchHeader {
            // The sequence, the epoch and the length.
            mutate(&mut block[20..36]);
        } else {
            mutate(&mut block[records.clone()]);
        }
        let sum = checksum(&block[records]);
        block[36..40].copy_from_slice(&sum.to_le_bytes());
        seal(block, BATCH_CHECKSUM_OFFSET);
    });
}

/// Changes one structure, and makes every checksum above it agree.
fn forge(medium: &mut Medium, forged: Forged) {
    let Found::Valid(mut superblock) = Superblock::decode(medium.read(0, 0)) else {
        panic!("the original has no superblock");
    };
    let copies = superblock.checkpoint.unwrap().copies;
    let mut directory = Directory::decode(medium.read(copies[0].block(), 0)).unwrap();

    if matches!(forged, Forged::BatchHeader | Forged::BatchRecords) {
        forge_batch(medium, &superblock, forged);
    }
    if forged == Forged::Frame {
        let frame = &mut directory.frames[0];
        medium.alter(frame.extent.start.block(), |block| {
            let records = &mut block[..frame.bytes as usize];
            mutate(records);
            frame.checksum = checksum(records);
        });
    }

    let mut directory = directory.encode();
    if forged == Forged::Directory {
        // The link, the count and the one frame.
        mutate(&mut directory[..48]);
    }
    medium.alter(copies[0].block(), |block| block.copy_from_slice(&directory));
    superblock.checkpoint = Some(Link {
        copies,
        checksum: checksum(&directory),
    });

    let mut sector = superblock.encode();
    if forged == Forged::Superblock {
        mutate(&mut sector[8..96]);
        seal(&mut sector, SECTOR_CHECKSUM_OFFSET);
    }
    for copy in SUPERBLOCK_COPIES {
        medium.alter(copy, |block| block[..sector.len()].copy_from_slice(&sector));
    }
}

/// Opens a store and reads every object.
fn open_and_scrub(disk: &Disk, mode: Mode) -> Result<Store<Disk>, OpenError> {
    let (store, owner) = block_on(Store::open(std::slice::from_ref(disk), options(mode)))?;
    scheduler::spawn(owner.run());
    block_on(data::local(&store, 2, 1).scrub(&Mutex::default())).unwrap();
    Ok(store)
}

/// Uses every entry in a change, and then writes a checkpoint.
fn change_everything(store: &Store<Disk>) -> Result<(), Error> {
    let snapshot = store.snapshot();
    for bucket in snapshot.buckets("") {
        for upload in snapshot.uploads(&bucket, b"") {
            let parts: Vec<_> = snapshot.parts(&upload, 0).collect();
            match block_on(store.complete_upload(&upload, &parts, PLAIN, None)) {
                // A forgery may give two uploads one id, and the first has then taken the parts of both.
                Ok(()) | Err(Error::Changed) => {}
                Err(error) => return Err(error),
            }
        }
        for object in snapshot.objects(&bucket, b"") {
            block_on(store.delete_object(&bucket, object.key(), None))?;
        }
    }
    drop(snapshot);
    block_on(store.checkpoint())
}

/// Names the kind of an error that a forgery can cause, and panics at any other.
fn kind_of(error: &OpenError) -> &'static str {
    match error {
        OpenError::Damaged { part, .. } => part,
        OpenError::SuperblocksDamaged(_) => "superblock",
        OpenError::NewerFormat { .. } | OpenError::UnknownFeatures { .. } => "newer format",
        OpenError::TooSmall { .. } | OpenError::Missing { .. } => "devices",
        OpenError::Store(Error::Io { .. }) => "address outside the devices",
        _ => panic!("no forgery explains this: {error}"),
    }
}

/// Opens a forged store in both ways, and returns what became of the ordinary open.
fn verdict(disk: &Disk, forged: Forged) -> &'static str {
    let writes_before = disk.state().writes;
    match open_and_scrub(disk, Mode::Salvage) {
        Ok(store) => assert_eq!(change_everything(&store), Err(Error::ReadOnly)),
        Err(error) => assert_eq!(forged, Forged::Superblock, "a salvage gave up: {error}"),
    }
    assert_eq!(disk.state().writes, writes_before, "a salvage wrote");

    match open_and_scrub(disk, Mode::Existing) {
        Ok(store) => {
            change_everything(&store).unwrap();
            "works"
        }
        Err(error) => {
            assert_eq!(disk.state().writes, writes_before, "an open that was refused wrote");
            kind_of(&error)
        }
    }
}

#[test]
fn forged_metadata_works_or_is_refused_for_a_reason_that_fits() {
    let original = varied_store();
    let mut seen = BTreeSet::new();
    for seed in 0..4000 {
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            scheduler::reset(seed);
            let forged = one_of(&[
                Forged::Superblock,
                Forged::Directory,
                Forged::Frame,
                Forged::BatchHeader,
                Forged::BatchRecords,
                Forged::BatchRecords,
            ]);
            let copy = copy_of(&original, "a", MIB);
            forge(&mut copy.state().medium, forged);
            (forged, verdict(&copy, forged))
        }));
        seen.insert(outcome.unwrap_or_else(|_| panic!("seed {seed}")));
    }

    let expected = BTreeSet::from([
        (Forged::Superblock, "works"),
        (Forged::Superblock, "superblock"),
        (Forged::Superblock, "newer format"),
        (Forged::Superblock, "devices"),
        (Forged::Superblock, "checkpoint"),
        (Forged::Superblock, "log"),
        (Forged::Superblock, "index"),
        (Forged::Superblock, "address outside the devices"),
        (Forged::Directory, "works"),
        (Forged::Directory, "checkpoint"),
        (Forged::Directory, "index"),
        (Forged::Directory, "address outside the devices"),
        (Forged::Frame, "works"),
        (Forged::Frame, "checkpoint"),
        (Forged::Frame, "index"),
        (Forged::BatchHeader, "works"),
        (Forged::BatchHeader, "log"),
        (Forged::BatchRecords, "works"),
        (Forged::BatchRecords, "log"),
        (Forged::BatchRecords, "index"),
    ]);
    assert_eq!(seen, expected);
}
