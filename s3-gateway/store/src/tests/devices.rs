//! Which devices a store accepts, and what it does when they fail.

use futures_util::future::join;
use kantele_runtime::to_usize;

use super::decoders::{SECTOR_CHECKSUM_OFFSET, seal};
use super::*;
use crate::disks::Barrier;
use crate::format::{SUPERBLOCK_COPIES, VERSION};
use crate::limits::DEVICES_MAX;
use crate::simulator::disk::Fault;

/// The disks of a store with one object.
fn closed_store<const N: usize>(names: [&str; N]) -> [Disk; N] {
    let disks = names.map(|name| disk(name, 2 * MIB));
    let rig = Rig::new(&disks);
    rig.put("key", b"value").unwrap();
    rig.close();
    disks
}

/// The message of an open that must be refused.
fn message(disks: &[&Disk], mode: Mode) -> String {
    let disks: Vec<Disk> = disks.iter().copied().cloned().collect();
    refusal(&disks, options(mode)).to_string()
}

#[test]
fn missing_foreign_duplicated_and_shrunk_devices_are_refused_by_name() {
    let [a, b, c] = closed_store(["a", "b", "c"]);
    let [_, foreign] = closed_store(["x", "y"]);
    let clone = copy_of(&b, "clone", 2 * MIB);
    let shrunk = copy_of(&c, "shrunk", MIB);
    for mode in [Mode::Existing, Mode::CreateIfBlank, Mode::Salvage] {
        assert_eq!(
            message(&[&b, &c], mode),
            r#"device 0 of the store is missing: it is none of ["b", "c"]"#
        );
        assert_eq!(
            message(&[&a, &c], mode),
            r#"device 1 of the store is missing: it is none of ["a", "c"]"#
        );
        assert_eq!(
            message(&[&b, &a], mode),
            r#"device 2 of the store is missing: it is none of ["b", "a"]"#
        );
        assert_eq!(
            message(&[&a, &foreign, &c], mode),
            r#"bdev "y" does not belong to the store on bdev "a""#
        );
        assert_eq!(
            message(&[&a, &b, &c, &clone], mode),
            r#"bdevs "b" and "clone" are the same device of the store, or copies of it"#
        );
        assert!(message(&[&a, &b, &shrunk], mode).starts_with(r#"bdev "shrunk" has 1048576 bytes"#));
    }

    let blank = disk("spare", 2 * MIB);
    assert!(message(&[&a, &blank, &c], Mode::CreateIfBlank).starts_with("device 1 of the store is"));
    let rig = Rig::open(&[c, a, b], Mode::Existing);
    assert_eq!(rig.get("key").unwrap(), b"value");
}

#[test]
fn one_blank_device_that_is_given_twice_is_not_made_two_members() {
    let blank = disk("a", 2 * MIB);
    let twice = [blank.clone(), blank.clone()];
    let opened = block_on(Store::open(&twice, options(Mode::CreateIfBlank)));
    assert!(matches!(opened.err(), Some(OpenError::Duplicate { .. })));
    assert_eq!(Rig::open(&[blank], Mode::Existing).disks.len(), 1);
}

#[test]
fn a_newer_format_is_refused_even_in_one_copy() {
    let [a] = closed_store(["a"]);
    a.state().medium.alter(SUPERBLOCK_COPIES[1], |block| {
        block[8..12].copy_from_slice(&(VERSION + 1).to_le_bytes());
        seal(block, SECTOR_CHECKSUM_OFFSET);
    });
    for mode in [Mode::CreateIfBlank, Mode::Salvage] {
        assert_eq!(
            message(&[&a], mode),
            r#"bdev "a" has store format 3, and this version of Kantele reads formats up to 2"#
        );
    }
}

#[test]
fn a_device_that_is_not_blank_is_never_formatted() {
    let rig = Rig::new(&[disk("a", 2 * MIB)]);
    let bytes = 1 << 30;
    // A partition table, a file system's superblock, and the end, where RAID and GPT keep theirs.
    for used_offset in [510, 65_600, 40 * MIB, bytes - 1] {
        let used = [disk("used", bytes)];
        flip(&used, Address::new(0, 0), to_usize(used_offset));
        let blank_and_used = [disk("blank", 2 * MIB), used[0].clone()];
        let at_open = refusal(&blank_and_used, options(Mode::CreateIfBlank));
        let at_growth = block_on(rig.store.add_device(used[0].clone())).unwrap_err();
        for error in [at_open, at_growth] {
            let OpenError::NotBlank { device, offset } = error else {
                panic!("unexpected: {error}");
            };
            assert_eq!(device, "used");
            assert_eq!(offset, used_offset);
        }
        assert_eq!(writes(&used), 0);
    }

    let error = refusal(&[disk("new", 2 * MIB)], options(Mode::Existing));
    assert!(matches!(error, OpenError::Blank(name) if name == "new"));
}

#[test]
fn unsuitable_devices_are_refused() {
    let refusal = |disks: &[Disk]| refusal(disks, options(Mode::CreateIfBlank));
    assert!(matches!(refusal(&[]), OpenError::DeviceCount));
    assert!(matches!(refusal(&[disk("tiny", 200_000)]), OpenError::TooSmall { .. }));
    for block_bytes in [520, 8192] {
        let odd = Disk::new("odd", Kind::Garbling, block_bytes, MIB);
        assert!(matches!(refusal(&[odd]), OpenError::BlockSize { .. }));
    }

    let too_many: Vec<_> = (0..=DEVICES_MAX).map(|number| disk(&number.to_string(), MIB)).collect();
    assert!(matches!(refusal(&too_many), OpenError::DeviceCount));
    let rig = Rig::new(&too_many[1..]).reopen();
    let grown = block_on(rig.store.add_device(too_many[0].clone()));
    assert!(matches!(grown, Err(OpenError::DeviceCount)));
}

#[test]
fn a_device_that_is_added_takes_data_at_once_and_is_needed_from_then_on() {
    let a = disk("a", 2 * MIB);
    let b = Disk::new("b", Kind::Garbling, 512, 4 * MIB);
    let bytes = pattern(1, 4 << 20);
    let rig = Rig::new(std::slice::from_ref(&a));
    assert_eq!(rig.put("key", &bytes), Err(Error::Full));
    block_on(rig.store.add_device(b.clone())).unwrap();
    rig.put("key", &bytes).unwrap();
    rig.close();

    assert!(message(&[&a], Mode::Existing).starts_with("device 1 of the store is missing"));
    let rig = Rig::open(&[b, a], Mode::Existing);
    assert!(rig.get("key").unwrap() == bytes);
}

#[test]
fn a_failed_flush_stops_writes_and_keeps_reads_until_the_store_is_opened_again() {
    // The flush of the data, and that of the log.
    for countdown in [0, 1] {
        let rig = Rig::new(&[Disk::new("a", Kind::Mirror, 512, 2 * MIB)]);
        rig.put("key", b"old").unwrap();
        rig.disks[0].state().arm(Fault::FailedFlush, countdown);
        let halt = rig.put("key", b"new").unwrap_err();
        assert!(matches!(halt, Error::Halted(_)));
        assert!(halt.to_string().contains(r#"could not flush bdev "a""#));

        let writes_before = writes(&rig.disks);
        assert_eq!(rig.put("other", b"new"), Err(halt.clone()));
        let deleted = block_on(rig.store.delete_object(&rig.bucket(), "key", None));
        assert_eq!(deleted, Err(halt.clone()));
        assert_eq!(block_on(rig.store.checkpoint()), Err(halt.clone()));
        assert_eq!(rig.store.status().refusal, Some(halt));
        assert_eq!(rig.get("key").unwrap(), b"old");
        let disks = rig.close();
        assert_eq!(writes(&disks), writes_before);

        let rig = Rig::open(&disks, Mode::Existing);
        let value = rig.get("key").unwrap();
        assert!(value == b"old" || value == b"new");
        rig.put("other", b"new").unwrap();
    }
}

#[test]
fn no_flush_succeeds_beside_or_after_one_that_fails() {
    for seed in 0..100 {
        scheduler::reset(seed);
        let devices = vec![disk("a", MIB), disk("b", MIB)];
        devices[0].state().arm(Fault::FailedFlush, 0);
        let disks = crate::disks::members::unleased_disks(devices).unwrap();
        let failing = disks.flush(Barrier::Checkpoint, [0, 1]);
        let beside = disks.flush(Barrier::Log, [0]);
        let (failing, beside) = block_on(join(failing, beside));
        assert!(matches!(failing, Err(Error::Io { action: "flush", .. })));
        assert_eq!(beside, failing);
    }
}

#[test]
fn a_failed_write_of_data_fails_that_upload_alone() {
    let rig = Rig::new(&[disk("a", 2 * MIB)]);
    rig.disks[0].state().arm(Fault::FailedWrite, 0);
    let outcome = rig.put("key", b"value");
    assert!(matches!(outcome, Err(Error::Io { device, .. }) if device == "a"));
    rig.put("key", b"value").unwrap();
}
