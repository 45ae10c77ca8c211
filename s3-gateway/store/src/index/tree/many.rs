//! Looking several keys up together.
//!
//! In a large tree, a lookup mostly waits for memory. So these lookups take each step in turn, and the processor fetches
//! the next node or entry of all of them side by side.

use std::cmp::Ordering;

use super::Tree;
use super::shape::{Branch, Leaf, Node, prefetch};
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

/// Reads a word of each cache line of a node, and returns a number of no meaning.
fn read_lines(node: &Node) -> usize {
    let of_items = match node {
        Node::Leaf(leaf) => leaf.iter().step_by(7).fold(0, |sum, entry| sum ^ entry.identity()),
        Node::Branch(branch) => {
            let children = branch.children.iter().step_by(2);
            children.fold(0, |sum, child| sum ^ usize::from(child.oldest_use == 0))
        }
    };
    of_items ^ node.count()
}

impl Tree {
    /// The leaf that would have each key. An empty tree has none.
    fn leaves_for(&self, keys: &[impl AsRef<[u8]>]) -> Vec<&Leaf> {
        let Some(root) = &self.root else { return Vec::new() };
        let mut nodes = vec![root; keys.len()];
        while let Some(Node::Branch(_)) = nodes.first() {
            prefetch(nodes.iter(), |node| branch_of(node).separators.prefetch());
            for (node, key) in nodes.iter_mut().zip(keys) {
                let branch = branch_of(node);
                *node = &branch.children[branch.separators.child_for(key.as_ref())].node;
            }
            // The lengths come first, since reading the lines depends on them.
            prefetch(nodes.iter(), |node| node.len());
            prefetch(nodes.iter(), |node| read_lines(node));
        }
        nodes.into_iter().map(leaf_of).collect()
    }

    /// What [`Tree::get`] gives for each key. A few dozen keys at a time are best.
    pub fn get_many<K: AsRef<[u8]>>(&self, keys: &[K]) -> impl Iterator<Item = Option<&Entry>> + use<'_, K> {
        let leaves = self.leaves_for(keys);
        let begin = |index| Search {
            candidates: leaves.get(index).map_or(&[][..], |leaf: &&Leaf| leaf.as_slice()),
            found: None,
        };
        let mut searches: Vec<_> = (0..keys.len()).map(begin).collect();
        while searches.iter().any(|search| !search.candidates.is_empty()) {
            prefetch(searches.iter().filter_map(Search::middle), Entry::prefetch_key);
            for (search, key) in searches.iter_mut().zip(keys) {
                search.step(key.as_ref());
            }
        }
        searches.into_iter().map(|search| search.found)
    }
}

fn branch_of(node: &Node) -> &Branch {
    match node {
        Node::Branch(branch) => branch,
        Node::Leaf(_) => unreachable!("all leaves are equally deep"),
    }
}

fn leaf_of(node: &Node) -> &Leaf {
    match node {
        Node::Leaf(leaf) => leaf,
        Node::Branch(_) => unreachable!("all leaves are equally deep"),
    }
}
