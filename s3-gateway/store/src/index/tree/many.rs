//! Looking several keys up together.
//!
//! In a large tree, a lookup mostly waits for memory. So these lookups take each step in turn, and the processor fetches
//! the next entry of all of them side by side.

use std::cmp::Ordering;
use std::hint::black_box;

use super::Tree;
use super::node::{Leaf, Node};
use crate::index::entry::Entry;

/// The binary search for one key.
struct Search<'a> {
    /// The entries that may still have the key.
    candidates: &'a [Entry],
    found: Option<&'a Entry>,
}

impl<'a> Search<'a> {
    fn middle(&self) -> Option<&'a Entry> {
        self.candidates.get(self.candidates.len() / 2)
    }

    fn step(&mut self, key: &[u8]) {
        let Some(middle) = self.middle() else { return };
        let (before, from_middle) = self.candidates.split_at(self.candidates.len() / 2);
        self.candidates = match key.cmp(middle.key()) {
            Ordering::Less => before,
            Ordering::Greater => &from_middle[1..],
            Ordering::Equal => {
                self.found = Some(middle);
                &[]
            }
        };
    }
}

impl Tree {
    pub(super) fn leaf_for(&self, key: &[u8]) -> Option<&Leaf> {
        let mut node = self.root.as_ref()?;
        loop {
            match node {
                Node::Branch(branch) => node = &branch.children[branch.separators.child_for(key)].node,
                Node::Leaf(leaf) => return Some(leaf),
            }
        }
    }

    /// What [`Tree::get`] gives for each key. A few dozen keys at a time are best.
    pub fn get_many(&self, keys: &[Vec<u8>]) -> impl Iterator<Item = Option<&Entry>> + use<'_> {
        let leaves: Vec<_> = keys.iter().map(|key| self.leaf_for(key)).collect();
        let begin = |leaf| Search {
            candidates: Option::map_or(leaf, &[][..], Leaf::as_slice),
            found: None,
        };
        let mut searches: Vec<_> = leaves.into_iter().map(begin).collect();
        while searches.iter().any(|search| !search.candidates.is_empty()) {
            let middles = searches.iter().filter_map(Search::middle);
            black_box(middles.map(Entry::prefetch_key).fold(0, usize::wrapping_add));
            for (search, key) in searches.iter_mut().zip(keys) {
                search.step(key);
            }
        }
        searches.into_iter().map(|search| search.found)
    }
}
