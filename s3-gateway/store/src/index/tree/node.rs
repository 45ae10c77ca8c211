//! The nodes of the tree, and changing them. A node that another copy of the tree has too is copied first.
//!
//! Invariants:
//! - All leaves are equally deep. No node but the root is empty, and a branch has at least two children.
//! - A child's `oldest_use` was at most the last use of each entry under it, when that entry came there.

use std::hint::black_box;

use arrayvec::ArrayVec;
use triomphe::Arc;

use super::separators::{self, CHILDREN_MAX, Separators};
use crate::index::entry::Entry;

/// The entries of a leaf, which then fills an allocation of 192 bytes. The simulator's leaves are smaller.
const ENTRIES_MAX: usize = if cfg!(test) { 8 } else { 22 };

pub type Leaf = ArrayVec<Entry, ENTRIES_MAX>;

#[derive(Clone)]
pub struct Branch {
    pub separators: Separators,
    pub children: ArrayVec<Child, CHILDREN_MAX>,
}

#[derive(Clone)]
pub struct Child {
    pub node: Node,
    /// No entry under this child was last used before then. `oldest.rs` raises it.
    pub oldest_use: u64,
}

#[derive(Clone)]
pub enum Node {
    Leaf(Arc<Leaf>),
    Branch(Arc<Branch>),
}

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

/// The index of the entry with this key, or else the index that it would get.
pub fn search(leaf: &Leaf, key: &[u8]) -> Result<usize, usize> {
    prefetch(leaf);
    leaf.binary_search_by(|entry| entry.key().cmp(key))
}

/// Fetches all of a leaf's entries into the processor's cache, in little more time than one takes.
pub fn prefetch(leaf: &Leaf) {
    black_box(leaf.iter().map(Entry::prefetch).fold(0, usize::wrapping_add));
}

/// A branch that is this tree's alone.
pub fn own(branch: &mut Arc<Branch>) -> &mut Branch {
    if !branch.is_unique() {
        // As for a leaf's entries, reading the children's counts is quicker than changing them one by one.
        let count_of = |child: &Child| match &child.node {
            Node::Leaf(leaf) => Arc::strong_count(leaf),
            Node::Branch(branch) => Arc::strong_count(branch),
        };
        black_box(branch.children.iter().map(count_of).fold(0, usize::wrapping_add));
    }
    Arc::make_mut(branch)
}

impl Node {
    /// A leaf with these entries. If they are too many, it has the first `kept`, and the others overflow.
    fn leaves(mut entries: Vec<Entry>, kept: usize) -> (Self, Option<Overflow>) {
        let mut overflow = None;
        if entries.len() > ENTRIES_MAX {
            overflow = Some(Overflow {
                separator: separators::between(entries[kept - 1].key(), entries[kept].key()),
                upper: Self::Leaf(Arc::new(entries.drain(kept..).collect())),
            });
        }
        (Self::Leaf(Arc::new(entries.into_iter().collect())), overflow)
    }

    /// As [`Node::leaves`], for a branch with these children and the separators between them.
    fn branches(mut children: Vec<Child>, mut keys: &[&[u8]], kept: usize) -> (Self, Option<Overflow>) {
        let branch = |children, keys| {
            let separators = Separators::of(keys);
            Self::Branch(Arc::new(Branch { separators, children }))
        };
        let mut overflow = None;
        if children.len() > CHILDREN_MAX {
            overflow = Some(Overflow {
                separator: keys[kept - 1].to_vec(),
                upper: branch(children.drain(kept..).collect(), &keys[kept..]),
            });
            keys = &keys[..kept - 1];
        }
        (branch(children.into_iter().collect(), keys), overflow)
    }

    /// The new root, after the old one has overflowed.
    pub fn above(lower: Self, overflow: Overflow) -> Self {
        let children = [lower, overflow.upper].map(|node| Child { node, oldest_use: 0 });
        let (root, _) = Self::branches(children.into(), &[&overflow.separator], 2);
        root
    }

    /// Whether the node is so empty that it should be joined with a neighbour.
    fn is_sparse(&self) -> bool {
        match self {
            Self::Leaf(leaf) => leaf.len() <= ENTRIES_MAX / 3,
            Self::Branch(branch) => branch.children.len() <= CHILDREN_MAX / 3,
        }
    }

