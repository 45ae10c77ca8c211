//! A store that is full, or nearly.

use std::collections::BTreeMap;

use kantele_runtime::to_usize;

use super::*;
use crate::simulator::scheduler::one_of;

#[test]
fn a_full_store_refuses_writes_can_delete_and_gets_all_its_space_back() {
    let rig = Rig::new(&[disk("a", 3 * MIB), disk("b", 2 * MIB)]);
    let empty = rig.free_bytes();
    let key = |number: usize| format!("{number:0500}");
    // Data runs out first, and then the room for entries that have none.
    let mut stored = 0;
    for bytes in [100_000, 4096, 0] {
        stored += rig.fill(|number| key(stored + number), &pattern(1, bytes));
        assert_eq!(rig.put(&key(stored), &pattern(1, bytes)), Err(Error::Full));
    }
    assert_eq!(rig.free_bytes(), 0);

    let rig = rig.reopen();
    rig.checkpoint();
    // The entries without data go first: these deletes wrap the log, and free next to nothing.
    assert!(stored > 2 * LOG_BLOCKS as usize);
    for number in (0..stored).rev() {
        rig.delete(&key(number));
    }
    assert_eq!(rig.free_bytes(), empty);
    // One block goes to the table of checksums, and one to the map of extents.
    let most = to_usize(empty) - 2 * BLOCK_BYTES;
    rig.put("all of it", &pattern(2, most)).unwrap();
}

#[test]
fn long_churn_at_ninety_percent_full_keeps_working() {
    let mut rig = Rig::new(&[disk("a", 10 * MIB), disk("b", 6 * MIB)]);
    let empty = rig.free_bytes();
    let capacity = rig.store.status().capacity_bytes;
    let mut sizes = BTreeMap::new();
    for number in 0..12_000u64 {
        let bytes = fastrand::usize(..one_of(&[5000, 5000, 50_000, 500_000]));
        while rig.store.status().free_bytes < capacity / 10 + bytes as u64 {
            let victim: u64 = *fastrand::choice(sizes.keys()).unwrap();
            sizes.remove(&victim);
            rig.delete(&victim.to_string());
        }
        rig.put(&number.to_string(), &pattern(number, bytes)).unwrap();
        sizes.insert(number, bytes);
        if number % 3000 == 2999 {
            rig = rig.reopen();
        }
    }
    assert!(rig.free_bytes() < capacity / 6);

    for (number, bytes) in sizes {
        let key = number.to_string();
        assert!(rig.get(&key).unwrap() == pattern(number, bytes));
        rig.delete(&key);
    }
    assert_eq!(rig.free_bytes(), empty);
}

#[test]
fn an_object_of_four_kibibytes_takes_at_most_eight() {
    let rig = Rig::new(&[disk("a", 16 * MIB)]);
    let stored = rig.fill(|number| format!("{number:040}"), &[1; 4096]);
    assert!(16 * MIB / stored as u64 <= 8192, "only {stored} fit");
}

#[test]
fn an_upload_that_is_given_up_leaks_nothing() {
    let rig = Rig::new(&[disk("a", 4 * MIB)]);
    let empty = rig.free_bytes();

    let mut writer = block_on(rig.local.writer(MIB)).unwrap();
    block_on(data::append(&rig.local, &mut writer, &pattern(1, 65_536))).unwrap();
    drop(writer);

    let upload = rig.start_upload("key");
    rig.put_part(&upload, 1, &pattern(1, 100_000)).unwrap();
    block_on(rig.store.abort_upload(&upload)).unwrap();
    assert_eq!(rig.free_bytes(), empty);
}
