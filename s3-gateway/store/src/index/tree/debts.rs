//! Copying a node without counting the references that the copy holds.
//!
//! A commit copies the path to its leaf, and the old path is freed soon after. Counting each child and entry up for the
//! copy and down for the original would miss the cache dozens of times, on lines that readers on other cores use. So a
//! copy *borrows* the references of its original, and the tree keeps that *lender* alive until the debt is settled. If
//! nobody else has the lender by then, its references pass to the copy. Otherwise they are counted after all.
//!
//! Invariants, on which the soundness of this file rests:
//! - A node or an entry has as many holders as its count says, and one more for each unsettled lender that has it.
//! - A node is changed only through [`Debts::own_detached`] or [`Debts::own_child`], from the root down. So a lender never
//!   changes, and comes after the lender that has lent it.
//! - A branch that is made of other branches' children marks them as borrowed if any of them was.
//! - What is taken out of a node goes into another node or to [`Debts::drop_later`], and is never dropped.
//! - A panic in a change ends the process, since unwinding would drop borrowed references. The target is built so.
//! - Debts are settled in their order, and before their tree lets go of its root.
#![expect(unsafe_code)]

use std::collections::VecDeque;

use arrayvec::ArrayVec;
use triomphe::Arc;

use super::shape::{Branch, Leaf, Node, prefetch_children, prefetch_entries};
use crate::index::entry::Entry;
use crate::slice::Work;

/// The lenders of one page. The simulator's groups are small, and should take several pages too.
const LENDERS_MAX: usize = if cfg!(test) { 4 } else { 32 };
/// The removed entries of one page, which are few enough to be freed at once.
const REMOVED_MAX: usize = if cfg!(test) { 4 } else { 64 };

/// Debts that are settled in one step.
#[derive(Default)]
struct Page {
    lenders: Vec<Node>,
    /// Entries that have left the tree. They may be borrowed from a lender of this page or an earlier one.
    removed: Vec<Entry>,
}

/// What one copy of a tree owes, the oldest first. It has at most one lender for each node and version of that tree.
#[derive(Default)]
pub struct Debts {
    pages: VecDeque<Page>,
}

/// The outcome of settling some debts.
pub struct Settled {
    pub work: Work,
    /// Entries that the tree no longer has. They are counted now, and may be dropped at any time.
    pub removed: Vec<Entry>,
}

/// A node that may be changed.
pub enum Owned<'a> {
    Leaf(&'a mut Leaf),
    Branch(&'a mut Branch),
}

impl Debts {
    pub fn is_empty(&self) -> bool {
        self.pages.is_empty()
    }

    /// A page with room for one more lender or entry.
    fn open_page(&mut self) -> &mut Page {
        let has_room = |page: &Page| page.lenders.len() < LENDERS_MAX && page.removed.len() < REMOVED_MAX;
        if !self.pages.back().is_some_and(has_room) {
            self.pages.push_back(Page {
                lenders: Vec::with_capacity(LENDERS_MAX),
                removed: Vec::new(),
            });
        }
        self.pages.back_mut().expect("there is a page")
    }

    /// Makes a node this tree's alone that is not borrowed: the root, or a child that was owned when it was detached.
    pub fn own_detached<'a>(&mut self, node: &'a mut Node) -> Owned<'a> {
        self.own(node, false)
    }

    /// Makes a child this tree's alone, in a branch that is already.
    pub fn own_child<'a>(&mut self, branch: &'a mut Branch, index: usize) -> Owned<'a> {
        let is_borrowed = branch.borrowed & (1 << index) != 0;
        branch.borrowed &= !(1 << index);
        self.own(&mut branch.children[index].node, is_borrowed)
    }

    fn own<'a>(&mut self, node: &'a mut Node, is_borrowed: bool) -> Owned<'a> {
        if is_borrowed || node.count() > 1 {
            let copy = match &*node {
                // SAFETY: the original becomes a lender below.
                Node::Leaf(leaf) => Node::Leaf(Arc::new(unsafe { borrow(leaf) })),
                Node::Branch(branch) => Node::Branch(Arc::new(Branch {
                    separators: branch.separators.clone(),
                    borrowed: u32::MAX,
                    // SAFETY: as for a leaf.
                    children: unsafe { borrow(&branch.children) },
                })),
            };
            let lender = std::mem::replace(node, copy);
            self.open_page().lenders.push(lender);
        }
        match node {
            Node::Leaf(leaf) => Owned::Leaf(Arc::get_mut(leaf).expect("the leaf has one holder")),
            Node::Branch(branch) => Owned::Branch(Arc::get_mut(branch).expect("the branch has one holder")),
        }
    }

    /// Takes an entry that has left a leaf, and returns a counted reference to it.
    pub fn drop_later(&mut self, entry: Entry) -> Entry {
        if self.is_empty() {
            return entry;
        }
        let counted = entry.clone();
        self.open_page().removed.push(entry);
        counted
    }

    /// Settles the oldest debts, if there are any.
    pub fn settle_some(&mut self) -> Option<Settled> {
        let Page { lenders, removed } = self.pages.pop_front()?;
        let work = lenders.into_iter().map(settle).fold(Work::VISIT, Work::plus);
        Some(Settled { work, removed })
    }

    pub fn settle_all(&mut self) {
        while self.settle_some().is_some() {}
    }
}

/// Copies a list without cloning its items.
///
/// # Safety
///
/// No item of the copy may be dropped, nor the original changed or dropped, until [`settle`] has had the original.
unsafe fn borrow<T, const CAPACITY: usize>(original: &ArrayVec<T, CAPACITY>) -> ArrayVec<T, CAPACITY> {
    // SAFETY: the items are counted pointers and numbers, which may be moved. The caller sees that each pointer is
    // counted before both of its copies are dropped.
    unsafe { std::ptr::read(original) }
}

/// Lets go of a lender, and leaves one counted reference for each that was borrowed from it.
fn settle(mut lender: Node) -> Work {
    match &mut lender {
        Node::Leaf(leaf) => match Arc::get_mut(leaf) {
            Some(entries) => entries.drain(..).for_each(std::mem::forget),
            None => {
                prefetch_entries(leaf);
                leaf.iter().cloned().for_each(std::mem::forget);
                return Work::UPDATE;
            }
        },
        Node::Branch(branch) => match Arc::get_mut(branch) {
            Some(branch) => branch.children.drain(..).for_each(std::mem::forget),
            None => {
                prefetch_children(branch);
                branch.children.iter().cloned().for_each(std::mem::forget);
                return Work::UPDATE;
            }
        },
    }
    Work::VISIT
}