    /// Sets an entry. The entry that had its key is put in `replaced`.
    pub fn insert(&mut self, entry: Entry, place: Place, replaced: &mut Option<Entry>) -> Option<Overflow> {
        let (node, overflow) = match self {
            Self::Leaf(leaf) => {
                let found = match place {
                    Place::ByKey => search(leaf, entry.key()),
                    Place::Last => Err(leaf.len()),
                };
                let leaf = Arc::make_mut(leaf);
                let index = match found {
                    Ok(index) => {
                        *replaced = Some(std::mem::replace(&mut leaf[index], entry));
                        return None;
                    }
                    Err(index) => index,
                };
                let entry = leaf.try_insert(index, entry).err()?.element();
                let mut entries = Vec::with_capacity(ENTRIES_MAX + 1);
                entries.extend(leaf.take());
                entries.insert(index, entry);
                Self::leaves(entries, place.kept_of(ENTRIES_MAX + 1))
            }
            Self::Branch(branch) => {
                let branch = own(branch);
                let index = match place {
                    Place::ByKey => branch.separators.child_for(entry.key()),
                    Place::Last => branch.children.len() - 1,
                };
                let child = &mut branch.children[index];
                child.oldest_use = child.oldest_use.min(entry.last_use());
                let overflow = child.node.insert(entry, place, replaced)?;
                branch.adopt(index, overflow, place)
            }
        };
        *self = node;
        overflow
    }

    pub fn remove(&mut self, key: &[u8]) -> Option<Entry> {
        match self {
            Self::Leaf(leaf) => {
                let index = search(leaf, key).ok()?;
                Some(Arc::make_mut(leaf).remove(index))
            }
            Self::Branch(branch) => {
                let branch = own(branch);
                let index = branch.separators.child_for(key);
                let removed = branch.children[index].node.remove(key)?;
                if branch.children[index].node.is_sparse() {
                    branch.level(index.saturating_sub(1));
                }
                Some(removed)
            }
        }
    }

    /// Joins two neighbours, which `separator` is between. If that is too much for one node, each gets half.
    fn join(lower: Self, separator: &[u8], upper: Self) -> (Self, Option<Overflow>) {
        match (lower, upper) {
            (Self::Leaf(lower), Self::Leaf(upper)) => {
                let entries: Vec<Entry> = [lower, upper].into_iter().flat_map(Arc::unwrap_or_clone).collect();
                let half = entries.len() / 2;
                Self::leaves(entries, half)
            }
            (Self::Branch(lower), Self::Branch(upper)) => {
                let keys = [lower.separators.to_vec(), vec![separator], upper.separators.to_vec()].concat();
                let children = [&lower.children[..], &upper.children[..]].concat();
                let half = children.len() / 2;
                Self::branches(children, &keys, half)
            }
            _ => unreachable!("all leaves are equally deep"),
        }
    }
}

impl Branch {
    /// What this branch becomes with the overflow of the child at `index`. It is left without children.
    fn adopt(&mut self, index: usize, overflow: Overflow, place: Place) -> (Node, Option<Overflow>) {
        let mut keys = self.separators.to_vec();
        keys.insert(index, &overflow.separator);
        let mut children = Vec::with_capacity(CHILDREN_MAX + 1);
        children.extend(self.children.drain(..));
        let upper = Child {
            node: overflow.upper,
            oldest_use: children[index].oldest_use,
        };
        children.insert(index + 1, upper);
        Node::branches(children, &keys, place.kept_of(CHILDREN_MAX + 1))
    }

    /// Joins the child at `index` with the next, or evens them out.
    fn level(&mut self, index: usize) {
        let upper = self.children.remove(index + 1);
        let lower = self.children.remove(index);
        let oldest_use = lower.oldest_use.min(upper.oldest_use);
        let mut keys = self.separators.to_vec();
        let (node, overflow) = Node::join(lower.node, keys.remove(index), upper.node);
        self.children.insert(index, Child { node, oldest_use });
        self.separators = match overflow {
            None => Separators::of(&keys),
            Some(Overflow { separator, upper: node }) => {
                self.children.insert(index + 1, Child { node, oldest_use });
                keys.insert(index, &separator);
                Separators::of(&keys)
            }
        };
    }
}
