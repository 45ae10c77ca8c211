//! Which devices a store accepts, and what it does when they fail.

use std::sync::Arc;

use super::*;
use crate::format::{SUPERBLOCK_COPIES, VERSION, checksum};
use crate::limits::DEVICES_MAX;
use crate::simulator::disk::Fault;

fn closed_store<const N: usize>(names: [&str; N]) -> [Disk; N] {
    let disks = names.map(|name| disk(name, 2 * MIB));
    let rig = Rig::new(&disks);
    rig.put("key", b"value").unwrap();
    rig.close();
    disks
}

fn copy_of(original: &Disk, name: &str, bytes: u64) -> Disk {
    let copy = disk(name, bytes);
    copy.state().medium = original.state().medium.clone();
    copy
}

fn message(disks: &[&Disk], mode: Mode) -> String {
    refusal(
        &disks.iter().map(|&disk| disk.clone()).collect::<Vec<_>>(),
        options(mode),
    )
    .to_string()
}

#[test]
fn missing_foreign_duplicated_and_shrunk_devices_are_refused_by_name() {
    let ([a, b, c], [_, other]) = (closed_store(["a", "b", "c"]), closed_store(["x", "y"]));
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
            message(&[&a, &other, &c], mode),
            r#"bdev "y" does not belong to the store on bdev "a""#
        );
        assert_eq!(
            message(&[&a, &b, &c, &copy_of(&b, "clone", 2 * MIB)], mode),
            r#"bdevs "b" and "clone" are the same device of the store, or copies of it"#
        );
        assert!(
            message(&[&a, &b, &copy_of(&c, "shrunk", MIB)], mode).starts_with(r#"bdev "shrunk" has 1048576 bytes"#)
        );
    }
    assert!(message(&[&a, &disk("spare", 2 * MIB), &c], Mode::CreateIfBlank).starts_with("device 1 of the store is"));
    assert_eq!(Rig::open(&[c, a, b], Mode::Existing).get("key").unwrap(), b"value");
}

#[test]
fn one_blank_device_that_is_given_twice_is_not_made_two_members() {
    let blank = disk("a", 2 * MIB);
    let opened = block_on(Store::open(
        &[blank.clone(), blank.clone()],
        options(Mode::CreateIfBlank),
    ));
    assert!(matches!(opened.err(), Some(OpenError::Duplicate { .. })));
    assert_eq!(Rig::open(&[blank], Mode::Existing).disks.len(), 1);
}

#[test]
fn a_newer_format_is_refused_even_in_one_copy() {
    let [a] = closed_store(["a"]);
    a.state().medium.alter(SUPERBLOCK_COPIES[1], |block| {
        block[8..12].copy_from_slice(&(VERSION + 1).to_le_bytes());
        let sum = checksum(&block[..508]);
        block[508..512].copy_from_slice(&sum.to_le_bytes());
    });
    for mode in [Mode::CreateIfBlank, Mode::Salvage] {
        assert_eq!(
            message(&[&a], mode),
            r#"bdev "a" has store format 2, and this version of Kantele reads format 1"#
        );
    }
}

#[test]
fn a_device_that_is_not_blank_is_never_formatted() {
    let rig = Rig::new(&[disk("a", 2 * MIB)]);
    let bytes = 1 << 30;
    // A partition table, a file system's superblock, and the end, where RAID and GPT keep theirs.
    for offset in [510, 65_600, 40 * MIB, bytes - 1] {
        let used = [disk("used", bytes)];
        flip(&used, Address::new(0, 0), kantele_runtime::to_usize(offset));
        let blank_and_used = [disk("blank", 2 * MIB), used[0].clone()];
        let errors = [
            refusal(&blank_and_used, options(Mode::CreateIfBlank)),
            block_on(rig.store.add_device(used[0].clone())).unwrap_err(),
        ];
        for error in errors {
            assert!(matches!(error, OpenError::NotBlank { device, offset: at } if device == "used" && at == offset));
        }
        assert_eq!(writes(&used), 0);
    }
    assert!(
        matches!(refusal(&[disk("new", 2 * MIB)], options(Mode::Existing)), OpenError::Blank(name) if name == "new")
    );
}

