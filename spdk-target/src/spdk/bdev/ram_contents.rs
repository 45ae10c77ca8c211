//! Where a malloc bdev keeps its blocks, so that the processor can fetch one while the bdev copies another.
//!
//! A third of a copy of 4 KiB goes on finding its page and its first bytes. The address is only ever given to the
//! processor as a hint, so a wrong one would cost time and nothing else.
#![expect(unsafe_code)]

use spdk_sys as sys;

use super::descriptor::Descriptor;
use super::facts::{Facts, Product};

#[derive(Clone, Copy)]
pub struct RamContents {
    address: u64,
    bytes: u64,
}

impl RamContents {
    /// Finds the contents of an open bdev. Any but a malloc bdev has none: no offset lies in them.
    pub fn of(descriptor: &Descriptor, facts: &Facts) -> Self {
        if facts.product != Product::Malloc {
            return Self { address: 0, bytes: 0 };
        }
        // SAFETY: the descriptor keeps its bdev, which is a malloc bdev.
        let address = unsafe { sys::kantele_malloc_bdev_address(descriptor.bdev()) };
        let bytes = facts.bytes();
        Self { address, bytes }
    }

    #[inline]
    pub fn prefetch(self, offset: u64) {
        if offset < self.bytes {
            // SAFETY: a prefetch takes any address, and reads nothing.
            unsafe { sys::kantele_prefetch(self.address.wrapping_add(offset)) };
        }
    }
}
