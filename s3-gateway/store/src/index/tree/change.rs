//! Setting and removing entries. Each step keeps the invariants of `shape.rs`, and those of `debts.rs`.
//!
//! The entries and children of an owned node may be borrowed, so none may be dropped here: that would free it twice.

use triomphe::Arc;

use super::debts::{Debts, Owned};
use super::separators::{self, CHILDREN_MAX, Separators};
use super::shape::{Branch, Child, ENTRIES_MAX, Leaf, Node, search, search_fetched};
use crate::index::entry::Entry;

/// The upper part of a node that had grown too large, and the key that it starts at.
pub struct Overflow {
    separator: Vec<u8>,
    upper: Node,
}

/// Where an entry goes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Place {
    ByKey,
    /// Behind all others, as the caller has checked.
    Last,
}

impl Place {
    /// How many of so many items stay in a node that is split. Keys that arrive in order leave their nodes nearly full.
    fn kept_of(self, count: usize) -> usize {
        match self {
            Self::ByKey => count / 2,
            Self::Last => count - (count / 8).max(2),
        }
    }
}

/// Fills an empty leaf. If the entries are too many, it gets the first `kept`, and the others overflow.
fn fill_leaf(leaf: &mut Leaf, mut entries: Vec<Entry>, kept: usize) -> Option<Overflow> {
    let mut overflow = None;
    if entries.len() > ENTRIES_MAX {
        overflow = Some(Overflow {
            separator: separators::between(entries[kept - 1].key(), entries[kept].key()),
            upper: Node::Leaf(Arc::new(entries.drain(kept..).collect())),
        });
    }
    leaf.extend(entries);
    overflow
}

/// A branch with these children and the separators between them. If they are too many, it has the first `kept`, and
/// the others overflow.
fn branches(mut children: Vec<Child>, mut keys: &[&[u8]], kept: usize, borrows: bool) -> (Branch, Option<Overflow>) {
    let branch = |children, keys| Branch {
        separators: Separators::of(keys),
        borrowed: if borrows { u32::MAX } else { 0 },
        children,
    };
    let mut overflow = None;
    if children.len() > CHILDREN_MAX {
        let upper = branch(children.drain(kept..).collect(), &keys[kept..]);
        overflow = Some(Overflow {
            separator: keys[kept - 1].to_vec(),
            upper: Node::Branch(Arc::new(upper)),
        });
        keys = &keys[..kept - 1];
    }
    (branch(children.into_iter().collect(), keys), overflow)
}

/// The new root, after the old one has overflowed.
pub fn root_above(lower: Node, overflow: Overflow) -> Node {
    let children = [lower, overflow.upper].map(|node| Child { node, oldest_use: 0 });
    let (root, _) = branches(children.into(), &[&overflow.separator], 2, false);
    Node::Branch(Arc::new(root))
}

/// Whether a node is so empty that it should be joined with a neighbour.
fn is_sparse(node: &Node) -> bool {
    match node {
        Node::Leaf(leaf) => leaf.len() <= ENTRIES_MAX / 3,
        Node::Branch(branch) => branch.children.len() <= CHILDREN_MAX / 3,
    }
}

/// Sets an entry. The entry that had its key is put in `replaced`.
pub fn insert(
    node: Owned<'_>,
    entry: Entry,
    place: Place,
    debts: &mut Debts,
    replaced: &mut Option<Entry>,
) -> Option<Overflow> {
    match node {
        Owned::Leaf(leaf) => {
            let found = match place {
                Place::ByKey => search_fetched(leaf, entry.key()),
                Place::Last => Err(leaf.len()),
            };
            let index = match found {
                Ok(index) => {
                    *replaced = Some(debts.drop_later(std::mem::replace(&mut leaf[index], entry)));
                    return None;
                }
                Err(index) => index,
            };
            let entry = leaf.try_insert(index, entry).err()?.element();
            let mut entries = Vec::with_capacity(ENTRIES_MAX + 1);
            entries.extend(leaf.drain(..));
            entries.insert(index, entry);
            fill_leaf(leaf, entries, place.kept_of(ENTRIES_MAX + 1))
        }
        Owned::Branch(branch) => {
            let index = match place {
                Place::ByKey => branch.separators.child_for(entry.key()),
                Place::Last => branch.children.len() - 1,
            };
            let oldest_use = &mut branch.children[index].oldest_use;
            *oldest_use = entry.last_use().min(*oldest_use);
            let overflow = insert(debts.own_child(branch, index), entry, place, debts, replaced)?;
            adopt(branch, index, overflow, place)
        }
    }
}

