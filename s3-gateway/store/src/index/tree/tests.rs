//! The tree against a plain map.

use std::collections::BTreeMap;

use super::*;
use crate::format::HeadBuf;
use crate::space::Content;

/// The last use of each key.
type Model = BTreeMap<Vec<u8>, u64>;

/// Keys of several lengths, of which some start with others.
fn key(number: u32) -> Vec<u8> {
    format!("obucketid{number:o}").into_bytes()
}

fn entry(key: &[u8], last_use: u64) -> Entry {
    let content = Content::empty(&Default::default());
    Entry::new(HeadBuf::new(key, 0, b"").head(), content, last_use)
}

fn oldest_key(tree: &mut Tree, start: &[u8], end: &[u8]) -> Option<Vec<u8>> {
    for _ in 0..1000 {
        match tree.oldest(start, end) {
            Oldest::Found(entry) => return Some(entry.key().to_vec()),
            Oldest::Nothing => return None,
            Oldest::Unfinished => {}
        }
    }
    panic!("the search does not end");
}

fn assert_same_keys(tree: &Tree, model: &Model, start: &[u8]) {
    let expected = model.range(start.to_vec()..).map(|(key, _)| &key[..]);
    assert!(tree.walk_from(start).map(Entry::key).eq(expected));
}

fn any_step(tree: &mut Tree, model: &mut Model, key_count: u32, now: u64, is_shrinking: bool) {
    let any_key = || key(fastrand::u32(..key_count));
    let key = any_key();
    match fastrand::u8(..8) {
        0..4 if !is_shrinking => {
            let was_there = matches!(tree.insert(entry(&key, now)), Insertion::Replaced(_));
            assert_eq!(was_there, model.insert(key, now).is_some());
        }
        0..5 => assert_eq!(tree.remove(&key).map(|entry| entry.last_use()), model.remove(&key)),
        5..7 => {
            assert_eq!(tree.get(&key).map(Entry::last_use), model.get(&key).copied());
            let keys = [key.clone(), any_key(), any_key()];
            let together = tree.get_many(&keys).map(|entry| entry.map(Entry::last_use));
            assert!(together.eq(keys.iter().map(|key| model.get(key).copied())));
            if let Some(entry) = tree.get(&key) {
                entry.set_last_use(now);
                model.insert(key, now);
            }
        }
        _ => {
            let other = any_key();
            let (start, end) = (key.clone().min(other.clone()), key.max(other));
            let expected = model
                .range(start.clone()..end.clone())
                .min_by_key(|(_, last_use)| **last_use);
            assert_eq!(oldest_key(tree, &start, &end).as_ref(), expected.map(|(key, _)| key));
        }
    }
}

#[test]
fn a_tree_is_an_ordered_map_whose_copies_never_change_and_that_knows_its_oldest_entry() {
    for seed in 0..40 {
        fastrand::seed(seed);
        let key_count = [10, 100, 2000][fastrand::usize(..3)];
        let (mut tree, mut model) = (Tree::default(), Model::new());
        let mut copies = Vec::new();
        let mut published = tree.clone();
        for now in 0..12_000 {
            any_step(&mut tree, &mut model, key_count, now, now >= 5000);
            if fastrand::u8(..16) == 0 {
                published.clone_from(&tree);
            }
            if fastrand::u8(..4) == 0 {
                tree.settle_some();
            }
            if now % 500 == 0 {
                assert_same_keys(&tree, &model, &key(fastrand::u32(..key_count)));
                copies.push((tree.clone(), model.clone()));
            }
        }
        for (copy, model) in copies {
            assert_same_keys(&copy, &model, b"");
            let leaves: Vec<_> = copy.into_leaves().collect();
            let keys = leaves.iter().flat_map(|leaf| leaf.iter()).map(Entry::key);
            assert!(keys.eq(model.keys().map(Vec::as_slice)), "seed {seed}");
        }
    }
}

