//! A store that is full, or nearly.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::*;
use crate::format::Extent;
use crate::limits::EXTENTS_MAX;
use crate::space::{Shortage, Space};

#[test]
fn a_full_store_refuses_writes_can_delete_and_gets_all_its_space_back() {
    let mut rig = Rig::new(&[disk("a", 3 * MIB), disk("b", 2 * MIB)]);
    let empty = rig.free_bytes();
    // Data runs out first, and then the room for entries that have none.
    let key = |number: usize| format!("{number:0500}");
    let mut stored = 0;
    for bytes in [100_000, 4096, 0] {
        stored += (stored..)
            .take_while(|&number| rig.put(&key(number), &pattern(1, bytes)).is_ok())
            .count();
        assert_eq!(rig.put(&key(stored), &pattern(1, bytes)), Err(Error::Full));
    }
    assert_eq!(rig.free_bytes(), 0);

    rig = rig.reopen();
    block_on(rig.store.checkpoint()).unwrap();
    // The entries without data go first: these deletes wrap the log, and free next to nothing.
    assert!(stored > 2 * LOG_BLOCKS as usize);
    (0..stored).rev().for_each(|number| rig.delete(&key(number)));
    assert_eq!(rig.free_bytes(), empty);
    rig.put("all of it", &pattern(2, kantele_runtime::to_usize(empty) - BLOCK_BYTES))
        .unwrap();
}

#[test]
fn long_churn_at_ninety_percent_full_keeps_working() {
    let mut rig = Rig::new(&[disk("a", 10 * MIB), disk("b", 6 * MIB)]);
    let (empty, capacity) = (rig.free_bytes(), rig.store.status().capacity_bytes);
    let mut objects = BTreeMap::new();
    for number in 0..12_000u64 {
        let bytes = fastrand::usize(..[5000, 5000, 50_000, 500_000][fastrand::usize(..4)]);
        while rig.store.status().free_bytes < capacity / 10 + bytes as u64 {
            let victim: u64 = *fastrand::choice(objects.keys()).unwrap();
            objects.remove(&victim);
            rig.delete(&victim.to_string());
        }
        rig.put(&number.to_string(), &pattern(number, bytes)).unwrap();
        objects.insert(number, bytes);
        if number % 3000 == 2999 {
            rig = rig.reopen();
        }
    }
    assert!(rig.free_bytes() < capacity / 6);
    for (number, bytes) in objects {
        assert!(rig.get(&number.to_string()).unwrap() == pattern(number, bytes));
        rig.delete(&number.to_string());
    }
    assert_eq!(rig.free_bytes(), empty);
}

#[test]
fn an_object_of_four_kibibytes_takes_at_most_eight() {
    let rig = Rig::new(&[disk("a", 16 * MIB)]);
    let stored = (0..)
        .take_while(|number| rig.put(&format!("{number:040}"), &[1; 4096]).is_ok())
        .count();
    assert!(16 * MIB / stored as u64 <= 8192, "only {stored} fit");
}

#[test]
fn an_upload_that_is_given_up_leaks_nothing() {
    let rig = Rig::new(&[disk("a", 4 * MIB)]);
    let empty = rig.free_bytes();
    let mut writer = block_on(rig.local.writer(MIB)).unwrap();
    block_on(async { writer.write(rig.local.pool().acquire().await.unwrap(), 65_536).await }).unwrap();
    drop(writer);
    let upload = rig.start_upload("key");
    rig.put_part(&upload, 1, &pattern(1, 100_000)).unwrap();
    block_on(rig.store.abort_upload(&upload)).unwrap();
    assert_eq!(rig.free_bytes(), empty);
}

#[test]
fn free_space_in_too_many_fragments_is_refused_as_that() {
    let (space, blocks) = (Arc::new(Space::default()), 4 * EXTENTS_MAX as u64);
    space.add_device(0..blocks, true);
    assert!(
        (0..blocks)
            .step_by(2)
            .all(|block| space.claim(Extent::block(Address::new(0, block))))
    );
    space.start_accounting(blocks / 2, 0, 0);
    let most = u32::try_from(EXTENTS_MAX).unwrap();
    assert_eq!(
        space.allocate_data(most + 1).err(),
        Some(Shortage::Lasting(Error::Fragmented))
    );
    assert_eq!(space.allocate_data(most).unwrap().extents().len(), EXTENTS_MAX);
}

#[test]
fn deletes_that_are_not_durable_yet_give_data_no_room_that_a_checkpoint_needs() {
    let space = Arc::new(Space::default());
    space.add_device(0..1000, true);
    space.start_accounting(0, 400 * BLOCK_BYTES as u64, 0);
    // A group that has deleted most of the index goes on with a small put.
    space.grow_index(100).unwrap();
    assert_eq!(space.allocate_data(700).err(), Some(Shortage::Lasting(Error::Full)));
}