pub fn remove(node: Owned<'_>, key: &[u8], debts: &mut Debts) -> Option<Entry> {
    match node {
        Owned::Leaf(leaf) => {
            let index = search(leaf, key).ok()?;
            Some(debts.drop_later(leaf.remove(index)))
        }
        Owned::Branch(branch) => {
            let index = branch.separators.child_for(key);
            let removed = remove(debts.own_child(branch, index), key, debts)?;
            if is_sparse(&branch.children[index].node) {
                level(branch, index.saturating_sub(1), debts);
            }
            Some(removed)
        }
    }
}

/// Gives a branch the overflow of its child at `index`.
fn adopt(branch: &mut Branch, index: usize, overflow: Overflow, place: Place) -> Option<Overflow> {
    let mut keys = branch.separators.to_vec();
    keys.insert(index, &overflow.separator);
    let mut children = Vec::with_capacity(CHILDREN_MAX + 1);
    children.extend(branch.children.drain(..));
    let upper = Child {
        node: overflow.upper,
        oldest_use: children[index].oldest_use,
    };
    children.insert(index + 1, upper);
    let (lower, overflow) = branches(children, &keys, place.kept_of(CHILDREN_MAX + 1), branch.borrowed != 0);
    *branch = lower;
    overflow
}

/// Joins the child at `index` with the next, or evens them out.
fn level(branch: &mut Branch, index: usize, debts: &mut Debts) {
    debts.own_child(branch, index + 1);
    let mut upper = branch.children.remove(index + 1);
    // The children behind it have moved away from their bits.
    if branch.borrowed != 0 {
        branch.borrowed |= u32::MAX << (index + 1);
    }
    let oldest_use = upper.oldest_use.min(branch.children[index].oldest_use);
    branch.children[index].oldest_use = oldest_use;

    let old_separators = branch.separators.clone();
    let mut keys = old_separators.to_vec();
    let lower = debts.own_child(branch, index);
    branch.separators = match join(lower, keys.remove(index), debts.own_detached(&mut upper.node)) {
        None => Separators::of(&keys),
        Some(Overflow { separator, upper: node }) => {
            branch.children.insert(index + 1, Child { node, oldest_use });
            keys.insert(index, &separator);
            Separators::of(&keys)
        }
    };
}

/// Empties a node into its lower neighbour. If that is too much for one node, half of it overflows.
fn join(lower: Owned<'_>, separator: &[u8], upper: Owned<'_>) -> Option<Overflow> {
    match (lower, upper) {
        (Owned::Leaf(lower), Owned::Leaf(upper)) => {
            let entries: Vec<Entry> = lower.drain(..).chain(upper.drain(..)).collect();
            let half = entries.len() / 2;
            fill_leaf(lower, entries, half)
        }
        (Owned::Branch(lower), Owned::Branch(upper)) => {
            let keys = [lower.separators.to_vec(), vec![separator], upper.separators.to_vec()].concat();
            let children: Vec<Child> = lower.children.drain(..).chain(upper.children.drain(..)).collect();
            let half = children.len() / 2;
            let (joined, overflow) = branches(children, &keys, half, lower.borrowed | upper.borrowed != 0);
            *lower = joined;
            overflow
        }
        _ => unreachable!("all leaves are equally deep"),
    }
}
