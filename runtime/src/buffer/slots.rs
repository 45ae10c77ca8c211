//! A region cut into equal slots, each of which has one owner at a time.
//!
//! Invariants:
//! - Each slot's offset is either in the free list or in exactly one [`Slot`].
//! - A [`Slot`] keeps the region alive.
#![expect(unsafe_code)]

use std::cell::RefCell;
use std::rc::Rc;

use super::region::{PAGE_BYTES, Region};

pub struct Slots {
    region: Region,
    slot_bytes: usize,
    /// The offsets of the free slots. They are used as a stack, so that those in use stay in the processor's cache.
    free: RefCell<Vec<usize>>,
}

impl Slots {
    pub fn new(region: Region, slot_bytes: usize) -> Rc<Self> {
        assert!(slot_bytes.is_multiple_of(PAGE_BYTES));
        assert!(region.bytes() >= slot_bytes);
        let count = region.bytes() / slot_bytes;
        let free = (0..count).rev().map(|index| index * slot_bytes).collect();
        Rc::new(Self {
            region,
            slot_bytes,
            free: RefCell::new(free),
        })
    }

    pub fn region(&self) -> &Region {
        &self.region
    }

    #[inline]
    pub fn slot_bytes(&self) -> usize {
        self.slot_bytes
    }

    /// How many slots there are, free or not.
    pub fn count(&self) -> usize {
        self.region.bytes() / self.slot_bytes
    }

    #[inline]
    pub fn take(self: &Rc<Self>) -> Option<Slot> {
        let offset = self.free.borrow_mut().pop()?;
        Some(Slot {
            slots: self.clone(),
            offset,
        })
    }
}

pub struct Slot {
    slots: Rc<Slots>,
    offset: usize,
}

impl Slot {
    #[inline]
    pub fn start(&self) -> *mut u8 {
        self.slots.region.start().as_ptr().wrapping_add(self.offset)
    }

    #[inline]
    pub fn bytes(&self) -> usize {
        self.slots.slot_bytes
    }

    #[inline]
    pub fn as_slice(&self) -> &[u8] {
        // SAFETY: by the invariants, these bytes are alive and are this slot's alone.
        unsafe { std::slice::from_raw_parts(self.start(), self.bytes()) }
    }

    #[inline]
    pub fn as_mut_slice(&mut self) -> &mut [u8] {
        // SAFETY: as in `as_slice`, and the borrow is exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.start(), self.bytes()) }
    }
}

impl Drop for Slot {
    #[inline]
    fn drop(&mut self) {
        let mut free = self.slots.free.borrow_mut();
        debug_assert!(free.len() < self.slots.count());
        free.push(self.offset);
    }
}
