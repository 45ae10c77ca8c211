//! Finding the entry that was used least recently, within a range of keys.
//!
//! A use only stamps its entry, so readers share no list and take no lock. Each child of a branch has a bound on the
//! oldest use under it. The search goes to the child with the lowest bound, corrects that bound from what it finds
//! there, and ends when no bound is below the oldest use that it has seen. So a use costs the search one leaf at most.

use super::debts::{Debts, Owned};
use super::shape::{Branch, Leaf, Node};
use crate::index::entry::Entry;

/// The leaves that one search looks at. The simulator's searches should be interrupted too.
const LEAVES_MAX: usize = if cfg!(test) { 12 } else { 64 };

pub enum Oldest {
    Found(Entry),
    /// The range has no entry.
    Nothing,
    /// The search has corrected as many bounds as a slice allows. The next one goes on from those.
    Unfinished,
}

/// The keys from `start` on and below `end`. An end that lies outside the node at hand is left out.
#[derive(Clone, Copy)]
struct Span<'a> {
    start: Option<&'a [u8]>,
    end: Option<&'a [u8]>,
}

#[derive(Default)]
struct Search {
    /// The oldest entry so far, and its last use when it was seen.
    best: Option<(u64, Entry)>,
    /// The leaves that were wholly inside the range. The bounds of the two at its ends may never rise.
    leaves_seen: usize,
    is_unfinished: bool,
}

pub(super) fn find(root: &mut Node, debts: &mut Debts, start: &[u8], end: &[u8]) -> Oldest {
    let mut search = Search::default();
    let span = Span {
        start: Some(start),
        end: Some(end),
    };
    match root {
        Node::Leaf(leaf) => search.visit_leaf(leaf, span),
        Node::Branch(_) => search.visit(debts.own_detached(root), span, debts),
    };
    match search.best {
        _ if search.is_unfinished => Oldest::Unfinished,
        Some((_, entry)) => Oldest::Found(entry),
        None => Oldest::Nothing,
    }
}

impl Search {
    fn could_beat_best(&self, last_use: u64) -> bool {
        self.best.as_ref().is_none_or(|(best_use, _)| last_use < *best_use)
    }

    /// Searches a node, and returns a new bound for all of it.
    fn visit(&mut self, node: Owned<'_>, span: Span<'_>, debts: &mut Debts) -> u64 {
        match node {
            Owned::Leaf(leaf) => self.visit_leaf(leaf, span),
            Owned::Branch(branch) => self.visit_branch(branch, span, debts),
        }
    }

    fn visit_branch(&mut self, branch: &mut Branch, span: Span<'_>, debts: &mut Debts) -> u64 {
        let last_child = branch.children.len() - 1;
        let first = span.start.map_or(0, |start| branch.separators.child_for(start));
        let last = span.end.map_or(last_child, |end| branch.separators.child_for(end));

        let mut visited = 0u32;
        loop {
            let unvisited = (first..=last).filter(|index| visited & (1 << index) == 0);
            let Some(index) = unvisited.min_by_key(|&index| branch.children[index].oldest_use) else {
                break;
            };
            let child = &branch.children[index];
            if !self.could_beat_best(child.oldest_use) {
                break;
            }
            if self.leaves_seen == LEAVES_MAX {
                self.is_unfinished = true;
                break;
            }
            let within_child = Span {
                start: span.start.filter(|_| index == first),
                end: span.end.filter(|_| index == last),
            };
            branch.children[index].oldest_use = match &child.node {
                // A leaf has no bounds to correct, and need not be copied.
                Node::Leaf(leaf) => self.visit_leaf(leaf, within_child),
                Node::Branch(_) => self.visit(debts.own_child(branch, index), within_child, debts),
            };
            visited |= 1 << index;
        }
        let bounds = branch.children.iter().map(|child| child.oldest_use);
        bounds.min().expect("a branch has children")
    }

    fn visit_leaf(&mut self, leaf: &Leaf, span: Span<'_>) -> u64 {
        let index_of = |key| leaf.partition_point(|entry| entry.key() < key);
        let inside = span.start.map_or(0, index_of)..span.end.map_or(leaf.len(), index_of);
        if span.start.is_none() && span.end.is_none() {
            self.leaves_seen += 1;
        }
        if let Some(oldest) = leaf[inside].iter().min_by_key(|entry| entry.last_use()) {
            let last_use = oldest.last_use();
            if self.could_beat_best(last_use) {
                self.best = Some((last_use, oldest.clone()));
            }
        }
        leaf.iter().map(Entry::last_use).min().unwrap_or(u64::MAX)
    }
}
