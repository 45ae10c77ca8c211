//! What an entry takes, in a checkpoint and in RAM.
//!
//! The sum over all entries leaves out two things that take RAM for a while. A checkpoint or a snapshot pins what has
//! been replaced since it began. And an inner node of the tree may keep a replaced key as the boundary between two
//! leaves, until those leaves are merged: at most one for each leaf, and never with long attributes (`entries.rs`).

use std::ops::{AddAssign, SubAssign};

use super::entries::SHORT_ATTRIBUTE_BYTES_MAX;
use crate::format::{Head, Record};
use crate::memory::allocated_bytes;
use crate::space::Content;

/// An entry's share of the tree's nodes. A leaf has room for 16 entries, and is half full when keys arrive in order.
const TREE_BYTES_PER_ENTRY: u64 = 64;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Footprint {
    pub checkpoint_bytes: u64,
    pub memory_bytes: u64,
}

impl Footprint {
    /// The footprint of an entry. It takes no longer for a joined content than for any other.
    pub fn of(head: &Head, content: &Content) -> Self {
        let checkpoint_bytes = if content.is_joined() {
            content.piece_record_bytes() + Record::gather_bytes(head)
        } else {
            Record::put_bytes(head, content)
        };
        Self {
            checkpoint_bytes,
            memory_bytes: Self::of_head(head).memory_bytes + content.memory_bytes(),
        }
    }

    /// The footprint of an entry without its content: what a new head adds to content that the index has already.
    pub fn of_head(head: &Head) -> Self {
        Self {
            checkpoint_bytes: Record::gather_bytes(head),
            memory_bytes: Self::head_memory_bytes(head.key().len(), head.attributes().len()),
        }
    }

    /// The RAM of an entry without its content, if its key and its attributes have these sizes.
    pub fn head_memory_bytes(key_bytes: usize, attribute_bytes: usize) -> u64 {
        // A head's allocation starts with a reference count.
        let in_one_map = |head_bytes| allocated_bytes(size_of::<usize>() + head_bytes) + TREE_BYTES_PER_ENTRY;
        let whole = in_one_map(Head::bytes_for(key_bytes, attribute_bytes));
        if attribute_bytes <= SHORT_ATTRIBUTE_BYTES_MAX {
            return whole;
        }
        // The key that stands in for a long head is a little smaller than this.
        whole + in_one_map(Head::bytes_for(key_bytes, 0))
    }
}

impl AddAssign for Footprint {
    fn add_assign(&mut self, other: Self) {
        self.checkpoint_bytes += other.checkpoint_bytes;
        self.memory_bytes += other.memory_bytes;
    }
}

impl SubAssign for Footprint {
    fn sub_assign(&mut self, other: Self) {
        self.checkpoint_bytes -= other.checkpoint_bytes;
        self.memory_bytes -= other.memory_bytes;
    }
}
