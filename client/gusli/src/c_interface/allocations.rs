//! The memory that `kantele_alloc` has handed out.
//!
//! Invariants:
//! - An allocation stays mapped while the table or any request has it, so freeing it early cannot harm the library.
//! - The buffers that are made here may overlap, and are never dereferenced.
#![expect(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::{Arc, RwLock};

use super::status::invalid;
use super::types::CRange;
use crate::buffer::Buffer;
use crate::error::Error;
use crate::region::{Backing, Region};
use crate::request::Segment;

/// By the address at which each starts.
type Allocations = BTreeMap<usize, Arc<Region>>;

static ALLOCATIONS: RwLock<Allocations> = RwLock::new(BTreeMap::new());

/// Allocates zeroed memory, and returns its start.
pub fn allocate(bytes: usize, backing: Backing) -> Result<*mut u8, Error> {
    let region = Region::new(bytes, backing)?;
    let start = region.shm.start();
    ALLOCATIONS.write().unwrap().insert(start.addr(), region);
    Ok(start)
}

/// Forgets the allocation that starts at this address, if there is one.
pub fn free(address: usize) {
    let region = ALLOCATIONS.write().unwrap().remove(&address);
    // Unmapping is slow, so it comes after the lock has been released.
    drop(region);
}

/// The segments of a read or a write. Each range must lie inside one allocation.
pub fn segments_of(ranges: &[CRange]) -> Result<Vec<Segment>, Error> {
    let allocations = ALLOCATIONS.read().unwrap();
    let segments: Option<Vec<Segment>> = ranges.iter().map(|range| segment_of(range, &allocations)).collect();
    segments.ok_or_else(|| invalid("use memory that is not from kantele_alloc"))
}

fn segment_of(range: &CRange, allocations: &Allocations) -> Option<Segment> {
    let (start, region) = allocations.range(..=range.memory).next_back()?;
    let offset_in_region = range.memory - start;
    if offset_in_region.checked_add(range.bytes)? > region.shm.bytes() {
        return None;
    }
    // SAFETY: the library passes the bytes on, and never dereferences a request's buffer.
    let buffer = unsafe { Buffer::borrow(region.clone(), offset_in_region, range.bytes) };
    Some(Segment {
        offset: range.offset,
        buffer,
    })
}
