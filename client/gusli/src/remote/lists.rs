//! Shared memory for scatter lists, kept by size and used again.

use std::collections::HashMap;

use gusli_wire::{Range, ScatterHeader};

use crate::{Buffer, Error, Segment};

const LIST_BYTES_MIN: usize = 256;
const ALLOCATION_BYTES_MIN: usize = 256 << 10;

#[derive(Default)]
pub struct Lists {
    /// By size, which is a power of two.
    free: HashMap<usize, Vec<Buffer>>,
    /// The bytes allocated for each size. Each allocation doubles them, so there are few.
    allocated: HashMap<usize, usize>,
    /// By slot.
    in_use: HashMap<usize, Buffer>,
}

pub fn range_of(Segment { offset, buffer }: &Segment) -> Range {
    Range {
        address: buffer.start.addr() as u64,
        bytes: buffer.len() as u64,
        device_offset: *offset,
    }
}

fn list_bytes(segments: &[Segment]) -> usize {
    ScatterHeader::BYTES + segments.len() * Range::BYTES
}

impl Lists {
    /// The memory that `write` will use for these segments.
    pub fn reserve(&mut self, segments: &[Segment], named: bool) -> Result<&Buffer, Error> {
        let size = list_bytes(segments).next_power_of_two().max(LIST_BYTES_MIN);
        let (free, allocated) = (
            self.free.entry(size).or_default(),
            self.allocated.entry(size).or_default(),
        );
        if free.is_empty() {
            let bytes = ALLOCATION_BYTES_MIN.max(size).max(*allocated);
            free.extend(Buffer::allocate(bytes, named)?.into_chunks(size));
            *allocated += bytes;
        }
        Ok(free.last().expect("it has just been filled"))
    }

    pub fn write(&mut self, slot: usize, segments: &[Segment]) -> Range {
        let size = list_bytes(segments).next_power_of_two().max(LIST_BYTES_MIN);
        let mut list = self
            .free
            .get_mut(&size)
            .and_then(Vec::pop)
            .expect("it has been reserved");
        let (header, entries) = list.split_at_mut(ScatterHeader::BYTES);
        header.copy_from_slice(
            &ScatterHeader {
                ranges: segments.len().try_into().expect("segments are limited"),
            }
            .encode(),
        );
        entries
            .as_chunks_mut()
            .0
            .iter_mut()
            .zip(segments)
            .for_each(|(entry, segment)| *entry = range_of(segment).encode());
        let range = Range {
            address: list.start.addr() as u64,
            bytes: list_bytes(segments) as u64,
            device_offset: 0,
        };
        self.in_use.insert(slot, list);
        range
    }

    #[inline]
    pub fn release(&mut self, slot: usize) {
        if !self.in_use.is_empty()
            && let Some(list) = self.in_use.remove(&slot)
        {
            self.free.entry(list.len()).or_default().push(list);
        }
    }
}
