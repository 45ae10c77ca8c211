//! The features of format 2, and the move to it.

use super::*;
use crate::format::{Found, SUPERBLOCK_COPIES, Superblock};
use crate::{Change, Features, SettingsFields};

fn superblock_copies(disk: &Disk) -> Vec<Superblock> {
    let medium = &disk.state().medium;
    let decode = |block| match Superblock::decode(medium.read(block, 0)) {
        Found::Valid(superblock) => Some(superblock),
        _ => None,
    };
    SUPERBLOCK_COPIES.into_iter().filter_map(decode).collect()
}

/// Leaves the store's free space in single blocks.
fn crumble(rig: &Rig) {
    let stored = rig.fill(|number| format!("crumb {number}"), &[1; 4096]);
    for number in (0..stored).step_by(2) {
        rig.delete(&format!("crumb {number}"));
    }
    rig.checkpoint();
}

#[test]
fn a_copy_takes_no_room_and_its_extents_are_freed_with_the_last_object_that_has_them() {
    for is_checkpointed in [false, true] {
        let rig = Rig::new(&[disk("a", 4 * MIB), disk("b", 4 * MIB)]);
        let empty = rig.free_bytes();
        let upload = rig.start_upload("joined");
        for (number, bytes) in [(1, 0), (2, 2 << 20), (3, 100)] {
            rig.put_part(&upload, number, &pattern(1, bytes)).unwrap();
        }
        rig.complete(&upload).unwrap();
        rig.put("short", &pattern(2, 9000)).unwrap();
        rig.put("empty", b"").unwrap();

        let free = rig.free_bytes();
        let originals = ["joined", "short", "empty"].map(|key| (key, rig.get(key).unwrap()));
        for (key, _) in &originals {
            rig.copy(key, &format!("{key} copy")).unwrap();
            rig.rename(key, &format!("{key} renamed")).unwrap();
        }
        if is_checkpointed {
            rig.checkpoint();
        }
        let rig = rig.cut_power();
        assert_eq!(rig.free_bytes(), free);

        for (key, bytes) in originals {
            assert!(rig.object(key).is_none());
            rig.delete(&format!("{key} renamed"));
            assert!(rig.get(&format!("{key} copy")).unwrap() == bytes);
        }
        assert_eq!(rig.free_bytes(), free);
        for key in ["joined copy", "short copy", "empty copy"] {
            rig.delete(key);
        }
        assert_eq!(rig.free_bytes(), empty);
    }
}

#[test]
fn free_space_in_crumbs_takes_a_large_object_whose_map_is_checked_at_a_mount() {
    let rig = Rig::new(&[disk("a", 8 * MIB)]);
    crumble(&rig);
    let free = rig.free_bytes();
    let bytes = pattern(1, kantele_runtime::to_usize(free) - 4 * BLOCK_BYTES);
    rig.put("large", &bytes).unwrap();
    assert_eq!(rig.content("large").recorded_extents().count(), 3);
    let memory_bytes = rig.store.status().index_memory_bytes;

    let rig = rig.cut_power();
    rig.checkpoint();
    let rig = rig.reopen();
    assert!(rig.get("large").unwrap() == bytes);
    assert_eq!(rig.store.status().index_memory_bytes, memory_bytes);

    let map = rig.content("large").recorded_extents().last().unwrap().start;
    let disks = rig.close();
    flip(&disks, map, 4095);
    let error = refusal(&disks, options(Mode::Existing)).to_string();
    assert!(error.contains("a map of extents fails its checksum"), "{error}");
    let salvaged = Rig::open(&disks, Mode::Salvage);
    assert!(salvaged.object("large").is_none() && salvaged.get("crumb 1").is_ok());

    flip(&salvaged.close(), map, 4095);
    let rig = Rig::open(&disks, Mode::Existing);
    rig.delete("large");
    assert_eq!(rig.free_bytes(), free);
}

/// The blocks that a store of so many objects writes for each overwrite of an empty one, when they come one at a time.
fn blocks_per_lone_put(objects: usize) -> f64 {
    let rig = Rig::new(&[disk("a", 64 * MIB)]);
    let key = |number: usize| format!("{:0100}", number % objects);
    for number in 0..objects {
        rig.put(&key(number), b"").unwrap();
    }
    let blocks_before = rig.disks[0].state().blocks_written;
    for number in 0..8000 {
        rig.put(&key(number), b"").unwrap();
    }
    let blocks = rig.disks[0].state().blocks_written - blocks_before;
    assert_eq!(rig.store.status().checkpoint_waits, 0);
    assert_eq!(rig.cut_power().store.status().objects, objects as u64);
    blocks as f64 / 8000.0
}

/// Without spills, this log would need a checkpoint for every 32 writes, and the larger store 45 blocks for each.
#[test]
fn the_metadata_that_a_write_costs_does_not_grow_with_the_store() {
    for objects in [2000, 40_000] {
        let blocks = blocks_per_lone_put(objects);
        assert!(blocks < 2.0, "{blocks} blocks with {objects} objects");
    }
}

