//! What an entry takes, in a checkpoint and in RAM.
//!
//! The sum over all entries leaves out what a checkpoint or a snapshot pins: all that has been replaced since it began.
//! A content that entries share counts once for each.

use std::ops::{AddAssign, SubAssign};

use super::entry::Entry;
use super::tree::NODE_BYTES_PER_ENTRY;
use crate::format::{Head, Record, key};
use crate::space::Content;

/// The RAM of a bucket's account in the ledger, with its share of the ledger's nodes.
const ACCOUNT_BYTES: u64 = 160;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Footprint {
    pub checkpoint_bytes: u64,
    pub memory_bytes: u64,
}

impl Footprint {
    /// The footprint of an entry. It takes no longer for a joined content than for any other.
    pub fn of(head: Head<'_>, content: &Content) -> Self {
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
    pub fn of_head(head: Head<'_>) -> Self {
        Self {
            checkpoint_bytes: Record::gather_bytes(head),
            memory_bytes: Self::head_memory_bytes(head.key(), head.attributes().len()),
        }
    }

    /// The RAM of an entry without its content, if it has this key and attributes of this size.
    pub fn head_memory_bytes(key: &[u8], attribute_bytes: usize) -> u64 {
        let account_bytes = if key[0] == key::BUCKET { ACCOUNT_BYTES } else { 0 };
        Entry::memory_bytes(Head::bytes_for(key.len(), attribute_bytes)) + NODE_BYTES_PER_ENTRY + account_bytes
    }

    pub fn of_entry(entry: &Entry) -> Self {
        Self::of(entry.head(), entry.content())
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
