//! A persistent B+tree of entries. A copy costs one reference count, and never changes.

mod many;
mod node;
mod oldest;
mod separators;
#[cfg(test)]
mod tests;
mod walk;

use triomphe::Arc;

use super::entry::Entry;
use node::{Node, Place};
pub use oldest::Oldest;
pub use walk::{Leaves, Walk};

/// An entry's share of the RAM of the nodes, when keys arrive in no order.
pub const NODE_BYTES_PER_ENTRY: u64 = 20;

#[derive(Clone, Default)]
pub struct Tree {
    root: Option<Node>,
}

/// What became of an insertion.
pub enum Insertion {
    /// The key comes after all others, as in a checkpoint. That takes no search.
    Appended,
    Added,
    Replaced(Entry),
}

impl Tree {
    pub fn get(&self, key: &[u8]) -> Option<&Entry> {
        let leaf = self.leaf_for(key)?;
        Some(&leaf[node::search(leaf, key).ok()?])
    }

    fn last(&self) -> Option<&Entry> {
        let mut node = self.root.as_ref()?;
        loop {
            match node {
                Node::Branch(branch) => node = &branch.children.last()?.node,
                Node::Leaf(leaf) => return leaf.last(),
            }
        }
    }

    /// The entries from this key on, in order.
    pub fn walk_from(&self, start: &[u8]) -> Walk<'_> {
        Walk::from(self.root.as_ref(), start)
    }

    pub fn into_leaves(self) -> Leaves {
        Leaves::of(self.root)
    }

    pub fn insert(&mut self, entry: Entry) -> Insertion {
        let is_last = self.last().is_none_or(|last| last.key() < entry.key());
        let place = if is_last { Place::Last } else { Place::ByKey };
        let mut root = self.root.take().unwrap_or_else(|| Node::Leaf(Arc::default()));
        let mut replaced = None;
        if let Some(overflow) = root.insert(entry, place, &mut replaced) {
            root = Node::above(root, overflow);
        }
        self.root = Some(root);
        match replaced {
            Some(entry) => Insertion::Replaced(entry),
            None if is_last => Insertion::Appended,
            None => Insertion::Added,
        }
    }

    pub fn remove(&mut self, key: &[u8]) -> Option<Entry> {
        let root = self.root.as_mut()?;
        let removed = root.remove(key)?;
        match root {
            Node::Leaf(leaf) if leaf.is_empty() => self.root = None,
            Node::Branch(branch) if branch.children.len() == 1 => self.root = Some(branch.children[0].node.clone()),
            _ => {}
        }
        Some(removed)
    }

    /// The entry with the oldest use among those whose keys are from `start` on, and below `end`.
    pub fn oldest(&mut self, start: &[u8], end: &[u8]) -> Oldest {
        match &mut self.root {
            Some(root) => oldest::find(root, start, end),
            None => Oldest::Nothing,
        }
    }
}