/// A count that is too high leaks its entry, and one that is too low frees it under a copy that still has it.
#[test]
fn every_entry_is_counted_exactly_whenever_copies_are_changed_settled_and_dropped() {
    for seed in 0..if cfg!(miri) { 1 } else { 200 } {
        fastrand::seed(seed);
        let key_count = [60, 600][fastrand::usize(..2)];
        let mut trees = vec![(Tree::default(), Model::new())];
        let mut witnesses = Vec::new();
        for now in 0..2000 {
            // The first tree gets most steps, as the committer's does.
            let chosen = fastrand::usize(..4 * trees.len()).saturating_sub(3 * trees.len());
            let tree_count = trees.len();
            let (tree, model) = &mut trees[chosen];
            match fastrand::u8(..40) {
                0..4 if tree_count < 4 => {
                    let copy = (tree.clone(), model.clone());
                    trees.push(copy);
                }
                0..4 => {
                    let (copy, model) = trees.swap_remove(fastrand::usize(1..tree_count));
                    assert_same_keys(&copy, &model, b"");
                    if fastrand::bool() {
                        copy.into_leaves().take(fastrand::usize(..20)).for_each(drop);
                    }
                }
                4..12 => drop(tree.settle_some()),
                12..24 if now < 1200 => {
                    let key = key(fastrand::u32(..key_count));
                    witnesses.push(entry(&key, now));
                    tree.insert(witnesses.last().unwrap().clone());
                    model.insert(key, now);
                }
                _ => {
                    let key = key(fastrand::u32(..key_count));
                    assert_eq!(tree.remove(&key).is_some(), model.remove(&key).is_some());
                }
            }
        }
        while let Some((tree, model)) = trees.pop() {
            assert_same_keys(&tree, &model, b"");
        }
        assert!(witnesses.iter().all(|entry| entry.count() == 1), "seed {seed}");
    }
}

#[test]
fn a_change_counts_no_neighbour_unless_an_older_copy_outlives_its_settling() {
    let mut tree = Tree::default();
    let neighbour = entry(&key(1), 0);
    tree.insert(neighbour.clone());
    let count = neighbour.count();

    let older = tree.clone();
    tree.insert(entry(&key(2), 0));
    drop(older);
    assert_eq!(neighbour.count(), count);
    tree.debts.settle_all();
    assert_eq!(neighbour.count(), count);

    let older = tree.clone();
    tree.insert(entry(&key(3), 0));
    tree.debts.settle_all();
    assert_eq!(neighbour.count(), count + 1);
    drop(older);
    assert_eq!(neighbour.count(), count);
}

#[test]
fn keys_that_differ_only_late_or_in_trailing_zeros_are_told_apart() {
    for seed in 0..20 {
        fastrand::seed(seed);
        let any_key = || {
            let mut key = b"obucketid".to_vec();
            for _ in 0..fastrand::u8(..4) {
                let byte = [0, 1, 0x7f][fastrand::usize(..3)];
                key.extend(std::iter::repeat_n(byte, fastrand::usize(..12)));
            }
            key
        };
        let (mut tree, mut model) = (Tree::default(), Model::new());
        for _ in 0..1000 {
            let key = any_key();
            assert_eq!(tree.get(&key).is_some(), model.contains_key(&key));
            tree.insert(entry(&key, 0));
            model.insert(key, 0);
        }
        for start in [&b""[..], b"obucket", &any_key(), b"p", &[0xff; 20]] {
            assert_same_keys(&tree, &model, start);
        }
    }
}

#[test]
fn keys_that_arrive_in_order_fill_their_leaves_and_a_search_through_used_entries_takes_slices() {
    let mut tree = Tree::default();
    let key = |number: u64| format!("obucketid{number:05}").into_bytes();
    for number in 0..7000 {
        assert!(matches!(tree.insert(entry(&key(number), number)), Insertion::Appended));
    }
    assert_eq!(tree.clone().into_leaves().count(), 1000);

    for number in (0..7000).rev() {
        tree.get(&key(number)).unwrap().set_last_use(20_000 - number);
    }
    assert!(matches!(tree.oldest(b"o", b"p"), Oldest::Unfinished));
    for number in (0..7000).rev() {
        assert_eq!(oldest_key(&mut tree, b"o", b"p"), Some(key(number)));
        tree.remove(&key(number));
    }
    assert!(tree.root.is_none());
}
