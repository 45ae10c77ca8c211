//! What the nodes of the tree are made of.
//!
//! Invariants:
//! - All leaves are equally deep. No node but the root is empty, and a branch has at least two children.
//! - A child's `oldest_use` was at most the last use of each entry under it, when that entry came there.

use std::hint::black_box;

use arrayvec::ArrayVec;
use triomphe::Arc;

use super::separators::{CHILDREN_MAX, Separators};
use crate::index::entry::Entry;

/// The entries of a leaf, which then fills an allocation of 192 bytes. The simulator's leaves are smaller.
pub const ENTRIES_MAX: usize = if cfg!(test) { 8 } else { 22 };

pub type Leaf = ArrayVec<Entry, ENTRIES_MAX>;

#[derive(Clone)]
pub struct Branch {
    pub separators: Separators,
    /// A bit for each child that may be borrowed, and whose reference count then proves nothing. See `debts.rs`.
    pub borrowed: u32,
    pub children: ArrayVec<Child, CHILDREN_MAX>,
}

const _: () = assert!(CHILDREN_MAX <= u32::BITS as usize);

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

impl Node {
    /// The number of entries or children.
    pub fn len(&self) -> usize {
        match self {
            Self::Leaf(leaf) => leaf.len(),
            Self::Branch(branch) => branch.children.len(),
        }
    }

    /// Reads the node's reference count. Doing so for many nodes in a row lets the processor fetch them side by side.
    pub fn count(&self) -> usize {
        match self {
            Self::Leaf(leaf) => Arc::strong_count(leaf),
            Self::Branch(branch) => Arc::strong_count(branch),
        }
    }
}

/// Has the processor fetch what `read` reads of each item, side by side.
pub fn prefetch<T>(items: impl Iterator<Item = T>, read: impl Fn(T) -> usize) {
    black_box(items.map(read).fold(0, usize::wrapping_add));
}

/// Fetches the keys of all of a leaf's entries into the processor's cache, in little more time than one takes.
pub fn prefetch_keys(leaf: &Leaf) {
    prefetch(leaf.iter(), Entry::prefetch_key);
}

/// As [`prefetch_keys`], for the entries' reference counts alone.
pub fn prefetch_entries(leaf: &Leaf) {
    prefetch(leaf.iter(), Entry::count);
}

/// As [`prefetch_keys`], for the reference counts of a branch's children.
pub fn prefetch_children(branch: &Branch) {
    prefetch(branch.children.iter(), |child| child.node.count());
}

/// The index of the entry with this key, or else the index that it would get.
pub fn search(leaf: &Leaf, key: &[u8]) -> Result<usize, usize> {
    prefetch_keys(leaf);
    search_fetched(leaf, key)
}

/// As [`search`], where an earlier search for the key has brought the entries that it compares into the cache.
pub fn search_fetched(leaf: &Leaf, key: &[u8]) -> Result<usize, usize> {
    let mut candidates = 0..leaf.len();
    while !candidates.is_empty() {
        // `many.rs` takes the same steps.
        let middle = candidates.start + candidates.len() / 2;
        match key.cmp(leaf[middle].key()) {
            std::cmp::Ordering::Less => candidates.end = middle,
            std::cmp::Ordering::Greater => candidates.start = middle + 1,
            std::cmp::Ordering::Equal => return Ok(middle),
        }
    }
    Err(candidates.start)
}
