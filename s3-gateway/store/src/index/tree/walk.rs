//! Going through a tree in the order of its keys.

use std::slice;

use triomphe::Arc;

use super::shape::{self, Child, Leaf, Node};
use crate::index::entry::Entry;

/// The entries of a tree from some key on.
pub struct Walk<'a> {
    /// For each branch above the current leaf, the children that are still to come.
    branches: Vec<slice::Iter<'a, Child>>,
    leaf: slice::Iter<'a, Entry>,
}

impl<'a> Walk<'a> {
    pub(super) fn from(root: Option<&'a Node>, start: &[u8]) -> Self {
        let mut walk = Self {
            branches: Vec::new(),
            leaf: [].iter(),
        };
        let mut next = root;
        while let Some(node) = next.take() {
            match node {
                Node::Branch(branch) => {
                    let index = branch.separators.child_for(start);
                    walk.branches.push(branch.children[index + 1..].iter());
                    next = Some(&branch.children[index].node);
                }
                Node::Leaf(leaf) => {
                    let (Ok(index) | Err(index)) = shape::search(leaf, start);
                    walk.leaf = leaf[index..].iter();
                }
            }
        }
        walk
    }
}

impl<'a> Iterator for Walk<'a> {
    type Item = &'a Entry;

    fn next(&mut self) -> Option<&'a Entry> {
        loop {
            if let Some(entry) = self.leaf.next() {
                return Some(entry);
            }
            match self.branches.last_mut()?.next().map(|child| &child.node) {
                Some(Node::Branch(branch)) => self.branches.push(branch.children.iter()),
                Some(Node::Leaf(leaf)) => {
                    shape::prefetch_keys(leaf);
                    self.leaf = leaf.iter();
                }
                None => drop(self.branches.pop()),
            }
        }
    }
}

/// Takes a copy of a tree apart, leaf by leaf. That spreads the cost of freeing whatever only this copy still holds.
pub struct Leaves {
    /// The nodes that are still to come, the next one last.
    nodes: Vec<Node>,
}

impl Leaves {
    pub(super) fn of(root: Option<Node>) -> Self {
        Self {
            nodes: root.into_iter().collect(),
        }
    }
}

impl Iterator for Leaves {
    type Item = Arc<Leaf>;

    fn next(&mut self) -> Option<Arc<Leaf>> {
        loop {
            match self.nodes.pop()? {
                Node::Leaf(leaf) => {
                    shape::prefetch_keys(&leaf);
                    return Some(leaf);
                }
                Node::Branch(branch) => {
                    shape::prefetch_children(&branch);
                    let children = Arc::unwrap_or_clone(branch).children.into_iter();
                    self.nodes.extend(children.rev().map(|child| child.node));
                }
            }
        }
    }
}
