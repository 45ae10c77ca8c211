//! Adding a device makes nothing else wait.

use kantele_store::OpenError;

use crate::disk::Disk;
use crate::rig::Rig;

#[test]
fn commits_go_on_while_a_device_is_added_during_a_checkpoint() {
    let rig = Rig::new(32);
    rig.commit_all((0..300).map(|number| rig.put(&number.to_string(), &[1; 1000])));
    // Only a checkpoint's frames are this large.
    let first = rig.store.devices().remove(0);
    first.hold_writes_from(128 << 10);
    let checkpoint = rig.start(async |store| store.checkpoint().await);
    rig.turn_until(|| first.holds_a_write());

    let second = Disk::new("second", 16);
    second.hold_writes_from(0);
    let newcomer = second.clone();
    let addition = rig.start(async |store| store.add_device(newcomer).await);
    rig.turn_until(|| second.holds_a_write());
    rig.commit_one(rig.put("while it is formatted", b"")).unwrap();

    second.release_writes();
    rig.finish(addition).unwrap();
    rig.commit_one(rig.put("while the checkpoint runs", b"")).unwrap();
    assert!(!checkpoint.is_finished());

    // The checkpoint began with one device, and its superblock must still list both.
    first.release_writes();
    rig.finish(checkpoint).unwrap();
    let rig = rig.reopen();
    assert_eq!(rig.store.devices().len(), 2);
    assert_eq!(rig.store.status().objects, 302);
}

#[test]
fn devices_that_are_added_at_once_each_join_once() {
    let rig = Rig::new(32);
    let second = Disk::new("second", 16);
    let newcomers = [second.clone(), second, Disk::new("third", 16)];
    let additions = newcomers.map(|disk| rig.start(async |store| store.add_device(disk).await));
    let outcomes = additions.map(|addition| rig.finish(addition));
    assert!(
        matches!(outcomes, [Ok(()), Err(OpenError::Duplicate { .. }), Ok(())]),
        "{outcomes:?}"
    );
    assert_eq!(rig.reopen().store.devices().len(), 3);
}