#[test]
fn damage_to_a_spill_is_refused_and_can_be_salvaged() {
    let rig = Rig::new(&[disk("a", 8 * MIB)]);
    for number in 0..400 {
        rig.put(&format!("{number:0100}"), b"").unwrap();
    }
    let disks = rig.close();
    let chain = superblock_copies(&disks[0])[0].spills.unwrap();
    assert!(chain.directory_blocks > 1);
    let block = disks[0].state().medium.read(chain.newest.copies[0].block(), 0).to_vec();
    let frame = crate::format::Directory::decode(&block).unwrap().frames[0];

    flip(&disks, frame.extent.start, 0);
    let error = refusal(&disks, options(Mode::Existing)).to_string();
    assert!(error.starts_with("the spilled log is damaged"), "{error}");
    let objects = Rig::open(&disks, Mode::Salvage).store.status().objects;
    assert!((350..400).contains(&objects), "{objects}");
}

/// Starts the first change that needs a feature.
fn start_move(rig: &Rig, feature: Features) {
    let (store, local, bucket) = (rig.store.clone(), rig.local.clone(), rig.bucket());
    let source = rig.object("object").unwrap();
    scheduler::spawn(async move {
        if feature == Features::LINKS {
            let copy = Change::copy_object(&source, &bucket, "new", PLAIN, None)?;
            store.commit_one(copy).await?;
            store.checkpoint().await
        } else if feature == Features::BUCKET_SETTINGS {
            let fields = SettingsFields {
                rules: b"rules",
                ..SettingsFields::default()
            };
            store.configure_bucket(&bucket, &Default::default(), fields).await
        } else if feature == Features::MORE_CHECKSUMS {
            store.require_features(feature).await?;
            let content = data::write(&local, b"").await?;
            store.put_object(&bucket, "new", PLAIN, content, None).await
        } else if feature == Features::EXTENT_MAPS {
            let content = data::write(&local, &pattern(3, 400_000)).await?;
            store.put_object(&bucket, "new", PLAIN, content, None).await
        } else {
            for number in 0..LOG_BLOCKS / 2 + 4 {
                let content = data::write(&local, b"").await?;
                store
                    .put_object(&bucket, &number.to_string(), PLAIN, content, None)
                    .await?;
            }
            Ok(())
        }
    });
}

/// A store of format 1, with an object, an open upload and free space in crumbs, whose index is not small.
fn store_of_format_1() -> Disk {
    // A checkpoint after each change keeps the store from spilling while it is filled.
    let rig = Rig::new(&[disk("a", 2 * MIB)]);
    rig.put("object", &pattern(1, 5000)).unwrap();
    rig.put_part(&rig.start_upload("open"), 1, &pattern(2, 5000)).unwrap();
    let mut stored = 0;
    while rig.put(&format!("crumb {stored}"), &[1; 4096]).is_ok() {
        stored += 1;
        rig.checkpoint();
    }
    for number in (0..stored).step_by(2) {
        rig.delete(&format!("crumb {number}"));
        rig.checkpoint();
    }
    assert_eq!(rig.store.status().features, Features::empty());
    rig.close().remove(0)
}

#[test]
fn the_power_can_fail_at_each_step_of_the_move_to_format_2() {
    let original = store_of_format_1();
    for feature in Features::all().iter() {
        let mut cuts_between_copies = 0;
        for seed in 0..4 {
            for steps in 0.. {
                scheduler::reset(seed);
                let rig = Rig::open(&[copy_of(&original, "a", 2 * MIB)], Mode::Existing);
                start_move(&rig, feature);
                let has_finished = !(0..steps).all(|_| scheduler::step());
                fastrand::seed(steps);
                scheduler::kill_process();
                rig.disks[0].state().medium.cut_power();

                let copies = superblock_copies(&rig.disks[0]);
                let have_moved = copies.iter().all(|copy| copy.features.contains(feature));
                cuts_between_copies += usize::from(!have_moved && copies.iter().any(|copy| !copy.features.is_empty()));
                let rig = Rig::open(&rig.disks, Mode::Existing);
                let has_settings = rig.store.snapshot().settings(&rig.bucket()).entry.is_some();
                let uses_feature = has_settings || rig.object("new").is_some() || copies[0].spills.is_some();
                assert!(have_moved || !uses_feature, "{feature:?}, seed {seed}, step {steps}");

                assert!(rig.get("object").unwrap() == pattern(1, 5000));
                let upload = rig.store.snapshot().uploads(&rig.bucket(), b"").next().unwrap();
                rig.complete(&upload).unwrap();
                assert!(rig.get("open").unwrap() == pattern(2, 5000));
                if has_finished {
                    assert!(uses_feature, "{feature:?}");
                    break;
                }
            }
        }
        assert!(cuts_between_copies > 0, "{feature:?}");
    }
}

#[test]
fn a_feature_of_a_later_release_is_refused_by_its_flag() {
    let disks = Rig::new(&[disk("a", MIB)]).close();
    let mut superblock = superblock_copies(&disks[0]).remove(0);
    superblock.features = Features::from_bits_retain(0x102);
    let sector = superblock.encode();
    disks[0]
        .state()
        .medium
        .alter(0, |block| block[..sector.len()].copy_from_slice(&sector));
    let error = refusal(&disks, options(Mode::Salvage));
    assert!(
        matches!(error, OpenError::UnknownFeatures { flags: 0x100, .. }),
        "{error}"
    );
}
