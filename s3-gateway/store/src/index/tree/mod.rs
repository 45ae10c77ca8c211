//! A persistent B+tree of entries. A copy costs one reference count, and never changes.
//!
//! `shape` and `separators` say what a node is. `change` and `oldest` change nodes, which `debts` first makes this
//! tree's alone. `many` and `walk` only read.

mod change;
mod debts;
mod many;
mod oldest;
mod separators;
mod shape;
#[cfg(test)]
mod tests;
mod walk;

use triomphe::Arc;

use super::entry::Entry;
use change::Place;
use debts::Debts;
pub use debts::Settled;
pub use oldest::Oldest;
use shape::Node;
pub use walk::{Leaves, Walk};

/// An entry's share of the RAM of the nodes, when keys arrive in no order.
pub const NODE_BYTES_PER_ENTRY: u64 = 20;

#[derive(Default)]
pub struct Tree {
    root: Option<Node>,
    /// What changes to a tree that has copies leave behind. It pins all that they have replaced, until it is settled.
    debts: Debts,
}

impl Clone for Tree {
    /// The copy owes nothing. It is safe all the same: the original holds this root until it has settled what the root
    /// has borrowed.
    fn clone(&self) -> Self {
        Self {
            root: self.root.clone(),
            debts: Debts::default(),
        }
    }
}

impl Drop for Tree {
    fn drop(&mut self) {
        self.debts.settle_all();
    }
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
        let mut node = self.root.as_ref()?;
        loop {
            match node {
                Node::Branch(branch) => node = &branch.children[branch.separators.child_for(key)].node,
                Node::Leaf(leaf) => return Some(&leaf[shape::search(leaf, key).ok()?]),
            }
        }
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

    pub fn into_leaves(mut self) -> Leaves {
        self.debts.settle_all();
        Leaves::of(self.root.take())
    }

    /// Settles some debts, if there are any. That is quickest once the copies from before the changes are gone.
    pub fn settle_some(&mut self) -> Option<Settled> {
        self.debts.settle_some()
    }

    pub fn insert(&mut self, entry: Entry) -> Insertion {
        let is_last = self.last().is_none_or(|last| last.key() < entry.key());
        let place = if is_last { Place::Last } else { Place::ByKey };
        let mut root = self.root.take().unwrap_or_else(|| Node::Leaf(Arc::default()));
        let mut replaced = None;
        let owned = self.debts.own_detached(&mut root);
        if let Some(overflow) = change::insert(owned, entry, place, &mut self.debts, &mut replaced) {
            root = change::root_above(root, overflow);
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
        let removed = change::remove(self.debts.own_detached(root), key, &mut self.debts)?;
        match root {
            Node::Leaf(leaf) if leaf.is_empty() => self.root = None,
            // The only child has just been joined, so it is not borrowed.
            Node::Branch(branch) if branch.children.len() == 1 => self.root = Some(branch.children[0].node.clone()),
            _ => {}
        }
        Some(removed)
    }

    /// The entry with the oldest use among those whose keys are from `start` on, and below `end`.
    pub fn oldest(&mut self, start: &[u8], end: &[u8]) -> Oldest {
        match &mut self.root {
            Some(root) => oldest::find(root, &mut self.debts, start, end),
            None => Oldest::Nothing,
        }
    }
}