#[test]
fn unsuitable_devices_are_refused() {
    let refusal = |disks: &[Disk]| refusal(disks, options(Mode::CreateIfBlank));
    assert!(matches!(refusal(&[]), OpenError::DeviceCount));
    assert!(matches!(refusal(&[disk("tiny", 200_000)]), OpenError::TooSmall { .. }));
    for block_bytes in [520, 8192] {
        assert!(matches!(
            refusal(&[Disk::new("odd", Kind::Garbling, block_bytes, MIB)]),
            OpenError::BlockSize { .. }
        ));
    }
    let disks: Vec<_> = (0..=DEVICES_MAX).map(|number| disk(&number.to_string(), MIB)).collect();
    assert!(matches!(refusal(&disks), OpenError::DeviceCount));
    let rig = Rig::new(&disks[1..]).reopen();
    assert!(matches!(
        block_on(rig.store.add_device(disks[0].clone())),
        Err(OpenError::DeviceCount)
    ));
}

#[test]
fn a_device_that_is_added_takes_data_at_once_and_is_needed_from_then_on() {
    let (a, b) = (disk("a", 2 * MIB), Disk::new("b", Kind::Garbling, 512, 4 * MIB));
    let (rig, bytes) = (Rig::new(std::slice::from_ref(&a)), pattern(1, 4 << 20));
    assert_eq!(rig.put("key", &bytes), Err(Error::Full));
    block_on(rig.store.add_device(b.clone())).unwrap();
    rig.put("key", &bytes).unwrap();
    rig.close();
    assert!(message(&[&a], Mode::Existing).starts_with("device 1 of the store is missing"));
    assert!(Rig::open(&[b, a], Mode::Existing).get("key").unwrap() == bytes);
}

#[test]
fn a_failed_flush_stops_writes_and_keeps_reads_until_the_store_is_opened_again() {
    // The flush of the data, and that of the log.
    for countdown in [0, 1] {
        let rig = Rig::new(&[Disk::new("a", Kind::Mirror, 512, 2 * MIB)]);
        rig.put("key", b"old").unwrap();
        rig.disks[0].state().fault = Some((Fault::FailedFlush, countdown));
        let error = rig.put("key", b"new").unwrap_err();
        assert!(matches!(error, Error::Halted(_)) && error.to_string().contains(r#"could not flush bdev "a""#));

        let before = writes(&rig.disks);
        assert_eq!(rig.put("other", b"new"), Err(error.clone()));
        assert_eq!(
            block_on(rig.store.delete_object(&rig.bucket(), "key", None)),
            Err(error.clone())
        );
        assert_eq!(block_on(rig.store.checkpoint()), Err(error.clone()));
        assert_eq!(rig.store.status().refusal, Some(error));
        assert_eq!(rig.get("key").unwrap(), b"old");
        let disks = rig.close();
        assert_eq!(writes(&disks), before);

        let rig = Rig::open(&disks, Mode::Existing);
        assert!([&b"old"[..], b"new"].contains(&&rig.get("key").unwrap()[..]));
        rig.put("other", b"new").unwrap();
    }
}

#[test]
fn no_flush_succeeds_beside_or_after_one_that_fails() {
    use crate::disks::Barrier;
    for seed in 0..100 {
        scheduler::reset(seed);
        let devices = vec![disk("a", MIB), disk("b", MIB)];
        devices[0].state().fault = Some((Fault::FailedFlush, 0));
        let disks =
            crate::disks::members::metadata_disks(Arc::new(devices.into()), Arc::new(crate::Lease::unlimited()))
                .unwrap();
        let flushes =
            futures_util::future::join(disks.flush(Barrier::Checkpoint, [0, 1]), disks.flush(Barrier::Log, [0]));
        assert!(matches!(block_on(flushes), (Err(_), Err(_))));
    }
}

#[test]
fn a_failed_write_of_data_fails_that_upload_alone() {
    let rig = Rig::new(&[disk("a", 2 * MIB)]);
    rig.disks[0].state().fault = Some((Fault::FailedWrite, 0));
    assert!(matches!(rig.put("key", b"value"), Err(Error::Io { device, .. }) if device == "a"));
    rig.put("key", b"value").unwrap();
}
