//! Shared memory for scatter lists, kept by size and used again.
//!
//! Invariants:
//! - A list's memory is a power of two in size, and is either free or in use for one slot.
//! - A list is not written again until the server has completed its request.

use std::collections::HashMap;

use gusli_wire::{Range, ScatterHeader};

use crate::buffer::Buffer;
use crate::error::Error;
use crate::region::Backing;
use crate::request::Segment;
use crate::request_table::SlotId;

const LIST_BYTES_MIN: usize = 256;
const ALLOCATION_BYTES_MIN: usize = 256 << 10;

/// The lists of one size.
#[derive(Default)]
struct SizeClass {
    free: Vec<Buffer>,
    /// Each allocation doubles this, so there are few allocations.
    allocated_bytes: usize,
}

pub struct ScatterLists {
    backing: Backing,
    /// By the size of their lists.
    classes: HashMap<usize, SizeClass>,
    in_use: HashMap<SlotId, Buffer>,
}

/// A segment as it travels.
#[inline]
pub fn range_of(segment: &Segment) -> Range {
    Range {
        address: segment.buffer.start.addr() as u64,
        bytes: segment.buffer.len() as u64,
        device_offset: segment.offset,
    }
}

fn list_bytes(segments: &[Segment]) -> usize {
    ScatterHeader::BYTES + segments.len() * Range::BYTES
}

fn class_bytes(segments: &[Segment]) -> usize {
    list_bytes(segments).next_power_of_two().max(LIST_BYTES_MIN)
}

impl ScatterLists {
    pub fn new(backing: Backing) -> Self {
        Self {
            backing,
            classes: HashMap::new(),
            in_use: HashMap::new(),
        }
    }

    /// The memory that [`ScatterLists::write`] will use for these segments, so that it can be registered first.
    pub fn reserve(&mut self, segments: &[Segment]) -> Result<&Buffer, Error> {
        let size = class_bytes(segments);
        let class = self.classes.entry(size).or_default();
        if class.free.is_empty() {
            let bytes = ALLOCATION_BYTES_MIN.max(size).max(class.allocated_bytes);
            assert!(bytes.is_multiple_of(size));
            class
                .free
                .extend(Buffer::allocate(bytes, self.backing)?.into_chunks(size));
            class.allocated_bytes += bytes;
        }
        Ok(class.free.last().expect("the class has a free list"))
    }

    /// Writes the list of a request for which memory has just been reserved, and returns where the list lies.
    pub fn write(&mut self, slot: SlotId, segments: &[Segment]) -> Range {
        let class = self.classes.entry(class_bytes(segments)).or_default();
        let mut list = class.free.pop().expect("a list has been reserved");
        let ranges = segments.len().try_into().expect("segments are limited");
        let (header, entries) = list.split_at_mut(ScatterHeader::BYTES);
        header.copy_from_slice(&ScatterHeader { ranges }.encode());
        let (entries, _) = entries.as_chunks_mut();
        for (entry, segment) in entries.iter_mut().zip(segments) {
            *entry = range_of(segment).encode();
        }
        let place = Range {
            address: list.start.addr() as u64,
            bytes: list_bytes(segments) as u64,
            device_offset: 0,
        };
        let previous = self.in_use.insert(slot, list);
        debug_assert!(previous.is_none());
        place
    }

    /// Frees the list of a request that the server has completed, if the request had one.
    #[inline]
    pub fn release(&mut self, slot: SlotId) {
        // Most sessions use no lists, and are spared the hashing.
        if self.in_use.is_empty() {
            return;
        }
        if let Some(list) = self.in_use.remove(&slot) {
            self.classes.entry(list.len()).or_default().free.push(list);
        }
    }
}
